"""Every command and public function, on a small and a large input, against a baseline where one exists.

Runs have the presets' default sizes and train for only a few steps, since speed barely depends on the weights.
It needs U3D_DATA for MNIST, and times PyTorch3D where that is installed.
"""

import contextlib
import inspect
import io
import re
import tempfile
from collections.abc import Callable

import torch
import tyro
from commands import run_command
from speed_cases import GROUPS, SIZES, Case
from speed_colour_cases import generate_colour_cases
from speed_layout_cases import generate_layout_cases
from timing import measure_milliseconds

import u3d_pyro as u3d
from u3d_pyro.cli.main import COMMANDS


def measure_seconds(call: Callable[[], object]) -> float:
    """Time `call`. It is repeated, and so measured warm, only if it takes under two seconds."""
    with contextlib.redirect_stderr(io.StringIO()):
        first_ms = measure_milliseconds(call, 1, warm_up=False)
        return (
            first_ms if first_ms > 2000 else measure_milliseconds(call, 1 if first_ms > 300 else 5, warm_up=False)
        ) / 1000


def measure_case(case: Case, commands: bool) -> str:
    function_seconds = measure_seconds(case.function)
    command_ms = (
        measure_milliseconds(lambda: run_command(*case.command_line.split()), 1, warm_up=False)
        if case.command_line and commands
        else None
    )
    peers = "; ".join(f"{name} {measure_seconds(peer) / function_seconds:.3g}×" for name, peer in case.peers.items())
    command_seconds = "" if command_ms is None else f"{command_ms / 1000:.1f}"
    return f"| {case.name} | {function_seconds:.2g} | {command_seconds} | {peers} |"


def main(sizes: tuple[str, ...] = tuple(SIZES), commands: bool = True, only: str = "") -> None:
    """`only` is a pattern for the names of the cases to time."""
    print(f"u3d --help: {measure_milliseconds(lambda: run_command('--help'), 3) / 1000:.2f} s")
    uncovered_names = {name for name in u3d.__all__ if inspect.isfunction(getattr(u3d, name))}
    uncovered_names |= {f"u3d {name}" for name in COMMANDS if not name.startswith("train")}
    for name in sizes:
        print(f"\n{SIZES[name]}\n| Seconds | Function | Command, cold | Peers take |\n|---|---|---|---|")
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
            for case in (
                case for group in (*GROUPS, generate_colour_cases, generate_layout_cases) for case in group(SIZES[name])
            ):
                uncovered_names -= {
                    case.name.partition(",")[0],
                    *(
                        public_name
                        for public_name in uncovered_names
                        if f"u3d {case.command_line}".startswith(public_name)
                    ),
                }
                if re.search(only, case.name):
                    print(measure_case(case, commands), flush=True)
    print(f"\nWith no case: {', '.join(sorted(uncovered_names)) or 'nothing'}")


if __name__ == "__main__":
    tyro.cli(main)
