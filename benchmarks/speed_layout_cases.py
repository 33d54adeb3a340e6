"""The cases of `speed.py` for the layouts of published datasets."""

import gzip
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
from PIL import Image
from speed_cases import Case, Size, make_output_case

import u3d_pyro as u3d
from u3d_pyro.geometry.frame import create_upright_frame

SCALE = 0.5  # of the cube, as in ShapeNet


def write_images(directory: Path, images: torch.Tensor) -> None:
    directory.mkdir(parents=True)
    for index, pixels in enumerate((255 * images).byte().numpy()):
        Image.fromarray(pixels).save(directory / f"{index:04}.png")


def write_layouts(name: str, size: Size) -> list[dict[str, object]]:
    """Write one random object as SRN, NMR and CO3D do, and return its annotations for CO3D."""
    view_count, side = max(6, size.view_count), size.image_size
    cameras = u3d.Camera.orbit(360 * torch.rand(view_count), 70 * torch.rand(view_count) - 20, (side, side))
    views = u3d.cast(torch.nn.functional.pad(torch.rand(6, 6, 6) > 0.5, [1] * 6), cameras)
    on_white = 1 - views.mask[..., None] * (1 - 0.9 * views.colour.expand(-1, -1, -1, 3))
    srn, nmr, co3d = (Path(layout, "category", name) for layout in ("srn", "nmr", "co3d"))
    for directory in srn / "rgb", nmr / "image", co3d / "images":
        write_images(directory, on_white)
    for directory in nmr / "mask", co3d / "masks":
        write_images(directory, views.mask)
    focal_length, arrays, annotations = cameras.intrinsics[0, 0].item(), {}, []
    (srn / "intrinsics.txt").write_text(f"{focal_length} {side / 2} {side / 2} 0 0 0 0 1 {side} {side}")
    (srn / "pose").mkdir()
    for index, pose in enumerate(cameras.pose.numpy() * [1, 1, 1, SCALE]):
        matrix, file_name = np.vstack([pose, [0, 0, 0, 1]]), f"{index:04}.png"
        np.savetxt(srn / "pose" / f"{index:04}.txt", np.linalg.inv(matrix))
        arrays[f"world_mat_{index}"] = matrix @ create_upright_frame("y").T
        arrays[f"camera_mat_{index}"] = np.diag([2 * focal_length / side] * 2 + [1, 1])
        *rotation, translation = (pose.T * [-1, -1, 1]).tolist()
        lens = {"focal_length": [2 * focal_length / side] * 2, "principal_point": [0, 0]}
        annotation = {"sequence_name": name, "frame_number": index, "mask": {"path": f"masks/{file_name}"}}
        annotation["image"] = {"path": f"images/{file_name}", "size": [side, side]}
        annotations.append(annotation | {"viewpoint": lens | {"R": rotation, "T": translation}})
    np.savez(nmr / "cameras.npz", **arrays)
    return annotations


def generate_layout_cases(size: Size) -> Iterator[Case]:
    annotations = [row for index in range(size.slow_object_count**2) for row in write_layouts(str(index), size)]
    Path("co3d/category/frame_annotations.jgz").write_bytes(gzip.compress(json.dumps(annotations).encode()))
    for layout in ("srn", "nmr", "co3d"):
        yield make_output_case(
            f"import_data, {layout}",
            partial(u3d.import_data, layout, size=size.image_size),
            f"data import {layout} --size {size.image_size}",
            decoding=partial(peers.decode_images, list(Path(layout).rglob("*.png"))),
        )
