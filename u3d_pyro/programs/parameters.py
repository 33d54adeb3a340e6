"""A module's parameters in Pyro's global param store, under stable names."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import pyro
import torch
from pyro.distributions import constraints
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from u3d_pyro.utils import require

# The tensors that modules have put in the store. Any other tensor under such a name was loaded into it.
_MODULE_TENSORS = WeakIdKeyDictionary()
_SUPERSEDED = WeakIdKeyDictionary()  # for a loaded tensor, the modules whose weights were set after it was loaded
_USES_STORE = ContextVar("uses_param_store", default=True)


class ProgramModule(nn.Module):
    """A module that is a Pyro program: each call registers its parameters as `<param_prefix>.<attribute path>`.

    The module always computes with its own parameters, so two modules with the same names cannot shadow each other.
    The store refers to the one that was last called with gradients enabled; to keep both there, set one's
    `param_prefix`. Values that are loaded into the store go to the next module called, unless `train` or `load` gave it
    its weights later.
    """

    param_prefix: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.adopt_loaded_parameters()
        if _USES_STORE.get() and torch.is_grad_enabled():
            stored = dict(pyro.get_param_store().named_parameters())
            for name, parameter in self.named_parameters(self.param_prefix):
                if parameter.requires_grad:
                    if stored.get(name) is not parameter:
                        _bind_parameter(self, name, parameter, stored.get(name))
                    pyro.param(name)
        return super().__call__(*arguments, **keywords)

    def adopt_loaded_parameters(self) -> None:
        """Copy into the module the values that `pyro.get_param_store().load` has put under its names."""
        stored = pyro.get_param_store().named_parameters() if _USES_STORE.get() else ()
        if not (loaded := {name: value for name, value in stored if value not in _MODULE_TENSORS}):
            return
        loaded = {name: value for name, value in loaded.items() if self not in _SUPERSEDED.get(value, ())}
        parameters = {name: value for name, value in self.named_parameters(self.param_prefix) if name in loaded}
        for name, parameter in parameters.items():
            require(
                loaded[name].shape == parameter.shape,
                f"{name} has shape {tuple(loaded[name].shape)} in Pyro's param store and {tuple(parameter.shape)} in "
                "the module; use the config that it was saved with, or call pyro.clear_param_store()",
            )
        for name, parameter in parameters.items():
            parameter.detach().copy_(loaded[name].detach())
            _bind_parameter(self, name, parameter, loaded[name])

    def __getstate__(self) -> dict[str, Any]:
        for parameter in self.parameters():
            vars(parameter).pop("unconstrained", None)  # Pyro's weak reference, which cannot be pickled.
        return super().__getstate__()


def supersede_loaded_parameters(*modules: nn.Module) -> None:
    """Keep trained modules from adopting the values that were loaded into the store earlier."""
    for _, value in pyro.get_param_store().named_parameters():
        _SUPERSEDED.setdefault(value, weakref.WeakSet()).update(modules)


def _bind_parameter(module: nn.Module, name: str, parameter: nn.Parameter, previous: Tensor | None) -> None:
    # Another live module's parameter keeps its name in the store, since its optimiser's state is saved under it.
    if previous is not None and not (isinstance(previous, nn.Parameter) and previous in _MODULE_TENSORS):
        del pyro.get_param_store()[name]
    if parameter not in _MODULE_TENSORS:
        weakref.finalize(module, _release_parameter, name, parameter).atexit = False
    _store_tensor(name, parameter)


def _release_parameter(name: str, parameter: nn.Parameter) -> None:
    """Forget a collected module's parameter. Its value can still be saved, until another module takes the name."""
    store = pyro.get_param_store()
    if store._params.get(name) is parameter:
        _store_tensor(name, parameter.detach())
    store._param_to_name.pop(parameter, None)  # The store has no public method that removes a displaced tensor.
    _MODULE_TENSORS.pop(parameter, None)


def _store_tensor(name: str, tensor: Tensor) -> None:
    _MODULE_TENSORS[tensor] = True
    pyro.get_param_store().set_state({"params": {name: tensor}, "constraints": {name: constraints.real}})


@contextmanager
def bypass_param_store() -> Iterator[None]:
    """Within it, modules neither read nor write the param store."""
    token = _USES_STORE.set(False)
    try:
        yield
    finally:
        _USES_STORE.reset(token)


@contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Within it, dropout is off and batch normalisation uses its running statistics."""
    # cuDNN differentiates a recurrent layer only in training mode, which without dropout changes nothing else.
    modules = (x for x in network.modules() if not isinstance(x, nn.RNNBase) or x.dropout)
    training_modules = [module for module in modules if module.training]
    try:
        for module in training_modules:
            module.training = False
        yield
    finally:
        for module in training_modules:
            module.training = True


@contextmanager
def freeze_parameters(*parts: nn.Module | Tensor) -> Iterator[None]:
    """Within it, gradients pass through the modules and parameters in `parts`, but none is computed for them."""
    parameters = [x for part in parts for x in (part.parameters() if isinstance(part, nn.Module) else [part])]
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
