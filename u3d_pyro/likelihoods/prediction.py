"""Point predictions of images from any likelihood."""

from collections.abc import Callable, Sequence

from pyro.distributions import TorchDistribution
from torch import Tensor

from u3d_pyro.structures import Camera, Views


def average_views(
    likelihood: Callable[..., TorchDistribution], kinds: Sequence[str], projected: object, cameras: Camera
) -> Views:
    """Average the noise-free images of several canvases, weighting depth and colour by each canvas's mask.

    Args:
        likelihood: Maps `(kind, projected, earlier, known)` to a distribution. One without a `mean` is sampled.
        kinds: The image kinds that `likelihood` models. Without "depth", the depth comes from `projected.hit` and
            the hit-weighted `projected.depth`, if both exist.
        projected: The projection of the canvases, with a leading dimension of samples.
        cameras: The `[views]` cameras of that projection.

    Returns:
        `[views]` images, with mask and colour clamped to 0..1.
    """
    all_foreground = {"mask": cameras.pose.new_ones(*cameras.shape, *cameras.size)}
    images = {kind: compute_mean(likelihood(kind, projected, all_foreground, None)) for kind in kinds}
    weights = images["mask"] / images["mask"].sum(0).clamp(min=1e-12)
    depth = colour = None
    if "depth" in images:
        depth = (weights * images["depth"]).sum(0)
    elif hasattr(projected, "hit") and (weighted_depth := getattr(projected, "depth", None)) is not None:
        depth = weighted_depth.sum(0) / projected.hit.sum(0).clamp(min=1e-12)
    if "colour" in images:
        colour = (weights[..., None] * images["colour"]).sum(0).clamp(0, 1)
    return Views(cameras, images["mask"].mean(0).clamp(0, 1), depth, colour)


def compute_mean(distribution: TorchDistribution) -> Tensor:
    """The mean, or one sample if the distribution does not implement it."""
    try:
        return distribution.mean
    except NotImplementedError:
        return distribution.sample()
