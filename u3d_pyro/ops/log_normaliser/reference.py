"""The reference implementation of the log-normaliser."""

import torch
from jaxtyping import Float
from torch import Tensor


def compute_log_normalisers(
    probs: Float[Tensor, "*views pixels"], gains: Float[Tensor, " shifts"]
) -> Float[Tensor, "*views shifts"]:
    return torch.stack([(probs * gain).log1p().sum(-1) for gain in gains], -1)
