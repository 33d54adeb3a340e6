"""Check a run on novel views with a statistic of our own, then work on the saved result with ArviZ.

`u3d check --statistics examples/predictive_checks.py` uses the same statistic.
"""

from pathlib import Path

import arviz as az
import tyro
from jaxtyping import Float
from torch import Tensor

import u3d_pyro as u3d


def compute_height(views: u3d.Views) -> Float[Tensor, " images"]:
    """Count the rows of each image that the silhouette occupies."""
    return views.mask.amax(-1).sum(-1)


STATISTICS = {"height": compute_height}


def main(run: Path, data: Path, out: Path, /, objects: int = 30, draws: int = 39) -> None:
    result = u3d.check(u3d.load(run), data, objects=objects, draws=draws, statistics=STATISTICS, replicates=4)
    u3d.write_check(result, out)
    print(u3d.describe_check(u3d.summarise_check(result)))

    saved = az.from_netcdf(out / "check.nc")
    first = saved.observed_data["object"].values[0]
    print(az.summary(saved, var_names="area", group="posterior_predictive", coords={"object": [first]}, kind="stats"))
    print("True areas:", saved.observed_data["area"].sel(object=first).values)
    print("Stored masks:", dict(saved.replicates["mask"].sizes))


if __name__ == "__main__":
    tyro.cli(main)
