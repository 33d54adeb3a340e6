"""Helpers for Numba kernels and the operators that wrap them.

No kernel may use `fastmath`. Numba optimises a parallel loop twice, and runs one copy after compiling and the other
when loading from its cache; only strict arithmetic makes the two bit-identical.
"""

import functools
import hashlib
import importlib.util
import os
import pkgutil
import shutil
import sysconfig
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import numba
import numpy as np
import torch
from jaxtyping import Float
from numba.extending import is_jitted
from numpy import ndarray
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad

MIN_COMPUTE_CAPABILITY = (8, 0)  # the lowest that Triton supports
MIN_TORCH_FOR_TRITON = "2.10"  # It comes with Triton 3.6, for which the kernels are written.
AutogradContext: TypeAlias = Any  # Callers set their own attributes on torch's `FunctionCtx`.


# For helpers that only kernels call. LLVM inlines them, which compiles much faster than Numba's own inlining.
kernel_function = numba.njit(  # type: ignore[call-overload]
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


@numba.njit
def sum_pairwise(terms: Float[ndarray, " terms"]) -> float:
    """Sum `terms` pairwise, overwriting them. Unlike a running sum, this loop is vectorised."""
    count = np.uint64(len(terms))
    while count > 1:
        half = count >> np.uint64(1)
        count -= half
        for k in range(half):
            terms[k] += terms[count + k]
    return terms[0] if count else terms.dtype.type(0)


def cached_kernel(**options: object) -> Callable[[Callable[..., object]], Any]:
    """`numba.njit(cache=True, **options)`, which also works with no writable cache and notices edits to imports."""

    def decorate(function: Callable[..., object]) -> Any:
        # Numba names its cache files after the function, and checks only the function's own source file.
        function.__qualname__ += f"_{_hash_imports(function.__globals__)}"
        kernel = numba.njit(**options)(function)  # type: ignore[call-overload]
        with suppress(RuntimeError):  # There is no writable directory, so each process compiles the kernel.
            kernel.enable_caching()
        return kernel

    return decorate


def _hash_imports(namespace: Mapping[str, Any]) -> str:
    """A hash of the constants in a module's `namespace`, and of the source of the jitted functions that it imports."""
    digest = hashlib.sha256()
    for value in namespace.values():
        if isinstance(value, int | float | tuple):
            digest.update(repr(value).encode())
        elif is_jitted(value) and (imported := value.py_func.__globals__) is not namespace:
            digest.update(Path(imported["__file__"]).read_bytes() + _hash_imports(imported).encode())
    return digest.hexdigest()[:12]


def define_operator(name: str, cuda: str | None = None) -> Callable[[Callable[..., object]], OpOverload]:
    """Register the decorated function as the CPU implementation of the operator `u3d::<name>`.

    `cuda` names the CUDA implementation as `module:function`. It is imported on first use, since it needs Triton.
    This replaces `torch.library.custom_op`, whose first call spends over a second importing the compiler.
    """

    def register(function: Callable[..., object]) -> OpOverload:
        torch.library.define(f"u3d::{name}", torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(f"u3d::{name}", "cpu", function)
        if cuda:
            torch.library.impl(f"u3d::{name}", "cuda", functools.partial(_call_on_device, cuda))
        if name.endswith("_backward"):  # Without a formula, its derivative would silently be zero.
            torch.library.register_autograd(f"u3d::{name}", _refuse_second_derivative)
        return getattr(torch.ops.u3d, name).default

    return register


def _call_on_device(function_name: str, first: Tensor, *arguments: object) -> object:
    with torch.cuda.device_of(first):  # Triton launches on the current device.
        return pkgutil.resolve_name(function_name)(first, *arguments)


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError("the float32 kernels have no second derivative; use float64 or torch.func.hessian")


def has_kernel(tensor: Tensor, *, cuda: bool = True) -> bool:
    """Whether an operator's kernels accept `tensor`, given whether it has one for `cuda`. If not, use its reference.

    `torch.func` and forward-mode differentiation always need the reference, since the kernels have no rules for them.
    """
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    has_device = tensor.device.type == "cpu" or (cuda and tensor.is_cuda and _supports_triton(tensor.device))
    return has_device and tensor.dtype == torch.float32 and not is_transformed


@functools.cache
def _supports_triton(device: torch.device) -> bool:
    """Triton builds its launchers with a C compiler, which many containers lack."""
    has_compiler = "CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    is_recent = torch.cuda.get_device_capability(device) >= MIN_COMPUTE_CAPABILITY and not torch.version.hip
    has_triton = torch.__version__ >= MIN_TORCH_FOR_TRITON and importlib.util.find_spec("triton") is not None
    return has_compiler and has_headers and is_recent and has_triton


def to_numpy(tensor: Tensor) -> ndarray:
    return tensor.detach().contiguous().numpy()


def sync_thread_count() -> int:
    """Set Numba's thread count to torch's, and return it."""
    torch_threads = torch.get_num_threads()
    numba_threads = min(torch_threads, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    numba.set_num_threads(numba_threads)
    # Starting Numba's pool resets the thread count of the OpenMP runtime, which torch also uses.
    if torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)
    return numba_threads
