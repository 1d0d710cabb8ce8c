"""Adam, centred RMSProp and SGD, with learning-rate decay and gradient clipping."""

from typing import Any

import jax.numpy as jnp
import optax

ADAM_EPSILON = 1e-8
RMSPROP_EPSILON = 0.01 / 32**2  # The 2015 paper's 0.01, moved from a summed to a mean loss over 32 transitions.


def learning_rate_schedule(learning_rate: Any, decay: str, updates: int) -> optax.Schedule:
    """Updates made so far -> rate. `decay` is constant, or linear or cosine to 0 after `updates`."""
    share = {
        "constant": optax.constant_schedule(1.0),
        "linear": optax.linear_schedule(1.0, 0.0, updates),
        "cosine": optax.cosine_decay_schedule(1.0, updates),
    }[decay]
    return lambda count: learning_rate * share(jnp.asarray(count, jnp.float32))


def make_optimizer(
    name: str, learning_rate: optax.ScalarOrSchedule, *, epsilon: float | None = None, max_grad_norm: Any = None
) -> optax.GradientTransformation:
    """The optimiser `adam`, `rmsprop` or `sgd`. The rate and the norm may be traced."""
    optimizer = {
        "adam": lambda: optax.adam(learning_rate, eps=epsilon or ADAM_EPSILON),
        "rmsprop": lambda: optax.rmsprop(learning_rate, decay=0.95, eps=epsilon or RMSPROP_EPSILON, centered=True),
        "sgd": lambda: optax.sgd(learning_rate),
    }[name]()
    return optimizer if max_grad_norm is None else optax.chain(optax.clip_by_global_norm(max_grad_norm), optimizer)
