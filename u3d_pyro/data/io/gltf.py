"""Parse the triangles of a glTF 2.0 file's default scene, in world coordinates and without animation."""

from functools import partial
from pathlib import Path

import numpy as np
from trimesh.util import append_faces

from u3d_pyro.data.io.gltf_asset import TRIANGLES, Asset
from u3d_pyro.data.io.gltf_materials import Instance, is_invisible, read_gltf_appearance
from u3d_pyro.data.io.polygons import ParsedMesh, check_face_count


def parse_gltf(content: bytes, path: Path) -> ParsedMesh:
    """Parse a .gltf or .glb file. External buffers are read from the directory of `path`."""
    asset = Asset(content, path)
    vertices, faces, instances, skipped, face_count = [], [], [], set(), 0
    if len(asset.document.get("scenes", ())) > 1:
        skipped.add(f"all scenes but scene {asset.document.get('scene', 0)}")
    for index in asset.list_visible_nodes():
        if "mesh" not in (node := asset.nodes[index]):
            continue
        matrices = asset.get_instance_matrices(index)
        for primitive in asset.document["meshes"][node["mesh"]]["primitives"]:
            if primitive.get("mode", TRIANGLES) < TRIANGLES or "POSITION" not in primitive["attributes"]:
                skipped.add("lines or points")
                continue
            if is_invisible(asset, primitive):
                skipped.add("invisible parts")
                continue
            points = asset.read_positions(primitive, node)
            triangles = rows = asset.read_triangles(primitive, len(points))
            face_count += len(matrices) * len(triangles)
            if len(points) > triangles.size:  # Primitives may share one large accessor.
                points, triangles = points[(used := np.unique(triangles))], np.searchsorted(used, triangles)
            check_face_count(face_count)
            for matrix in matrices if len(triangles) else ():
                vertices.append(points @ matrix[:3, :3].T + matrix[:3, 3])
                winding = -1 if np.linalg.det(matrix) < 0 else 1
                faces.append(triangles[:, ::winding])
                instances.append(Instance(primitive, rows[:, ::winding]))
    merged = append_faces(vertices, faces) if faces else (np.empty((0, 3)), np.empty((0, 3), int))
    return ParsedMesh(
        merged[0],
        merged[1],
        " and ".join(sorted(skipped)),
        read_appearance=partial(read_gltf_appearance, asset, instances),
    )
