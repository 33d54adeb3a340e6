"""Parse OBJ, OFF and STL files."""

import itertools
import re
from functools import partial

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from u3d_pyro.data.io.obj_fields import VERTEX_FIELD, count_preceding_lines, parse_corner_field
from u3d_pyro.data.io.obj_materials import read_obj_appearance
from u3d_pyro.data.io.polygons import ParsedMesh, check_face_count, triangulate_polygons
from u3d_pyro.data.io.textures import AppearanceBuilder, normalise_colours

STL_HEADER_BYTES = 84
STL_FACET = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("attribute", "<u2")])
OBJ_COMMENT = rb"((?:usemtl|mtllib) .*)|#.*"
PADDING = b" \t\r\n\0\x1a"


def parse_obj(content: bytes) -> ParsedMesh:
    """Parse the polygons of all objects and groups."""
    original, content = content, _join_obj_lines(_normalise_text(content))
    if b"\nsurf " in content:
        raise ValueError("it has free-form surfaces (surf); export them as polygons")
    check_face_count(content.count(b"\nf "))
    rows = re.findall(rb"\nf (.*)", content)
    # Indices start at 1, so 0 can terminate each polygon.
    tokens = parse_corner_field(corner_text := b" 0 ".join([*rows, b""]), VERTEX_FIELD)
    indices, side_counts = tokens[tokens != 0], np.diff(np.flatnonzero(tokens == 0), prepend=-1) - 1
    if len(side_counts) != len(rows):
        raise ValueError("a face has the vertex index 0, but OBJ indices start at 1")
    if rows and side_counts[-1] < 3 and content.endswith(rows[-1]):
        raise ValueError("it is truncated within its last face")
    if (indices < 0).any():  # These are relative to the number of vertices that precede the face.
        indices += (indices < 0) * (count_preceding_lines(content, b"v").repeat(side_counts) + 1)
    line_count = len(re.findall(rb"\n(?:l|p|curv) ", content))
    mesh = triangulate_polygons(_parse_points(re.findall(rb"\nv (.*)", content)), indices - 1, side_counts, line_count)
    # Only a material's name or file can contain #.
    has_hash_in_name = re.search(rb"mtl[^\r\n]*#", original)
    text = _join_obj_lines(_normalise_text(original, OBJ_COMMENT)) if has_hash_in_name else content
    return mesh._replace(read_appearance=partial(read_obj_appearance, text, corner_text, side_counts, mesh))


def _join_obj_lines(content: bytes) -> bytes:
    return re.sub(rb"\n +", b"\n", content.replace(b"\\\n", b" "))


def parse_off(content: bytes) -> ParsedMesh:
    """Parse a text OFF file. Of the values that follow a position or a polygon, only vertex colours are read."""
    prefix, _, body = _normalise_text(content).partition(b"OFF")
    if not body or re.search(rb"[4n]\Z", prefix) or body.lstrip().startswith(b"BINARY"):
        raise ValueError("expected a text OFF file in three dimensions; 4OFF, nOFF and OFF BINARY are not supported")
    header, *rows = [*filter(bytes.strip, body.splitlines())] or [b""]
    vertex_count, face_count, edge_count = map(int, [*header.split(), b"0", b"0"][:3])
    check_face_count(face_count)
    faces = rows[vertex_count : vertex_count + face_count]
    has_partial_face = any(len(row.split()) <= int(row.split()[0]) for row in faces[-1:])
    if has_partial_face or not 0 <= len(rows) - vertex_count - face_count <= edge_count:
        raise ValueError(f"it is truncated, or its header's {vertex_count} vertices and {face_count} faces are wrong")
    side_counts, indices = np.loadtxt(faces, int, usecols=0, ndmin=1) if faces else np.empty(0, int), [np.empty(0, int)]
    for count in np.unique(side_counts[side_counts > 0]):
        group = [*itertools.compress(faces, (side_counts == count).tolist())]
        indices.append(np.loadtxt(group, int, usecols=range(1, 1 + min(count, len(group[0])))).ravel())
    mesh = triangulate_polygons(_parse_points(rows[:vertex_count]), np.concatenate(indices), np.sort(side_counts))

    def read_colours(builder: AppearanceBuilder) -> None:
        columns = (6, 7, 8) if prefix.endswith(b"N") else (3, 4, 5)
        builder.colours[:] = normalise_colours(np.loadtxt(rows[:vertex_count], usecols=columns, ndmin=2))[mesh.faces]

    return mesh._replace(read_appearance=read_colours if re.search(rb"CN?\Z", prefix) else None)


def parse_stl(content: bytes) -> ParsedMesh:
    """Parse a binary STL file, or all solids of a text one."""
    face_count = int.from_bytes(content[STL_HEADER_BYTES - 4 : STL_HEADER_BYTES], "little")
    size = STL_HEADER_BYTES + STL_FACET.itemsize * face_count
    # A binary header may also start with "solid", but a count below 2²⁴ ends in a zero byte.
    if size == len(content) or content[STL_HEADER_BYTES - 1 : STL_HEADER_BYTES] == b"\0":
        if len(content) < size or len(content[size:].rstrip(PADDING)) >= STL_FACET.itemsize - 2:
            raise ValueError(f"it is truncated, or its header's {face_count} faces are wrong for {len(content)} bytes")
        check_face_count(face_count)
        points = np.frombuffer(content, STL_FACET, face_count, STL_HEADER_BYTES)["vertices"].reshape(-1, 3)
    else:
        content = _normalise_text(content.lower())
        check_face_count(face_count := len(re.findall(rb"\n *facet\b", content)))
        rows = re.findall(rb"\n *vertex (.*)", content)
        if not re.match(rb" *end ?solid", content.rstrip().rpartition(b"\n")[2]):
            raise ValueError("it is truncated: its last line is not endsolid")
        if len(rows) != 3 * face_count:
            raise ValueError(f"it has {len(rows)} vertices for {face_count} facets; expected 3 for each")
        points = _parse_points(rows)
    return ParsedMesh(points.astype(float), np.arange(len(points)).reshape(-1, 3))


def _normalise_text(content: bytes, comment: bytes = rb"()#.*") -> bytes:
    """Strip comments, replace tabs with spaces, and precede every line with one line feed."""
    content = content.rstrip(b"\0\x1a").replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\t", b" ")
    return re.sub(comment, rb"\1", b"\n" + content)


def _parse_points(rows: list[bytes]) -> Float[ndarray, "vertices 3"]:
    points = np.loadtxt(rows, usecols=(0, 1, 2), ndmin=2) if rows else np.empty((0, 3))
    if len(points) != len(rows):
        raise ValueError("a vertex has no coordinates")
    return points
