"""How much each latent site changes the shape. A site's KL cannot tell, since unused and pure noise both have none."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from u3d_pyro.evaluation.metrics import compute_iou
from u3d_pyro.evaluation.replicates import render_replicates
from u3d_pyro.inference.draws import get_chunk_size, infer, inference_context
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch, Camera


def compute_site_effects(
    run: Run, batch: Batch, latents: Mapping[str, Float[Tensor, "draws *event"]], cameras: Camera
) -> dict[str, Float[Tensor, ""]]:
    """Return the 1 - IoU by which the first draw's solid changes when one site takes the second draw's value.

    A canvas that is no shape is compared by its masks from `[views]` cameras.
    """
    if not latents:
        return {}
    masks = []
    with inference_context(run):
        # Row k + 1 changes site k, and row 0 changes none.
        for rows in torch.arange(len(latents) + 1).split(get_chunk_size(run, 1)):
            fixed = {name: z[(rows == k + 1).long(), None] for k, (name, z) in enumerate(latents.items())}
            shapes = infer(run, batch, len(rows), fixed=fixed).to_shapes()
            masks.append(shapes.samples if run.has_shapes else render_replicates(run.model, shapes, cameras).mask > 0)
    original, changed = torch.cat(masks).split([1, len(latents)])
    return dict(zip(latents, 1 - compute_iou(original, changed), strict=True))
