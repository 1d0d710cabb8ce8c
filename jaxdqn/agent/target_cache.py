"""The target network's Q-values, kept for each stored transition where that is cheaper than computing them per draw.

They are constants between syncs, so keeping them changes nothing but the rounding.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdqn.agent.state import TrainState
from jaxdqn.observation_stores import read_rows, write_rows
from jaxdqn.replay import Batch

if TYPE_CHECKING:
    from jaxdqn.agent.dqn import DQN

_BLOCK_ROWS = 512


class TargetQ(NamedTuple):
    """Each (rows, actions)."""

    before: Array | None  # Of the observation before the step, which only Munchausen needs.
    after: Array


def pays(dqn: "DQN") -> bool:
    """Whether one sync period evaluates clearly fewer rows with the cache than without."""
    config, period = dqn.config, dqn.config.hard_period
    if period is None or config.target_update is not None:
        return False
    return 1.25 * (dqn.buffer.rows + period) < period / config.steps_per_update * config.batch_size


def init(dqn: "DQN") -> TargetQ | None:
    if not pays(dqn):
        return None
    shape = (dqn.buffer.rows, dqn.env.num_actions)
    return TargetQ(jnp.zeros(shape, jnp.float32) if dqn.config.munchausen else None, jnp.zeros(shape, jnp.float32))


def target_q_values(dqn: "DQN", state: TrainState, batch: Batch) -> tuple[Array, Array]:
    """The target network's Q-values of `batch.obs` and `batch.next_obs`. Compilation drops what goes unused."""
    params = state.params if state.target_params is None else state.target_params
    kept = state.target_q
    if kept is None:
        return dqn.q_values(params, batch.obs), dqn.q_values(params, batch.next_obs)
    before = dqn.q_values(params, batch.obs) if kept.before is None else read_rows(kept.before, batch.row)
    return before, read_rows(kept.after, batch.last_row)


def add_newest(dqn: "DQN", state: TrainState) -> TrainState:
    """Fills in the rows of the tick just stored."""
    if state.target_q is None:
        return state
    tick, num_envs = state.tick - 1, dqn.config.num_envs
    new = _evaluate(dqn, state, dqn.buffer.row(tick, jnp.arange(num_envs)))
    return state._replace(target_q=jax.tree.map(lambda ring, rows: write_rows(ring, tick, rows), state.target_q, new))


def refresh(dqn: "DQN", state: TrainState) -> TrainState:
    """Recomputes every row, after a sync."""
    if state.target_q is None:
        return state
    rows = dqn.buffer.rows
    blocks = -(-rows // _BLOCK_ROWS)
    index = jnp.minimum(jnp.arange(blocks * -(-rows // blocks)), rows - 1).reshape(blocks, -1)
    fresh = jax.lax.map(lambda block: _evaluate(dqn, state, block), index)
    return state._replace(target_q=jax.tree.map(lambda q: q.reshape(-1, q.shape[-1])[:rows], fresh))


def _evaluate(dqn: "DQN", state: TrainState, index: Array) -> TargetQ:
    before = dqn.q_values(state.target_params, dqn.buffer.obs(state.replay, index)) if dqn.config.munchausen else None
    return TargetQ(before, dqn.q_values(state.target_params, dqn.buffer.next_obs(state.replay, index)))
