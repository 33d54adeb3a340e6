"""A config from a YAML or JSON file, or from a run."""

import json
from dataclasses import fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from u3d_pyro.presets.base import Preset
from u3d_pyro.presets.registry import DEFAULT_PRESET
from u3d_pyro.runs.description import DESCRIPTION_FILE, Description, locate_run
from u3d_pyro.utils import InputError, PathLike, require, translate_read_errors


def read_config(path: PathLike, preset: type[Preset] = DEFAULT_PRESET, **overrides: Any) -> Preset:
    """Read a config.

    Args:
        path: A YAML or JSON file that maps field names to values; or a run's directory, or its `run.json`.
        preset: The config's class, whose defaults serve for the fields that the file omits.
        overrides: Values that replace the file's. A budget in `steps` or `minutes` replaces either.

    Returns:
        An instance of `preset`.

    Raises:
        InputError: If the file is unreadable, is of another preset, or has an unknown field or an invalid value.
    """
    settings = read_settings(path, preset)
    if overrides.keys() & {"steps", "minutes"}:
        settings |= {"steps": None, "minutes": None}
    try:
        return preset(**settings | overrides)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_settings(path: PathLike, preset: type[Preset]) -> dict[str, Any]:
    """The fields that a file sets, each converted to its type in `preset`."""
    content, types = _read_mapping(locate_run(path)), get_type_hints(preset)
    name = content.pop("preset", preset.name)
    require(name == preset.name, f"{path}: is a config of the preset {name}, not of {preset.name}")
    settings = {}
    for key, value in content.items():
        field = str(key).replace("-", "_")
        is_field = field in [each.name for each in fields(preset)]
        require(is_field, f"{path}: {key} is not a field of {preset.name}, or of a --model or --guide that is given")
        try:
            settings[field] = _convert_value(value, types[field])
        except (TypeError, ValueError):
            type_name = types[field].__name__ if isinstance(types[field], type) else types[field]
            raise InputError(f"{path}: {key} must be of type {type_name}, not {value!r}") from None
    return settings


def _read_mapping(path: Path) -> dict[Any, Any]:
    if path.is_dir() or path.name == DESCRIPTION_FILE:
        description = Description.read(path if path.is_dir() else path.parent)
        return description.config | {"preset": description.preset}
    with translate_read_errors(path, "a config", yaml.YAMLError):
        content = (json.loads if path.suffix.lower() == ".json" else yaml.safe_load)(path.read_bytes())
    require(isinstance(content, dict | None), f"{path}: must map field names to values, as in `steps: 1000`")
    return content or {}


def _convert_value(value: object, annotation: Any) -> object:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return None if value is None and NoneType in arguments else _convert_value(value, arguments[0])
    if origin is tuple and isinstance(value, list | tuple):
        element_types = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return tuple(_convert_value(*pair) for pair in zip(value, element_types, strict=True))
    if annotation is float and type(value) in (int, str):  # YAML 1.1 reads 3e-3 as a string.
        return float(value)  # type: ignore[arg-type]
    if origin is Literal and isinstance(value, bool) and "on" in arguments:  # YAML 1.1 reads on and off as Booleans.
        return "on" if value else "off"
    if origin is Literal or type(value) is annotation:
        return value
    raise TypeError
