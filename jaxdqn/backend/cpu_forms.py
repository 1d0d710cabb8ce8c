"""Other ways to write a few operations, which XLA's CPU back end runs faster than the plain ones."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

from jaxdqn.backend.machine import on_cpu


def materialize[Tree](x: Tree) -> Tree:
    """`x`, computed in its own shape. Fused with a later reshape, a CPU's loop may no longer use vectors."""
    return jax.lax.optimization_barrier(x) if on_cpu() else x


def transpose(x: Array, *axes: int) -> Array:
    """`x.transpose(*axes)` as one copy on its own, for which XLA has a much faster kernel than its fused loops."""
    if not on_cpu():
        return x.transpose(*axes)
    row_major = Layout(tuple(range(x.ndim)))
    moved = materialize(with_layout_constraint(jnp.asarray(x), row_major)).transpose(*axes)
    return materialize(with_layout_constraint(moved, row_major))


@jax.custom_vjp
def gradients_together[Tree](params: Tree) -> Tree:
    """`params`, whose gradient is whole before any of it is used. Else XLA copies weights that it would overwrite."""
    return params


gradients_together.defvjp(lambda params: (params, None), lambda _, grad: (materialize(grad),))
