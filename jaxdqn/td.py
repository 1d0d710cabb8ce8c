"""Temporal-difference targets and losses.

Q-values have shape (..., actions), and `legal` is a boolean mask of that shape or None. Everything else has shape
(...). A discount is gamma, or 0 where the episode terminated; a time limit is not a termination.
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike


def mask_illegal(q: Array, legal: Array | None) -> Array:
    """`q` with illegal actions at minus infinity. Where none is legal, as in a final state, all count as legal."""
    return q if legal is None else jnp.where(legal | ~legal.any(-1, keepdims=True), q, -jnp.inf)


def q_of(q: Array, action: Array) -> Array:
    """The value of `action`. A masked sum, because a gather's gradient is a slow scatter."""
    return jnp.where(jax.nn.one_hot(action, q.shape[-1], dtype=bool), q, 0).sum(-1)


def td_target(reward: Array, discount: Array, next_value: Array) -> Array:
    """`reward + discount * next_value`, as a constant for differentiation."""
    chex.assert_equal_shape([reward, discount, next_value])
    # A final observation may be anything, so its value must not reach the target even as 0 * NaN.
    return jax.lax.stop_gradient(reward + jnp.where(discount == 0, 0, discount * next_value))


def max_value(q: Array, legal: Array | None = None) -> Array:
    """Q-learning's value of a state: its best legal action."""
    return mask_illegal(q, legal).max(-1)


def double_value(q: Array, *, chooser_q: Array, legal: Array | None = None) -> Array:
    """Double Q-learning's value of a state: `q` at the legal action that `chooser_q` rates best."""
    return q_of(q, mask_illegal(chooser_q, legal).argmax(-1))


def soft_value(
    q: Array, temperature: ArrayLike, *, chooser_q: Array | None = None, legal: Array | None = None
) -> Array:
    """Expected `q` plus `temperature` times the entropy, under the softmax policy of `chooser_q` (default `q`)."""
    log_policy = jax.nn.log_softmax(mask_illegal(q if chooser_q is None else chooser_q, legal) / temperature)
    policy = jnp.exp(log_policy)
    return jnp.where(policy == 0, 0, policy * (q - temperature * log_policy)).sum(-1)


def munchausen_bonus(
    q: Array, action: Array, *, temperature: ArrayLike, scale: ArrayLike, legal: Array | None = None
) -> Array:
    """`scale * clip(temperature * log policy(action), -1, 0)`, which Munchausen DQN adds to the reward."""
    log_policy = jax.nn.log_softmax(mask_illegal(q, legal) / temperature)
    return jnp.clip(q_of(log_policy, action) * temperature, -1, 0) * scale


def n_step_return(rewards: Array, *, terminated: Array, last: Array, gamma: ArrayLike) -> tuple[Array, Array, Array]:
    """Sums windows of shape (n, ...) up to the first step that is `terminated` or otherwise the `last` usable one.

    Returns the discounted reward, the discount for the value after the window, and the int32 steps used.
    """
    reward, discount = rewards[0], jnp.where(terminated[0], 0.0, gamma)
    length, going = jnp.ones(reward.shape, jnp.int32), ~(terminated[0] | last[0])

    def extend(carry: Any, step: Any) -> tuple[Any, None]:
        (reward, discount, length, going), (step_reward, step_terminated, step_last) = carry, step
        reward = jnp.where(going, reward + discount * step_reward, reward)
        discount = jnp.where(going, jnp.where(step_terminated, 0.0, discount * gamma), discount)
        return (reward, discount, length + going.astype(jnp.int32), going & ~(step_terminated | step_last)), None

    if len(rewards) > 1:
        start = (reward, discount.astype(reward.dtype), length, going)
        (reward, discount, length, _), _ = jax.lax.scan(
            extend, start, (rewards[1:], terminated[1:], last[1:]), unroll=8
        )
    return reward, discount, length


def squared_loss(q: Array, target: Array, hyper: object = None) -> Array:
    """`(q - target)^2` for each transition."""
    return optax.squared_error(q, target)


def huber_loss(q: Array, target: Array, hyper: object = None) -> Array:
    """Half the squared error up to an error of 1, and linear beyond, for each transition."""
    return optax.huber_loss(q, target, delta=1.0)
