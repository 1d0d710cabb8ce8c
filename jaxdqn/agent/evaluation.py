"""Fresh episodes played by fixed weights.

Every episode has its own environment and is played to its end. Taking the first episodes to finish would favour
short ones.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdqn import exploration
from jaxdqn.envs.atari import restarted_unannounced
from jaxdqn.envs.base import legal_actions

if TYPE_CHECKING:
    from jaxdqn.agent.dqn import DQN


class Played(NamedTuple):
    """Each (..., episodes)."""

    score: Any
    cut_off: Any  # Still going at `eval_max_steps`.


def evaluation_action(dqn: "DQN", params: Any, key: Array, obs: Any) -> Array:
    """Actions (batch,) for `obs` (batch, ...), at `eval_epsilon`."""
    return exploration.epsilon_greedy(key, dqn.q_values(params, obs), dqn.config.eval_epsilon, legal_actions(obs))


def play_episodes(dqn: "DQN", params: Any, key: Array) -> Played:
    """`eval_episodes` episodes of an environment written in JAX."""
    count, env = dqn.config.eval_episodes, dqn.env
    reset_key, play_key = jax.random.split(key)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        time, obs, state, score, going = carry
        keys = jax.random.split(jax.random.fold_in(play_key, time), count + 1)
        action = evaluation_action(dqn, params, keys[0], obs)
        outcome = jax.vmap(env.step)(jax.vmap(env.draw)(keys[1:]), state, action)
        score += jnp.where(going, outcome.reward, 0)
        return time + 1, outcome.obs, outcome.state, score, going & ~(outcome.terminated | outcome.truncated)

    obs, state = jax.vmap(env.reset)(jax.random.split(reset_key, count))
    start = (jnp.int32(0), obs, state, jnp.zeros(count, jnp.float32), jnp.ones(count, bool))
    end = jax.lax.while_loop(lambda carry: (carry[0] < dqn.config.eval_max_steps) & carry[-1].any(), step, start)
    return Played(*end[-2:])


def play_games(
    pool: Any, act: Callable[[int, np.ndarray], np.ndarray], max_steps: int, stop: Callable[[], bool] = lambda: False
) -> Played:
    """One whole game on each emulator of an EnvPool. `act` maps the step number and all stacks to all actions.

    `stop` is asked at every step whether to give up.
    """
    obs, info = pool.reset()
    lives, life_lost = info["lives"], np.zeros(len(obs), bool)
    score, going = np.zeros(len(obs), np.float32), np.ones(len(obs), bool)
    for time in range(max_steps):
        playing = np.flatnonzero(going).astype(np.int32)
        if not len(playing) or stop():
            break
        obs[playing], reward, terminated, truncated, info = pool.step(act(time, obs)[playing], playing)
        score[playing] += reward
        restarted = restarted_unannounced(info, was_reset=life_lost[playing], lives_before=lives[playing])
        going[playing] = ~((info["terminated"] == 1) | truncated | restarted)
        lives[playing], life_lost[playing] = info["lives"], terminated
    return Played(score, going)
