import base64
import json
import struct

import numpy as np
import pytest
import trimesh
from helpers import assert_import_refused, import_to_sibling

import u3d_pyro as u3d
from u3d_pyro.data.io.obj_fields import UV_FIELD, VERTEX_FIELD, parse_corner_field

BOX = trimesh.creation.box(bounds=[(0, 0, 0), (1, 1, 1)])
POINTS = np.array(BOX.vertices)
COMPONENT_TYPES = {"i1": 5120, "u1": 5121, "i2": 5122, "u2": 5123, "u4": 5125, "f4": 5126}
QUARTER_ROTATION_Z = [0, 0, 0.5**0.5, 0.5**0.5]


def import_mesh(path):
    item = import_to_sibling(path).item(0)
    return u3d.to_mesh(item.mesh, item.to_user)


class GltfBuilder:
    """A glTF document that starts with one node, whose mesh is the unit cube."""

    def __init__(self, directory):
        self.path, self.buffer, self.node = directory / "m.gltf", b"", {"mesh": 0}
        self.document = {"asset": {"version": "2.0"}, "accessors": [], "bufferViews": [], "scenes": [{"nodes": [0]}]}
        self.attributes = {"POSITION": self.add_accessor(POINTS)}
        self.primitive = {"attributes": self.attributes, "indices": self.add_accessor(BOX.faces.ravel(), "u2")}
        self.mesh = {"primitives": [self.primitive]}
        self.document |= {"nodes": [self.node], "meshes": [self.mesh]}

    def add_view(self, values, dtype, **fields):
        content = np.array(values, dtype).tobytes()
        view = {"buffer": 0, "byteOffset": len(self.buffer), "byteLength": len(content)}
        self.document["bufferViews"].append(view | fields)
        self.buffer += content + bytes(-len(content) % 4)
        return len(self.document["bufferViews"]) - 1

    def add_accessor(self, values, dtype="f4", **fields):
        kind = {1: "SCALAR", 3: "VEC3", 4: "VEC4", 16: "MAT4"}[np.size(values) // len(values)]
        accessor = {"componentType": COMPONENT_TYPES[dtype], "count": len(values), "type": kind}
        self.document["accessors"].append(accessor | {"bufferView": self.add_view(values, dtype)} | fields)
        return len(self.document["accessors"]) - 1

    def write(self):
        uri = "data:application/octet-stream;base64," + base64.b64encode(self.buffer).decode()
        self.path.write_text(json.dumps(self.document | {"buffers": [{"uri": uri, "byteLength": len(self.buffer)}]}))
        return self.path

    def assert_box(self, low, high, volume=None):
        mesh = import_mesh(self.write())
        assert mesh.bounds == pytest.approx(np.array([low, high]), abs=1e-5)
        assert mesh.volume == pytest.approx(volume or np.subtract(high, low).prod(), abs=1e-4)


@pytest.fixture
def gltf(tmp_path):
    return GltfBuilder(tmp_path)


def test_gltf_fans_and_strips_form_a_closed_pyramid(gltf, capsys):
    attributes = {"POSITION": gltf.add_accessor([(1, 1, 1), (2, 1, 1), (2, 1, 2), (1, 1, 2), (1.5, 2, 1.5)])}
    gltf.mesh["primitives"] = [
        {"attributes": attributes, "mode": 5, "indices": gltf.add_accessor([0, 1, 3, 2], "u1")},
        {"attributes": attributes, "mode": 6, "indices": gltf.add_accessor([4, 0, 3, 2, 1, 0], "u4")},
        {"attributes": gltf.attributes, "mode": 1},
    ]
    gltf.assert_box((1, 1, 1), (2, 2, 2), 1 / 3)
    assert "skipped lines or points" in capsys.readouterr().err


@pytest.mark.parametrize("has_base", [False, True])
def test_gltf_sparse_accessors_are_substituted(gltf, has_base):
    rows = np.flatnonzero(POINTS[:, 1] if has_base else POINTS.any(1))
    gltf.document["accessors"][0]["sparse"] = {
        "count": len(rows),
        "indices": {"bufferView": gltf.add_view([9, 9, *rows], "u2"), "byteOffset": 4, "componentType": 5123},
        "values": {"bufferView": gltf.add_view(POINTS[rows] * (1, 3, 1), "f4")},
    }
    if not has_base:
        del gltf.document["accessors"][0]["bufferView"]
    gltf.assert_box((0, 0, 0), (1, 3, 1))


@pytest.mark.parametrize("is_normalised", [False, True])
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2"])
def test_gltf_quantised_and_interleaved_positions_are_decoded(gltf, dtype, is_normalised):
    limits = np.iinfo(dtype)
    values = np.where(POINTS, limits.max, limits.min) if is_normalised else POINTS * 2
    view = gltf.add_view(np.pad(values, ((0, 0), (4, 1)), constant_values=7), dtype, byteStride=limits.bits)
    fields = {"bufferView": view, "byteOffset": limits.bits // 2, "normalized": is_normalised}
    gltf.attributes["POSITION"] = gltf.add_accessor(values, dtype, **fields)
    gltf.document["extensionsRequired"] = ["KHR_mesh_quantization", "KHR_texture_transform", "KHR_materials_unlit"]
    gltf.assert_box([-1 if is_normalised and limits.min else 0] * 3, [1 if is_normalised else 2] * 3)


def test_gltf_instances_are_transformed_before_their_node(gltf):
    attributes = {
        "TRANSLATION": gltf.add_accessor([(0, 0, 0), (3, 0, 0), (4, 0, 0)]),
        "ROTATION": gltf.add_accessor([(0, 0, 0, 1), QUARTER_ROTATION_Z, (0, 0, 0, 1)]),
        "SCALE": gltf.add_accessor([(1, 1, 1), (1, 2, 1), (1, 1, 1)]),
    }
    gltf.node |= {"extensions": {"EXT_mesh_gpu_instancing": {"attributes": attributes}}, "scale": [2, 1, 1]}
    gltf.assert_box((0, 0, 0), (10, 1, 1), 8)


def test_gltf_default_scene_hierarchy_mirroring_and_visibility(gltf, capsys):
    gltf.document |= {"scene": 1, "scenes": [{"nodes": [0]}, {"nodes": [1.0]}]}
    gltf.document["nodes"] += [
        {"children": [2, 3], "matrix": [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, -1, 0, 10, 0, 0, 1]},
        {"mesh": 0, "translation": [0, 0, 5], "rotation": QUARTER_ROTATION_Z, "scale": [2, 3, 1]},
        {"children": [4], "extensions": {"KHR_node_visibility": {"visible": False}}},
        {"mesh": 0},
    ]
    gltf.assert_box((7, 0, -6), (10, 2, -5))
    assert "skipped all scenes but scene 1" in capsys.readouterr().err


@pytest.mark.parametrize(("node_fields", "high"), [({}, (2, 1, 1)), ({"weights": [0, 1]}, (1, 5, 1))])
def test_gltf_morph_targets_have_their_default_weights(gltf, node_fields, high):
    gltf.primitive["targets"] = [{"POSITION": gltf.add_accessor(POINTS * scale)} for scale in ((2, 0, 0), (0, 4, 0))]
    gltf.mesh["weights"] = [0.5, 0]
    gltf.node |= node_fields
    gltf.assert_box((0, 0, 0), high)


def test_gltf_skin_positions_the_mesh_instead_of_its_node(gltf):
    inverse_bind_matrices = np.tile(np.eye(4), (2, 1, 1))
    inverse_bind_matrices[1, 3, 1] = -1  # column-major
    gltf.node |= {"skin": 0, "scale": [9, 9, 9]}
    gltf.document["nodes"] += [{"translation": [5, 0, 0], "children": [2]}, {"translation": [0, 5, 0]}]
    gltf.document["skins"] = [{"joints": [1, 2], "inverseBindMatrices": gltf.add_accessor(inverse_bind_matrices)}]
    for joint, weights in enumerate([255 - 51 * POINTS[:, 1:2], 51 * POINTS[:, 1:2]]):
        gltf.attributes[f"JOINTS_{joint}"] = gltf.add_accessor([(joint, 0, 0, 0)] * 8, "u1")
        gltf.attributes[f"WEIGHTS_{joint}"] = gltf.add_accessor(weights * (1, 0, 0, 0), "u1", normalized=True)
    gltf.assert_box((5, 0, 0), (6, 1.8, 1))


def test_gltf_optional_compression_is_read_from_its_fallback(gltf):
    gltf.document["extensionsUsed"] = ["KHR_draco_mesh_compression"]
    gltf.primitive["extensions"] = {"KHR_draco_mesh_compression": {}}
    gltf.assert_box((0, 0, 0), (1, 1, 1))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"extensionsRequired": ["KHR_draco_mesh_compression"]}, "extension KHR_draco_mesh_compression"),
        ({"extensionsRequired": ["EXT_meshopt_compression"]}, "extension EXT_meshopt_compression"),
        ({"extensionsRequired": ["CESIUM_RTC"]}, "extension CESIUM_RTC"),
        ({"asset": {"version": "1.0"}}, "glTF 1.0"),
        ({"asset": {"version": "2.1", "minVersion": "2.1"}}, "glTF 2.1"),
        ({"nodes": [{"mesh": 0, "children": [0]}]}, "cannot be read"),
        ({"bufferViews": [{"buffer": 0, "byteLength": 90}]}, "truncated"),
    ],
)
def test_unsupported_gltf_is_rejected_by_name(gltf, fields, message):
    gltf.document |= fields
    assert_import_refused(gltf.write(), message)


def encode_ply(encoding, declarations, rows):
    """Each row is a struct format followed by its values."""
    header = f"ply\nformat {encoding} 1.0\ncomment é\n{declarations.replace(';', chr(10))}\nend_header\n"
    if encoding == "ascii":
        return (header + "".join(" ".join(map(str, row[1:])) + "\n\n" for row in rows)).encode("latin-1")
    order = ">" if "big" in encoding else "<"
    return header.encode("latin-1") + b"".join(struct.pack(order + codes, *values) for codes, *values in rows)


PLY_VERTICES = "element vertex 5;property uchar red;property double z;property float32 y;property short x"
PYRAMID = [("Bdfh", 9, z, y, x) for x, y, z in [(1, 1, 1), (3, 1, 1), (3, 2, 1), (1, 2, 1), (2, 1.5, 4)]]
PYRAMID_FACES = [(0, 1, 4), (3, 2, 1, 0), (1, 2, 4), (2, 3, 4), (3, 0, 4)]


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize(
    ("declarations", "rows"),
    [
        (
            "element face 5;property list uchar float texcoord;property list int uint vertex_index;property char flags",
            [(f"B2fi{len(face)}Ib", 2, 0.5, 0.5, len(face), *face, -1) for face in PYRAMID_FACES],
        ),
        (
            "element tristrips 2;property list int int vertex_indices",
            [("11i", 10, 0, 1, 4, 2, 3, -1, 3, 2, 0, 1), ("4i", 3, 3, 0, 4)],
        ),
    ],
    ids=["mixed-polygons", "strips"],
)
def test_ply_layouts_give_the_same_pyramid(tmp_path, encoding, declarations, rows):
    declarations = f"element camera 1;property float view_px;{PLY_VERTICES};{declarations}"
    (tmp_path / "m.ply").write_bytes(encode_ply(encoding, declarations, [("f", 2), *PYRAMID, *rows]))
    mesh = import_mesh(tmp_path / "m.ply")
    assert mesh.is_volume
    assert mesh.volume == pytest.approx(2)
    assert mesh.bounds == pytest.approx(np.array([(1, 1, 1), (3, 2, 4)]), abs=1e-6)


TEXT_STL = BOX.export(file_type="stl_ascii").encode() + b"\n"
TEXT_PLY = BOX.export(file_type="ply", encoding="ascii").rstrip()
OFF = BOX.export(file_type="off").encode().rstrip()
OBJ = b"v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n"


def test_all_solids_of_a_text_stl_are_read_whatever_their_names(tmp_path):
    (tmp_path / "m.stl").write_bytes(TEXT_STL.replace(b"solid", b"solid vertex solid") + TEXT_STL.upper())
    assert len(import_mesh(tmp_path / "m.stl").faces) == 24


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.stl", TEXT_STL + TEXT_STL[:500], "truncated"),
        ("m.stl", TEXT_STL + TEXT_STL.partition(b"endsolid")[0], "truncated"),
        ("m.stl", TEXT_STL.replace(b"endloop", b"vertex 0 0 0\nendloop"), "48 vertices for 12 facets"),
        ("m.stl", BOX.export(file_type="stl") + BOX.export(file_type="stl")[84:], "12 faces are wrong"),
        ("m.ply", TEXT_PLY[:-2], "truncated"),
        ("m.ply", BOX.export(file_type="ply")[:-2], "truncated"),
        ("m.ply", TEXT_PLY + b"\n3 0 1 2", "more values"),
        ("m.ply", TEXT_PLY[:-1] + b"-1", "out of range"),
        ("m.off", OFF[:-2], "truncated"),
        ("m.off", OFF + b"\n3 0 1 2", "12 faces are wrong"),
        ("m.off", b"4" + OFF, "4OFF"),
        ("m.obj", OBJ + b"f 1 2", "truncated"),
        ("m.obj", OBJ + b"f 0 1 2\n", "start at 1"),
        ("m.obj", OBJ + b"f -1 -2 -4\n", "out of range"),
        ("m.obj", OBJ + b"surf 0 1 0 1 1 2 3\n", "free-form"),
    ],
    ids=range(15),
)
def test_incomplete_or_inconsistent_meshes_are_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert_import_refused(tmp_path / name, message)


def test_each_field_of_an_obj_corner_is_parsed_in_any_mixture_of_forms():
    rng, forms = np.random.default_rng(0), ["{}", "{}/", "{}//{n}", "{}/{t}", "{}/{t}/", "{}/{t}/{n}"]
    corners = [(form, *rng.integers(-99, 99, 3)) for form in rng.choice(forms, 200)]
    text = "".join(form.format(v, t=t, n=n) + " " * rng.integers(1, 3) for form, v, t, n in corners).encode()
    assert parse_corner_field(text, VERTEX_FIELD).tolist() == [v for _, v, _, _ in corners]
    assert parse_corner_field(text, UV_FIELD).tolist() == [t * ("{t}" in form) for form, _, t, _ in corners]
    with pytest.raises(ValueError, match=r"invalid index.*'2\.5'"):
        parse_corner_field(b"1 2.5 3", VERTEX_FIELD)
