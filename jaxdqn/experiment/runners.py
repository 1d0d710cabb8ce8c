"""One wave of runs on the devices: starting it, moving it on, and reading its statistics."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdqn.agent import emulator_loop, learning, metrics
from jaxdqn.agent.dqn import DQN
from jaxdqn.agent.state import TrainState
from jaxdqn.envs import atari
from jaxdqn.experiment.devices import RunFunction, Spread
from jaxdqn.experiment.plan import Run
from jaxdqn.experiment.timing import Program, Stopwatch
from jaxdqn.experiment.tuning import tune


class Runner:
    """Runs in an environment written in JAX. Waves of one size can use one runner, and its compilations, in turn."""

    def __init__(self, dqn: DQN, spread: Spread, stopwatch: Stopwatch, compiler_options: dict[str, Any]) -> None:
        self.dqn, self.spread, self._stopwatch, self._options = dqn, spread, stopwatch, compiler_options
        self.states: Any = None
        self.tick = 0
        self._init = self._program(lambda _, run, __: (None, dqn.init(jax.random.key(run[0]), run[1])))
        self._advance = self._program(lambda state, _, ticks: (dqn.advance(state, ticks), None))
        self._log_point = self._program(lambda state, *_: metrics.log_point(dqn, state))

    def _program(self, function: RunFunction, *, always_vmap: bool = False) -> Program:
        return Program(self.spread.over_runs(function, always_vmap=always_vmap), self._stopwatch, self._options)

    def start(self, runs: Sequence[Run], states: TrainState | None = None, tick: int = 0) -> None:
        """Starts `runs` afresh, or from their saved `states` at `tick`."""
        if states is None:
            states = self._init(None, self.spread.put_each([_inputs(run) for run in runs]), None)[1]
        self.states, self.tick = jax.block_until_ready(states), tick

    def advance(self, ticks: int) -> None:
        self.states = jax.block_until_ready(self._advance(self.states, None, np.int32(ticks))[0])
        self.tick += ticks

    def log_point(self) -> dict[str, np.ndarray]:
        """The metrics since the last call, each (runs,)."""
        # The replay stays behind, because runs that take turns would copy it.
        replay, target_q = self.states.replay, self.states.target_q
        light = self.states._replace(replay=jax.tree.map(lambda _: None, replay), target_q=None)
        light, logged = self._log_point(light.at_tick(replay.ticks), None, None)
        self.states = light._replace(replay=replay, target_q=target_q).at_tick(light.tick)
        return self.spread.get(logged)

    def close(self) -> None:
        """Frees the wave's memory."""
        self.states = None


def _inputs(run: Run) -> tuple[np.uint32, dict[str, Any]]:
    hyper = run.config.hyper()
    return np.uint32(run.seed), {name: (np.int32 if type(x) is int else np.float32)(x) for name, x in hyper.items()}


def _with_frames(state: TrainState, frames: Any) -> TrainState:
    return state._replace(replay=state.replay._replace(observations=frames))


class EmulatorRunner(Runner):
    """Runs on Atari. The emulators take their next step while the device learns from the last."""

    def __init__(self, dqn: DQN, spread: Spread, stopwatch: Stopwatch, compiler_options: dict[str, Any]) -> None:
        super().__init__(dqn, spread, stopwatch, compiler_options)
        self.emulators: Any = None
        # Without vmap, jax 0.10 would copy a lone run's frames at every tick.
        self._observe = self._program(lambda state, step, _: emulator_loop.observe(dqn, state, step), always_vmap=True)
        self._learn = self._program(
            lambda state, frames, _: (_with_frames(learning.finish_tick(dqn, _with_frames(state, frames)), None), None)
        )

    def start(self, runs: Sequence[Run], states: TrainState | None = None, tick: int = 0) -> None:
        super().start(runs, states, tick)
        episodes = self.states.episodes  # Games under way at a stop are lost with their emulators.
        fresh = self.spread.put_each([np.zeros(episodes.running.shape[1:], np.float32)] * len(runs))
        self.states = self.states._replace(episodes=episodes._replace(running=fresh))
        config, seeds = self.dqn.config, [run.seed for run in self.spread.local(runs)]
        self.emulators = atari.Emulators(
            config, atari.emulator_seeds(seeds, config.num_envs, evaluation=False, tick=tick)
        )

    def advance(self, ticks: int) -> None:
        for _ in range(ticks):
            self.emulators.send(self.observe(self.emulators.receive()))
            self.learn()
        jax.block_until_ready(self.states)

    def observe(self, step: atari.Step) -> np.ndarray:
        """Stores a step of this process's emulators, and returns their next actions."""
        by_run = jax.tree.map(lambda rows: rows.reshape(-1, self.dqn.config.num_envs, *rows.shape[1:]), step)
        self.states, actions = self._observe(self.states, self.spread.put(by_run), None)
        self.tick += 1
        return self.spread.get_local(actions).reshape(-1)

    def learn(self) -> None:
        """Starts the updates and the sync of the tick just stored, without waiting for them."""
        frames = self.states.replay.observations  # Lent, not returned: XLA might copy them on the way out.
        self.states = _with_frames(self._learn(_with_frames(self.states, None), frames, None)[0], frames)

    def close(self) -> None:
        super().close()
        if self.emulators is not None:
            self.emulators.close()
            self.emulators = None


def make_runner(dqn: DQN, runs: int, stopwatch: Stopwatch, *, only_run: bool) -> Runner:
    """A runner for waves of `runs` runs. `only_run` says that the whole experiment is a single run."""
    emulated, tuning = dqn.config.kind == "atari", tune(dqn, only_run=only_run)
    spread = Spread(runs, emulated=emulated, per_turn=tuning.per_turn, device=tuning.device)
    return (EmulatorRunner if emulated else Runner)(dqn, spread, stopwatch, tuning.compiler_options)
