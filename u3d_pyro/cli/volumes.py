"""The commands that use a run trained on volumes."""

from pathlib import Path
from typing import Annotated, Literal

import tyro

import u3d_pyro as u3d
from u3d_pyro.cli.options import Device, Formats, GuideFile, ModelFile, Objects, Split
from u3d_pyro.data.options import Placement
from u3d_pyro.exporters.formats import FORMATS

Volumes = Annotated[Path, tyro.conf.arg(help="Volumes or meshes, in any form that `data import` reads.")]


def complete(
    run: Path,
    input: Volumes,
    /,
    out: Path,
    placement: Placement,
    missing: str,
    method: Literal["condition", "chain"] = "condition",
    rounds: int = 100,
    samples: int = 8,
    formats: Formats = FORMATS,
    split: Split = None,
    objects: Objects = None,
    model: ModelFile = None,
    guide: GuideFile = None,
    device: Device = "cpu",
    seed: int = 0,
) -> None:
    """Sample completions of volumes with missing voxels.

    Args:
        run: The run directory.
        out: The output directory, with one subdirectory per object.
        missing: A half of the cube, whose z is up (low-x, high-x, ... high-z), or a .npy that is 1 at missing voxels.
        method: Pass the known voxels to the model as its context, or run the paper's Markov chain.
        rounds: Iterations of the Markov chain.
        samples: Shapes sampled per object.
        seed: The random seed.
    """
    loaded_run = u3d.load(run, model=model, guide=guide, device=device)
    mask = u3d.read_missing(missing, loaded_run.domain, placement)
    items = u3d.read_objects(input, loaded_run.domain, split=split, objects=objects, missing=mask, placement=placement)
    directories = u3d.write_completions(
        loaded_run, items, mask, out, samples=samples, method=method, rounds=rounds, formats=formats, seed=seed
    )
    print(f"Missing: {missing}. {u3d.describe_folders(directories)}")


def denoise(
    run: Path,
    input: Volumes,
    /,
    out: Path,
    placement: Placement,
    flip: float | None = None,
    samples: int = 8,
    formats: Formats = FORMATS,
    split: Split = None,
    objects: Objects = None,
    model: ModelFile = None,
    guide: GuideFile = None,
    device: Device = "cpu",
    seed: int = 0,
) -> None:
    """Restore volumes in which noise has inverted some voxels.

    Args:
        run: The run directory.
        out: The output directory, with one subdirectory per object.
        flip: The probability that a voxel was inverted. By default it is estimated per object.
        samples: Shapes sampled per object.
        seed: The random seed.
    """
    loaded_run = u3d.load(run, model=model, guide=guide, device=device)
    items = u3d.read_objects(input, loaded_run.domain, split=split, objects=objects, placement=placement)
    directories = u3d.write_denoised(loaded_run, items, out, samples=samples, flip=flip, formats=formats, seed=seed)
    print(u3d.describe_folders(directories))


def compress(
    run: Path,
    input: Volumes,
    /,
    out: Path,
    placement: Placement,
    split: Split = None,
    objects: Objects = None,
    model: ModelFile = None,
    guide: GuideFile = None,
) -> None:
    """Compress volumes losslessly. Names and labels are not kept.

    Args:
        run: The directory of a volumes-codec run. Keep it: nothing else can decompress the file.
        out: The .u3z file to write.
    """
    loaded_run = u3d.load(run, model=model, guide=guide)
    items = u3d.read_objects(input, loaded_run.domain, split=split, objects=objects, exactly=True, placement=placement)
    count = u3d.compress(loaded_run, items, out)
    size = out.stat().st_size
    print(f"{out}: {count} volumes in {size} bytes, {size / count:.1f} each")


def decompress(run: Path, file: Path, /, out: Path, model: ModelFile = None, guide: GuideFile = None) -> None:
    """Restore compressed volumes exactly.

    Args:
        run: The run that compressed them.
        file: The .u3z file.
        out: The .npy file to write: [objects, x, y, z], or [x, y, z] for one.
    """
    print(f"{out}: {u3d.decompress(u3d.load(run, model=model, guide=guide), file, out)} volumes")
