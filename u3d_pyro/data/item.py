"""One object of a dataset, and its stored form."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy import ndarray
from torch import Tensor

from u3d_pyro.data.appearance_format import encode_appearance
from u3d_pyro.data.digests import Digests
from u3d_pyro.geometry.solids import Solid
from u3d_pyro.structures import Appearance, Meshes, Views, to_uint8

UINT8_IMAGE_KINDS = ("mask", "colour")


@dataclass(frozen=True, eq=False)
class Item:
    """One object of a dataset: a name with a volume, views or both.

    Args:
        name: Unique within a dataset.
        split: `train`, `val` or `test`.
        label: The class name, or an empty string.
        volume: Occupancy of the cube [-1, 1]³, `[x, y, z]`.
        views: Images with their cameras in the cube's coordinates, with batch shape `[views]`.
        to_user: The 4 × 4 transform from the cube's coordinates to those of the user's files.
        identity: A key that is equal for duplicates of one object. If None, duplicates are detected by content.
        file: The file that the object was read from, for error messages.
        stencil: A binary image, `[rows, columns]`, which training extrudes in a new random pose for each batch.
        solid: The ground-truth shape in closed form, used only for evaluation.
        posed: False if the object's orientation is unknown. The cameras then give only distance and intrinsics.
        painted: Whether the views use the albedo and lights of `make_painted`.
        mesh: The mesh that `volume` was voxelised from, in the cube's coordinates.
        digests: Identify the object in other files, and are set by the readers.
        appearance: The colours and textures of `mesh`.
        has_estimated_masks: Whether a reader estimated any mask of `views`. A dataset does not store it.
        voxelised: Whether the views show a voxel grid, as `cast` renders it.
    """

    name: str
    split: str = "train"
    label: str = ""
    volume: Bool[Tensor, "x y z"] | None = None
    views: Views | None = None
    to_user: Float[ndarray, "4 4"] = field(default_factory=lambda: np.eye(4))
    identity: int | None = None
    file: Path | None = None
    stencil: Bool[Tensor, "rows columns"] | None = None
    solid: Solid | None = None
    posed: bool = True
    painted: bool = False
    mesh: Meshes | None = None
    digests: Digests = field(default_factory=Digests)
    appearance: Appearance | None = None
    has_estimated_masks: bool = False
    voxelised: bool = False

    @property
    def source(self) -> str:
        """The file and name that identify this object in error messages."""
        return f"{self.file}, object {self.name}" if self.file else self.name

    def to_arrays(self) -> dict[str, ndarray]:
        """Convert the object to its stored form.

        Returns:
            For each HDF5 key, the rows to append to that array.

        Raises:
            InputError: If the views have invalid values.
        """
        arrays = {} if self.volume is None else {"volumes": self.volume.byte()[None]}
        if self.stencil is not None:
            arrays["stencils"] = self.stencil.byte()[None]
        if self.solid:
            arrays["solids"] = self.solid.to_vector()[None]
        if self.mesh:
            arrays["meshes/vertices"], arrays["meshes/faces"] = self.mesh.vertices.float(), self.mesh.faces.int()
        if self.mesh and self.appearance:
            arrays["meshes/appearance"] = torch.from_numpy(encode_appearance(self.appearance))
        if self.views:
            images = self.views.check(self.source)
            arrays["views/intrinsics"] = self.views.cameras.intrinsics.float()
            arrays["views/pose"] = self.views.cameras.pose.float()
            for kind, image in images.items():
                arrays[f"views/{kind}"] = to_uint8(image) if kind in UINT8_IMAGE_KINDS else image.float()
            if self.views.known is not None and not self.views.known.all():
                arrays["views/known"] = self.views.known.byte()
        return {key: tensor.contiguous().numpy() for key, tensor in arrays.items()}
