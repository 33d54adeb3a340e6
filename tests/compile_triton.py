"""Compile each Triton kernel that the operators launch, with no GPU, and print its resource usage as a JSON line."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from u3d_pyro.ops.carve import cuda as carve
from u3d_pyro.ops.lift import cuda as lift
from u3d_pyro.ops.march import cuda as march
from u3d_pyro.ops.march.reference import DENSITY, MEAN, QUANTILE
from u3d_pyro.ops.rasterise import cuda as rasterise
from u3d_pyro.ops.trilinear import cuda as trilinear


def compile_kernel(kernel, *arguments, grid, warmup, **options):
    """Specialise as a launch does: on integers that equal 1, and on integers and pointers that 16 divides."""
    for arch in (80, 90):
        backend = make_backend(target := GPUTarget("cuda", arch, 32))
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **options)
        parsed_options, *specialisation = kernel._pack_args(backend, options, *bound)
        compiled = triton.compile(ASTSource(kernel, *specialisation), target, vars(parsed_options))
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        usage = {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
        print(json.dumps({"name": compiled.name, "arch": arch} | usage))


triton.JITFunction.run = compile_kernel
view_count, size = 1, 32  # as in most training steps
canvas, logits = torch.zeros(2, size, size, size, 4), torch.zeros(2, *[size + 2] * 3)
matrices, images = torch.zeros(2, view_count, 3, 4), torch.zeros(2, view_count, size, size)
for mode in (MEAN, DENSITY, QUANTILE):
    planes, peaks = march.forward(canvas, matrices, images, mode, 1.0, 1)
for mode in (MEAN, DENSITY):
    march.backward(canvas, matrices, images, mode, 1.0, images, peaks, planes)
trilinear.forward(logits, canvas, matrices, images, MEAN, 1.0)
trilinear.backward(logits, canvas, matrices, images, MEAN, 1.0, images, peaks, planes)
lifted = lift.forward(torch.zeros(*images.shape, 32), matrices, size, size)
lift.backward(lifted, matrices, size, view_count, size, size)
carve.forward(images, images, matrices, size)
points, faces = torch.zeros(2, 3, 3), torch.tensor([[0, 1, 2]] * 80)
for sigmoid in (False, True):
    rasterise.backward(points, faces, 0.5, sigmoid, rasterise.forward(points, faces, size, size, 0.5, sigmoid)[0])
