"""A model and a guide, from a preset's parts or from a variant."""

import importlib
from dataclasses import asdict
from typing import Any, Protocol, cast

from u3d_pyro.guide import Guide
from u3d_pyro.interfaces import ObservationReader, Parts
from u3d_pyro.model import Model
from u3d_pyro.nn.core import Core
from u3d_pyro.presets.base import ImagePreset, Preset
from u3d_pyro.presets.hyperparameters import extend_for_files
from u3d_pyro.presets.images.pose_estimator import PoseEstimator
from u3d_pyro.presets.mesh.guide import PoseGuide
from u3d_pyro.presets.variants import FileVariant, VariantArgument, Variants, read_variants
from u3d_pyro.representations.base import Representation
from u3d_pyro.structures import Modalities
from u3d_pyro.utils import fork_seeded_rng, require


class BuildModule(Protocol):
    """What the `build_module` of a preset defines."""

    def build_parts(self, config: Preset, modalities: Modalities) -> Parts: ...
    def build_representation(self, config: Preset) -> Representation: ...
    def build_guide_reader(self, core: Core, config: Preset, modalities: Modalities) -> ObservationReader: ...


def default_parts(config: Preset, modalities: Modalities) -> Parts:
    """Build the untrained parts of a preset's model.

    Args:
        config: The preset and its sizes.
        modalities: What the data has.

    Returns:
        The keyword arguments of `Model`, as a dict.
    """
    module = _import_build_module(config, modalities)
    parts = module.build_parts(config, modalities)
    parts.setdefault("representation", module.build_representation(config)).is_smooth = modalities.smooth
    return parts


def default_reader(core: Core, config: Preset, modalities: Modalities) -> ObservationReader[Any, Any]:
    """Build the untrained reader of a preset's guide.

    Args:
        core: The model's `core`, which gives the sizes of the latents.
        config: The preset and its sizes.
        modalities: What the data has.

    Returns:
        The `reader` argument of `Guide`.
    """
    return _import_build_module(config, modalities).build_guide_reader(core, config, modalities)


def build(
    config: Preset, modalities: Modalities, *, model: VariantArgument = None, guide: VariantArgument = None
) -> tuple[Model, Guide]:
    """Build an untrained model and guide. `create_run` does the same for a dataset, and its result can be saved.

    Args:
        config: The preset and its sizes. Its `seed` determines the weights.
        modalities: What the data has.
        model: A file that defines `Model(config, modalities)`, or such a class, in place of the preset's.
        guide: A file that defines `Guide(model, config, modalities)`, or such a class.

    Returns:
        The model and its guide, on the CPU.
    """
    variants = read_variants(model, guide)
    return build_programs(extend_config(config, variants), modalities, variants)


def extend_config(config: Preset, variants: Variants) -> Preset:
    """`config` as an instance of the variant files' own `Config`, if they have one, with all its values."""
    config_class = extend_for_files(type(config), variants)
    return config if config_class is type(config) else config_class(**asdict(config))


def build_programs(config: Preset, modalities: Modalities, variants: Variants) -> tuple[Model, Guide]:
    with fork_seeded_rng(config.seed):
        model = _build_model(config, modalities, variants)
        variant = variants.get("guide") or variants.get("model")
        if variant and ("guide" in variants or (isinstance(variant, FileVariant) and "Guide" in variant.namespace)):
            guide = variant.get_definition("Guide")(model, config, modalities)
            require(isinstance(guide, Guide), f"{variant.name}: Guide(model, config, modalities) must give a u3d.Guide")
            return model, cast(Guide, guide)
        guide_class = Guide if modalities.posed else PoseGuide
        return model, guide_class(model, default_reader(model.core, config, modalities))


def build_pose_estimator(config: Preset, modalities: Modalities) -> PoseEstimator:
    with fork_seeded_rng(config.seed):
        return PoseEstimator(config.width, modalities)


def _build_model(config: Preset, modalities: Modalities, variants: Variants) -> Model:
    if not (variant := variants.get("model")):
        return Model(**default_parts(config, modalities))
    model = cast(Model, variant.get_definition("Model")(config, modalities))
    require(isinstance(model, Model), f"{variant.name}: Model(config, modalities) must give a u3d.Model")
    default = _import_build_module(config, modalities).build_representation(config)
    model.representation = getattr(model, "representation", default)
    require(
        isinstance(model.representation, Representation),
        f"{variant.name}: the model's representation must be a u3d.Representation",
    )
    model.representation.fill = model.representation.fill or default.fill
    model.representation.is_smooth = modalities.smooth
    return model


def _import_build_module(config: Preset, modalities: Modalities) -> BuildModule:
    require(
        modalities.resolution or isinstance(config, ImagePreset),
        f"{config.name} needs the resolution in its Modalities",
    )
    require(
        config.infers_poses(modalities.posed) != modalities.posed,
        f"{config.name} needs {'latent' if modalities.posed else 'given'} poses with these settings, "
        f"and so Modalities with posed={not modalities.posed}",
    )
    return cast(BuildModule, importlib.import_module(config.build_module))
