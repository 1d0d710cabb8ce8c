"""Starting and continuing experiments."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxdqn.agent.dqn import DQN
from jaxdqn.agent.pieces import name_pieces
from jaxdqn.config import FIELDS, Config
from jaxdqn.errors import UsageError
from jaxdqn.experiment import checkpoints, devices, memory, setup, tensorboard
from jaxdqn.experiment.folder import Folder, Manifest, write_text
from jaxdqn.experiment.plan import Plan
from jaxdqn.experiment.result import Result
from jaxdqn.experiment.session import Observers, Progress, Session
from jaxdqn.reports.plots import plot

# These change how often an experiment saves or how it uses the machine, and never its results.
_MAY_CHANGE_ON_RESUME = ("checkpoint_seconds", "emulator_threads", "tensorboard", "wave_size")


def train(
    config: Config,
    *,
    seeds: int = 1,
    seed: int = 0,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    callback: Callable[[dict[str, Any]], None] | None = None,
    progress: Callable[[Progress], None] | None = None,
    **pieces: Any,
) -> Result:
    """Trains `seeds` seeds from `seed` on, for every combination of the values in `sweep`.

    Args:
        out: A new folder to save the experiment in. Without one, the result is kept in memory only.
        resume: Continue the experiment in `out` if there is one; it must have the same settings.
        callback: Called with a dict for each run at each log point: its row of the curves, and `seconds` so far.
        progress: Called every few seconds.
        pieces: Your own `env`, `network`, `optimizer`, `loss` and `target_update`.
    """
    devices.use_all_cpus()
    config, pieces = name_pieces(config, pieces)
    plan, observers = Plan(config, seeds, seed, sweep or {}), Observers(callback, progress)
    if out is None:
        return _train_in_memory(plan, pieces, observers, resume)
    folder, agents = Folder(out), setup.make_agents(plan, pieces)
    continuing = resume and folder.has_experiment
    if not continuing:
        folder.require_unused()
    fresh = None if continuing else setup.make_manifest(plan, agents)
    _check_outputs(plan)
    with _writing(folder):
        if fresh is None:
            manifest = folder.read_manifest()
            require_same_plan(folder, manifest.plan, plan)
            return _continue(folder, dataclasses.replace(manifest, plan=plan), agents, pieces, observers)
        folder.require_unused()  # Another job may have come and gone since the first look.
        return _run(folder, fresh, agents, pieces, observers)


def resume(
    path: str | Path,
    *,
    steps: int | None = None,
    callback: Callable[[dict[str, Any]], None] | None = None,
    progress: Callable[[Progress], None] | None = None,
    **pieces: Any,
) -> Result:
    """Continues the experiment in `path` from its last checkpoint, to a new length of `steps` if given."""
    devices.use_all_cpus()
    folder = Folder(path)
    folder.read_manifest()  # A folder that is not an experiment gets no lock file.
    with _writing(folder):
        manifest = folder.read_manifest()
        if steps is not None:
            manifest.plan = _extended(folder, manifest, steps)
        agents = setup.make_agents(manifest.plan, Result.own_pieces(manifest.plan.config, pieces))
        _check_outputs(manifest.plan)
        return _continue(folder, manifest, agents, pieces, Observers(callback, progress))


def _train_in_memory(plan: Plan, pieces: dict[str, Any], observers: Observers, resume: bool) -> Result:
    if resume or plan.config.tensorboard or jax.process_count() > 1:
        raise UsageError("resume, tensorboard and training on several hosts each need a folder; give out")
    agents = setup.make_agents(plan, pieces, checkpoint_seconds=None)
    manifest = setup.make_manifest(plan, agents)
    with tempfile.TemporaryDirectory() as scratch:
        Session(Folder(scratch), manifest, _by_wave(manifest, agents), observers).run()
        return Result(scratch, **pieces).detached()


def _check_outputs(plan: Plan) -> None:
    if plan.config.tensorboard:
        tensorboard.require_installed()


@contextlib.contextmanager
def _writing(folder: Folder) -> Iterator[None]:
    """Holds the folder's lock in the leading process. If that fails, every process does."""
    devices.wait_for_all_hosts()
    with contextlib.ExitStack() as stack:
        try:
            if devices.is_leader():
                stack.enter_context(folder.locked())
        except UsageError:
            devices.from_all_hosts([1])
            raise
        if devices.from_all_hosts([0]).any():
            raise UsageError(f"the leading process could not lock {folder.path}")
        yield


def require_same_plan(folder: Folder, saved: Plan, plan: Plan) -> None:
    pairs = {name: (getattr(saved.config, name), getattr(plan.config, name)) for name in FIELDS}
    pairs |= {"seeds": (saved.seeds, plan.seeds), "seed": (saved.seed, plan.seed)}
    pairs["sweep"] = (list(saved.sweep.items()), list(plan.sweep.items()))
    for name, (old, new) in pairs.items():
        if old != new and name not in _MAY_CHANGE_ON_RESUME:
            hint = "; `jaxdqn resume --steps` extends it" if name == "steps" else ""
            raise UsageError(f"{folder.path} holds an experiment with {name} {old}, not {new}{hint}")


def _extended(folder: Folder, manifest: Manifest, steps: int) -> Plan:
    plan = manifest.plan
    config = plan.config.replace(steps=steps)
    if "steps" in plan.sweep:
        raise UsageError("steps cannot extend an experiment that sweeps steps")
    if config.steps < plan.config.steps:
        raise UsageError(f"steps is the new total, and {config.steps:,} is below the present {plan.config.steps:,}")
    for number, wave in enumerate(manifest.waves):
        if (
            config.steps > plan.config.steps
            and wave.saved_tick
            and not checkpoints.latest_tick(folder.checkpoints(number))
        ):
            raise UsageError(f"steps cannot extend {folder.path}: it has weights but no checkpoint")
    return dataclasses.replace(plan, config=config)


def _by_wave(manifest: Manifest, agents: dict[int, DQN]) -> list[DQN]:
    return [agents[wave.runs[0]] for wave in manifest.waves]


def _continue(
    folder: Folder, manifest: Manifest, agents: dict[int, DQN], pieces: dict[str, Any], observers: Observers
) -> Result:
    setup.require_same_pieces(manifest, agents)
    for wave, dqn in zip(manifest.waves, _by_wave(manifest, agents), strict=True):
        if not manifest.is_finished(wave):
            memory.require_room(dqn, len(wave.runs))
    return _run(folder, manifest, agents, pieces, observers)


def _run(
    folder: Folder, manifest: Manifest, agents: dict[int, DQN], pieces: dict[str, Any], observers: Observers
) -> Result:
    Session(folder, manifest, _by_wave(manifest, agents), observers).run()
    result = Result(folder.path, **pieces)
    if devices.is_leader() and not folder.summary.exists():
        plot(result, out=folder.path / "curves.png")
        write_text(folder.summary, json.dumps(result.summary(), indent=1) + "\n")
    return result
