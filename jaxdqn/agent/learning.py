"""The end of a tick, shared by every kind of environment: the updates that are due, then the sync if it is."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from jaxdqn.agent import target_cache
from jaxdqn.agent.control import repeat, when
from jaxdqn.agent.state import Stream, TrainState, stream_key
from jaxdqn.config import Config
from jaxdqn.replay import Batch

if TYPE_CHECKING:
    from jaxdqn.agent.dqn import DQN

_BURST_ROWS = {"cpu": 32}  # More would fall out of a CPU's cache; on accelerators they keep paying.


def most_updates(config: Config, ticks: int = 1) -> int:
    """The most updates that can fall in `ticks` consecutive ticks."""
    return -(-ticks * config.num_envs // config.steps_per_update)


def updates_by(config: Config, tick: Array) -> Array:
    """Updates made in the first `tick` ticks."""
    return config.updates_after(tick * config.num_envs)


def draw_replay_bits(config: Config, key: Array, tick: Array, ticks: int = 1) -> Array:
    """uint32 (updates, batch): the random numbers of the updates in the `ticks` ticks from `tick` on."""
    numbers = updates_by(config, tick) + jnp.arange(most_updates(config, ticks))
    keys = jax.vmap(lambda number: stream_key(key, Stream.REPLAY, number))(numbers)
    return jax.vmap(lambda key: jax.random.bits(key, (config.batch_size,), jnp.uint32))(keys)


def burst_size(dqn: "DQN") -> int:
    """Updates whose targets are computed in one batch. Above 1 only where no update can change a later target."""
    config, rule = dqn.config, dqn.target_update
    if rule is None or rule.due is None or config.double or config.prioritized or not config.replay:
        return 1
    if target_cache.pays(dqn):
        return 1
    updates, limit = most_updates(config), _BURST_ROWS.get(jax.default_backend(), 4096) // config.batch_size
    return max(size for size in range(1, max(1, min(limit, updates)) + 1) if updates % size == 0)


def learn(dqn: "DQN", state: TrainState, bits: Array, bits_tick: Array, *, steady: bool = False) -> TrainState:
    """Makes the updates of the tick just stored, with the `bits` that `draw_replay_bits` drew from `bits_tick` on.

    `steady` promises that all `most_updates` are due, which makes every loop's length a constant.
    """
    config, size = dqn.config, burst_size(dqn)
    made = updates_by(config, state.tick - 1)
    count = most_updates(config) if steady else updates_by(config, state.tick) - made
    first_row = made - updates_by(config, bits_tick)

    def update(state: TrainState, batch: Batch, targets: Array) -> TrainState:
        params, opt_state, fitted = dqn.fit(state.params, state.opt_state, batch, targets, state.hyper)
        replay = dqn.buffer.reprioritize(state.replay, batch, fitted.td_error, state.hyper["priority_exponent"])
        updates = state.updates.add(fitted, batch.weight)
        state = state._replace(params=params, opt_state=opt_state, replay=replay, updates=updates)
        return dqn.sync(state) if dqn.target_update and dqn.target_update.due is None else state

    def burst(number: Array, state: TrainState) -> TrainState:
        batch = dqn.sample(state, jax.lax.dynamic_slice_in_dim(bits, first_row + number * size, size).reshape(-1))
        targets = dqn.targets(state, batch)
        if size == 1:
            return update(state, batch, targets)
        stacked = jax.tree.map(lambda rows: rows.reshape(size, -1, *rows.shape[1:]), (batch, targets))
        due = size if steady else jnp.minimum(size, count - number * size)
        return repeat(0, due, lambda i, state: update(state, *jax.tree.map(lambda rows: rows[i], stacked)), state)

    return repeat(0, (count + size - 1) // size, burst, state)


def sync_due(dqn: "DQN", state: TrainState, tick: Array) -> Array | None:
    """Whether a sync falls where the clock reaches `tick`; None if syncs never fall between ticks."""
    if dqn.target_update is None or dqn.target_update.due is None:
        return None
    steps = tick * dqn.config.num_envs
    return jnp.asarray(dqn.target_update.due(steps - dqn.config.num_envs, steps, state.hyper), bool)


def sync_if_due(dqn: "DQN", state: TrainState) -> TrainState:
    due = sync_due(dqn, state, state.tick)
    return state if due is None else when(due, dqn.sync, state)


def finish_tick(dqn: "DQN", state: TrainState) -> TrainState:
    """The updates and the sync of the tick just stored."""
    bits = draw_replay_bits(dqn.config, state.key, state.tick - 1)
    return sync_if_due(dqn, learn(dqn, state, bits, state.tick - 1))
