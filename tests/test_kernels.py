import importlib
import json
import os
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT
from numba.extending import is_jitted

import u3d_pyro as u3d
from u3d_pyro.utils.kernels import sum_pairwise


def test_no_kernel_uses_fastmath():
    """With `fastmath`, a freshly compiled kernel differs from a cached one, which other tests would rarely detect."""
    names = [module.name for module in pkgutil.walk_packages(u3d.__path__, "u3d_pyro.")]
    names = [name for name in names if "__" not in name and not name.endswith(".cuda")]
    kernels = {value for name in names for value in vars(importlib.import_module(name)).values() if is_jitted(value)}
    assert len(kernels) > 20
    assert [kernel for kernel in kernels if kernel.targetoptions.get("fastmath")] == []


def test_sum_pairwise_adds_every_term_once():
    assert [sum_pairwise(2.0 ** np.arange(count)) for count in range(40)] == [2**count - 1 for count in range(40)]


def test_triton_kernels_compile_for_ampere_and_hopper_without_spills():
    pytest.importorskip("triton")
    command, environment = [sys.executable, ROOT / "tests/compile_triton.py"], os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    kernels = [json.loads(line) for line in output.splitlines()]
    names = [f"_{operator}_kernel" for operator in ("march", "trilinear", "lift", "carve", "rasterise")]
    assert {(kernel["name"], kernel["arch"]) for kernel in kernels} == {(n, a) for n in names for a in (80, 90)}
    assert [kernel for kernel in kernels if kernel["STACK"] or kernel["LOCAL"] or not kernel["REG"]] == []
