"""curves.csv: one row for each run at each log point, appended as training goes."""

import csv
import io
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdqn.experiment.folder import damaged, write_text

_COUNTS = ("run", "seed", "env_steps", "updates", "target_syncs", "episodes", "diverged")


def _text(rows: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def append(path: Path, columns: Sequence[str], point: Mapping[str, Any]) -> None:
    """Adds a log point, given as one sequence over runs for each column it has. NaN is written as an empty cell."""
    blank = [""] * len(point["run"])
    cells = [np.asarray(point[name]).astype(str) if name in point else blank for name in columns]
    with path.open("a", encoding="utf-8", newline="") as file:
        file.write(_text([["" if cell == "nan" else cell for cell in row] for row in zip(*cells, strict=True)]))


def make_durable(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def _read_rows(path: Path, columns: Sequence[str]) -> list[list[str]]:
    """The whole rows; a last line that a crash or a writer left unfinished is not one."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        header, *rows = csv.reader(io.StringIO(text[: text.rfind("\n") + 1]))
    except FileNotFoundError:
        return []
    except (OSError, ValueError, csv.Error) as error:
        raise damaged(path, error) from None
    if header != list(columns) or any(len(row) != len(header) for row in rows):
        raise damaged(path, "its columns are not those of the experiment")
    return rows


def read(path: Path, columns: Sequence[str], swept: Collection[str]) -> dict[str, np.ndarray]:
    """Each column as an array: the `swept` settings as text, counts as integers, the rest as floats."""
    rows, table = _read_rows(path, columns), {}
    for name, cells in zip(columns, zip(*rows, strict=True) if rows else [()] * len(columns), strict=True):
        kind = str if name in swept else int if name in _COUNTS else float
        try:
            table[name] = np.array([kind(cell or "nan") for cell in cells], kind)
        except ValueError as error:
            raise damaged(path, f"column {name}: {error}") from None
    return table


def rewind(path: Path, columns: Sequence[str], runs: Collection[int], env_steps: int) -> None:
    """Drops what `runs` logged after `env_steps`, which they are about to repeat."""
    run, steps, names = columns.index("run"), columns.index("env_steps"), set(map(str, runs))
    kept = [row for row in _read_rows(path, columns) if row[run] not in names or int(row[steps]) <= env_steps]
    write_text(path, _text([columns, *kept]))
