"""Messages and progress bars. They go to standard error, so standard output holds only results."""

from collections.abc import Iterable
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    return rich.progress.track(
        items, description, total=total, console=console, transient=True, disable=not console.is_terminal
    )
