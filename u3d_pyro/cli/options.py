"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import tyro

from u3d_pyro.exporters.formats import Format

Formats = Annotated[tuple[Format, ...], tyro.conf.arg(help="The files to write of each shape, beside the .npy arrays.")]
ModelFile = Annotated[
    Path | None,
    tyro.conf.arg(
        help="A Python file that defines Model, or a shipped model's name. A run trained with one needs it again."
    ),
]
GuideFile = Annotated[
    Path | None,
    tyro.conf.arg(
        help="A Python file that defines Guide, or a shipped guide's name. A run trained with one needs it again."
    ),
]
Split = Annotated[str | None, tyro.conf.arg(help="Use only the objects of this split.")]
Objects = Annotated[int | None, tyro.conf.arg(help="Stop after this many objects.")]
Workers = Annotated[
    int | None, tyro.conf.arg(help="Processes that score objects on a CPU; by default one per thread, up to 8.")
]
Device = Annotated[
    Literal["cpu", "cuda", "auto"], tyro.conf.arg(help="Where the model runs. With no CUDA device, it is the CPU.")
]
