"""`--devices` on one machine: torchrun starts the workers of `training.worker`, which resume the run."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from u3d_pyro.presets.variants import FileVariant
from u3d_pyro.runs.run import Run
from u3d_pyro.training.interrupts import DeferredSignals
from u3d_pyro.utils import require


def launch_workers(run: Run, data: Path) -> None:
    """Train a saved run in `run.config.devices` processes, and wait for them."""
    config = run.config
    arguments = {
        "data": str(data),
        "out": str(run.path),
        "variants": {role: variant.name for role, variant in run.variants.items() if isinstance(variant, FileVariant)},
        "settings": {"workers": config.workers, "checkpoint_seconds": config.checkpoint_seconds},
    }
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={config.devices}", "-m", "u3d_pyro.training.worker", json.dumps(arguments)]
    environment = os.environ | {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // config.devices)),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    # The workers checkpoint and stop when their standard input closes, which also happens if this process is killed.
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "start_new_session": True}
    with DeferredSignals() as signals, subprocess.Popen(command, env=environment, **options) as launcher:  # type: ignore[call-overload]
        while launcher.poll() is None and not signals.received:
            time.sleep(0.1)
    require(launcher.returncode == 0, f"{run.name}: a training process failed; see above")
