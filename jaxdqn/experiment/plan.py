"""The runs of an experiment: every combination of the swept settings, with every seed."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdqn.config import FIELDS, PIECES, Config
from jaxdqn.envs import names
from jaxdqn.errors import UsageError, unknown
from jaxdqn.values import read_count, read_number, read_setting

MAX_RUNS = 100_000
MAX_SEED = 2**31 - 1
_NOT_SWEPT = ("extra", "target_update", "learner", "checkpoint_seconds", "tensorboard", "wave_size")

# Settings that only some agents read. A sweep of one that none reads would seem to show that it does not matter.
_READ_IF: dict[tuple[str, ...], tuple[str, Callable[[Config], object]]] = {
    ("epsilon_start",): ("epsilon_steps above 0", lambda config: config.epsilon_steps),
    ("tau", "target_period"): ("target_network", lambda config: config.target_network),
    ("replay_capacity",): ("replay", lambda config: config.replay),
    ("priority_exponent", "importance_start"): ("prioritized", lambda config: config.prioritized),
    ("munchausen_temperature", "munchausen_scale"): ("munchausen", lambda config: config.munchausen),
    ("hidden",): ("network mlp or conv", lambda config: config.network in ("mlp", "conv")),
}


class Run(NamedTuple):
    number: int
    seed: int
    settings: dict[str, Any]  # The swept ones.
    config: Config


@dataclasses.dataclass(frozen=True)
class Plan:
    """Runs are in the order of `itertools.product` over the sweep, with the seeds changing fastest."""

    config: Config
    seeds: int = 1
    seed: int = 0
    sweep: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "seeds", read_count("seeds", self.seeds, low=1, high=MAX_RUNS))
        object.__setattr__(self, "seed", read_count("seed", self.seed, low=0, high=MAX_SEED - self.seeds + 1))
        object.__setattr__(self, "sweep", {name: self._read_sweep(name, values) for name, values in self.sweep.items()})
        count = self.seeds * math.prod(map(len, self.sweep.values()))
        if count > MAX_RUNS:
            raise UsageError(f"seeds and sweep make {count:,} runs; the limit is {MAX_RUNS:,}")
        if {"tau", "target_period"} <= self.sweep.keys():
            raise UsageError("tau and target_period exclude each other: sweep each in an experiment of its own")
        for settings, (needed, is_read) in _READ_IF.items():
            for name in self.sweep.keys() & settings:
                if not any(is_read(run.config) for run in self.runs):
                    raise UsageError(f"a sweep of {name} changes nothing without {needed}")

    def _read_sweep(self, name: str, values: Any) -> tuple[Any, ...]:
        if name not in FIELDS and name not in self.config.extra:
            raise unknown("setting to sweep", name, [*FIELDS, *self.config.extra])
        if name in _NOT_SWEPT:
            raise UsageError(f"{name} cannot be swept: all runs of an experiment share it")
        if isinstance(values, str) or not hasattr(values, "__iter__"):
            raise UsageError(f"the sweep of {name} must be a list of values, not {values!r}")
        read = tuple(read_setting(FIELDS[name], v) if name in FIELDS else read_number(name, v) for v in values)
        if not read or len(set(read)) < len(read):
            raise UsageError(f"the sweep of {name} needs one or more values, each once")
        if name in PIECES and any(names.is_piece(str(value)) for value in (*read, getattr(self.config, name))):
            raise UsageError(f"a sweep of {name} takes built-in choices only")
        return read

    @property
    def columns(self) -> dict[str, str]:
        """For each column of the curves that holds a swept setting, that setting. The column `loss` is a curve."""
        return {"loss_function" if name == "loss" else name: name for name in self.sweep}

    @functools.cached_property
    def runs(self) -> list[Run]:
        runs: list[Run] = []
        for values in itertools.product(*self.sweep.values()):
            settings = dict(zip(self.sweep, values, strict=True))
            config = self.config.replace(
                **{name: value for name, value in settings.items() if name in FIELDS},
                extra={name: value for name, value in settings.items() if name not in FIELDS},
            )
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
