"""Loops, branches and writes that stay cheap under vmap and legal under shard_map."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_SMALL = 512  # Elements.


@jax.custom_batching.custom_vmap
def most(count: Array) -> Array:
    """`count`, but under vmap the largest of all runs', unbatched, so that a loop over it stays one real loop."""
    return count


@most.def_vmap
def _most_of_runs(axis_size: int, in_batched: list[bool], count: Array) -> tuple[Array, bool]:
    return most(count.max(0)), False


def repeat[Tree](start: Array | int, stop: Array | int, body: Callable[[Array, Tree], Tree], state: Tree) -> Tree:
    """`fori_loop`, or no loop at all where it is known to run once or never."""
    if isinstance(start, int) and isinstance(stop, int) and stop <= start + 1:
        return body(jnp.int32(start), state) if stop > start else state
    return jax.lax.fori_loop(start, stop, body, state)


def when[Tree](due: Array, change: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`change(state)` if the boolean scalar `due`, else `state`, at no cost unless some run is due.

    Under vmap, a `cond` on a batched value would pass over everything it touches on every call.
    """

    def select(new: Any, old: Any) -> Any:
        return old if new is old else jnp.where(due, new, old)

    def changed(state: Tree) -> Tree:
        return jax.tree.map(select, change(state), state)

    return jax.lax.cond(most(due), changed, lambda state: state, state)


def write_slice(array: Array, rows: Array, start: Array, axis: int = 0) -> Array:
    """`array` with `rows` from `start` on.

    It stays a slice under vmap if all runs share `start`. JAX's own rule is a scatter, which reads before it writes.
    """

    def write(array: Array, rows: Array, start: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(array, rows, start, axis, allow_negative_indices=False)

    def write_runs(runs: int, batched: list[bool], array: Array, rows: Array, start: Array) -> tuple[Array, bool]:
        array = array if batched[0] else jnp.broadcast_to(array, (runs, *array.shape))
        rows = rows if batched[1] else jnp.broadcast_to(rows, (runs, *rows.shape))
        return jax.vmap(write)(array, rows, start) if batched[2] else write_slice(array, rows, start, axis + 1), True

    sliced = jax.custom_batching.custom_vmap(write)
    sliced.def_vmap(write_runs)
    return sliced(array, rows, start)


def varying_axes(array: Array) -> frozenset[str]:
    """The axes of a type-checked shard_map along which `array` differs between devices."""
    return jax.typeof(array).manual_axis_type.varying


def vary_together[Tree](tree: Tree) -> Tree:
    """Tells shard_map that every leaf will come to differ between devices, since a loop's types are fixed."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(tree)))
    if not axes:
        return tree
    return jax.tree.map(lambda leaf: jax.lax.pcast(leaf, tuple(axes - varying_axes(leaf)), to="varying"), tree)


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def strongly_typed[Tree](tree: Tree) -> Tree:
    """Python numbers would change their type in a loop's first turn, and force a second compilation."""

    def typed(leaf: Any) -> Array:
        return jnp.asarray(leaf, jax.typeof(leaf).dtype) if jax.typeof(leaf).weak_type else leaf

    return jax.tree.map(typed, tree)


def repeat_packed[Tree](turns: int, body: Callable[[Array, Tree], Tree], tree: Tree) -> Tree:
    """`repeat`, with the small 32-bit arrays of `tree` in one vector between the turns.

    A GPU launches a kernel for each array that a loop carries, and a launch takes longer than a small array's work.
    """
    leaves, structure = jax.tree.flatten(tree)
    small = [i for i, leaf in enumerate(leaves) if leaf.dtype in (jnp.float32, jnp.int32) and 0 < leaf.size <= _SMALL]
    ends = list(itertools.accumulate(leaves[i].size for i in small))

    def pack(tree: Tree) -> tuple[Array, list[Any]]:
        arrays = jax.tree.leaves(tree)
        words = [jax.lax.bitcast_convert_type(arrays[i], jnp.uint32).ravel() for i in small]
        return jnp.concatenate(words), [None if i in small else array for i, array in enumerate(arrays)]

    def unpack(words: Array, arrays: list[Any]) -> Tree:
        for i, part in zip(small, jnp.split(words, ends[:-1]), strict=True):
            arrays[i] = jax.lax.bitcast_convert_type(part, leaves[i].dtype).reshape(leaves[i].shape)
        return jax.tree.unflatten(structure, arrays)

    return unpack(*repeat(0, turns, lambda turn, packed: pack(body(turn, unpack(*packed))), pack(tree)))
