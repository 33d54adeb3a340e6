"""Time the forward and backward passes of canvas writes: `warp_separable` against `affine_grid` and `grid_sample`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from timing import measure_milliseconds
from torch import Tensor

import u3d_pyro as u3d

CASES = [(32, 8, 8, 32), (1, 12, 8, 30), (8, 12, 12, 64)]  # objects, writes, patch resolution, canvas resolution


def write_separable(patches: Tensor, scale: Tensor, shift: Tensor, side: int) -> Tensor:
    return u3d.warp_separable(patches[..., None], scale, shift, side)[..., 0]


def write_grid_sample(patches: Tensor, scale: Tensor, shift: Tensor, side: int) -> Tensor:
    maps = torch.cat([scale.flip(-1).diag_embed(), shift.flip(-1)[..., None]], -1).flatten(0, 1)
    grid = F.affine_grid(maps, [len(maps), 1, side, side, side], align_corners=False)
    written = F.grid_sample(patches.flatten(0, 1)[:, None], grid, align_corners=False)
    return written.view(*scale.shape[:2], side, side, side).sum(1)


def run_forward_backward(write: Callable[..., Tensor], inputs: list[Tensor], gradient: Tensor) -> None:
    torch.autograd.grad(write(*inputs, gradient.shape[-1]), inputs, gradient)


def main() -> None:
    torch.manual_seed(0)
    for objects, writes, size, side in CASES:
        patches = torch.randn(objects, writes, size, size, size)
        inputs = [patches, 1 + torch.rand(objects, writes, 3), torch.rand(objects, writes, 3) - 0.5]
        inputs, gradient = [tensor.requires_grad_() for tensor in inputs], torch.randn(objects, side, side, side)
        torch.testing.assert_close(write_separable(*inputs, side), write_grid_sample(*inputs, side), atol=1e-4, rtol=0)
        separable_ms = measure_milliseconds(partial(run_forward_backward, write_separable, inputs, gradient), 100)
        baseline_ms = measure_milliseconds(partial(run_forward_backward, write_grid_sample, inputs, gradient), 7)
        print(
            f"{objects} objects, {writes} writes of {size}³ to {side}³: {separable_ms:.1f} ms; "
            f"grid_sample {baseline_ms:.0f} ms, {baseline_ms / separable_ms:.0f} times as long"
        )


if __name__ == "__main__":
    main()
