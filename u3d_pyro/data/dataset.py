"""The dataset file: HDF5, with one compressed chunk for each volume and each image."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from numpy import ndarray
from safetensors import SafetensorError
from torch import Tensor

from u3d_pyro.data.appearance_format import decode_appearance
from u3d_pyro.data.digests import HASHED_KEYS, Digests, hash_arrays, select_hashed_views
from u3d_pyro.data.item import UINT8_IMAGE_KINDS, Item
from u3d_pyro.data.row_reader import RowReader
from u3d_pyro.data.splits import SPLITS
from u3d_pyro.geometry.solids import Solid
from u3d_pyro.structures import Appearance, Camera, Meshes, Views
from u3d_pyro.utils import (
    Displayable,
    PathLike,
    copy_to_device,
    require,
    require_supported_version,
    split_into_chunks,
    translate_read_errors,
)

FORMAT, VERSION, OLDEST_VERSION = "u3d-dataset", 4, 3
DIGEST_CHUNK_SIZE = 32  # objects
MESH_KEYS = "meshes/vertices", "meshes/faces"


class Dataset(Displayable):
    """Lazy, random access to a dataset file. Instances can be passed to data loader workers.

    The file is HDF5, with the attributes `format` ("u3d-dataset"), `version` (4), `colours`, `posed`, `painted`,
    `voxelised` and `fingerprint`. Each volume and image is one gzip chunk. Version 3 lacks `voxelised`, `views/known`,
    `digests` and appearances. Its arrays, of which those after `mesh_counts` are optional:

    - `names`, `splits`, `labels` (UTF-8), `to_user`, `original`, `view_counts` and `mesh_counts`, as the attributes
      below. An object's views, vertices and faces follow the previous object's.
    - `digests`, `[objects, 3]`: 64-bit hashes of the source, of the volume or image files, and of four views.
    - `volumes`, `[objects, R, R, R]`; `meshes/vertices` and `meshes/faces`, in the cube.
    - `meshes/appearance`: for each object, `appearance_sizes` bytes of a safetensors file with the fields of
      `Appearance`, and each texture as a PNG.
    - `stencils`, `[objects, rows, columns]`: flat shapes that training extrudes.
    - `solids`, `[objects, 13]`: the kind (box, cylinder or ellipsoid), half-extents and rotation.
    - `views/intrinsics` and `views/pose`, as in `Camera`.
    - `views/mask`, `views/colour` and `views/known` as bytes, of which only the first `colours` channels count, and
      `views/depth` as float32.

    Args:
        path: A file written by `write_dataset`, `import_data` or a `make_*` function.

    Attributes:
        names: The name of each object, `[objects]`.
        splits: The split of each object, `[objects]`.
        labels: The class name of each object, or an empty string, `[objects]`.
        to_user: Transforms from the cube's coordinates to the user's, `[objects, 4, 4]`.
        original: For each object, the index of the first object with equal content, `[objects]`.
        view_counts: The number of views of each object, `[objects]`.
        mesh_counts: The numbers of vertices and faces, or zeros for an object without a mesh, `[objects, 2]`.
        resolution: Voxels along each side of a volume, or 0 without volumes.
        size: Image height and width in pixels, or `(0, 0)` without views.
        kinds: The stored image kinds, out of `mask`, `depth` and `colour`.
        colours: The number of colour channels: 0, 1 or 3.
        has_missing_pixels: Whether the file stores `Views.known`.
        has_appearances: Whether any object has an `Item.appearance`.
        has_stencils: Whether the objects have an `Item.stencil`.
        has_solids: Whether the objects have an `Item.solid`.
        posed: Whether `Item.posed` is true for all objects.
        painted: Whether `Item.painted` is true for all objects.
        voxelised: Whether `Item.voxelised` is true for all objects.
        fingerprint: SHA-256 digest of the arrays and splits.

    Raises:
        InputError: If the file is missing, corrupt, not a dataset, or has an unsupported format version.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._reader = RowReader(self.path)
        with translate_read_errors(path, "a dataset"), h5py.File(path) as file:
            require(file.attrs.get("format") == FORMAT, f"{path}: not a u3d dataset; `u3d data import` creates one")
            version = file.attrs["version"]
            require_supported_version(path, version, VERSION)
            hint = "import the data again with `u3d data import`"
            message = f"{path}: dataset format {version} is older than format {OLDEST_VERSION}; {hint}"
            require(version >= OLDEST_VERSION, message)
            self.names, self.splits, self.labels = (file[key].asstr()[:] for key in ("names", "splits", "labels"))
            self.to_user: Float[ndarray, "objects 4 4"] = file["to_user"][:]
            self.original: Int[ndarray, " objects"] = file["original"][:]
            self.view_counts: Int[ndarray, " objects"] = file["view_counts"][:]
            self.mesh_counts: Int[ndarray, "objects 2"] = file["mesh_counts"][:]
            self.has_appearances = "appearance_sizes" in file
            sizes = file["appearance_sizes"][:] if self.has_appearances else np.zeros(len(self.names), int)
            self._appearance_offsets = np.cumsum([0, *sizes])
            self._stored_digests = file["digests"][:] if "digests" in file else None
            self.resolution: int = file["volumes"].shape[1] if "volumes" in file else 0
            self.has_stencils, self.has_solids = "stencils" in file, "solids" in file
            self.posed, self.painted = bool(file.attrs["posed"]), bool(file.attrs["painted"])
            self.voxelised = bool(file.attrs.get("voxelised"))
            images = file.get("views", {})
            self.kinds = [kind for kind in ("mask", "depth", "colour") if kind in images]
            self.has_missing_pixels = "known" in images
            self.colours: int = int(file.attrs["colours"])
            self.fingerprint: str = file.attrs["fingerprint"]
            self.size: tuple[int, int] = images["mask"].shape[1:] if self.kinds else (0, 0)
        self._view_offsets = np.cumsum(self.view_counts) - self.view_counts
        self._mesh_offsets = np.cumsum(self.mesh_counts, 0) - self.mesh_counts

    def __fspath__(self) -> str:
        """A dataset serves wherever its path does."""
        return str(self.path)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} objects: {self.path}>"

    def __len__(self) -> int:
        return len(self.names)

    def split(self, name: str) -> Int[ndarray, " objects"]:
        """List the objects of a split.

        Args:
            name: `train`, `val` or `test`.

        Returns:
            Object indices in ascending order, `[objects]`.

        Raises:
            InputError: If the split is empty.
        """
        indices = np.flatnonzero(self.splits == name)
        require(len(indices), f"{self.path}: no objects in split {name!r}; it has {', '.join(np.unique(self.splits))}")
        return indices

    @property
    def leaked(self) -> Bool[ndarray, " objects"]:
        """Whether each object duplicates one of an earlier split, in the order train, val, test; `[objects]`."""
        rank = np.array([SPLITS.index(split) for split in self.splits])
        min_rank = rank.copy()
        np.minimum.at(min_rank, self.original, rank)
        return min_rank[self.original] < rank

    @cached_property
    def digests(self) -> UInt64[ndarray, "objects 3"]:
        """The `Digests` of each object, `[objects, 3]`. They are computed if the file stores none."""
        if self._stored_digests is not None:
            return self._stored_digests
        digests = np.zeros((len(self), 3), np.uint64)
        keys = [key for key in HASHED_KEYS if key.removeprefix("views/") in self.kinds]
        for chunk in split_into_chunks(np.arange(len(self)), DIGEST_CHUNK_SIZE):
            if self.resolution:
                digests[chunk, 1] = [hash_arrays(volume) for volume in self.volumes(chunk).numpy()]
            if keys:
                rows = self._get_view_rows(chunk, np.stack([select_hashed_views(n) for n in self.view_counts[chunk]]))
                images = [self._reader.read(key, rows).numpy() for key in keys]
                digests[chunk, 2] = [hash_arrays(*arrays) for arrays in zip(*images, strict=True)]
        if not self.resolution:  # Only the names `<name>_<split>` link the splits of one object's views.
            origins: dict[str, int] = {}
            for index, (name, split) in enumerate(zip(self.names, self.splits, strict=True)):
                if name.endswith(f"_{split}"):
                    digests[index, 0] = origins.setdefault(name.removesuffix(split), digests[index, 2])
        return digests

    def fresh(self, split: str) -> tuple[Int[ndarray, " objects"], int]:
        """List the objects of a split that are valid for evaluation, which excludes the `leaked` ones.

        Args:
            split: `train`, `val` or `test`.

        Returns:
            Their indices, `[objects]`, and the number of excluded objects.

        Raises:
            InputError: If no object remains.
        """
        indices = self.split(split)
        objects = indices[~self.leaked[indices]]
        require(len(objects), f"{self.path}: every object of split {split!r} duplicates one of an earlier split")
        return objects, len(indices) - len(objects)

    def require_views(self) -> None:
        """Raise `InputError` if the dataset has no images."""
        require(self.kinds, f"{self.path}: has volumes but no images; `u3d data render` renders them")

    def require_volumes(self) -> None:
        """Raise `InputError` if the dataset has no volumes."""
        require(self.resolution, f"{self.path}: has no volumes")

    def volumes(self, objects: Sequence[int] | Int[ndarray, " objects"]) -> Bool[Tensor, "objects x y z"]:
        """Read volumes.

        Args:
            objects: Object indices, `[objects]`.

        Returns:
            Boolean occupancy, `[objects, x, y, z]`.

        Raises:
            InputError: If the dataset has no volumes.
        """
        self.require_volumes()
        return self._reader.read("volumes", np.asarray(objects)).bool()

    def stencils(self, objects: Sequence[int] | Int[ndarray, " objects"]) -> Bool[Tensor, "objects rows columns"]:
        """Read stencils. Requires `has_stencils`.

        Args:
            objects: Object indices, `[objects]`.

        Returns:
            Binary images, `[objects, rows, columns]`.
        """
        return self._reader.read("stencils", np.asarray(objects)).bool()

    def solid(self, index: int) -> Solid:
        """Read one object's closed-form shape. Requires `has_solids`.

        Args:
            index: The object index.

        Returns:
            A box, cylinder or ellipsoid in the cube's coordinates.
        """
        return Solid.from_vector(self._reader.read("solids", np.array([index]))[0])

    def mesh(self, index: int) -> Meshes | None:
        """Read one object's mesh.

        Args:
            index: The object index.

        Returns:
            The mesh in the cube's coordinates, or None if the object has none.
        """
        if not self.mesh_counts[index].all():
            return None
        spans = zip(MESH_KEYS, self._mesh_offsets[index], self.mesh_counts[index], strict=True)
        with translate_read_errors(self.path, "a dataset"):
            vertices, faces = (self._reader.get_array(key)[start : start + count] for key, start, count in spans)
        return Meshes(torch.from_numpy(vertices), torch.from_numpy(faces).long())

    def enumerate_views(
        self, objects: Int[ndarray, " objects"]
    ) -> tuple[Int[ndarray, " views"], Int[ndarray, " views"]]:
        """List the views that exist, without padding to the largest view count.

        Args:
            objects: Object indices, `[objects]`.

        Returns:
            For each view, its object's position in `objects`, and its index in that object; both `[views]`.
        """
        counts = self.view_counts[objects]
        return np.repeat(np.arange(len(objects)), counts), np.concatenate([np.arange(count) for count in counts])

    def cameras(self, objects: Int[ndarray, " objects"], views: Int[ndarray, "#objects views"]) -> Camera:
        """Read cameras without their images.

        Args:
            objects: Object indices, `[objects]`.
            views: View indices, `[objects, views]` or `[1, views]`. They wrap around at each object's view count.

        Returns:
            Cameras with batch shape `[objects, views]`.

        Raises:
            InputError: If the dataset has no images.
        """
        rows = self._get_view_rows(objects, views)
        return Camera(self._reader.read("views/intrinsics", rows), self._reader.read("views/pose", rows), self.size)

    def views(
        self, objects: Int[ndarray, " objects"], views: Int[ndarray, "#objects views"], kinds: Sequence[str] = ()
    ) -> Views:
        """Read images with their cameras.

        Args:
            objects: Object indices, `[objects]`.
            views: View indices, `[objects, views]` or `[1, views]`. An index past an object's last view yields a
                padding view, in which `known` is False everywhere.
            kinds: The image kinds to read, which must include `mask`. By default, all stored kinds.

        Returns:
            Views with batch shape `[objects, views]`.

        Raises:
            InputError: If the dataset has no images.
        """
        return to_float_views(self.read_stored_views(objects, views, kinds))

    def read_stored_views(self, objects: ndarray, views: ndarray, kinds: Sequence[str]) -> Views:
        """`views`, with masks and colours as bytes, for a caller that converts only some pixels."""
        rows = self._get_view_rows(objects, views)
        images = {kind: self._reader.read(f"views/{kind}", rows) for kind in kinds or self.kinds}
        if "colour" in images:
            images["colour"] = images["colour"][..., : self.colours].expand(-1, -1, -1, -1, self.colours)
        is_present = views < self.view_counts[objects, None]
        if self.has_missing_pixels or not is_present.all():
            known = copy_to_device(torch.from_numpy(is_present), images["mask"].device)
            images["known"] = known[..., None, None].expand_as(images["mask"])
            if self.has_missing_pixels:
                images["known"] = images["known"] & self._reader.read("views/known", rows).bool()
        return Views(self.cameras(objects, views), **images)

    def item(self, index: int) -> Item:
        """Read everything that is stored for one object.

        Args:
            index: The object index.

        Returns:
            The object, with all its views.
        """
        volume = self.volumes([index])[0] if self.resolution else None
        views = self.views(np.array([index]), np.arange(self.view_counts[index])[None])[0] if self.kinds else None
        stencil = self.stencils([index])[0] if self.has_stencils else None
        solid = self.solid(index) if self.has_solids else None
        mesh = self.mesh(index)
        name, split, label = self.names[index], self.splits[index], self.labels[index]
        item = Item(name, split, label, volume, views, self.to_user[index], int(self.original[index]), self.path)
        if self._stored_digests is not None:
            item = replace(item, digests=Digests(*self._stored_digests[index].tolist()))
        item = replace(item, appearance=self._read_appearance(index), voxelised=self.voxelised)
        return replace(item, stencil=stencil, solid=solid, posed=self.posed, painted=self.painted, mesh=mesh)

    def preload_views(self, device: torch.device, max_bytes: int) -> Dataset | None:
        """Copy all images and cameras to a device, in their stored types.

        Args:
            device: The target device.
            max_bytes: The memory that they may take.

        Returns:
            A dataset whose `views` and `cameras` are on that device; None if they do not fit.
        """
        keys = [f"views/{name}" for name in ("intrinsics", "pose", *self.kinds, *["known"] * self.has_missing_pixels)]
        if sum(self._reader.get_array(key).nbytes for key in keys) > max_bytes:
            return None
        dataset = copy.copy(self)
        dataset._reader = self._reader.preload(keys, device)
        return dataset

    def _read_appearance(self, index: int) -> Appearance | None:
        start, stop = self._appearance_offsets[:-1][index], self._appearance_offsets[1:][index]
        with translate_read_errors(self.path, "a dataset", SafetensorError):
            return decode_appearance(self._reader.get_array("meshes/appearance")[start:stop]) if stop > start else None

    def _get_view_rows(self, objects: ndarray, views: ndarray) -> ndarray:
        self.require_views()
        return self._view_offsets[objects, None] + views % self.view_counts[objects, None]


def to_float_views(views: Views) -> Views:
    """Convert the result of `Dataset.read_stored_views` to values from 0 to 1."""
    images = {kind: image.float().div_(255) for kind, image in views.images.items() if kind in UINT8_IMAGE_KINDS}
    return Views(views.cameras, **views.images | images)


def is_dataset(path: Path) -> bool:
    """Return whether `path` is an HDF5 file with the u3d dataset format attribute."""
    with suppress(OSError), h5py.File(path) as file:
        return str(file.attrs.get("format")) == FORMAT
    return False
