"""Learning curves with bands across seeds, as PNG, PDF or SVG."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdqn.errors import UsageError
from jaxdqn.experiment.folder import replacing
from jaxdqn.experiment.plan import label
from jaxdqn.experiment.result import Result
from jaxdqn.reports.statistics import bootstrap_interval, interquartile_mean

DEFAULT_CURVES = ("return", "loss", "q")
MOST_LINES = 32
TITLES = {
    "return": "Training return",
    "loss": "Loss",
    "loss_std": "Spread of the loss",
    "q": "Mean Q-value",
    "score": "Evaluation score",
    "win_rate": "Share of boards won",
    "q_error": "Distance from the optimal Q-values",
}
_LOGARITHMIC = ("loss", "loss_std", "q_error")
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#555555",
    "#882255",
)  # Colour-blind safe.
_STYLE = {
    "text.parse_math": False,  # A folder's name is text.
    "pdf.fonttype": 42,  # Journals refuse Type 3 fonts.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


class Line(NamedTuple):
    """The seeds of one setting."""

    name: str
    result: Result
    runs: list[int]


@contextlib.contextmanager
def figure_file(out: str | Path, width: float, height: float) -> Iterator[Any]:
    """A matplotlib figure, sized in inches, that is saved to `out` on leaving. It needs no display."""
    import matplotlib.figure  # Takes half a second, which the first training step need not wait for.

    out = Path(out)
    kind = out.suffix.lower().lstrip(".")
    if kind not in ("png", "pdf", "svg"):
        raise UsageError(f"out must end in .png, .pdf or .svg, not {out.name!r}")
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = matplotlib.figure.Figure((width, height), layout="constrained")
        yield figure
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as file:
            figure.savefig(file, format=kind, dpi=150)


def lines_of(result: Result, name: str = "") -> list[Line]:
    """One line for each combination of swept settings."""
    plan = result.plan
    firsts = plan.runs[:: plan.seeds]
    return [
        Line(f"{name} {label(run.settings)}".strip(), result, list(range(run.number, run.number + plan.seeds)))
        for run in firsts
    ]


def draw_curve(axes: Any, lines: Sequence[Line], curve: str) -> None:
    """Draws each line's interquartile mean across seeds, with its 95% interval as a band."""
    from matplotlib import ticker

    positive = True
    for index, line in enumerate(lines):
        style = {
            "color": _COLOURS[index % len(_COLOURS)],
            "linestyle": ("-", "--", ":", "-.")[index // len(_COLOURS) % 4],
        }
        has_curve = curve in line.result.curves
        steps, values = line.result.curve(curve, line.runs) if has_curve else (np.zeros(0), np.zeros((1, 0)))
        values = np.where(np.isfinite(values), values, np.nan).T
        shown = ~np.isnan(values).all(-1)
        steps, values = steps[shown], values[shown]
        middle = interquartile_mean(values)
        positive &= bool((middle > 0).all())
        axes.plot(
            steps, middle, linewidth=1.2, marker="o" if len(steps) < 8 else None, markersize=3, label=line.name, **style
        )
        if len(line.runs) > 1 and len(steps):
            every = -(-len(steps) // 500)
            low, high = np.array([bootstrap_interval(point, 200) for point in values[::every]]).T
            axes.fill_between(steps[::every], low, high, color=style["color"], alpha=0.2, linewidth=0)
    if curve in _LOGARITHMIC and positive and axes.dataLim.height > 0:
        logarithmic(axes.yaxis)
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.set(xlabel="Environment steps", ylabel=TITLES.get(curve, curve))


def logarithmic(axis: Any) -> None:
    """A log scale whose labels are plain numbers."""
    from matplotlib import ticker

    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    low, high = axis.get_view_interval()
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def add_legend(figure: Any, axes: Any, names: Sequence[str], columns: int) -> None:
    figure.legend(axes.lines[: len(names)], names, loc="outside lower center", ncols=columns, frameon=False)


def plot(*experiments: Result | str | Path, out: str | Path, curves: Sequence[str] = DEFAULT_CURVES) -> Path:
    """Plots `curves`, any columns of curves.csv, for experiments or their folders. Returns `out`."""
    results = [item if isinstance(item, Result) else Result(item) for item in experiments]
    if not results or not curves:
        raise UsageError("plot needs at least one experiment and one curve")
    for curve in curves:
        next((result for result in results if curve in result.curves), results[0]).curve(curve)
    names = [result.path.resolve().name if result.path else f"experiment {i + 1}" for i, result in enumerate(results)]
    if len(set(names)) < len(names):
        names = [str(result.path) for result in results]
    lines = [
        line
        for result, name in zip(results, names, strict=True)
        for line in lines_of(result, name if len(results) > 1 else "")
    ]
    title = (
        f"{results[0].config.env}: "
        if len({line.result.plan.runs[line.runs[0]].config.env for line in lines}) == 1
        else ""
    )
    title += (
        "interquartile mean across seeds, with 95% intervals"
        if any(len(line.runs) > 1 for line in lines)
        else "one seed"
    )
    if len(lines) > MOST_LINES:
        title += f" (the best {MOST_LINES} of {len(lines)} settings)"
        lines = sorted(lines, key=_final_score, reverse=True)[:MOST_LINES]
    legend = [_legend_name(line) for line in lines]
    width = max(3.4 * len(curves), 5)
    columns = max(1, min(len(lines), int(width * 13 // (max(map(len, legend)) + 8))))
    with figure_file(out, width, 3 + 0.18 * -(-len(lines) // columns)) as figure:
        panels = figure.subplots(1, len(curves), squeeze=False)[0]
        for axes, curve in zip(panels, curves, strict=True):
            draw_curve(axes, lines, curve)
        figure.suptitle(title, fontsize=9)
        add_legend(figure, panels[0], legend, columns)
    return Path(out)


def _legend_name(line: Line) -> str:
    diverged = sum(line.result.runs[run]["diverged"] for run in line.runs)
    seeds = f"{len(line.runs)} seed{'s' * (len(line.runs) > 1)}" + (f", {diverged} diverged" if diverged else "")
    return f"{line.name} ({seeds})" if line.name else seeds


def _final_score(line: Line) -> float:
    scores = [line.result.runs[run]["score"] for run in line.runs]
    return float(interquartile_mean(np.array([-np.inf if score is None else score for score in scores])))
