"""Routes operators on CPU tensors to their Triton kernels: on a GPU if there is one, or else in the interpreter."""

import pkgutil

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

# The interpreter's time grows with the number of programs, and hardly with their size.
INTERPRETER_BLOCK_SIZES = {
    "march.cuda.BLOCK_SIZE": 16384,
    "trilinear.cuda.BLOCK_SIZE": 1024,
    "lift.cuda.BLOCK_SIZE": 1024,
    "carve.cuda.BLOCK_SIZE": 2048,
    "rasterise.cuda.FACE_BLOCK": 256,
}


class TritonDispatch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.call_count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace != "u3d":
            return operator(*arguments, **(options or {}))
        self.call_count += 1
        if torch.cuda.is_available():
            result = operator(*tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments))
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)
        package, _, direction = operator.name().removeprefix("u3d::").partition("_")
        with np.errstate(all="ignore"):  # Masked threads compute with arbitrary values.
            return pkgutil.resolve_name(f"u3d_pyro.ops.{package}.cuda:{direction or 'forward'}")(*arguments)
