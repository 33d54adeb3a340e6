"""The autoregressive likelihood of a volume, in which each voxel depends on its causal neighbourhood."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Int8
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor, nn

from u3d_pyro.presets.codec.neighbourhood import NEIGHBOURS, TRIGGER_NEIGHBOUR_COUNT, get_neighbour_layout
from u3d_pyro.utils import require, select_indices

PROFILE_CHANNELS = 17  # of the canvas: a logit, then features


def _to_signs(solid: Bool[Tensor, "objects cells"]) -> Int8[Tensor, "cells+2 objects"]:
    """Return 1 for solid and -1 for empty, then a row of -1 for outside the grid and one of 0 for undecoded voxels."""
    return F.pad(2 * F.pad(solid.T.to(torch.int8), (0, 0, 0, 1)) - 1, (0, 0, 0, 1)).contiguous()


class NeighbourLikelihood(nn.Module):
    """An MLP predicts the logits of voxels with a solid neighbour. The others, the majority, use the canvas's logit."""

    def __init__(self, width: int, side: int) -> None:
        super().__init__()
        self.side = side
        # The .u3z fingerprint hashes the weights in the order of their names, so a rename must keep that order.
        self.neighbour_embedding = nn.Linear(len(NEIGHBOURS), width)
        self.profile_embedding = nn.Linear(PROFILE_CHANNELS - 1, width, bias=False)
        self.hidden_layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.out = nn.Linear(width, 1)

    def forward(
        self, canvas: Float[Tensor, "*batch 3*side profile"], known: Tensor | None, flip: float
    ) -> "AutoregressiveVolume":
        require(known is None and not flip, "a codec scores only complete, noise-free volumes: no `known` or `flip`")
        return AutoregressiveVolume(self, canvas)

    def compute_logits(
        self,
        canvas: Float[Tensor, "*particles objects 3*side profile"],
        signs: Int8[Tensor, "cells+2 objects"],
        cells: Int[Tensor, " selected"],
    ) -> Float[Tensor, "*particles objects selected"]:
        layout, object_count = get_neighbour_layout(self.side, signs.device), signs.shape[1]
        trigger_indices = layout.neighbour_indices[:, :TRIGGER_NEIGHBOUR_COUNT][cells].T.flatten()
        triggers = signs.index_select(0, trigger_indices).view(TRIGGER_NEIGHBOUR_COUNT, len(cells), object_count)
        is_active = triggers.amax(0).T > 0
        object_index, cell_index = select_indices(is_active)
        sign_indices = layout.neighbour_indices[cells[cell_index]] * object_count + object_index.int()[:, None]
        neighbours = signs.flatten().index_select(0, sign_indices.flatten()).view(-1, len(NEIGHBOURS))
        slabs, profiles = layout.slab_indices[:, cells], canvas.flatten(-3, -2)
        x, y, z = (profiles.index_select(-2, 3 * self.side * object_index + rows[cell_index]) for rows in slabs)
        hidden = self.neighbour_embedding(neighbours.to(canvas.dtype)) + self.profile_embedding((x + y + z)[..., 1:])
        hidden = F.relu(hidden)
        for layer in self.hidden_layers:
            hidden = F.relu(layer(hidden))
        x, y, z = (canvas[..., 0].index_select(-1, rows) for rows in slabs)
        canvas_logits, network_logits = x + y + z, 4 * self.out(hidden)[..., 0]
        logits = canvas_logits.flatten(-2).index_copy(-1, object_index * len(cells) + cell_index, network_logits)
        return logits.view_as(canvas_logits).where(is_active, canvas_logits)

    def decode_wavefronts(
        self, canvas: Float[Tensor, "objects 3*side profile"], decode_voxels: Callable[[Tensor], Tensor]
    ) -> Bool[Tensor, "objects x y z"]:
        """Generate volumes in order. `decode_voxels` maps each wavefront's `[objects, cells]` logits to its voxels."""
        signs = _to_signs(torch.zeros(len(canvas), self.side**3, dtype=torch.bool, device=canvas.device))
        for cells in get_neighbour_layout(self.side, canvas.device).wavefronts:
            signs[cells] = 2 * decode_voxels(self.compute_logits(canvas, signs, cells)).T.to(torch.int8) - 1
        return (signs[:-2].T > 0).reshape(-1, self.side, self.side, self.side)

    def compute_all_logits(self, canvas: Tensor, solid: Bool[Tensor, "objects x y z"]) -> Float[Tensor, "*batch cells"]:
        """Compute the logits of known volumes in parallel, by teacher forcing."""
        return self.compute_logits(canvas, _to_signs(solid.flatten(1)), torch.arange(self.side**3, device=solid.device))


class AutoregressiveVolume(TorchDistribution):
    """The distribution of volumes that a `NeighbourLikelihood` defines, given a canvas."""

    arg_constraints: ClassVar = {}
    support = constraints.independent(constraints.boolean, 3)

    def __init__(self, network: NeighbourLikelihood, canvas: Float[Tensor, "*batch 3*side profile"]) -> None:
        self.network, self.canvas = network, canvas
        super().__init__(canvas.shape[:-2], torch.Size([network.side] * 3), validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "AutoregressiveVolume":
        return AutoregressiveVolume(self.network, self.canvas.expand(*batch_shape, -1, -1))

    def log_prob(self, value: Float[Tensor, "*#batch x y z"]) -> Float[Tensor, "*batch"]:
        batch_shape = np.broadcast_shapes(self.batch_shape, value.shape[:-3])
        if value.shape[:-3] != batch_shape[-1:]:  # Otherwise the particles of a volume share its neighbourhoods.
            value = value.expand(*batch_shape, -1, -1, -1).reshape(-1, *self.event_shape)
        canvas = self.canvas.expand(*batch_shape, -1, -1).reshape(-1, len(value), *self.canvas.shape[-2:])
        logits = self.network.compute_all_logits(canvas, value.bool())
        return F.logsigmoid(logits * (2 * value.flatten(1) - 1)).sum(-1).view(batch_shape)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Float[Tensor, "*samples x y z"]:
        canvas = self.canvas.expand(*sample_shape, *self.canvas.shape)
        flat_canvas = canvas.reshape(-1, *canvas.shape[-2:])
        solid = self.network.decode_wavefronts(flat_canvas, lambda logits: logits.sigmoid().bernoulli())
        return solid.view(*canvas.shape[:-2], *self.event_shape).float()
