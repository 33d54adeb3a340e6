"""The .u3z file: a header that identifies the model, the range coder's words, and checksums of volumes and file."""

import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from u3d_pyro.compression.coder import GROUP_SIZE, Coder
from u3d_pyro.data.io.volumes import orient_volume
from u3d_pyro.data.item import Item
from u3d_pyro.geometry.frame import Frame, create_upright_frame, get_half_side
from u3d_pyro.runs.run import Run
from u3d_pyro.utils import PathLike, require, require_supported_version, stage_output, track, translate_read_errors

MAGIC, VERSION = b"u3z", 2
HEADER = struct.Struct("<3sB3sII")  # magic, version, model fingerprint, object count, CRC-32 of the packed voxels
FOOTER = struct.Struct("<I")  # CRC-32 of all preceding bytes
# The model codes volumes with z up. Format 2 stores an index into this list for each, to restore the file's axes.
ROTATIONS = np.array([create_upright_frame(up) for up in ("z", "y", "x", "-z", "-y", "-x")])


def compress(run: Run, items: Iterable[Item], out: PathLike) -> int:
    """Compress volumes losslessly into one .u3z file.

    The guide's means are rounded to integers and coded under N(0, I), whatever prior a variant has. The voxels follow,
    by range coding with no bits-back. The probabilities are computed in fixed point, so any machine decodes the file; a
    variant with an operation that has no exact form is refused. The file holds, in little-endian order:

    - `u3z` and the format version, 3 + 1 bytes.
    - The start of a SHA-256 of the model's rounded weights, 3 bytes.
    - The number of objects, and a CRC-32 of the packed voxels, 4 bytes each.
    - In format 2 only, a raw deflate stream of each object's up axis, as 0 to 5 for z, y, x, -z, -y and -x. If all are
      z, format 1 is written.
    - The coder's 4-byte words: for each 32 objects, their latents and then their voxels.
    - A CRC-32 of all that precedes it.

    Args:
        run: A run of the preset `volumes-codec`. Only the same weights can decompress the file.
        items: Objects with volumes at the run's resolution. Names, labels and views are not stored.
        out: The file to create.

    Returns:
        The number of volumes.

    Raises:
        InputError: If `run` is not a codec, `items` is empty, or `out` exists.
    """
    coder, rotation_indices, checksum = Coder(run), bytearray(), 0

    def iterate_groups() -> Iterator[Bool[Tensor, "group x y z"]]:
        nonlocal checksum
        iterator = iter(track(items, "Compressing"))
        while group := list(itertools.islice(iterator, GROUP_SIZE)):
            solids = torch.stack([run.domain.get_volume(item) for item in group])
            rotation_indices.extend(_find_rotation_index(item.to_user) for item in group)
            checksum = _update_checksum(solids, checksum)
            yield solids

    with stage_output(out) as staged:
        words = np.trim_zeros(coder.encode(iterate_groups()), "b")  # The decoder reads zeros past the end.
        require(count := len(rotation_indices), f"{out}: there are no volumes to compress")
        table = zlib.compress(rotation_indices, wbits=-zlib.MAX_WBITS) if any(rotation_indices) else b""
        header = HEADER.pack(MAGIC, VERSION if table else 1, coder.fingerprint, count, checksum)
        content = header + table + words.astype("<u4").tobytes()
        staged.write_bytes(content + FOOTER.pack(zlib.crc32(content)))
    return count


def decompress(run: Run, path: PathLike, out: PathLike) -> int:
    """Decompress a .u3z file into a Boolean .npy file.

    Args:
        run: The run that compressed the file.
        path: The .u3z file.
        out: The file to create. Its array is `[objects, x, y, z]`, or `[x, y, z]` for a single volume,
            in the axes of the files that the volumes were imported from.

    Returns:
        The number of volumes.

    Raises:
        InputError: If the file is corrupt or was compressed by another model, or if `out` exists.
    """
    coder = Coder(run)
    with translate_read_errors(path, "compressed volumes"):
        content = Path(path).read_bytes()
    require(content.startswith(MAGIC), f"{path}: not a file that `u3d compress` wrote")
    require(len(content) >= HEADER.size + FOOTER.size, f"{path}: is corrupt: it is truncated to {len(content)} bytes")
    _, version, file_hash, count, expected_checksum = HEADER.unpack_from(content)
    require_supported_version(path, version, VERSION)
    body, footer = content[: -FOOTER.size], content[-FOOTER.size :]
    require(FOOTER.pack(zlib.crc32(body)) == footer, f"{path}: is corrupt: its checksum does not match")
    run_hash = coder.fingerprint[: len(file_hash)]
    require(
        file_hash == run_hash,
        f"{path}: was compressed by the model {file_hash.hex()}, and {run.name} is {run_hash.hex()}",
    )
    shape, checksum = (count,) * (count > 1) + (run.resolution,) * 3, 0
    with stage_output(out) as staged, staged.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|b1", "fortran_order": False, "shape": shape})
        with translate_read_errors(path, "compressed volumes", AssertionError, IndexError, zlib.error):
            payload, inflater, rotation_indices = body[HEADER.size :], zlib.decompressobj(-zlib.MAX_WBITS), iter(b"")
            if version > 1:
                rotation_indices, payload = iter(inflater.decompress(payload)), inflater.unused_data
            groups = coder.decode(np.frombuffer(payload, "<u4").astype(np.uint32), count)
            for solids in track(groups, "Decompressing", -(-count // GROUP_SIZE)):
                checksum = _update_checksum(solids, checksum)
                for solid in solids.numpy():
                    file.write(orient_volume(solid, ROTATIONS[next(rotation_indices, 0)].T).numpy().tobytes())
        require(checksum == expected_checksum, f"{path}: does not decode to the volumes that were compressed")
    return count


def _find_rotation_index(to_user: Frame) -> int:
    """Return the index in `ROTATIONS` of the rotation of `to_user`, or 0 if it is not among them."""
    errors = np.abs(ROTATIONS[:, :3, :3] - to_user[:3, :3] / get_half_side(to_user)).max((1, 2))
    return int((errors < 1e-6).argmax())


def _update_checksum(solids: Bool[Tensor, "objects x y z"], checksum: int) -> int:
    return zlib.crc32(np.packbits(solids.flatten(1).numpy(), axis=1).tobytes(), checksum)
