"""Read volumes from array files."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool, Shaped
from numpy import ndarray
from torch import Tensor

from u3d_pyro.data.dataset import SPLITS, Dataset, is_dataset
from u3d_pyro.data.io.arrays import MAX_VALUE_COUNT, LazyArray, open_arrays
from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.data.options import MAX_RESOLUTION, ImportOptions
from u3d_pyro.data.splits import get_latest_split, parse_split, tokenise_name
from u3d_pyro.geometry.frame import Frame
from u3d_pyro.utils import InputError, require

LABEL_TOKENS = {"y", "label", "labels", "target", "targets"}


def read_volumes(source: Source, request: ReadRequest) -> Iterator[ReadResult]:
    """Yield every volume of a file. Keys such as `X_test` and `y_test` determine splits and labels."""
    path = source.path
    if is_dataset(path):
        dataset = open_dataset(path, request.options)
        yield from map(dataset.item, range(len(dataset)))
        return
    reject_cube_options(source, request)
    rotation = request.get_rotation()
    with open_arrays(path) as arrays:
        splits, label_keys = {}, {}
        for key, array in arrays.items():
            splits[key] = get_latest_split(source.split, *map(parse_split, key.split("/")))
            if LABEL_TOKENS.intersection(tokenise_name(key)) and len(array.squeezed_shape) < 3:
                label_keys[splits[key]] = key
        candidates = {key: array for key, array in arrays.items() if key not in label_keys.values()}
        keys = _select_volume_keys(candidates, request.options.key, source)
        if unused_keys := [key for key in candidates if key not in keys]:
            yield f"{path}: skipped the arrays {', '.join(unused_keys)}"
        for key in sorted(keys, key=lambda key: SPLITS.index(splits[key])):
            location, split = f"{path}[{key}]" if key else str(path), splits[key]
            shape = arrays[key].squeezed_shape[-3:]
            require_resolution_limit(shape, location)
            require(not request.require_exact or len(set(shape)) == 1, f"{location}: shape {shape} is not a cube")
            count, prefix = math.prod(arrays[key].shape) // math.prod(shape), source.name + f"_{key}" * (len(keys) > 1)
            # The labels are ambiguous if a split has several volume arrays.
            has_labels = split in label_keys and [splits[other] for other in keys].count(split) == 1
            if split in label_keys and not has_labels:
                yield f"{location}: skipped the labels {label_keys[split]}, which fit several arrays; pass --key"
            labels = _read_labels(arrays[label_keys[split]], count, location) if has_labels else None
            for index, values in enumerate(arrays[key].iterate_blocks(math.prod(shape), location)):
                require(values.dtype.kind in "biuf", f"{location}: has the non-numeric dtype {values.dtype}")
                try:
                    occupancy = _binarise_volume(values.reshape(shape), request, f"{location}, volume {index}")
                except InputError as error:
                    yield error
                    continue
                name, label = prefix + f"_{index:05d}" * (count > 1), labels[index] if labels else source.label
                volume = orient_volume(occupancy, rotation)
                yield source.create_item(name=name, split=split, label=label, volume=volume, to_user=rotation)


def open_dataset(path: Path, options: ImportOptions) -> Dataset:
    """Open a dataset as a source, and reject the options that cannot apply to it."""
    message = f"{path}: is a dataset; --up, --centre, --half-side and --hold-out apply only to the original files"
    require(not (options.up or options.centre or options.half_side or options.hold_out), message)
    return Dataset(path)


def reject_cube_options(source: Source, request: ReadRequest) -> None:
    message = f"{source.path}: a volume defines its own cube; --centre and --half-side are for meshes and images"
    require(not (request.options.centre or request.options.half_side), message)
    is_axis = np.count_nonzero(request.get_rotation()[:3, 2]) == 1
    require(is_axis, f"{source.path}: --up must be an axis for a volume, not {request.options.up}")


def require_resolution_limit(shape: tuple[int, ...], source: object) -> None:
    require(max(shape) <= MAX_RESOLUTION, f"{source}: shape {shape} exceeds the limit of {MAX_RESOLUTION}³")


def orient_volume(volume: Shaped[ndarray, "a b c"], rotation: Frame) -> Shaped[Tensor, "x y z"]:
    """Permute and flip the file's axes into the cube's, and pad symmetrically to a cube."""
    axes = np.abs(rotation[:3, :3]).argmax(0)
    flipped_axes = tuple(index for index, axis in enumerate(axes) if rotation[axis, index] < 0)
    volume = np.flip(volume.transpose(axes), flipped_axes)
    if any(padding := [max(volume.shape) - side for side in volume.shape]):
        volume = np.pad(volume, [(total // 2, total - total // 2) for total in padding])
    return torch.from_numpy(volume.copy())


def _select_volume_keys(arrays: dict[str, LazyArray], requested_key: str | None, source: Source) -> list[str]:
    """Return the keys of all cubes and stacks of cubes or, if there are none, of the only 3D array."""
    listing = ", ".join(f"{key} {array.shape}".strip() for key, array in arrays.items()) or "none"
    shapes = {key: array.squeezed_shape for key, array in arrays.items() if requested_key in (None, key) or not key}
    require(shapes, f"{source.path}: has no array{f' {requested_key!r}' if requested_key else 's'}; it has {listing}")
    cubes = [key for key, shape in shapes.items() if len(shape) in (3, 4) and len(set(shape[-3:])) == 1 and all(shape)]
    boxes = [key for key, shape in shapes.items() if len(shape) == 3 and all(shape)]
    require(
        cubes or len(boxes) == 1,
        f"{source.path}: expected an array of shape [x, y, z] or a stack of cubes, but it has {listing}"
        + "; select one with --key" * (len(boxes) > 1),
    )
    return cubes or boxes


def _read_labels(array: LazyArray, count: int, source: str) -> list[str]:
    require(math.prod(array.shape) <= MAX_VALUE_COUNT, f"{source}: its label array of shape {array.shape} is too large")
    values = array.read()
    if values.ndim == 2 and len(values) == count < values.size:
        is_one_hot = values.dtype.kind in "biuf" and values.min() >= 0 and np.allclose(values.sum(1), 1, atol=0.01)
        require(is_one_hot, f"{source}: its labels have shape {values.shape} but are not one-hot; expected one each")
        values = values.argmax(1)
    values = values.ravel()
    require(len(values) == count, f"{source}: {count} volumes, but {len(values)} labels")
    return [str(value.decode() if isinstance(value, bytes) else value).strip() for value in values]


def _clear_invalid_missing_values(volume: ndarray, missing: Bool[Tensor, "x y z"], rotation: Frame) -> ndarray:
    """A missing voxel may hold any marker, such as NaN. Solid ones are kept, since they reveal a wrong `missing`."""
    indices = np.arange(1, volume.size + 1).reshape(volume.shape)  # Padding has the index 0.
    is_missing = np.isin(indices, orient_volume(indices, rotation)[missing].numpy())
    return np.where(is_missing & (volume != volume[~is_missing].max(initial=1)), 0, volume)


def _binarise_volume(volume: ndarray, request: ReadRequest, source: str) -> Bool[ndarray, "a b c"]:
    if request.missing is not None and len(request.missing) == max(volume.shape):
        volume = _clear_invalid_missing_values(volume, request.missing, request.get_rotation())
    low, high = float(volume.min()), float(volume.max())
    require(math.isfinite(low + high), f"{source}: contains NaN or infinity")
    require(
        0 <= low <= high <= 1 or ((volume == 0) | (volume == 255)).all(),
        f"{source}: values range from {low:g} to {high:g}, but occupancy must be 0 to 1 (or only 0 and 255)",
    )
    require(
        not (request.require_exact and ((volume > 0) & (volume < 1)).any()),
        f"{source}: has values between 0 and 1, which would be lost; threshold it first",
    )
    return volume > 0.5
