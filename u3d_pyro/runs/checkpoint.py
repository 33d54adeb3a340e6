"""A run's `checkpoint.safetensors`: the weights, the optimiser's state, the progress and a checksum."""

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from u3d_pyro.programs.parameters import supersede_loaded_parameters
from u3d_pyro.runs.weight_names import migrate_weight_name
from u3d_pyro.utils import PathLike, require, stage_output, translate_read_errors

CHECKPOINT_FILE = "checkpoint.safetensors"


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    skipped: int = 0  # steps whose gradient was not finite


def write_checkpoint(
    run_directory: PathLike, networks: nn.Module, progress: Progress, optimiser_state: Mapping[str, Tensor]
) -> None:
    """Replace the checkpoint atomically."""
    tensors = networks.state_dict() | {f"optimiser.{key}": value for key, value in optimiser_state.items()}
    # safetensors refuses tensors that share memory, as tied weights do, or that are not contiguous.
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    progress_json = json.dumps(asdict(progress))
    metadata = {"progress": progress_json, "checksum": _compute_checksum(tensors, progress_json)}
    with stage_output(Path(run_directory, CHECKPOINT_FILE), replace=True) as staged_file:
        staged_file.write_bytes(safetensors.torch.save(tensors, metadata))


def read_checkpoint(run_directory: PathLike, /, **networks: nn.Module) -> tuple[Progress, dict[str, Tensor]]:
    """Load the named networks; return the progress and the optimiser's state."""
    path = Path(run_directory, CHECKPOINT_FILE)
    progress, groups = _read_groups(path, networks)
    with translate_read_errors(path, "a checkpoint", RuntimeError):
        for group, network in networks.items():
            network.load_state_dict(groups[group])
    supersede_loaded_parameters(*networks.values())
    return progress, groups["optimiser"]


def read_matching_weights(run_directory: PathLike, skipped: tuple[str, ...], /, **networks: nn.Module) -> list[str]:
    """Load the weights that match by name and shape, except with a prefix in `skipped`. Return the unmatched names."""
    _, groups = _read_groups(Path(run_directory, CHECKPOINT_FILE), networks)
    unmatched_names = []
    for group, network in networks.items():
        stored = groups[group]
        shapes = {name: x.shape for name, x in network.state_dict().items() if not name.startswith(skipped)}
        matching = {name: x for name, x in stored.items() if shapes.get(name) == x.shape}
        network.load_state_dict(matching, strict=False)
        unmatched_names += [f"{group}.{name}" for name in shapes if name not in matching]
    supersede_loaded_parameters(*networks.values())
    return unmatched_names


def _read_groups(path: Path, networks: Mapping[str, nn.Module]) -> tuple[Progress, dict[str, dict[str, Tensor]]]:
    """The progress, and the tensors of each network and of the optimiser."""
    with (
        translate_read_errors(path, "a checkpoint", SafetensorError, RuntimeError),
        safetensors.safe_open(path, "pt") as file,
    ):
        tensors, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
        checksum = _compute_checksum(tensors, metadata["progress"])
        require(metadata["checksum"] == checksum, f"{path}: is damaged: its checksum does not match")
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            group, _, name = migrate_weight_name(key, networks).partition(".")
            require(group not in networks or tensor.isfinite().all(), f"{path}: holds NaN weights")
            groups[group][name] = tensor
        return Progress(**json.loads(metadata["progress"])), groups


def _compute_checksum(tensors: Mapping[str, Tensor], progress_json: str) -> str:
    checksum = zlib.crc32(progress_json.encode())
    for name in sorted(tensors):
        if tensors[name].numel():  # As bytes, since NumPy has no bfloat16.
            checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
