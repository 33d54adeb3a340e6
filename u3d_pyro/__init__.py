"""Generative models of 3D shape, learned from 2D images, as Pyro programs.

The public names are listed in `__init__.pyi`, and each loads on first use.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
