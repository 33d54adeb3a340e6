"""Differentiable rasterisation of triangle meshes."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from u3d_pyro.ops.rasterise import cpu, reference
from u3d_pyro.utils import AutogradContext, define_operator, has_kernel, sync_thread_count, to_numpy


def rasterise_faces(
    points: Float[Tensor, "images vertices 3"],
    faces: Int[Tensor, "faces 3"],
    height: int,
    width: int,
    blur: float,
    sigmoid: bool,
) -> tuple[Float[Tensor, "images 2 height width"], Int[Tensor, "images height width"]]:
    """Compute each pixel's soft coverage and visible face.

    Args:
        points: The pixel coordinates (u, v) and depth of each vertex.
        faces: Vertex indices.
        height: The image height in pixels.
        width: The image width in pixels.
        blur: The distance in pixels over which a face extends past its edges.
        sigmoid: Whether to weight a face by its distance from the pixel, instead of by the area that it covers.

    Returns:
        The summed weights of the front faces and of the back faces, and the index of the visible face. That is the
        nearest face that covers the pixel's centre; otherwise the one with the greatest weight / depth; otherwise -1.
    """
    implementation = _forward_operator if has_kernel(points) else reference.rasterise_faces
    return implementation(points, faces, height, width, blur, sigmoid)


@define_operator("rasterise", cuda=f"{__name__}.cuda:forward")
def _forward_operator(
    points: Tensor, faces: Tensor, height: int, width: int, blur: float, sigmoid: bool
) -> tuple[Tensor, Tensor]:
    coverage = points.new_zeros(len(points), 2, height, width, dtype=torch.float64)
    face_index = faces.new_full((len(points), height, width), -1)
    sync_thread_count()
    cpu.forward(to_numpy(points), to_numpy(faces), blur, sigmoid, coverage.numpy(), face_index.numpy())
    return coverage.float(), face_index


@define_operator("rasterise_backward", cuda=f"{__name__}.cuda:backward")
def _backward_operator(points: Tensor, faces: Tensor, blur: float, sigmoid: bool, grad_coverage: Tensor) -> Tensor:
    grad_points = points.new_zeros(points.shape)
    sync_thread_count()
    cpu.backward(to_numpy(points), to_numpy(faces), blur, sigmoid, to_numpy(grad_coverage), grad_points.numpy())
    return grad_points


def _setup_context(ctx: AutogradContext, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.blur, ctx.sigmoid = inputs[4:]


def _backward(ctx: AutogradContext, grad_coverage: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    points, faces = ctx.saved_tensors
    return _backward_operator(points, faces, ctx.blur, ctx.sigmoid, grad_coverage), *[None] * 5


torch.library.register_autograd(_forward_operator, _backward, setup_context=_setup_context)
