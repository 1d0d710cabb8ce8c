"""The runs of an experiment: every point of a sweep, with every seed."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdqn.errors import UsageError, unknown
from jaxdqn.settings import names
from jaxdqn.settings.config import FIELDS, PIECES, WITH_HIDDEN, Config
from jaxdqn.settings.values import clean_keys, read_count, read_number, read_setting

MAX_RUNS = 100_000
MAX_SEED = 2**31 - 1
_NOT_SWEPT = ("agent", "extra", "target_update", "learner", "checkpoint_seconds", "tensorboard", "wave_size")

# Settings that only some agents read. A sweep of one that none reads would seem to show that it does not matter.
_READ_IF: dict[tuple[str, ...], tuple[str, Callable[[Config], object]]] = {
    ("epsilon_start",): ("epsilon_steps above 0", lambda config: config.epsilon_steps),
    ("tau", "target_period"): ("target_network", lambda config: config.target_network),
    ("replay_capacity", "replay_share"): ("replay", lambda config: config.replay),
    ("replay_share_steps",): ("replay_share below 1", lambda config: config.replay and config.replay_share < 1),
    ("n_step_steps",): ("n_step_end below n_step", lambda config: config.shrinking is not None),
    ("priority_exponent", "importance_start"): ("prioritized", lambda config: config.prioritized),
    ("munchausen_temperature", "munchausen_scale"): ("munchausen", lambda config: config.munchausen),
    ("hidden",): (
        f"network {' or '.join(WITH_HIDDEN)}",
        lambda config: config.network in WITH_HIDDEN,
    ),
}


# The values of each setting, to train every combination of them; or chosen points, each the settings of its runs.
Sweep = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]]


class Run(NamedTuple):
    number: int
    seed: int
    settings: dict[str, Any]  # The swept ones.
    config: Config


@dataclasses.dataclass(frozen=True)
class Plan:
    """Runs are in the order of the points, or of `itertools.product` over a grid, with the seeds changing fastest."""

    config: Config
    seeds: int = 1
    seed: int = 0
    sweep: Sweep = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "seeds", read_count("seeds", self.seeds, low=1, high=MAX_RUNS))
        object.__setattr__(self, "seed", read_count("seed", self.seed, low=0, high=MAX_SEED - self.seeds + 1))
        read = self._read_grid if isinstance(self.sweep, Mapping) else self._read_points
        object.__setattr__(self, "sweep", read(self.sweep))
        if len({tuple(run.settings.values()) for run in self.runs}) * self.seeds < len(self.runs):
            raise UsageError("two points of the sweep have the same settings")
        for settings, (needed, is_read) in _READ_IF.items():
            for name in set(self.swept) & set(settings):
                if not any(is_read(run.config) for run in self.runs):
                    raise UsageError(f"a sweep of {name} changes nothing without {needed}")

    def _read_grid(self, sweep: Any) -> dict[str, tuple[Any, ...]]:
        grid = {}
        for name, values in clean_keys(sweep, self.config.extra).items():
            self._check_swept(name)
            if isinstance(values, str) or not hasattr(values, "__iter__"):
                raise UsageError(f"the sweep of {name} must be a list of values, not {values!r}")
            grid[name] = tuple(self._read_value(name, value) for value in values)
            if not grid[name] or len(set(grid[name])) < len(grid[name]):
                raise UsageError(f"the sweep of {name} needs one or more values, each once")
        if {"tau", "target_period"} <= grid.keys():
            raise UsageError("tau and target_period exclude each other: give each its own points, or its own sweep")
        self._check_count(math.prod(map(len, grid.values())))
        return grid

    def _read_points(self, sweep: Any) -> list[dict[str, Any]]:
        if not isinstance(sweep, Sequence) or not sweep or not all(isinstance(point, Mapping) for point in sweep):
            raise UsageError(
                "sweep must be a dict of lists, as in {'gamma': [0.9, 0.99]}, or a list of dicts, one for each point"
            )
        self._check_count(len(sweep))
        points = [clean_keys(point, self.config.extra) for point in sweep]
        for name in itertools.chain(*points):
            self._check_swept(name)
        return [{name: self._read_value(name, value) for name, value in point.items()} for point in points]

    def _check_swept(self, name: str) -> None:
        if name not in FIELDS and name not in self.config.extra:
            raise unknown("setting to sweep", name, [*FIELDS, *self.config.extra])
        if name in _NOT_SWEPT:
            raise UsageError(f"{name} cannot be swept: all runs of an experiment share it")

    def _check_count(self, points: int) -> None:
        if self.seeds * points > MAX_RUNS:
            raise UsageError(f"seeds and sweep make {self.seeds * points:,} runs; the limit is {MAX_RUNS:,}")

    def _read_value(self, name: str, value: Any) -> Any:
        value = read_setting(FIELDS[name], value) if name in FIELDS else read_number(name, value)
        if name in PIECES and (names.is_piece(value) or names.is_piece(getattr(self.config, name))):
            raise UsageError(f"a sweep of {name} takes built-in choices only")
        return value

    @functools.cached_property
    def points(self) -> list[Mapping[str, Any]]:
        """The changes to `config` at each point. Without a sweep there is one point, which changes nothing."""
        if isinstance(self.sweep, Mapping):
            return [dict(zip(self.sweep, values, strict=True)) for values in itertools.product(*self.sweep.values())]
        return list(self.sweep)

    @functools.cached_property
    def swept(self) -> tuple[str, ...]:
        """The names of the settings that any point changes."""
        return tuple(dict.fromkeys(itertools.chain(*self.points)))

    @property
    def columns(self) -> dict[str, str]:
        """For each column of the curves that holds a swept setting, that setting. The column `loss` is a curve."""
        return {"loss_function" if name == "loss" else name: name for name in self.swept}

    @functools.cached_property
    def runs(self) -> list[Run]:
        """Every run's `settings` has all the swept names, also those that its own point leaves as they are."""
        runs: list[Run] = []
        for point in self.points:
            config = self.config.replace(
                **{name: value for name, value in point.items() if name in FIELDS},
                extra={name: value for name, value in point.items() if name not in FIELDS},
            )
            settings = {name: getattr(config, name) if name in FIELDS else config.extra[name] for name in self.swept}
            settings |= point
            runs += [Run(len(runs) + i, self.seed + i, settings, config) for i in range(self.seeds)]
        return runs

    @functools.cached_property
    def groups(self) -> list[list[Run]]:
        """Runs that can share one compiled program: they differ only in seeds and traced numbers."""
        groups: dict[Any, list[Run]] = {}
        for start in range(0, len(self.runs), self.seeds):
            first = self.runs[start]
            traced = first.config.hyper()
            shape = tuple((name, value) for name, value in first.settings.items() if name not in traced)
            groups.setdefault(shape, []).extend(self.runs[start : start + self.seeds])
        return list(groups.values())


def shared_config(group: Sequence[Run]) -> Config:
    """The config to compile a group with. Its shortest sync period decides whether keeping target values pays."""
    return min((run.config for run in group), key=lambda config: config.hard_period or 0)


def spell(value: Any) -> str:
    """A setting's value as it is typed on the command line."""
    if isinstance(value, tuple | list):
        return "x".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def label(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={spell(value)}" for name, value in settings.items())
