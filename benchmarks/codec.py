"""The codec on ModelNet10: its bound, its file sizes compared with xz, the gain from latents, and its speed."""

import lzma
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import tyro
from commands import run_command
from volume_bounds import format_neg_elbo
from volume_runs import format_mean, load_dataset, load_run

import u3d_pyro as u3d
from u3d_pyro.compression.coder import GROUP_SIZE, SYMBOL_OFFSET, Coder

NATS_PER_BYTE = 8 * np.log(2)


def measure_seconds(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def compute_xz_size(solids: torch.Tensor) -> int:
    """Return the raw xz size in bytes. Each row is packed separately, which compresses better than one bit stream."""
    return len(lzma.compress(np.packbits(solids.numpy(), -1), lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2}]))


def main(split: str = "test") -> None:
    torch.manual_seed(0)
    run, data = load_run("codec"), load_dataset("modelnet30")
    indices, coder = data.split(split), Coder(run)
    solids, items = data.volumes(indices), [data.item(index) for index in indices]
    print(f"{len(solids)} objects: {format_neg_elbo(run, data, indices)}")
    print(
        f"xz: {format_mean(torch.tensor(list(map(compute_xz_size, solids))), 1)} bytes each, "
        f"{compute_xz_size(solids) / len(solids):.1f} together"
    )

    costs = [coder.compute_code_length(group, coder.infer_symbols(group)) for group in solids.split(GROUP_SIZE)]
    latents, voxels = torch.cat([cost.latents for cost in costs]), torch.cat([cost.voxels for cost in costs])
    zeros = torch.full((GROUP_SIZE, sum(coder.latent_sizes)), SYMBOL_OFFSET)
    zero_latent_nats = torch.cat(
        [coder.compute_code_length(group, zeros[: len(group)]).voxels for group in solids.split(GROUP_SIZE)]
    )
    print(
        f"as coded: latents {format_mean(latents, 1)} nats, "
        f"voxels {format_mean(voxels, 1)}, both {format_mean(latents + voxels, 1)}"
    )
    print(f"latents held at zero and not sent: {format_mean(zero_latent_nats - latents - voxels, 1)} nats more")
    with_latents, without_latents = (
        format_neg_elbo(load_run(name), data, indices) for name in ("codec-brief", "codec-twin")
    )
    print(f"after 1,000 steps: {with_latents} with latents, and {without_latents} without")

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        encode_seconds = measure_seconds(u3d.compress, run, items, directory / "all.u3z")
        decode_seconds = measure_seconds(u3d.decompress, run, directory / "all.u3z", directory / "all.npy")
        assert (np.load(directory / "all.npy") == solids.numpy()).all()
        size, count = (directory / "all.u3z").stat().st_size, len(items)
        print(f"one file: {size} bytes, {size / count:.1f} each")
        print(f"API: {count / encode_seconds:.1f} objects a second encoded, {count / decode_seconds:.1f} decoded")
        encode_seconds = measure_seconds(
            run_command, "compress", run.path, data.path, "--split", split, "--out", directory / "again.u3z"
        )
        decode_seconds = measure_seconds(
            run_command, "decompress", run.path, directory / "again.u3z", "--out", directory / "again.npy"
        )
        print(f"commands: {count / encode_seconds:.1f} objects a second encoded, {count / decode_seconds:.1f} decoded")
        overheads = []
        for k in range(0, count, 8):
            u3d.compress(run, items[k : k + 1], directory / f"{k}.u3z")
            overheads.append((directory / f"{k}.u3z").stat().st_size - (latents[k] + voxels[k]) / NATS_PER_BYTE)
        print(f"single-object file overhead: {format_mean(overheads, 1)} bytes, at most {max(overheads):.1f}")


if __name__ == "__main__":
    tyro.cli(main)
