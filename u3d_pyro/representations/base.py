"""The base class of representations."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor, nn

from u3d_pyro.geometry.grid import fill_enclosed, find_exterior, resample_volumes
from u3d_pyro.geometry.level_sets import compute_margin, cut_at_level
from u3d_pyro.renderers.march import Rendering, march
from u3d_pyro.representations.shapes import LOGIT_SLOPE, OCCUPANCY_THRESHOLD, Shapes, extract_coloured_surface
from u3d_pyro.representations.surface_colours import blend_surface_albedo
from u3d_pyro.structures import Camera, Meshes
from u3d_pyro.utils import require

Fill = Literal["enclosed", "sealed", "none"]
CHUNK_SIZE = 16  # canvases converted together, which bounds a decoder's memory


class Representation(nn.Module):
    """What a model's canvas means. A subclass defines `to_occupancy`, and may have weights.

    Args:
        fill: The hidden cells that `postprocess` makes solid, since no image constrains them. `enclosed`: those with
            a wall in all six directions. `sealed`: those with no path to the outside. By default, as in the preset.
    """

    has_shape: ClassVar[bool] = True  # False if the canvas has no physical meaning
    is_differentiable: ClassVar[bool] = True  # whether `to_occupancy` is
    requires_sampling: ClassVar[bool] = False  # whether the shape is a volume sampled from the likelihood
    cuts_to_canvas: ClassVar[bool] = False  # whether the result of `cut` is again a canvas

    def __init__(self, fill: Fill | None = None) -> None:
        super().__init__()
        require(fill in (None, *get_args(Fill)), f"fill must be one of {get_args(Fill)}, not {fill!r}")
        self.fill = fill
        self.is_smooth = False  # whether `render` interpolates the grid. `build` sets it.

    def to_occupancy(self, canvas: Float[Tensor, "*batch_and_canvas"]) -> Float[Tensor, "*batch x y z channels"]:
        """Convert canvases to grids over the cube: the probability that each cell is solid, and then any albedo."""
        raise NotImplementedError(f"{type(self).__name__} must define to_occupancy")

    def cut(self, canvas: Float[Tensor, "*batch_and_canvas"], level: Float[Tensor, "*batch _ _ _"]) -> Tensor:
        """The solids that canvases stand for at a level field: by default, grids whose occupancy is 0 or 1."""
        return cut_at_level(self.to_occupancy(canvas), level)

    def postprocess(self, voxels: Float[Tensor, "samples x y z channels"]) -> Float[Tensor, "samples x y z channels"]:
        """Return the grids of `to_occupancy` as they are reported and scored. Training does not call it."""
        voxels = voxels.clone()
        if self.fill == "enclosed":
            voxels[..., 0] = fill_enclosed(voxels[..., 0].contiguous())
        elif self.fill == "sealed":
            for occupancy in voxels[..., 0]:
                solid = occupancy.cpu().numpy() > OCCUPANCY_THRESHOLD
                occupancy[torch.from_numpy(~(solid | find_exterior(solid)))] = 1
        return voxels

    def to_mesh(self, canvas: Float[Tensor, "..."], voxels: Float[Tensor, "x y z channels"]) -> Meshes | None:
        """One sample's surface, from its `canvas` or its postprocessed `voxels`, both on the CPU; None if empty."""
        return extract_coloured_surface(voxels)

    def render(self, canvas: Float[Tensor, "*batch_and_canvas"], cameras: Camera) -> Rendering:
        """A projection for any representation: ray-march `to_occupancy(canvas)` from `[*batch, views]` cameras."""
        return march(self.to_occupancy(canvas), cameras, self.is_smooth)

    def check_canvas(self, canvas: Float[Tensor, "samples ..."]) -> None:
        """Raise an `InputError` if `canvas` cannot be of this representation."""
        self._convert(canvas)

    def to_shapes(self, canvases: Float[Tensor, "samples ..."]) -> Shapes:
        """The `Shapes` of one object's sampled canvases, on the CPU."""
        return ConvertedShapes(canvases.cpu(), self._to_voxels(canvases), self, is_smooth=self.is_smooth)

    def to_level_sets(self, canvases: Float[Tensor, "samples ..."], levels: Float[Tensor, "samples x y z"]) -> Shapes:
        """Like `to_shapes`, but each sample is cut at its level field."""
        uncut, chunks = self.to_shapes(canvases), zip(canvases.split(CHUNK_SIZE), levels.split(CHUNK_SIZE), strict=True)
        solids = torch.cat([self.postprocess(self.cut(*chunk)).cpu() for chunk in chunks])
        return LevelSets(uncut.canvases, solids, self, uncut, levels.cpu(), is_smooth=self.is_smooth)

    def _to_voxels(self, canvases: Float[Tensor, "samples ..."]) -> Float[Tensor, "samples x y z channels"]:
        return torch.cat([self.postprocess(self._convert(chunk)).cpu() for chunk in canvases.split(CHUNK_SIZE)])

    def _convert(self, canvases: Float[Tensor, "samples ..."]) -> Float[Tensor, "samples x y z channels"]:
        voxels, name = self.to_occupancy(canvases), type(self).__name__
        advice = "give the model a Representation whose to_occupancy converts its canvas"
        require(
            voxels.dim() == 5 and len(voxels) == len(canvases) and len(set(voxels.shape[1:4])) == 1,
            f"the representation {name} gives shape {tuple(voxels.shape)} for {len(canvases)} canvases, "
            f"not [samples, side, side, side, channels]; {advice}",
        )
        low, high = (bound.item() for bound in voxels[..., 0].aminmax())
        require(
            low >= -1e-4 and high <= 1 + 1e-4,
            f"the representation {name} gives occupancy from {low:.3g} to {high:.3g}, not within 0 to 1; {advice}",
        )
        return voxels


@dataclass(frozen=True, eq=False, repr=False)
class ConvertedShapes(Shapes):
    """Samples whose canvases are not occupancy grids."""

    converted: Float[Tensor, "samples x y z channels"]
    representation: Representation

    @property
    def voxels(self) -> Float[Tensor, "samples x y z channels"]:
        return self.converted

    def _extract_mesh(self, index: int | None) -> Meshes | None:
        if index is None:
            return super()._extract_mesh(index)
        voxels = self.voxels[index]
        return self._add_detail(self.representation.to_mesh(self.canvases[index], voxels), voxels)


@dataclass(frozen=True, eq=False, repr=False)
class LevelSets(ConvertedShapes):
    """Samples whose voxels are 0 or 1. Means come from the `uncut` canvases, which marginalise the level.

    For a photo they come from the `modal` canvases instead, which share its most probable camera and so are sharper.
    """

    uncut: Shapes
    levels: Float[Tensor, "samples _ _ _"]
    modal: Shapes | None = None

    @property
    def occupancy(self) -> Float[Tensor, "x y z"]:  # type: ignore[override]
        return (self.modal or self.uncut).occupancy

    def _extract_mesh(self, index: int | None) -> Meshes | None:
        if index is None:
            return replace(self.modal or self.uncut, detail=self.detail).get_mesh()
        if not self.is_smooth:
            return super()._extract_mesh(index)
        # The margin locates the surface within a cell, and the sample's cells decide its sign.
        is_solid = self.voxels[index, ..., 0] > OCCUPANCY_THRESHOLD
        voxels = blend_surface_albedo(self.uncut.voxels[index], is_solid).clone()
        margin = compute_margin(self.uncut.voxels[index], self.levels[index])
        voxels[..., 0] = OCCUPANCY_THRESHOLD + LOGIT_SLOPE * margin.clamp(min=0.1).where(
            is_solid, margin.clamp(max=-0.1)
        )
        return self._add_detail(self.representation.to_mesh(self.canvases[index], voxels), self.voxels[index])

    def resample(self, resolution: int) -> "LevelSets":
        uncut, modal = self.uncut.resample(resolution), self.modal and self.modal.resample(resolution)
        return replace(self, converted=resample_volumes(self.converted, resolution), uncut=uncut, modal=modal)
