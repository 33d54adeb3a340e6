"""Replay of training steps as CUDA graphs. A step has thousands of small kernels, which Python launches too slowly."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from u3d_pyro.structures import Batch

EAGER_CALL_COUNT = 2  # for each key. They compile the kernels and create the optimiser's state.
Output = TypeVar("Output")


class _Graph(NamedTuple, Generic[Output]):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Output


class GraphCache:
    """Captures one graph for each shape of batch. They share their memory, since no two run at once."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.graphs: dict[Hashable, _Graph] = {}
        self.call_counts: Counter[Hashable] = Counter()

    def call(self, step: Callable[[Batch], Output], batch: Batch, settings: Hashable) -> Output:
        """Return `step(batch)`. Its kernels must depend only on `settings` and on the shapes in `batch`."""
        tensors = _list_tensors(batch)
        key = settings, bool(batch.context), *(tensor.shape for tensor in tensors)
        self.call_counts[key] += 1
        caller_stream = torch.cuda.current_stream()
        self.stream.wait_stream(caller_stream)
        with torch.cuda.stream(self.stream):  # The default stream cannot be captured.
            if self.call_counts[key] <= EAGER_CALL_COUNT:
                output = step(batch)
            else:
                if key not in self.graphs:
                    self.graphs[key] = self._capture(step, batch)
                graph, inputs, output = self.graphs[key]
                for static_tensor, tensor in zip(inputs, tensors, strict=True):
                    static_tensor.copy_(tensor)
                graph.replay()
        caller_stream.wait_stream(self.stream)
        return tree_map_only(Tensor, Tensor.clone, output)

    def _capture(self, step: Callable[[Batch], Output], batch: Batch) -> _Graph[Output]:
        graph, batch = torch.cuda.CUDAGraph(), batch.map(lambda x: x.clone(memory_format=torch.contiguous_format))
        # `torch.cuda.graph` would also collect garbage and empty the allocator's cache, for each of dozens of graphs.
        graph.capture_begin(self.pool, capture_error_mode="thread_local")
        try:
            return _Graph(graph, _list_tensors(batch), step(batch))
        finally:
            graph.capture_end()


def _list_tensors(batch: Batch) -> list[Tensor]:
    tensors: list[Tensor] = []
    batch.map(lambda tensor: tensors.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return tensors
