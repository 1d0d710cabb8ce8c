"""Tables of results, as rows of text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxdqn.experiment.plan import label
from jaxdqn.reports.statistics import estimate, rank_settings

MOST_SEEDS_LISTED = 32
_SHARES = ("win_rate", "seen_win_rate", "unseen_win_rate", "human_normalized")


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        text = "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
        return f"{text}\n\n{self.note}\n" if self.note else f"{text}\n"


def number(value: float | None, measure: str = "score") -> str:
    if value is None:
        return "-"
    if measure in _SHARES and 0.9999 < value < 1:
        return "99.99%"  # Only a clean sweep may read as 100%.
    return f"{value:.2%}" if measure in _SHARES else f"{value:,.1f}" if abs(value) >= 100 else f"{value:.2f}"


def with_interval(value: float | None, low: float | None, high: float | None, measure: str = "score") -> str:
    text = number(value, measure)
    return text if value is None or high is None else f"{text} [{number(low, measure)}, {number(high, measure)}]"


def results_table(runs: Sequence[Mapping[str, Any]], seeds: int) -> Table:
    """`Result.runs` by seed, or for a sweep by settings, best first."""
    measures = [
        name for name in ("score", *_SHARES) if name == "score" or any(run.get(name) is not None for run in runs)
    ]

    def across(cell: Sequence[Mapping[str, Any]]) -> list[str]:
        estimates = [with_interval(*estimate([run.get(name) for run in cell]), name) for name in measures]
        return [*estimates, f"{sum(run['diverged'] for run in cell)} of {len(cell)}"]

    header = [*(name.replace("_", " ") for name in measures), "diverged"]
    note = "IQM: interquartile mean across seeds [95% bootstrap interval]." if seeds > 1 else ""
    if cut_off := sum(run["cut_off"] for run in runs):
        note += f" Evaluation episodes cut off at eval_max_steps: {cut_off}."
    if runs[0]["settings"]:
        starts = [cell["first_run"] for cell in rank_settings(runs, seeds)]
        rows = [[label(runs[start]["settings"]), *across(runs[start : start + seeds])] for start in starts]
        return Table(["settings (IQM, best first)", *header], rows, note.strip())
    listed = runs if seeds <= MOST_SEEDS_LISTED else [run for run in runs if run["diverged"]][:MOST_SEEDS_LISTED]
    rows = [
        [str(run["seed"]), *(number(run.get(name), name) for name in measures), "yes" if run["diverged"] else "no"]
        for run in listed
    ]
    return Table(["seed", *header], [*rows, ["IQM", *across(runs)]] if seeds > 1 else rows, note.strip())
