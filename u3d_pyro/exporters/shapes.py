"""Export shapes to standard file formats, in the user's coordinates."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool
from torch import Tensor

from u3d_pyro.data.io.binvox import write_binvox
from u3d_pyro.evaluation.mass_properties import physics
from u3d_pyro.exporters.formats import FORMATS
from u3d_pyro.exporters.meshes import needs_double_precision, write_mesh
from u3d_pyro.geometry.frame import Frame
from u3d_pyro.geometry.voxelise import voxelise
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.structures import Meshes, Views
from u3d_pyro.utils import PathLike, console, require, stage_output
from u3d_pyro.visualization.viewer import Scene, render_turntable, render_viewer_html

PREVIEW_FORMATS = ("gif", "html")


def export(
    shapes: Shapes,
    to_user: Frame,
    folder: PathLike,
    formats: Sequence[str] = FORMATS,
    *,
    title: str = "Shapes",
    with_best: bool = True,
    views: Views | None = None,
) -> None:
    """Write shapes as meshes, voxel arrays, physical properties and previews. docs/inference.md lists the files.

    Beyond about 1,700 half sides from the origin, float32 would distort a mesh. PLY then holds doubles, STL is text,
    and GLB keeps its position in its node.

    Args:
        shapes: Voxel or mesh samples.
        to_user: The `[4, 4]` transform from the cube [-1, 1]³ to the user's coordinates. GLB is rotated to y up.
        folder: The output directory, which must be new or empty.
        formats: The formats to write, among obj, ply, stl, glb, binvox, gif and html.
        title: The title of `view.html`.
        with_best: Whether the samples are of one object. If so, its best shape is written in every format and each
            sample in only the first. Otherwise each sample is written in every format.
        views: The `[views]` that the shapes were inferred from, which the previews show.

    Raises:
        InputError: If a format is unknown, or `folder` already has contents.
    """
    require(set(formats) <= set(FORMATS), f"formats must be among {', '.join(FORMATS)}, not {formats!r}")
    if "stl" in formats and needs_double_precision(to_user):
        console.print(
            f"{title}: is too far from the origin for float32, so STL is written as text and PLY with doubles. "
            "A program that loads coordinates as float32 will distort them; the GLB file is not affected."
        )
    with stage_output(folder) as staged:
        staged.mkdir()
        _write_files(staged, shapes, to_user, formats, title, with_best, views)


def _write_files(
    directory: Path,
    shapes: Shapes,
    to_user: Frame,
    formats: Sequence[str],
    title: str,
    with_best: bool,
    views: Views | None,
) -> None:
    geometry_formats = [extension for extension in formats if extension not in PREVIEW_FORMATS]
    sample_formats = geometry_formats[:1] if with_best else geometry_formats
    samples = [shapes.get_mesh(index) for index in range(len(shapes.canvases))] if formats else []
    np.save(directory / "samples.npy", shapes.samples.numpy())
    for index, (mesh, solid) in enumerate(zip(samples, shapes.samples, strict=False)):
        _write_shape(mesh, solid, to_user, directory / f"sample_{index}", sample_formats)
    summary, best = physics(shapes, to_user).summary(), None
    (directory / "physics.json").write_text(json.dumps(summary, indent=1))
    if with_best:
        np.save(directory / "occupancy.npy", shapes.occupancy.numpy())
        np.save(directory / "disagreement.npy", shapes.disagreement.numpy())
        best = shapes.get_mesh()
        solid = voxelise(shapes.best, len(shapes.occupancy)) if isinstance(shapes.best, Meshes) else shapes.best
        _write_shape(best, solid, to_user, directory / "shape", geometry_formats)
    scene = Scene(title, best, samples, shapes.disagreement, summary, views)
    if "gif" in formats and (frames := render_turntable(scene)):
        frames[0].save(
            directory / "turntable.gif", save_all=True, append_images=frames[1:], duration=100, loop=0, optimize=False
        )
    if "html" in formats:
        (directory / "view.html").write_text(render_viewer_html(scene), encoding="utf-8")


def _write_shape(
    mesh: Meshes | None, solid: Bool[Tensor, "x y z"], to_user: Frame, stem: Path, formats: list[str]
) -> None:
    if mesh is None and set(formats) - {"binvox"}:
        console.print(f"{stem.parent.name}/{stem.name}: has no mesh, since no cell is above 0.5")
    for extension in formats:
        path = stem.with_suffix(f".{extension}")
        if extension == "binvox":
            write_binvox(solid, to_user, path)
        elif mesh:
            write_mesh(mesh, to_user, path)
