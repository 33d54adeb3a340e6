"""The output directories that the commands write."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Bool
from PIL import Image
from torch import Tensor

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.item import Item
from u3d_pyro.evaluation.evaluate import Evaluation
from u3d_pyro.exporters.formats import FORMATS
from u3d_pyro.exporters.shapes import export
from u3d_pyro.inference.completion import Method, complete, denoise
from u3d_pyro.inference.photos import estimate_camera
from u3d_pyro.inference.posterior import expected_views, reconstruct
from u3d_pyro.inference.unconditional import sample
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Photo, to_uint8
from u3d_pyro.utils import PathLike, console, escape_file_name, require, stage_output, subsample_evenly, track
from u3d_pyro.visualization import figures


def write_reconstructions(
    run: Run,
    items: Iterable[Item],
    out: PathLike,
    *,
    views: int | None = None,
    samples: int = 8,
    refine: int = 0,
    formats: Sequence[str] = FORMATS,
    seed: int = 0,
) -> list[Path]:
    """Reconstruct objects from their views, and write one directory per object.

    Args:
        run: A run that takes views as context.
        items: The objects, as `read_objects` returns them.
        out: The output directory, which must be new or empty.
        views: How many of each object's first views to use. The default is all, or one if the run infers poses.
        samples: Shapes sampled per object.
        refine: Optimisation steps that refine the posterior of each object.
        formats: The formats to write, among obj, ply, stl, glb, binvox, gif and html.
        seed: The random seed.

    Returns:
        Each object's directory.

    Raises:
        InputError: If there are no objects, two share a name, one does not match the run, or `out` has contents.
    """
    views = 1 if views is None and not run.domain.posed else views
    require(views is None or views >= 1, f"views must be at least 1, not {views}")
    if run.domain.one_object:
        console.print(f"{run.name} was trained on a single object, and returns that object for any input.")

    def write_object(item: Item, directory: Path) -> None:
        require(item.views, f"{item.source}: has no images to reconstruct from; `u3d data render` renders them")
        assert item.views
        run.domain.require_poses(item.posed, item.source)
        shapes = reconstruct(run, item.views[:views], samples, seed, item.source, refine=refine)
        input_views = estimate_camera(run, item.views[:views], item.source)
        if isinstance(item.views, Photo):
            cameras = input_views.cameras
            console.print(
                f"{item.file}: azimuth {cameras.azimuth.item():z.0f}°, elevation {cameras.elevation.item():z.0f}°"
            )
        if run.has_shapes:
            frame = np.array(run.domain.to_user) if run.domain.one_object else item.to_user
            export(shapes, frame, directory, formats, title=item.name, views=input_views)
            figures.render_steps_figure(run, input_views, seed).save(directory / "steps.png", compress_level=1)
        else:
            novel_views = expected_views(run, shapes, figures.create_turntable_cameras(run))
            np.save(directory / "depth.npy", novel_views.pixels("depth").numpy())
        figures.render_summary_figure(run, input_views, shapes).save(directory / "summary.png", compress_level=1)
        if item.has_estimated_masks:
            uncropped_mask = getattr(item.views, "uncropped_mask", None)
            for index, mask in enumerate(to_uint8(input_views.mask) if uncropped_mask is None else [uncropped_mask]):
                Image.fromarray(mask.numpy()).save(directory / f"mask_{index}.png", compress_level=1)

    return _write_objects(items, out, "reconstruct", write_object)


def write_completions(
    run: Run,
    items: Iterable[Item],
    missing: Bool[Tensor, "x y z"],
    out: PathLike,
    *,
    samples: int = 8,
    method: Method = "condition",
    rounds: int = 100,
    formats: Sequence[str] = FORMATS,
    seed: int = 0,
) -> list[Path]:
    """Complete partial volumes, and write one directory per object.

    Args:
        run: A run trained on volumes.
        items: Objects with volumes at the run's resolution.
        missing: True at the voxels to infer, `[x, y, z]`. It applies to every object.
        out: The output directory, which must be new or empty.
        samples: Completions sampled per object.
        method: "condition" passes the known voxels as context; "chain" runs the paper's Markov chain.
        rounds: Iterations of the Markov chain.
        formats: The formats to write, among obj, ply, stl, glb, binvox, gif and html.
        seed: The random seed.

    Returns:
        Each object's directory.

    Raises:
        InputError: If there are no objects, two share a name, one does not match the run, or `out` has contents.
    """

    def write_object(item: Item, directory: Path) -> None:
        solid = run.domain.get_volume(item)
        shapes = complete(run, solid, ~missing, samples, seed, item.source, method=method, rounds=rounds)
        export(shapes, item.to_user, directory, formats, title=item.name)
        figures.render_repair_figure(solid & ~missing, shapes).save(directory / "summary.png", compress_level=1)

    return _write_objects(items, out, "complete", write_object)


def write_denoised(
    run: Run,
    items: Iterable[Item],
    out: PathLike,
    *,
    samples: int = 8,
    flip: float | None = None,
    formats: Sequence[str] = FORMATS,
    seed: int = 0,
) -> list[Path]:
    """Denoise volumes, and write one directory per object.

    Args:
        run: A run trained on volumes.
        items: Objects with noisy volumes at the run's resolution.
        out: The output directory, which must be new or empty.
        samples: Shapes sampled per object.
        flip: The probability that noise inverted a voxel. By default it is estimated per object.
        formats: The formats to write, among obj, ply, stl, glb, binvox, gif and html.
        seed: The random seed.

    Returns:
        Each object's directory.

    Raises:
        InputError: If there are no objects, two share a name, one does not match the run, or `out` has contents.
    """

    def write_object(item: Item, directory: Path) -> None:
        noisy = run.domain.get_volume(item)
        shapes = denoise(run, noisy, samples, seed, item.source, flip=flip)
        export(shapes, item.to_user, directory, formats, title=item.name)
        figures.render_repair_figure(noisy, shapes).save(directory / "summary.png", compress_level=1)

    return _write_objects(items, out, "denoise", write_object)


def write_samples(
    run: Run,
    out: PathLike,
    *,
    samples: int = 16,
    label: str | None = None,
    rounds: int | None = None,
    formats: Sequence[str] = FORMATS,
    seed: int = 0,
) -> None:
    """Sample shapes with no input, and write them into one directory.

    Args:
        run: The trained run.
        out: The output directory, which must be new or empty.
        samples: The number of shapes.
        label: A class to condition on. The default is no context.
        rounds: As for `sample`.
        formats: The formats to write, among obj, ply, stl, glb, binvox, gif and html.
        seed: The random seed.
    """
    with stage_output(out) as staged:
        shapes = sample(run, samples, seed, label=label, rounds=rounds)
        export(shapes, np.array(run.domain.to_user), staged, formats, title=label or "Samples", with_best=False)
        figures.render_samples_figure(shapes).save(staged / "samples.png")
        figures.render_steps_figure(run, label, seed).save(staged / "steps.png")


def write_evaluation(run: Run, data: PathLike, evaluation: Evaluation, out: PathLike) -> None:
    """Write `scores.json`, with the summary and every object's scores, and `comparison.png`, with up to ten objects.

    Args:
        run: The run that was evaluated.
        data: The dataset file that it was evaluated on.
        evaluation: The result of `evaluate`.
        out: The output directory, which must be new or empty.
    """
    dataset = Dataset(data)
    scores = {
        name: {
            score: None if values[row].isnan() else values[row].item() for score, values in evaluation.scores.items()
        }
        for row, name in enumerate(evaluation.names)
    }
    indices, items = np.flatnonzero(np.isin(dataset.names, evaluation.names)), []
    for row in subsample_evenly(np.arange(len(indices)), 10):
        item = dataset.item(int(indices[row]))
        if item.views and evaluation.contexts is not None:  # The figure takes the first views as the input.
            view_indices = np.arange(len(item.views.mask))
            item = replace(
                item, views=item.views[np.argsort(~np.isin(view_indices, evaluation.contexts[row]), kind="stable")]
            )
        items.append(item)
    with stage_output(out) as staged:
        staged.mkdir()
        (staged / "scores.json").write_text(json.dumps({"summary": evaluation.summary(), "objects": scores}, indent=1))
        figures.render_comparison_figure(run, items, evaluation.views).save(staged / "comparison.png")


def _write_objects(
    items: Iterable[Item], out: PathLike, verb: str, write_object: Callable[[Item, Path], None]
) -> list[Path]:
    directories = []
    with stage_output(out) as staged:
        for item in track(items, "Objects"):
            directory = staged / escape_file_name(item.name)
            require(not directory.exists(), f"{item.name}: two objects have this name")
            directory.mkdir(parents=True)
            write_object(item, directory)
            directories.append(Path(out, directory.name))
        require(directories, f"{out}: there are no objects to {verb}")
    return directories
