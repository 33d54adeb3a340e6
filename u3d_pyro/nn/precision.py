"""Reduced precision for the convolutional networks alone. Cameras, rendering and log-densities need float32."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_BFLOAT16_DEVICE: ContextVar[str | None] = ContextVar("bfloat16_device", default=None)


@contextmanager
def use_bfloat16(device_type: str | None) -> Iterator[None]:
    """Within it, the functions that allow it compute in bfloat16 on that type of device. None turns that off."""
    token = _BFLOAT16_DEVICE.set(device_type)
    try:
        yield
    finally:
        _BFLOAT16_DEVICE.reset(token)


def allow_bfloat16(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let `use_bfloat16` apply to a function. Its results are float32 either way."""

    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if (device_type := _BFLOAT16_DEVICE.get()) is None:
            return function(*arguments, **keywords)
        with use_bfloat16(None), torch.autocast(device_type, torch.bfloat16, cache_enabled=False):
            return tree_map_only(Tensor, Tensor.float, function(*arguments, **keywords))

    return wrapper
