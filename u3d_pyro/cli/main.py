"""Learn generative models of 3D shape from 2D images."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tyro

from u3d_pyro import __version__
from u3d_pyro.cli import checks, data, runs, volumes
from u3d_pyro.cli.train import create_train_command
from u3d_pyro.cli.variants import create_new_command
from u3d_pyro.presets.registry import PRESETS
from u3d_pyro.utils import InputError, require, tune_process

TRAIN_PRESETS = {f"train {name}": preset for name, preset in PRESETS.items()}
COMMAND_GROUPS: dict[str, dict[str, Any]] = {
    "Learn shapes from images": {
        "demo": runs.demo,
        "data import": data.import_data,
        "data show": data.show_dataset,
        "train images": create_train_command(PRESETS["images"]),
        "reconstruct": runs.reconstruct,
        "sample": runs.sample,
    },
    "Score a run": {"evaluate": checks.evaluate, "check": checks.check, "compare": checks.compare},
    "Write a variant": {
        "new model": create_new_command("model"),
        "new guide": create_new_command("guide"),
        "verify": checks.verify,
    },
    "Generate data": {
        "data render": data.render_dataset,
        "data make primitives": data.make_primitives,
        "data make necker": data.make_necker,
        "data make mnist3d": data.make_mnist3d,
        "data make painted": data.make_painted,
    },
    "Train other presets": {
        name: create_train_command(preset) for name, preset in TRAIN_PRESETS.items() if preset.name != "images"
    },
    "Use a run that learned from volumes": {
        "complete": volumes.complete,
        "denoise": volumes.denoise,
        "compress": volumes.compress,
        "decompress": volumes.decompress,
    },
}
COMMANDS: dict[str, Callable[..., None]] = {
    name: command for group in COMMAND_GROUPS.values() for name, command in group.items()
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments == ["--version"]:
        print(f"u3d-pyro {__version__}")
        return 0
    name = next((name for name in COMMANDS if arguments[: len(name.split())] == name.split()), None)
    if name is None:
        is_help = not arguments or arguments[-1] in ("-h", "--help")
        prefix = "" if is_help else f"u3d: no such command: {' '.join(arguments)}\n\n"
        print(prefix + _format_usage(), file=sys.stdout if is_help else sys.stderr)
        return 0 if is_help else 2
    arguments = arguments[len(name.split()) :]
    try:
        for flag in ("--include", "--exclude"):  # tyro would keep only the last occurrence.
            count = sum(argument.partition("=")[0] == flag for argument in arguments)
            require(count <= 1, f"{flag} is given {count} times; list all its patterns after one {flag}")
        command = create_train_command(TRAIN_PRESETS[name], arguments) if name in TRAIN_PRESETS else COMMANDS[name]
        tyro.cli(command, args=_move_up_to_end(arguments), prog=f"u3d {name}", config=[tyro.conf.OmitArgPrefixes])
    except (InputError, OSError) as error:
        print(f"u3d: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def run() -> None:
    """The entry point: `main`, in a process that the package owns."""
    tune_process()
    sys.exit(main())


def _move_up_to_end(arguments: list[str]) -> list[str]:
    """`--up` takes one value or three, so tyro would give it the positional arguments that follow it too."""
    start = next((index for index, word in enumerate(arguments) if word.partition("=")[0] == "--up"), len(arguments))
    is_axis = re.search(r"^--up[= ]-?[a-zA-Z]", " ".join(arguments[start:]))
    end = start + (1 if is_axis else 3) + (arguments[start : start + 1] == ["--up"])
    return arguments[:start] + arguments[end:] + arguments[start:end]


def _format_usage() -> str:
    lines = [str(__doc__)]
    for title, group in COMMAND_GROUPS.items():
        lines += ["", f"{title}:"]
        lines += [f"  u3d {name:<22}{str(command.__doc__).splitlines()[0]}" for name, command in group.items()]
    return "\n".join([*lines, "", "Add --help to a command for its options. `u3d --version` prints the version."])
