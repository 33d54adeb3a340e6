"""The nodes, accessors and buffers of a glTF 2.0 file."""

import base64
import json
import re
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray
from trimesh.resolvers import FilePathResolver
from trimesh.transformations import quaternion_matrix

from u3d_pyro.data.io.polygons import MAX_FACE_COUNT, check_indices

Json = dict[str, Any]
COMPONENT_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
TRIANGLES, TRIANGLE_STRIP, TRIANGLE_FAN = 4, 5, 6  # Lower primitive modes are points and lines.
INSTANCING, VISIBILITY = "EXT_mesh_gpu_instancing", "KHR_node_visibility"
# The extensions that are applied, and the families that do not affect geometry.
SUPPORTED_EXTENSIONS = re.compile(
    rf"{INSTANCING}|{VISIBILITY}|KHR_mesh_quantization|[A-Z]+_(materials?|textures?|lights|techniques|animation|xmp).*"
)


class Asset:
    """A glTF document with its buffers, which are loaded on first use."""

    def __init__(self, content: bytes, path: Path) -> None:
        self.path, self.binary_chunk = path, b""
        if content.startswith(b"glTF"):
            version, size, json_size = np.frombuffer(content, "<u4", 3, 4).tolist()
            if version != 2 or len(content) < size:
                raise ValueError("it is truncated" if version == 2 else f"it is glTF {version}; convert it to glTF 2.0")
            content, self.binary_chunk = content[20 : 20 + json_size].rstrip(b"\0"), content[28 + json_size :]
        self.document: Json = json.loads(content.decode(errors="replace"), parse_float=_parse_number)
        for name in self.document.get("extensionsRequired", ()):
            if not SUPPORTED_EXTENSIONS.fullmatch(name):
                hint = (
                    "export it without Draco or meshopt compression"
                    if "compression" in name
                    else "export it without that"
                )
                raise ValueError(f"it requires the unsupported extension {name}; {hint}")
        metadata = self.document["asset"]  # A later 2.x is compatible, unless its `minVersion` says otherwise.
        if (version := float(metadata.get("minVersion") or int(float(metadata.get("version", 2))))) != 2:
            raise ValueError(f"it is glTF {version}; convert it to glTF 2.0")
        mesh_nodes: list[Json] = [{"mesh": index} for index in range(len(self.document.get("meshes", ())))]
        self.nodes: list[Json] = self.document.get("nodes") or mesh_nodes
        links = [(child, index) for index, node in enumerate(self.nodes) for child in set(node.get("children", ()))]
        self.parents = dict(links)
        if len(self.parents) < len(links):
            raise ValueError("a node has several parents")
        self.load_buffer, self.get_world_matrix = cache(self._load_buffer), cache(self._get_world_matrix)

    def list_visible_nodes(self) -> list[int]:
        """List the nodes of the default scene, or of all hierarchies if there is no scene, depth first."""
        roots = [index for index in range(len(self.nodes)) if index not in self.parents]
        if scenes := self.document.get("scenes"):
            roots = scenes[self.document.get("scene", 0)].get("nodes", [])
        stack, visited = roots[::-1], dict[int, None]()
        while stack:
            node = self.nodes[index := stack.pop()]
            if index not in visited and node.get("extensions", {}).get(VISIBILITY, {}).get("visible", True):
                visited[index] = None
                stack += node.get("children", [])[::-1]
        return list(visited)

    def get_instance_matrices(self, index: int) -> Float[ndarray, "instances 4 4"]:
        """Return the transforms of a node's mesh. A skinned mesh is positioned by its joints alone."""
        node = self.nodes[index]
        matrix = np.eye(4) if "skin" in node and self._has_joints(node) else self.get_world_matrix(index)
        attributes = node.get("extensions", {}).get(INSTANCING, {}).get("attributes", {})
        columns = {name.lower(): self.read_accessor(key) for name, key in attributes.items() if name[0] != "_"}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return matrix @ np.array([*map(_get_local_matrix, rows or [{}])])

    def read_positions(self, primitive: Json, node: Json) -> Float[ndarray, "vertices 3"]:
        """Read a primitive's vertices, and apply the default weights of its morph targets, and then its skin."""
        attributes = primitive["attributes"]
        if "bufferView" not in self.document["accessors"][attributes["POSITION"]] and primitive.get("extensions"):
            raise ValueError(f"its vertices need the unsupported extension {', '.join(primitive['extensions'])}")
        points = self.read_accessor(attributes["POSITION"])
        weights = node.get("weights", self.document["meshes"][node["mesh"]].get("weights", ()))
        for weight, target in zip(weights, primitive.get("targets", ()), strict=False):
            if weight and "POSITION" in target:
                points += weight * self.read_accessor(target["POSITION"])
        if "skin" not in node or "JOINTS_0" not in attributes:
            return points
        skin = self.document["skins"][node["skin"]]
        matrices = np.array([self.get_world_matrix(joint) for joint in skin["joints"]])
        if "inverseBindMatrices" in skin:
            matrices = matrices @ self.read_accessor(skin["inverseBindMatrices"]).reshape(-1, 4, 4).mT[: len(matrices)]
        points, result = np.column_stack([points, np.ones(len(points))]), np.zeros((len(points), 4))
        for name in (name for name in attributes if name.startswith("JOINTS_")):
            joints, weights = (self.read_accessor(attributes[key]) for key in (name, name.replace("JOINTS", "WEIGHTS")))
            result += np.einsum("vj,vjab,vb->va", weights, matrices[np.where(weights, joints, 0).astype(int)], points)
        if not result[:, 3].all():
            raise ValueError("a skinned vertex has no joint weights")
        return result[:, :3] / result[:, 3:]  # The last coordinate is the sum of the weights.

    def read_triangles(self, primitive: Json, vertex_count: int) -> Int[ndarray, "faces 3"]:
        has_indices = "indices" in primitive
        indices = (
            self.read_accessor(primitive["indices"]).ravel().astype(int) if has_indices else np.arange(vertex_count)
        )
        check_indices(indices, vertex_count)
        if (mode := primitive.get("mode", TRIANGLES)) == TRIANGLES:
            return indices[: len(indices) // 3 * 3].reshape(-1, 3)
        i = np.arange(len(indices) - 2)
        corners = {TRIANGLE_STRIP: (i, i + 1 + i % 2, i + 2 - i % 2), TRIANGLE_FAN: (i + 1, i + 2, 0 * i)}
        return indices[np.column_stack(corners[mode])]

    def read_accessor(self, index: int) -> Float[ndarray, "count components"]:
        """Decode an accessor, with its sparse substitutions and normalisation."""
        accessor = self.document["accessors"][index]
        if accessor["count"] > 3 * MAX_FACE_COUNT:
            raise ValueError(f"accessor {index} exceeds the limit of {3 * MAX_FACE_COUNT:,} elements")
        dtype = np.dtype(COMPONENT_TYPES[accessor["componentType"]])
        shape = accessor["count"], COMPONENT_COUNTS[accessor["type"]]
        values = self._read_view(accessor, shape, dtype).astype(float) if "bufferView" in accessor else np.zeros(shape)
        if sparse := accessor.get("sparse"):
            index_dtype = np.dtype(COMPONENT_TYPES[sparse["indices"]["componentType"]])
            rows = self._read_view(sparse["indices"], (sparse["count"], 1), index_dtype).ravel()
            values[rows] = self._read_view(sparse["values"], (len(rows), shape[1]), dtype)
        is_normalised = accessor.get("normalized") and dtype.kind != "f"
        return np.maximum(values / np.iinfo(dtype).max, -1) if is_normalised else values

    def get_view_bytes(self, index: int) -> memoryview:
        view = self.document["bufferViews"][index]
        return self.load_buffer(view["buffer"])[view.get("byteOffset", 0) :][: view["byteLength"]]

    def _has_joints(self, node: Json) -> bool:
        return any("JOINTS_0" in part["attributes"] for part in self.document["meshes"][node["mesh"]]["primitives"])

    def _read_view(self, reference: Json, shape: tuple[int, int], dtype: np.dtype) -> ndarray:
        view, data = self.document["bufferViews"][reference["bufferView"]], self.get_view_bytes(reference["bufferView"])
        offset, row_bytes = reference.get("byteOffset", 0), shape[1] * dtype.itemsize
        stride = view.get("byteStride") or row_bytes
        if min(offset, stride) < 0 or offset + stride * (shape[0] - 1) + row_bytes > len(data):
            raise ValueError(f"buffer view {reference['bufferView']} is truncated")
        return np.ndarray(shape, dtype, data, offset, (stride, dtype.itemsize))

    def _load_buffer(self, index: int) -> memoryview:
        if (uri := self.document["buffers"][index].get("uri")) is None:
            return memoryview(self.binary_chunk if index == 0 else b"")
        if uri.startswith("data:"):
            return memoryview(decode_data_uri(uri))
        try:
            return memoryview(FilePathResolver(str(self.path)).get(unquote(uri)))
        except (FileNotFoundError, ValueError):
            raise ValueError(f"it needs the file {uri} within its own directory") from None

    def _get_world_matrix(self, index: int) -> Float[ndarray, "4 4"]:
        matrix = _get_local_matrix(self.nodes[index])
        return self.get_world_matrix(self.parents[index]) @ matrix if index in self.parents else matrix


def decode_data_uri(uri: str) -> bytes:
    media_type, _, data = uri.partition(",")
    return base64.b64decode(data) if media_type.endswith(";base64") else unquote_to_bytes(data)


def _parse_number(text: str) -> float:
    """glTF allows an integer, such as an index, to be written as 1.0."""
    return int(value) if (value := float(text)).is_integer() and abs(value) < 2**53 else value


def _get_local_matrix(node: Json) -> Float[ndarray, "4 4"]:
    x, y, z, w = node.get("rotation", (0, 0, 0, 1))
    matrix = quaternion_matrix([w, x, y, z]) * [*node.get("scale", (1, 1, 1)), 1]
    matrix[:3, 3] = node.get("translation", 0)
    return np.reshape(node.get("matrix", np.eye(4)), (4, 4)).T @ matrix
