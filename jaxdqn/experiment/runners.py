"""One wave of runs on the devices: starting it, moving it on, and reading its statistics."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxdqn.agent.state import TrainState
from jaxdqn.backend import machine, tuning
from jaxdqn.dqn import DQN
from jaxdqn.envs.base import HostEnv, HostStep
from jaxdqn.experiment.devices import RunFunction, Spread, runs_per_device, size_of
from jaxdqn.experiment.plan import Run
from jaxdqn.experiment.timing import Program, Stopwatch
from jaxdqn.loops import host, learning
from jaxdqn.loops.tricks import most_updates
from jaxdqn.settings.config import PIECES
from jaxdqn.settings.names import is_piece

# The fields of a state that can begin again in the middle of a run, and the pieces whose change may call for that.
RENEWABLE: dict[str, tuple[str | None, ...]] = {
    "opt_state": ("optimizer", "agent"),
    "sync_state": ("target_update", "agent"),
    "updates": ("loss", "agent"),
    "own": ("agent",),
    "hyper": ("agent",),
    "target_q": (None,),  # Always: it holds nothing but what follows from the rest.
}


class Runner:
    """Runs in an environment written in JAX. Waves of one size can use one runner, and its compilations, in turn."""

    def __init__(self, dqn: DQN, spread: Spread, stopwatch: Stopwatch, chosen: tuning.Tuning) -> None:
        self.dqn, self.spread, self._stopwatch, self._tuning = dqn, spread, stopwatch, chosen
        self.states: Any = None
        self.tick = 0
        self._init = self._rare_program(lambda _, run, __: (None, dqn.init(jax.random.key(run[0]), run[1])))
        self._advance = self._program(lambda state, _, ticks: (dqn.advance(state, ticks), None))
        self._log_point = self._rare_program(lambda _, state, __: (None, _log_point(dqn, state)))

    def _program(self, function: RunFunction) -> Program:
        return Program(self.spread.over_runs(function), self._stopwatch, self._tuning.compiler_options)

    def _rare_program(self, function: RunFunction) -> Program:
        return Program(self.spread.over_runs(function), self._stopwatch)

    def start(self, runs: Sequence[Run], states: TrainState | None = None, tick: int = 0) -> None:
        """Starts `runs` afresh, or from their saved `states` at `tick`, in which `RENEWABLE` fields may be None."""
        shapes = self.dqn.state_shapes
        self.prepare(fresh=states is None)
        self._open_envs(runs, tick)  # While the programs compile.
        if states is None:
            states = self._init(None, self.spread.put_each([_inputs(run) for run in runs]), None)[1]
        elif lost := [
            name for name in RENEWABLE if getattr(states, name) is None and getattr(shapes, name) is not None
        ]:
            renew = self._rare_program(lambda _, given, __: (None, _renewed(self.dqn, given[0], given[1], lost)))
            hyper = self.spread.put_each([_inputs(run)[1] for run in runs])
            states = states._replace(**renew(None, (states, hyper), None)[1])
        self.states, self.tick = jax.block_until_ready(states), tick

    def _open_envs(self, runs: Sequence[Run], tick: int) -> None:
        """Those written in JAX are part of the states."""

    def advance(self, ticks: int) -> None:
        self.states = jax.block_until_ready(self._advance(self.states, None, np.int32(ticks))[0])
        self.tick += ticks

    def log_point(self) -> dict[str, np.ndarray]:
        """The metrics since the last call, each (runs,)."""
        episodes, updates, logged = self._log_point(None, self.states, None)[1]  # Lent, so that none of it is copied.
        self.states = self.states._replace(episodes=episodes, updates=updates)
        return self.spread.get(logged)

    def prepare(self, *, fresh: bool = True) -> dict[str, Future[Any]]:
        """Starts compiling its programs, the slowest first. Gives the coming executables by name."""
        states, first = self.spread.shapes(self.dqn.state_shapes), Run(0, 0, {}, self.dqn.config)
        coming = self._prepare_training(states)
        if fresh:
            coming["init"] = self._init.prepare(None, self.spread.shapes(_inputs(first)), None)
        return coming | {"log": self._log_point.prepare(None, states, None)}

    def _prepare_training(self, states: TrainState) -> dict[str, Future[Any]]:
        return {"train": self._advance.prepare(states, None, np.int32(0))}

    def close(self) -> None:
        """Frees the wave's memory."""
        self.states = None


def _inputs(run: Run) -> tuple[np.uint32, dict[str, Any]]:
    hyper = run.config.hyper()
    return np.uint32(run.seed), {name: (np.int32 if type(x) is int else np.float32)(x) for name, x in hyper.items()}


def _renewed(dqn: DQN, state: TrainState, hyper: dict[str, Any], fields: Sequence[str]) -> dict[str, Any]:
    fresh = dqn.init(state.key, hyper)
    fresh = fresh._replace(
        opt_state=dqn.optimizer(fresh.hyper).init(state.params),
        sync_state=dqn.target_update.init(state.params) if dqn.target_update else (),
    )
    return {name: getattr(fresh, name) for name in fields}


def _log_point(dqn: DQN, state: TrainState) -> tuple[Any, Any, dict[str, jax.Array]]:
    cleared = state.without_statistics()
    return cleared.episodes, cleared.updates, dqn.metrics(state)


def _with_observations(state: TrainState, observations: Any) -> TrainState:
    return state._replace(replay=state.replay._replace(observations=observations))


class HostRunner(Runner):
    """Runs in an environment on the host, which takes its next step while the device learns from the last."""

    def __init__(self, dqn: DQN, spread: Spread, stopwatch: Stopwatch, chosen: tuning.Tuning) -> None:
        super().__init__(dqn, spread, stopwatch, chosen)
        self.pool: Any = None
        self._observe = self._program(lambda state, step, _: host.observe(dqn, state, step))
        self._learner = functools.cache(lambda updates: self._lent(host.learn, dqn, dqn.tricks, updates=updates))
        self._sync = self._lent(learning.sync_if_due, dqn)

    def _lent(self, function: Callable[..., TrainState], *first: Any, **options: Any) -> Program:
        """`function(*first, state)` without returning the observations: XLA might copy them on the way out."""

        def call(state: TrainState, observations: Any, _: None) -> tuple[TrainState, None]:
            return _with_observations(function(*first, _with_observations(state, observations), **options), None), None

        return self._program(call)

    def _open_envs(self, runs: Sequence[Run], tick: int) -> None:
        env: Any = self.dqn.env
        seeds, count = [run.seed for run in self.spread.local(runs)], self.dqn.config.num_envs
        self.pool = env.open(seeds, count, evaluation=False, number=tick, threads=self._tuning.env_threads)

    def start(self, runs: Sequence[Run], states: TrainState | None = None, tick: int = 0) -> None:
        super().start(runs, states, tick)
        episodes = self.states.episodes  # Games under way at a stop are lost with their environments.
        fresh = self.spread.put_each([np.zeros(episodes.running.shape[1:], np.float32)] * len(runs))
        self.states = self.states._replace(episodes=episodes._replace(running=fresh))
        self._periods = {run.config.hard_period for run in runs}

    def advance(self, ticks: int) -> None:
        for _ in range(ticks):
            self.pool.send(self.observe(self.pool.receive()))
            self.learn()
        jax.block_until_ready(self.states)

    def observe(self, step: HostStep) -> np.ndarray:
        """Stores a step of this process's environments, and returns their next actions."""
        by_run = jax.tree.map(lambda rows: rows.reshape(-1, self.dqn.config.num_envs, *rows.shape[1:]), step)
        self.states, actions = self._observe(self.states, self.spread.argument(by_run), None)
        self.tick += 1
        return self.spread.get_local(actions).reshape(-1)

    def learn(self) -> None:
        """Starts the updates and the sync of the tick just stored, without waiting for them."""
        dqn, programs = self.dqn, []
        updates = dqn.updates_by(self.tick) - dqn.updates_by(self.tick - 1)
        if updates or dqn.tricks.target_cache:
            # An accelerator would wait for the host at every turn of a loop whose length it does not know. So it gets
            # a program for each number of updates that a tick can have, of which there are at most four.
            programs.append(self._learner(None if machine.on_cpu() else updates))
        if host.may_sync(dqn, dqn.tricks, self._periods, self.tick):
            programs.append(self._sync)
        lent = self.states.replay.observations
        for program in programs:
            self.states = _with_observations(program(_with_observations(self.states, None), lent, None)[0], lent)

    def _prepare_training(self, states: TrainState) -> dict[str, Future[Any]]:
        env: Any = self.dqn.env
        learner = self._learner(None if machine.on_cpu() else most_updates(self.dqn.config))
        return {
            "train": learner.prepare(_with_observations(states, None), states.replay.observations, None),
            "act": self._observe.prepare(states, self.spread.shapes(env.example_step(self.dqn.config.num_envs)), None),
        }

    def close(self) -> None:
        super().close()
        if self.pool is not None:
            self.pool.close()
            self.pool = None


def make_runner(dqn: DQN, runs: int, stopwatch: Stopwatch, *, only_run: bool, device: Any = None) -> Runner:
    """A runner for waves of `runs` runs. `only_run` says that the whole experiment is a single run."""
    config, shapes, on_host = dqn.config, dqn.state_shapes, isinstance(dqn.env, HostEnv)
    own = [name for name in PIECES if name != "agent" and is_piece(getattr(config, name))]
    work = tuning.Workload(
        largest_product=config.batch_size * max(leaf.size for leaf in jax.tree.leaves(shapes.params)),
        steps_per_update=config.steps_per_update,
        replay_bytes=size_of(shapes.replay),
        network=config.network,
        built_in=not own,
        on_host=on_host,
        runs_per_device=runs_per_device(runs, on_host=on_host),
        only_run=only_run,
    )
    chosen = tuning.tune(work)
    tuning.keep_freed_memory()
    spread = Spread(runs, on_host=on_host, per_turn=chosen.per_turn, device=device or chosen.device)
    return (HostRunner if on_host else Runner)(dqn, spread, stopwatch, chosen)
