"""The benchmarks' timer."""

import statistics
import timeit
from collections.abc import Callable


def measure_milliseconds(call: Callable[[], object], repeats: int, warm_up: bool = True) -> float:
    """The median duration of `repeats` calls, after one untimed call if `warm_up`."""
    if warm_up:
        call()
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=repeats))
