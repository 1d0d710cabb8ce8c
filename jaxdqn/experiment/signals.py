"""Turning Ctrl-C and SIGTERM into a request to save and stop."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass
class StopRequest:
    signal_number: int = 0  # 0 until one arrives.


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Records the first signal. A second Ctrl-C interrupts at once; schedulers repeat SIGTERM, so that does not."""
    request = StopRequest()

    def handle(number: int, frame: Any) -> None:
        if request.signal_number and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
