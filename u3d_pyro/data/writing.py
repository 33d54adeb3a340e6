"""Stream objects into a new dataset file."""

import hashlib
import io
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy import ndarray
from zlib_ng import zlib_ng

from u3d_pyro.data.dataset import FORMAT, SPLITS, VERSION, Dataset
from u3d_pyro.data.digests import HASHED_KEYS, Digests, hash_arrays, select_hashed_views
from u3d_pyro.data.item import Item
from u3d_pyro.data.splits import add_validation_split
from u3d_pyro.structures import has_hue
from u3d_pyro.utils import PathLike, require, require_writable_output, stage_output

COMPRESSION_LEVEL = 4
BUFFER_BYTES = 2**21  # buffered for each array before a write
MAX_SMALL_ROW_SIZE = 16  # Rows with at most this many values are stored several to a chunk.
BYTES_PER_CHUNK = 2**16  # of encoded appearances, which are mostly compressed already
SMALL_ROWS_PER_CHUNK = {"meshes": 4096, "views": 32, "solids": 32}


class DeferredErrorFile(io.FileIO):
    """A file that records write errors and raises them later, because a failed write can crash HDF5."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        remaining = memoryview(content).cast("B")
        try:
            while remaining:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        return 0 if self.error else super().truncate(size)

    def raise_deferred_error(self) -> None:
        if self.error:
            raise self.error

    def __exit__(self, *_: object) -> None:
        self.close()
        self.raise_deferred_error()


class ArrayAppender:
    """Buffers rows and appends them to one resizable HDF5 array."""

    def __init__(self, file: h5py.File, key: str, first_rows: ndarray) -> None:
        self.row_shape = shape = first_rows.shape[1:]
        chunk_rows = SMALL_ROWS_PER_CHUNK.get(key.split("/")[0], 1) if math.prod(shape) <= MAX_SMALL_ROW_SIZE else 1
        options = {"chunks": (chunk_rows, *shape), "compression": "gzip"} if shape else {"chunks": (BYTES_PER_CHUNK,)}
        self.array = file.create_dataset(key, (0, *shape), first_rows.dtype, maxshape=(None, *shape), **options)
        self.buffer: list[ndarray] = []
        self.buffered_bytes = 0

    def append(self, rows: ndarray) -> None:
        self.buffer.append(rows)
        self.buffered_bytes += rows.nbytes + 1000  # Each array has a fixed memory overhead.
        if self.buffered_bytes >= BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        if self.buffer:
            rows, start = np.concatenate(self.buffer), len(self.array)
            self.array.resize(start + len(rows), axis=0)
            if self.array.chunks[0] > 1:
                self.array[start:] = rows
            else:  # HDF5's own deflate takes three times as long.
                for index, row in enumerate(rows, start):
                    chunk = zlib_ng.compress(row.data, COMPRESSION_LEVEL)
                    self.array.id.write_direct_chunk((index, *[0] * row.ndim), chunk)
        self.buffer, self.buffered_bytes = [], 0


def write_dataset(
    path: PathLike, items: Iterable[Item], *, seed: int = 0, drop_duplicates: bool = False, split_by_index: bool = False
) -> Dataset:
    """Stream objects into a new dataset file, which appears only once it is complete.

    If no object is in the `val` split, about 5% of the `train` objects are moved to it, each by its own content.

    Args:
        path: The file to create.
        items: Objects with unique names. All need the same volume resolution, image size and image kinds.
        seed: Random seed for the validation split.
        drop_duplicates: Skip every duplicate of an earlier object, unless its mesh has other colours.
        split_by_index: Sample exactly 5% by index instead, as the generators do. Adding objects changes that sample.

    Returns:
        The new dataset.

    Raises:
        InputError: If `path` exists, `items` is empty, or an object is invalid or inconsistent with the others.
    """
    require_writable_output(Path(path), is_directory=False)
    with stage_output(path) as staged, DeferredErrorFile(staged, "w+") as stream, h5py.File(stream, "w") as file:
        records: list[tuple[str, str, str, ndarray, int, int, tuple[int, int], Digests]] = []
        first_indices: dict[int, int] = {}
        seen_variants: set[tuple[int, int]] = set()
        appenders: dict[str, ArrayAppender] = {}
        content_hash, colours, appearance_sizes = hashlib.sha256(), 0, []
        flags = dict.fromkeys(("posed", "painted", "voxelised"), True)
        for item in items:
            stream.raise_deferred_error()
            require(item.split in SPLITS, f"{item.name}: split {item.split!r} is not one of {', '.join(SPLITS)}")
            arrays = item.to_arrays()
            digests = _complete_digests(item.digests, arrays)
            if (identity := item.identity) is None:
                identity = digests.content if "volumes" in arrays else hash_arrays(*arrays.values())
            original = first_indices.setdefault(identity, len(records))
            if drop_duplicates:  # Colour variants of one shape are kept, but still share an `original`.
                variant = identity, hash_arrays(arrays.get("meshes/appearance", np.empty(0)))
                if variant in seen_variants:
                    continue
                seen_variants.add(variant)
            require(arrays, f"{item.source}: has neither a volume nor views")
            _complete_known(arrays, appenders, file)
            if records:
                _require_matching_shapes(arrays, appenders, item.source)
            for key, array in arrays.items():
                if key not in appenders:
                    appenders[key] = ArrayAppender(file, key, array)
                appenders[key].append(array.copy())
                content_hash.update(array.data)
            if "views/colour" in arrays and colours < 3:
                colours = 3 if has_hue(arrays["views/colour"]) else 1
            flags = {name: flag and getattr(item, name) for name, flag in flags.items()}
            view_count = len(arrays.get("views/pose", ()))
            mesh_counts = len(arrays.get("meshes/vertices", ())), len(arrays.get("meshes/faces", ()))
            appearance_sizes.append(len(arrays.get("meshes/appearance", ())))
            records.append(
                (item.name, item.split, item.label, item.to_user, original, view_count, mesh_counts, digests)
            )
        require(records, f"{path}: there are no objects to write")
        for appender in appenders.values():
            appender.flush()
        names, splits, labels, *numeric_columns, digest_rows = zip(*records, strict=True)
        name, name_count = Counter[str](names).most_common(1)[0]
        require(name_count == 1, f"{path}: {name_count} objects are named {name!r}")
        if any(appearance_sizes):
            file["appearance_sizes"] = appearance_sizes
        file["digests"] = np.array(digest_rows, np.uint64)
        keys = None if split_by_index else np.array([next(filter(None, row)) for row in digest_rows], np.uint64)
        final_splits = add_validation_split(splits, np.array(numeric_columns[1]), keys, seed)
        content_hash.update("".join(final_splits).encode())
        for key, strings in {"names": names, "splits": final_splits, "labels": labels}.items():
            file.create_dataset(key, data=list(strings), dtype=h5py.string_dtype())
        for key, values in zip(("to_user", "original", "view_counts", "mesh_counts"), numeric_columns, strict=True):
            file.create_dataset(key, data=np.array(values), compression="gzip")
        file.attrs.update(colours=colours, fingerprint=content_hash.hexdigest(), **flags)
        file.attrs.update(format=FORMAT, version=VERSION)  # Written last, so that a partial file never opens.
    return Dataset(path)


def _complete_digests(digests: Digests, arrays: dict[str, ndarray]) -> Digests:
    """Hash the volume and the views. An object without a volume keeps the digest of the one it was rendered from."""
    images = [arrays[key][select_hashed_views(len(arrays[key]))] for key in HASHED_KEYS if key in arrays]
    content = hash_arrays(arrays["volumes"]) if "volumes" in arrays else digests.content
    return Digests(digests.origin, content, hash_arrays(*images) if images else 0)


def _complete_known(arrays: dict[str, ndarray], appenders: dict[str, ArrayAppender], file: h5py.File) -> None:
    """Once any object has missing pixels, add rows of ones to `views/known` for all the objects that have none."""
    if "views/known" in appenders and "views/mask" in arrays:
        arrays.setdefault("views/known", np.ones_like(arrays["views/mask"]))
    elif "views/known" in arrays and (masks := appenders.get("views/mask")):
        masks.flush()
        ones = np.ones((1, *masks.row_shape), np.uint8)
        appenders["views/known"] = ArrayAppender(file, "views/known", ones)
        for _ in range(len(masks.array)):
            appenders["views/known"].append(ones)


def _require_matching_shapes(arrays: dict[str, ndarray], appenders: dict[str, ArrayAppender], source: str) -> None:
    for key in (*arrays, *appenders):
        actual = arrays[key].shape[1:] if key in arrays else "absent"
        expected = appenders[key].row_shape if key in appenders else "absent"
        if actual != expected:
            is_optional = key.startswith("meshes")
            require(is_optional, f"{source}: its {key} is {actual}, but that of the preceding objects is {expected}")
