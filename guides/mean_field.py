"""No recurrence: every z_t is read from the starting state, so the steps are independent given the images."""

import pyro

import u3d_pyro as u3d


class Guide(u3d.Guide):
    def __init__(self, model: u3d.Model, config: u3d.Preset, modalities: u3d.Modalities) -> None:
        if not isinstance(config, u3d.Config):
            raise u3d.InputError(f"{__file__}: is for presets that learn from images, not {config.name}")
        super().__init__(model, u3d.default_reader(model.core, config, modalities))

    def forward(self, batch: u3d.Batch) -> None:
        if not batch.observed:
            return super().forward(batch)
        state = start = self.model.start(batch)
        x = self.encode(batch, start)
        with pyro.plate("objects", batch.size, dim=-1):
            for t in self.model.core.steps:
                state = self.model.step(t, state, pyro.sample(f"z_{t}", self.posterior(t, x, start)))
            self.sample_cameras(batch, state)
