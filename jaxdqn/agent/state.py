"""The state of one run, its random streams, and the statistics kept between log points."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdqn.replay import Replay


class Stream(enum.IntEnum):
    """Independent uses of a run's key."""

    NETWORK = 0
    RESET = 1
    EXPLORE = 2
    ENV = 3
    REPLAY = 4
    EVALUATE = 5


def stream_key(key: Array, stream: Stream, number: Array | int = 0) -> Array:
    """The key for one tick or update. Numbers are absolute, so a run does not depend on where it pauses."""
    return jax.random.fold_in(jax.random.fold_in(key, int(stream)), number)


class Fitted(NamedTuple):
    """What one gradient step saw, before it changed the weights."""

    loss: Array  # ()
    q: Array  # (batch,), of the actions taken
    td_error: Array  # (batch,), target minus q
    metrics: dict[str, Array]  # Scalars from the user's loss.


class Episodes(NamedTuple):
    """Each environment's episode under way, and sums over those it has finished since the last log point."""

    running: Array  # (2, num_envs): return, length
    finished: Array  # (3, num_envs): return, length, count

    def add(self, reward: Array, ended: Array, skip: Array | None = None) -> "Episodes":
        """Counts one step of every environment; the arguments are (num_envs,)."""
        one = jnp.ones_like(reward)
        running = self.running + jnp.stack([reward, one if skip is None else jnp.where(skip, 0, one)])
        finished = self.finished + jnp.where(ended[None], jnp.concatenate([running, one[None]]), 0)
        return Episodes(jnp.where(ended[None], 0, running), finished)


class Updates(NamedTuple):
    """Running means over the updates since the last log point."""

    count: Array  # type: ignore[assignment]
    loss: Array
    loss_squares: Array  # Summed squared deviations, by Welford's method.
    q: Array
    metrics: dict[str, Array]

    def add(self, fitted: Fitted, weight: Array) -> "Updates":
        count = self.count + 1

        def running_mean(mean: Array, value: Array) -> Array:
            return mean + (value - mean) / count.astype(jnp.float32)

        loss = running_mean(self.loss, fitted.loss)
        squares = self.loss_squares + (fitted.loss - self.loss) * (fitted.loss - loss)
        q = running_mean(self.q, mean_of_trained(fitted.q, weight))
        return Updates(count, loss, squares, q, jax.tree.map(running_mean, self.metrics, fitted.metrics))


def trained_rows(weight: Array) -> Array:
    """How many rows of a batch are trained on, as a float32 that is safe to divide by."""
    return jnp.maximum((weight > 0).astype(jnp.float32).sum(), 1)


def mean_of_trained(values: Array, weight: Array) -> Array:
    return jnp.where(weight > 0, values, 0).sum() / trained_rows(weight)


class TrainState(NamedTuple):
    """Everything that one run needs to go on."""

    params: Any
    target_params: Any  # None without a target network.
    opt_state: Any
    sync_state: Any  # Of the target-update rule.
    target_syncs: Array
    replay: Replay
    target_q: Any  # The frozen target network's Q-values for each row of the replay, where keeping them pays.
    obs: Any  # (num_envs, ...)
    env_state: Any
    key: Array  # Never changes; see `stream_key`.
    hyper: dict[str, Array]
    episodes: Episodes
    updates: Updates

    @property
    def tick(self) -> Array:
        """Ticks so far. The replay's cursor is the run's one clock."""
        return self.replay.ticks

    def at_tick(self, tick: Array) -> "TrainState":
        return self._replace(replay=self.replay._replace(ticks=tick))


def clear_statistics(state: TrainState) -> TrainState:
    """The state with nothing counted since the last log point."""
    episodes = state.episodes._replace(finished=jnp.zeros_like(state.episodes.finished))
    return state._replace(episodes=episodes, updates=jax.tree.map(jnp.zeros_like, state.updates))
