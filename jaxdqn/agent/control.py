"""Loops and branches over a train state that stay cheap under vmap and legal under shard_map."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdqn.agent.state import TrainState


@jax.custom_batching.custom_vmap
def most(count: Array) -> Array:
    """`count`, but under vmap the largest of all runs', unbatched, so that a loop over it stays one real loop."""
    return count


@most.def_vmap
def _most_of_runs(axis_size: int, in_batched: list[bool], count: Array) -> tuple[Array, bool]:
    return most(count.max(0)), False


def repeat(
    start: Array | int,
    stop: Array | int,
    body: Callable[[Array, TrainState], TrainState],
    state: TrainState,
) -> TrainState:
    """`fori_loop`, or no loop at all where it is known to run once."""
    if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
        return body(jnp.int32(start), state)
    return jax.lax.fori_loop(start, stop, body, state)


def when(due: Array, change: Callable[[TrainState], TrainState], state: TrainState) -> TrainState:
    """`change(state)` if `due`, else `state`, at no cost unless some run is due.

    Under vmap, a `cond` on a batched value would pass over everything it touches on every call.
    """

    def select(new: Any, old: Any) -> Any:
        return old if new is old else jnp.where(due, new, old)

    def changed(state: TrainState) -> TrainState:
        return jax.tree.map(select, change(state), state)

    return jax.lax.cond(most(due), changed, lambda state: state, state)


def vary_together(state: TrainState) -> TrainState:
    """Tells shard_map that all but the clock will come to differ between devices, since a loop's types are fixed."""

    def axes_of(leaf: Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(state)))
    if not axes:
        return state
    return jax.tree.map(lambda leaf: jax.lax.pcast(leaf, tuple(axes - axes_of(leaf)), to="varying"), state).at_tick(
        state.tick
    )
