"""The exception for invalid user input, and helpers that raise it."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file or setting is invalid. The message names it and gives the cause."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` is true."""
    if not condition:
        raise InputError(message)


@contextmanager
def translate_read_errors(source: object, format_name: str, *extra_errors: type[Exception]) -> Iterator[None]:
    """Convert a library's failure to read `source` into an `InputError` that names it and the expected format."""
    read_errors: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, *extra_errors)
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{source}: no such file") from None
    except KeyError as error:
        raise InputError(f"{source}: cannot be read as {format_name}: it lacks {error}") from error
    except read_errors as error:
        raise InputError(f"{source}: cannot be read as {format_name}: {error}") from error


def require_supported_version(source: object, version: int, max_version: int) -> None:
    require(version <= max_version, f"{source}: format {version} is from a newer u3d-pyro; upgrade to read it")
