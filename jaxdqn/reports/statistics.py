"""Interquartile means with bootstrap intervals across seeds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A value and its 95% interval; None where there is none."""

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


def bootstrap_interval(values: np.ndarray, resamples: int = 2000) -> tuple[float, float]:
    """The 95% percentile interval of the interquartile mean of `values` (seeds,); NaN for fewer than two."""
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return np.nan, np.nan
    resamples = min(resamples, max(100, 4_000_000 // len(values)))
    means = np.sort(interquartile_mean(np.random.default_rng(0).choice(values, (resamples, len(values)))))
    return means[resamples // 40], means[-1 - resamples // 40]


def estimate(scores: Sequence[float | None] | np.ndarray) -> Estimate:
    """Across seeds. None, a diverged seed, ranks below every score: dropping it would flatter unstable settings."""
    values = np.array([-np.inf if score is None else score for score in scores], float)
    numbers = (interquartile_mean(values), *bootstrap_interval(values))
    return Estimate(*(float(number) if np.isfinite(number) else None for number in numbers))


def rank_settings(runs: Sequence[Mapping[str, Any]], seeds: int, measure: str = "score") -> list[dict[str, Any]]:
    """For each combination of swept settings in `Result.runs`, best first: its estimate and its diverged seeds."""
    cells = []
    for start in range(0, len(runs), seeds):
        cell = runs[start : start + seeds]
        value, low, high = estimate([run.get(measure) for run in cell])
        diverged = sum(run["diverged"] for run in cell)
        cells.append(
            {
                "settings": cell[0]["settings"],
                measure: value,
                "interval": [low, high],
                "diverged": diverged,
                "first_run": start,
            }
        )
    return sorted(cells, key=lambda cell: np.inf if cell[measure] is None else -cell[measure])
