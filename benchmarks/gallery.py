"""The README's figure: evenly spaced GSO test objects, each from one image with no angles."""

import io
import tempfile
import zipfile
from pathlib import Path

import tyro
from commands import get_source_path
from PIL import Image
from real_objects import ensure_dataset

import u3d_pyro as u3d
from u3d_pyro.utils import subsample_evenly
from u3d_pyro.visualization.tiles import compose_grid, fit_orbit_cameras, render_mesh_tiles, render_view_tiles

CAPTIONS = "Input", "The inferred mesh, from three sides", "Samples, from the far side"


def main(out: Path, /, run: str = "pretrained", objects: int = 5) -> None:
    """
    Args:
        out: The image file to write.
        run: The run.
        objects: The number of rows.
    """
    loaded, dataset, rows = u3d.load(run), u3d.Dataset(ensure_dataset("gso")), []
    archive = zipfile.ZipFile(get_source_path("gso.zip"))
    for name in dataset.names[subsample_evenly(dataset.split("test"), objects)]:
        with tempfile.TemporaryDirectory() as directory:
            Image.open(io.BytesIO(archive.read(f"gso/test/{name}/00.webp"))).save(path := Path(directory, "photo.png"))
            photo = u3d.read_picture(path, loaded.domain).views
        shapes, camera = u3d.reconstruct(loaded, photo, seed=len(rows)), u3d.estimate_camera(loaded, photo).cameras[0]
        best, samples = shapes.get_mesh(), [shapes.get_mesh(index) for index in range(3)]
        far_camera = fit_orbit_cameras(samples, camera, [130.0])
        groups = (
            render_view_tiles(photo),
            render_mesh_tiles(best, fit_orbit_cameras([best], camera, [0.0, 50.0, 130.0])),
            [render_mesh_tiles(mesh, far_camera)[0] for mesh in samples],
        )
        rows.append([("" if rows else caption, tiles) for caption, tiles in zip(CAPTIONS, groups, strict=True)])
    compose_grid(rows).save(out)


if __name__ == "__main__":
    tyro.cli(main)
