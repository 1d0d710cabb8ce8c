"""The table and the plot of an ablation."""

import csv
import io
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdqn.experiment.files import write_text
from jaxdqn.experiment.plan import Plan
from jaxdqn.experiment.result import Result
from jaxdqn.reports import plots
from jaxdqn.reports.statistics import (
    FEWEST_FOR_DIFFERENCE,
    Estimate,
    difference,
    estimate,
    interval_kind,
    rank_settings,
)
from jaxdqn.reports.tables import Table, describe_estimates, number, with_interval
from jaxdqn.settings import names

TITLES = {
    "full": "replay + target",
    "replay-only": "replay only",
    "target-only": "target only",
    "neither": "neither",
    "linear": "linear",
}

# Mnih et al. 2015, Extended Data Tables 3 and 4, in the order of TITLES.
PUBLISHED = {
    "Breakout": (316.8, 240.7, 10.2, 3.2, 3.0),
    "Riverraid": (7446.6, 4102.8, 2867.7, 1453.0, 2346.9),
    "Seaquest": (2894.4, 822.6, 1003.0, 275.8, 656.9),
    "SpaceInvaders": (1088.9, 826.3, 373.2, 302.0, 301.3),
}
_MEASURES = {"score": "final score", "best_evaluation": "best evaluation", "win_rate": "final win rate"}
_AtBestRates = dict[str, tuple[float, list[float | None]]]  # For each measure, its best rate and the seeds' values.


def make_report(plans: Sequence[Plan], results: Sequence[Result | None]) -> dict[str, Any]:
    """From each cell's plan and result, by environment and then as in `TITLES`. None is an unfinished cell."""
    cells, first = [], plans[0]
    for plan, variant, result in zip(plans, itertools.cycle(TITLES), results):
        best = _at_best_rates(result) if result is not None else {}
        if variant == "full":
            full = best
        cells.append(_cell(plan.config.env, variant, result, best, {} if variant == "full" else full))
    return {
        "steps": first.config.steps,
        "num_envs": first.config.num_envs,
        "seeds": first.seeds,
        "learning_rates": [run.config.learning_rate for run in first.runs[:: first.seeds]],
        "cells": cells,
    }


def _cell(env: str, variant: str, result: Result | None, best: _AtBestRates, full: _AtBestRates) -> dict[str, Any]:
    published = dict(zip(TITLES, PUBLISHED.get(names.atari_game(env) or "", ()), strict=False)).get(variant)
    cell: dict[str, Any] = {
        "env": env,
        "variant": variant,
        "finished": result is not None,
        "score": None,
        "published": published,
    }
    if result is None:
        return cell
    for measure, (rate, scores) in best.items():
        cell |= _with_ends(measure, estimate(scores)) | {f"{measure}_learning_rate": rate}
        if measure in full:
            gap, verdict = difference(scores, full[measure][1])
            cell |= _with_ends(f"{measure}_difference", gap) | {f"{measure}_verdict": verdict}
    cell["interval_kind"] = interval_kind(result.plan.seeds)
    return cell | {"diverged": sum(run["diverged"] for run in result.runs), "runs": len(result.runs)}


def _at_best_rates(result: Result) -> _AtBestRates:
    best, seeds = np.nan_to_num(result.curve("score")[1], nan=-np.inf).max(-1), result.plan.seeds
    runs, found = [run | {"best_evaluation": value} for run, value in zip(result.runs, best, strict=True)], {}
    for measure in filter(runs[0].__contains__, _MEASURES):
        top = rank_settings(runs, seeds, measure)[0]
        rate = top["settings"].get("learning_rate", result.config.learning_rate)
        found[measure] = rate, [run[measure] for run in runs[top["first_run"] : top["first_run"] + seeds]]
    return found


def _with_ends(name: str, found: Estimate) -> dict[str, float | None]:
    return {name: found.value, f"{name}_low": found.low, f"{name}_high": found.high}


def ablation_table(report: Mapping[str, Any]) -> Table:
    """The table of what `jaxdqn.ablate` returns."""
    rows = []
    for env in dict.fromkeys(cell["env"] for cell in report["cells"]):
        cells = [cell for cell in report["cells"] if cell["env"] == env]
        for measure, title in _MEASURES.items():
            if any(measure in cell for cell in cells):
                rows.append([env, title, *(_entry(cell, measure, len(report["learning_rates"]) > 1) for cell in cells)])
            if any(f"{measure}_verdict" in cell for cell in cells):
                rows.append([env, f"{title}, less the full agent's", *(_difference(cell, measure) for cell in cells)])
        rows.append(
            [env, "diverged", *(f"{cell['diverged']} of {cell['runs']}" if cell["finished"] else "-" for cell in cells)]
        )
        if cells[0]["published"] is not None:
            rows.append([env, "published best, 10M steps", *(number(cell["published"]) for cell in cells)])
    note = (
        f"Steps: {report['steps']:,}. Environments per run: {report['num_envs']}. "
        f"Learning rate: {'best of ' * (len(report['learning_rates']) > 1)}"
        f"{', '.join(f'{rate:g}' for rate in report['learning_rates'])}. "
        f"Figures: {describe_estimates(report['seeds'])}."
    )
    if any("score_verdict" in cell for cell in report["cells"]) and report["seeds"] < FEWEST_FOR_DIFFERENCE:
        note += f" It takes {FEWEST_FOR_DIFFERENCE} seeds to tell columns apart."
    if len(report["learning_rates"]) > 1:
        note += " The rate is picked on the same seeds, so a figure leans high, and brackets are less sure."
    if any(cell["published"] is not None for cell in report["cells"]):
        note += " Published: Mnih et al. 2015."
    return Table(["env", "measure", *TITLES.values()], rows, note)


def _entry(cell: Mapping[str, Any], measure: str, name_rate: bool) -> str:
    if not cell["finished"]:
        return "unfinished"
    text = with_interval(cell[measure], cell[f"{measure}_low"], cell[f"{measure}_high"], measure)
    return f"{text} at {cell[f'{measure}_learning_rate']:g}" if name_rate and cell[measure] is not None else text


def _difference(cell: Mapping[str, Any], measure: str) -> str:
    if f"{measure}_verdict" not in cell:
        return ""
    name, verdict = f"{measure}_difference", cell[f"{measure}_verdict"]
    if cell[name] is None:
        return verdict
    value, low, high = (number(cell[name + end], measure) for end in ("", "_low", "_high"))
    return f"{value} [{low}, {high}]: {verdict}" if cell["interval_kind"] else f"{value}: {verdict}"


def save_ablation(folder: Path, report: Mapping[str, Any], results: Sequence[Result | None]) -> None:
    """Writes ablation.md, ablation.csv and ablation.png. `results` are in the order of the report's cells."""
    cells, text = report["cells"], io.StringIO()
    write_text(folder / "ablation.md", ablation_table(report).markdown())
    writer = csv.DictWriter(text, list(dict.fromkeys(name for cell in cells for name in cell)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(cells)
    write_text(folder / "ablation.csv", text.getvalue())
    draw_ablation(folder / "ablation.png", report, results)


def draw_ablation(out: Path, report: Mapping[str, Any], results: Sequence[Result | None]) -> None:
    """Each finished cell's curves at its best rate. Without any, nothing is written."""
    lines: dict[str, list[plots.Line]] = {}
    for cell, result in zip(report["cells"], results, strict=True):
        if result is not None:
            best = plots.lines_of(result)[report["learning_rates"].index(cell["score_learning_rate"])]
            lines.setdefault(cell["env"], []).append(best._replace(name=TITLES[cell["variant"]]))
    if not lines:
        return
    with plots.figure_file(out, 10.2, 3.2 * len(lines)) as figure:
        for part, env in zip(figure.subfigures(len(lines), squeeze=False)[:, 0], lines, strict=True):
            panels = part.subplots(1, 3)
            for axes, curve in zip(panels, ("score", "loss", "q"), strict=True):
                plots.draw_curve(axes, lines[env], curve)
            part.suptitle(f"{env}: {plots.describe_lines(lines[env])}", fontsize=9)
            plots.add_legend(part, panels[0], [line.name for line in lines[env]], len(TITLES))
