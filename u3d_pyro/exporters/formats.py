"""The export formats. This module does not import torch, so that `--help` is fast."""

from typing import Literal, get_args

Format = Literal["obj", "ply", "stl", "glb", "binvox", "gif", "html"]
FORMATS: tuple[Format, ...] = get_args(Format)
