"""Import options. This module must not import torch, so that `--help` starts quickly."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from u3d_pyro.utils import require, require_image_size

MAX_RESOLUTION = 512
DEFAULT_MESH_RESOLUTION = 32
SHEET_SUFFIX = ".sheet.png"  # of the contact sheets that `data show` writes, and an import skips
Axis = Literal["x", "y", "z", "-x", "-y", "-z"]
MaskColour = Literal["auto", "white", "black"]


@dataclass(frozen=True)
class Placement:
    """The position and orientation of the model's cube in the files' coordinates. Unset values are inferred.

    Args:
        up: The up axis or vector. The default is z, except y for glTF; for posed images it follows from the cameras.
        centre: Centre of the cube in the files' coordinates, for meshes and posed images.
        half_side: Half the side length of the cube, in the files' units.

    Raises:
        InputError: If a value is out of range.
    """

    up: Axis | tuple[float, float, float] | None = None
    centre: tuple[float, float, float] | None = None
    half_side: float | None = None

    def __post_init__(self) -> None:
        up, centre, half_side = self.up, self.centre, self.half_side
        if up is None or isinstance(up, str):
            is_valid_up = up in (None, *get_args(Axis))
        else:
            is_valid_up = len(up) == 3 and 0 < math.hypot(*up) < math.inf
            object.__setattr__(self, "up", tuple(up))  # An array has no truth value.
        require(is_valid_up, f"up must be one of {', '.join(get_args(Axis))} or a non-zero 3D vector, not {up!r}")
        is_valid_centre = centre is None or (len(centre) == 3 and math.isfinite(sum(centre)))
        require(is_valid_centre, f"centre must be three finite numbers, not {centre}")
        require(half_side is None or 0 < half_side < math.inf, f"half_side must be positive, not {half_side}")


@dataclass(frozen=True)
class ImportOptions(Placement):
    """The settings of an import, which include the placement of the cube.

    Args:
        size: Maximum length of an image's longer side, in pixels. Larger images are downscaled.
        resolution: Voxels along each side. By default 32 for meshes, and unchanged for volumes.
        masks: The object's colour in the masks of images. It is checked against the cameras only if it is `auto`.
        depth_scale: The depth of one unit in a depth file, in the poses' units; by default what the files state.
        key: Name of the only array to read from a .npz, .mat or HDF5 file.
        include: Import only the files and directories that match one of these glob patterns, such as `*.glb`.
        exclude: Skip the files and directories that match one of these glob patterns, such as `*collision*`.
        hold_out: Move every n-th view of each training object to the test split, for single-object datasets.
        min_voxels: Skip volumes with fewer occupied voxels than this.
        drop_duplicates: Skip every duplicate of an earlier object.
        workers: Number of reader processes for a large import; by default one per core. Affects only the speed.
        seed: Random seed for the validation split, if the files define none.

    Raises:
        InputError: If a value is out of range.
    """

    size: int = 64
    resolution: int | None = None
    key: str | None = None
    hold_out: int = 0
    min_voxels: int = 0
    drop_duplicates: bool = False
    workers: int | None = None
    seed: int = 0
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    masks: MaskColour = "auto"
    depth_scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("include", "exclude"):
            value = getattr(self, name)
            object.__setattr__(self, name, patterns := (value,) if isinstance(value, str) else tuple(value))
            require(all(pattern.strip("./") for pattern in patterns), f"{name} has an empty pattern: {patterns}")
        require_image_size(self.size)
        require(self.masks in get_args(MaskColour), f"masks must be auto, white or black, not {self.masks!r}")
        scale = self.depth_scale
        require(scale is None or 0 < scale < math.inf, f"depth_scale must be positive, not {scale}")
        require(
            self.resolution is None or 2 <= self.resolution <= MAX_RESOLUTION,
            f"resolution must be 2 to {MAX_RESOLUTION}, not {self.resolution}",
        )
        require(self.hold_out == 0 or self.hold_out >= 2, f"hold_out must be 0 or at least 2, not {self.hold_out}")
        require(self.workers is None or self.workers >= 0, f"workers must be zero or more, not {self.workers}")

    def require_photo_options(self, path: object) -> None:
        """Refuse the options that only posed images and shapes take."""
        message = f"{path}: a photo takes no --up, --centre, --half-side, --masks or --depth-scale"
        require(self == ImportOptions(size=self.size), message)
