from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from helpers import assert_import_refused, import_to_sibling, make_random_meshes

import u3d_pyro as u3d
from u3d_pyro.geometry.frame import transform_points
from u3d_pyro.geometry.grid import get_cell_centres

PLY_HEADER = """ply
format {} 1.0
element vertex {}
property float x
property float y
property float z
element face {}
property list uchar int vertex_indices
end_header
"""


def make_box(low, high):
    return trimesh.creation.box(bounds=[low, high])


def solidify_trimesh(mesh, resolution=32):
    return u3d.solidify(u3d.Meshes(torch.tensor(mesh.vertices).float(), torch.tensor(mesh.faces)), resolution)


def make_l_shape():
    return make_box((10, 0, 0), (18, 2, 1)) + make_box((10, 0, 1), (12, 2, 5))


@pytest.mark.parametrize("extension", ["obj", "OFF", "stl", "ply", "glb", "gltf"])
def test_each_format_gives_the_same_volume_and_bounds(tmp_path, extension):
    make_l_shape().export(tmp_path / f"é b.{extension}", file_type=extension.lower())
    item = import_to_sibling(tmp_path / f"é b.{extension}", up="z").item(0)
    expected = torch.zeros(32, 32, 32, dtype=torch.bool)
    expected[:, 12:20, 6:10] = expected[:8, 12:20, 6:26] = True
    assert item.name == "é b"
    assert torch.equal(item.volume, expected)
    assert u3d.to_mesh(item.mesh, item.to_user).bounds == pytest.approx(make_l_shape().bounds, abs=1e-5)


def test_gltf_is_y_up_and_node_transforms_are_applied(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(trimesh.creation.box((1, 4, 2)), transform=trimesh.transformations.translation_matrix([0, 7, 0]))
    scene.export(tmp_path / "m.glb")
    item = import_to_sibling(tmp_path / "m.glb").item(0)
    assert item.mesh.vertices.amax(0).tolist() == pytest.approx([0.25, 0.5, 1])
    assert transform_points(item.to_user, np.array([0, 0, 1])) == pytest.approx([0, 9, 0])


@pytest.mark.parametrize("extension", ["obj", "off", "stl_ascii"])
@pytest.mark.parametrize(
    "encode",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace(" ", "\t").encode(),
        lambda text: ("  " + text.replace("\n", " \n  ")).encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_text_formats_accept_any_encoding_and_whitespace(tmp_path, extension, encode):
    text = make_l_shape().export(file_type=extension, **{"header": None} if extension == "obj" else {}).strip()
    (path := tmp_path / f"m.{extension[:3]}").write_bytes(encode(text))
    item = import_to_sibling(path).item(0)
    assert u3d.to_mesh(item.mesh, item.to_user).triangles == pytest.approx(make_l_shape().triangles, abs=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_watertight_mesh_voxelisation_tightly_covers_the_interior(seed):
    torch.manual_seed(seed)
    mesh = make_random_meshes(level=2)
    mesh = replace(mesh, vertices=mesh.vertices / mesh.vertices.abs().max())
    actual, exact = u3d.solidify(mesh, 48), u3d.voxelise(mesh, 48)
    assert not (exact & ~actual).any()
    assert actual.sum() < 1.05 * exact.sum()


@pytest.mark.parametrize("resolution", [20, 32, 96])
@pytest.mark.parametrize("defect", ["holes", "flipped", "doubled", "overlapping"])
def test_defective_mesh_is_filled_at_any_resolution(defect, resolution):
    ball, generator = trimesh.creation.icosphere(2, 0.9), np.random.default_rng(0)
    noise = generator.random(len(ball.faces))
    faces = {
        "holes": ball.faces[noise > 0.05],
        "flipped": np.where(noise[:, None] > 0.5, ball.faces, ball.faces[:, ::-1]),
        "doubled": np.vstack([ball.faces, ball.faces[:, ::-1]]),
        "overlapping": ball.faces,
    }[defect]
    mesh = trimesh.Trimesh(ball.vertices, faces, process=False)
    actual = solidify_trimesh(
        mesh + make_box((-0.4,) * 3, (0.4,) * 3) if defect == "overlapping" else mesh, resolution
    ).flatten()
    radius = get_cell_centres(resolution).norm(dim=0)
    assert actual[radius < 0.8].float().mean() > 0.99
    assert not actual[radius > 0.9 + 2 / resolution].any()


def test_thin_legs_stay_connected_and_a_cup_stays_hollow():
    from scipy.ndimage import label

    table = make_box((-1, -1, 0.7), (1, 1, 1))
    for radius, x in ((0.003, -0.7), (0.02, 0.0), (0.035, 0.6)):
        table += trimesh.creation.cylinder(radius, segment=[(x, 0.3, 0.7), (x + 0.2, -0.4, -1)])
    actual = solidify_trimesh(table).numpy()
    assert label(actual[:, :, 0], np.ones((3, 3)))[1] == 3
    assert label(actual, np.ones((3, 3, 3)))[1] == 1
    cup = trimesh.creation.revolve([(0, -1), (0.5, -1), (0.5, 1), (0.4, 1), (0.4, -0.8), (0, -0.8)])
    assert solidify_trimesh(cup)[16, 16].nonzero().flatten().tolist() == [0, 1, 2]


def test_views_are_rendered_from_the_mesh_instead_of_its_voxels(tmp_path):
    trimesh.creation.icosphere(4).export(tmp_path / "ball.ply")
    coarse = import_to_sibling(tmp_path / "ball.ply", resolution=4).path
    views = u3d.render_dataset(coarse, tmp_path / "v.h5", views=2).item(0).views
    points = views.cameras.position[..., None, None] + views.depth[:, None] * views.cameras.directions()
    assert points.norm(dim=1)[views.mask > 0].numpy() == pytest.approx(1, abs=0.005)
    assert views.colour[:, 32, 32, 0].numpy() == pytest.approx(1, abs=0.01)
    voxel_item = u3d.render_dataset(coarse, tmp_path / "b.h5", views=2, meshes=False, volumes=False).item(0)
    assert (voxel_item.views.mask != views.mask).sum() > 100
    assert voxel_item.mesh is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\n", "point cloud"),
        ("m.obj", b"", "no faces"),
        ("m.obj", b"v 0 0 0\nv 1 0 0\nv 0 nan 0\nf 1 2 3\n", "NaN"),
        ("m.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 9\n", "cannot be read"),
        ("m.obj", b"v 1 1 1\nv 1 1 1\nv 1 1 1\nf 1 2 3\n", "zero extent"),
        ("m.off", b"OFF\n3 2 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n", "truncated"),
        ("m.off", b"OFF3 900000000 0\n", "limit"),
        ("m.ply", b"ply\nformat ascii 1.0\nelement face 900000000\nend_header\n", "limit"),
        ("m.stl", make_l_shape().export(file_type="stl")[:-20], "truncated|no faces"),
        ("m.glb", make_l_shape().export(file_type="glb")[:-200], "cannot be read"),
        ("m.gltf", b'{"extensionsRequired": ["KHR_draco_mesh_compression"]}', "Draco"),
    ],
    ids=range(11),
)
def test_invalid_meshes_are_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert_import_refused(tmp_path / name, message)


def test_the_real_point_cloud_is_rejected(real_data, tmp_path):
    with pytest.raises(u3d.InputError, match=r"points_ascii\.ply: is a point cloud"):
        u3d.import_data(real_data / "meshes/formats/points_ascii.ply", tmp_path / "d.h5")


def test_negative_obj_indices_are_relative_to_their_line(tmp_path):
    text = "".join(f"v {x} 0 0\nv {x} 1 0 # a note\nv {x} 0 1\nf -3 -2 -1\n" for x in (0, 5))
    (tmp_path / "m.obj").write_text(text)
    item = import_to_sibling(tmp_path / "m.obj").item(0)
    assert u3d.to_mesh(item.mesh, item.to_user).triangles_center[:, 0] == pytest.approx([0, 5], abs=1e-6)


@pytest.mark.parametrize("extension", ["obj", "off", "ply"])
@pytest.mark.parametrize("start", range(8))
def test_a_concave_polygon_keeps_its_area(tmp_path, extension, start):
    polygon = np.roll([(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)], start, 0)
    obj = "".join(f"v {x} 0 {y}\n" for x, y in polygon) + "f 1 2 3 4 5 6 7 8\n"
    off = "OFF\n8 1 0\n" + "".join(f"{x} 0 {y}\n" for x, y in polygon) + "8 0 1 2 3 4 5 6 7\n"
    ply = PLY_HEADER.format("ascii", 8, 1) + off.split("\n", 2)[2]
    (tmp_path / f"m.{extension}").write_text({"obj": obj, "off": off, "ply": ply}[extension])
    item = import_to_sibling(tmp_path / f"m.{extension}").item(0)
    assert u3d.to_mesh(item.mesh, item.to_user).area == pytest.approx(7)


def test_ply_polygons_in_binary_and_of_mixed_sizes(tmp_path):
    points, concave_quad = np.array([(0, 0, 0), (2, 1, 0), (4, 0, 0), (2, 3, 0), (0, 0, 1)], "<f4"), [0, 1, 2, 3]

    def write_ply(name, faces, binary):
        header = PLY_HEADER.format("binary_little_endian" if binary else "ascii", len(points), len(faces))
        text = "".join(" ".join(map(str, row)) + "\n" for row in [*points, *([len(face), *face] for face in faces)])
        body = points.tobytes() + b"".join(bytes([len(face)]) + np.array(face, "<i4").tobytes() for face in faces)
        (tmp_path / name).mkdir()
        (path := tmp_path / name / "m.ply").write_bytes(header.encode() + (body if binary else text.encode()))
        return path

    for path, area in (
        (write_ply("quad", [concave_quad], True), 4),
        (write_ply("mixed", [concave_quad, [0, 2, 4]], False), 6),
        (write_ply("both", [concave_quad, [0, 2, 4]], True), 6),
    ):
        item = import_to_sibling(path).item(0)
        assert u3d.to_mesh(item.mesh, item.to_user).area == pytest.approx(area)


def test_padded_stl_and_gltf_with_a_percent_encoded_buffer_uri(tmp_path):
    (directory := tmp_path / "in").mkdir()
    (directory / "a.stl").write_bytes(make_l_shape().export(file_type="stl") + b"\0\0")
    files = trimesh.exchange.gltf.export_gltf(make_l_shape().scene(), merge_buffers=True)
    (directory / "b.gltf").write_bytes(files.pop("model.gltf").replace(b"gltf_buffer.bin", b"my%20parts.bin"))
    (directory / "my parts.bin").write_bytes(*files.values())
    assert torch.equal(*import_to_sibling(directory, up="z").volumes([0, 1]))
