"""A sum tree for prioritised replay: drawing and changing a priority cost O(log capacity).

A tree is a tuple of float32 levels, root first, each (nodes, FANOUT). It is wide so that it takes few array
operations. Sums are recomputed from their children, never adjusted, so rounding errors cannot build up.
"""

import jax
import jax.numpy as jnp
from jax import Array

FANOUT = 16
SumTree = tuple[Array, ...]


def empty_tree(capacity: int) -> SumTree:
    """A tree of `capacity` leaves, all of priority 0."""
    nodes = -(-capacity // FANOUT)
    return (*(empty_tree(nodes) if nodes > 1 else ()), jnp.zeros((nodes, FANOUT), jnp.float32))


def set_priorities(tree: SumTree, index: Array, priority: Array) -> SumTree:
    """The tree with leaves `index` (n,) set to the non-negative `priority` (n,)."""
    levels = []
    for level in reversed(tree):
        index, child = jnp.divmod(index, FANOUT)
        levels.append(level.at[index, child].set(priority, mode="promise_in_bounds"))
        priority = levels[-1].at[index].get(mode="promise_in_bounds").sum(-1)
    return tuple(reversed(levels))


def draw_by_priority(tree: SumTree, uniforms: Array) -> tuple[Array, Array]:
    """One leaf for each of `uniforms` (n,) in [0, 1), in proportion to priority: its index and its priority."""
    children = jnp.arange(FANOUT)[None]
    earlier = (children > children.T).astype(jnp.float32)
    mass = uniforms * tree[0].sum()
    index = jnp.zeros(uniforms.shape, jnp.int32)
    for level in tree:
        sums = level.at[index].get(mode="promise_in_bounds")
        starts = jnp.dot(sums, earlier, precision=jax.lax.Precision.HIGHEST)
        # The last non-empty child that starts within the mass: whatever the rounding, never an empty one.
        child = jnp.where((sums > 0) & (starts <= mass[:, None]), children, 0).max(-1)
        mass = jnp.maximum(mass - jnp.take_along_axis(starts, child[:, None], -1)[:, 0], 0)
        index = index * FANOUT + child
    return index, jnp.take_along_axis(sums, child[:, None], -1)[:, 0]


def td_priority(td_error: Array, exponent: Array | float) -> Array:
    """`(|td_error| + 1e-6)^exponent`; the constant lets every transition be drawn again."""
    return (jnp.abs(td_error) + 1e-6) ** exponent


def importance_weights(priority: Array, exponent: Array | float) -> Array:
    """Weights (n,) that undo the bias of draws with `priority` (n,), scaled so that the largest is 1."""
    smallest = jnp.where(priority > 0, priority, jnp.inf).min()
    return jnp.where(priority > 0, (smallest / priority) ** exponent, 0)
