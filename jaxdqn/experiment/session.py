"""The host's loop around the compiled chunks: train, log, evaluate and save, wave by wave."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdqn.agent.dqn import DQN
from jaxdqn.errors import Interrupted
from jaxdqn.experiment import checkpoints, curves, devices
from jaxdqn.experiment.evaluator import Evaluator, evaluation_columns
from jaxdqn.experiment.folder import Folder, Manifest, damaged
from jaxdqn.experiment.plan import Run, spell
from jaxdqn.experiment.runners import Runner, make_runner
from jaxdqn.experiment.signals import StopRequest, stop_requests
from jaxdqn.experiment.tensorboard import TensorBoard
from jaxdqn.experiment.timing import Stopwatch

_CHUNK_SECONDS = 2.0  # How long a signal may have to wait.


class Progress(NamedTuple):
    """Counts are over all runs."""

    env_steps: int
    total_env_steps: int
    env_steps_per_second: float
    score: float  # Mean training return at the last log point that had one; NaN before.


@dataclasses.dataclass
class Observers:
    callback: Callable[[dict[str, Any]], None] | None = None
    progress: Callable[[Progress], None] | None = None


class Session:
    """One process's turn at an experiment, until it finishes or is stopped."""

    def __init__(self, folder: Folder, manifest: Manifest, agents: Sequence[DQN], observers: Observers) -> None:
        """`agents` has one for each wave."""
        self._folder, self._manifest, self._agents, self._observers = folder, manifest, agents, observers
        self._stopwatch, self._started = Stopwatch(), time.perf_counter()
        self._earlier_totals = dict(manifest.totals)
        self._timed = {"env_steps": 0, "updates": 0}
        self._ticks = [wave.saved_tick for wave in manifest.waves]
        self._score = float("nan")
        self._request = StopRequest()

    def run(self) -> None:
        runner = None
        with stop_requests() as self._request:
            for number, (wave, dqn) in enumerate(zip(self._manifest.waves, self._agents, strict=True)):
                if self._manifest.is_finished(wave):
                    continue
                if runner is None or runner.dqn is not dqn or runner.spread.runs != len(wave.runs):
                    runner = make_runner(
                        dqn, len(wave.runs), self._stopwatch, only_run=len(self._manifest.plan.runs) == 1
                    )
                    evaluator = Evaluator(dqn, runner.spread, self._stopwatch)
                with contextlib.ExitStack() as cleanup:
                    cleanup.callback(runner.close)
                    self._train_wave(number, runner, evaluator, cleanup)

    def _train_wave(self, number: int, runner: Runner, evaluator: Evaluator, cleanup: contextlib.ExitStack) -> None:
        config = runner.dqn.config
        runs = [self._manifest.plan.runs[run] for run in self._manifest.waves[number].runs]
        logged_tick, diverged = self._start(number, runner, runs)
        board = None
        if config.tensorboard and devices.is_leader():
            board = TensorBoard(self._folder.path, runs, runner.tick * config.num_envs)
            cleanup.callback(board.close)
        chunk, saved_at, signal_number = 1, time.perf_counter(), 0
        while logged_tick < config.ticks and not signal_number:
            self._ticks[number] = runner.tick
            self._show_progress()
            point_tick = min(config.ticks, (logged_tick // config.log_ticks + 1) * config.log_ticks)
            if runner.tick < point_tick:
                chunk = self._advance(runner, min(chunk, point_tick - runner.tick), chunk)
            if runner.tick >= point_tick and (point := self._measure(runner, evaluator, runs, logged_tick)):
                diverged = point["diverged"] = point["diverged"] | diverged
                grades = point.keys() & set(evaluation_columns(runner.dqn)) - {"cut_off"}
                point |= {
                    name: np.where(diverged, np.nan, point[name]) for name in grades
                }  # NaN weights are no policy.
                self._record(runs, point, board)
                logged_tick = runner.tick
            waited, signal_number = devices.from_all_hosts(
                [time.perf_counter() - saved_at, self._request.signal_number]
            ).max(0)
            on_the_clock = config.checkpoint_seconds is not None and waited >= config.checkpoint_seconds
            if on_the_clock and logged_tick < config.ticks and not signal_number:
                self._save(number, runner, logged_tick)
                saved_at = time.perf_counter()
        self._ticks[number] = runner.tick
        self._show_progress()
        self._save(number, runner, logged_tick)
        if signal_number and not self._manifest.finished:
            raise Interrupted(f"stopped at step {runner.tick * config.num_envs:,}", int(signal_number))

    def _start(self, number: int, runner: Runner, runs: Sequence[Run]) -> tuple[int, np.ndarray]:
        """Starts a wave from its checkpoint, if any. Returns the tick of its last log point, and who had diverged."""
        folder, manifest, config = self._folder, self._manifest, runner.dqn.config
        tick = checkpoints.latest_tick(folder.checkpoints(number)) or 0
        table = curves.read(folder.curves, manifest.columns, manifest.plan.columns)
        kept = table["env_steps"] <= tick * config.num_envs
        logged_tick = (
            int(table["env_steps"][kept & (table["run"] == runs[-1].number)].max(initial=0)) // config.num_envs
        )
        if tick - logged_tick > config.log_ticks:
            raise damaged(folder.curves, "it ends before the checkpoint")
        with self._stopwatch.timing("save"):
            states = (
                checkpoints.restore(folder.checkpoints(number), tick, runner.dqn.state_shapes, runner.spread)
                if tick
                else None
            )
        # Nothing was changed until here, so a folder that cannot be read stays as it was.
        devices.wait_for_all_hosts()
        if devices.is_leader():
            folder.summary.unlink(missing_ok=True)  # That of a shorter run, if this one extends it.
            folder.write_manifest(manifest)
            folder.write_config(manifest.plan)
            curves.rewind(folder.curves, manifest.columns, [run.number for run in runs], tick * config.num_envs)
        with self._stopwatch.timing("start"):
            runner.start(runs, states, tick)
            if logged_tick == tick > 0:
                runner.log_point()  # The checkpoint may be from just before this point was logged.
        return logged_tick, np.isin([run.number for run in runs], table["run"][kept & (table["diverged"] == 1)])

    def _advance(self, runner: Runner, ticks: int, chunk: int) -> int:
        """Trains for at most `ticks`, and returns the length for the next chunk."""
        config, before, seconds = runner.dqn.config, runner.tick, self._stopwatch.seconds["train"]
        warm_up = config.learning_starts // config.num_envs - before
        with self._stopwatch.timing("train"):
            runner.advance(min(ticks, warm_up) if warm_up > 0 else ticks)
        steps_before, steps = before * config.num_envs, runner.tick * config.num_envs
        self._timed["env_steps"] += (steps - steps_before) * runner.spread.runs
        self._timed["updates"] += (
            config.updates_after(steps) - config.updates_after(steps_before)
        ) * runner.spread.runs
        if runner.tick - before == warm_up:
            return 1  # Ticks with updates take far longer than those timed so far.
        seconds = devices.from_all_hosts([self._stopwatch.seconds["train"] - seconds]).max()
        return max(1, min(8 * chunk, int((runner.tick - before) * _CHUNK_SECONDS / max(seconds, 1e-6))))

    def _measure(self, runner: Runner, evaluator: Evaluator, runs: Sequence[Run], logged_tick: int) -> dict[str, Any]:
        """A log point; empty if a signal cut its evaluation short, in which case resuming repeats it."""
        config, tick, results = runner.dqn.config, runner.tick, {}
        if tick == config.ticks or tick // config.eval_ticks > logged_tick // config.eval_ticks:
            with self._stopwatch.timing("eval"):
                results = evaluator.evaluate(
                    runs,
                    runner.states.params,
                    tick,
                    final=tick == config.ticks,
                    stop=lambda: bool(self._request.signal_number),
                )
            if devices.from_all_hosts([self._request.signal_number]).any():
                return {}
        with self._stopwatch.timing("log"):
            return runner.log_point() | results

    def _record(self, runs: Sequence[Run], point: dict[str, Any], board: TensorBoard | None) -> None:
        returns = point["return"][np.isfinite(point["return"])]
        self._score = float(returns.mean()) if len(returns) else self._score
        if not devices.is_leader():
            return
        columns = self._manifest.plan.columns
        with self._stopwatch.timing("log"):
            swept = {column: [spell(run.settings[name]) for run in runs] for column, name in columns.items()}
            names = {"run": [run.number for run in runs], "seed": [run.seed for run in runs]}
            curves.append(
                self._folder.curves,
                self._manifest.columns,
                point | names | swept | {"diverged": point["diverged"].astype(int)},
            )
            if board:
                board.add(point)
        if self._observers.callback:
            seconds = time.perf_counter() - self._started
            for row, run in enumerate(runs):
                values = {column: run.settings[name] for column, name in columns.items()}
                values |= {name: column[row].item() for name, column in point.items()}
                self._observers.callback({"run": run.number, "seed": run.seed, **values, "seconds": seconds})

    def _save(self, number: int, runner: Runner, logged_tick: int) -> None:
        """Curves first and the manifest last, so that nothing on disk refers to what is not yet there."""
        folder, manifest, config = self._folder, self._manifest, runner.dqn.config
        with self._stopwatch.timing("save"):
            if devices.is_leader():
                curves.make_durable(folder.curves)
            if config.checkpoint_seconds is not None:
                checkpoints.save(folder.checkpoints(number), runner.tick, runner.states)
            params = runner.spread.get(runner.states.params)
            if devices.is_leader():
                folder.write_weights(number, params)
        # A wave whose last log point is still to come is not finished.
        manifest.waves[number].saved_tick = runner.tick - (logged_tick < runner.tick == config.ticks)
        totals = self._timed | {f"{name}_seconds": value for name, value in self._stopwatch.seconds.items()}
        manifest.totals |= {name: self._earlier_totals.get(name, 0) + value for name, value in totals.items()}
        if devices.is_leader():
            folder.write_manifest(manifest)
        devices.wait_for_all_hosts()

    def _show_progress(self) -> None:
        if self._observers.progress is None:
            return
        steps_a_tick = [
            len(wave.runs) * dqn.config.num_envs for wave, dqn in zip(self._manifest.waves, self._agents, strict=True)
        ]
        done = sum(steps * tick for steps, tick in zip(steps_a_tick, self._ticks, strict=True))
        total = sum(steps * dqn.config.ticks for steps, dqn in zip(steps_a_tick, self._agents, strict=True))
        speed = self._timed["env_steps"] / max(self._stopwatch.seconds["train"], 1e-9)
        self._observers.progress(Progress(done, total, speed, self._score))
