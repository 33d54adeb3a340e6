"""Images of sampled shapes, with none of the likelihood's noise."""

import torch
from jaxtyping import Bool
from torch import Tensor

from u3d_pyro.evaluation.solid_depth import render_solid_depth
from u3d_pyro.model import Model
from u3d_pyro.renderers.rasteriser import rasterise
from u3d_pyro.representations.meshes import MeshShapes
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Camera, Meshes, Views


def render_replicates(
    model: Model, shapes: Shapes, cameras: Camera, known: Bool[Tensor, "views height width"] | None = None
) -> Views:
    """Render each sample's binary mask and exact depth: `[draws, views]` on the CPU, and 0 outside `known` pixels.

    `cameras` are `[views]` or `[draws, views]`. A canvas that is no shape has only the model's projection, whose mask
    is thresholded.
    """
    host_cameras = cameras.map(Tensor.cpu).expand(len(shapes.canvases), cameras.shape[-1])
    if isinstance(shapes, MeshShapes):
        depth = rasterise(Meshes(shapes.meshes.vertices, shapes.faces), host_cameras, blur=0).pixels("depth")
        mask = depth.sign()
    elif model.representation.has_shape:
        solids = shapes.samples
        if len(cameras.shape) == 1:
            depth = render_solid_depth(solids, cameras)
        else:
            depth = torch.cat([render_solid_depth(solid[None], cameras[draw]) for draw, solid in enumerate(solids)])
        mask = depth.sign()
    else:
        projected = model.projection(shapes.canvases.to(cameras.pose.device), cameras)
        mask = (projected.hit >= FOREGROUND_THRESHOLD).float().cpu()
        depth = torch.zeros_like(mask) if projected.depth is None else (projected.depth / projected.hit).cpu()
        depth = depth.where(mask > 0, 0)
    if known is not None:
        mask, depth = mask * known.cpu(), depth * known.cpu()
    return Views(host_cameras, mask, depth)
