"""Read the inputs of a trained run: importable files, or a voxel mask."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from u3d_pyro.data.dataset import is_dataset
from u3d_pyro.data.discovery import find_sources
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.io import arrays
from u3d_pyro.data.io.images import PathResolver
from u3d_pyro.data.io.source import ReadRequest, Source
from u3d_pyro.data.io.unposed import find_mask
from u3d_pyro.data.io.volumes import open_dataset
from u3d_pyro.data.item import Item
from u3d_pyro.data.options import ImportOptions, MaskColour, Placement
from u3d_pyro.data.photos import is_picture, read_picture
from u3d_pyro.geometry.frame import Frame, get_half_side
from u3d_pyro.utils import MAX_IMAGE_SIZE, InputError, PathLike, console, require

HALVES = [f"{side}-{axis}" for axis in "xyz" for side in ("low", "high")]
MIN_SIZE_LIMIT = 256  # for the multiscale networks, since the object may span only a small part of an image


def read_objects(
    path: PathLike,
    domain: Domain,
    *,
    split: str | None = None,
    objects: int | None = None,
    missing: Bool[Tensor, "x y z"] | None = None,
    exactly: bool = False,
    placement: Placement | None = None,
    masks: MaskColour = "auto",
    depth_scale: float | None = None,
) -> Iterator[Item]:
    """Read objects as inputs for a trained run.

    Args:
        path: A dataset file, or any file or directory that `import_data` accepts.
        domain: The run's `domain`, which sets the image size and voxel resolution. A dataset is read as stored.
        split: Read only this split.
        objects: The maximum number of objects; by default all.
        missing: Voxels whose values in an array or mesh file are ignored and read as empty, `[x, y, z]`.
        exactly: Reject an array that is not a cube or has values strictly between 0 and 1.
        placement: The cube in the files' coordinates; by default it is inferred.
        masks: The object's colour in the masks of posed images, as for `import_data`.
        depth_scale: The depth of one unit in a depth file, as for `import_data`.

    Returns:
        A lazy iterator over the objects.

    Raises:
        InputError: If there are no objects, or on reaching one that cannot be read.
    """
    require(objects is None or objects >= 1, f"objects must be at least 1, not {objects}")
    size = max(*domain.size, MIN_SIZE_LIMIT * domain.estimates_poses) or MAX_IMAGE_SIZE
    options = ImportOptions(size=size, resolution=domain.resolution or None, masks=masks, depth_scale=depth_scale)
    options = replace(options, **asdict(placement or Placement()))
    if is_dataset(Path(path)):
        dataset = open_dataset(Path(path), options)
        return itertools.islice(map(dataset.item, dataset.split(split) if split else range(len(dataset))), objects)
    training_frame = np.array(domain.to_user)
    request = ReadRequest(options, training_frame, domain.one_object, missing, exactly)
    request = replace(request, min_distance=domain.distance_limits[0], mesh_extent=domain.volume_extent)
    items = _read_items(Path(path), request, split, domain)
    items = items if missing is None else map(partial(_clear_missing_voxels, missing), items)
    return itertools.islice(items if options.up else _warn_on_up_mismatch(items, training_frame), objects)


def _clear_missing_voxels(missing: Bool[Tensor, "x y z"], item: Item) -> Item:
    """Warn if the volume looks like a fragment that lacks another half than `missing`."""
    if (volume := item.volume) is None or volume.shape != missing.shape:
        return item
    if ignored_count := int(volume[missing].sum()):
        halves = {name: _create_half_mask(name, len(volume)) for name in HALVES}
        if empty_names := [name for name, half in halves.items() if not volume[half].any() and not missing[half].all()]:
            console.print(
                f"{item.source}: {ignored_count} solid voxels are ignored as missing, while its half {empty_names[0]} "
                "is empty; check --missing, whose z is up"
            )
    return replace(item, volume=volume & ~missing)


def _warn_on_up_mismatch(items: Iterator[Item], training_frame: Frame) -> Iterator[Item]:
    has_warned = False
    for item in items:
        up, training_up = (frame[:3, 2] / get_half_side(frame) for frame in (item.to_user, training_frame))
        if not has_warned and up.max() > 0.999 and up @ training_up < 0.5:
            has_warned = True
            console.print(
                f"{item.source}: is assumed to have {'xyz'[up.argmax()]} up, unlike the training files; see --up"
            )
        yield item


def _read_items(path: Path, request: ReadRequest, split: str | None, domain: Domain) -> Iterator[Item]:
    """Yield objects, and raise at an unreadable one: unlike for an import, the user expects a result for each."""
    (sources, warnings), has_items = find_sources(path), False
    if split and any(source.split for source in sources):
        sources = [source for source in sources if source.split in (None, split)]
    if domain.estimates_poses:
        read_photo = partial(_read_photo, domain, PathResolver())
        sources = [replace(x, reader=read_photo) if is_picture(x.path) and x.path.is_file() else x for x in sources]
    for result in itertools.chain(warnings, *(source.read(request) for source in sources)):
        if isinstance(result, InputError):
            raise result
        if isinstance(result, str):
            console.print(result)
        elif split in (None, result.split):
            has_items = True
            yield result
    detail = f" in split {split!r}; a split that an import sampled exists only in its dataset file" if split else ""
    require(has_items, f"{path}: has no objects{detail}")


def _read_photo(domain: Domain, resolver: PathResolver, source: Source, request: ReadRequest) -> Iterator[Item]:
    request.options.require_photo_options(source.path)
    item = read_picture(source.path, domain, mask=find_mask(source.path, resolver))
    yield replace(item, name=source.name, split=source.split or item.split)


def read_missing(missing: str, domain: Domain, placement: Placement | None = None) -> Bool[Tensor, "x y z"]:
    """Build the mask of the voxels to complete.

    Args:
        missing: A half of the cube, such as `low-x` or `high-z`, or an array file that is 1 at the missing voxels.
        domain: The run's `domain`, which sets the resolution.
        placement: Gives the file's up axis. Its other fields are ignored.

    Returns:
        A mask that is True at the missing voxels, `[x, y, z]`.

    Raises:
        InputError: If `missing` is neither a half nor a file with one volume at the run's resolution.
    """
    side = domain.resolution
    domain.require_volumes(side, missing)
    if missing in HALVES:
        return _create_half_mask(missing, side)
    is_array_file = Path(missing).suffix.lower() in arrays.EXTENSIONS
    require(is_array_file, f"{missing}: is neither a half, such as low-x, nor a .npy file")
    first, *others = read_objects(missing, domain, objects=2, placement=Placement(placement.up if placement else None))
    require(not others, f"{missing}: contains several masks; expected one")
    return domain.get_volume(first)


def _create_half_mask(name: str, side: int) -> Bool[Tensor, "x y z"]:
    low = torch.arange(side) < side // 2
    return (low if name.startswith("low") else ~low).expand(side, side, side).movedim(2, "xyz".index(name[-1]))
