"""GSO and ETH-80: each object is inferred from its first view, and scored on its others and on any true solid."""

import numpy as np
import torch
import tyro
from real_objects import ensure_dataset, ensure_run, load_true_solids, print_means
from scipy import ndimage
from skimage.metrics import structural_similarity

import u3d_pyro as u3d
from u3d_pyro.evaluation.metrics import compute_iou
from u3d_pyro.geometry.grid import resample_volumes

CALIBRATION_INTERVAL, CALIBRATION_SAMPLE_COUNT = 2, 39  # in objects, and solids


def compute_aligned_iou(predicted: np.ndarray, expected: np.ndarray) -> float:
    """The IoU after the centroids are matched, since ETH-80's photos are cropped one by one."""
    shift = np.rint(np.argwhere(expected).mean(0) - np.argwhere(predicted).mean(0)) if predicted.any() else 0
    predicted = ndimage.shift(predicted, shift, order=0)
    return (predicted & expected).sum() / (predicted | expected).sum()


def score_views(predicted: u3d.Views, expected: u3d.Views) -> dict[str, float]:
    """The first view is the input. Images are composited on white."""
    first, second = (1 - views.mask[..., None] * (1 - views.colour) for views in (predicted, expected))
    psnr = -10 * (first - second).square().mean((1, 2, 3)).log10()
    pairs, masks = zip(first[1:].numpy(), second[1:].numpy(), strict=True), (predicted.mask > 0.5, expected.mask > 0.5)
    return {
        "input_psnr": psnr[0].item(),
        "psnr": psnr[1:].mean().item(),
        "ssim": np.mean([structural_similarity(*pair, data_range=1, channel_axis=-1) for pair in pairs]),
        "aligned_mask_iou": np.mean(list(map(compute_aligned_iou, *(mask[1:].numpy() for mask in masks)))),
    }


def main(data: str, /, run: str | None = None, split: str = "test", every: int = 1, calibration: bool = True) -> None:
    """
    Args:
        data: gso or eth80.
        run: A run to score, in place of one that is trained on that data.
        split: The objects' split.
        every: Score every n-th object.
        calibration: Also score sampled solids, for every second of those objects.
    """
    loaded, dataset = u3d.load(ensure_run(run or data)), u3d.Dataset(ensure_dataset(data))
    solids, rng, rows, calibration_rows = load_true_solids() if data == "gso" else {}, np.random.default_rng(0), [], []
    for position, item in enumerate(map(dataset.item, dataset.split(split)[::every])):
        shapes = u3d.reconstruct(loaded, item.views[:1], samples=16)
        input_view = u3d.expected_views(loaded, shapes, item.views.cameras[:1], exact_cameras=True)
        new_views = u3d.expected_views(loaded, shapes, item.views.cameras[1:])
        rows.append(score_views(u3d.Views.join([input_view, new_views]), item.views))
        if (truth := solids.get(item.name)) is None:
            continue
        occupancy = resample_volumes(shapes.occupancy[None, ..., None], len(truth))[0, ..., 0]
        rows[-1]["iou"] = compute_iou(occupancy > 0.5, truth).item()
        if calibration and position % CALIBRATION_INTERVAL == 0:
            samples = u3d.reconstruct(loaded, item.views[:1], CALIBRATION_SAMPLE_COUNT).samples
            samples = resample_volumes(samples[..., None].float(), len(truth))[..., 0] > 0.5
            calibration_rows.append(u3d.score_solids(samples, truth, rng))
    print_means(rows)
    if calibration_rows:
        print_means(calibration_rows)


if __name__ == "__main__":
    with torch.no_grad():
        tyro.cli(main)
