"""An opt-in cache, with which a model reuses the steps that its guide has just computed."""

import functools
from collections.abc import Callable
from contextlib import ContextDecorator
from contextvars import ContextVar
from typing import Concatenate, ParamSpec, Self, TypeVar

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import nn

from u3d_pyro.structures import Batch

Module = TypeVar("Module", bound=nn.Module)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ACTIVE_CACHES: ContextVar[tuple["ForwardCache", ...]] = ContextVar("active_caches", default=())


class ForwardCache(ContextDecorator):
    """A context in which `Guide.encode` and the model's `start`, `step` and `develop` run once for the same arguments.

    A recurrent guide runs the model's steps, and the model then repeats them on the same latents. Enclose one loss
    evaluation to skip the repeat: the weights and the batch must not change inside. A call that has Pyro sites is
    never cached.

    Args:
        encodings_only: Cache only the calls that take no latents, for many evaluations on one batch.
    """

    def __init__(self, *, encodings_only: bool = False) -> None:
        self.encodings_only = encodings_only

    def __enter__(self) -> Self:
        self._entries: dict[tuple[object, ...], tuple[tuple[object, ...], object]] = {}
        self._parameters: dict[nn.Module, list[nn.Parameter]] = {}
        self._token = _ACTIVE_CACHES.set((*_ACTIVE_CACHES.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _ACTIVE_CACHES.reset(self._token)
        del self._entries, self._parameters

    def _call(self, method: Callable[..., object], module: nn.Module, arguments: tuple[object, ...]) -> object:
        if module not in self._parameters:
            self._parameters[module] = list(module.parameters())
        # A result that was computed with frozen weights, or under `no_grad`, lacks their gradient.
        trainable = torch.is_grad_enabled() and tuple(weight.requires_grad for weight in self._parameters[module])
        key = method, module, trainable, *map(id, arguments)
        if key in self._entries:
            return self._entries[key][1]
        with _SiteDetector() as detector:
            result = method(module, *arguments)
        if not detector.has_sites:
            self._entries[key] = arguments, result  # Holding the arguments keeps their ids unique.
        return result


class _SiteDetector(Messenger):
    has_sites = False

    def _process_message(self, msg: Message) -> None:
        self.has_sites = True


def cacheable(
    method: Callable[Concatenate[Module, Arguments], Result],
) -> Callable[Concatenate[Module, Arguments], Result]:
    """Let the outermost suitable `ForwardCache`, if one is active, store a method's result."""

    @functools.wraps(method)
    def wrapper(module: Module, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for cache in () if keywords else _ACTIVE_CACHES.get():
            if not cache.encodings_only or isinstance(arguments[0], Batch):
                return cache._call(method, module, arguments)  # type: ignore[return-value]
        return method(module, *arguments, **keywords)

    return wrapper
