"""The choice of a device, and alternatives to torch calls that synchronise the host with a GPU."""

import functools

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from u3d_pyro.utils.errors import require
from u3d_pyro.utils.progress import console


def select_device_type(requested: str) -> str:
    """`cuda` if that or `auto` is `requested` and there is such a device, and otherwise `cpu`."""
    require(requested in ("auto", "cpu", "cuda"), f"device must be auto, cpu or cuda, not {requested!r}")
    if requested != "cpu" and torch.cuda.is_available():
        return "cuda"
    if requested == "cuda":
        console.print("There is no usable CUDA device, so this runs on the CPU.")
    return "cpu"


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without blocking if `tensor` is on the host. A copy from a GPU must still synchronise."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def copy_to_host(*tensors: Tensor) -> list[Tensor]:
    """Copy `tensors` to the host with a single synchronisation."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    parts = torch.cat([tensor.flatten() for tensor in tensors]).cpu().split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).to(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]


def create_constant(values: object, like: Tensor) -> Tensor:
    """`like.new_tensor(values)`, without synchronising. Calls may share the result, so it must not be modified."""
    tensor = torch.as_tensor(values, dtype=like.dtype)
    if like.is_cpu:
        return tensor
    return _get_device_constant(tuple(tensor.flatten().tolist()), like.dtype, like.device).view(tensor.shape)


@functools.cache  # A CUDA graph cannot copy from the host, and keeps reading the address that it captured.
@torch.inference_mode(False)
def _get_device_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return copy_to_device(torch.as_tensor(values, dtype=dtype), device)


def select_indices(mask: Bool[Tensor, "*shape"]) -> tuple[Int[Tensor, " selected"], ...]:
    """Indices that include every true element of `mask`. On a GPU they include all, because `nonzero` synchronises."""
    if mask.is_cpu:
        return mask.nonzero(as_tuple=True)
    axes = [torch.arange(size, device=mask.device) for size in mask.shape]
    return tuple(index.flatten() for index in torch.meshgrid(axes, indexing="ij"))
