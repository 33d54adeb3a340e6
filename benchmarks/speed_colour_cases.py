"""The cases of `speed.py` for textured meshes, photos and smooth surfaces."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import peers
import trimesh
from PIL import Image
from speed_cases import Case, Size, make_output_case, make_output_name

import u3d_pyro as u3d


def write_textured_meshes(directory: Path, size: Size) -> list[Path]:
    rng, paths = np.random.default_rng(0), []
    for index in range(2 * size.slow_object_count):
        mesh = trimesh.creation.torus(1, rng.uniform(0.2, 0.6), 2 * size.image_size, size.image_size)
        texture = Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).resize([8 * size.image_size] * 2)
        mesh.visual = trimesh.visual.TextureVisuals(mesh.vertices[:, :2] / 4 + 0.5, image=texture)
        paths.append(directory / str(index) / f"{index}.obj")
        paths[-1].parent.mkdir(parents=True)
        mesh.export(paths[-1])
    return paths


def write_photos(directory: Path, views: u3d.Views, side: int) -> list[Path]:
    """JPEG files on white, with no masks."""
    directory.mkdir()
    images = 1 - views.mask[..., None] * (1 - views.colour)
    for index, image in enumerate((255 * images).byte().numpy()):
        Image.fromarray(image).resize((side, side)).save(directory / f"{index}.jpg")
    return sorted(directory.iterdir())


def generate_colour_cases(size: Size) -> Iterator[Case]:
    meshes, view_count = write_textured_meshes(Path("textured"), size), max(6, size.view_count)
    yield make_output_case(
        "import_data, textured meshes",
        partial(u3d.import_data, "textured"),
        "data import textured",
        trimesh=lambda: [trimesh.load_mesh(path).voxelized(3 / 32).fill() for path in meshes],
    )
    render = partial(u3d.render_dataset, u3d.import_data("textured", "textured.h5"), views=view_count, size=128)
    yield make_output_case(
        "render_dataset, textured", render, f"data render textured.h5 --views {view_count} --size 128"
    )
    dataset = render("colour.h5", depth=False)
    run, views = u3d.load("pretrained"), dataset.item(0).views
    photos = write_photos(Path("photos"), views[: size.slow_object_count], 24 * size.image_size)
    yield make_output_case(
        "import_data, no masks",
        partial(u3d.import_data, "photos"),
        "data import photos",
        decoding=partial(peers.decode_images, photos),
    )
    read_photo = partial(u3d.read_picture, photos[0], run.domain)
    yield Case("read_picture, no mask", read_photo, peers={"decoding": partial(peers.decode_images, photos[:1])})
    item, context = read_photo(), views[: size.view_count]
    yield Case("estimate_camera", partial(u3d.estimate_camera, run, item.views))
    yield Case("reconstruct, a photo", partial(u3d.reconstruct, run, item.views))
    yield Case("reconstruct, smooth", partial(u3d.reconstruct, run, context))
    yield Case("reconstruct, refined", partial(u3d.reconstruct, run, context, refine=10))
    shapes = u3d.reconstruct(run, context, 19)
    yield Case("expected_views, smooth", partial(u3d.expected_views, run, shapes, context.cameras))
    write = partial(u3d.write_reconstructions, run, [item])
    yield make_output_case("write_reconstructions, a photo", write, f"reconstruct pretrained {photos[0]}")
    yield Case("sample, three rounds", partial(u3d.sample, run))
    score = partial(u3d.score_solids, shapes.samples, shapes.best, np.random.default_rng(0))
    yield Case("score_solids", score)
    yield Case("summarise_solid_scores", partial(u3d.summarise_solid_scores, [score()] * size.object_count))
    yield Case(
        "evaluate, all views",
        partial(u3d.evaluate, run, dataset, "val", objects=1, all_views=True),
        "evaluate pretrained --data colour.h5 --split val --objects 1 --all-views",
    )
    config = u3d.Config(steps=10)
    yield Case("create_run", partial(u3d.create_run, dataset, config, init_from="pretrained"))
    yield make_output_case(
        "train, 10 steps of fine-tuning",
        partial(u3d.train, dataset, config=config, init_from="pretrained"),
        "train images --data colour.h5 --steps 10 --init-from pretrained",
    )
    Path("config.yaml").write_text("steps: 10")
    yield Case("read_config", partial(u3d.read_config, "config.yaml"))
    for role in ("model", "guide"):
        write = partial(u3d.write_variant, role)
        yield Case(
            f"write_variant, a {role}", lambda write=write: write(make_output_name(".py")), f"new {role} {role}.py"
        )
