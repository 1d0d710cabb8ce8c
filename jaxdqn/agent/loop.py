"""The compiled loop for environments written in JAX."""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdqn.agent import learning, metrics
from jaxdqn.agent.control import most, repeat
from jaxdqn.agent.state import Stream, TrainState, stream_key
from jaxdqn.cpu_forms import on_cpu
from jaxdqn.replay import Transition

if TYPE_CHECKING:
    from jaxdqn.agent.dqn import DQN

_BLOCK_NUMBERS = 2**16  # About this many numbers are drawn at once for one run.
_BLOCK_TICKS = 128
_STEADY_BLOCK_TICKS = 50


def reset_envs(dqn: "DQN", key: Array) -> tuple[Any, Any]:
    """The first observations and states, (num_envs, ...). Of emulators, JAX holds only the last actions sent."""
    if dqn.config.kind == "atari":
        return None, jnp.zeros(dqn.config.num_envs, jnp.int32)
    started = jax.vmap(dqn.env.reset)(jax.random.split(stream_key(key, Stream.RESET), dqn.config.num_envs))
    # Weakly typed numbers would change type at the first step, and force a second compilation.
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf, started)


def draw_exploration(dqn: "DQN", key: Array, tick: Array) -> Array:
    return jax.random.uniform(stream_key(key, Stream.EXPLORE, tick), (dqn.config.num_envs, 2), jnp.float32)


def _draw_tick(dqn: "DQN", key: Array, tick: Array) -> tuple[Array, Any]:
    env_keys = jax.random.split(stream_key(key, Stream.ENV, tick), dqn.config.num_envs)
    return draw_exploration(dqn, key, tick), jax.vmap(dqn.env.draw)(env_keys)


def _collect(dqn: "DQN", state: TrainState, drawn: tuple[Array, Any]) -> TrainState:
    """Acts in every environment and stores what happened."""
    uniforms, env_draws = drawn
    action = dqn.act(state, state.obs, uniforms)
    obs, env_state, next_obs, reward, terminated, truncated = jax.vmap(dqn.env.step)(env_draws, state.env_state, action)
    state = dqn.store(state, Transition(state.obs, action, reward, next_obs, terminated, truncated))
    return state._replace(obs=obs, env_state=env_state, episodes=state.episodes.add(reward, terminated | truncated))


def single_tick(dqn: "DQN", state: TrainState) -> TrainState:
    return learning.finish_tick(dqn, _collect(dqn, state, _draw_tick(dqn, state.key, state.tick)))


def block_ticks(dqn: "DQN") -> int:
    """Ticks whose random numbers are drawn together. One small draw costs nearly as much as one large one."""
    config = dqn.config
    observation = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(dqn.env.example))
    per_tick = config.num_envs * (observation + 2) + learning.most_updates(config) * config.batch_size
    most_ticks = max(1, min(_BLOCK_TICKS, _BLOCK_NUMBERS // per_tick))
    if not wants_steady_blocks(dqn):
        return most_ticks
    # A steady block may sync only at its end, so prefer a length that divides the period.
    most_ticks, period = min(most_ticks, _STEADY_BLOCK_TICKS), (config.hard_period or 0) // config.num_envs
    return max((size for size in range(4, most_ticks + 1) if period % size == 0), default=most_ticks)


def wants_steady_blocks(dqn: "DQN") -> bool:
    """Whether to compile a second form of block, with loops of constant length.

    A GPU waits for the host at every test of a loop whose length it does not know. On a CPU the tests are free.
    """
    return not on_cpu() and dqn.config.num_envs % dqn.config.steps_per_update == 0


def advance(dqn: "DQN", state: TrainState, ticks: Array | int) -> TrainState:
    """Runs `ticks` ticks, in blocks that start at fixed ticks, so that a pause cannot change even the rounding."""
    config, size = dqn.config, block_ticks(dqn)
    stop = state.tick + ticks

    def block(number: Array, state: TrainState) -> TrainState:
        first = number * size
        block_stop, numbers = jnp.minimum(first + size, stop), first + jnp.arange(size, dtype=jnp.int32)
        drawn = jax.vmap(lambda tick: _draw_tick(dqn, state.key, tick))(numbers)
        bits = learning.draw_replay_bits(config, state.key, first, size + 1)
        ends_in_sync = jax.vmap(lambda tick: learning.sync_due(dqn, state, tick + 1))(numbers)

        def tick(now: Array, state: TrainState, steady: bool = False) -> TrainState:
            state = _collect(dqn, state, jax.tree.map(lambda rows: _row(rows, now - first), drawn))
            return learning.learn(dqn, state, bits, first, steady=steady)

        def up_to_sync(state: TrainState) -> TrainState:
            """Keeps the test for a sync out of the innermost loop."""
            sync = jnp.where(most(ends_in_sync) & (numbers >= state.tick), numbers + 1, block_stop).min()
            return learning.sync_if_due(dqn, repeat(state.tick, jnp.minimum(sync, block_stop), tick, state))

        def steady_block(_: Array, state: TrainState) -> TrainState:
            return learning.sync_if_due(dqn, repeat(0, size, lambda i, state: tick(first + i, state, True), state))

        if wants_steady_blocks(dqn):
            steady = (
                (state.tick == first) & (first + size <= stop) & (first * config.num_envs >= config.learning_starts)
            )
            steady &= True if ends_in_sync is None else ~ends_in_sync[:-1].any()
            state = repeat(0, 1 - most(1 - steady.astype(jnp.int32)), steady_block, state)
        if ends_in_sync is None:
            return repeat(state.tick, block_stop, tick, state)
        return jax.lax.while_loop(lambda state: state.tick < block_stop, up_to_sync, state)

    return repeat(state.tick // size, (stop + size - 1) // size, block, state)


def _row(rows: Array, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(rows, index, keepdims=False, allow_negative_indices=False)


def run(dqn: "DQN", state: TrainState) -> tuple[TrainState, dict[str, Array]]:
    """Takes a new state to the end of its run, with metrics at each log point."""
    total, period = dqn.config.ticks, dqn.config.log_ticks

    def interval(state: TrainState, _: None) -> tuple[TrainState, dict[str, Array]]:
        return metrics.log_point(dqn, advance(dqn, state, jnp.minimum(period, total - state.tick)))

    return jax.lax.scan(interval, state, length=-(-total // period))
