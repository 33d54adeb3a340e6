"""Data-parallel training. Gradients are reduced on the devices, and all else on the hosts, so no step blocks."""

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import distributed, nn

from u3d_pyro.utils import require


class DistributedContext(NamedTuple):
    """This process's position among those that train one run."""

    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1

    @staticmethod
    def from_environment() -> "DistributedContext | None":
        """The context that torchrun's variables describe; None if no launcher started this process."""
        names = "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"
        if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return None
        missing = [name for name in names if name not in os.environ]
        require(not missing, f"RANK and WORLD_SIZE are set, but not {', '.join(missing)}; start the job with torchrun")
        return DistributedContext(*(int(os.environ[name]) for name in names[:3]))

    def all_reduce_max(self, *values: float) -> list[float]:
        """The maximum of each value over all processes."""
        tensor = torch.tensor(values, dtype=torch.float64)
        if self.world_size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX, _get_host_group(distributed.group.WORLD))
        return tensor.tolist()

    def broadcast_state(self, module: nn.Module) -> None:
        """Give every process the weights of rank 0."""
        for tensor in module.state_dict().values() if self.world_size > 1 else ():
            distributed.broadcast(contiguous := tensor.contiguous(), 0)
            tensor.copy_(contiguous)

    def all_reduce_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Sum the gradients over all processes. A parameter that none used keeps `grad=None`.

        A step uses only the parameters of its kind of context, and `DistributedDataParallel` would wait for the GPU in
        each step to find them.
        """
        if self.world_size == 1:
            return
        is_used = self.all_reduce_max(*(parameter.grad is not None for parameter in parameters))
        if not (used := [parameter for parameter, flag in zip(parameters, is_used, strict=True) if flag]):
            return
        flat = torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in used])
        distributed.all_reduce(flat)
        for parameter, gradient in zip(used, flat.split([each.numel() for each in used]), strict=True):
            parameter.grad = gradient.view_as(parameter).to(parameter.dtype)


SINGLE_PROCESS = DistributedContext()


@functools.lru_cache(1)
def _get_host_group(world: distributed.ProcessGroup) -> distributed.ProcessGroup:
    return distributed.new_group(backend="gloo")
