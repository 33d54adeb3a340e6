"""A run that is ready to train: a new one, a new guide for a trained model, or one to resume."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, fields, replace
from typing import Any

from u3d_pyro.data.dataset import Dataset
from u3d_pyro.data.domain import Domain
from u3d_pyro.data.samplers.factory import create_sampler
from u3d_pyro.presets.base import Preset
from u3d_pyro.presets.build import extend_config
from u3d_pyro.presets.hyperparameters import (
    add_missing_fields,
    extend_for_files,
    get_base_preset,
    get_default_config_class,
)
from u3d_pyro.presets.registry import DEFAULT_PRESET, PRESETS
from u3d_pyro.presets.settings import RuntimeSettings
from u3d_pyro.presets.variants import VariantArgument, Variants, describe_variants, read_variants
from u3d_pyro.programs.parameters import evaluation_mode
from u3d_pyro.runs.checkpoint import read_checkpoint, read_matching_weights
from u3d_pyro.runs.description import Description, locate_run, require_serialisable
from u3d_pyro.runs.run import Run
from u3d_pyro.runs.training_objects import TrainingObjects
from u3d_pyro.runs.validation import check_backward_pass, check_model_guide_match, check_representation
from u3d_pyro.utils import InputError, PathLike, console, require


def create_run(
    data: PathLike | Dataset,
    config: Preset | None = None,
    *,
    model: VariantArgument = None,
    guide: VariantArgument = None,
    frozen: PathLike | None = None,
    init_from: PathLike | None = None,
) -> Run:
    """Create an untrained run, to train in any loop and then `save`. Nothing is written.

    Args:
        data: The training dataset, or its file. It determines which kinds of image the model reads.
        config: The preset and its settings; by default `images`. A subclass may add hyperparameters.
        model: A file that defines `Model(config, modalities)`, or such a class, in place of the preset's.
        guide: A file that defines `Guide(model, config, modalities)`, or such a class.
        frozen: The directory of an earlier run, whose trained model the new run takes. Only `train` keeps it fixed.
        init_from: The directory of an earlier run to fine-tune. It gives the initial weights and the networks' sizes.

    Returns:
        The run, on the CPU.

    Raises:
        InputError: If the model and guide do not match, or the canvas is not what its representation says.
    """
    dataset, variants = Dataset(data), read_variants(model, guide)
    frozen, init_from = frozen and locate_run(frozen), init_from and locate_run(init_from)
    config = extend_config(config or create_default_config(init_from, variants), variants)
    require_serialisable(config)
    require(not (frozen and init_from), "give frozen to train only a new guide, or init_from to train all weights")
    if not (frozen or init_from or variants):
        config = resolve_preset(config, dataset)
    if config.single_object:
        count = len(dataset.split("train"))
        require(count == 1, f"{dataset.path}: has {count} training objects, and the preset {config.name} learns one")
        require(not ("guide" in variants or frozen), f"the preset {config.name} has no guide to swap or train")
    if init_from:
        run = _create_from_earlier_run(init_from, dataset, config, variants)
    elif frozen is None:
        run = Run.initialise(config, Domain.from_dataset(dataset, config), variants)
        run.training_objects = TrainingObjects(is_complete=True).add(dataset)
    else:
        run = _create_with_trained_model(frozen, dataset, config, variants)
    batch = create_sampler(dataset, "train", run.config, run.domain)[0]
    with evaluation_mode(run.networks):  # The checks must not change running statistics.
        check_representation(run.model, batch, describe_variants(variants))
        check_model_guide_match(run.model, run.guide, batch, describe_variants(variants))
        if variants:
            check_backward_pass(run.model, run.guide, batch)
    return run


def create_default_config(init_from: PathLike | None, variants: Variants) -> Preset:
    """The config for a caller that gives none: that of `images`, or of the preset of the run to fine-tune."""
    preset = PRESETS[Description.read(locate_run(init_from)).preset] if init_from else DEFAULT_PRESET
    return get_default_config_class(preset, variants)()


def resolve_preset(config: Preset, dataset: Dataset, overrides: Mapping[str, Any] | None = None) -> Preset:
    """The config that suits `dataset`. Another preset takes only `overrides`: by default, the non-default fields."""
    overrides = config.get_overrides() if overrides is None else overrides
    resolved = config.resolve_preset(len(dataset.split("train")), overrides)
    if resolved is not config:
        console.print(f"{dataset.path} has one training object, so the preset is {resolved.name}.")
    return resolved


def resume_run(run: Run, dataset: Dataset, config: Preset | None, is_fine_tuned: bool = False) -> Run:
    """Check that `dataset` and `config` are those that a loaded run began with, and apply the runtime settings."""
    require(dataset.fingerprint == run.domain.fingerprint, f"{dataset.path}: not the data that {run.name} began with")
    run.training_objects = run.training_objects.recover(dataset, run.domain.fingerprint, run.frozen)
    if config is None:
        return run
    config = extend_config(resolve_preset(config, dataset) if run.config.single_object else config, run.variants)
    _require_same_preset(config, run.config, run.name)
    if run.frozen:
        config = _inherit_model_fields(config, run.config, run.variants, run.name)
    elif is_fine_tuned:
        config = _create_fine_tuning_config(config, run.config, run.domain, run.variants, run.name)
    runtime = {field.name: getattr(config, field.name) for field in fields(RuntimeSettings)}
    for name, value in asdict(config).items():
        stored = getattr(run.config, name, None)
        require(
            value == stored or name in runtime,
            f"{run.name}: began with {name} = {stored}, which resuming cannot change to {value}; see --init-from",
        )
    run.config = replace(run.config, **runtime)
    return run


def _create_with_trained_model(source: PathLike, dataset: Dataset, config: Preset, variants: Variants) -> Run:
    description = Description.read(source)
    model_variant = description.match_variants(source, variants, ("model",))
    stored, domain = description.create_config(model_variant), description.domain
    _require_same_preset(config, stored, source)
    if domain.resolution:
        dataset.require_volumes()
        domain.require_volumes(dataset.resolution, dataset.path)
    if domain.size[0]:
        dataset.require_views()
        item = dataset.item(dataset.split("train")[0])
        assert item.views
        domain.admit(item.views, item.source)
    require(not 0 < domain.colours < dataset.colours, f"{dataset.path}: is in colour, and {source} was trained on grey")
    config = _inherit_model_fields(config, stored, variants, source)
    run = Run.initialise(
        config, replace(domain, fingerprint=dataset.fingerprint), variants | model_variant, frozen=True
    )
    require(run.model.core.latents, f"{source}: has no latents, so there is no guide to train")
    read_checkpoint(source, **{name: network for name, network in run.networks.items() if name != "guide"})
    inherited = TrainingObjects.read(source).recover(dataset, domain.fingerprint, description.frozen)
    run.training_objects = inherited.add(dataset)
    return run


def _create_from_earlier_run(source: PathLike, dataset: Dataset, config: Preset, variants: Variants) -> Run:
    """A run with the weights of `source`. Another model takes those that match, and another guide none."""
    description = Description.read(source)
    model_variant: Variants = {}
    with suppress(InputError) if "model" in variants else nullcontext():
        model_variant = description.match_variants(source, variants, ("model",))
    stored = description.create_config(model_variant)
    _require_same_preset(config, stored, source)
    config = _create_fine_tuning_config(config, stored, description.domain, variants, source)
    domain = _create_fine_tuning_domain(dataset, config, description.domain, source)
    run = Run.initialise(config, domain, variants | model_variant)
    networks = dict(run.networks)
    try:
        description.match_variants(source, variants, ("guide",))
    except InputError:
        del networks["guide"]
        console.print(f"{source} was trained with another guide, so this one starts untrained.")
    skipped = "camera_noise.", "camera_reader."  # They describe one dataset's cameras.
    if names := read_matching_weights(source, skipped, **networks):
        console.print(f"{source} lacks {len(names)} tensors, which start untrained, such as {', '.join(names[:3])}.")
    inherited = TrainingObjects.read(source).recover(dataset, description.domain.fingerprint, description.frozen)
    run.training_objects = inherited.add(dataset)
    return run


def _create_fine_tuning_domain(dataset: Dataset, config: Preset, earlier: Domain, source: PathLike) -> Domain:
    """The domain of `dataset`, with the properties of `earlier` that the weights depend on."""
    domain = Domain.from_dataset(dataset, config)
    unknown = ", ".join(sorted(set(domain.labels) - set(earlier.labels)))
    require(not unknown, f"{dataset.path}: has labels that {source} was not trained with: {unknown}")
    if domain.smooth and not earlier.smooth:
        console.print(f"{source} has voxel surfaces, which fine-tuning keeps; a new run would have smooth ones.")
    earlier = replace(earlier, camera_errors=domain.camera_errors * earlier.smooth)
    inherited_names = ["labels", "smooth", "camera_errors", "estimates_poses", *["colours"] * (domain.colours == 1)]
    domain = replace(domain, **{name: getattr(earlier, name) for name in inherited_names})
    for name, expected in asdict(earlier.modalities).items():
        actual = getattr(domain.modalities, name)
        require(actual == expected, f"{dataset.path}: has {name} = {actual}, and {source} was trained with {expected}")
    return domain


def require_same_defaults(source: PathLike, settings: Mapping[str, Any], variants: Variants) -> None:
    """Refuse default values in `settings` that contradict the run `source`. In a config, they look unset."""
    stored = Description.read(locate_run(source))
    defaults = _extend_for_role(PRESETS[stored.preset], variants, "model")()
    for name in defaults.get_model_fields():
        is_given = name in settings.keys() & stored.config.keys() and settings[name] == getattr(defaults, name)
        if is_given and name not in ("context_views", "depth", "colour"):  # Fine-tuning stores other values of these.
            _require_unchanged(name, stored.config[name], settings[name], source)


def _extend_for_role(preset: type[Preset], variants: Variants, role: str) -> type[Preset]:
    return extend_for_files(preset, {role: variants[role]} if role in variants else {})


def _require_unchanged(name: str, stored: object, value: object, source: PathLike) -> None:
    require(value == stored, f"{source}: has {name} = {stored}, which a trained model cannot change to {value}")


def _create_fine_tuning_config(
    config: Preset, stored: Preset, domain: Domain, variants: Variants, source: PathLike
) -> Preset:
    """`config` with the sizes of `stored`, the image kinds of `domain`, and by default no delay of the guide."""
    overrides = config.get_overrides()
    context_views = overrides.get("context_views", stored.context_views)  # No weight's shape depends on it.
    kinds = {"depth": domain.depth, "colour": bool(domain.colours)}
    inherited = _inherit_model_fields(config, replace(stored, context_views=context_views, **kinds), variants, source)  # type: ignore[arg-type]
    return replace(inherited, guide_delay=config.guide_delay or 0.0)


def _inherit_model_fields(config: Preset, stored: Preset, variants: Variants, source: PathLike) -> Preset:
    """`config`, with every field that the trained model depends on taken from `stored`."""
    preset = get_base_preset(type(config))
    with_model, with_guide = (
        _extend_for_role(preset, variants, role).__dataclass_fields__.keys() for role in ("model", "guide")
    )
    inherited = {
        name: getattr(stored, name) for name in stored.get_model_fields() if name not in with_guide - with_model
    }
    for name, value in config.get_overrides().items():
        _require_unchanged(name, inherited.get(name, value), value, source)
    return add_missing_fields(type(config), inherited)(**asdict(config) | inherited)


def _require_same_preset(config: Preset, stored: Preset, source: PathLike) -> None:
    expected, actual = (get_base_preset(type(each)).name for each in (stored, config))
    require(actual == expected, f"{source}: is a run of the preset {expected}, not of {actual}")
