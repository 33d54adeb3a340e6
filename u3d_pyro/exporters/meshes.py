"""Write a mesh as OBJ, PLY, STL or GLB, in a precision that keeps its shape at any position and scale."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trimesh

from u3d_pyro.geometry.frame import Frame, create_upright_frame, get_half_side, reposition_frame
from u3d_pyro.geometry.surface import to_mesh
from u3d_pyro.structures import Meshes

MAX_ROUNDING_ERROR = 1e-4  # in half sides of the cube
DEFAULT_BASE_COLOUR = 0.6  # linear grey


def needs_double_precision(to_user: Frame) -> bool:
    """Return whether the cube is so far from the origin that float32 coordinates would distort a mesh."""
    return np.abs(to_user[:3, 3]).max() * np.finfo(np.float32).eps / 2 > MAX_ROUNDING_ERROR * get_half_side(to_user)


def write_mesh(mesh: Meshes, to_user: Frame, path: Path) -> None:
    """Write `mesh`, which is in the cube's coordinates, in the format that the extension of `path` names."""
    if path.suffix == ".glb":
        _write_glb(mesh, to_user, path)
    elif path.suffix == ".obj":
        digits = 8 + max(0, -math.floor(math.log10(get_half_side(to_user))))
        to_mesh(mesh, to_user).export(path, header=None, include_normals=False, digits=digits)
    elif not needs_double_precision(to_user):
        to_mesh(mesh, to_user).export(path)
    elif path.suffix == ".stl":  # Binary STL has only float32. Some readers reject the blank line that trimesh writes.
        path.write_text(trimesh.exchange.stl.export_stl_ascii(to_mesh(mesh, to_user)).replace("\n\n", "\n"))
    else:
        _write_double_ply(to_mesh(mesh, to_user), path)


def _write_double_ply(mesh: trimesh.Trimesh, path: Path) -> None:
    """Replace the float32 coordinates that start each vertex row of trimesh's PLY file."""
    header, separator, body = trimesh.exchange.ply.export_ply(mesh).partition(b"end_header\n")
    vertex_count, face_bytes = len(mesh.vertices), 13 * len(mesh.faces)
    attributes = np.frombuffer(body[:-face_bytes], np.uint8).reshape(vertex_count, -1)[:, 12:]
    rows = np.hstack([np.ascontiguousarray(mesh.vertices, "<f8").view(np.uint8), attributes])
    header = header.replace(b"property float", b"property double", 3)
    path.write_bytes(header + separator + rows.tobytes() + body[-face_bytes:])


def _write_glb(mesh: Meshes, to_user: Frame, path: Path) -> None:
    """Follow glTF's conventions: y is up and colours are linear. The node holds the translation, in float64."""
    if (colour := mesh.albedo) is not None:
        mesh = replace(mesh, albedo=torch.where(colour > 0.04045, ((colour + 0.055) / 1.055) ** 2.4, colour / 12.92))
    frame = create_upright_frame("y") @ create_upright_frame(to_user[:3, 2]).T @ to_user

    def add_material_and_translation(document: dict[str, Any]) -> None:
        base_colour = [DEFAULT_BASE_COLOUR if colour is None else 1.0] * 3 + [1.0]
        # The default material is metal, which is dark without an environment map.
        surface = {"baseColorFactor": base_colour, "metallicFactor": 0.0, "roughnessFactor": 1.0}
        document["materials"] = [{"pbrMetallicRoughness": surface}]
        document["meshes"][0]["primitives"][0]["material"] = 0
        document |= {"nodes": [{"mesh": 0, "translation": frame[:3, 3].tolist()}], "scenes": [{"nodes": [0]}]}

    result: Any = to_mesh(mesh, reposition_frame(frame, (0, 0, 0)))
    normals = mesh.vertex_normals.numpy(force=True) @ frame[:3, :3].T / get_half_side(frame)
    # Without normals, a viewer shades each face flat. They must have unit length, even where faces cancel.
    result.vertex_normals = np.where(np.linalg.norm(normals, axis=1, keepdims=True) > 0.999, normals, (0, 1, 0))
    result.export(path, include_normals=True, tree_postprocessor=add_material_and_translation)
