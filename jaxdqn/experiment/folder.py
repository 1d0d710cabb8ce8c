"""An experiment's folder: its manifest, weights and lock. docs/experiments.md describes the format."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
from flax import traverse_util

from jaxdqn import __version__
from jaxdqn.config import FIELDS, Config
from jaxdqn.config_file import config_text
from jaxdqn.errors import UsageError
from jaxdqn.experiment.plan import Plan

FORMAT = 1
MANIFEST = "experiment.json"
_LOCK = ".lock"
_PARTIAL = ".partial"


@dataclasses.dataclass
class Wave:
    """Runs that train together."""

    runs: list[int]
    saved_tick: int = 0  # Of its saved weights.


@dataclasses.dataclass
class Manifest:
    """What an experiment is, and how far it has come."""

    plan: Plan
    waves: list[Wave]
    columns: list[str]  # Of its curves.
    machine: dict[str, Any]  # Versions, devices, and the learner and precision in force.
    totals: dict[str, float] = dataclasses.field(default_factory=dict)  # Seconds by activity, and the work timed.

    def is_finished(self, wave: Wave) -> bool:
        return wave.saved_tick == self.plan.runs[wave.runs[0]].config.ticks

    @property
    def finished(self) -> bool:
        return all(map(self.is_finished, self.waves))


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "jaxdqn": __version__}
    for package in ("jax", "jaxlib", "flax", "optax", "gymnax", "envpool", "orbax-checkpoint", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes a file so that a crash at any moment leaves the old one or the whole new one."""
    partial = path.with_name(path.name + _PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def damaged(path: Path, cause: object) -> UsageError:
    return UsageError(f"{path} is damaged or unreadable, and was left as it is: {cause}")


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.curves = self.path / "curves.csv"
        self.summary = self.path / "summary.json"

    def checkpoints(self, wave: int) -> Path:
        return self.path / "checkpoints" / f"wave-{wave}"

    def _weights(self, wave: int) -> Path:
        return self.path / "weights" / f"wave-{wave}.npz"

    @property
    def has_experiment(self) -> bool:
        return (self.path / MANIFEST).exists()

    def require_unused(self) -> None:
        if self.has_experiment:
            raise UsageError(f"out {self.path} already holds an experiment; resume it, or choose another folder")
        leftovers = {_LOCK, MANIFEST + _PARTIAL}  # From a start that was killed.
        if self.path.exists() and (not self.path.is_dir() or {entry.name for entry in self.path.iterdir()} - leftovers):
            raise UsageError(f"out {self.path} exists and is not an empty folder; choose another")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder if need be, and holds its lock, which the system frees if the process dies."""
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"another job is writing to {self.path}") from None
        except OSError as error:
            raise UsageError(f"cannot write to {self.path}: {error.strerror}") from None
        try:
            yield
        finally:
            lock.release()

    def write_manifest(self, manifest: Manifest) -> None:
        plan = manifest.plan
        record = {
            "format": FORMAT,
            "config": {name: getattr(plan.config, name) for name in FIELDS},
            "seeds": plan.seeds,
            "seed": plan.seed,
            "sweep": plan.sweep,
            "machine": manifest.machine,
            "totals": manifest.totals,
            "columns": manifest.columns,
            "waves": [dataclasses.asdict(wave) for wave in manifest.waves],
        }
        write_text(self.path / MANIFEST, json.dumps(record, indent=1) + "\n")

    def write_config(self, plan: Plan) -> None:
        write_text(
            self.path / "config.toml", config_text(plan.config, seeds=plan.seeds, seed=plan.seed, sweep=plan.sweep)
        )

    def read_manifest(self) -> Manifest:
        path = self.path / MANIFEST
        if not self.has_experiment:
            cause = f"it has no {MANIFEST}" if self.path.is_dir() else "there is no such folder"
            raise UsageError(f"{self.path} is not an experiment: {cause}")
        try:
            record = json.loads(path.read_text(encoding="utf-8-sig"))
            if record["format"] <= FORMAT:
                return _from_record(record)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(path, f"{type(error).__name__}: {error}") from None
        raise UsageError(
            f"{self.path} has format {record['format']}, newer than this jaxdqn's {FORMAT}; upgrade jaxdqn"
        )

    def write_weights(self, wave: int, params: Any) -> None:
        """Saves a wave's parameters, each (runs, ...)."""
        flat = traverse_util.flatten_dict(params, sep="/")
        # NumPy's format lacks bfloat16, which float32 holds exactly.
        arrays = {name: array.astype(np.float32) if array.dtype.kind == "V" else array for name, array in flat.items()}
        self._weights(wave).parent.mkdir(exist_ok=True)
        with replacing(self._weights(wave)) as file:
            np.savez(file, **arrays)

    def read_weights(self, wave: int) -> Any:
        try:
            with np.load(self._weights(wave), allow_pickle=False) as arrays:
                return traverse_util.unflatten_dict(dict(arrays), sep="/")
        except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
            cause = error if isinstance(error, OSError) else "it is not a whole .npz archive of arrays"
            raise damaged(self._weights(wave), cause) from None


def _from_record(record: dict[str, Any]) -> Manifest:
    plan = Plan(Config(**record["config"]), record["seeds"], record["seed"], record["sweep"])
    waves = [Wave(list(map(int, wave["runs"])), int(wave["saved_tick"])) for wave in record["waves"]]
    if sorted(run for wave in waves for run in wave.runs) != list(range(len(plan.runs))):
        raise ValueError("its waves do not hold each run once")
    totals = {name: float(value) for name, value in record["totals"].items()}
    return Manifest(plan, waves, list(record["columns"]), dict(record["machine"]), totals)
