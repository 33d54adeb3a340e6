"""A map that starts serially, and switches to worker processes if the measured time per item justifies them."""

import functools
import os
import pickle
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

import cloudpickle
import loky
import torch

from u3d_pyro.utils.indices import split_into_chunks
from u3d_pyro.utils.process import tune_process

T = TypeVar("T")
R = TypeVar("R")
Initialiser = Callable[[], None] | None
MIN_SAVED_SECONDS = 3.0  # Worker processes must save this much time, since they take seconds to start.
TRANSFER_BYTES_PER_SECOND = 3e8  # The rate at which results return from a worker.
TASK_SECONDS = 0.1  # The target duration of one task.
MAX_PENDING_PER_WORKER = 4  # chunks, whose results are held in memory
WORKER_ENV = dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
REDUCERS = {torch.Tensor: lambda tensor: (torch.from_numpy, (tensor.numpy(),))}  # NumPy pickles much faster.


def ordered_map(
    function: Callable[[T], R], items: Sequence[T], workers: int | None = None, initialiser: Initialiser = None
) -> Iterator[R]:
    """Yield results in order, buffering only a few. Unlike `multiprocessing`, it does not re-import `__main__`.

    Each worker first calls any `initialiser`. If `function` cannot be copied to a worker, this process does all work.
    """
    workers = loky.cpu_count() if workers is None else workers
    durations: deque[float] = deque(maxlen=15)
    transfer_seconds = 0.0
    for done_count, item in enumerate(items, 1):
        start = time.perf_counter()
        result = function(item)
        durations.append(time.perf_counter() - start)
        yield result
        if workers < 2 or done_count < 3:  # The first calls load kernels.
            continue
        item_seconds, remaining = statistics.median(durations), len(items) - done_count
        if (saved_seconds := item_seconds * (1 - 1 / workers) * remaining) > MIN_SAVED_SECONDS:
            if not transfer_seconds:
                transfer_seconds = len(loky.backend.reduction.dumps(result, REDUCERS)) / TRANSFER_BYTES_PER_SECOND
            if saved_seconds - transfer_seconds * remaining > MIN_SAVED_SECONDS:
                chunk_size = 1 + int(TASK_SECONDS / item_seconds)
                yield from _map_in_processes(function, items[done_count:], workers, chunk_size, initialiser)
                return


@contextmanager
def use_one_thread() -> Iterator[None]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _map_in_processes(
    function: Callable[[T], R], items: Sequence[T], workers: int, chunk_size: int, initialiser: Initialiser
) -> Iterator[R]:
    """This process is one of the `workers`. It computes chunks while the others start, and whenever it would wait."""
    try:
        pickled = cloudpickle.dumps(function)  # The pool's own thread would pickle it while it runs.
    except Exception:  # Locks, TorchScript and parametrised weights each raise another type.
        yield from map(function, items)
        return
    chunks = deque(split_into_chunks(items, chunk_size))
    child_count = min(workers - 1, len(chunks))
    start_worker = functools.partial(_start_worker, os.getpid(), initialiser)
    pool = loky.ProcessPoolExecutor(child_count, result_reducers=REDUCERS, initializer=start_worker, env=WORKER_ENV)
    pending: deque[Future[list[R]]] = deque()
    last = pool.submit(_map_chunk, pickled, last_chunk := chunks.pop())  # Its result shows that the workers run.
    try:
        with use_one_thread():  # Idle threads would busy-wait on cores that the workers need.
            while chunks or pending:
                can_start = chunks and len(pending) < MAX_PENDING_PER_WORKER * workers
                is_ready = last.done() and not last.exception()
                if can_start and is_ready and sum(not future.done() for future in pending) < 3 * child_count:
                    pending.append(pool.submit(_map_chunk, pickled, chunks.popleft()))
                elif can_start and not (pending and pending[0].done()):
                    pending.append(Future())
                    pending[-1].set_result(list(map(function, chunks.popleft())))
                else:
                    yield from pending.popleft().result()
        yield from map(function, last_chunk) if last.exception() else last.result()
    finally:
        pool.shutdown(kill_workers=bool(pending) or not last.done())


def _start_worker(parent_id: int, initialiser: Initialiser) -> None:
    tune_process()
    threading.Thread(target=_exit_with_parent, args=[parent_id], daemon=True).start()
    if initialiser:
        initialiser()


def _exit_with_parent(parent_id: int) -> None:
    """A worker whose parent is killed would wait for tasks forever."""
    while os.getppid() == parent_id:
        time.sleep(1)
    os._exit(1)


_load_function = functools.lru_cache(1)(pickle.loads)


def _map_chunk(pickled_function: bytes, items: Sequence[object]) -> list[Any]:
    return list(map(_load_function(pickled_function), items))
