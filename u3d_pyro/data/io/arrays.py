"""Open the named arrays of NumPy, MATLAB and HDF5 files. Shapes are available before any value is read."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import h5py
import numpy as np
import scipy.io
from numpy import ndarray

from u3d_pyro.utils import get_natural_sort_key, require, translate_read_errors

HDF5_EXTENSIONS = (".h5", ".hdf5", ".hdf")
EXTENSIONS = (".npy", ".npz", ".mat", *HDF5_EXTENSIONS)
MAX_VALUE_COUNT = 2**31  # for an array that cannot be read row by row
DECODE_ERRORS = (zipfile.BadZipFile, zlib.error, scipy.io.matlab.MatReadError, TypeError, IndexError, AttributeError)


class LazyArray(NamedTuple):
    """An array in a file, whose values are read on demand."""

    shape: tuple[int, ...]
    read: Callable[[], ndarray]
    iterate_rows: Callable[[], Iterator[ndarray]] | None = None  # along the first axis, if the format supports it

    @property
    def squeezed_shape(self) -> tuple[int, ...]:
        return tuple(side for side in self.shape if side != 1)

    def iterate_blocks(self, block_size: int, source: str) -> Iterator[ndarray]:
        """Yield consecutive blocks of `block_size` values, in C order."""
        can_stream = self.iterate_rows is not None and math.prod(self.shape[1:]) == block_size
        require(
            can_stream or math.prod(self.shape) <= MAX_VALUE_COUNT,
            f"{source}: shape {self.shape} exceeds the limit of {MAX_VALUE_COUNT:,} values; split it or use C order",
        )
        yield from self.iterate_rows() if self.iterate_rows and can_stream else self.read().reshape(-1, block_size)


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, LazyArray]]:
    """Yield the file's arrays by name. The array of a .npy file has the empty name."""
    extension = path.suffix.lower()
    with translate_read_errors(path, f"a {extension} file", *DECODE_ERRORS):
        if extension == ".npy":
            yield {"": _wrap_npy(lambda: path.open("rb"))}
        elif extension == ".npz":
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                yield {name.removesuffix(".npy"): _wrap_npy(partial(archive.open, name)) for name in names}
        elif extension == ".mat" and not h5py.is_hdf5(path):
            yield {key: LazyArray(shape, partial(_read_matlab, path, key)) for key, shape, _ in scipy.io.whosmat(path)}
        else:
            with h5py.File(path) as file:
                keys: list[str] = []
                file.visit(keys.append)
                keys.sort(key=get_natural_sort_key)
                nodes = {key: node for key in keys if isinstance(node := file[key], h5py.Dataset) and node.shape}
                # MATLAB keeps the contents of cell arrays and objects in groups such as #refs#.
                yield {
                    key: _wrap_matlab(node) if extension == ".mat" or "MATLAB_class" in node.attrs else _wrap_hdf5(node)
                    for key, node in nodes.items()
                    if not key.startswith(("#refs#", "#subsystem#"))
                }


def _wrap_npy(open_file: Callable[[], IO[bytes]]) -> LazyArray:
    with open_file() as file:
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        (shape, is_fortran_order, dtype), data_offset = read_header(file), file.tell()

    def read_array() -> ndarray:
        with open_file() as file:
            return npy.read_array(file, allow_pickle=False)

    def iterate_rows() -> Iterator[ndarray]:
        row_size = math.prod(shape[1:])
        with open_file() as file:
            file.seek(data_offset)
            for _ in range(shape[0]):
                yield np.frombuffer(file.read(row_size * dtype.itemsize), dtype, row_size)

    return LazyArray(shape, read_array, None if is_fortran_order or not shape else iterate_rows)


def _read_matlab(path: Path, key: str) -> ndarray:
    values = scipy.io.loadmat(path, variable_names=[key])[key]
    return _stack_cells(values.ravel("F")) if values.dtype == object else values


def _stack_cells(cells: Iterable[ndarray]) -> ndarray:
    """Stack the contents of a cell array along a new first axis. A cell without values is an empty string."""
    return np.array([cell.squeeze() if cell.size else "" for cell in cells])


def _wrap_matlab(node: h5py.Dataset) -> LazyArray:
    """Wrap a MATLAB 7.3 variable. Its axes are stored in reverse order, and its text as UTF-16 code units."""
    shape = node.shape[::-1]
    if h5py.check_ref_dtype(node.dtype):
        shape = (node.size, *getattr(node.file[node[(0,) * node.ndim]], "shape", ())[::-1])
    return LazyArray(shape, partial(_decode_matlab, node))


def _decode_matlab(node: h5py.Dataset) -> ndarray:
    matlab_class = np.asarray(node.attrs.get("MATLAB_class", "")).astype(str).item()
    if "MATLAB_object_decode" in node.attrs:
        raise ValueError(f"{node.name} is a MATLAB {matlab_class} object; convert it with cellstr or double")
    if node.attrs.get("MATLAB_empty"):
        return np.empty(0)
    if h5py.check_ref_dtype(node.dtype):
        return _stack_cells(_decode_matlab(node.file[reference]) for reference in node[()].ravel())
    if matlab_class == "char":
        return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in node[()].T])
    return node[()].T


def _wrap_hdf5(node: h5py.Dataset) -> LazyArray:
    return LazyArray(node.shape, lambda: node[()], lambda: iter(node))
