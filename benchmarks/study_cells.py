"""The finished cells of the studies: each is one experiment's scores and thinned curves, as a file of JSON.

python benchmarks/study_cells.py FOLDER FILE COMMAND < ORIGIN    saves one, as `scripts/study` does; see provenance.py
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

import jaxdqn
from jaxdqn.experiment.files import write_text
from jaxdqn.experiment.plan import Plan
from jaxdqn.settings.config import FIELDS

RESULTS = Path(__file__).resolve().parent / "results/studies"
FORMAT = 1
_AT_A_POINT = ("score", "diverged", "win_rate", "q_error")
_OVER_AN_INTERVAL = ("return", "loss", "q")
_LOG_POINTS = 20  # Kept, besides those with an evaluation.


class Cell:
    """Has as much of a `jaxdqn.Result` as the tables and plots read."""

    def __init__(self, path: Path) -> None:
        self.record = json.loads(path.read_text())
        if self.record["format"] > FORMAT:
            raise ValueError(f"{path} has format {self.record['format']}, newer than this jaxdqn's {FORMAT}")
        self.config, self.runs = jaxdqn.Config(**self.record["settings"]), self.record["runs"]
        self.plan = Plan(self.config, self.record["seeds"], self.record["seed"], self.record["sweep"])
        self.curves = {name: np.array(values, float) for name, values in self.record["curves"].items()}

    def curve(self, name: str, runs: list[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Steps (points,) and values (runs, points), with NaN where a run has none."""
        return np.array(self.record["steps"]), self.curves[name][slice(None) if runs is None else runs]


def save(result: jaxdqn.Result, path: Path, command: str, origin: dict[str, str]) -> None:
    summary, plan, (steps, curves) = result.summary(), result.plan, thinned(result)
    if not summary["finished"]:
        raise ValueError(f"{result.path} has not finished")
    record = {
        "format": FORMAT,
        "command": command,
        **origin,
        **{name: summary[name] for name in ("device", "precision", "versions")},
        "train_seconds": round(summary["train_seconds"]),
        "settings": {name: getattr(plan.config, name) for name in FIELDS},
        "seeds": plan.seeds,
        "seed": plan.seed,
        "sweep": plan.sweep,
        "runs": result.runs,
        "steps": steps.tolist(),
        "curves": {name: _rounded(values) for name, values in curves.items()},
    }
    lines = (f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in record.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def thinned(result: jaxdqn.Result) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Steps (points,) and curves (runs, points). A point that is kept takes in the intervals of those dropped."""
    steps, scores = result.curve("score")
    kept = ~np.isnan(scores).all(0)
    kept[:: -max(1, len(steps) // _LOG_POINTS)] = True
    starts = np.r_[0, np.flatnonzero(kept)[:-1] + 1]

    def pooled(values: np.ndarray) -> np.ndarray:
        known = ~np.isnan(values)
        return np.add.reduceat(np.where(known, values, 0), starts, 1) / np.add.reduceat(known, starts, 1, int)

    curves = {name: result.curve(name)[1][:, kept] for name in _AT_A_POINT if name in result.curves}
    with np.errstate(invalid="ignore"):
        curves |= {name: pooled(result.curve(name)[1]) for name in _OVER_AN_INTERVAL}
        squares = pooled(result.curve("loss_std")[1] ** 2 + result.curve("loss")[1] ** 2)
        return steps[kept], curves | {"loss_std": np.sqrt(np.maximum(squares - curves["loss"] ** 2, 0))}


def _rounded(curves: np.ndarray) -> list[list[Any]]:
    return [[float(f"{value:.4g}") if np.isfinite(value) else None for value in curve] for curve in curves]


if __name__ == "__main__":
    folder, file, command = sys.argv[1:]
    save(jaxdqn.load(folder), Path(file), command, json.load(sys.stdin))
