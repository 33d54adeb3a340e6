"""The `u3d data` commands. The package imports its modules lazily, so that `--help` starts quickly."""

from dataclasses import asdict
from pathlib import Path

import u3d_pyro as u3d
from u3d_pyro.data.options import SHEET_SUFFIX, ImportOptions
from u3d_pyro.utils import stage_output


def make_primitives(
    out: Path,
    objects: int = 4000,
    resolution: int = 30,
    sides: tuple[float, float] = (10, 18),
    shift: float = 5,
    seed: int = 0,
) -> None:
    """Generate volumes of randomly posed primitives.

    Args:
        out: The dataset file to write.
        objects: Number of objects. The last tenth are the test split.
        resolution: Voxels along each side.
        sides: Range of a primitive's longest side, in voxels.
        shift: Maximum translation along each axis, in voxels.
        seed: Random seed for the primitives and the validation split.
    """
    dataset = u3d.make_primitives(out, objects=objects, resolution=resolution, sides=sides, shift=shift, seed=seed)
    print(u3d.describe_dataset(dataset))


def make_necker(out: Path, objects: int = 4000, seed: int = 0) -> None:
    """Generate volumes of wireframe cubes.

    Args:
        out: The dataset file to write.
        objects: Number of objects. The last tenth are the test split.
        seed: Random seed for the rotations and the validation split.
    """
    print(u3d.describe_dataset(u3d.make_necker(out, objects=objects, seed=seed)))


def make_mnist3d(mnist: Path, out: Path, objects: int | None = None, seed: int = 0) -> None:
    """Generate volumes of extruded digits.

    Args:
        mnist: A directory with MNIST's four IDX files, optionally gzipped.
        out: The dataset file to write.
        objects: Number of digits, evenly subsampled from both splits; by default all.
        seed: Random seed for the poses and the validation split.
    """
    print(u3d.describe_dataset(u3d.make_mnist3d(mnist, out, objects=objects, seed=seed)))


def make_painted(out: Path, objects: int = 20_000, size: int = 64, seed: int = 0) -> None:
    """Generate unposed images of painted boxes, cylinders and ellipsoids.

    Args:
        out: The dataset file to write.
        objects: Number of objects. The last tenth are the test split.
        size: Image height and width in pixels.
        seed: Random seed for the primitives.
    """
    print(u3d.describe_dataset(u3d.make_painted(out, objects=objects, size=size, seed=seed)))


def import_data(path: Path, /, out: Path, options: ImportOptions) -> None:
    """Import meshes, volumes or images into a dataset file.

    Args:
        path: A mesh, a file of volumes, one object's posed images, an image, or a directory tree of any of these.
        out: The dataset file to write.
    """
    print(u3d.describe_dataset(u3d.import_data(path, out, **asdict(options))))


def render_dataset(
    path: Path,
    /,
    out: Path,
    views: int = 12,
    fixed: int = 0,
    size: int = 64,
    depth: bool = True,
    volumes: bool = True,
    meshes: bool = True,
    colour: bool = True,
    field_of_view: float = 52.0,
    seed: int = 0,
) -> None:
    """Render posed images of a dataset's meshes or volumes.

    Args:
        path: A dataset file with volumes.
        out: The dataset file to write.
        views: Number of views of each object.
        fixed: Number of leading views, up to 3, that look from +x, +y and +z instead of from random directions.
        size: Image height and width in pixels.
        depth: Store depth maps in addition to the masks and shaded images.
        volumes: Keep the volumes and labels, which evaluation needs and training never reads.
        meshes: Render an object that was imported as a mesh from that mesh instead of its voxels.
        colour: Render the colours and textures of meshes, under a random light for each object, instead of grey.
        field_of_view: In degrees. The default just holds the cube from any direction.
        seed: Random seed for the cameras.
    """
    dataset = u3d.render_dataset(
        path,
        out,
        views=views,
        fixed=fixed,
        size=size,
        depth=depth,
        volumes=volumes,
        meshes=meshes,
        colour=colour,
        field_of_view=field_of_view,
        seed=seed,
    )
    print(u3d.describe_dataset(dataset))


def show_dataset(path: Path, /, out: Path | None = None) -> None:
    """Print a dataset's summary and write a contact sheet.

    Args:
        path: A dataset file.
        out: The PNG file to write; by default the dataset's path with the extension .sheet.png.
    """
    dataset = u3d.Dataset(path)
    print(u3d.describe_dataset(dataset))
    sheet_path = out or path.with_suffix(SHEET_SUFFIX)
    with stage_output(sheet_path, replace=out is None) as staged_path:
        u3d.contact_sheet(dataset).save(staged_path, "PNG")
    legend = ". The cube's x, y and z are red, green and blue; blue should point up."
    print(f"Contact sheet: {sheet_path}{legend if dataset.kinds and dataset.posed else ''}")
