"""Import users' files into a dataset. The format is detected from the path."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.digests import hash_arrays
from u3d_pyro.data.discovery import find_sources
from u3d_pyro.data.io.mask_estimation import MASK_DIRECTORY_SUFFIX
from u3d_pyro.data.io.source import ReadRequest, ReadResult, Source
from u3d_pyro.data.io.volumes import read_volumes
from u3d_pyro.data.item import Item
from u3d_pyro.data.options import ImportOptions
from u3d_pyro.data.resampling import resize_views
from u3d_pyro.data.splits import SPLIT_ALIASES
from u3d_pyro.data.writing import write_dataset
from u3d_pyro.geometry.frame import get_half_side
from u3d_pyro.geometry.grid import resample_solid
from u3d_pyro.geometry.mesh_voxelization import solidify
from u3d_pyro.utils import InputError, PathLike, console, ordered_map, require, require_writable_output, track

LOOKAHEAD_COUNT = 15  # This many leading objects determine the schema of the dataset.


class Schema(NamedTuple):
    """The properties that must be equal for all objects of a dataset."""

    resolution: int
    size: tuple[int, int] = (0, 0)
    kinds: tuple[str, ...] = ()

    @staticmethod
    def from_item(item: Item) -> "Schema":
        views, resolution = item.views, 0 if item.volume is None else len(item.volume)
        kinds = tuple(sorted(views.images.keys() - {"known"})) if views else ()
        return Schema(resolution, views.cameras.size, kinds) if views else Schema(resolution)


class ImportReport:
    """Collects what was converted or skipped, to print after the import. The keys of `counts` are format strings."""

    def __init__(self, warnings: list[str]) -> None:
        self.warnings, self.errors, self.counts = warnings, list[str](), Counter[str]()

    def filter_items(self, results: Iterable[ReadResult]) -> Iterator[Item]:
        """Yield the objects, and record the warnings and errors."""
        for result in results:
            if isinstance(result, Item):
                yield result
            else:
                (self.errors if isinstance(result, InputError) else self.warnings).append(str(result))

    def print(self) -> None:
        count_lines = [template.format(count) for template, count in self.counts.items() if count]
        error_heading = [f"Skipped {len(self.errors)} that could not be read:"] if self.errors else []
        for line in self.warnings + count_lines + error_heading + [f"  {error}" for error in self.errors]:
            console.print(line)


def import_data(path: PathLike, out: PathLike, **options: Any) -> Dataset:
    """Import meshes, volumes or images into a dataset file.

    Skipped, converted and duplicate objects are reported on standard error.

    The first 15 objects vote on the image size, the resolution and whether there is depth. Other images are stretched
    with their cameras, and a coarser cell is solid if any of its fine cells is. A pattern of `include` or `exclude`
    matches any consecutive components of a path, ignoring case; it selects objects, and `exclude` wins.

    Splits. A key names one always. A directory does if its siblings are splits too, or one differs only by the split,
    so `Boat/`, `Car/` and `Train/` are labels. An array file does likewise, or if its name ends with the word; one
    object does likewise, but never alone. The words are train, training, trainval, trn; val, valid, validation,
    validate, dev, eval, evaluation; and test, testing, tst, holdout, heldout. `Xtr` and `Xte` count too. Where several
    apply, the held-out one wins. Without `val`, an object moves there if a hash of its content and the seed is in the
    lowest 5% of its range, or else is the lowest, so adding objects moves no training object to `val`.

    Posed views are checked for agreement: the fraction of foreground rays that have a point inside the masks of 12
    views. Renders reach 98%. `masks="white"` or `"black"` turns off the refusals that compare masks.

    - Labels, a palette or a colour map: all but the background is the object. It is refused if no value is plainly the
      background, or if a JPEG under 512 pixels has only values near 0.
    - Masks that cover the border are inverted if they then agree, and else refused, but for a close-up's alpha.
    - With transparency and a mask that also covers transparent background, the alpha is the silhouette and the mask's
      black pixels are missing. One mask file for all frames of opaque images is refused.
    - A mask of another size is resized, but refused within 20%, which suggests later undistortion or cropping.
    - An empty or full mask, or a view with under 50% agreement among consistent ones, is skipped. Under 80% overall is
      reported, and refused if ignoring a sixth of the masks does not help.
    - Depth over 1.25 half sides from the centre is dropped. Depth that misses the object is scaled by 1 or 0.001 if
      that fits, and otherwise dropped, naming the `depth_scale` that would fit.
    - Poses are of the stored pixels. EXIF rotation is applied only if the stated size or the masks fit the rotated
      images alone. A 16-bit scene that uses only 8 to 14 bits is scaled to full range.

    In transforms.json, a frame's key overrides the top one, and its focal length replaces the top one on both axes:

    - `x_fov`, `fl_x` or `camera_angle_x`, in that priority, and likewise for y; `cx`, `cy`; and `w`, `h`.
    - `k1`, `k2`, `k3`, `p1`, `p2`; or `k1` to `k4` with `camera_model` `OPENCV_FISHEYE` or `is_fisheye`.
    - `mask_path`, or `<name>.alpha.png` beside the image; `dynamic_mask_<name>.png` is white on missing pixels.
    - `depth_file_path` or `depth_path`: z-depth in steps of `depth_unit_scale_factor` or `integer_depth_scale`, by
      default 1 for .npy and otherwise 0.001. 0, NaN and infinity mark no reading.
    - `train_filenames`, `val_filenames`, `test_filenames`; unlisted frames are then skipped.
    - `up`, `orientation_override: "none"`, `black_transparent`, `white_transparent`, `enable_depth_loading`.
    - No effect: `applied_transform`, `scale`, `offset`, `aabb`. Missing files are sought in `images_2` to `images_16`.
    - Refused: `orthographic`, `latlong`, `equirectangular`, `ftheta_p0`, `fisheye_crop_radius`, `k5`, `k6`,
      `from_mitsuba`, other camera models, `rays_<name>.dat`, and a moving `transform_matrix_end`.

    Meshes. Polygons may be concave, lines and points are skipped, and point clouds and truncated files are refused.

    - glTF 2.0: the default scene, node hierarchies, strips, fans, sparse, interleaved and quantised accessors, default
      morph weights, skins, `EXT_mesh_gpu_instancing` and `KHR_node_visibility`. Version 1.0 and other required
      extensions that may affect geometry, such as Draco, are refused.
    - PLY in text or either byte order, with `tristrips`; all of an OBJ but free-form surfaces; every solid of an STL;
      text OFF, but not `4OFF`, `nOFF` or `OFF BINARY`.

    A mesh keeps its diffuse colours and textures, at up to 1,024 pixels a side. A texture must lie below the parent of
    the mesh's directory, and is also sought in `textures`, `../textures` and `../materials/textures`. What cannot be
    read is reported, and the geometry is still imported. One grey above 0.3 is an exporter's default, and no colour.

    - glTF: `COLOR_0`, and the base or diffuse colour with its texture, wrap modes and `KHR_texture_transform`.
      Invisible primitives are skipped, and any other transparent material is reported and opaque.
    - OBJ: `map_Kd` with `-s`, `-o` and `-clamp`, or else vertex colours, or else `Kd`. With no MTL file, the texture is
      `<name>.png` or `texture.png`.
    - PLY: vertex or face colours, or `TextureFile` comments with texture coordinates. OFF: the vertex colours of COFF.

    Arrays are `[x, y, z]` or a stack of cubes, in 0..1 or just 0 and 255; one that is no cube is padded. A key with
    `y`, `labels` or `targets` holds its split's labels, as numbers, one-hot rows or text. No pickle is loaded.

    Args:
        path: A mesh, a file of volumes, one object's posed images, an image, or a directory tree of any of these.
        out: The dataset file to create.
        **options: The fields of `ImportOptions`.

    Returns:
        The new dataset.

    Raises:
        InputError: If `out` exists, an option is invalid, or `path` contains no usable object.
    """
    settings = ImportOptions(**options)
    require_writable_output(Path(out), is_directory=False)
    sources, warnings = find_sources(Path(path), settings.include, settings.exclude)
    report, names = ImportReport(warnings), set[str]()
    request = ReadRequest(settings, mask_directory=Path(out).with_suffix(MASK_DIRECTORY_SUFFIX))
    escaped_directory = str(request.mask_directory).replace("{", "{{").replace("}", "}}")
    estimated_template = f"Estimated the masks of {{}} objects, and saved them in {escaped_directory} as transparency."

    def iterate_items() -> Iterator[Item]:
        items = _link_split_directories(report.filter_items(_read_sources(sources, request)))
        for item in _unify_schema(items, settings.resolution, report):
            if item.volume is not None and settings.min_voxels and item.volume.count_nonzero() < settings.min_voxels:
                report.counts[f"Skipped {{}} volumes with fewer than {settings.min_voxels} voxels."] += 1
            elif item.name in names:
                report.errors.append(f"{item.source}: an earlier object has this name")
            else:
                names.add(item.name)
                report.counts[estimated_template] += item.has_estimated_masks
                yield item if len(sources) == 1 else replace(item, identity=None)
        causes = report.errors or [f"no volume has at least {settings.min_voxels} voxels"]
        is_single_error = len(sources) == len(report.errors) == 1
        require(names, causes[0] if is_single_error else "\n  ".join([f"{path}: contains no usable object:", *causes]))

    dataset = write_dataset(out, iterate_items(), seed=settings.seed, drop_duplicates=settings.drop_duplicates)
    report.counts["Skipped {} duplicates of an earlier object."] = len(names) - len(dataset)
    leak_template = "{} held-out objects duplicate one of an earlier split; `evaluate` will exclude them."
    report.counts[leak_template] = dataset.leaked.sum()
    half_sides = [get_half_side(frame) for frame in dataset.to_user] if dataset.kinds else [1.0]
    if len(sources) > 1 and max(half_sides) > 1.001 * min(half_sides):
        report.warnings.append(
            f"The objects' cubes have half sides from {min(half_sides):.3g} to {max(half_sides):.3g}, so their "
            "relative sizes are not learned; --centre and --half-side give all one cube."
        )
    report.print()
    return dataset


def _read_sources(sources: Sequence[Source], request: ReadRequest) -> Iterator[ReadResult]:
    """Yield the results of all sources in order, reading in parallel where that is faster."""
    if len(sources) == 1:
        yield from track(sources[0].read(request), "Reading")
        return
    batches = ordered_map(partial(_read_eagerly, request), sources, request.options.workers)
    for source, batch in zip(sources, track(batches, "Reading", len(sources)), strict=True):
        yield from source.read(request) if batch is None else batch


def _read_eagerly(request: ReadRequest, source: Source) -> list[ReadResult] | None:
    """Return all results of `source`, or None for a file with many volumes, which the caller streams."""
    if source.reader is not read_volumes:
        return list(source.read(request))
    results = list(itertools.islice(source.read(request), LOOKAHEAD_COUNT + 1))
    return results if len(results) <= LOOKAHEAD_COUNT else None


def _link_split_directories(items: Iterator[Item]) -> Iterator[Item]:
    """Give `lego/train/` and `lego/test/` one origin if each has its own cameras: they are views of one object."""
    origins: dict[Path, int] = {}
    for item in items:
        if item.file and item.file.name.lower() in SPLIT_ALIASES:
            origin = origins.setdefault(item.file.parent, item.digests.origin)
            yield replace(item, digests=item.digests._replace(origin=origin))
        else:
            yield item


def _unify_schema(items: Iterator[Item], resolution: int | None, report: ImportReport) -> Iterator[Item]:
    """Convert all objects to the most frequent schema among the leading ones. Ties go to the larger value."""
    leading_items = list(itertools.islice(items, LOOKAHEAD_COUNT))
    if not leading_items:
        return
    field_counts = [Counter(values) for values in zip(*map(Schema.from_item, leading_items), strict=True)]
    schema = Schema(*(max(counts, key=lambda value: (counts[value], value)) for counts in field_counts))
    schema = schema._replace(resolution=schema.resolution and (resolution or schema.resolution))
    for item in itertools.chain(leading_items, items):
        try:
            yield item if Schema.from_item(item) == schema else _convert_item(item, schema, report.counts)
        except InputError as error:
            report.errors.append(str(error))


def _convert_item(item: Item, target: Schema, counts: Counter[str]) -> Item:
    actual, volume, views = Schema.from_item(item), item.volume, item.views
    require(
        bool(actual.resolution) == bool(target.resolution) and set(actual.kinds) ^ set(target.kinds) <= {"depth"},
        f"{item.source}: does not have the same kinds of volume and image as the other objects",
    )
    if volume is not None and actual.resolution != (resolution := target.resolution):
        item = replace(item, digests=item.digests._replace(origin=item.digests.origin or hash_arrays(volume.numpy())))
        volume = resample_solid(volume, resolution) if item.mesh is None else solidify(item.mesh, resolution)
        counts[f"Resampled {{}} volumes from {actual.resolution}³ to {resolution}³."] += item.mesh is None
    if views and actual.size != target.size:
        views = resize_views(views, target.size)
        counts[f"Resized the images and cameras of {{}} objects to {target.size[1]} × {target.size[0]}."] += 1
    if views and actual.kinds != target.kinds:
        views = replace(views, depth=torch.zeros_like(views.mask) if views.depth is None else None)
        if "depth" in target.kinds:
            counts["Added empty depth maps to {} objects, because the others have depth."] += 1
        else:
            counts["Dropped the depth maps of {} objects, because the others have none."] += 1
    return replace(item, volume=volume, views=views)
