"""The commands that evaluate, check, compare and verify runs."""

import sys
from json import dumps
from pathlib import Path

import u3d_pyro as u3d
from u3d_pyro.cli.options import Device, GuideFile, ModelFile, Workers
from u3d_pyro.utils import require, require_writable_output


def evaluate(
    run: Path,
    /,
    data: Path,
    split: str = "test",
    views: int | None = None,
    labelled: bool = False,
    samples: int = 19,
    particles: int = 16,
    objects: int | None = None,
    context: tuple[int, ...] = (),
    context_file: Path | None = None,
    all_views: bool = False,
    save_views: Path | None = None,
    model: ModelFile = None,
    guide: GuideFile = None,
    device: Device = "cpu",
    out: Path | None = None,
    json: bool = False,
    seed: int = 0,
    workers: Workers = None,
) -> None:
    """Score a run on held-out views or volumes.

    Args:
        run: The run directory.
        data: A dataset file.
        split: train, val or test.
        views: How many first views are the input: by default 1, or 3 for a learned camera, or 0 for volumes.
        labelled: Condition a run trained on volumes on each object's class label.
        samples: Shapes sampled per object. The energy score needs at least 2, and the coverages at least 19.
        particles: Guide samples per object for the ELBO and IWAE bound. Memory use does not depend on it.
        objects: The maximum number of objects, evenly spaced over the split.
        context: The indices of the input views, in place of --views. The published choice for SRN is 64.
        context_file: A file with a row for each object: its category, its name and those indices, as for NMR.
        all_views: Compute PSNR and SSIM on all other views, and not only on the next three.
        save_views: An output directory for the predicted and true images of those views, for metrics such as LPIPS.
        out: An output directory for scores.json and comparison.png.
        json: Print one JSON object and nothing else.
        seed: The random seed.
    """
    require(not (context and context_file), "give --context or --context-file, not both")
    if out:
        require_writable_output(out)
        is_nested = save_views and save_views.resolve().is_relative_to(out.resolve())
        require(not is_nested, f"{save_views}: must lie outside --out, which is written whole")
    loaded_run = u3d.load(run, model=model, guide=guide, device=device)
    _warn_if_unfinished(loaded_run)
    evaluation = u3d.evaluate(
        loaded_run,
        data,
        split,
        views=views,
        labelled=labelled,
        samples=samples,
        particles=particles,
        objects=objects,
        context=context or context_file,
        all_views=all_views,
        save_views=save_views,
        seed=seed,
        workers=workers,
    )
    print(dumps(evaluation.summary()) if json else u3d.describe_scores(evaluation.summary()))
    if out:
        u3d.write_evaluation(loaded_run, data, evaluation, out)


def check(
    run: Path,
    /,
    data: Path,
    out: Path,
    split: str = "test",
    objects: int = 100,
    draws: int = 39,
    held_out_views: int = 12,
    statistics: Path | None = None,
    replicates: int = 0,
    model: ModelFile = None,
    guide: GuideFile = None,
    device: Device = "cpu",
    json: bool = False,
    seed: int = 0,
    workers: Workers = None,
) -> None:
    """Sample shapes from three views, and report their accuracy and calibration on the others.

    Args:
        run: The run directory.
        data: A dataset file with at least four views per object.
        out: The output directory, for check.nc for ArviZ and report.html.
        split: train, val or test.
        objects: The maximum number of objects, evenly spaced over the split.
        draws: Posterior draws per object.
        held_out_views: The maximum number of each object's other views to score, evenly spaced.
        statistics: A Python file that defines STATISTICS, a mapping from names to functions of Views.
        replicates: The number of draws whose images are stored in check.nc.
        json: Print one JSON object and nothing else.
        seed: The random seed.
    """
    require_writable_output(out)
    loaded_run = u3d.load(run, model=model, guide=guide, device=device)
    _warn_if_unfinished(loaded_run)
    result = u3d.check(
        loaded_run,
        data,
        split,
        objects=objects,
        draws=draws,
        held_out_views=held_out_views,
        statistics=statistics,
        replicates=replicates,
        seed=seed,
        workers=workers,
    )
    u3d.write_check(result, out)
    summary = u3d.summarise_check(result)
    print(dumps(summary) if json else f"{u3d.describe_check(summary)}\n\nReport: {out / 'report.html'}")


def _warn_if_unfinished(run: "u3d.Run") -> None:
    if 0 < run.budget_fraction < 1:
        message = f"{run.name}: has spent {run.budget_fraction:.0%} of its budget, so its guide may be untrained"
        print(f"{message}; --resume continues it.", file=sys.stderr)


def compare(first: Path, second: Path, /, json: bool = False) -> None:
    """Compare two checks on held-out log score, object by object.

    Args:
        first: The output directory of one check, or its check.nc.
        second: Another check of the same objects.
        json: Print one JSON object and nothing else.
    """
    comparison = u3d.compare(first, second)
    print(dumps(comparison) if json else u3d.describe_comparison(comparison, first, second))


def verify(model: ModelFile = None, guide: GuideFile = None, preset: str = "images") -> None:
    """Test a model or guide file against the contract, at a tiny size.

    Args:
        preset: The preset that the files are for.
    """
    u3d.verify(model=model, guide=guide, preset=preset)
    print("The model and guide satisfy the contract.")
