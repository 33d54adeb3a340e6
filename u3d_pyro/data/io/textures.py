"""Collect a mesh file's colours and textures into an `Appearance`."""

import io
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray
from PIL import Image

from u3d_pyro.data.io.images import DECODE_ERRORS, MAX_PIXEL_COUNT, PathResolver, convert_to_rgba
from u3d_pyro.structures import Appearance, Texture
from u3d_pyro.structures.appearance import REPEAT

MAX_TEXTURE_SIZE = 1024
MAX_TEXTURE_PIXELS = 64 * MAX_TEXTURE_SIZE**2  # of all textures of a mesh, as stored
TEXTURE_DIRECTORIES = "", "textures/", "../textures/", "../materials/textures/"  # The last is Gazebo's, and GSO's.
MIN_DEFAULT_GREY = 0.3
Faces = slice | ndarray  # selects faces
Reader = Callable[[], bytes | memoryview]  # It is called once, however many primitives share the image.


class AppearanceBuilder:
    """Its faces start white. A texture that cannot be read is left out, with an entry in `problems`."""

    def __init__(self, path: Path, face_count: int) -> None:
        self.path, self.problems = path, list[str]()
        self.colours, self.uv = np.ones((face_count, 3, 3), np.float32), np.zeros((face_count, 3, 2), np.float32)
        self._texture_indices, self._textures = np.full(face_count, -1), list[Texture]()
        self._indices_by_source: dict[object, int] = {}
        self._resolver = PathResolver()

    def find_file(self, names: Iterable[str]) -> Path | None:
        """Find the first name that exists below the parent of the mesh's directory. A mesh reaches no other file."""
        directory = Path(os.path.abspath(self.path)).parent  # noqa: PTH100
        matches = filter(None, (self._resolver.find(directory, name) for name in names))
        files = (Path(os.path.normpath(file)) for file in matches)
        return next((file for file in files if file.is_relative_to(directory.parent) and file.is_file()), None)

    def set_texture(
        self, faces: Faces, name: str, read: Reader | None = None, wrap_modes: tuple[int, int] = (REPEAT, REPEAT)
    ) -> bool:
        """Give `faces` the image that `read` returns, or else the file `name`. Return whether it could be read."""
        if (name, wrap_modes) not in self._indices_by_source:
            try:
                self._textures.append(Texture(self._read_pixels(name, read), wrap_modes))
                self._indices_by_source[name, wrap_modes] = len(self._textures) - 1
            except (OSError, ValueError, *DECODE_ERRORS) as error:
                self.problems.append(f"the texture {name} ({error})")
                self._indices_by_source[name, wrap_modes] = -1
        self._texture_indices[faces] = index = self._indices_by_source[name, wrap_modes]
        return index >= 0

    def build(self) -> Appearance | None:
        """Return None for a uniform grey that is not dark, which is what exporters write for no material."""
        if not (np.isfinite(self.colours).all() and np.isfinite(self.uv).all()):
            raise ValueError("a colour or texture coordinate is NaN or infinite")
        if not self._textures and np.ptp(self.colours) < 0.02 and self.colours.min() > MIN_DEFAULT_GREY:
            return None
        colours, uv, indices = map(torch.from_numpy, (self.colours.clip(0, 1), self.uv, self._texture_indices))
        return Appearance(colours, uv, indices, tuple(self._textures))

    def _read_pixels(self, name: str, read: Reader | None) -> torch.Tensor:
        base_name = name.replace("\\", "/").rpartition("/")[2]
        file = None if read else self.find_file([name, *(prefix + base_name for prefix in TEXTURE_DIRECTORIES)])
        if not (read or file):
            raise ValueError("no such file, or it is outside the parent of the mesh's directory")
        if sum(texture.pixels[..., 0].numel() for texture in self._textures) >= MAX_TEXTURE_PIXELS:
            raise ValueError(f"the mesh's textures exceed the limit of {MAX_TEXTURE_PIXELS:,} pixels")
        with Image.open(io.BytesIO(read()) if read else str(file)) as image:
            if image.width * image.height > MAX_PIXEL_COUNT:
                raise ValueError(f"it exceeds the limit of {MAX_PIXEL_COUNT:,} pixels")
            image.draft(None, (MAX_TEXTURE_SIZE, MAX_TEXTURE_SIZE))
            rgb = image if image.mode == "RGB" else convert_to_rgba(image, Path(name), 16)[0].convert("RGB")
            size = min(rgb.width, MAX_TEXTURE_SIZE), min(rgb.height, MAX_TEXTURE_SIZE)
            return torch.from_numpy(np.array(rgb.resize(size, Image.Resampling.BOX)))


def flip_v(uv: Float[ndarray, "*points 2"]) -> Float[ndarray, "*points 2"]:
    """Convert from the convention of OBJ and PLY, whose v points up the image."""
    return uv * [1, -1] + [0, 1]


def normalise_colours(colours: Float[ndarray, "*points 3"]) -> Float[ndarray, "*points 3"]:
    """Scale colours from a text file, which may range up to 1 or 255."""
    return colours / 255 if colours.max(initial=0) > 1.5 else colours
