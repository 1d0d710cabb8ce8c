"""What the commands show: progress on stderr, results on stdout."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import rich.box
import rich.progress
import rich.table
from rich.console import Console

from jaxdqn.experiment.devices import is_leader
from jaxdqn.experiment.session import Progress
from jaxdqn.reports.tables import Table

_SECONDS_BETWEEN_LINES = 10


def _console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, quiet=not is_leader())


def note(text: str) -> None:
    _console(stderr=True).print(text, soft_wrap=True)


def say(text: str) -> None:
    _console().print(text, soft_wrap=True)


def show_json(report: Mapping[str, Any]) -> None:
    if is_leader():
        print(json.dumps(report, allow_nan=False))


def show_table(table: Table) -> None:
    console = _console()
    drawn = rich.table.Table(*table.header, box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in drawn.columns:
        column.overflow = "fold"
    for row in table.rows:
        drawn.add_row(*row)
    if not console.is_terminal:
        console.width = 400  # A file has room for whole rows.
    console.print(drawn)
    if table.note:
        say(table.note)


def speed_line(report: Mapping[str, Any]) -> str:
    return (
        f"{report['env_steps_per_second'] or 0:,.0f} steps/s and "
        f"{report['updates_per_second'] or 0:,.0f} updates/s over all runs; "
        f"{report['train_seconds']:.1f} s training, {report['compile_seconds']:.1f} s compiling "
        f"({report['device']}, {report['precision']}, {report['learner']} learner)"
    )


def _status(point: Progress) -> str:
    if not point.env_steps_per_second:
        return "compiling"
    minutes, seconds = divmod(round((point.total_env_steps - point.env_steps) / point.env_steps_per_second), 60)
    score = "" if math.isnan(point.score) else f"  training return {point.score:,.2f}"
    return f"{point.env_steps_per_second:,.0f} steps/s  {minutes // 60}:{minutes % 60:02}:{seconds:02} left{score}"


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, Progress], None]]:
    """A function that shows a named job's progress: as a bar on a terminal, and else as a line now and then."""
    console, printed_at = _console(stderr=True), time.monotonic()
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=14),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.fields[status]}", markup=False),
    )
    bar = rich.progress.Progress(*columns, console=console, refresh_per_second=2, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=None, status="compiling")

    def show(name: str, point: Progress) -> None:
        nonlocal printed_at
        bar.update(
            task, description=name, completed=point.env_steps, total=point.total_env_steps, status=_status(point)
        )
        if not console.is_terminal and time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES:
            note(f"{name} {point.env_steps / point.total_env_steps:4.0%}  {_status(point)}")
            printed_at = time.monotonic()

    with bar if console.is_terminal else contextlib.nullcontext():
        yield show
