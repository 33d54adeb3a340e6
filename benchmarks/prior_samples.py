"""Samples with no context from a run on ModelNet10's images, against the true test shapes."""

from pathlib import Path

import tyro
from modelnet import ensure_dataset, ensure_run

import u3d_pyro as u3d
from u3d_pyro.visualization.tiles import compose_grid, create_orbit_cameras, render_shape_tiles


def main(name: str = "shaded", /, split: str = "test", out: Path = Path("docs/prior-samples.png")) -> None:
    truth = u3d.Dataset(ensure_dataset("truth"))
    real = truth.volumes(truth.split(split))
    samples = u3d.sample(u3d.load(ensure_run(name)), len(real)).samples
    print(f"1-NNA {u3d.nearest_neighbour_accuracy(samples, real):.3f}, coverage {u3d.coverage(samples, real):.3f}")
    camera = create_orbit_cameras(None, [190.0])
    rows = [[("", [render_shape_tiles(shape, camera)[0] for shape in row])] for row in samples[:16].split(8)]
    compose_grid(rows).save(out)


if __name__ == "__main__":
    tyro.cli(main)
