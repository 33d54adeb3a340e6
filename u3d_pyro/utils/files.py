"""Atomic creation of output files and directories."""

import errno
import os
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from u3d_pyro.utils.errors import InputError, require

PathLike = str | os.PathLike[str]
STAGING_PREFIX = ".partial-"  # The name prefix of a temporary directory that holds incomplete output.


def get_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a key that sorts the numbers within names by value, so that `2.npy` precedes `10.npy`."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(32), name), name


def normalise_file_name(name: str) -> str:
    """Return a file name in a platform-independent form, even if it is not valid Unicode."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def escape_file_name(name: str) -> str:
    """Percent-encode characters that are special in paths, so that no name escapes the output directory."""
    return re.sub(r'^\.|[%/\\:*?"<>|\x00-\x1f]', lambda match: f"%{ord(match[0]):02X}", name) or "%"


def require_unused(path: Path, *, is_directory: bool = True) -> None:
    """Require that `path` is absent or, if `is_directory`, an empty directory that can be replaced."""
    is_replaceable = is_directory and path.is_dir() and not (path.is_symlink() or os.path.ismount(path))
    unused = not any(path.iterdir()) if is_replaceable else not path.exists()
    require(unused, f"{path}: already exists; choose another name or remove it")
    require(not (is_replaceable and path.samefile(".")), f"{path}: is the working directory; name a new one within it")


def require_writable_output(path: Path, *, is_directory: bool = True) -> None:
    """Refuse an output that is in use or cannot be created, before the work that it would hold."""
    require_unused(path, is_directory=is_directory)
    parent = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        Path(tempfile.mkdtemp(dir=parent, prefix=STAGING_PREFIX)).rmdir()
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Add `path` to disk-full, quota and file-size errors, which name no file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


@contextmanager
def stage_output(path: PathLike, *, replace: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds."""
    path = Path(path).absolute()
    if not replace:
        require_writable_output(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with translate_write_errors(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=STAGING_PREFIX) as staging:
        staged_path = Path(staging, path.name)
        yield staged_path
        if staged_path.is_file():
            with staged_path.open("rb+") as file:
                os.fsync(file.fileno())
        if not replace:
            require_unused(path)
            if path.is_dir():
                path.rmdir()  # Windows does not rename onto an empty directory.
        staged_path.replace(path)
