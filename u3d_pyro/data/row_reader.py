"""Random access to the rows of an HDF5 file's arrays."""

import os
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
import torch
from jaxtyping import Int
from numpy import ndarray
from torch import Tensor
from zlib_ng import zlib_ng

from u3d_pyro.utils import copy_to_device, split_into_chunks, translate_read_errors

PRELOAD_CHUNK_SIZE = 256  # rows


class RowReader:
    """Opens the file on first use in each process, so that it can be passed to data loader workers."""

    def __init__(self, path: Path, preloaded: dict[str, Tensor] | None = None) -> None:
        self.path, self.preloaded = path, preloaded or {}
        self._handles: tuple[int, dict[str, h5py.Dataset]] | None = None  # process ID, and its open arrays
        self._has_direct_chunks: dict[str, bool] = {}

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_handles": None}

    def get_array(self, key: str) -> h5py.Dataset:
        if self._handles is None or self._handles[0] != os.getpid():  # An HDF5 handle is invalid after a fork.
            self._handles = os.getpid(), {}
        arrays = self._handles[1]
        if key not in arrays:
            arrays[key] = h5py.File(self.path, rdcc_nbytes=0)[key]
        return arrays[key]

    def preload(self, keys: Sequence[str], device: torch.device) -> "RowReader":
        """Return a reader that holds the arrays `keys` on `device`."""

        def read_array(key: str) -> Tensor:
            chunks = split_into_chunks(np.arange(len(self.get_array(key))), PRELOAD_CHUNK_SIZE)
            return torch.cat([self.read(key, chunk).to(device) for chunk in chunks])

        return RowReader(self.path, {key: read_array(key) for key in keys})

    def read(self, key: str, rows: Int[ndarray, "*rows"]) -> Tensor:
        """Read and decompress chunks directly, which is several times faster than an HDF5 selection."""
        if (tensor := self.preloaded.get(key)) is not None:
            return tensor[copy_to_device(torch.from_numpy(rows), tensor.device)]
        # zlib_ng's type stub declares its exception class as an instance.
        with translate_read_errors(self.path, "a dataset", zlib_ng.error, RuntimeError):  # type: ignore[arg-type]
            array = self.get_array(key)
            if key not in self._has_direct_chunks:
                self._has_direct_chunks[key] = _has_deflated_row_chunks(array)
            if not self._has_direct_chunks[key]:  # Another tool, such as h5repack, has rewritten the file.
                unique_rows, inverse = np.unique(rows.ravel(), return_inverse=True)
                result = array[unique_rows][inverse].astype(array.dtype.newbyteorder("="))
                return torch.from_numpy(result).unflatten(0, rows.shape)
            (chunk_rows, *row_shape), chunks = array.chunks, {}
            result = np.empty((rows.size, *row_shape), array.dtype)
            for index, row in enumerate(rows.ravel().tolist()):
                if (start := row - row % chunk_rows) not in chunks:
                    is_raw, content = array.id.read_direct_chunk((start, *[0] * len(row_shape)))
                    chunks[start] = np.frombuffer(content if is_raw else zlib_ng.decompress(content), result.dtype)
                result[index] = chunks[start].reshape(chunk_rows, *row_shape)[row - start]
        return torch.from_numpy(result).unflatten(0, rows.shape)


def _has_deflated_row_chunks(array: h5py.Dataset) -> bool:
    """Return whether each chunk holds whole rows in native byte order, with deflate as its only filter."""
    properties = array.id.get_create_plist()
    filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    return filters == [h5py.h5z.FILTER_DEFLATE] and array.chunks[1:] == array.shape[1:] and array.dtype.isnative
