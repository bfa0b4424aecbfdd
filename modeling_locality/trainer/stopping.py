"""Noting SIGTERM, Ctrl-C and a deadline, so that training can save before it stops."""

import math
import signal
import threading
import time
import types
from collections.abc import Iterator
from contextlib import contextmanager

_ECHO_SECONDS = 1.0  # launchers pass on a signal that the terminal has already delivered


class StopRequest:
    """`number` is the signal that arrived, or 0. A second Ctrl-C stops at once.

    The `deadline` is by `time.monotonic`, and counts only once training has gone past its `first_step`.
    """

    def __init__(self) -> None:
        self.deadline, self.first_step = math.inf, 0
        self.number = 0
        self._since = 0.0

    def _note(self, number: int, frame: types.FrameType | None) -> None:
        if not self.number:
            self.number, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            self.number = 0
            for number, handler in earlier.items():
                signal.signal(number, handler)
