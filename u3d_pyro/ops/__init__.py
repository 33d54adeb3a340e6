"""Tensor-level operators, one package each.

In each package, `reference.py` defines the operator in torch and runs on any device, `cpu.py` holds its Numba
kernels, and any `cuda.py` its Triton kernels. `__init__.py` holds the entry point, which selects between them, and the
`torch.library` registration.
"""
