"""One image of every sixth GSO test object, as it is or cropped at random, with exact, rough or no angles."""

import io
import itertools
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
import trimesh
import tyro
from commands import get_source_path
from PIL import Image
from real_objects import ensure_dataset, ensure_run, load_true_solids, print_means
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import u3d_pyro as u3d

POINT_COUNT, THRESHOLD = 4000, 0.05
ANGLE_ERROR, MARGIN_RANGE, PHOTO_SIZE = 15, (0.02, 0.5), 300


def crop_at_random(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    low, high = np.reshape(image.getchannel("A").getbbox(), (2, 2))
    before, after = (high - low).max() * rng.uniform(*MARGIN_RANGE, (2, 2))
    image = image.crop(np.rint([*low - before, *high + after]).astype(int).tolist())
    return image.resize([round(PHOTO_SIZE * side / max(image.size)) for side in image.size])


def sample_surface(solid: torch.Tensor) -> np.ndarray:
    """Centred points on the surface, with a root mean square radius of 0.5."""
    points = trimesh.sample.sample_surface(u3d.to_mesh(solid.float(), raw=True), POINT_COUNT, seed=0)[0]
    return (points - points.mean(0)) / (2 * points.var(0).sum() ** 0.5)


def compute_f_score(predicted: torch.Tensor, expected: torch.Tensor) -> float:
    """The best over rotations about z in steps of 10°."""
    if not predicted.any():
        return 0.0
    points, scores = sample_surface(predicted), []
    expected_tree = KDTree(sample_surface(expected))
    for angle in range(0, 360, 10):
        trees = KDTree(Rotation.from_euler("z", angle, degrees=True).apply(np.array(points))), expected_tree
        precision, recall = (
            np.isfinite(target.query(source.data, distance_upper_bound=THRESHOLD)[0]).mean()
            for source, target in itertools.permutations(trees)
        )
        scores.append(2 * precision * recall / max(precision + recall, 1e-9))
    return max(scores)


def main(
    run: str = "gso", /, split: str = "test", modes: tuple[str, ...] = ("exact", "rough", "none"), every: int = 6
) -> None:
    """
    Args:
        run: gso, or a run such as pretrained.
        split: The objects' split.
        modes: exact gives the image and its angles; rough crops it and errs by 15°; none crops it and gives no angles.
        every: Score every n-th object.
    """
    loaded, dataset, solids = u3d.load(ensure_run(run)), u3d.Dataset(ensure_dataset("gso")), load_true_solids()
    archive = zipfile.ZipFile(get_source_path("gso.zip"))
    for mode in modes:
        rng, rows = np.random.default_rng(0), []
        for item in map(dataset.item, sorted(dataset.split(split), key=dataset.names.__getitem__)[::every]):
            camera, errors = item.views.cameras[0], (mode == "rough") * rng.choice([-ANGLE_ERROR, ANGLE_ERROR], 2)
            angles = [] if mode == "none" else (np.array([camera.azimuth, camera.elevation]) + errors).tolist()
            image = Image.open(io.BytesIO(archive.read(f"gso/{split}/{item.name}/00.webp")))
            with tempfile.TemporaryDirectory() as directory:
                (image if mode == "exact" else crop_at_random(image, rng)).save(path := Path(directory, "photo.png"))
                shapes = u3d.reconstruct(loaded, u3d.read_picture(path, loaded.domain, *angles).views)
            rows.append({f"F-score, {mode}": compute_f_score(shapes.best, solids[item.name])})
        print_means(rows)


if __name__ == "__main__":
    tyro.cli(main)
