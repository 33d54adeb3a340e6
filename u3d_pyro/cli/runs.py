"""The demo, and the commands that sample shapes from a run."""

import itertools
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import u3d_pyro as u3d
from u3d_pyro.cli.options import Device, Formats, GuideFile, ModelFile, Objects, Split
from u3d_pyro.data.options import ImportOptions, MaskColour, Placement
from u3d_pyro.exporters.formats import FORMATS
from u3d_pyro.utils import require


def demo(
    out: Path | None = None,
    minutes: float | None = None,
    objects: int = 1000,
    steps: int | None = None,
    device: Device = "auto",
) -> None:
    """Generate images, train on them with no 3D, and show the shapes.

    Args:
        out: The run's directory; by default the first free one of runs/demo, runs/demo-2, ...
        minutes: A budget in time, instead of steps.
        objects: Pieces of furniture to generate.
        steps: Training steps; by default 1,500.
    """
    names = (Path("runs", f"demo-{number}" if number > 1 else "demo") for number in itertools.count(1))
    out = out or next(name for name in names if not name.exists())
    summary = u3d.run_demo(out, minutes, objects, steps, device).summary()
    print(u3d.describe_scores(summary))
    print(f"\nIoU from one image of a new object: {summary['iou']:.3f}\nFigure: {out / 'demo.png'}")


def reconstruct(
    run: Path,
    input: Path,
    /,
    out: Path,
    placement: Placement,
    samples: int = 8,
    refine: int = 0,
    azimuth: float | None = None,
    elevation: float | None = None,
    angle_error: float = 10.0,
    mask: Path | None = None,
    masks: MaskColour = "auto",
    depth_scale: float | None = None,
    views: int | None = None,
    split: Split = None,
    objects: Objects = None,
    formats: Formats = FORMATS,
    model: ModelFile = None,
    guide: GuideFile = None,
    device: Device = "cpu",
    seed: int = 0,
) -> None:
    """Infer shapes, their uncertainty and new views from images.

    Args:
        run: The run's directory, or pretrained.
        input: One photo, an object's directory, a directory of photos or of objects, or a dataset file.
        out: The output directory, with a subdirectory for each object.
        samples: Shapes sampled for each object.
        refine: Steps of SVI that fit each object's latents to its views; try 40. It needs accurate poses.
        azimuth: For one image: the camera's rough angle from +x towards +y, in degrees; by default it is inferred.
        elevation: For one image: its rough angle above the horizon.
        angle_error: The standard deviation of those angles in degrees; 0 if they are exact.
        mask: For one image with no transparency: an image that is white on the object; by default it is estimated.
        masks: For posed images: the object's colour in the masks. It is checked against the cameras only if `auto`.
        depth_scale: For posed images: the depth of one unit in a depth file; by default what the files state.
        views: Use only this many of each object's first views.
        seed: The random seed.
    """
    loaded = u3d.load(run, model=model, guide=guide, device=device)
    items: Iterable[u3d.Item]
    if u3d.is_picture(input):
        ImportOptions(**asdict(placement), masks=masks, depth_scale=depth_scale).require_photo_options(input)
        items = [u3d.read_picture(input, loaded.domain, azimuth, elevation, mask=mask, angle_error=angle_error)]
    else:
        require(
            (azimuth, elevation, mask) == (None,) * 3, f"{input}: --azimuth, --elevation and --mask are for one image"
        )
        items = u3d.read_objects(
            input,
            loaded.domain,
            split=split,
            objects=objects,
            placement=placement,
            masks=masks,
            depth_scale=depth_scale,
        )
    directories = u3d.write_reconstructions(
        loaded, items, out, views=views, samples=samples, refine=refine, formats=formats, seed=seed
    )
    print(u3d.describe_folders(directories))


def sample(
    run: Path,
    /,
    out: Path,
    samples: int = 16,
    label: str | None = None,
    rounds: int | None = None,
    formats: Formats = FORMATS,
    model: ModelFile = None,
    guide: GuideFile = None,
    device: Device = "cpu",
    seed: int = 0,
) -> None:
    """Sample shapes with no input.

    Args:
        run: The run's directory.
        out: The output directory.
        samples: The number of shapes.
        label: Sample shapes of this class. It needs a run that learned from labelled volumes.
        rounds: Iterations of a Gibbs chain for images, or of rejection sampling for volumes; by default 3.
        seed: The random seed.
    """
    loaded = u3d.load(run, model=model, guide=guide, device=device)
    u3d.write_samples(loaded, out, samples=samples, label=label, rounds=rounds, formats=formats, seed=seed)
    print(f"Wrote {samples} shapes; see {out / 'samples.png'}")
