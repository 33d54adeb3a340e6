"""The figures that the commands write."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from jaxtyping import Bool
from PIL import Image
from torch import Tensor

from u3d_pyro.data.item import Item
from u3d_pyro.inference.posterior import canvas_by_step, expected_views, sample_shapes
from u3d_pyro.renderers.march import march
from u3d_pyro.renderers.painted import get_lights
from u3d_pyro.renderers.rasteriser import rasterise
from u3d_pyro.representations.meshes import MeshShapes
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Batch, Camera, Meshes, Views, Voxels
from u3d_pyro.utils import fork_seeded_rng
from u3d_pyro.visualization.tiles import (
    LARGE_TILE_SIZE,
    TARGET_COLOUR,
    TILE_SIZE,
    TileGroup,
    colour_by_uncertainty,
    compose_grid,
    create_orbit_cameras,
    fit_orbit_cameras,
    render_colour_scale,
    render_mesh_tiles,
    render_shape_tiles,
    render_view_tiles,
)

SIDE_AZIMUTHS = (0.0, 90.0, 180.0, 270.0)
FAR_SIDE_AZIMUTHS = (130.0,)  # This offset shows surfaces that are occluded in the input view.
MAX_COLUMNS = 8
NOVEL_VIEW_SAMPLE_COUNT = 3  # of smooth shapes, which the marcher cannot render together


def create_turntable_cameras(run: Run, count: int = MAX_COLUMNS) -> Camera:
    """Return cameras within the training range, evenly spaced in azimuth."""
    domain = run.domain
    azimuth = 22.5 + torch.arange(count) * (360 / count)
    elevation = (domain.elevations[0] + 2 * domain.elevations[1]) / 3
    return Camera.orbit(azimuth, elevation, domain.size, domain.distance, domain.field_of_view)


def render_summary_figure(run: Run, views: Views, shapes: Shapes) -> Image.Image:
    """Show one object's input views, best shape, samples, uncertainty and novel views."""
    input_size = (
        LARGE_TILE_SIZE if 2 * len(views.mask) <= MAX_COLUMNS and not isinstance(shapes, MeshShapes) else TILE_SIZE
    )
    rows: list[list[TileGroup]] = [[("Input", render_view_tiles(views[:MAX_COLUMNS], input_size))]]
    if isinstance(shapes, MeshShapes):
        rows[0] += render_mesh_groups(run, shapes.best, views.cameras[0])
        return compose_grid(rows + render_shape_rows(shapes, views.cameras[0]))
    if run.has_shapes:
        rows += render_shape_rows(shapes, views.cameras[0])
    if run.observes_images:
        shown = replace(shapes, canvases=shapes.canvases[:NOVEL_VIEW_SAMPLE_COUNT]) if shapes.is_smooth else shapes
        novel_views = expected_views(run, shown, create_turntable_cameras(run))
        rows.append([("Novel views", render_view_tiles(novel_views))])
    return compose_grid(rows)


def render_mesh_groups(run: Run, mesh: Meshes, camera: Camera) -> list[TileGroup]:
    """Render `mesh` with its albedo and the run's lights, from `camera` and its rotations about the z axis."""
    height, width = (max(1, 2 * TILE_SIZE * side // max(camera.size)) for side in camera.size)
    cameras = camera.resized((height, width)).rotated_about_z(torch.tensor(SIDE_AZIMUTHS))
    first, *others = render_view_tiles(rasterise(mesh, cameras, get_lights(run.domain.modalities), blur=0))
    return [("Reconstruction", [first]), ("From three other sides", others)]


def render_repair_figure(volume: Bool[Tensor, "x y z"], shapes: Shapes) -> Image.Image:
    """Show an incomplete or noisy volume, and the shapes inferred from it."""
    input_tiles = render_shape_tiles(volume, create_orbit_cameras(None, SIDE_AZIMUTHS), TARGET_COLOUR)
    return compose_grid([[("Input, from four sides", input_tiles)], *render_shape_rows(shapes)])


def render_shape_rows(shapes: Shapes, camera: Camera | None = None) -> list[list[TileGroup]]:
    best, samples = shapes.get_mesh(), _get_sample_meshes(shapes, MAX_COLUMNS)
    cameras, far_camera = (
        fit_orbit_cameras([best], camera, SIDE_AZIMUTHS),
        fit_orbit_cameras(samples, camera, FAR_SIDE_AZIMUTHS),
    )
    uncertainty = render_mesh_tiles(best and colour_by_uncertainty(best, shapes.disagreement), cameras)
    return [
        [("Shape, from four sides", render_mesh_tiles(best, cameras, LARGE_TILE_SIZE))],
        [("Red where samples disagree", [*uncertainty, render_colour_scale()])],
        [("Samples, from the far side", [render_mesh_tiles(mesh, far_camera)[0] for mesh in samples])],
    ]


def _get_sample_meshes(shapes: Shapes, max_count: int) -> list[Meshes | None]:
    return [shapes.get_mesh(index) for index in range(min(max_count, len(shapes.canvases)))]


@torch.no_grad()
def render_steps_figure(run: Run, context: Views | str | None, seed: int = 0) -> Image.Image:
    """Show the canvas after each write: its thresholded shape, above each ray's hit probability."""
    cameras = create_orbit_cameras(context.cameras[0] if isinstance(context, Views) else None, FAR_SIDE_AZIMUTHS)
    canvases = canvas_by_step(run, context, seed)
    shapes = run.model.representation.to_shapes(canvases.to(run.device))
    shape_row: list[TileGroup] = [
        (f"After write {t}", render_shape_tiles(shape, cameras))
        for t, shape in enumerate(shapes.get_samples(len(canvases)), 1)
    ]
    if isinstance(shapes, MeshShapes):
        return compose_grid([shape_row])
    hits = march(shapes.voxels, cameras).hit
    return compose_grid([shape_row, [("", render_view_tiles(Views(cameras, hit.clamp(0, 1)))) for hit in hits]])


def render_samples_figure(shapes: Shapes) -> Image.Image:
    meshes = _get_sample_meshes(shapes, MAX_COLUMNS**2)
    camera = fit_orbit_cameras(meshes, None, [0.0])
    tiles = [render_mesh_tiles(mesh, camera)[0] for mesh in meshes]
    return compose_grid([[("", tiles[start : start + MAX_COLUMNS])] for start in range(0, len(tiles), MAX_COLUMNS)])


def render_comparison_figure(run: Run, items: Iterable[Item], view_count: int = 1) -> Image.Image:
    """Show one object per row: the input, the inferred shapes, and the ground truth if there is one."""
    rows: list[list[TileGroup]] = []
    for seed, item in enumerate(items):
        with fork_seeded_rng(seed):
            row = _render_reconstruction_row(run, item, view_count) if view_count else _render_posterior_row(run, item)
        rows.append([("" if rows else caption, tiles) for caption, tiles in row])
    return compose_grid(rows)


def _render_reconstruction_row(run: Run, item: Item, view_count: int) -> list[TileGroup]:
    assert item.views
    views, held_out = item.views[:view_count], item.views[view_count : view_count + 1]
    shapes = sample_shapes(run, run.admit(run.create_inference_batch(views[None]), item.source), 16)
    row: list[TileGroup] = [("Input", render_view_tiles(views))]
    if run.has_shapes:
        best, cameras = shapes.best, create_orbit_cameras(views.cameras[0], (0.0, *FAR_SIDE_AZIMUTHS))
        row.append(("Inferred, from two sides", render_shape_tiles(best, cameras)))
        if (target := item.volume if item.solid is None else item.solid) is not None:
            row.append(("True, from the same sides", render_shape_tiles(target, cameras, TARGET_COLOUR)))
        samples = [render_shape_tiles(shape, cameras[1:])[0] for shape in shapes.get_samples(5)]
        row.append(("Samples, from the far side", samples))
        row.append(("Uncertainty (red)", render_shape_tiles(best, cameras[1:], disagreement=shapes.disagreement)))
    if len(held_out.mask) and run.observes_images:
        predicted = expected_views(run, shapes, held_out.cameras)
        row.append(("Novel view: predicted, true", render_view_tiles(predicted) + render_view_tiles(held_out)))
    return row


def _render_posterior_row(run: Run, item: Item) -> list[TileGroup]:
    target, cameras = run.domain.get_volume(item), create_orbit_cameras(None, (0.0, *FAR_SIDE_AZIMUTHS))
    sample = sample_shapes(run, run.admit(Batch(observed=Voxels(target[None])), item.source), 1).samples[0]
    return [
        ("True", render_shape_tiles(target, cameras, TARGET_COLOUR)),
        ("Posterior sample", render_shape_tiles(sample, cameras)),
    ]
