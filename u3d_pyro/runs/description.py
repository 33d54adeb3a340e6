"""A run's `run.json`, and its copies of the variants. Reading executes nothing in the run's directory."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from u3d_pyro.data.domain import Domain
from u3d_pyro.presets.base import Preset
from u3d_pyro.presets.hyperparameters import (
    add_missing_fields,
    extend_config_class,
    extend_for_files,
    find_config_class,
    get_base_preset,
    get_hyperparameter_names,
)
from u3d_pyro.presets.registry import PRESETS
from u3d_pyro.presets.variants import ClassVariant, FileVariant, Variant, Variants, is_same_code
from u3d_pyro.utils import PathLike, require, require_supported_version, stage_output, translate_read_errors

FORMAT, VERSION, OLDEST_VERSION = "u3d-run", 6, 5
DESCRIPTION_FILE = "run.json"
PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "pretrained"
# Format 5 trained with these values, and did not record them.
FORMAT_5_SETTINGS = {
    "initial_kl_factor": 0.01,
    "completion_kl_factor": 8.0,
    "posed_kl_factor": 5.0,
    "architecture": "slabs",
    "guide_delay": 0.0,
    "displacement": False,
}


@dataclass(frozen=True)
class Description:
    """The content of `run.json`."""

    preset: str
    config: dict[str, Any]  # every field, including the hyperparameters
    hyperparameters: list[str]  # the fields that the preset does not have
    domain: Domain
    variants: list[str]  # the roles that the user's code fills: "model" or "guide"
    classes: dict[str, str]  # the name of the config's class, and of each variant that was given as a class
    frozen: bool

    @staticmethod
    def create(config: Preset, domain: Domain, variants: Variants, frozen: bool) -> "Description":
        require_serialisable(config)
        classes = {role: variant.name for role, variant in variants.items() if isinstance(variant, ClassVariant)}
        classes["config"] = type(config).__name__
        preset, hyperparameters = get_base_preset(type(config)).name, get_hyperparameter_names(type(config))
        values = {name: _to_tuples(value) for name, value in asdict(config).items()}
        return Description(preset, values, hyperparameters, domain, list(variants), classes, frozen)

    @staticmethod
    def read(run_directory: PathLike) -> "Description":
        file = Path(run_directory, DESCRIPTION_FILE)
        require(file.is_file(), f"{run_directory}: not a run, since it has no {DESCRIPTION_FILE}")
        with translate_read_errors(file, "a run", TypeError, AttributeError):
            content = json.loads(file.read_bytes())
            require(content.pop("format") == FORMAT, f"{file}: not a u3d run")
            version = content.pop("version")
            require_supported_version(file, version, VERSION)
            require(version >= OLDEST_VERSION, f"{file}: format {version} predates the first release; train it again")
            preset_fields = PRESETS[content["preset"]].__dataclass_fields__
            if version == 5:
                content["config"] |= {name: x for name, x in FORMAT_5_SETTINGS.items() if name in preset_fields}
                content |= {"hyperparameters": [], "classes": {"config": "Config"}}
            unknown = content["config"].keys() - {*preset_fields, *content["hyperparameters"]}
            require(not unknown, f"{file}: its config has unknown fields: {', '.join(sorted(unknown))}")
            config, domain = ({name: _to_tuples(x) for name, x in content[key].items()} for key in ("config", "domain"))
            return Description(**content | {"config": config, "domain": Domain(**domain)})

    def write(self, run_directory: PathLike) -> None:
        with stage_output(Path(run_directory, DESCRIPTION_FILE), replace=True) as staged_file:
            staged_file.write_text(json.dumps({"format": FORMAT, "version": VERSION} | asdict(self), indent=2))

    def create_config(self, variants: Variants) -> Preset:
        """The stored config, in the variants' own config class if they have one."""
        config_class = extend_for_files(PRESETS[self.preset], variants)
        for variant in variants.values():
            if isinstance(variant, ClassVariant) and (extension := find_config_class(variant, self.classes["config"])):
                config_class = extend_config_class(config_class, extension, variant.name)
        hyperparameters = {name: self.config[name] for name in self.hyperparameters}
        return add_missing_fields(config_class, hyperparameters)(**self.config)

    def match_variants(self, run_directory: PathLike, variants: Variants, roles: tuple[str, ...]) -> Variants:
        """The variants that the run was trained with in `roles`, taken from the user's `variants`, or an error."""
        matched = {}
        for role in roles:
            if role not in self.variants:
                require(role not in variants, f"{run_directory}: was trained with no --{role} file, so it takes none")
            elif role in self.classes:
                variant = variants.get(role) or variants.get("model")  # One file may define both classes.
                matched[role] = _match_class(Path(run_directory), role, self.classes[role], variant)
            else:
                matched[role] = _match_file(Path(run_directory), role, variants.get(role))
        return matched


def require_serialisable(config: Preset) -> None:
    for name, value in asdict(config).items():
        require(
            _to_tuples(json.loads(json.dumps(value, default=lambda _: None))) == _to_tuples(value),
            f"{name} = {value!r} cannot be saved: use a number, a string, a Boolean, None or a tuple of these",
        )


def locate_run(path: PathLike) -> Path:
    """The directory of the run that ships as `pretrained`, unless the user has a run of that name; otherwise `path`."""
    is_shipped = str(path) == PRETRAINED_DIRECTORY.name and not Path(path, DESCRIPTION_FILE).exists()
    return PRETRAINED_DIRECTORY if is_shipped else Path(path)


def write_variant_copies(run_directory: Path, variants: Variants) -> None:
    for role, variant in variants.items():
        if variant.source:
            (run_directory / f"{role}.py").write_bytes(variant.source)


def _match_file(run_directory: Path, role: str, variant: Variant | None) -> Variant:
    copy = run_directory / f"{role}.py"
    advice = f"{copy} is a copy of it, which will be run if you give it"
    require(
        isinstance(variant, FileVariant), f"{run_directory}: needs the --{role} file that it was trained with; {advice}"
    )
    assert variant
    require(
        is_same_code(variant.source, FileVariant.read(copy).source),
        f"{variant.name}: is not the {role} that {run_directory} was trained with; {advice}",
    )
    return variant


def _match_class(run_directory: Path, role: str, class_name: str, variant: Variant | None) -> Variant:
    advice = f"{run_directory}: needs the {role} class {class_name}, or a --{role} file that defines it"
    require(variant, advice)
    assert variant
    copy = run_directory / f"{role}.py"
    is_copy = isinstance(variant, FileVariant) and variant.path.resolve() == copy.resolve()
    require(not is_copy, f"{advice} with its imports, which {copy} lacks")
    variant = ClassVariant.inspect(variant.get_definition(class_name))
    require(variant.name == class_name, f"{advice}, not {variant.name}")
    require(
        not (variant.source and copy.exists()) or is_same_code(variant.source, FileVariant.read(copy).source),
        f"{class_name}: is not the {role} that {run_directory} was trained with; {copy} shows that class",
    )
    return variant


def _to_tuples(value: object) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list | tuple) else value
