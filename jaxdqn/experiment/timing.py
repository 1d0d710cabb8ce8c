"""Where an experiment's time goes."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from jaxdqn.backend import tuning


class Stopwatch:
    """Seconds by activity. Time in a nested activity counts for that one alone."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._open: list[str] = []

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        self._open.append(activity)
        start = time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            self.seconds[self._open.pop()] += elapsed
            if self._open:
                self.seconds[self._open[-1]] -= elapsed


def _in_a_thread(function: Callable[[Any], Any], argument: Any) -> Future[Any]:
    """An executor would refuse the work once the main thread has ended, though a user's other threads may train on."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(function(argument))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="jaxdqn-compile").start()
    return future


class Program:
    """A jitted function that compiles once. The time for which that holds up the caller is counted as compiling."""

    def __init__(self, jitted: Any, stopwatch: Stopwatch, compiler_options: dict[str, Any] | None = None) -> None:
        self._jitted, self._stopwatch = jitted, stopwatch
        self._options = tuning.compiler_options(compiler_options)
        self._compiling: Future[Any] | None = None
        self._executable: Any = None

    def prepare(self, *arguments: Any) -> Future[Any]:
        """Traces it now, and leaves XLA's part to another thread. Shapes will do as `arguments`."""
        if self._compiling is None:
            with self._stopwatch.timing("compile"):
                self._compiling = _in_a_thread(self._jitted.lower(*arguments).compile, self._options)
        return self._compiling

    def compile(self, *arguments: Any) -> Any:
        """The executable."""
        if self._executable is None:
            with self._stopwatch.timing("compile"):
                self._executable = self.prepare(*arguments).result()
        return self._executable

    def __call__(self, *arguments: Any) -> Any:
        return self.compile(*arguments)(*arguments)


def speeds(env_steps: int, updates: int, seconds: float) -> dict[str, float | None]:
    """The speed fields of a summary, from counts over all runs."""
    counts = {"env_steps_per_second": env_steps, "updates_per_second": updates}
    return {name: count / seconds if seconds else None for name, count in counts.items()}
