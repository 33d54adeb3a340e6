"""Runs u3d commands for the benchmarks. U3D_DATA is the source data directory, and U3D_WORK the output directory."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

WORK_DIRECTORY = Path(os.environ.get("U3D_WORK", "runs/modelnet"))
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def run_command(*arguments: object) -> float:
    """Run a u3d command, and return its peak memory in GB."""
    # Launch through a small intermediate process, since a child inherits its parent's peak memory.
    command_line = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, sys.executable, "-m", "u3d_pyro", *map(str, arguments)]
    result = subprocess.run(command_line, stdout=subprocess.PIPE)
    if result.returncode:
        raise SystemExit(f"u3d {arguments[0]} failed")
    return int(result.stdout) * (1 if sys.platform == "darwin" else 1024) / 1e9


def get_source_path(name: str) -> Path:
    return Path(os.environ["U3D_DATA"], name)


def import_modelnet(resolution: int, out: Path) -> None:
    """Import ModelNet10 with the validation split of the published figures, which is sampled by index."""
    import u3d_pyro as u3d

    with tempfile.TemporaryDirectory() as directory:
        source = get_source_path(f"modelnet10_{resolution}.npz")
        dataset = u3d.import_data(source, Path(directory, "imported.h5"), min_voxels=50, drop_duplicates=True)
        dataset.splits[dataset.splits == "val"] = "train"
        u3d.write_dataset(out, map(dataset.item, range(len(dataset))), split_by_index=True)
