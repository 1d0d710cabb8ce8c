"""Evaluating a wave of runs: fresh episodes, and on Gridworld the solver's grades."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdqn.agent import evaluation
from jaxdqn.agent.dqn import DQN
from jaxdqn.agent.state import Stream, stream_key
from jaxdqn.envs import atari, gridworld_solver
from jaxdqn.experiment.devices import Spread
from jaxdqn.experiment.plan import Run
from jaxdqn.experiment.timing import Program, Stopwatch

QUICK_EXAM_BOARDS = 4096


def evaluation_columns(dqn: DQN) -> list[str]:
    """The names of what `Evaluator.evaluate` returns."""
    names = ["score", "cut_off"]
    if dqn.config.kind == "gridworld":
        names += [
            "win_rate",
            *(["seen_win_rate", "unseen_win_rate"] if dqn.config.holdout else []),
            "q_error",
            "q_bias",
        ]
    return names


class Evaluator:
    def __init__(self, dqn: DQN, spread: Spread, stopwatch: Stopwatch) -> None:
        self._dqn, self._spread = dqn, spread

        def program(function: Callable[[Any, Any, Any, Any], Any]) -> Program:
            """Of `function(params, key, the run's own input, a shared input)`."""

            def one_run(_: None, inputs: Any, shared: Any) -> tuple[None, Any]:
                params, seed, own = inputs
                return None, function(
                    params, stream_key(jax.random.key(seed), Stream.EVALUATE, shared[0]), own, shared[1]
                )

            return Program(spread.over_runs(one_run), stopwatch)

        def grade(most_boards: int | None, params: Any, _: Any, gamma: Any, __: None) -> dict[str, jax.Array]:
            exam = gridworld_solver.make_exam(dqn.env, most_boards)
            return gridworld_solver.grade(functools.partial(dqn.q_values, params), exam, dqn.config.size, gamma)

        self._play = program(lambda params, key, *_: evaluation.play_episodes(dqn, params, key))
        self._grade = {
            True: program(functools.partial(grade, None)),
            False: program(functools.partial(grade, QUICK_EXAM_BOARDS)),
        }
        self._act = program(
            lambda params, key, obs, time: evaluation.evaluation_action(dqn, params, jax.random.fold_in(key, time), obs)
        )

    def evaluate(
        self, runs: Sequence[Run], params: Any, number: int, *, final: bool, stop: Callable[[], bool] = lambda: False
    ) -> dict[str, np.ndarray]:
        """Arrays (runs,): the mean `score`, the count of episodes `cut_off`, and any grades.

        `number` picks the episodes. Before the `final` evaluation, Gridworld is graded on a fixed sample of boards.
        """
        spread, config = self._spread, self._dqn.config
        seeds, episodes = spread.put_each([np.uint32(run.seed) for run in runs]), np.uint32(number)
        if config.kind == "atari":
            played = self._play_games(
                runs, lambda time, obs: self._act(None, (params, seeds, obs), (episodes, time))[1], number, stop
            )
        else:
            played = self._play(None, (params, seeds, None), (episodes, None))[1]
        played = spread.get(played)
        results = {"score": played.score.mean(-1), "cut_off": played.cut_off.sum(-1)}
        if config.kind == "gridworld":
            gammas = spread.put_each([np.float32(run.config.gamma) for run in runs])
            results |= spread.get(self._grade[final](None, (params, seeds, gammas), (episodes, None))[1])
        return results

    def _play_games(self, runs: Sequence[Run], act: Callable[..., Any], number: int, stop: Callable[[], bool]) -> Any:
        spread, config = self._spread, self._dqn.config
        local_seeds = [run.seed for run in spread.local(runs)]
        pool = atari.make_pool(
            config, atari.emulator_seeds(local_seeds, config.eval_episodes, evaluation=True, tick=number)
        )

        def by_run(rows: np.ndarray) -> Any:
            return spread.put(rows.reshape(len(local_seeds), config.eval_episodes, *rows.shape[1:]))

        def actions(time: int, obs: np.ndarray) -> np.ndarray:
            return spread.get_local(act(np.int32(time), by_run(obs))).reshape(-1)

        return jax.tree.map(by_run, evaluation.play_games(pool, actions, config.eval_max_steps, stop))
