"""Errors, atomic files, seeding, progress bars and device transfers.

Each name in `__init__.pyi` is imported on first use, so that `--help` need not import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
