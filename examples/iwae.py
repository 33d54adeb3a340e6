"""Go on training a run with the importance-weighted bound, and watch that bound tighten with more particles."""

import itertools
from pathlib import Path

import pyro
import tyro

import u3d_pyro as u3d


def main(run: Path, data: Path, /, steps: int = 50, particles: int = 1000) -> None:
    loaded = u3d.load(run)
    svi = pyro.infer.SVI(loaded.model, loaded.guide, pyro.optim.Adam({"lr": 1e-4}), u3d.IWAE(particles=4))
    for batch in itertools.islice(loaded.batches(data, size=4), steps):
        svi.step(batch)

    dataset = u3d.Dataset(data)
    views = dataset.item(dataset.split("val")[0]).views[None]
    batch = u3d.Batch(context=views[:, :1], observed=views[:, 1:4])
    for count in (2, 10, particles):
        bounds = u3d.bounds(loaded, batch, count)
        print(f"{count:5} particles: -ELBO {bounds['neg_elbo'].item():.1f}, -IWAE {bounds['neg_iwae'].item():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
