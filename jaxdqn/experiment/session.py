"""The host's loop around the compiled chunks: train, log, evaluate and save, wave by wave."""

import collections
import contextlib
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdqn.dqn import DQN
from jaxdqn.envs.base import JaxEnv
from jaxdqn.errors import Interrupted
from jaxdqn.experiment import devices
from jaxdqn.experiment.evaluator import Evaluator
from jaxdqn.experiment.folder import Folder, Manifest
from jaxdqn.experiment.observers import Observers, Progress
from jaxdqn.experiment.recorder import Recorder
from jaxdqn.experiment.runners import Runner, make_runner
from jaxdqn.experiment.signals import StopRequest, stop_requests
from jaxdqn.experiment.timing import Stopwatch

_CHUNK_SECONDS = 2.0  # How long a signal may have to wait.


class Session:
    """One process's turn at an experiment, until it finishes or is stopped."""

    def __init__(self, folder: Folder, manifest: Manifest, agents: Mapping[int, DQN], observers: Observers) -> None:
        """`agents` has one for each run."""
        self.manifest, self.observers, self._agents = manifest, observers, agents
        self.recorder, self.stop = Recorder(folder, manifest), StopRequest()
        self.stopwatch, self.started = Stopwatch(), time.perf_counter()
        self.timed = {"env_steps": 0, "updates": 0}
        self.returns: dict[str, float] = {}  # The latest mean training return in each environment.
        self._earlier_totals = dict(manifest.totals)
        self._ticks = collections.Counter({number: wave.saved_tick for number, wave in enumerate(manifest.waves)})
        self._runner: Runner | None = None

    def run(self) -> None:
        """Returns if the experiment is finished. Otherwise it raises, once all that can be saved has been."""
        with stop_requests() as self.stop:
            for number, _ in enumerate(self.manifest.waves):  # A split adds to the list.
                while not self.manifest.is_finished(self.manifest.waves[number]):
                    self._run_wave(number)

    def _run_wave(self, number: int) -> None:
        """Finishes the wave; or splits it, if it does not fit on the device after all; or raises."""
        wave, runner = self.manifest.waves[number], self._runner
        dqn = self._agents[wave.runs[0]]
        if runner is None or runner.dqn is not dqn or runner.spread.runs != len(wave.runs):
            only_run = len(self.manifest.plan.runs) == 1
            runner = self._runner = make_runner(dqn, len(wave.runs), self.stopwatch, only_run=only_run)
            self._evaluator = Evaluator(dqn, runner.spread, self.stopwatch)
        try:
            with contextlib.closing(runner):
                _WaveLoop(self, number, runner, self._evaluator).run()
            self._raise_if_stopped(runner.tick * dqn.config.num_envs)
        except Exception as error:
            if wave.saved_tick or self.recorder.checkpoint_tick(number) or not devices.may_split(error, len(wave.runs)):
                raise
            self.stop.error = None
            self.recorder.split(number)

    def _raise_if_stopped(self, env_steps: int) -> None:
        signal_number, failed = devices.from_all_hosts([self.stop.signal_number, self.stop.error is not None]).max(0)
        if failed:
            raise self.stop.error or OSError(f"another process failed at step {env_steps:,}")
        if signal_number and not self.manifest.finished:
            raise Interrupted(f"stopped at step {env_steps:,}", int(signal_number))

    def update_totals(self) -> None:
        totals = self.timed | {f"{name}_seconds": value for name, value in self.stopwatch.seconds.items()}
        self.manifest.totals |= {name: self._earlier_totals.get(name, 0) + value for name, value in totals.items()}

    def show_progress(self, number: int, tick: int, episodes: int = 0, total_episodes: int = 0) -> None:
        """With wave `number` at `tick`, and perhaps in an evaluation."""
        waves, self._ticks[number] = self.manifest.waves, tick
        configs, env = list(map(self.manifest.config_of, waves)), self.manifest.config_of(waves[number]).env
        steps_a_tick = [len(wave.runs) * config.num_envs for wave, config in zip(waves, configs, strict=True)]
        done = sum(steps * self._ticks[wave] for wave, steps in enumerate(steps_a_tick))
        total = sum(steps * config.ticks for steps, config in zip(steps_a_tick, configs, strict=True))
        speed = self.timed["env_steps"] / max(self.stopwatch.seconds["train"], 1e-9)
        score = self.returns.get(env, float("nan"))
        with self.stop.on_error():
            self.observers.report_progress(Progress(done, total, speed, score, env, episodes, total_episodes))


class _WaveLoop:
    """One wave, from its checkpoint or its beginning."""

    def __init__(self, session: Session, number: int, runner: Runner, evaluator: Evaluator) -> None:
        self._session, self._number, self._runner, self._evaluator = session, number, runner, evaluator
        self._config, self._stop, self._timing = runner.dqn.config, session.stop, session.stopwatch.timing
        self._runs = [session.manifest.plan.runs[run] for run in session.manifest.waves[number].runs]
        self._chunk = 1  # Ticks.
        self._evaluation: dict[str, np.ndarray] = {}  # Of the present weights; empty if they have had none.
        self._start()

    def _start(self) -> None:
        runner, recorder, numbers = self._runner, self._session.recorder, [run.number for run in self._runs]
        tick = recorder.checkpoint_tick(self._number)
        with self._timing("save"):
            states = recorder.restore(self._number, runner)
            # Nothing was changed until here, so a folder that cannot be read stays as it was.
            rows = recorder.open_wave(self._number, runner, tick)
        self._trained_tick = tick  # A host loop's own clock also counts a tick that failed.
        self._logged_tick = int(rows["env_steps"].max(initial=0)) // self._config.num_envs
        self._diverged = np.isin(numbers, rows["run"][rows["diverged"] == 1])
        self._rows_at_start = rows[rows["env_steps"] == tick * self._config.num_envs]
        if len(self._rows_at_start) < len(numbers):  # A crash may cut a log point short.
            self._logged_tick = min(self._logged_tick, max(tick - 1, 0))
        with self._timing("start"):
            runner.start(self._runs, states, tick)
            if isinstance(runner.dqn.env, JaxEnv):  # Other environments leave no core idle.
                self._evaluator.prepare()
            if self._logged_tick == tick > 0:
                runner.log_point()  # The checkpoint may be from just before this point was logged.

    @property
    def _finished(self) -> bool:
        return self._logged_tick == self._config.ticks and bool(self._evaluation)

    def run(self) -> None:
        """The one way out of training is through `_save`. All processes take it together."""
        period, saved_at = self._config.checkpoint_seconds, time.perf_counter()
        self._show_progress()
        try:
            while True:
                with self._stop.on_error():
                    self._train_and_log()
                self._show_progress()
                waited, signalled, failed = devices.from_all_hosts(
                    [time.perf_counter() - saved_at, self._stop.signal_number, self._stop.error is not None]
                ).max(0)
                if self._finished or signalled or failed:
                    return
                if period is not None and waited >= period:
                    self._save()
                    saved_at = time.perf_counter()
        finally:
            self._save()
            self._session.recorder.close_wave()

    def _train_and_log(self) -> None:
        """One chunk of training, and the log point that it reaches, if any."""
        runner, config = self._runner, self._config
        point_tick = min(config.ticks, (self._logged_tick // config.log_ticks + 1) * config.log_ticks)
        if runner.tick < point_tick:
            self._advance(min(self._chunk, point_tick - runner.tick))
        if runner.tick < point_tick:
            return
        if runner.tick == config.ticks:
            self._save()  # The last evaluation may take longer than the job has left.
        if self._evaluator.is_due(self._logged_tick, runner.tick):
            evaluation = self._evaluate()
            if devices.from_all_hosts([self._stop.signal_number]).any():
                return  # It may have been cut short, so resuming repeats it.
            self._log(evaluation)
        else:
            self._log({})

    def _advance(self, ticks: int) -> None:
        """Trains for at most `ticks`, and picks the length of the next chunk."""
        runner, config, stopwatch, timed = self._runner, self._config, self._session.stopwatch, self._session.timed
        before, seconds = runner.tick, stopwatch.seconds["train"]
        warm_up = config.learning_starts // config.num_envs - before
        self._evaluation = {}
        with self._timing("train"):
            runner.advance(min(ticks, warm_up) if warm_up > 0 else ticks)
        steps_before, steps = before * config.num_envs, runner.tick * config.num_envs
        self._trained_tick = runner.tick
        timed["env_steps"] += (steps - steps_before) * len(self._runs)
        timed["updates"] += (config.updates_after(steps) - config.updates_after(steps_before)) * len(self._runs)
        if runner.tick - before == warm_up:
            self._chunk = 1  # Ticks with updates take far longer than those timed so far.
            return
        seconds = devices.from_all_hosts([stopwatch.seconds["train"] - seconds]).max()
        self._chunk = max(1, min(8 * self._chunk, int((runner.tick - before) * _CHUNK_SECONDS / max(seconds, 1e-6))))

    def _evaluate(self) -> dict[str, np.ndarray]:
        runner = self._runner
        if devices.from_all_hosts([self._stop.signal_number]).any():
            return {}
        with self._timing("eval"):
            return self._evaluator.evaluate(
                self._runs,
                runner.states.params,
                runner.tick,
                final=runner.tick == self._config.ticks,
                stop=lambda: bool(self._stop.signal_number),
                progress=self._show_progress,
            )

    def _log(self, evaluation: dict[str, np.ndarray]) -> None:
        with self._timing("log"):
            point = self._runner.log_point()
            if self._logged_tick == self._runner.tick:  # A wave that only had its last evaluation left.
                point = {name: self._rows_at_start[name].astype(values.dtype) for name, values in point.items()}
            self._diverged = point["diverged"] = point["diverged"] | self._diverged
            self._evaluation = {  # NaN weights are no policy.
                name: values if name == "cut_off" else np.where(self._diverged, np.nan, values)
                for name, values in evaluation.items()
            }
            point |= self._evaluation
            self._session.recorder.add(point)
            self._logged_tick = self._runner.tick
        if np.isfinite(point["return"]).any():
            self._session.returns[self._config.env] = float(point["return"][np.isfinite(point["return"])].mean())
        if self._session.observers.callback and devices.is_leader():
            self._call_back(point)

    def _call_back(self, point: dict[str, Any]) -> None:
        session, seconds = self._session, time.perf_counter() - self._session.started
        for row, run in enumerate(self._runs):
            values = {column: run.settings[name] for column, name in session.manifest.plan.columns.items()}
            values |= {name: column[row].item() for name, column in point.items()}
            session.observers.report_row({"run": run.number, "seed": run.seed, **values, "seconds": seconds})

    def _save(self) -> None:
        runner, config = self._runner, self._config
        if any(leaf.is_deleted() for leaf in jax.tree.leaves(runner.states.params)):
            return  # A compiled program failed after it took the state's memory. The last save stands.
        if devices.may_split(self._stop.error, len(self._runs)) and not runner.dqn.updates_by(self._trained_tick):
            return  # Nothing has been learned, and a wave that has saved nothing can still be split.
        steps = runner.tick * config.num_envs
        scores = {
            "env_steps": np.full(len(self._runs), steps),
            "updates": np.full(len(self._runs), config.updates_after(steps)),
            "target_syncs": runner.spread.get(runner.states.target_syncs),
            "diverged": self._diverged,
        }
        self._session.update_totals()
        with self._timing("save"):
            self._session.recorder.save(
                scores | self._evaluation, self._stop, logged_tick=self._logged_tick, finished=self._finished
            )

    def _show_progress(self, episodes: int = 0, total_episodes: int = 0) -> None:
        self._session.show_progress(self._number, self._runner.tick, episodes, total_episodes)
