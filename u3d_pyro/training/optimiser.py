"""The optimiser and its learning-rate schedule."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from u3d_pyro.presets.base import Preset
from u3d_pyro.presets.settings import DEFAULT_GUIDE_DELAY
from u3d_pyro.utils import copy_to_device

WARM_UP_FRACTION, DECAY_FRACTION = 0.02, 0.6  # of the budget
MOMENTUM = 0.9
MAX_GRADIENT_NORM = 1.0
BLOCK_ROWS = 32  # orthogonalised together: whole matrices would cost a fifth of a step
Blocks = Float[Tensor, "count rows columns"]


def get_learning_rate_factor(budget_fraction: float) -> float:
    """The multiplier of the peak learning rate, once `budget_fraction` of the budget is spent."""
    return max(0.0, min(0.05 + budget_fraction / WARM_UP_FRACTION, 1.0, (1 - budget_fraction) / DECAY_FRACTION))


def compute_orthogonalisers(groups: list[Blocks], gain: Tensor | float = 1) -> list[Float[Tensor, "count rows rows"]]:
    """The left factors that move each block's singular values towards `gain`, by Muon's Newton-Schulz iteration."""
    # The iteration multiplies by polynomials of the Gram matrices, which are small and can be padded to one size.
    grams = [blocks.bmm(blocks.mT) for blocks in groups]
    gram = torch.cat([x if x.shape[1] == BLOCK_ROWS else F.pad(x, [0, BLOCK_ROWS - x.shape[1]] * 2) for x in grams])
    scale = 1 / (gram.norm(dim=(1, 2), keepdim=True) + 1e-18)
    identity = torch.eye(BLOCK_ROWS, device=gram.device)
    product, gram = scale.sqrt() * identity, scale * gram
    for remaining in reversed(range(4)):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315).add_(identity, alpha=3.4445)
        product, gram = factor.bmm(product), factor.bmm(gram).bmm(factor) if remaining else gram
    factors = (gain * product).split([blocks.shape[0] for blocks in groups])
    return [factor[:, : blocks.shape[1], : blocks.shape[1]] for factor, blocks in zip(factors, groups, strict=True)]


def split_into_blocks(matrix: Tensor) -> list[Blocks]:
    """Views of the full blocks of rows, and of the remaining rows."""
    block_count, remainder = divmod(matrix.shape[0], BLOCK_ROWS)
    if block_count and remainder:
        return [blocks for rows in matrix.split(block_count * BLOCK_ROWS) for blocks in split_into_blocks(rows)]
    return [matrix.view(block_count or 1, remainder or BLOCK_ROWS, -1)]


def _is_delayed(name: str) -> bool:
    """The guide, and the layers through which the model reads its latents.

    Rough cameras need their corrections from the first step, and those say nothing that the context does.
    """
    return "latent_embedding" in name or (name.startswith("guide.") and "camera_reader" not in name)


def _create_group(parameters: dict[str, Tensor], start: float) -> dict[str, object]:
    """Parameters whose schedule runs from the fraction `start` of the budget to its end. Adam takes only `params`."""
    matrices = {name: value for name, value in parameters.items() if name.endswith("weight") and value.dim() > 1}
    others = [value for name, value in parameters.items() if name not in matrices]
    return {"params": others, "matrices": list(matrices.values()), "start": start}


class _Update(NamedTuple):
    weights: Blocks
    direction: Blocks  # the Nesterov momentum
    scale: float


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum (Jordan et al. 2024) for weight matrices, and Adam for the other parameters.

    Torch's own Muon takes no convolutions and computes in bfloat16, which many CPUs only emulate.
    """

    def __init__(self, parameters: Iterable[tuple[str, Tensor]], config: Preset) -> None:
        trainable = {name: value for name, value in parameters if value.requires_grad and value.numel()}
        learns_context = any(name.startswith("model.") for name in trainable) and any(config.context_views[1:])
        self.guide_delay = (DEFAULT_GUIDE_DELAY if config.guide_delay is None else config.guide_delay) * learns_context
        delayed = {name: value for name, value in trainable.items() if self.guide_delay and _is_delayed(name)}
        immediate = {name: value for name, value in trainable.items() if name not in delayed}
        groups = [_create_group(immediate, 0)] + [_create_group(delayed, self.guide_delay)] * bool(delayed)
        super().__init__(groups, config.learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True)
        self.trainable, self.delayed_parameters = trainable, list(delayed.values())
        self.weight_decay = config.weight_decay

    def update(self, budget_fraction: float) -> Bool[Tensor, ""]:
        """Clip the gradient and take a step at the scheduled learning rate. Returns whether the gradient was finite."""
        for parameter in self.delayed_parameters if budget_fraction < self.guide_delay else ():
            parameter.grad = None
        self.schedule(budget_fraction)
        return self.clip_and_step()

    def schedule(self, budget_fraction: float) -> None:
        """Set each group's learning rate. On a GPU it is a tensor, which a CUDA graph reads when it is replayed."""
        parameter = next(iter(self.trainable.values()))
        for group in self.param_groups:
            fraction = max(0, budget_fraction - group["start"]) / (1 - group["start"])
            rate = self.defaults["lr"] * get_learning_rate_factor(fraction)
            if not (parameter.is_cpu or torch.is_tensor(group["lr"])):
                group["lr"] = torch.empty((), device=parameter.device)
            group["lr"] = rate if parameter.is_cpu else group["lr"].fill_(rate)

    def clip_and_step(self) -> Bool[Tensor, ""]:
        """The part of `update` that a CUDA graph can capture."""
        parameters = list(self.trainable.values())
        gradient_norm = torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        is_finite = copy_to_device(gradient_norm, parameters[0].device).isfinite()
        for group in self.param_groups:
            group["capturable"] = is_finite.is_cuda and torch.cuda.is_current_stream_capturing()
        self.step(is_finite=is_finite)
        return is_finite

    def get_state(self) -> dict[str, Tensor]:
        """The state, keyed by parameter name."""
        states = {name: self.state.get(parameter, {}) for name, parameter in self.trainable.items()}
        return {f"{name}.{key}": value for name, state in states.items() for key, value in state.items()}

    def set_state(self, tensors: dict[str, Tensor]) -> None:
        for full_name, value in tensors.items():
            name, _, key = full_name.rpartition(".")
            self.state[self.trainable[name]][key] = value.clone()

    def move_state_to_parameters(self) -> None:
        for parameter, state in self.state.items():
            state.update({key: value.to(parameter.device) for key, value in state.items()})

    def step(self, closure: None = None, *, is_finite: Bool[Tensor, ""]) -> None:  # type: ignore[override]
        """Unless the gradient `is_finite`, nothing changes. The device decides that, so the host does not wait."""
        gate = is_finite.float()
        self.found_inf = 1 - gate  # Fused Adam skips by this, as it does for torch's `GradScaler`.
        super().step()
        for group in self.param_groups:
            if matrices := [matrix for matrix in group["matrices"] if matrix.grad is not None]:
                self._update_matrices(matrices, (1 - MOMENTUM) * gate, group["lr"] * gate)

    def _update_matrices(
        self, matrices: list[Tensor], gradient_weight: Float[Tensor, ""], rate: Float[Tensor, ""]
    ) -> None:
        updates = [update for matrix in matrices for update in self._prepare_updates(matrix, gradient_weight)]
        factors = compute_orthogonalisers([update.direction for update in updates], rate)
        torch._foreach_mul_([matrix.detach() for matrix in matrices], 1 - rate * self.weight_decay)
        for (weights, direction, scale), factor in zip(updates, factors, strict=True):
            weights.baddbmm_(factor, direction, alpha=-scale)

    def _prepare_updates(self, matrix: Tensor, gradient_weight: Float[Tensor, ""]) -> list[_Update]:
        if matrix not in self.state:
            self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        assert matrix.grad is not None
        gradient = matrix.grad.nan_to_num_()
        direction = gradient.lerp(self.state[matrix]["momentum"].lerp_(gradient, gradient_weight), MOMENTUM)
        # This scale matches Adam's typical update, so that one learning rate serves both.
        scale = 0.2 * max(matrix.numel() // matrix.shape[0], min(BLOCK_ROWS, matrix.shape[0])) ** 0.5
        pairs = zip(split_into_blocks(matrix.detach()), split_into_blocks(direction.contiguous()), strict=True)
        return [_Update(*pair, scale) for pair in pairs]
