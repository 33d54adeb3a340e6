"""Fixed-point evaluation of a network, which gives identical bits on every machine.

Each value is a multiple of 2⁻¹² of magnitude at most 2⁸, stored in float64. Products of two values, and sums of up to
2¹² such products, are then exact in any order, so the thread count, batch size and processor cannot affect them. Each
result is quantised again. Functions such as `exp` are tabulated with `decimal`, whose standard fixes every digit.
"""

import copy
import functools
from collections.abc import Callable
from decimal import ROUND_HALF_EVEN, Context, Decimal, localcontext
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from u3d_pyro.utils import require

# A scale is the number of quantisation steps per unit.
VALUE_SCALE, MAX_VALUE, MAX_TERM_COUNT = 2**12, 2**8, 2**12
LOGIT_SCALE, MAX_LOGIT = 2**6, 16
PROBABILITY_SCALE = 2**24
QUANTISED_OPS = {"linear", "where", "mul", "__mul__", "__rmul__", "add", "__add__", "__radd__"}
QUANTISED_OPS |= {"sub", "__sub__", "__rsub__"}
# These only rearrange or select values, so their results need no quantisation.
VALUE_PRESERVING_OPS = (  # noqa: SIM905
    "relu cat split chunk unbind expand reshape view view_as flatten unflatten to contiguous index_select index_copy "
    "new_zeros __getitem__ __get__ __len__"
).split()
Network = TypeVar("Network", bound=nn.Module)


def quantise(values: Tensor) -> Tensor:
    """Round and clamp to the fixed-point format. A float64 tensor is modified in place."""
    limit = MAX_VALUE * VALUE_SCALE
    return values.double().mul_(VALUE_SCALE).round_().clamp_(-limit, limit).mul_(1 / VALUE_SCALE)


def quantise_network(network: Network) -> Network:
    """Return a float64 copy on the CPU, with quantised weights."""
    network = copy.deepcopy(network).requires_grad_(False).cpu().double()
    for weight in network.state_dict().values():
        weight.copy_(quantise(weight))
    return network


def tabulate_probabilities(function: Callable[[Decimal], Decimal], limit: int, scale: int) -> Float[Tensor, " points"]:
    """Evaluate `function` at each multiple of 1 / `scale` in [-`limit`, `limit`], rounded to multiples of 2⁻²⁴."""
    with localcontext(Context(prec=30, rounding=ROUND_HALF_EVEN)):
        inputs = [Decimal(index) / scale for index in range(-limit * scale, limit * scale + 1)]
        values = [round(PROBABILITY_SCALE * function(x)) for x in inputs]
    return torch.tensor(values, dtype=torch.float64) / PROBABILITY_SCALE


@functools.cache
def _get_sigmoid_table() -> Float[Tensor, " points"]:
    return tabulate_probabilities(lambda x: 1 / (1 + (-x).exp()), MAX_LOGIT, LOGIT_SCALE)


def lookup_sigmoid(logits: Tensor) -> Tensor:
    index = (logits.clamp(-MAX_LOGIT, MAX_LOGIT) * LOGIT_SCALE).round().long()
    return _get_sigmoid_table()[index + MAX_LOGIT * LOGIT_SCALE]


TABULATED_OPS: dict[str, Callable] = {"sigmoid": lookup_sigmoid, "tanh": lambda x: 2 * lookup_sigmoid(2 * x) - 1}


class FixedPointMode(TorchFunctionMode):
    """Quantises the result of each floating-point operation, and rejects operations that it cannot make exact."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if name in TABULATED_OPS:
            return quantise(TABULATED_OPS[name](*args))
        result = function(*args, **kwargs or {})
        outputs = result if isinstance(result, tuple) else (result,)
        if name in VALUE_PRESERVING_OPS or not any(torch.is_tensor(x) and x.is_floating_point() for x in outputs):
            return result
        require(name in QUANTISED_OPS, f"a codec's model must use fixed-point operations, and `{name}` is not one")
        if name == "linear":
            count = args[0].shape[-1]
            require(count < MAX_TERM_COUNT, f"a codec's layers need fewer than {MAX_TERM_COUNT} inputs, not {count}")
        return quantise(result)
