"""Writes the studies' tables into the docs and draws their plots, from the cells in benchmarks/results/studies.

python benchmarks/study_report.py
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from study_cells import RESULTS, Cell
from tables import with_text

from jaxdqn.reports import ablation_report, plots
from jaxdqn.reports.statistics import Estimate, estimate
from jaxdqn.reports.tables import Table, describe_estimates, with_interval

DOCS = Path(__file__).parents[1] / "docs"
LEARNED = {"win_rate": 0.9, "score": 475}  # On Gridworld, and on CartPole.


def cell(name: str) -> Cell:
    return Cell(RESULTS / f"{name}.json")


def final(runs: list[dict], measure: str) -> str:
    return with_interval(*estimate([run[measure] for run in runs]), measure)


def figures(cells: list[Cell]) -> str:
    (seeds,) = {found.plan.seeds for found in cells}
    return f"Figures: {describe_estimates(seeds)}. {measured_on(cells)}"


def measured_on(cells: list[Cell]) -> str:
    records = [found.record for found in cells]
    machines = {f"{x['processor'] if x['device'] == 'cpu' else x['device']} in {x['precision']}" for x in records}
    return f"Measured on {', and '.join(sorted(machines))}."


def variants() -> Table:
    names = ("plain", "double", "dueling", "n-step", "prioritized", "munchausen", "layer-norm")
    measures, cells = ("win_rate", "q_error", "q_bias"), {name: cell(f"variants/{name}") for name in names}
    rows = [[name, *(final(found.runs, measure) for measure in measures)] for name, found in cells.items()]
    return Table(["switch", *measures], rows, figures(list(cells.values())))


def holdout() -> Table:
    found, rows = cell("holdout"), []
    for line in plots.lines_of(found):
        runs = [found.runs[run] for run in line.runs]
        rows.append([runs[0]["settings"]["mode"], final(runs, "seen_win_rate"), final(runs, "unseen_win_rate")])
    return Table(["trained in mode", "seen boards won", "unseen boards won"], rows, figures([found]))


def later_half(found: Cell, curve: str) -> np.ndarray:
    values = found.curve(curve)[1]
    return values[:, values.shape[1] // 2 :]


def loss_spread(found: Cell) -> np.ndarray:
    """The standard deviation of the updates' losses, (runs,): that within the log intervals and that between them."""
    return np.sqrt((later_half(found, "loss_std") ** 2).mean(-1) + later_half(found, "loss").var(-1))


def oscillation(curves: np.ndarray) -> np.ndarray:
    """For curves (runs, points) that ought to fall: the mean rise from point to point, as a share of the level."""
    return np.maximum(np.diff(curves), 0).mean(-1) / curves.mean(-1)


def ablation(study: str, *envs: str) -> tuple[Table, dict, list[Cell]]:
    """The table of `jaxdqn ablate`, with rows on the loss and the Q-values; and the arguments of its plot."""
    cells = [cell(f"{study}/{env}/{variant}") for env in envs for variant in ablation_report.TITLES]
    report = ablation_report.make_report([found.plan for found in cells], cells)
    table, width = ablation_report.ablation_table(report), len(ablation_report.TITLES)
    for number, env in enumerate(envs):
        for title, measure in {
            "loss": lambda found: later_half(found, "loss").mean(-1),
            "spread of the loss": loss_spread,
            "highest mean Q-value": lambda found: np.nanmax(found.curve("q")[1], -1),
        }.items():
            row = [with_interval(*estimate(measure(found))) for found in cells[number * width :][:width]]
            table.rows.append([env, title, *row])
    return table._replace(note=f"{table.note} {measured_on(cells)}"), report, cells


def delays(preset: str) -> dict[str, dict[int, Cell]]:
    """The cells of hard and of soft sync, by the updates that their targets lag."""
    found: dict[str, dict[int, Cell]] = {"hard": {}, "soft": {}}
    for path in sorted((RESULTS / f"sync-{preset}").glob("*.json"), key=lambda path: len(path.name)):
        kind, lag = path.stem.split("-")
        found[kind][int(lag)] = Cell(path)
    return found


def sync_measures(found: Cell) -> dict[str, Estimate]:
    graded = "win_rate" in found.curves
    measure = "win_rate" if graded else "score"
    steps, scores = found.curve(measure)
    learned = scores >= LEARNED[measure]
    # A seed that never got there is the slowest, which an estimate ranks at the bottom. Hence the signs.
    slowest, *ends = estimate(-np.where(learned.any(-1), steps[learned.argmax(-1)] / 1000, np.inf))
    time = Estimate(*(None if x is None else -x for x in (slowest, *ends[::-1])))
    loss = {"loss oscillation": estimate(loss_spread(found) / later_half(found, "loss").mean(-1))}
    if not graded:
        return {
            "final score": estimate([run["score"] for run in found.runs]),
            "mean score, second half": estimate(later_half(found, "score").mean(-1)),
            f"thousand steps to {LEARNED[measure]}": time,
            "highest mean Q-value": estimate(np.nanmax(found.curve("q")[1], -1)),
        } | loss
    return {
        "final win rate, %": estimate([100 * run["win_rate"] for run in found.runs]),
        f"thousand steps to {LEARNED[measure]:.0%}": time,
        "final Q error": estimate([run["q_error"] for run in found.runs]),
        "Q-error oscillation, %": estimate(100 * oscillation(later_half(found, "q_error"))),
    } | loss


def sync(preset: str) -> Table:
    cells = {f"{kind}, {lag:,}": found for kind, by_lag in delays(preset).items() for lag, found in by_lag.items()}
    measures = {name: sync_measures(found) for name, found in cells.items()}
    rows = [[name, *(with_interval(*x) for x in values.values())] for name, values in measures.items()]
    return Table(["sync, lag", *measures["hard, 1"]], rows, figures(list(cells.values())))


def draw_sync() -> None:
    drawn = {
        "gridworld": ("final win rate, %", "thousand steps to 90%", "Q-error oscillation, %"),
        "cartpole": ("final score", "thousand steps to 475", "highest mean Q-value"),
    }
    with plots.figure_file(DOCS / "pictures/sync.png", 10.2, 6) as figure:
        for part, (preset, names) in zip(figure.subfigures(len(drawn)), drawn.items(), strict=True):
            panels = part.subplots(1, len(names), sharex=True)
            for kind, by_lag in delays(preset).items():
                measures = [sync_measures(found) for found in by_lag.values()]
                for axes, name in zip(panels, names, strict=True):
                    value, low, high = np.array([found[name] for found in measures], float).T
                    axes.plot(list(by_lag), value, "o-", markersize=3, label=f"{kind} sync")
                    axes.fill_between(list(by_lag), low, high, alpha=0.2)
                    axes.set(xlabel="Lag in updates: the period, or 1 / tau", ylabel=name)
            plots.logarithmic(panels[0].xaxis)
            plots.logarithmic(panels[-1].yaxis)
            panels[0].legend(frameon=False)
            part.suptitle(f"{preset}: {plots.describe_lines(plots.lines_of(by_lag[10]))}", fontsize=9)


ABLATIONS = {"ablation-book": ("gridworld",), "ablation-cartpole": ("CartPole-v1",)}
TABLES = {
    "variants": variants,
    "holdout": holdout,
    "sync-gridworld": lambda: sync("gridworld"),
    "sync-cartpole": lambda: sync("cartpole"),
    **{study: lambda study=study: ablation(study, *ABLATIONS[study])[0] for study in ABLATIONS},
}


def tables_of_pages() -> Iterator[tuple[Path, str]]:
    """Each table that a page asks for, as the whole page with that table written in."""
    for page in sorted(DOCS.glob("*.md")):
        for writer, name in re.findall(r"<!-- Written by (benchmarks/study_report.py: (\S+)) -->", page.read_text()):
            yield page, with_text(page, writer, TABLES[name]().markdown())


if __name__ == "__main__":
    for page, text in tables_of_pages():
        page.write_text(text)
    for study, envs in ABLATIONS.items():
        ablation_report.draw_ablation(DOCS / f"pictures/{study}.png", *ablation(study, *envs)[1:])
    draw_sync()
