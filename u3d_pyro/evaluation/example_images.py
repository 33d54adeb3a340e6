"""The example images that a check stores for its report."""

from collections.abc import Callable

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from numpy import ndarray

from u3d_pyro.data.item import Item
from u3d_pyro.evaluation.posterior_predictive import INPUT_VIEW_COUNT, build_input_batch, prepare_views
from u3d_pyro.evaluation.replicates import render_replicates
from u3d_pyro.inference.draws import inference_context
from u3d_pyro.inference.posterior import expected_views, sample_shapes
from u3d_pyro.renderers.display import views_to_rgb
from u3d_pyro.runs.run import Run
from u3d_pyro.utils import subsample_evenly

EXAMPLE_COUNT, HELD_OUT_VIEW_COUNT, SAMPLE_COUNT = 4, 3, 20
DIMENSIONS = "example", "tile", "row", "column", "rgb"


def render_example_images(
    run: Run, read_item: Callable[[int], Item], indices: Int[ndarray, " objects"], scores: Float[ndarray, " objects"]
) -> xr.Dataset:
    """Render real, sampled and mean views of the lowest-scoring objects, and of others evenly spaced in rank."""
    ranking = indices[np.argsort(scores)]
    worst, typical = ranking[:EXAMPLE_COUNT], subsample_evenly(ranking[EXAMPLE_COUNT:], 2 * EXAMPLE_COUNT)[1::2][::-1]
    examples, names = [], []
    for item in map(read_item, [*typical, *worst]):
        names.append(item.name)
        assert item.views
        view_indices = np.minimum(np.arange(INPUT_VIEW_COUNT + HELD_OUT_VIEW_COUNT), len(item.views.mask) - 1)
        views = prepare_views(run, item.views[view_indices], item.source)
        shapes = sample_shapes(run, build_input_batch(run, views, INPUT_VIEW_COUNT), SAMPLE_COUNT)
        given, observed = views[:INPUT_VIEW_COUNT], views[INPUT_VIEW_COUNT:]
        with inference_context(run):
            replicates = render_replicates(run.model, shapes, observed.cameras)
        tiles = {"given": given, "observed": observed, "sampled": replicates[:HELD_OUT_VIEW_COUNT, 0]}
        tiles["predicted"] = expected_views(run, shapes, observed.cameras)
        images = {name: views_to_rgb(tile_views) for name, tile_views in tiles.items()}
        examples.append(images | {"spread": replicates.mask.std(0, correction=0)})
    stacks = {name: torch.stack([example[name] for example in examples]) for name in examples[0]}
    arrays = {name: (DIMENSIONS[: images.dim()], images.cpu().numpy()) for name, images in stacks.items()}
    is_worst = "example", np.arange(len(examples)) >= len(typical)
    return xr.Dataset(arrays, {"example": np.array(names, object), "worst": is_worst})
