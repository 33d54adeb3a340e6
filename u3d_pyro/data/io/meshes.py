"""Read a mesh file, place it in the cube and voxelise it."""

import codecs
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from u3d_pyro.data.digests import Digests, hash_arrays
from u3d_pyro.data.io.gltf import parse_gltf
from u3d_pyro.data.io.mesh_formats import parse_obj, parse_off, parse_stl
from u3d_pyro.data.io.ply import parse_ply
from u3d_pyro.data.io.polygons import ParsedMesh
from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.data.io.textures import AppearanceBuilder
from u3d_pyro.data.options import DEFAULT_MESH_RESOLUTION
from u3d_pyro.geometry.frame import fit_frame, get_half_side, reposition_frame, transform_points
from u3d_pyro.geometry.mesh_voxelization import solidify
from u3d_pyro.structures import Appearance, Meshes
from u3d_pyro.utils import require, translate_read_errors

PARSERS = {".obj": parse_obj, ".off": parse_off, ".stl": parse_stl, ".ply": parse_ply}
GLTF_EXTENSIONS = (".glb", ".gltf")
EXTENSIONS = (*PARSERS, *GLTF_EXTENSIONS)
MAX_FILE_BYTES = 2 * 10**9
MAX_EXTENT = 4.0  # in half sides from the centre of a user-specified cube
DECODE_ERRORS = (TypeError, IndexError, AttributeError, OverflowError)


def read_mesh(source: Source, request: ReadRequest) -> Iterator[ReadResult]:
    """Yield the mesh and its solid voxelisation. By default, its longest side is scaled to fill the cube."""
    path, options = source.path, request.options
    parsed = _load_mesh(path)
    vertices, faces, (appearance, problems) = parsed.vertices, parsed.faces, _read_appearance(path, parsed)
    yield from (f"{path}: skipped {part}" for part in (parsed.skipped, *problems) if part)
    require(np.isfinite(vertices).all(), f"{path}: contains NaN or infinity")
    require(np.ptp(vertices, axis=0).max() > 0, f"{path}: has zero extent: all its vertices coincide")
    digests = Digests(origin=hash_arrays(vertices, faces))
    rotation = request.get_rotation("y" if path.suffix.lower() in GLTF_EXTENSIONS else "z")
    frame = fit_frame(rotation, vertices)
    frame = reposition_frame(frame, options.centre, options.half_side or get_half_side(frame) / request.mesh_extent)
    if request.missing is not None and not (options.centre and options.half_side):
        yield f"{path}: is centred and scaled like a whole object. For a fragment, pass --centre and --half-side."
    vertices = transform_points(np.linalg.inv(frame), vertices)
    extent = np.abs(vertices).max()
    require(extent <= MAX_EXTENT, f"{path}: extends {extent:.3g} half sides from the centre of the specified cube")
    if extent > 1.001:
        yield f"{path}: extends past the specified cube, so its voxels are clipped"
    mesh = Meshes(torch.from_numpy(vertices).float(), torch.from_numpy(faces))
    volume = solidify(mesh, options.resolution or DEFAULT_MESH_RESOLUTION)
    yield source.create_item(volume=volume, mesh=mesh, appearance=appearance, digests=digests, to_user=frame)


def _load_mesh(path: Path) -> ParsedMesh:
    """Parse the file, and drop unreferenced vertices."""
    with translate_read_errors(path, "a mesh", *DECODE_ERRORS):
        require(path.stat().st_size <= MAX_FILE_BYTES, f"{path}: exceeds the limit of {MAX_FILE_BYTES // 10**9} GB")
        content, parser = path.read_bytes(), PARSERS.get(path.suffix.lower())
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            content = content.decode("utf-16").encode()
        content = content.removeprefix(codecs.BOM_UTF8)
        parsed = parser(content) if parser else parse_gltf(content, path)
    vertices, faces = parsed.vertices, parsed.faces
    require(len(faces) or not len(vertices), f"{path}: is a point cloud or lines; reconstruct a surface first")
    require(len(faces), f"{path}: contains no faces" + f", after skipping {parsed.skipped}" * bool(parsed.skipped))
    is_referenced = np.bincount(faces.ravel(), minlength=len(vertices)) > 0
    return parsed._replace(vertices=vertices[is_referenced], faces=(is_referenced.cumsum() - 1)[faces])


def _read_appearance(path: Path, parsed: ParsedMesh) -> tuple[Appearance | None, list[str]]:
    """Return any colours and textures, and a description of each part of them that cannot be read."""
    if not parsed.read_appearance:
        return None, []
    builder = AppearanceBuilder(path, len(parsed.faces))
    try:
        parsed.read_appearance(builder)
        return builder.build(), builder.problems
    except (OSError, ValueError, KeyError, StopIteration, *DECODE_ERRORS) as error:
        return None, [f"its colours and textures ({type(error).__name__}: {error})"]
