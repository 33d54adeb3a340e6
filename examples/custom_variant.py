"""A model with a heavy-tailed prior: test it against the contract, train it, and load it again.

This file is the variant too, so `u3d train images --model examples/custom_variant.py` works as well.
"""

from pathlib import Path

import pyro.distributions as dist
import tyro

import u3d_pyro as u3d


class Model(u3d.Model):
    def __init__(self, config: u3d.Config, modalities: u3d.Modalities) -> None:
        super().__init__(**u3d.default_parts(config, modalities))

    def prior(self, t: int, state: u3d.State) -> dist.TorchDistribution:
        return dist.StudentT(5, state.hidden.new_zeros(self.core.latents), 1).to_event(1)


def main(data: Path, out: Path, /, steps: int = 500) -> None:
    u3d.verify(model=__file__)
    u3d.train(data, out, u3d.Config(steps=steps), model=__file__)
    run = u3d.load(out, model=__file__)
    print(u3d.describe_scores(u3d.evaluate(run, data, "val", objects=20).summary()))


if __name__ == "__main__":
    tyro.cli(main)
