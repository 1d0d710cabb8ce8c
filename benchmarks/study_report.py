"""Writes the studies' tables into the docs and draws their plots, from the cells in benchmarks/results/studies.

python benchmarks/study_report.py
"""

import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from study_cells import RESULTS, Cell
from tables import with_text

from jaxdqn.reports import ablation_report, plots
from jaxdqn.reports.statistics import Estimate, estimate
from jaxdqn.reports.tables import Table, describe_estimates, number

DOCS = Path(__file__).parents[1] / "docs"
LEARNED = {"win_rate": 0.9, "score": 475}  # On Gridworld, and on CartPole.
LAGS = {"hard": (1, 10, 100, 1000, 10000), "soft": (10, 100, 1000, 10000)}  # Updates.


class Report(NamedTuple):
    table: Table
    draw: Callable[[Path], None] | None = None


def cell(name: str) -> Cell:
    path = RESULTS / f"{name}.json"
    return Cell(path) if path.exists() else sys.exit(f"{path} is missing; scripts/study makes it")


def across_seeds(values: Any, *, worst: float = -np.inf) -> Estimate:
    """A seed without a value, as after diverging, counts as the `worst`."""
    values = np.array(values, float)
    return estimate(np.where(np.isnan(values), worst, values))


def bracketed(found: Estimate, measure: str = "score") -> str:
    """A dash stands where too many seeds have no value."""
    value, low, high = (number(x, measure) for x in found)
    return f"{value} [{low}, {high}]"


def final(runs: list[dict], measure: str) -> str:
    worst = np.inf if measure in ("q_error", "q_bias") else -np.inf
    return bracketed(across_seeds([run[measure] for run in runs], worst=worst), measure)


def figures(cells: list[Cell]) -> str:
    (seeds,) = {found.plan.seeds for found in cells}
    diverged = [run["diverged"] for found in cells for run in found.runs]
    return f"Figures: {describe_estimates(seeds)}. Diverged: {sum(diverged)} of {len(diverged)}. {measured_on(cells)}"


def measured_on(cells: list[Cell]) -> str:
    records = [found.record for found in cells]
    machines = {f"{x['processor'] if x['device'] == 'cpu' else x['device']} in {x['precision']}" for x in records}
    return f"Measured on {', and '.join(sorted(machines))}."


def variants() -> Report:
    names = ("plain", "double", "dueling", "n-step", "prioritized", "munchausen", "layer-norm")
    measures, cells = ("win_rate", "q_error", "q_bias"), {name: cell(f"variants/{name}") for name in names}
    rows = [[name, *(final(found.runs, measure) for measure in measures)] for name, found in cells.items()]
    return Report(Table(["switch", *measures], rows, figures(list(cells.values()))))


def holdout() -> Report:
    found, rows = cell("holdout"), []
    for line in plots.lines_of(found):
        runs = [found.runs[run] for run in line.runs]
        rows.append([runs[0]["settings"]["mode"], final(runs, "seen_win_rate"), final(runs, "unseen_win_rate")])
    return Report(Table(["trained in mode", "seen boards won", "unseen boards won"], rows, figures([found])))


def later_half(found: Cell, curve: str) -> np.ndarray:
    values = found.curve(curve)[1]
    return values[:, values.shape[1] // 2 :]


def loss_spread(found: Cell) -> np.ndarray:
    """The standard deviation of the updates' losses, (runs,): that within the log intervals and that between them."""
    return np.sqrt((later_half(found, "loss_std") ** 2).mean(-1) + later_half(found, "loss").var(-1))


def oscillation(curves: np.ndarray) -> np.ndarray:
    """For curves (runs, points) that ought to fall: the mean rise from point to point, as a share of the level."""
    return np.maximum(np.diff(curves), 0).mean(-1) / curves.mean(-1)


def highest_q(found: Cell) -> np.ndarray:
    return np.where(found.curve("diverged")[1].any(-1), np.nan, np.nanmax(found.curve("q")[1], -1))


def ablation(study: str, env: str) -> Report:
    """What `jaxdqn ablate` gives, with rows on the loss and the Q-values."""
    cells = [cell(f"{study}/{env}/{variant}") for variant in ablation_report.TITLES]
    report = ablation_report.make_report([found.plan for found in cells], cells)
    header, rows, note = ablation_report.ablation_table(report)
    for title, measure in {
        "loss": lambda found: later_half(found, "loss").mean(-1),
        "spread of the loss": loss_spread,
        "highest mean Q-value": highest_q,
    }.items():
        rows.append([env, title, *(bracketed(across_seeds(measure(found), worst=np.inf)) for found in cells)])
    table = Table(header[1:], [row[1:] for row in rows], f"{note} {measured_on(cells)}")
    return Report(table, lambda out: ablation_report.draw_ablation(out, report, cells))


def sync_measures(found: Cell) -> dict[str, Estimate]:
    """The first three are drawn."""
    measure, least = "win_rate" if "win_rate" in found.curves else "score", partial(across_seeds, worst=np.inf)
    steps, scores = found.curve(measure)
    learned, last = scores >= LEARNED[measure], np.array([run[measure] for run in found.runs], float)
    time = least(np.where(learned.any(-1), steps[learned.argmax(-1)] / 1000, np.nan))
    if measure == "score":
        measures = {
            "mean score, second half": across_seeds(later_half(found, "score").mean(-1)),
            f"thousand steps to {LEARNED[measure]}": time,
            "highest mean Q-value": least(highest_q(found)),
            "final score": across_seeds(last),
        }
    else:
        measures = {
            "final win rate, %": across_seeds(100 * last),
            f"thousand steps to {LEARNED[measure]:.0%}": time,
            "Q-error oscillation, %": least(100 * oscillation(later_half(found, "q_error"))),
            "final Q error": least([run["q_error"] for run in found.runs]),
        }
    return measures | {"loss oscillation": least(loss_spread(found) / later_half(found, "loss").mean(-1))}


def sync(preset: str) -> Report:
    cells = {(kind, lag): cell(f"sync-{preset}/{kind}-{lag}") for kind, lags in LAGS.items() for lag in lags}
    measures = {key: sync_measures(found) for key, found in cells.items()}
    names = list(measures["hard", 1])

    def draw(out: Path) -> None:
        with plots.figure_file(out, 10.2, 3.1) as figure:
            panels = figure.subplots(1, 3, sharex=True)
            for axes, name in zip(panels, names, strict=False):
                for kind, lags in LAGS.items():
                    value, low, high = np.array([measures[kind, lag][name] for lag in lags], float).T
                    axes.plot(lags, value, "o-", markersize=3, label=f"{kind} sync")
                    axes.fill_between(lags, low, high, alpha=0.2)
                axes.set(xlabel="Lag in updates: the period, or 1 / tau", ylabel=name)
            plots.logarithmic(panels[0].xaxis)
            plots.logarithmic(panels[-1].yaxis)
            panels[0].legend(frameon=False)
            figure.suptitle(f"{preset}: {plots.describe_lines(plots.lines_of(cells['hard', 1]))}", fontsize=9)

    rows = [[f"{kind}, {lag:,}", *map(bracketed, values.values())] for (kind, lag), values in measures.items()]
    return Report(Table(["sync, lag", *names], rows, figures(list(cells.values()))), draw)


REPORTS: dict[str, Callable[[], Report]] = {
    "variants": variants,
    "holdout": holdout,
    "sync-gridworld": partial(sync, "gridworld"),
    "sync-cartpole": partial(sync, "cartpole"),
    "ablation-book": partial(ablation, "ablation-book", "gridworld"),
    "ablation-cartpole": partial(ablation, "ablation-cartpole", "CartPole-v1"),
}


def asked_for() -> Iterator[tuple[Path, str]]:
    """Each page that has a place for a report, and the report's name."""
    for page in sorted(DOCS.glob("*.md")):
        for name in re.findall(r"<!-- Written by benchmarks/study_report.py: (\S+) -->", page.read_text()):
            yield page, name


def with_table(page: Path, name: str, report: Report) -> str:
    return with_text(page, f"benchmarks/study_report.py: {name}", report.table.markdown())


if __name__ == "__main__":
    for page, name, report in [(page, name, REPORTS[name]()) for page, name in asked_for()]:
        page.write_text(with_table(page, name, report))
        if report.draw:
            report.draw(DOCS / f"pictures/{name}.png")
