"""The commands that write a variant to start from."""

from collections.abc import Callable
from pathlib import Path

from u3d_pyro.presets.shipped import Role, get_shipped_variants, write_variant


def create_new_command(role: Role) -> Callable[..., None]:
    def write_file(file: Path, /, like: str = "template") -> None:
        write_variant(role, file, like)
        print(f"Wrote {file}. Test it with: u3d verify --{role} {file}")

    write_file.__doc__ = f"""Write a working {role} to start from.

    Args:
        file: The new Python file.
        like: The shipped {role} to copy: {", ".join(get_shipped_variants(role))}.
    """
    return write_file
