"""What a run reports at a log point."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdqn.agent.state import TrainState, Updates, clear_statistics
from jaxdqn.errors import UsageError
from jaxdqn.sync import Hyper

if TYPE_CHECKING:
    from jaxdqn.agent.dqn import DQN

CURVES = (
    *("env_steps", "updates", "target_syncs", "episodes", "return", "length"),
    *("loss", "loss_std", "q", "current_epsilon", "diverged"),
)


def split_loss(returned: Any, q: Array) -> tuple[Array, dict[str, Array]]:
    """A loss's result as its losses (batch,) and the means of what it logs."""
    losses, logged = returned if isinstance(returned, tuple) else (returned, {})
    if jnp.shape(losses) != q.shape:
        raise UsageError(f"loss must return one loss for each transition, shape {q.shape}, not {jnp.shape(losses)}")
    return losses, {name: jnp.asarray(value, jnp.float32).mean() for name, value in logged.items()}


def no_updates(dqn: "DQN", hyper: Hyper) -> Updates:
    """Empty statistics, with room for what the loss logs."""
    q = jax.ShapeDtypeStruct((dqn.config.batch_size,), jnp.float32)
    logged = jax.eval_shape(lambda q, hyper: split_loss(dqn.loss(q, q, hyper), q)[1], q, hyper)
    loss, squares, mean_q = (jnp.zeros((), jnp.float32) for _ in range(3))
    return Updates(jnp.zeros((), jnp.int32), loss, squares, mean_q, {name: jnp.zeros_like(loss) for name in logged})


def log_point(dqn: "DQN", state: TrainState) -> tuple[TrainState, dict[str, Array]]:
    """The state with its statistics cleared, and those statistics. A mean over nothing is NaN."""
    updates, steps = state.updates, state.tick * dqn.config.num_envs
    total_return, total_length, episodes = state.episodes.finished.sum(-1)
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((state.params, updates.loss))]).all()

    def if_updated(value: Array) -> Array:
        return jnp.where(updates.count > 0, value, jnp.nan)

    curves = {
        "env_steps": steps,
        "updates": dqn.config.updates_after(steps),
        "target_syncs": state.target_syncs,
        "episodes": episodes.astype(jnp.int32),
        "return": total_return / episodes,
        "length": total_length / episodes,
        "loss": if_updated(updates.loss),
        "loss_std": jnp.sqrt(updates.loss_squares / updates.count.astype(jnp.float32)),
        "q": if_updated(updates.q),
        "current_epsilon": dqn.epsilon(state),
        "diverged": ~finite,
    }
    own = jax.tree.map(if_updated, updates.metrics)
    if dqn.target_update:
        logged = dqn.target_update.metrics(state.sync_state)
        own |= {name: jnp.asarray(value, jnp.float32).mean() for name, value in logged.items()}
    for name in own:
        if name in curves or not str(name).isidentifier():
            raise UsageError(f"a piece logs {name!r}; it needs a new name of letters, digits and underscores")
    return clear_statistics(state), curves | own
