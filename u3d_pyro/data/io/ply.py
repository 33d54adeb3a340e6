"""Parse PLY files: text or binary, with any elements and properties, and lists of any lengths."""

import os
import re
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from u3d_pyro.data.io.polygons import ParsedMesh, check_face_count, triangulate_polygons
from u3d_pyro.data.io.textures import AppearanceBuilder, flip_v, normalise_colours

BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
# Other type names, such as uint8 and double, mean the same in NumPy.
TYPE_ALIASES = {"char": "i1", "uchar": "u1", "int": "i4", "uint": "u4", "float": "f4"}
COLOUR_PROPERTIES = ("red green blue", "diffuse_red diffuse_green diffuse_blue", "r g b")
UV_PROPERTIES = ("s t", "u v", "texture_u texture_v")


class Property(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None  # None unless the property is a list


Columns = dict[str, tuple[ndarray, ndarray]]  # for each property: its concatenated values, and each row's value count


def parse_ply(content: bytes) -> ParsedMesh:
    """Parse the `vertex` element, with the polygons of `face` and the triangle strips of `tristrips`."""
    elements = _read_elements(content)
    points = np.column_stack([elements["vertex"][axis][0] for axis in "xyz"]).astype(float)
    indices, side_counts = _get_indices(elements.get("face"))
    strips, strip_lengths = _get_indices(elements.get("tristrips"))
    if len(strips):  # -1 restarts a strip, and every second triangle has the opposite winding.
        strips = np.insert(strips, strip_lengths.cumsum(), -1)
        positions = np.arange(len(strips))
        is_odd = (positions - np.maximum.accumulate(np.where(strips == -1, positions + 1, 0))) % 2 == 1
        triangles = np.column_stack([np.roll(strips, -shift) for shift in range(3)])
        triangles = np.where(is_odd[:, None], triangles[:, ::-1], triangles)[(triangles != -1).all(1)]
        indices, side_counts = np.append(indices, triangles), np.append(side_counts, np.full(len(triangles), 3))
    edge_count = max((len(lengths) for _, lengths in elements.get("edge", {}).values()), default=0)
    mesh = triangulate_polygons(points, indices, side_counts, edge_count)
    return mesh._replace(read_appearance=partial(_read_appearance, content, elements, mesh))


def _read_appearance(
    content: bytes, elements: dict[str, Columns], mesh: ParsedMesh, builder: AppearanceBuilder
) -> None:
    """Use the textures that MeshLab's comments name; where there is none, the vertex or else the face colours."""
    assert mesh.corners is not None
    vertex, face = elements["vertex"], {} if "tristrips" in elements else elements.get("face", {})
    _, side_counts = _get_indices(face)
    polygons = side_counts.cumsum().searchsorted(mesh.corners[:, 0], "right")
    for columns, rows in ((face, polygons[:, None]), (vertex, mesh.faces)):
        colours = _stack_columns(columns, COLOUR_PROPERTIES)
        if colours is not None and (np.ptp(colours) or columns is face):
            is_integer = colours.dtype.kind in "iu" and colours.itemsize <= 2
            colours = colours / np.iinfo(colours.dtype).max if is_integer else normalise_colours(colours)
            builder.colours[:] = colours[rows]
    if "texcoord" in face and (face["texcoord"][1] == 2 * side_counts).all():
        builder.uv[:] = flip_v(face["texcoord"][0].reshape(-1, 2)[mesh.corners])
    elif (uv := _stack_columns(vertex, UV_PROPERTIES)) is not None:
        builder.uv[:] = flip_v(uv[mesh.faces])
    else:
        return
    numbers = face["texnumber"][0][polygons] if "texnumber" in face else np.zeros(len(polygons))
    header = content[: content.find(b"end_header")]
    for number, name in enumerate(re.findall(rb"(?i)comment +TextureFile +([^\r\n]+)", header)):
        if builder.set_texture(numbers == number, os.fsdecode(name).strip()):
            builder.colours[numbers == number] = 1


def _stack_columns(columns: Columns, choices: tuple[str, ...]) -> ndarray | None:
    """Stack the first of the groups of property names that is complete."""
    names = next((group.split() for group in choices if set(group.split()) <= set(columns)), None)
    return None if names is None else np.column_stack([columns[name][0] for name in names])


def _get_indices(columns: Columns | None) -> tuple[ndarray, ndarray]:
    if not columns:
        return np.empty(0, int), np.empty(0, int)
    names = ["vertex_index", *columns] if len(columns) == 1 else ["vertex_index"]
    values, lengths = columns[next((name for name in names if name in columns), "vertex_indices")]
    return values.astype(int), lengths


def _read_elements(content: bytes) -> dict[str, Columns]:
    header = re.match(rb"(?is)\s*ply\b.*?[\r\n]\s*format\s+(\w+).*?[\r\n]\s*end_header[ \t]*(\r\n|\n|\r)", content)
    if not header:
        raise ValueError("it has no complete PLY header")
    byte_order = BYTE_ORDERS[header[1].decode().lower()]
    is_text, declarations = byte_order == "=", list[tuple[str, int, list[Property]]]()
    for line in header[0].splitlines():
        match line.decode("latin-1").split():
            case ["element", name, count]:
                check_face_count(int(count) if name == "face" else 0)
                declarations.append((name, int(count), []))
            case ["property", *types, name]:
                # Text is converted to an array of doubles, so that one decoder serves both encodings.
                codes = ["f8" if is_text else TYPE_ALIASES.get(code, code) for code in types if code != "list"]
                *length_dtypes, dtype = (np.dtype(byte_order + np.dtype(code).str[1:]) for code in codes)
                declarations[-1][2].append(Property(name, dtype, length_dtypes[0] if length_dtypes else None))
    body, offset, elements = content[header.end() :], 0, {}
    if is_text:
        body = np.array(body.rstrip(b"\0\x1a").split(), float).tobytes()
    for name, row_count, properties in declarations:
        try:
            elements[name], offset = _read_element(body, offset, row_count, properties)
        except ValueError:
            raise ValueError(f"it is truncated within the {row_count} rows of its element {name}") from None
    if body[offset:] if is_text else body[offset:].strip(b"\0\r\n "):
        raise ValueError("it has more values than its header declares")
    return elements


def _read_element(body: bytes, offset: int, row_count: int, properties: list[Property]) -> tuple[Columns, int]:
    """Return the element's columns and its end offset."""
    if not row_count or not properties:
        return {name: (np.empty(0), np.empty(0, int)) for name, *_ in properties}, offset
    # If all rows have the list lengths of the first, the element is one structured array.
    first_row, fields = _read_row(body, offset, properties)[0], list[tuple]()
    for (name, dtype, length_dtype), values in zip(properties, first_row, strict=True):
        fields += [(f"{name} length", length_dtype)] * (length_dtype is not None) + [(name, dtype, values.shape)]
    if (end := offset + row_count * np.dtype(fields).itemsize) <= len(body):
        table = np.frombuffer(body, np.dtype(fields), row_count, offset)
        if all((table[name] == table[name][0]).all() for name, *_ in fields if name.endswith(" length")):
            return {
                name: (table[name].ravel(), np.full(row_count, table[name].shape[1])) for name, *_ in properties
            }, end
    rows = []
    for _ in range(row_count):
        row, offset = _read_row(body, offset, properties)
        rows.append(row)
    columns = zip(properties, zip(*rows, strict=True), strict=True)
    return {name: (np.concatenate(lists), np.array([*map(len, lists)])) for (name, *_), lists in columns}, offset


def _read_row(body: bytes, offset: int, properties: list[Property]) -> tuple[list[ndarray], int]:
    row = []
    for _, dtype, length_dtype in properties:
        length = 1
        if length_dtype is not None:
            length, offset = int(np.frombuffer(body, length_dtype, 1, offset)[0]), offset + length_dtype.itemsize
        row.append(np.frombuffer(body, dtype, length, offset))
        offset += row[-1].nbytes
    return row, offset
