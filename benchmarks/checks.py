"""`u3d check` on the shaded ModelNet10 run: its cost, its coverage, and whether it detects misspecification."""

import tempfile
import time

import tyro
from commands import WORK_DIRECTORY, run_command
from modelnet import ensure_dataset, ensure_ood_dataset, ensure_run, train_run

import u3d_pyro as u3d


def print_check(title: str, check: object) -> None:
    print(f"\n## {title}\n{u3d.describe_check(u3d.summarise_check(check))}", flush=True)


def main(split: str = "test", objects: int = 30) -> None:
    """Check 100 objects through the command, and `objects` in each of the other cases."""
    run_path, truth, undertrained_path = ensure_run("shaded"), ensure_dataset("truth"), WORK_DIRECTORY / "barely"
    with tempfile.TemporaryDirectory() as output_directory:
        start = time.perf_counter()
        peak_gb = run_command("check", run_path, "--data", truth, "--split", split, "--out", output_directory)
        print_check(
            f"The trained run: {time.perf_counter() - start:.0f} s and {peak_gb:.2f} GB",
            u3d.open_check(output_directory),
        )

    run = u3d.load(run_path)
    for name in ("solids", "jets"):
        print_check(f"The trained run on {name}", u3d.check(run, ensure_ood_dataset(name), objects=objects))
    train_run(undertrained_path, "shaded", "--steps", 50)
    print_check("A run of 50 steps", u3d.check(u3d.load(undertrained_path), truth, split, objects=objects))


if __name__ == "__main__":
    tyro.cli(main)
