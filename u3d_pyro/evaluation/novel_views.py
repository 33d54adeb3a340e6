"""The image metrics of the novel-view literature, and the images for others to score."""

from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy import ndarray
from PIL import Image
from skimage.metrics import structural_similarity
from torch import Tensor

from u3d_pyro.evaluation.posterior_predictive import MAX_CHUNK_RAYS
from u3d_pyro.inference.posterior import expected_views
from u3d_pyro.representations.shapes import Shapes
from u3d_pyro.runs.run import Run
from u3d_pyro.structures import Views, to_uint8

SSIM_WINDOW_SIZE = 7  # scikit-image's default, which pixelNeRF's scores use


def score_novel_views(
    run: Run, shapes: Shapes, views: Views, view_indices: Int[ndarray, " views"], output_directory: Path | None
) -> dict[str, Float[Tensor, ""]]:
    """Return the mean PSNR and SSIM of `[views]` on white. The images are saved under `view_indices` as their names."""
    chunk_size = max(1, MAX_CHUNK_RAYS // (len(shapes.canvases) * views.mask[0].numel()))
    scores = []
    for chunk in torch.arange(len(view_indices)).split(chunk_size):
        predicted, expected = _composite_on_white(expected_views(run, shapes, views.cameras[chunk]), views[chunk])
        for index, *pair in zip(view_indices[chunk.numpy()], predicted, expected, strict=True):
            scores.append([-10 * (pair[0] - pair[1]).square().mean().clamp(min=1e-10).log10(), _compute_ssim(*pair)])
            for name, image in zip(("predicted", "true"), pair, strict=True) if output_directory else ():
                assert output_directory
                (output_directory / name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(to_uint8(image).expand(-1, -1, 3).numpy()).save(
                    output_directory / name / f"{index:06}.png"
                )
    return dict(zip(("view_psnr", "ssim"), torch.tensor(scores).mean(0), strict=True))


def _composite_on_white(predicted: Views, expected: Views) -> list[Float[Tensor, "views height width channels"]]:
    """Without colour the object is black. A pixel that `expected` lacks is white in both."""
    known = 1 if expected.known is None else expected.known.cpu()
    images = []
    for views in predicted, expected.map(Tensor.cpu):
        images.append(1 - (known * views.mask)[..., None] * (1 if views.colour is None else 1 - views.colour))
    return images


def _compute_ssim(first: Float[Tensor, "height width channels"], second: Tensor) -> float:
    if min(first.shape[:2]) < SSIM_WINDOW_SIZE:
        return np.nan
    return float(structural_similarity(first.numpy(), second.numpy(), data_range=1, channel_axis=-1))
