"""The arguments and results of a reader."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxtyping import Bool
from torch import Tensor

from u3d_pyro.data.item import Item
from u3d_pyro.data.options import ImportOptions
from u3d_pyro.geometry.frame import Frame, create_upright_frame
from u3d_pyro.utils import InputError, translate_read_errors

ReadResult = Item | InputError | str  # an object, the error for an unreadable object, or a warning
Reader = Callable[["Source", "ReadRequest"], Iterator[ReadResult]]


@dataclass(frozen=True, eq=False)
class ReadRequest:
    """The user's options, and the constraints of the trained run, if any, that receives the objects."""

    options: ImportOptions
    training_frame: Frame | None = None  # the default cube for posed images that have the same up axis
    force_training_frame: bool = False  # use that cube regardless of the images
    missing: Bool[Tensor, "x y z"] | None = None  # voxels whose values need not be valid
    require_exact: bool = False  # reject a volume that would be thresholded or padded
    mask_directory: Path | None = None  # where estimated masks are saved
    mesh_extent: float = 1  # the fraction of the cube's side that a mesh spans by default
    min_distance: float = 0  # of a camera from the centre of the default cube, in half sides, for it to be used

    def get_rotation(self, default_up: str = "z") -> Frame:
        """Return the frame that rotates the cube's z axis to the files' up axis."""
        return create_upright_frame(self.options.up or default_up)


@dataclass(frozen=True)
class Source:
    """A file or directory, with its reader and the default name, split and label of its objects."""

    reader: Reader
    path: Path
    name: str
    split: str | None = None  # None unless its path names one
    label: str = ""

    def create_item(self, **fields: Any) -> Item:
        return replace(Item(self.name, self.split or "train", self.label, file=self.path), **fields)

    def read(self, request: ReadRequest) -> Iterator[ReadResult]:
        """Yield the reader's results. If it fails, yield its `InputError` instead of raising it."""
        try:
            with translate_read_errors(self.path, "an object", RuntimeError):
                yield from self.reader(self, request)
        except InputError as error:
            yield InputError(str(error))  # Drops the traceback, which references the file's content.
