"""HTML for a notebook to show in place of an object's `repr`."""

import html
from functools import singledispatch

import numpy as np
from PIL import Image
from torch import Tensor

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.evaluation.check_format import Check
from u3d_pyro.evaluation.evaluate import Evaluation
from u3d_pyro.evaluation.summary import summarise_check
from u3d_pyro.representations.features import FeatureSamples
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.structures import Views
from u3d_pyro.utils import subsample_evenly
from u3d_pyro.visualization.contact_sheet import contact_sheet
from u3d_pyro.visualization.figures import MAX_COLUMNS, render_shape_rows
from u3d_pyro.visualization.templates import encode_data_url
from u3d_pyro.visualization.text import describe_check, describe_dataset, describe_scores
from u3d_pyro.visualization.tiles import compose_grid, render_view_tiles

MAX_OBJECT_COUNT = 4


@singledispatch
def render_html(value: object) -> str | None:
    """An image or a short table of `value`. With None, the notebook shows its `repr`."""
    return None


@render_html.register
def _render_shapes(shapes: Shapes) -> str | None:
    return (
        None
        if isinstance(shapes, FeatureSamples)
        else _format_html(repr(shapes), compose_grid(render_shape_rows(shapes)))
    )


@render_html.register
def _render_views(views: Views) -> str | None:
    if not (count := views.cameras.shape.numel()):
        return None
    indices = np.arange(count).reshape(-1, views.cameras.shape[-1] if views.cameras.shape else 1)
    row_indices = subsample_evenly(np.arange(len(indices)), MAX_OBJECT_COUNT)
    rows, shape = [], views[None].cameras.shape
    for row in indices[row_indices]:
        selected = views[None][np.unravel_index(subsample_evenly(row, MAX_COLUMNS), shape)]
        rows.append([("", render_view_tiles(selected.map(Tensor.detach).map(Tensor.cpu)))])
    return _format_html(repr(views), compose_grid(rows))


@render_html.register
def _render_dataset(dataset: Dataset) -> str:
    return _format_html(describe_dataset(dataset), contact_sheet(dataset, MAX_OBJECT_COUNT))


@render_html.register
def _render_evaluation(evaluation: Evaluation) -> str:
    return _format_html(describe_scores(evaluation.summary()))


@render_html.register
def _render_check(check: Check) -> str:
    return _format_html(describe_check(summarise_check(check)))


def _format_html(text: str, image: Image.Image | None = None) -> str:
    image_element = f'<img src="{encode_data_url(image.save, "png", "png")}">' if image else ""
    return f"<pre>{html.escape(text)}</pre>{image_element}"
