"""The device's half of a tick with emulators. The other half is `learning.finish_tick`, as for any environment.

The next actions are chosen before the tick's updates, so that emulating and learning can overlap. Acting therefore
uses weights that are one tick old.
"""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from jaxdqn.agent.loop import draw_exploration
from jaxdqn.agent.state import TrainState
from jaxdqn.envs.atari import Step
from jaxdqn.observation_stores import Frames
from jaxdqn.replay import Transition

if TYPE_CHECKING:
    from jaxdqn.agent.dqn import DQN


def observe(dqn: "DQN", state: TrainState, step: Step) -> tuple[TrainState, Array]:
    """Stores the emulators' answer to the last actions, and chooses the next ones, (num_envs,)."""
    frames = Frames(step.pixels, step.age)
    transition = Transition(None, state.env_state, step.reward, frames, step.terminated, step.truncated, step.skip)
    state = dqn.store(state, transition)
    actions = dqn.act(state, current_stacks(dqn, state), draw_exploration(dqn, state.key, state.tick))
    return state._replace(
        env_state=actions, episodes=state.episodes.add(step.score, step.game_over, step.skip)
    ), actions


def current_stacks(dqn: "DQN", state: TrainState) -> Array:
    """What the actor sees now, uint8 (num_envs, 4, 84, 84)."""
    return dqn.buffer.next_obs(state.replay, dqn.buffer.row(state.tick - 1, jnp.arange(dqn.config.num_envs)))
