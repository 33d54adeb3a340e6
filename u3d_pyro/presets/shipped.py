"""The model and guide variants that ship with the package."""

from pathlib import Path
from typing import Literal

from u3d_pyro.utils import PathLike, require, stage_output

Role = Literal["model", "guide"]
PACKAGE_DIRECTORY = Path(__file__).parents[1]


def get_shipped_variants(role: str) -> dict[str, Path]:
    """Each variant's file, by name. A wheel has them inside the package, and a checkout beside it."""
    root = PACKAGE_DIRECTORY if (PACKAGE_DIRECTORY / "models").is_dir() else PACKAGE_DIRECTORY.parent
    return {path.stem: path for path in sorted((root / f"{role}s").glob("*.py"))}


def resolve_variant_file(role: str, argument: PathLike) -> Path:
    """The file of the shipped variant that `argument` names, unless it is a path."""
    path = Path(argument)
    if path.suffix or len(path.parts) > 1 or path.is_file():
        return path
    variants = get_shipped_variants(role)
    require(path.name in variants, f"{path}: is no file, and no shipped {role}: those are {', '.join(variants)}")
    return variants[path.name]


def write_variant(role: Role, out: PathLike, like: str = "template") -> None:
    """Write a working variant to start from.

    Args:
        role: model or guide.
        out: The new Python file. An existing one is never overwritten.
        like: The shipped variant to copy. The template behaves as the preset does, and shows what to override.
    """
    variants = get_shipped_variants(role)
    require(like in variants, f"{like}: is no shipped {role}; those are {', '.join(variants)}")
    require(Path(out).suffix == ".py", f"{out}: must end in .py")
    with stage_output(out) as staged_file:
        staged_file.write_bytes(variants[like].read_bytes())
