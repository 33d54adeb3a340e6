"""The cases of `speed.py`. Each name starts with a public function's name. Later groups read earlier groups' files."""

import itertools
import lzma
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peers
import rasteriser
import ray_marcher
import scipy.ndimage
import separable_write
import torch
from commands import get_source_path
from importing import write_object
from torch import Tensor

import u3d_pyro as u3d
from u3d_pyro.presets.registry import PRESETS

Call = Callable[[], object]


class Size(NamedTuple):
    resolution: int
    image_size: int
    object_count: int  # for operations that take milliseconds per object
    slow_object_count: int  # for slower operations
    view_count: int


class Case(NamedTuple):
    name: str
    function: Call
    command_line: str = ""  # the equivalent u3d command
    peers: Mapping[str, Call] = {}


SIZES = {"small": Size(32, 32, 1, 1, 1), "large": Size(64, 128, 256, 4, 24)}
OUTPUT_NAMES = (f"out{number}" for number in itertools.count())


def make_output_name(extension: str = "") -> str:
    return next(OUTPUT_NAMES) + extension


def make_output_case(
    name: str, function: Callable[[str], object], command_line: str, extension: str = "", **baselines: Call
) -> Case:
    """Return a case whose function and command each write to a new output path."""
    return Case(
        name,
        lambda: function(make_output_name(extension)),
        command_line and f"{command_line} --out {make_output_name(extension)}",
        baselines,
    )


def make_forward_backward(function: Callable[..., Tensor], *arguments: object) -> Call:
    """Return a call that runs `function` and backpropagates to its first argument."""
    first = torch.as_tensor(arguments[0]).detach().requires_grad_()
    return lambda: torch.autograd.grad(function(first, *arguments[1:]).sum(), first)


def get_pytorch3d_baseline(call: Call) -> dict[str, Call]:
    return {"PyTorch3D": call} if rasteriser.HAS_PYTORCH3D else {}


def generate_data_cases(size: Size) -> Iterator[Case]:
    resolution, image_size, object_count, _, view_count = size
    solids = u3d.make_primitives(
        "v.h5", objects=object_count, resolution=resolution, sides=(resolution / 2, resolution * 0.8)
    )
    np.save("v.npy", volumes := solids.volumes(range(object_count)).numpy())
    for index in range(object_count):
        write_object(Path(f"objects/{index}"), views=view_count, size=image_size)
    rendered = u3d.render_dataset("v.h5", "i.h5", views=view_count, size=image_size)
    mnist, items = get_source_path("mnist"), list(map(solids.item, range(object_count)))
    for kind, make, flags in [
        ("primitives", partial(u3d.make_primitives, resolution=resolution), f"--resolution {resolution}"),
        ("necker", u3d.make_necker, ""),
        ("mnist3d", partial(u3d.make_mnist3d, mnist), f"--mnist {mnist}"),
        ("painted", partial(u3d.make_painted, size=image_size), f"--size {image_size}"),
    ]:
        yield make_output_case(
            f"make_{kind}", partial(make, objects=object_count), f"data make {kind} --objects {object_count} {flags}"
        )
    npz_baseline = {"savez_compressed": lambda: np.savez_compressed(make_output_name(), volumes)}
    yield make_output_case("write_dataset", partial(u3d.write_dataset, items=items), "", **npz_baseline)
    yield make_output_case(
        "import_data, volumes", partial(u3d.import_data, "v.npy"), "data import v.npy", **npz_baseline
    )
    yield make_output_case(
        "import_data, images",
        partial(u3d.import_data, "objects", size=image_size),
        f"data import objects --size {image_size}",
        decoding=lambda: peers.decode_images(Path("objects").glob("*/*.png")),
    )
    render = partial(u3d.render_dataset, "v.h5", views=view_count, size=image_size)
    yield make_output_case("render_dataset", render, f"data render v.h5 --views {view_count} --size {image_size}")
    yield make_output_case("contact_sheet", lambda _: u3d.contact_sheet(rendered), "data show i.h5")
    yield Case("describe_dataset", partial(u3d.describe_dataset, rendered))


def generate_operator_cases(size: Size) -> Iterator[Case]:
    resolution, image_size, object_count, slow_object_count, view_count = size
    solids = u3d.Dataset("v.h5").volumes(range(min(object_count, 8 * slow_object_count)))
    cameras = u3d.Camera.orbit(360 * torch.rand(1, view_count), 30, (image_size, image_size))
    occupancy = torch.rand(1, resolution, resolution, resolution)
    volumes = torch.rand(slow_object_count, resolution, resolution, resolution, 1)
    baselines = {"grid_sample": make_forward_backward(ray_marcher.render_grid_sample, occupancy, cameras)}
    baselines |= get_pytorch3d_baseline(make_forward_backward(ray_marcher.render_pytorch3d, occupancy, cameras))
    yield Case("march", make_forward_backward(ray_marcher.render_march, occupancy, cameras), peers=baselines)
    yield Case("march, smooth", make_forward_backward(ray_marcher.render_smooth, occupancy, cameras), peers=baselines)
    masks = partial(ray_marcher.render_grid_sample, solids[:1].float(), cameras)
    yield Case("cast", partial(u3d.cast, solids[0], cameras[0]), peers={"grid_sample": masks})
    patches = (
        torch.randn(slow_object_count, 12, 8, 8, 8),
        1 + torch.rand(slow_object_count, 12, 3),
        torch.rand(slow_object_count, 12, 3) - 0.5,
        resolution,
    )
    features = torch.randn(view_count, 16, image_size, image_size), cameras[0], resolution // 2
    for name, function, reference, arguments in [
        ("warp_separable", separable_write.write_separable, separable_write.write_grid_sample, patches),
        (
            "warp_affine",
            u3d.warp_affine,
            peers.warp_volumes,
            (volumes, torch.eye(3, 4) + torch.rand(slow_object_count, 1, 3, 4) / 4, resolution),
        ),
        ("lift", u3d.lift, peers.lift_features, features),
    ]:
        yield Case(
            name,
            make_forward_backward(function, *arguments),
            peers={"grid_sample": make_forward_backward(reference, *arguments)},
        )
    yield Case("to_chance", make_forward_backward(u3d.to_chance, volumes))
    yield Case(
        "evidence", partial(u3d.evidence, u3d.cast(solids[0], cameras[0])[None], u3d.Modalities(True, 1), resolution)
    )

    meshes, _ = scene = rasteriser.create_scene(slow_object_count, 3, image_size)
    for name, function, reference in [
        ("soft_masks", u3d.soft_masks, rasteriser.render_baseline_masks),
        ("rasterise", lambda *args: u3d.rasterise(*args).colour, lambda *args: u3d.render_pytorch3d(*args).colour),
    ]:
        baselines = get_pytorch3d_baseline(partial(rasteriser.run_forward_backward, reference, *scene))
        yield Case(name, partial(rasteriser.run_forward_backward, function, *scene), peers=baselines)
    render_hard = torch.no_grad()(partial(u3d.render_pytorch3d, *scene, blur=0))
    yield Case("render_opengl", partial(u3d.render_opengl, *scene), peers=get_pytorch3d_baseline(render_hard))
    if rasteriser.HAS_PYTORCH3D:
        yield Case("render_pytorch3d", render_hard)
        yield Case("to_pytorch3d", partial(u3d.to_pytorch3d, meshes))
        yield Case("from_pytorch3d", partial(u3d.from_pytorch3d, u3d.to_pytorch3d(meshes)))

    mesh, shapes = u3d.to_mesh(solids[0].float()), u3d.Shapes(solids[[0] * 8].float()[..., None])
    triangles = u3d.Meshes(torch.tensor(mesh.vertices).float(), torch.tensor(mesh.faces))
    trimesh_baseline = {"trimesh": lambda: mesh.voxelized(2 / resolution).fill()}
    yield Case("solidify", partial(u3d.solidify, triangles, resolution), peers=trimesh_baseline)
    yield Case("voxelise", partial(u3d.voxelise, triangles, resolution), peers=trimesh_baseline)
    yield Case("to_mesh", partial(u3d.to_mesh, solids[0]), peers={"trimesh": partial(peers.extract_surface, solids[0])})
    yield Case(
        "physics",
        partial(u3d.physics, shapes),
        peers={"trimesh": partial(peers.compute_mass_properties, shapes.samples)},
    )
    # `replace` gives shapes that have cached no meshes.
    yield make_output_case("export", lambda out: u3d.export(replace(shapes), np.eye(4), out), "")
    yield make_output_case(
        "export, meshes",
        lambda out: u3d.export(replace(shapes), np.eye(4), out, peers.MESH_FORMATS),
        "",
        trimesh=partial(peers.export_meshes, shapes.samples),
    )
    pooled = torch.cat([solids] * 2)
    for function, candidates in ((u3d.coverage, solids), (u3d.nearest_neighbour_accuracy, pooled)):
        scipy_baseline = {"SciPy": partial(peers.find_jaccard_neighbours, candidates, candidates)}
        yield Case(function.__name__, partial(function, solids, solids), peers=scipy_baseline)


def generate_training_cases(size: Size) -> Iterator[Case]:
    resolution, image_size, _, slow_object_count, view_count = size
    u3d.make_primitives(
        "tv.h5",
        objects=max(40, 10 * slow_object_count),
        resolution=resolution,
        sides=(resolution / 2, resolution * 0.8),
        shift=1,
    )
    u3d.render_dataset("tv.h5", "t.h5", views=max(view_count, 6), size=image_size, depth=False)
    config = u3d.Config(steps=20, resolution=resolution)
    run, batches = u3d.train("t.h5", "run", config), u3d.training_batches("t.h5", config)
    yield make_output_case(
        "train, 20 steps",
        partial(u3d.train, "t.h5", config=config),
        f"train images --data t.h5 --steps 20 --resolution {resolution}",
        SVI=lambda: peers.run_svi(run, itertools.islice(batches, 20)),
    )
    yield Case("training_batches, 20", lambda: list(itertools.islice(batches, 20)))
    yield Case("load", partial(u3d.load, "run"))
    for build in (u3d.build, u3d.default_parts, partial(u3d.default_reader, run.model.core)):
        yield Case(getattr(build, "func", build).__name__, partial(build, config, run.domain.modalities))
    yield Case("verify", u3d.verify, "verify")
    demo = partial(u3d.run_demo, minutes=0.02, objects=25 * slow_object_count)
    yield make_output_case(
        "run_demo, 1.2 s of training", demo, f"demo --minutes 0.02 --objects {25 * slow_object_count}"
    )


def generate_image_cases(size: Size) -> Iterator[Case]:
    run = u3d.load("run")
    dataset = u3d.Dataset("t.h5")
    slow_object_count = size.slow_object_count
    view_count = size.view_count
    items = list(map(dataset.item, range(slow_object_count)))
    image_path = Path("objects/0/0.png")
    objects_flag = f"--objects {slow_object_count}"
    all_views, context_views = items[0].views, items[0].views[:view_count]
    context_batch, batch = u3d.Batch(context_views[None]), u3d.Batch(all_views[None, :1], all_views[None, 1:4])
    shapes, pair = u3d.reconstruct(run, context_views), u3d.Batch(observed=u3d.Views.join([context_views[None]] * 2))
    yield Case("is_picture", partial(u3d.is_picture, image_path))
    decoding_baseline = {"decoding": partial(peers.decode_images, [image_path])}
    yield Case("read_picture", partial(u3d.read_picture, image_path, run.domain, 30, 20), peers=decoding_baseline)
    yield Case("read_objects", lambda: list(u3d.read_objects("objects", run.domain, objects=slow_object_count)))
    for name, function, context in [
        ("reconstruct", partial(u3d.reconstruct, run, context_views), context_batch),
        ("sample", partial(u3d.sample, run), u3d.Batch()),
        ("infer", torch.no_grad()(partial(u3d.infer, run, batch, 8)), batch),
    ]:
        yield Case(name, function, peers={"Predictive": partial(peers.run_predictive, run, context, 8)})
    yield Case("expected_views", partial(u3d.expected_views, run, shapes, context_views.cameras))
    yield Case("canvas_by_step", partial(u3d.canvas_by_step, run, context_views))
    yield Case("interpolate", torch.no_grad()(partial(u3d.interpolate, run, pair)))
    refinement_batch = replace(batch, observed=context_views[None])
    autoguide_baseline = {"AutoNormal": partial(peers.run_svi, run, [refinement_batch] * 10, per_object=True)}
    yield Case("refine, 10 steps", partial(u3d.refine, run, refinement_batch, 10), peers=autoguide_baseline)
    yield Case("nuts, 4 draws", partial(u3d.nuts, run, batch, 2, 2, 3))
    yield Case(
        "bounds", partial(u3d.bounds, run, batch, 16), peers={"Trace_ELBO": partial(peers.compute_elbo, run, batch, 16)}
    )
    write = partial(u3d.write_reconstructions, run, items, views=view_count)
    yield make_output_case("write_reconstructions", write, f"reconstruct run t.h5 --views {view_count} {objects_flag}")
    yield make_output_case("write_samples", partial(u3d.write_samples, run), "sample run")
    yield Case("describe_folders", partial(u3d.describe_folders, [Path("out")] * slow_object_count))

    evaluation = u3d.evaluate(run, "t.h5", objects=slow_object_count)
    yield Case(
        "evaluate",
        partial(u3d.evaluate, run, "t.h5", objects=slow_object_count),
        f"evaluate run --data t.h5 {objects_flag}",
    )
    yield make_output_case("write_evaluation", partial(u3d.write_evaluation, run, "t.h5", evaluation), "")
    yield Case("describe_scores", partial(u3d.describe_scores, evaluation.summary()))
    run_check = partial(u3d.check, run, "t.h5", objects=max(2, slow_object_count), draws=19)
    count = max(2, slow_object_count)
    predictive_baseline = partial(
        peers.run_predictive, run, replace(batch, query=all_views.cameras[None, 3:]), 3 * 19 * count
    )
    command_line = f"check run --data t.h5 --objects {count} --draws 19"
    yield make_output_case("check, 19 draws", lambda _: run_check(), command_line, Predictive=predictive_baseline)
    u3d.write_check(check := run_check(), "check")
    yield make_output_case("write_check", partial(u3d.write_check, check), "")
    yield Case("open_check", partial(u3d.open_check, "check"))
    yield Case("summarise_check", partial(u3d.summarise_check, check))
    yield Case("describe_check", partial(u3d.describe_check, u3d.summarise_check(check)))
    yield Case("compare", partial(u3d.compare, check, check), "compare check check")
    yield Case("describe_comparison", partial(u3d.describe_comparison, u3d.compare(check, check), "a", "b"))


def generate_volume_cases(size: Size) -> Iterator[Case]:
    run, codec = (u3d.train("tv.h5", name, PRESETS[name](steps=10)) for name in ("volumes", "volumes-codec"))
    codec_items = list(map(u3d.Dataset("v.h5").item, range(min(size.object_count, 8 * size.slow_object_count))))
    items = codec_items[: size.slow_object_count]
    solid = codec_items[0].volume
    missing = u3d.read_missing("low-x", run.domain)
    yield Case("read_missing", partial(u3d.read_missing, "low-x", run.domain))
    yield Case("complete", partial(u3d.complete, run, solid, ~missing))
    median_baseline = {"median filter": partial(scipy.ndimage.median_filter, solid.numpy(), 3)}
    yield Case("denoise", partial(u3d.denoise, run, solid), peers=median_baseline)
    arguments = f"volumes v.h5 --objects {size.slow_object_count}"
    yield make_output_case(
        "write_completions", partial(u3d.write_completions, run, items, missing), f"complete {arguments}"
    )
    yield make_output_case("write_denoised", partial(u3d.write_denoised, run, items), f"denoise {arguments}")
    bits = np.packbits(torch.stack([item.volume for item in codec_items])).tobytes()
    command_line = f"compress volumes-codec v.h5 --objects {len(codec_items)}"
    yield make_output_case(
        "compress", partial(u3d.compress, codec, codec_items), command_line, xz=partial(lzma.compress, bits)
    )
    u3d.compress(codec, codec_items, "c.u3z")
    decompress, xz = partial(u3d.decompress, codec, "c.u3z"), partial(lzma.decompress, lzma.compress(bits))
    yield make_output_case("decompress", decompress, "decompress volumes-codec c.u3z", ".npy", xz=xz)


GROUPS = (
    generate_data_cases,
    generate_operator_cases,
    generate_training_cases,
    generate_image_cases,
    generate_volume_cases,
)
