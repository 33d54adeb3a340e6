"""One of the processes that `training.launch` starts."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace

from u3d_pyro.runs.run import load
from u3d_pyro.training.train import train
from u3d_pyro.utils import InputError, tune_process


def terminate_at_end_of_input() -> None:
    os.read(sys.stdin.fileno(), 1)  # `sys.stdin.read` would hold a lock that forked data loaders need.
    os.kill(os.getpid(), signal.SIGTERM)


def main(data: str, out: str, variants: dict[str, str], settings: dict[str, int]) -> None:
    tune_process()
    threading.Thread(target=terminate_at_end_of_input, daemon=True).start()
    config = replace(load(out, **variants).config, **settings)  # type: ignore[arg-type]
    try:
        with suppress(SystemExit):  # A requested stop is no failure for torchrun to report.
            train(data, out, config, model=variants.get("model"), guide=variants.get("guide"), resume=True)
    except (InputError, OSError) as error:
        sys.exit(f"u3d: {error}")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
