import base64
import json

import numpy as np
import pytest
import torch
import trimesh
from helpers import import_to_sibling, make_asymmetric_solid
from PIL import Image

import u3d_pyro as u3d
from u3d_pyro.renderers.textured import DirectionalLight, render_textured

# Seen from +x, y points right and z up. The vertices start at the bottom left and go anticlockwise.
SQUARE = np.array([(0, -1, -1), (0, 1, -1), (0, 1, 1), (0, -1, 1)], float)
SQUARE_UV = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], float)
QUADRANTS = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 0)]], np.uint8)
TEXTURE = Image.fromarray(QUADRANTS.repeat(8, 0).repeat(8, 1))
OBJ_POINTS = "".join(f"v {x} {y} {z}\n" for x, y, z in SQUARE) + "".join(f"vt {u} {v}\n" for u, v in SQUARE_UV)
AMBIENT_LIGHT = DirectionalLight(1, 0, torch.tensor([0.0, 0, 1]))


def render_quadrants(path):
    """The colours at the centres of the square's quadrants, seen from +x."""
    item = import_to_sibling(path, up="z").item(0)
    camera = u3d.Camera.orbit(torch.zeros(1), 0, (20, 20), 4, 2 * np.degrees(np.arctan(1 / 4)))
    return 255 * render_textured(item.mesh, item.appearance, camera, AMBIENT_LIGHT).colour[0, 5::10, 5::10].numpy()


def create_textured_square():
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=TEXTURE)
    visual = trimesh.visual.TextureVisuals(SQUARE_UV, material)
    return trimesh.Trimesh(SQUARE, [(0, 1, 2), (0, 2, 3)], visual=visual, process=False)


@pytest.mark.parametrize("extension", ["obj", "glb"])
def test_a_texture_that_trimesh_wrote_is_upright_and_unmirrored(tmp_path, extension):
    create_textured_square().export(tmp_path / f"m.{extension}")
    assert render_quadrants(tmp_path / f"m.{extension}") == pytest.approx(QUADRANTS, abs=1)


def test_the_contact_sheet_shows_a_meshs_texture(tmp_path):
    create_textured_square().export(tmp_path / "m.obj")
    pixels = np.asarray(u3d.contact_sheet(import_to_sibling(tmp_path / "m.obj"))).reshape(-1, 3)
    assert all((abs(pixels - colour.astype(int)).max(1) < 30).sum() > 100 for colour in QUADRANTS.reshape(-1, 3))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("texture_line", "face_line"),
    [
        ("map_Kd maps/my texture.png", "f 1/1 2/2 3/3 4/4"),
        (r"map_Kd -bm 0.5 -s 1 1 1 -o 3 -2 C:\art\Maps\MY TEXTURE.PNG", "f -4/-4/1 -3/-3/1 -2/-2/1 -1/-1/1 # square"),
    ],
)
def test_obj_materials_as_exporters_write_them(tmp_path, texture_line, face_line, newline):
    (tmp_path / "maps").mkdir()
    TEXTURE.save(tmp_path / "maps/my texture.png")
    materials = f"\ufeffnewmtl Material #1\n\tKd 0 0 0\n\t{texture_line}\nnewmtl Material #2\nKd 1 0 1\n"
    (tmp_path / "my model.mtl").write_text(materials, "utf-8", newline=newline)
    text = f"mtllib my model.mtl\n{OBJ_POINTS}vn 1 0 0\nusemtl Material #1\n{face_line}\n"
    (tmp_path / "m.obj").write_text(text, newline=newline)
    assert render_quadrants(tmp_path / "m.obj") == pytest.approx(QUADRANTS, abs=1)


def test_obj_faces_keep_their_materials_when_polygons_are_reordered(tmp_path):
    (tmp_path / "m.mtl").write_text("newmtl red\nKd 1 0 0\nnewmtl blue\nKd 0 0 1\n")
    text = f"mtllib m.mtl\n{OBJ_POINTS}v 0 0 -1\nv 0 0 1\nusemtl red\nf 1 5 6 4\nusemtl blue\nf 5 2 3\nf 5 3 6\n"
    (tmp_path / "m.obj").write_text(text)
    assert render_quadrants(tmp_path / "m.obj") == pytest.approx(np.array([[(255, 0, 0), (0, 0, 255)]] * 2), abs=1)


def test_an_obj_with_no_mtl_uses_the_texture_beside_it(tmp_path):
    TEXTURE.save(tmp_path / "texture.png")
    (tmp_path / "model.obj").write_text(f"mtllib model.mtl\n{OBJ_POINTS}usemtl material_0\nf 1/1 2/2 3/3 4/4\n")
    assert render_quadrants(tmp_path / "model.obj") == pytest.approx(QUADRANTS, abs=1)


@pytest.mark.parametrize("directory", ["meshes/textures", "textures", "materials/textures"])
def test_a_texture_is_found_in_the_usual_directories(tmp_path, directory):
    for name in {"meshes", directory}:
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
    TEXTURE.save(tmp_path / directory / "t.png")
    (tmp_path / "meshes/m.mtl").write_text("newmtl a\nmap_Kd t.png\n")
    (tmp_path / "meshes/m.obj").write_text(f"mtllib m.mtl\n{OBJ_POINTS}usemtl a\nf 1/1 2/2 3/3 4/4\n")
    assert render_quadrants(tmp_path / "meshes/m.obj") == pytest.approx(QUADRANTS, abs=1)


@pytest.mark.parametrize(("vertex_colour", "material_line"), [("", ""), (" 0.5 0 0.2", "usemtl a\n")])
def test_an_obj_shows_its_only_texture_with_no_usemtl_or_with_vertex_colours(tmp_path, vertex_colour, material_line):
    TEXTURE.save(tmp_path / "t.png")
    (tmp_path / "m.mtl").write_text("newmtl a\nmap_Kd t.png\n")
    points = OBJ_POINTS.replace("\n", f"{vertex_colour}\n", len(SQUARE))
    (tmp_path / "m.obj").write_text(f"mtllib m.mtl\n{points}{material_line}f 1/1 2/2 3/3 4/4\n")
    assert render_quadrants(tmp_path / "m.obj") == pytest.approx(QUADRANTS, abs=1)


def test_a_meshlab_ply_uses_its_texture_and_not_its_placeholder_colours(tmp_path):
    TEXTURE.save(tmp_path / "my uv.png")
    header = "ply\nformat ascii 1.0\ncomment TextureFile  my uv.png \nelement vertex 4\n"
    header += "".join(f"property float {name}\n" for name in ("x", "y", "z", "red", "green", "blue"))
    header += "element face 1\nproperty list uchar int vertex_indices\nproperty list uchar float texcoord\nend_header\n"
    rows = "".join(f"{x} {y} {z} 0.5 0.2 0.5\n" for x, y, z in SQUARE)
    (tmp_path / "m.ply").write_text(f"{header}{rows}4 0 1 2 3 8 0 0 1 0 1 1 0 1\n")
    assert render_quadrants(tmp_path / "m.ply") == pytest.approx(QUADRANTS, abs=1)


@pytest.mark.parametrize(
    ("transform", "wrap_mode", "expected"),
    [
        ({"offset": [1, 0]}, 33648, QUADRANTS[:, ::-1]),
        ({"offset": [1, 0]}, 33071, QUADRANTS[:, [1, 1]]),
        ({"rotation": np.pi / 2, "offset": [0, 1]}, 10497, np.rot90(QUADRANTS, -1)),
    ],
)
def test_gltf_wrap_modes_and_texture_transforms(tmp_path, transform, wrap_mode, expected):
    files = trimesh.exchange.gltf.export_gltf(create_textured_square().scene(), embed_buffers=True)
    document = json.loads(files["model.gltf"])
    TEXTURE.save(tmp_path / "t.png")
    document["images"] = [
        {"uri": "data:image/png;base64," + base64.b64encode((tmp_path / "t.png").read_bytes()).decode()}
    ]
    document |= {"samplers": [{"wrapS": wrap_mode}], "textures": [{"source": 0, "sampler": 0}]}
    reference = document["materials"][0]["pbrMetallicRoughness"]["baseColorTexture"]
    reference["extensions"] = {"KHR_texture_transform": transform}
    (tmp_path / "m.gltf").write_text(json.dumps(document))
    assert render_quadrants(tmp_path / "m.gltf") == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("extension", ["obj", "ply", "glb"])
def test_exported_vertex_colours_import_back(tmp_path, extension):
    shapes = u3d.Shapes(make_asymmetric_solid()[None, ..., None] * torch.tensor([1, 0.72, 0.4, 0.24]))
    u3d.export(shapes, np.eye(4), tmp_path, (extension,))
    colours = import_to_sibling(tmp_path / f"shape.{extension}").item(0).appearance.colours
    torch.testing.assert_close(colours, torch.tensor([0.9, 0.5, 0.3]).expand_as(colours), atol=0.01, rtol=0)


def test_coff_vertex_colours_are_interpolated(tmp_path):
    rows = "".join(f"{x} {y} {z} {255 * (y > 0)} 0 {255 * (z > 0)} 255\n" for x, y, z in SQUARE)
    (tmp_path / "m.off").write_text(f"COFF\n4 1 0\n{rows}4 0 1 2 3\n")
    expected = [[(0.275, 0, 0.725), (0.775, 0, 0.725)], [(0.275, 0, 0.225), (0.775, 0, 0.225)]]
    assert render_quadrants(tmp_path / "m.off") / 255 == pytest.approx(np.array(expected), abs=0.005)


@pytest.mark.parametrize("texture", ["missing.png", "m.mtl", "../../private.png", "{root}/private.png"])
def test_an_unusable_texture_is_named_and_the_geometry_imported(tmp_path, texture, capsys):
    (directory := tmp_path / "a" / "b").mkdir(parents=True)
    TEXTURE.save(tmp_path / "private.png")
    (directory / "m.mtl").write_text(f"newmtl a\nmap_Kd {texture.format(root=tmp_path)}\n")
    (directory / "m.obj").write_text(f"mtllib m.mtl\n{OBJ_POINTS}usemtl a\nf 1/1 2/2 3/3 4/4\n")
    item = import_to_sibling(directory / "m.obj").item(0)
    assert (item.appearance, len(item.mesh.faces)) == (None, 2)
    assert "m.obj: skipped the texture" in capsys.readouterr().err


def test_rendering_gives_colour_and_a_light_fixed_in_the_world_that_differs_by_object(tmp_path, run_command):
    (tmp_path / "meshes").mkdir()
    for name, colour in (("a", (200, 90, 30)), ("b", (200, 90, 30)), ("plain", None)):
        trimesh.creation.box(vertex_colors=colour).export(tmp_path / f"meshes/{name}.ply")
    np.save(tmp_path / "meshes/volume.npy", make_asymmetric_solid(32))
    run_command("data import meshes --out m.h5")
    run_command("data render m.h5 --out colour.h5 --views 40 --size 17 --field-of-view 60")
    run_command("data render m.h5 --out grey.h5 --views 40 --size 17 --field-of-view 60 --no-colour")
    coloured, grey, levels = u3d.Dataset("colour.h5"), u3d.Dataset("grey.h5"), []
    assert (coloured.colours, grey.colours) == (3, 1)
    for index in range(2):
        views = coloured.item(index).views
        torch.testing.assert_close(views.depth, grey.item(index).views.depth * (views.mask >= 0.5), atol=1e-4, rtol=0)
        assert ((views.mask > 0) & (views.mask < 1)).any()
        azimuth_error = (views.cameras.azimuth + 180) % 360 - 180
        sees_front = (azimuth_error.abs() < 35) & (views.cameras.elevation.abs() < 35)
        centres = views.colour[sees_front, 8, 8]
        assert len(centres) > 1
        assert (centres == centres[0]).all()
        assert (centres[0] / centres[0, 0]).tolist() == pytest.approx([1, 0.45, 0.15], abs=0.02)
        levels.append(centres[0, 0])
    assert levels[0] != levels[1]


def test_the_duck_is_yellow(real_data, tmp_path):
    dataset = u3d.import_data(real_data / "meshes/formats/Duck.glb", tmp_path / "m.h5")
    views = u3d.render_dataset(dataset, tmp_path / "v.h5", views=2).item(0).views
    red, green, blue = views.colour[views.mask > 0.5].median(0).values
    assert red > green > 0.7 * red > 5 * blue


def create_box(extents, **material):
    box = trimesh.creation.box(extents)
    box.visual = trimesh.visual.TextureVisuals(material=trimesh.visual.material.PBRMaterial("paint", **material))
    return box


@pytest.mark.parametrize(
    ("mode", "alpha", "face_count", "report"),
    [("BLEND", 0, 12, "invisible"), ("MASK", 100, 12, "invisible"), ("BLEND", 100, 24, "transparency of material")],
)
def test_transparent_gltf_materials_are_skipped_or_reported(tmp_path, capsys, mode, alpha, face_count, report):
    glass = create_box((3, 3, 3), baseColorFactor=[255, 0, 0, alpha], alphaMode=mode)
    trimesh.Scene([trimesh.creation.box((1, 2, 1)), glass]).export(tmp_path / "m.glb")
    assert len(import_to_sibling(tmp_path / "m.glb").item(0).mesh.faces) == face_count
    assert report in capsys.readouterr().err


def test_colour_variants_are_no_duplicates_and_black_is_a_colour(tmp_path):
    (tmp_path / "in").mkdir()
    for name, colour in {"a": (255, 0, 0), "b": (0, 0, 0), "c": (255, 0, 0), "d": (204, 204, 204)}.items():
        create_box((1, 2, 3), baseColorFactor=[*colour, 255]).export(tmp_path / f"in/{name}.glb")
    dataset = import_to_sibling(tmp_path / "in", drop_duplicates=True)
    assert (list(dataset.names), list(dataset.original)) == (["a", "b", "d"], [0, 0, 0])
    assert dataset.item(1).appearance.colours.max() == 0
    assert dataset.item(2).appearance is None


def test_a_malformed_gltf_material_is_reported_and_the_geometry_imported(tmp_path, capsys):
    files = trimesh.exchange.gltf.export_gltf(create_box((1, 2, 3)).scene(), embed_buffers=True)
    (tmp_path / "m.gltf").write_text(json.dumps(json.loads(files["model.gltf"]) | {"materials": []}))
    assert len(import_to_sibling(tmp_path / "m.gltf").item(0).mesh.faces) == 12
    assert "skipped its colours" in " ".join(capsys.readouterr().err.split())
