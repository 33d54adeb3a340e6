"""Read the vertex colours, diffuse colours and diffuse textures of an OBJ file and its MTL files."""

import os
import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from numpy import ndarray

from u3d_pyro.data.io.obj_fields import UV_FIELD, count_preceding_lines, parse_corner_field
from u3d_pyro.data.io.polygons import ParsedMesh, check_indices
from u3d_pyro.data.io.textures import AppearanceBuilder, flip_v, normalise_colours
from u3d_pyro.structures.appearance import CLAMP, REPEAT

TEXTURE_OPTION = re.compile(r"(-(?:o|s|t|mm))((?: +[-+.\d][-+.\de]*(?= )){1,3}) +|(-\w+) +(\S+) +")


class Material(NamedTuple):
    colour: tuple[float, ...] = (1, 1, 1)
    texture: str = ""  # the arguments of map_Kd


def read_obj_appearance(
    content: bytes,
    corner_text: bytes,
    side_counts: Int[ndarray, " polygons"],
    mesh: ParsedMesh,
    builder: AppearanceBuilder,
) -> None:
    """Read `content`, whose lines are normalised. `corner_text` has its polygons, each ended by a corner 0."""
    assert mesh.corners is not None
    has_vertex_colours = len(next(re.finditer(rb"\nv (.*)", content))[1].split()) >= 6
    if has_vertex_colours:
        colours = np.loadtxt(re.findall(rb"\nv (.*)", content), usecols=(3, 4, 5), ndmin=2)
        builder.colours[:] = normalise_colours(colours)[mesh.faces]
    if b"\nvt " not in content and b"\nusemtl " not in content:
        return
    corner_polygons = np.arange(len(side_counts)).repeat(side_counts)
    has_uv = np.zeros(len(mesh.faces), bool)
    if uv_rows := re.findall(rb"\nvt (.*)", content):
        uv_indices = parse_corner_field(corner_text, UV_FIELD)[np.arange(len(corner_polygons)) + corner_polygons]
        uv_indices += np.where(uv_indices < 0, count_preceding_lines(content, b"vt")[corner_polygons], -1)
        uv_indices = uv_indices[mesh.corners]
        has_uv = (uv_indices >= 0).all(1)
        check_indices(uv_indices[has_uv], len(uv_rows))
        builder.uv[has_uv] = np.loadtxt(uv_rows, usecols=(0, 1), ndmin=2)[uv_indices[has_uv]]

    materials = _read_materials(content, builder)
    if len(materials) == 1 and b"\nusemtl " not in content:
        materials[b""] = next(iter(materials.values()))
    # Google Scanned Objects has a texture beside each mesh, and no MTL file.
    sibling = None if materials else builder.find_file([builder.path.stem + ".png", "texture.png"])
    names, name_indices = np.unique(
        [b"", *map(bytes.strip, re.findall(rb"\nusemtl (.*)", content))], return_inverse=True
    )
    face_names = name_indices[count_preceding_lines(content, b"usemtl")[corner_polygons[mesh.corners[:, 0]]]]
    for index, name in enumerate(names):
        material, faces = materials.get(name, Material(texture=sibling.name if sibling else "")), face_names == index
        if name and name not in materials and not (sibling or builder.problems):
            builder.problems.append(f"the material {os.fsdecode(name)} (no MTL file defines it)")
        if material.texture and (faces & has_uv).any() and _set_texture(builder, faces & has_uv, material.texture):
            builder.colours[faces & has_uv] = 1  # Exporters write any colour beside a texture, black too.
            faces &= ~has_uv
        if not has_vertex_colours:
            builder.colours[faces] = material.colour


def _read_materials(content: bytes, builder: AppearanceBuilder) -> dict[bytes, Material]:
    materials, name = dict[bytes, Material](), b""
    for line in map(os.fsdecode, re.findall(rb"\nmtllib (.*)", content)):
        # The line holds several names, or one with spaces.
        names = [line.strip().strip('"')] if builder.find_file([line.strip().strip('"')]) else line.split()
        files = [file for each in names if (file := builder.find_file([each]))]
        builder.problems += [f"the materials in {line.strip()} (it is not in the mesh's directory)"] * (not files)
        for row in (row for file in files for row in file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()):
            key, value = [*row.strip().split(maxsplit=1), b"", b""][:2]
            if key.lower() == b"newmtl":
                materials[name := value] = Material()
            elif key.lower() == b"kd" and name in materials:  # One value stands for a grey.
                colour = np.resize(np.array(value.split(b"#")[0].split(), float), 3)
                materials[name] = materials[name]._replace(colour=tuple(colour))
            elif key.lower() == b"map_kd" and name in materials:
                materials[name] = materials[name]._replace(texture=os.fsdecode(value))
    return materials


def _set_texture(builder: AppearanceBuilder, faces: ndarray, arguments: str) -> bool:
    options, name = {}, arguments.replace("\t", " ")
    while match := TEXTURE_OPTION.match(name):
        options[match[1] or match[3]], name = (match[2] or match[4]).split(), name[match.end() :]
    scale = np.array([*options.get("-s", ()), 1, 1][:2], float)
    offset = np.array([*options.get("-o", ()), 0, 0][:2], float)
    builder.uv[faces] = flip_v(builder.uv[faces] * scale + offset)
    mode = CLAMP if options.get("-clamp") == ["on"] else REPEAT
    return builder.set_texture(faces, name.strip('"'), wrap_modes=(mode, mode))
