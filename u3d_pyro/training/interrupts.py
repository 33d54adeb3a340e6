"""Ctrl-C and SIGTERM, deferred until the current step has ended."""

import signal
import threading
from typing import Any, Self

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class DeferredSignals:
    """Within it, the first signal is only recorded, and is raised on exit. A second Ctrl-C is raised immediately."""

    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {number: signal.signal(number, self._record) for number in SIGNALS}
        return self

    def _record(self, number: int, _frame: object) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if self.received and not (exception_type and issubclass(exception_type, Exception)):
            raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)


def ignore_signals(_worker_index: int) -> None:
    """For a data loader's worker, which the training process stops."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
