"""Moving the target network towards the online one. Parameters are pytrees of equal structure."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

Hyper = Mapping[str, Array]


def hard_sync(online: Any, target: Any, due: ArrayLike) -> Any:
    """`online` if the boolean scalar `due`, else `target`."""
    return jax.tree.map(lambda new, old: jnp.where(due, new, old), online, target)


def soft_sync(online: Any, target: Any, tau: ArrayLike) -> Any:
    """`target + tau * (online - target)`."""
    return optax.incremental_update(online, target, tau)


def crosses_multiple(before: Array, after: Array, period: ArrayLike) -> Array:
    """Whether a multiple of `period` lies in (before, after]. A remainder test would miss some."""
    return after // period > before // period


class TargetUpdate(NamedTuple):
    """A rule for the target network. `hyper` maps the names of the run's sweepable numbers to scalars.

    Attributes:
        update: `(online, target, state, hyper) -> (target, state)`.
        init: `params -> state`, any pytree of arrays.
        due: `(steps_before, steps_after, hyper) -> bool`: whether to apply the rule at the end of this tick. None
            applies it after every gradient update.
        metrics: `state -> {name: scalar}`, logged with the curves.
    """

    update: Callable[[Any, Any, Any, Hyper], tuple[Any, Any]]
    init: Callable[[Any], Any] = lambda params: ()
    due: Callable[[Array, Array, Hyper], Array] | None = None
    metrics: Callable[[Any], dict[str, Array]] = lambda state: {}


HARD = TargetUpdate(
    update=lambda online, target, state, hyper: (online, state),
    due=lambda before, after, hyper: crosses_multiple(before, after, hyper["target_period"]),
)
SOFT = TargetUpdate(update=lambda online, target, state, hyper: (soft_sync(online, target, hyper["tau"]), state))
