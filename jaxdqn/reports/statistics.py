"""Interquartile means across seeds, and how far they can be trusted."""

import functools
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxdqn.settings import names
from jaxdqn.settings.config import GAME_SETTINGS, SCORING_SETTINGS

# If a quarter of all seeds fail, nine seeds show no failure 7.5% of the time. No method can then promise 95%.
FEWEST_FOR_INTERVAL = 10
FEWEST_FOR_DIFFERENCE = 4  # By chance alone, three seeds all beat three others, or all lose, one time in ten.

Verdict = Literal["better", "worse", "cannot tell"]


class Estimate(NamedTuple):
    """A value and the ends of its `interval`; None where there is none."""

    value: float | None
    low: float | None
    high: float | None


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis without the lowest and highest quarter, rounded down. NaNs are left out."""
    ordered, count = np.sort(values, -1), (~np.isnan(values)).sum(-1, keepdims=True)
    rank = np.arange(values.shape[-1])
    middle = (rank >= count // 4) & (rank < count - count // 4)
    with np.errstate(invalid="ignore"):
        return np.where(middle, ordered, 0).sum(-1) / middle.sum(-1)


def interval_kind(seeds: int) -> str | None:
    """What `interval` gives for this many seeds, as tables, plots and JSON name it."""
    return None if seeds < 2 else "range" if seeds < FEWEST_FOR_INTERVAL else "95% interval"


def interval(values: np.ndarray) -> tuple[float, float]:
    """The 95% interval of the interquartile mean of `values` (seeds,); of few seeds their range; of one, NaN."""
    ordered = np.sort(values[~np.isnan(values)])
    count = len(ordered)
    if count < 2:
        return np.nan, np.nan
    if count < FEWEST_FOR_INTERVAL:
        return ordered[0], ordered[-1]
    return _central(ordered[_resampled_middles(count)].mean(-1), count)


def _central(resampled: np.ndarray, count: int) -> tuple[float, float]:
    """The 95% interval of a figure of `count` seeds, from its value in each bootstrap resample."""
    means = np.sort(resampled)
    # A plain bootstrap is too narrow: it takes the sample's spread for the true one. So reach further into its tails,
    # by the standard deviation of Student's t times Bessel's correction.
    tail = int(len(means) * NormalDist().cdf(-1.96 * (count / (count - 3)) ** 0.5))
    return means[tail], means[-1 - tail]


@functools.lru_cache(maxsize=8)
def _resampled_middles(count: int) -> np.ndarray:
    """Ranks (resamples, about count / 2): the middle half of each bootstrap resample of `count` sorted values."""
    resamples = min(4000, max(200, 4_000_000 // count))
    ranks = np.sort(np.random.default_rng(0).integers(count, size=(resamples, count), dtype=np.int32))
    return ranks[:, count // 4 : count - count // 4].copy()


def ranked(scores: Sequence[float | None] | np.ndarray) -> np.ndarray:
    """None, a diverged seed, ranks below every score: dropping it would flatter unstable settings."""
    return np.array([-np.inf if score is None else score for score in scores], float)


def estimate(scores: Sequence[float | None] | np.ndarray) -> Estimate:
    """Across seeds, of which any may be None."""
    values = ranked(scores)
    return _finite(interquartile_mean(values), *interval(values))


def _finite(*numbers: Any) -> Estimate:
    return Estimate(*(float(number) if np.isfinite(number) else None for number in numbers))


def difference(scores: Sequence[float | None], baseline: Sequence[float | None]) -> tuple[Estimate, Verdict]:
    """The `estimate` of `scores` less that of `baseline`, which has as many seeds, with the ends of `interval_kind`.

    Of few seeds these are the range over all pairs, so a verdict needs every seed of one side above the other side's.
    """
    ours, theirs, count = np.sort(ranked(scores)), np.sort(ranked(baseline)), len(scores)
    if count < 2:
        low = high = np.nan
    elif count < FEWEST_FOR_INTERVAL:
        low, high = _gap(ours[[0, -1]], theirs[[-1, 0]])
    else:
        middles = _resampled_middles(count)  # Taken in reverse for the other side, so that the two are independent.
        low, high = _central(_gap(ours[middles].mean(-1), theirs[middles[::-1]].mean(-1)), count)
    found = _finite(_gap(interquartile_mean(ours), interquartile_mean(theirs)), low, high)
    if count < FEWEST_FOR_DIFFERENCE or low <= 0 <= high:
        return found, "cannot tell"
    return found, "better" if low > 0 else "worse"


def _gap(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Two diverged figures are level."""
    with np.errstate(invalid="ignore"):
        return np.where(ours == theirs, 0, ours - theirs)


def task_of(settings: Mapping[str, Any], *, scored: bool = True) -> dict[str, Any]:
    """Those of `settings` that must agree for results to be compared: the game's, and if `scored` the evaluation's."""
    return {name: value for name, value in settings.items() if name in GAME_SETTINGS + SCORING_SETTINGS * scored}


def task_key(task: Mapping[str, Any]) -> tuple[Any, ...]:
    """Equal for the same task, however its environment is spelt."""
    return tuple(names.canonical(value) if name == "env" else value for name, value in task.items())


def rank_settings(runs: Sequence[Mapping[str, Any]], seeds: int, measure: str = "score") -> list[dict[str, Any]]:
    """For each point of the sweep in `Result.runs`, its estimate and its diverged seeds.

    Tasks are never ranked against each other. They follow in the sweep's order, each with its best point first.
    """
    by_task: dict[Any, list[dict[str, Any]]] = {}
    for start in range(0, len(runs), seeds):
        cell = runs[start : start + seeds]
        value, low, high = estimate([run.get(measure) for run in cell])
        task = task_of(cell[0]["settings"])
        by_task.setdefault(task_key(task), []).append(
            {
                "task": task,
                "settings": cell[0]["settings"],
                measure: value,
                "interval": [low, high],
                "interval_kind": interval_kind(seeds),
                "diverged": sum(run["diverged"] for run in cell),
                "first_run": start,
            }
        )
    return [
        cell | {"rank": rank}
        for cells in by_task.values()
        for rank, cell in enumerate(sorted(cells, key=lambda x: np.inf if x[measure] is None else -x[measure]), 1)
    ]
