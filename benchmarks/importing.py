"""Import speed and memory, the voxeliser compared with trimesh's, and a run on the lego views."""

import json
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro
from commands import WORK_DIRECTORY, get_source_path, run_command
from PIL import Image
from timing import measure_milliseconds

import u3d_pyro as u3d

VIEW_COUNT = 24
LEGO_STEPS = 1800  # What two cores take in five minutes.


def time_voxelisation() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        jets = u3d.import_data(get_source_path("meshes/jets"), Path(temporary_directory, "jets.h5"))
        meshes = list(map(jets.mesh, range(len(jets))))
    u3d_ms = np.mean([measure_milliseconds(partial(u3d.solidify, mesh, 32), 3) for mesh in meshes])
    trimesh_ms = np.mean(
        [measure_milliseconds(lambda m=m: m.voxelized(2 / 32).fill().matrix, 1) for m in map(u3d.to_mesh, meshes)]
    )
    print(f"A jet at 32³: {u3d_ms:.1f} ms; trimesh {trimesh_ms:.0f} ms, {trimesh_ms / u3d_ms:.0f} times as long")


def write_object(directory: Path, posed: bool = True, views: int = VIEW_COUNT, size: int = 64) -> Path:
    cameras = u3d.Camera.orbit(360 * torch.rand(views), 70 * torch.rand(views) - 20, (size, size))
    rendered, frames = u3d.cast(torch.nn.functional.pad(torch.rand(6, 6, 6) > 0.5, [1] * 6), cameras), []
    pixels = (255 * torch.cat([rendered.colour.expand(-1, -1, -1, 3), rendered.mask[..., None]], -1)).byte().numpy()
    directory.mkdir(parents=True)
    for index, pose in enumerate(cameras.pose):
        Image.fromarray(pixels[index]).save(directory / f"{index}.png")
        matrix = np.linalg.inv(np.vstack([pose, [0, 0, 0, 1]])) * [1, -1, -1, 1]
        frames.append({"file_path": str(index), "transform_matrix": matrix.tolist()})
    if posed:
        (directory / "transforms.json").write_text(json.dumps({"camera_angle_x": np.radians(52), "frames": frames}))
    return directory


def time_image_import(counts: tuple[int, ...] = (100, 1000, 4000)) -> None:
    """Time `u3d data import` from a cold start, and report the peak memory of its largest process."""
    for posed in (True, False):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory, "in")
            first = write_object(directory / "0", posed)
            for count in counts:
                for copy in (directory / str(index) for index in range(count) if not (directory / str(index)).exists()):
                    shutil.copytree(first, copy)
                start = time.perf_counter()
                peak_gb = run_command("data", "import", directory, "--out", Path(temporary_directory, f"{count}.h5"))
                rate = count * VIEW_COUNT / (time.perf_counter() - start)
                print(
                    f"{count * VIEW_COUNT} {'posed' if posed else 'unposed'} images: {rate:.0f} a second, "
                    f"{peak_gb:.2f} GB"
                )


def train_and_evaluate_lego() -> None:
    data, run = WORK_DIRECTORY / "lego.h5", WORK_DIRECTORY / "lego"
    if not data.exists():
        run_command("data", "import", get_source_path("views/lego"), "--out", data, "--size", 100)
    run_command("train", "images", "--data", data, "--out", run, "--steps", LEGO_STEPS, *["--resume"] * run.exists())
    run_command("evaluate", run, "--data", data)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {"voxels": time_voxelisation, "images": time_image_import, "lego": train_and_evaluate_lego}
    )
