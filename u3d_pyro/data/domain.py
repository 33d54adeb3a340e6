"""A description of a run's training data, which determines the inputs that the run accepts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy import ndarray
from torch import Tensor

from u3d_pyro.data.camera_error import estimate_camera_errors, has_centred_silhouettes
from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.item import Item
from u3d_pyro.geometry.frame import Frame, reposition_frame
from u3d_pyro.geometry.grid import measure_largest_component
from u3d_pyro.geometry.rotation import wrap_degrees
from u3d_pyro.presets.base import Preset, VolumePreset
from u3d_pyro.structures import FOREGROUND_THRESHOLD, Camera, Labels, Modalities, Photo, Views
from u3d_pyro.utils import InputError, require

ELEVATION_MARGIN, AZIMUTH_MARGIN = 20.0, 60.0  # degrees
DISTANCE_MARGIN = EXTENT_MARGIN = 1.5  # factors
EXTENT_VIEW_COUNT = 2  # of each object
MAX_MEASURED_OBJECTS = 256  # whose cameras and volumes give the statistics
MAX_VOLUME_RESOLUTION = 64
COMPONENT_QUANTILE = 0.02
MAX_COMPONENT_FRACTION = 0.95  # Rejecting every speck would bias samples against thin shapes.


class CameraRangeError(InputError):
    """A camera is unlike those that a run was trained on."""


@dataclass(frozen=True)
class Domain:
    to_user: list[list[float]]  # the frame that the training objects share
    fingerprint: str
    resolution: int = 0  # of the volumes, if the run learned from them
    labels: tuple[str, ...] = ()
    size: tuple[int, int] = (0, 0)  # of the images; zero if the run read none, and then the camera statistics are unset
    depth: bool = False
    colours: int = 0
    azimuths: tuple[float, ...] = ()  # to the nearest ten degrees
    elevations: tuple[float, float] = (0, 0)
    distances: tuple[float, float] = (0, 0)
    distance: float = 0  # the median
    field_of_view: float = 0  # the median, across the width
    posed: bool = True  # False if the run infers each object's rotation
    painted: bool = False
    one_object: bool = False  # whether the weights store one object, in the frame `to_user`
    extents: tuple[float, float] = (0, 0.9)  # the range of the fraction of an image's side that a silhouette spans
    smooth: bool = False
    camera_errors: tuple[float, ...] = ()  # as in `Modalities`
    centred: bool = False  # whether cameras are rough, and each image is centred on its silhouette's bounding box
    estimates_poses: bool = False  # whether the run has a network for the camera of a photo
    min_component_fraction: float = 0  # of a volume's cells in its largest component, in nearly all training volumes
    volume_extent: float = 1  # the median fraction of the cube's side that a volume spans

    @staticmethod
    def from_dataset(dataset: Dataset, config: Preset) -> "Domain":
        objects = dataset.split("train")
        measured = objects[:: -(-len(objects) // MAX_MEASURED_OBJECTS)]
        frame = _get_common_frame(dataset.to_user[objects])
        domain = Domain(frame.tolist(), dataset.fingerprint, one_object=config.single_object)
        if isinstance(config, VolumePreset):
            dataset.require_volumes()
            require(
                dataset.resolution <= MAX_VOLUME_RESOLUTION,
                f"{dataset.path}: {dataset.resolution}³ is past the {MAX_VOLUME_RESOLUTION}³ that {config.name} "
                "learns from",
            )
            labels = set(dataset.labels[objects]) if config.labelled else {""}
            volumes = dataset.volumes(measured).cpu()
            fraction = measure_largest_component(volumes).quantile(COMPONENT_QUANTILE).item()
            spans = torch.stack([volumes.any(axes).sum(1) for axes in ((1, 2), (1, 3), (2, 3))]).amax(0)
            domain = replace(
                domain,
                resolution=dataset.resolution,
                labels=tuple(sorted(labels - {""})),
                min_component_fraction=min(fraction, MAX_COMPONENT_FRACTION),
                volume_extent=max(spans.median().item(), 1) / dataset.resolution,
            )
            if not (dataset.kinds and any(config.context_views[1:])):
                return domain
        dataset.require_views()
        require(
            config.accepts_missing_pixels or not dataset.has_missing_pixels,
            f"{dataset.path}: has missing pixels, which {config.name} reads only with --occlusion above 0",
        )
        infers_poses = config.infers_poses(dataset.posed)
        require(
            dataset.posed or infers_poses,
            f"{dataset.path}: its images have no poses, which only the presets mesh and mesh-opengl can infer",
        )
        smooth = config.has_smooth_surface(dataset.voxelised)
        camera_errors = estimate_camera_errors(dataset, objects) if smooth and config.corrects_cameras else ()
        positions, view_indices = dataset.enumerate_views(measured)
        cameras = dataset.cameras(measured[positions], view_indices[:, None])
        distance, elevation = cameras.position.norm(dim=-1), cameras.elevation
        masks = dataset.views(measured, np.arange(EXTENT_VIEW_COUNT)[None], ["mask"]).pixels("mask")
        extents = measure_extents(masks, dataset.size)
        return replace(
            domain,
            extents=(extents.where(extents > 0, extents.max()).min().item(), extents.max().item()),
            depth=config.depth and "depth" in dataset.kinds,
            colours=dataset.colours * config.colour,
            size=dataset.size,
            azimuths=tuple((cameras.azimuth.round(decimals=-1) % 360).unique().tolist()),
            elevations=(elevation.min().item(), elevation.max().item()),
            distances=(distance.min().item(), distance.max().item()),
            distance=distance.median().item(),
            field_of_view=2 * torch.atan(dataset.size[1] / 2 / cameras.intrinsics[..., 0]).median().rad2deg().item(),
            posed=not infers_poses,
            painted=dataset.painted and config.colour and not dataset.posed,
            smooth=smooth,
            camera_errors=camera_errors,
            centred=bool(camera_errors) and has_centred_silhouettes(dataset, objects),
            estimates_poses=config.estimates_poses,
        )

    @property
    def modalities(self) -> Modalities:
        counts = self.colours, self.resolution, len(self.labels)
        return Modalities(self.depth, *counts, self.posed, self.painted, self.smooth, self.camera_errors)

    def encode_labels(self, names: Sequence[str], source: object) -> Labels:
        for name in names:
            choices = f"it knows {', '.join(self.labels)}" if self.labels else "it was trained with none"
            require(name in self.labels, f"{source}: {name!r} is not a label of this run; {choices}")
        return Labels(torch.tensor([self.labels.index(name) for name in names]))

    def require_volumes(self, side: int, source: object) -> None:
        require(self.resolution, f"{source}: needs a run that learned from volumes, and this one learned from images")
        require(side == self.resolution, f"{source}: is {side}³, and this run was trained on {self.resolution}³")

    def require_poses(self, posed: bool, source: object) -> None:
        require(posed or not self.posed, f"{source}: has no poses, and this run was trained with them")

    def get_volume(self, item: Item) -> Bool[Tensor, "x y z"]:
        """The item's volume, which must have the run's resolution."""
        require(item.volume is not None, f"{item.source}: has no volume")
        assert item.volume is not None
        self.require_volumes(len(item.volume), item.source)
        return item.volume

    def admit(self, views: Views, source: object) -> Views:
        """Return views in the form that the model reads, or refuse those that it was not trained for."""
        is_unposed = isinstance(views, Photo) and not views.has_camera
        require(not is_unposed, f"{source}: its camera is unknown; u3d.estimate_camera infers it")
        views = self.convert(views, source)
        self.require_cameras_in_range(views.cameras, source)
        return views

    def convert(self, views: Views, source: object) -> Views:
        """The part of `admit` that concerns the images."""
        for kind in self.modalities.kinds:
            require(kind in views.images, f"{source}: has no {kind} images, and this run was trained with them")
        views = replace(views, depth=views.depth if self.depth else None, colour=views.colour if self.colours else None)
        views.check(source)
        if views.colour is not None:
            require(self.colours > 1 or not views.has_hue, f"{source}: is in colour, and this run was trained on grey")
            views = replace(views, colour=views.colour[..., : self.colours].expand(*views.mask.shape, self.colours))
        return views

    def is_framed(self, extent: float) -> bool:
        """Whether a silhouette that spans this fraction of a training image is not plainly too large or too small."""
        low, high = self.extents
        return low / EXTENT_MARGIN <= extent <= min(high * EXTENT_MARGIN, (1 + high) / 2)

    def require_framing(self, extent: float, source: object) -> None:
        low, high = self.extents
        fix = "Pad the image, or invert the mask if it is black on the object" if extent > high else "Crop the image"
        require(
            self.is_framed(extent),
            f"{source}: is framed unlike the training images: the object spans {extent:.0%} of it, and must be "
            f"centred and span {low:.0%} to {high:.0%}. {fix}",
        )

    @property
    def elevation_limits(self) -> tuple[float, float]:
        return self.elevations[0] - ELEVATION_MARGIN, self.elevations[1] + ELEVATION_MARGIN

    @property
    def distance_limits(self) -> tuple[float, float]:
        return self.distances[0] / DISTANCE_MARGIN, self.distances[1] * DISTANCE_MARGIN

    def admits_azimuths(self, azimuth: Float[Tensor, " angles"]) -> Bool[Tensor, " angles"]:
        return self._measure_azimuth_gaps(azimuth) < AZIMUTH_MARGIN

    def _measure_azimuth_gaps(self, azimuth: Float[Tensor, " angles"]) -> Float[Tensor, " angles"]:
        return wrap_degrees(azimuth[:, None] - azimuth.new_tensor(self.azimuths)).abs().amin(1)

    def require_cameras_in_range(self, cameras: Camera, source: object) -> None:
        def require_within(
            name: str, values: Tensor, trained: tuple[float, float], limits: tuple[float, float], hint: str = ""
        ) -> None:
            for extreme in (values.min().item(), values.max().item()):
                if not limits[0] <= extreme <= limits[1]:
                    raise CameraRangeError(
                        f"{source}: a camera has {name} of {extreme:.3g}, "
                        f"and this run was trained on {trained[0]:.3g} to {trained[1]:.3g}{hint}"
                    )

        hint = ", in half sides of the object's cube. --centre and --half-side set that cube"
        require_within("a distance", cameras.position.norm(dim=-1), self.distances, self.distance_limits, hint)
        if not self.posed:  # A latent rotation covers every direction.
            return
        require_within("an elevation", cameras.elevation, self.elevations, self.elevation_limits)
        azimuth = cameras.azimuth.flatten()
        gaps = self._measure_azimuth_gaps(azimuth)
        if not gaps.max() <= AZIMUTH_MARGIN:
            raise CameraRangeError(
                f"{source}: a camera has an azimuth of {azimuth[gaps.argmax()]:.0f}, "
                f"{gaps.max():.0f}° from any that this run was trained on"
            )


def measure_extents(masks: Float[Tensor, "*views height width"], size: tuple[float, float]) -> Float[Tensor, "*views"]:
    """The larger of the fractions of `size`'s rows and columns that each silhouette occupies, up to 1."""
    foreground = masks >= FOREGROUND_THRESHOLD
    return torch.maximum(foreground.any(-1).sum(-1) / size[0], foreground.any(-2).sum(-1) / size[1]).clamp(max=1)


def _get_common_frame(frames: Float[ndarray, "objects 4 4"]) -> Frame:
    """The frame that all objects have; or else the unit cube, with their common rotation if they have one."""
    rotations = frames[:, :3, :3] / np.linalg.norm(frames[:, :3, :1], axis=1, keepdims=True)
    if (frames == frames[0]).all():
        return frames[0]
    return reposition_frame(frames[0], (0, 0, 0), 1) if np.allclose(rotations, rotations[0]) else np.eye(4)
