"""The ArviZ layout of a check, and its NetCDF file."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from numpy import ndarray
from torch import Tensor

from u3d_pyro.evaluation.posterior_predictive import INPUT_VIEW_COUNT
from u3d_pyro.utils import Displayable, PathLike, require, require_supported_version, translate_read_errors

CHECK_FILE_NAME = "check.nc"
FORMAT_NAME, FORMAT_VERSION = "u3d-check", 2
ILLEGAL_CHARACTER = re.compile(r"^\W|[/\x00-\x1f\x7f]| $")  # in a NetCDF name
POSTERIOR_DIMENSION = re.compile(r"chain|draw|object|.*_dim_\d+")
# Maps (group, variable) to (names of the leading dimensions, values).
ObjectArrays = dict[tuple[str, str], tuple[tuple[str, ...], Tensor]]


class Check(Displayable, xr.DataTree):
    """A `DataTree` of ArviZ groups, whose root a notebook shows as the check's summary."""

    __slots__ = ()

    def _repr_html_(self) -> str | None:
        is_whole = self.attrs.get("format") == FORMAT_NAME
        return super()._repr_html_() if is_whole else xr.DataTree._repr_html_(self)


def stack_objects(objects: list[ObjectArrays], object_names: ndarray) -> dict[str, xr.Dataset]:
    """Stack the objects' arrays into one dataset per group, padding the `view` dimension with NaN or False."""
    view_count = max(len(arrays["observed_data", "area"][1]) for arrays in objects)
    coordinates = {"object": object_names, "view": np.arange(view_count) + INPUT_VIEW_COUNT}
    coordinates |= {"given": np.arange(INPUT_VIEW_COUNT) + 1, "region": np.array(["all", "foreground"])}
    groups: dict[str, dict[str, xr.DataArray]] = defaultdict(dict)
    for (group, name), (dimensions, _) in objects[0].items():
        values = [arrays[group, name][1].cpu() for arrays in objects]
        if "view" in dimensions:
            values = [_pad_axis(x, dimensions.index("view"), view_count) for x in values]
        variable = escape_name(name, {key[1] for key in objects[0] if key[0] == group} - {name} | set(groups[group]))
        event_dimensions = [f"{variable}_dim_{axis}" for axis in range(values[0].dim() - len(dimensions))]
        array = xr.DataArray(torch.stack(values).numpy(), dims=("object", *dimensions, *event_dimensions))
        array.attrs = {} if variable == name else {"long_name": name}
        array = array.transpose("draw", ...).expand_dims("chain") if "draw" in dimensions else array
        array.encoding = {"zlib": True, "complevel": 1} if "row" in dimensions else {}
        groups[group][variable] = array
    datasets = {group: xr.Dataset(arrays) for group, arrays in groups.items()}
    return {
        group: dataset.assign_coords({d: coordinates.get(str(d), np.arange(size)) for d, size in dataset.sizes.items()})
        for group, dataset in datasets.items()
    }


def _pad_axis(values: Tensor, axis: int, size: int) -> Tensor:
    padding = [0, 0] * (values.dim() - axis - 1) + [0, size - values.shape[axis]]
    return torch.nn.functional.pad(values, padding, value=torch.nan if values.is_floating_point() else 0)


def escape_name(name: str, used_names: Collection[str]) -> str:
    """Return a legal NetCDF variable name that is neither a dimension's nor in `used_names`: `name`, if it is one."""
    name = ILLEGAL_CHARACTER.sub("_", name)
    while name in used_names or POSTERIOR_DIMENSION.fullmatch(name):
        name += "_"
    return name


def get_kl_terms(check: xr.DataTree) -> dict[str, xr.DataArray]:
    """Return each latent site's KL term, `[chain, draw, object]`, by the site's unescaped name."""
    terms = get_variables(check, "sample_stats")
    return {name.removeprefix("kl_"): term for name, term in terms.items() if name.startswith("kl_")}


def get_variables(check: xr.DataTree, group: str) -> dict[str, xr.DataArray]:
    """Return a group's variables by their unescaped names, or none if the check lacks the group."""
    variables = check[group].to_dataset().items() if group in check else ()
    return {values.attrs.get("long_name", name): values for name, values in variables}


def open_check(path: PathLike) -> xr.DataTree:
    """Load a check that `write_check` saved.

    The file is NetCDF, of format 2. `view` numbers the scored views from 3, and objects with fewer views are padded
    with NaN or False. Draws are independent, so R-hat says nothing. The groups:

    - `posterior`, `prior`: each latent site, given three views and one.
    - `posterior_predictive`, `prior_predictive`, `observed_data`: the statistics of the replicates, and of the held-out
      images.
    - `log_likelihood`: `image`, of each whole held-out view. Score it directly, and not with `arviz.loo`.
    - `sample_stats`: `log_weight`, and its terms `kl_*` and `nll_*` on the two observed views.
    - `p_value`, `spread`: of each statistic, by `given` views. The spread is the draws' standard deviation.
    - `scores`: `log_score`, `pareto_k`, `mask_iou`, `hull_mask_iou`, pixel coverages, and the terms of `diversity`.
    - `site_effects`: the 1 - IoU by which resampling each site changes a solid.
    - `replicates`, if they were requested: `mask` and `depth`, with `observed_mask` and `observed_depth`.
    - `calibration`: `pixels`, and `predicted` and true `hits`, in bins of predicted probability.
    - `pictures`: the report's images.

    Format 1 opens too. Its statistics include pixel noise, and it has no site effects or diversity.

    Args:
        path: A `check.nc` file, or the directory that contains it.

    Returns:
        The tree that `check` returned, in memory.

    Raises:
        InputError: If the file is unreadable, is not a check, or has a newer format version.
    """
    file = Path(path, CHECK_FILE_NAME) if Path(path).is_dir() else Path(path)
    with (
        translate_read_errors(file, "a check"),
        xr.open_datatree(file, engine="h5netcdf", phony_dims="access") as check,
    ):
        require(check.attrs.get("format") == FORMAT_NAME, f"{file}: not written by u3d check")
        require_supported_version(file, check.attrs["version"], FORMAT_VERSION)
        return Check.from_dict(check.load().to_dict())
