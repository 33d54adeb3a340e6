"""Train the preset's model and guide with Pyro's own loop, then save the run and check it on held-out views."""

import itertools
from pathlib import Path

import pyro
import tyro

import u3d_pyro as u3d


def main(data: Path, /, steps: int = 500, out: Path | None = None, objects: int = 20) -> None:
    """
    Args:
        data: A dataset file.
        steps: Steps of SVI.
        out: The run's directory; by default the first free one of runs/bare-svi-1, runs/bare-svi-2, ...
        objects: Validation objects to check.
    """
    candidates = (Path(f"runs/bare-svi-{number}") for number in itertools.count(1))
    out = out or next(path for path in candidates if not path.exists())
    run = u3d.create_run(data, u3d.Config(steps=steps))
    run.save(out)  # An unusable directory is refused before any training.
    svi = pyro.infer.SVI(run.model, run.guide, u3d.ScheduledMuon(run.config), pyro.infer.Trace_ELBO())
    for step, batch in enumerate(itertools.islice(u3d.training_batches(data, run.config), steps)):
        with u3d.ForwardCache():  # Optional: the model then reuses the steps that the guide has run.
            loss = svi.step(batch)
        if step % 50 == 0:
            print(f"step {step}: loss {loss / batch.observed.cameras.shape.numel():.1f} a view")
    run.save(out)

    check = u3d.check(u3d.load(out), data, "val", objects=objects)
    print(f"Saved {out}.\n{u3d.describe_check(u3d.summarise_check(check))}")


if __name__ == "__main__":
    tyro.cli(main)
