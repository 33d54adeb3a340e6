"""Find the importable files and directories under a path, and derive their objects' names, splits and labels."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from u3d_pyro.data.dataset import SPLITS, is_dataset
from u3d_pyro.data.io import arrays, binvox, co3d, colmap, images, meshes, nmr, r2n2, srn, transforms, unposed, volumes
from u3d_pyro.data.io.mask_estimation import MASK_DIRECTORY_SUFFIX
from u3d_pyro.data.io.source import Reader, Source
from u3d_pyro.data.options import SHEET_SUFFIX
from u3d_pyro.data.splits import SPLIT_ALIASES, find_sibling_splits, parse_split, strip_split
from u3d_pyro.utils import get_natural_sort_key, normalise_file_name, require

Candidate = tuple[Path, Reader | None]
SiblingKey = tuple[tuple[str, ...], str]  # the parent's components, and "directory", "array" or "object"
SHAPE_READERS: dict[str, Reader] = {
    **dict.fromkeys(meshes.EXTENSIONS, meshes.read_mesh),
    **dict.fromkeys(arrays.EXTENSIONS, volumes.read_volumes),
    binvox.EXTENSION: binvox.read_binvox,
}
FILE_READERS: dict[str, Reader] = SHAPE_READERS | dict.fromkeys(images.EXTENSIONS, unposed.read_unposed)
SCENE_READERS: dict[Callable[[Path], object], Reader] = {
    r2n2.find_metadata: r2n2.read_r2n2,
    srn.is_srn_object: srn.read_srn,
    nmr.is_nmr_object: nmr.read_nmr,
    co3d.is_co3d_sequence: co3d.read_co3d,
    colmap.find_models: colmap.read_colmap,
}
SUPPORTED_FORMATS = (
    f"posed images (transforms.json, COLMAP, 3D-R2N2, SRN, NMR, CO3D), or {', '.join(FILE_READERS)} files"
)
# A dataset contains one category of object: the first of these that is present.
CATEGORIES = SCENES, SHAPES, IMAGES, UNSUPPORTED = "posed images", "meshes and volumes", "images", "unsupported files"
MAX_LISTED_FILES = 5
EXPORTED_FILE_NAMES = "physics.json", "samples.npy"
# The files of a category that the readers of CO3D and NMR open themselves.
METADATA_NAME = re.compile(r"frame_annotations\.jgz|set_lists(\.json)?|softras_\w+\.lst")


def find_sources(
    path: Path, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> tuple[list[Source], list[str]]:
    """Return the sources under `path`, with the training split first, and warnings about everything skipped."""
    require(path.exists(), f"{path}: no such file or directory")
    if reader := _get_scene_reader(path) if path.is_dir() else _get_file_reader(path):
        require(not (include or exclude), f"{path}: is one file or object; --include and --exclude apply to a tree")
        nested = sorted(file.parent for file in path.glob("*/transforms*.json")) if path.is_dir() else []
        name = normalise_file_name(_get_object_name(path, reader))
        is_array_file = reader is volumes.read_volumes and not is_dataset(path)
        split = find_sibling_splits([name], is_container=is_array_file).get(name)
        source = Source(_bind_mask(reader, path, images.PathResolver()), path, name, split)
        return [source], [f"Skipped {directory}: its parent directory is an object" for directory in nested]
    require(path.is_dir(), f"{path}: has an unsupported format; expected {SUPPORTED_FORMATS}")
    candidates: dict[str, list[Candidate]] = {category: [] for category in CATEGORIES}
    warnings: list[str] = []
    found = list(_walk_directory(path, {path.resolve()}, warnings))
    kept = _filter_candidates(path, [file for _, file, _ in found], include, exclude, warnings)
    kept -= _find_outputs({file for category, file, _ in found if file in kept and category != UNSUPPORTED}, warnings)
    kept -= _find_voxelisations(kept, warnings)
    for category, file, reader in found:
        if file in kept:
            candidates[category].append((file, reader))
    selected = next((category for category in (SCENES, SHAPES, IMAGES) if candidates[category]), "")
    require(selected, ". ".join([f"{path}: contains nothing to import; expected {SUPPORTED_FORMATS}", *warnings]))
    for category, files in candidates.items():
        if files and category != selected:
            names = [str(file) for file, _ in files[:MAX_LISTED_FILES]] + ["..."] * (len(files) > MAX_LISTED_FILES)
            exception = ", except as textures" * ((category, selected) == (IMAGES, SHAPES))
            warnings.append(f"Skipped {len(files)} {category} next to the {selected}{exception}: {', '.join(names)}")
    # Filtered files still count as siblings, so that a pattern cannot change a split.
    splits = _find_path_splits(path, [(file, reader) for kind, file, reader in found if kind == selected], warnings)
    sources = _create_sources(path, candidates[selected], splits)
    return sorted(sources, key=lambda source: SPLITS.index(source.split or "train")), warnings


def _find_outputs(files: set[Path], warnings: list[str]) -> set[Path]:
    """Return the datasets, contact sheets and exported shapes among `files`, unless there is nothing else."""
    parents = {file.parent for file in files}
    directories = {parent for parent in parents if all((parent / name).exists() for name in EXPORTED_FILE_NAMES)}
    outputs = {file for file in files if file.parent in directories or file.name.endswith(SHEET_SUFFIX)}
    datasets = {file for file in files if file.suffix.lower() in arrays.HDF5_EXTENSIONS and is_dataset(file)}
    if files - outputs - datasets:  # Otherwise the datasets are the input.
        outputs |= datasets
    if not outputs or outputs == files:
        return set()
    warnings.append(f"Skipped {len(outputs)} files that u3d wrote, such as {min(outputs)}")
    return outputs


def _find_voxelisations(files: set[Path], warnings: list[str]) -> set[Path]:
    """Return ShapeNet's voxelisations of the meshes among `files`."""
    mesh_stems = {file.with_suffix("") for file in files if file.suffix.lower() in meshes.EXTENSIONS}
    voxel_files = (file for file in files if file.name.endswith((".solid.binvox", ".surface.binvox")))
    copies = {file for file in voxel_files if file.with_suffix("").with_suffix("") in mesh_stems}
    warnings += [f"Skipped {len(copies)} .solid.binvox and .surface.binvox files next to their meshes"] * bool(copies)
    return copies


def _get_file_reader(path: Path) -> Reader | None:
    extension = path.suffix.lower()
    if extension == ".json":
        return transforms.read_transforms
    if path.name == r2n2.METADATA_FILE:
        return r2n2.read_r2n2
    if path.stem in colmap.MODEL_FILE_STEMS and extension in (".bin", ".txt"):
        return colmap.read_colmap
    return FILE_READERS.get(extension)


def _get_scene_reader(directory: Path) -> Reader | None:
    if any(map(transforms.FILE_NAME_PATTERN.fullmatch, os.listdir(directory))):  # noqa: PTH208
        return transforms.read_transforms
    return next((reader for is_scene, reader in SCENE_READERS.items() if is_scene(directory)), None)


def _get_object_name(path: Path, reader: Reader) -> str:
    if reader is colmap.read_colmap:
        return colmap.find_project_directory(path).resolve().name
    if path.is_file() and reader not in (transforms.read_transforms, r2n2.read_r2n2):
        return path.stem
    directory = (path if path.is_dir() else path.parent).resolve()
    return (directory.parent if directory.name == "rendering" else directory).name


def _bind_mask(reader: Reader, path: Path, resolver: images.PathResolver) -> Reader:
    mask = unposed.find_mask(path, resolver) if reader is unposed.read_unposed else None
    return partial(unposed.read_unposed, mask=mask) if mask else reader


def _walk_directory(
    directory: Path, ancestors: set[Path], warnings: list[str]
) -> Iterator[tuple[str, Path, Reader | None]]:
    """Yield the category, path and reader of each file or scene directory, but no hidden or auxiliary file."""
    entries = sorted(os.scandir(directory), key=lambda entry: get_natural_sort_key(entry.name))
    image_stems = {entry.name.rpartition(".")[0] for entry in entries if entry.name.lower().endswith(images.EXTENSIONS)}
    has_images = image_stems or any(entry.name.lower() == "images" for entry in entries)
    has_gltf = any(entry.name.lower().endswith(".gltf") for entry in entries)
    auxiliary_suffixes = MASK_DIRECTORY_SUFFIX, ".mtl", *[".bin"] * has_gltf
    for entry in entries:
        path = Path(entry)
        is_mask_directory = has_images and entry.name.lower() in images.MASK_DIRECTORIES and entry.is_dir()
        if entry.name.startswith((".", "__MACOSX")) or (
            is_mask_directory and any(file.suffix.lower() in images.EXTENSIONS for file in path.iterdir())
        ):
            continue
        is_mask_file = path.stem.endswith("_mask") and path.stem.removesuffix("_mask") in image_stems
        if is_mask_file or path.suffix.lower() in auxiliary_suffixes or METADATA_NAME.fullmatch(entry.name):
            continue
        if not entry.is_dir():
            reader = FILE_READERS.get(path.suffix.lower())
            yield IMAGES if reader is unposed.read_unposed else SHAPES if reader else UNSUPPORTED, path, reader
        elif not os.access(path, os.R_OK | os.X_OK) or path.resolve() in ancestors:
            warnings.append(f"Skipped {path}: it is not readable, or is a link to an ancestor directory")
        elif reader := _get_scene_reader(path):
            yield SCENES, path, reader
        else:
            if not any(path.iterdir()):
                warnings.append(f"Skipped {path}: it is empty")
            yield from _walk_directory(path, ancestors | {path.resolve()}, warnings)


def _filter_candidates(
    root: Path, files: Collection[Path], include: Sequence[str], exclude: Sequence[str], warnings: list[str]
) -> set[Path]:
    """Return the files that match a pattern of `include`, if it has any, and none of `exclude`."""
    matches = {
        pattern: {file for file in files if _match_pattern(file.relative_to(root), pattern)}
        for pattern in (*include, *exclude)
    }
    warnings += [f"The pattern {pattern!r} matches nothing in {root}" for pattern in matches if not matches[pattern]]
    kept = set[Path]().union(*(matches[pattern] for pattern in include)) if include else set(files)
    kept = kept.difference(*(matches[pattern] for pattern in exclude))
    if len(kept) < len(files):
        warnings.append(f"Skipped {len(files) - len(kept)} of {len(files)} files by --include and --exclude")
    return kept


def _match_pattern(path: Path, pattern: str) -> bool:
    """Test whether a glob matches consecutive components of `path`, ignoring case."""
    path, pattern = Path(normalise_file_name(str(path)).lower()), normalise_file_name(pattern).lower()
    # Before Python 3.13, `Path.match` reads `**` as `*`.
    expansions = {pattern.replace("**/", "*/" * depth) or "*" for depth in range(len(path.parts))}
    return any(prefix.match(expansion) for prefix in (path, *path.parents[:-1]) for expansion in expansions)


def _get_parts(root: Path, file: Path, reader: Reader | None) -> tuple[str, ...]:
    """Return the components of a path below `root`, without the file extension."""
    *directories, basename = (normalise_file_name(part) for part in file.parts[len(root.parts) :])
    return *directories, basename.rpartition(".")[0] if reader in FILE_READERS.values() else basename


def _find_path_splits(root: Path, files: Sequence[Candidate], warnings: list[str]) -> dict[Path, tuple[str, int]]:
    """Return the split of each file whose path names one, and the index of the component that does."""
    components: dict[Path, list[tuple[SiblingKey, str]]] = {}
    siblings = defaultdict[SiblingKey, set[str]](set)
    for file, reader in files:
        parts = _get_parts(root, file, reader)
        kinds = ["directory"] * (len(parts) - 1) + ["array" if reader is volumes.read_volumes else "object"]
        components[file] = [((parts[:index], kind), parts[index]) for index, kind in enumerate(kinds)]
        for key, name in components[file]:
            siblings[key].add(name)
    splits = {}
    for (parent, kind), names in siblings.items():
        splits[parent, kind] = find_sibling_splits(names, is_container=kind != "object", is_array_file=kind == "array")
        warnings += [
            f"{root.joinpath(*parent, name)}: is not a split, because its sibling directories are not"
            for name in sorted(names - splits[parent, kind].keys())
            if kind == "directory" and SPLIT_ALIASES.get(name.lower(), "train") != "train"
        ]
    result = {}
    for file, pairs in components.items():
        if named := [(splits[key][name], index) for index, (key, name) in enumerate(pairs) if name in splits[key]]:
            # `test/train/` is a class of test objects.
            result[file] = max(named, key=lambda pair: SPLITS.index(pair[0]))
    return result


def _create_sources(root: Path, files: Sequence[Candidate], splits: dict[Path, tuple[str, int]]) -> Iterator[Source]:
    """Give each object its shortest unique name. Its label is the first directory that does not name its split."""
    name_options, labels, resolver = [], [], images.PathResolver()
    for file, reader in files:
        parts, (split, index), subject = list(_get_parts(root, file, reader)), splits.get(file, ("train", None)), ""
        if index is not None and (index < len(parts) - 1 or parts[index].lower() in SPLIT_ALIASES):
            subject = strip_split(parts.pop(index))  # `chairs_test/` has the label `chairs`.
        parts = parts or [normalise_file_name(root.resolve().name)]
        path = normalise_file_name(file.relative_to(root).as_posix())
        name_options.append([parts[-1], "_".join(parts), "_".join([split, *parts]), path])
        label = parts[0] if len(parts) > 1 else "" if subject.isdigit() else subject
        labels.append("" if label.lower() == "images" else label)
    name_counts = Counter(name.casefold() for names in name_options for name in set(names))
    # Directories that contain one object each are not classes.
    first = files[0][0]
    has_labels = len(set(labels)) < len(labels) or (first in splits and parse_split(first.parent.name))
    for (file, reader), names, label in zip(files, name_options, labels, strict=True):
        assert reader
        name = next((name for name in names if name_counts[name.casefold()] == 1), names[-1])
        named_split = splits[file][0] if file in splits else None
        yield Source(_bind_mask(reader, file, resolver), file, name, named_split, label if has_labels else "")
