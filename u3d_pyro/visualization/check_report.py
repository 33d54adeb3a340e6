"""The output directory of `u3d check`: ArviZ data, and a self-contained HTML report."""

import io
from functools import partial
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from jaxtyping import UInt8
from numpy import ndarray
from PIL import Image

from u3d_pyro.evaluation.check_format import CHECK_FILE_NAME
from u3d_pyro.evaluation.summary import MAX_RELIABLE_PARETO_K, summarise_check
from u3d_pyro.utils import PathLike, stage_output
from u3d_pyro.visualization.plots import PLOTS
from u3d_pyro.visualization.templates import encode_data_url, render_template
from u3d_pyro.visualization.text import describe_sampling, describe_selection, format_estimate

WORST_OBJECT_COUNT = 10


def write_check(check: xr.DataTree, out: PathLike) -> None:
    """Write `check.nc` and `report.html` into a new directory.

    Args:
        check: The result of `check` or `open_check`.
        out: The output directory, which must be new or empty.

    Raises:
        InputError: If `out` already has contents.
    """
    with stage_output(out) as staged:
        staged.mkdir()
        check.to_netcdf(content := io.BytesIO(), engine="h5netcdf")  # HDF5 crashes the process if a write fails.
        (staged / CHECK_FILE_NAME).write_bytes(content.getbuffer())
        (staged / "report.html").write_text(_render_report(check), encoding="utf-8")


def _render_report(check: xr.DataTree) -> str:
    summary, images = summarise_check(check), check["pictures"].to_dataset()
    scores = check["scores"].to_dataset().sortby("mask_iou").isel(object=slice(WORST_OBJECT_COUNT))
    return render_template(
        "report.html",
        attrs=check.attrs,
        summary=summary,
        notes=describe_sampling(summary) + describe_selection(summary),
        estimate=partial(format_estimate, summary),
        plots={name: encode_data_url(plot(check, summary).savefig, "svg", "svg+xml") for name, plot in PLOTS.items()},
        examples=[_encode_example(images.isel(example=index)) for index in range(images.sizes["example"])],
        worst=scores.to_dataframe().reset_index().to_dict("records"),
        max_pareto_k=MAX_RELIABLE_PARETO_K,
    )


def _encode_example(example: xr.Dataset) -> dict[str, Any]:
    tiles = {
        name: example[name].to_numpy() for name in ("given", "observed", "sampled", "predicted") if name in example
    }
    tiles["spread"] = matplotlib.colormaps["Reds"](2 * example["spread"].to_numpy(), bytes=True)
    strips = {name: _encode_strip(images) for name, images in tiles.items()}
    return {"name": example["example"].item(), "worst": example["worst"].item(), "strips": strips}


def _encode_strip(images: UInt8[ndarray, "tiles height width channels"]) -> str:
    return encode_data_url(Image.fromarray(np.concatenate(images, 1)).save, "png", "png")
