"""The `u3d train` commands, whose flags come from the preset's config and from a variant file's."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import u3d_pyro as u3d
from u3d_pyro.cli.options import GuideFile, ModelFile
from u3d_pyro.presets.base import Preset
from u3d_pyro.presets.hyperparameters import extend_for_files
from u3d_pyro.presets.variants import read_variants
from u3d_pyro.utils import require


def create_train_command(preset: type[Preset], arguments: Sequence[str] = ()) -> Callable[..., None]:
    """The command for `preset`, with the flags of any variant files that its command-line `arguments` name."""
    # A flag that is given its default value is still an override.
    flags = [word[2:].partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--")]
    explicit_names = {*flags, *(flag.removeprefix("no_") for flag in flags)}

    def train(
        data: Path,
        out: Path,
        settings: Preset,
        config: Path | None = None,
        model: ModelFile = None,
        guide: GuideFile = None,
        frozen: Path | None = None,
        init_from: Path | None = None,
        resume: bool = False,
    ) -> None:
        """

        Args:
            data: A dataset file.
            out: The run's directory. An existing run is never overwritten.
            config: A YAML or JSON file of these settings, or a run whose settings to use. Flags override it.
            frozen: An earlier run. Its model stays fixed, and only a new guide is trained.
            init_from: An earlier run to fine-tune. It gives the initial weights and the networks' sizes.
            resume: Continue the run in that directory, with the settings and budget that it began with.
        """
        from u3d_pyro.runs.config_file import read_settings
        from u3d_pyro.runs.creation import require_same_defaults, resolve_preset
        from u3d_pyro.training.distributed import DistributedContext

        overrides = {name: value for name, value in asdict(settings).items() if name in explicit_names}
        if config:
            settings = u3d.read_config(config, type(settings), **overrides)
            overrides = {name: getattr(settings, name) for name in [*read_settings(config, type(settings)), *overrides]}
        if not resume and (source := frozen or init_from):
            require_same_defaults(source, overrides, variants)
        stored = u3d.load(out, model=model, guide=guide).config if resume else None
        if stored.single_object if stored else not (model or guide or frozen or init_from):
            settings = resolve_preset(settings, u3d.Dataset(data), overrides)
        if stored and stored.name == settings.name:
            settings = replace(stored, **overrides)
        sources = {"model": model, "guide": guide, "frozen": frozen, "init_from": None if resume else init_from}
        progress = u3d.train(data, out, settings, resume=resume, **sources).progress  # type: ignore[arg-type]
        if (DistributedContext.from_environment() or DistributedContext()).rank == 0:
            skipped = f", {progress.skipped} skipped for gradients that were not finite" if progress.skipped else ""
            print(f"{out}: {progress.steps} steps in {progress.seconds / 60:.1f} minutes{skipped}")

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for role in ("model", "guide"):
        parser.add_argument(f"--{role}", nargs="?")
    variants = read_variants(**vars(parser.parse_known_args(arguments)[0]))
    config_class = extend_for_files(preset, variants)
    clashes = train.__annotations__.keys() & config_class.__dataclass_fields__
    require(not clashes, f"the hyperparameter {', '.join(clashes)} has the name of a flag of `u3d train`; rename it")
    # tyro derives the flags and the help from these two.
    train.__annotations__["settings"] = config_class
    train.__doc__ = f"{preset.__doc__}{train.__doc__}"
    return train
