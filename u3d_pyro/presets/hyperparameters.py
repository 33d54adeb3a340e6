"""Configs that extend a preset with a variant's own hyperparameters."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import field, fields, make_dataclass

from u3d_pyro.presets.base import Preset
from u3d_pyro.presets.registry import PRESETS
from u3d_pyro.presets.variants import FileVariant, Variant, Variants
from u3d_pyro.utils import require


def get_base_preset(config_class: type[Preset]) -> type[Preset]:
    """The nearest registered preset among a class and its bases; `Preset` if there is none."""
    return next((base for base in config_class.__mro__ if base in PRESETS.values()), Preset)


def get_hyperparameter_names(config_class: type[Preset]) -> list[str]:
    """The fields that a class adds to its base preset."""
    names = [each.name for each in fields(config_class)]
    for base in config_class.__mro__:
        annotations = vars(base).get("__annotations__", {})
        require(
            "__dataclass_fields__" in vars(base) or not annotations,
            f"{base.__name__} declares fields, so it needs the decorator @dataclass(frozen=True)",
        )
        unannotated = ", ".join(name for name in names if name in vars(base) and name not in annotations)
        require(not unannotated, f"{base.__name__}: a new default for {unannotated} needs a type annotation")
    inherited = get_base_preset(config_class).__dataclass_fields__
    return [name for name in names if name not in inherited]


def to_base_preset(config: Preset) -> Preset:
    """`config` without a variant's hyperparameters, as an instance of a class that any process can import."""
    preset = get_base_preset(type(config))
    return preset(**{each.name: getattr(config, each.name) for each in fields(preset)})


def find_config_class(variant: Variant, name: str = "Config") -> type[Preset] | None:
    """The variant's own config class of that `name`, if it has one."""
    candidate = variant.namespace.get(name)
    is_config = isinstance(candidate, type) and issubclass(candidate, Preset)
    return candidate if is_config and candidate is not get_base_preset(candidate) else None  # type: ignore[arg-type]


def get_default_config_class(preset: type[Preset], variants: Variants) -> type[Preset]:
    """The config for a caller that gives none: `preset`, extended by the `Config` beside each variant."""
    for variant in variants.values():
        if extension := find_config_class(variant):
            preset = extend_config_class(preset, extension, variant.name)
    return preset


def extend_for_files(config_class: type[Preset], variants: Variants) -> type[Preset]:
    """`config_class`, with the fields and defaults of the `Config` of each variant file."""
    files: Variants = {role: variant for role, variant in variants.items() if isinstance(variant, FileVariant)}
    return get_default_config_class(config_class, files)


def extend_config_class(config_class: type[Preset], extension: type[Preset], source: str) -> type[Preset]:
    """A subclass of `extension` that is also the preset of `config_class`, and has all its fields."""
    preset, required = get_base_preset(config_class), get_base_preset(extension)
    require(issubclass(preset, required), f"{source}: its config extends {required.__name__}, unlike {preset.name}")
    get_hyperparameter_names(extension)
    if issubclass(config_class, extension):
        return config_class
    if preset is required and config_class.__dataclass_fields__.keys() <= extension.__dataclass_fields__.keys():
        return extension
    # A dataclass would take all defaults from its first base, including those which that base only inherits.
    declarations = {
        name: vars(base)["__dataclass_fields__"][name]
        for base in reversed(type("Bases", (extension, config_class), {}).__mro__)
        for name in vars(base).get("__annotations__", ())
    }
    names = {each.name: None for base in (config_class, extension) for each in fields(base)}
    return _derive(
        [(name, declarations[name].type, copy.copy(declarations[name])) for name in names], extension, config_class
    )


def add_missing_fields(config_class: type[Preset], defaults: Mapping[str, object]) -> type[Preset]:
    """`config_class`, with a field for each stored hyperparameter that it does not declare."""
    missing = [
        (name, type(value), field(default=value))
        for name, value in defaults.items()
        if name not in config_class.__dataclass_fields__
    ]
    return _derive(missing, config_class) if missing else config_class


def _derive(declarations: Iterable[tuple[str, object, object]], *bases: type[Preset]) -> type[Preset]:
    return make_dataclass(bases[0].__name__, declarations, bases=bases, frozen=True, kw_only=True)
