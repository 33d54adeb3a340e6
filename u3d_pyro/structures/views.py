"""Posed images."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Real
from numpy import ndarray
from torch import Tensor

from u3d_pyro.structures.camera import Camera
from u3d_pyro.utils import Displayable, InputError, require

FOREGROUND_THRESHOLD = 0.5  # The minimum coverage at which a pixel's depth and colour are scored.
DIRECTION_CONCENTRATION = 30.0  # Views within about 15° count as the same.


def has_hue(values: Real[ndarray, "*pixels channels"]) -> bool:
    """Whether any pixel's channels differ by more than rounding error, for `values` from 0 to 255."""
    first = values[..., 0].astype("f4")
    return any(abs(values[..., channel] - first).max() > 2.5 for channel in range(1, values.shape[-1]))


@dataclass(frozen=True, eq=False, repr=False)
class Views(Displayable):
    """Posed images. Indexing selects along `*views`, which in a `Batch` is `[objects, views]`.

    Args:
        cameras: Cameras of shape `[*views]`.
        mask: Coverage, from 0 to 1.
        depth: The distance along the camera's z axis in world units, or 0 where there is no measurement.
        colour: Grey or RGB values from 0 to 1, not premultiplied.
        known: False where a pixel is missing.

    Raises:
        InputError: If an image's shape does not match `cameras`.
    """

    cameras: Camera
    mask: Float[Tensor, "*views height width"]
    depth: Float[Tensor, "*views height width"] | None = None
    colour: Float[Tensor, "*views height width channels"] | None = None
    known: Bool[Tensor, "*views height width"] | None = None

    def __post_init__(self) -> None:
        expected = (*self.cameras.shape, *self.cameras.size)
        for name, image in self.images.items():
            actual = image.shape[:-1] if name == "colour" else image.shape
            require(actual == expected, f"{name} has shape {tuple(actual)}, but its cameras need {expected}")

    @staticmethod
    def join(parts: Sequence[Views]) -> Views:
        """Concatenate views along the first dimension.

        Args:
            parts: Views with the same image size and kinds.

        Returns:
            The concatenated views.
        """
        cameras = [part.cameras for part in parts]
        intrinsics, pose = torch.cat([c.intrinsics for c in cameras]), torch.cat([c.pose for c in cameras])
        images = {name: torch.cat([part.images[name] for part in parts]) for name in parts[0].images}
        return Views(Camera(intrinsics, pose, cameras[0].size), **images)

    @property
    def has_hue(self) -> bool:
        """Whether there is colour that is not grey. Grey images stored as RGB give False."""
        if self.colour is None or self.colour.shape[-1] == 1:
            return False
        return has_hue(255 * self.pixels("colour").numpy(force=True))

    @property
    def images(self) -> dict[str, Tensor]:
        """The image fields that are not `None`, by name."""
        named = {"mask": self.mask, "depth": self.depth, "colour": self.colour, "known": self.known}
        return {name: image for name, image in named.items() if image is not None}

    @property
    def view_weights(self) -> Float[Tensor, "*views"]:
        """Weights that average over each object's views, excluding views with no known pixel."""
        present = torch.ones_like(self.mask[..., 0, 0]) if self.known is None else self.known.any((-2, -1))
        return present / present.sum(-1, keepdim=True).clamp(min=1)

    @property
    def distinct_weights(self) -> Float[Tensor, "*views"]:
        """Weights that add up to each object's number of distinct views: those from one direction share a weight."""
        directions, is_present = F.normalize(self.cameras.position, dim=-1), self.view_weights > 0
        similarity = (DIRECTION_CONCENTRATION * (directions @ directions.mT - 1)).exp()
        return is_present / (similarity * is_present[..., None, :]).sum(-1).clamp(min=1)

    def pixels(self, kind: str) -> Tensor:
        """Get one kind of image, with its unscored pixels set to zero.

        Args:
            kind: `mask`, `depth` or `colour`.

        Returns:
            The images, with zero at missing pixels and, for depth and colour, on the background.

        Raises:
            InputError: If the views have no images of this kind.
        """
        if kind not in self.images:
            raise InputError(f"these views have no {kind}, which the model was trained with")
        image = self.images[kind]
        mask = self.mask if self.known is None else self.mask.where(self.known, 0)
        if kind == "mask":
            return mask
        foreground = mask >= FOREGROUND_THRESHOLD
        # Broadcasting along the short channel dimension would take twice as long.
        return image.where(torch.stack([foreground] * image.shape[-1], -1) if kind == "colour" else foreground, 0)

    def check(self, source: object) -> dict[str, Tensor]:
        """Validate the values of the cameras and images.

        Args:
            source: The file or object to name in error messages.

        Returns:
            The `pixels` of each kind.

        Raises:
            InputError: If a value is not finite or is out of range, or a pose is not rigid.
        """
        finite = math.isfinite(self.cameras.intrinsics.sum().item() + self.cameras.pose.sum().item())
        require(finite, f"{source}: NaN or infinity in the cameras")
        require(self.cameras.is_rigid, f"{source}: a camera's pose is no rigid motion")
        require(self.colour is None or self.colour.shape[-1] in (1, 3), f"{source}: colour needs 1 or 3 channels")
        images = {kind: self.pixels(kind) for kind in self.images if kind != "known"}
        for kind, image in images.items():
            low, high = (bound.item() for bound in image.aminmax())
            require(math.isfinite(low + high), f"{source}: NaN or infinity in the {kind}")
            require(low >= 0 and (high <= 1 or kind == "depth"), f"{source}: {kind} runs from {low:g} to {high:g}")
        return images

    def map(self, function: Callable[[Tensor], Tensor]) -> Views:
        """Transform the images and the cameras' tensors.

        Args:
            function: A function of a tensor that changes only its leading dimensions, device or dtype.

        Returns:
            New views.
        """
        return Views(self.cameras.map(function), **{name: function(image) for name, image in self.images.items()})

    def __repr__(self) -> str:
        height, width = self.cameras.size
        return f"<Views {list(self.cameras.shape)} of {width} × {height} pixels: {', '.join(self.images)}>"

    def __getitem__(self, index: Any) -> Views:
        return self.map(lambda tensor: tensor[index])

    def strided(self, stride: int, row: int, column: int) -> Views:
        """Subsample the images, and adjust the cameras to match.

        Args:
            stride: The step between pixels, in both directions.
            row: The first row.
            column: The first column.

        Returns:
            Views of `image[row::stride, column::stride]`.
        """
        index = (*[slice(None)] * len(self.cameras.shape), slice(row, None, stride), slice(column, None, stride))
        images = {name: image[index].contiguous() for name, image in self.images.items()}
        return Views(self.cameras.strided(stride, row, column), **images)
