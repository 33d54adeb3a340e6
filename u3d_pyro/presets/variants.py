"""A user's own model and guide: each a Python file that is loaded by path, or a class.

A run's copy of a class has only the definitions that it uses in its own module, and cannot be run. Where Python keeps
no source, as in a notebook, only the name is compared. Imported modules are neither copied nor compared. A pickle of a
file's model needs that file loaded first, by `build` or `load`.
"""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from u3d_pyro.presets.shipped import resolve_variant_file
from u3d_pyro.utils import InputError, PathLike, require, translate_read_errors

VariantArgument = PathLike | Callable[..., object] | None
EXECUTED_FILES: list["FileVariant"] = []  # in this process


@dataclass(frozen=True)
class FileVariant:
    """A file's source as it was read, so that a run's copy is the code that it was trained with."""

    path: Path
    source: bytes

    @staticmethod
    def read(path: PathLike) -> "FileVariant":
        with translate_read_errors(path, "Python", SyntaxError):
            variant = FileVariant(Path(path), Path(path).read_bytes())
            ast.parse(variant.source, variant.path.name)
        return variant

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def namespace(self) -> dict[str, Any]:
        """The file's globals. It runs once for each path and content, under a name that lets its classes be pickled."""
        digest = hashlib.sha256(bytes(self.path.absolute()) + self.source).hexdigest()
        module_name = f"u3d_variant_{digest[:16]}"
        if module_name not in sys.modules:
            module = sys.modules[module_name] = ModuleType(module_name)  # Dataclasses look their module up there.
            module.__file__ = str(self.path.absolute())
            try:
                exec(compile(self.source, module.__file__, "exec"), vars(module))
            except BaseException as error:
                del sys.modules[module_name]
                if isinstance(error, ModuleNotFoundError):
                    raise InputError(f"{self.path}: {error}; install it, or add its directory to PYTHONPATH") from error
                raise
            EXECUTED_FILES.append(FileVariant(self.path.absolute(), self.source))
        return vars(sys.modules[module_name])

    def get_definition(self, name: str) -> Callable[..., object]:
        require(callable(self.namespace.get(name)), f"{self.path}: defines no {name}")
        return self.namespace[name]


@dataclass(frozen=True)
class ClassVariant:
    """A class, or any named function, that builds the model or the guide."""

    definition: Callable[..., object]
    source: bytes  # of it and the definitions that it uses; empty if Python keeps none, as for a notebook's class

    @staticmethod
    def inspect(definition: Callable[..., object]) -> "ClassVariant":
        require(
            getattr(definition, "__name__", "").isidentifier(),
            f"model and guide take a file or a class, not an instance of {type(definition).__name__}",
        )
        with suppress(OSError, TypeError):
            return ClassVariant(definition, "\n\n".join(reversed(_collect_sources(definition, {}).values())).encode())
        return ClassVariant(definition, b"")

    @property
    def name(self) -> str:
        return self.definition.__name__

    @property
    def namespace(self) -> dict[str, Any]:
        return getattr(sys.modules.get(self.definition.__module__), "__dict__", {})

    def get_definition(self, name: str) -> Callable[..., object]:
        return self.definition


Variant = FileVariant | ClassVariant
Variants = dict[str, Variant]  # by role: "model" or "guide"


def _collect_sources(definition: Callable[..., object], sources: dict[object, str]) -> dict[object, str]:
    """Add the source of `definition`, and of the classes, functions and scalar constants of its module that it uses."""
    sources[definition] = textwrap.dedent(inspect.getsource(definition))
    module = sys.modules.get(definition.__module__)
    for node in ast.walk(ast.parse(sources[definition])):
        value = getattr(module, node.id, None) if isinstance(node, ast.Name) else None
        is_definition = inspect.isclass(value) or inspect.isfunction(value)
        if is_definition and value.__module__ == definition.__module__ and value not in sources:
            _collect_sources(value, sources)  # type: ignore[arg-type]
        elif isinstance(node, ast.Name) and node.id.isupper() and type(value) in (bool, int, float, str):
            sources[node.id] = f"{node.id} = {value!r}\n"
    return sources


def read_variants(model: VariantArgument, guide: VariantArgument) -> Variants:
    return {
        role: ClassVariant.inspect(argument)
        if callable(argument)
        else FileVariant.read(resolve_variant_file(role, argument))
        for role, argument in (("model", model), ("guide", guide))
        if argument is not None
    }


def execute_files(files: Sequence[FileVariant]) -> None:
    """Run another process's `EXECUTED_FILES` here, so that their classes and functions can be unpickled."""
    for file in files:
        _ = file.namespace


def describe_variants(variants: Variants) -> str:
    """How an error message names the model and guide."""
    return " with ".join(variant.name for variant in variants.values()) or "the preset"


def is_same_code(first: bytes, second: bytes) -> bool:
    """Whether two sources differ only in comments and layout."""
    return ast.dump(ast.parse(first)) == ast.dump(ast.parse(second))
