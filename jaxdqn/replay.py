"""The replay buffer: one time-major ring of transitions from environments that step together."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxdqn import priorities
from jaxdqn.observation_stores import ObservationStore, read_rows, ring_index, write_rows
from jaxdqn.td import n_step_return

_TERMINATED, _TRUNCATED, _SKIP = 1, 2, 4


class Transition(NamedTuple):
    """One step of every environment; each array is (num_envs, ...)."""

    obs: Any
    action: Array
    reward: Array
    next_obs: Any  # The true successor, never the first observation of the next episode.
    terminated: Array
    truncated: Array
    skip: Array | None = None  # Marks a step that only resets its environment, and must not be trained on.


class Batch(NamedTuple):
    """Transitions to train on; each array is (batch, ...)."""

    obs: Any
    action: Array
    reward: Array  # Discounted sum over up to n_step steps.
    discount: Array  # For the value of next_obs: gamma ** steps, or 0 after a termination.
    next_obs: Any
    weight: Array  # In the loss; 0 for a row that must not be trained on.
    row: Array  # Where the first step is kept.
    last_row: Array  # Where the last step is kept.


class Replay(NamedTuple):
    """A buffer's contents. Row `tick % ticks_kept * num_envs + env` holds that environment's step at that tick."""

    ticks: Array  # Ticks added so far.
    observations: Any
    steps: Array  # float32 (rows, 3): action, reward and flags. Each further array would cost a write at every tick.
    priorities: priorities.SumTree | None
    max_priority: Array | None

    @property
    def action(self) -> Array:
        """int32 (rows,)."""
        return self.steps[..., 0].astype(jnp.int32)

    @property
    def reward(self) -> Array:
        """float32 (rows,)."""
        return self.steps[..., 1]


def random_bits(key: Array, batch_size: int) -> Array:
    """uint32 (batch,): the random numbers of `ReplayBuffer.sample`."""
    return jax.random.bits(key, (batch_size,), jnp.uint32)


@dataclasses.dataclass(frozen=True)
class ReplayBuffer:
    """Pure functions over a `Replay`. `capacity` is in transitions and rounds up to a multiple of `num_envs`.

    With `shrinking`, a pair (length, steps), windows fall from `n_step` to that length in a straight line, while that
    many transitions are added. With a `share` below 1, only that newest share of all the ticks added is drawn from.
    Once `share_steps` transitions have been added, no further ones are left out until the buffer is full.
    """

    store: ObservationStore
    capacity: int
    num_envs: int = 1
    n_step: int = 1
    prioritized: bool = False
    shrinking: tuple[int, int] | None = None
    share: float = 1.0
    share_steps: int | None = None

    @property
    def ticks_kept(self) -> int:
        return -(-self.capacity // self.num_envs)

    @property
    def rows(self) -> int:
        return self.ticks_kept * self.num_envs

    def init(self) -> Replay:
        return Replay(
            ticks=jnp.zeros((), jnp.int32),
            observations=self.store.init(self.ticks_kept, self.num_envs),
            steps=jnp.zeros((self.rows, 3), jnp.float32),
            priorities=priorities.empty_tree(self.rows) if self.prioritized else None,
            max_priority=jnp.ones((), jnp.float32) if self.prioritized else None,
        )

    def add(self, replay: Replay, step: Transition) -> Replay:
        """Stores one tick, dropping the oldest if the buffer is full. New rows get the largest priority so far."""
        tick, tree = replay.ticks, replay.priorities
        skip = jnp.zeros(self.num_envs, bool) if step.skip is None else step.skip
        flags = jnp.where(step.terminated, _TERMINATED, jnp.where(step.truncated, _TRUNCATED, 0))
        columns = [column.astype(jnp.float32) for column in (step.action, step.reward, jnp.where(skip, _SKIP, flags))]
        if tree is not None and replay.max_priority is not None:
            envs = jnp.arange(self.num_envs)
            rows, priority = self.row(tick, envs), jnp.where(skip, 0, replay.max_priority)
            if self.share < 1:  # At most one tick grows too old. If the ring is full, it is the one being written.
                old = self.row(tick - self._ticks_drawn(tick + 1), envs)
                rows, priority = jnp.append(rows, old), jnp.append(priority, jnp.where(old == rows, priority, 0))
            tree = priorities.set_priorities(tree, rows, priority)
        return replay._replace(
            ticks=tick + 1,
            observations=self.store.write(replay.observations, tick, step.obs, step.next_obs),
            steps=write_rows(replay.steps, tick, jnp.stack(columns, -1)),
            priorities=tree,
        )

    def size(self, replay: Replay) -> Array:
        """Rows that can be drawn."""
        return self._ticks_drawn(replay.ticks) * self.num_envs

    def _ticks_drawn(self, ticks: Array) -> Array:
        if self.share < 1:
            early = ticks if self.share_steps is None else jnp.minimum(ticks, self.share_steps // self.num_envs)
            ticks = jnp.ceil(self.share * early).astype(jnp.int32) + ticks - early
        return jnp.minimum(ticks, self.ticks_kept)

    def sample(
        self, replay: Replay, key: Array, batch_size: int, gamma: ArrayLike, importance: Array | float = 1.0
    ) -> Batch:
        """Draws with replacement from a buffer that is not empty. `importance` is the exponent of the weights."""
        return self.draw(replay, random_bits(key, batch_size), gamma, importance)

    def draw(self, replay: Replay, bits: Array, gamma: ArrayLike, importance: Array | float = 1.0) -> Batch:
        """`sample` with its random numbers, uint32 (batch,), drawn ahead."""
        if replay.priorities is None:
            index = (bits % self.size(replay).astype(jnp.uint32)).astype(jnp.int32)
            return self.gather(replay, self._by_age(replay, index) if self.share < 1 else index, gamma)
        index, priority = priorities.draw_by_priority(replay.priorities, (bits >> 8).astype(jnp.float32) * 2.0**-24)
        return self.gather(replay, index, gamma)._replace(weight=priorities.importance_weights(priority, importance))

    def newest(self, replay: Replay, batch_size: int, gamma: ArrayLike) -> Batch:
        """The newest `batch_size` transitions; while there are fewer, the rest have weight 0."""
        age, size = jnp.arange(batch_size), self.size(replay)
        batch = self.gather(replay, self._by_age(replay, jnp.minimum(age, size - 1)), gamma)
        return batch._replace(weight=jnp.where(age < size, batch.weight, 0))

    def gather(self, replay: Replay, index: Array, gamma: ArrayLike) -> Batch:
        """The transitions in rows `index` (batch,). An n-step window stops at an ending or the newest row."""
        tick, env = self._locate(replay, index)
        ahead = jnp.arange(self.n_step)[:, None]
        window = tick[None] + ahead
        rows = self.row(window, env[None]) if self.n_step > 1 else index[None]
        actions, rewards, flags = jnp.unstack(read_rows(replay.steps, rows), axis=-1)
        # A reset step with no ending before it marks a game abandoned when its run was stopped.
        abandoned = jnp.roll(flags, -1, 0) == _SKIP
        last = (flags != 0) | abandoned | (window >= replay.ticks - 1)
        if self.shrinking:
            last |= ahead + 1 >= self.window_length(replay)
        reward, discount, length = n_step_return(rewards, terminated=flags == _TERMINATED, last=last, gamma=gamma)
        last_row = self.row(tick + length - 1, env) if self.n_step > 1 else index
        return Batch(
            obs=self.obs(replay, index),
            action=actions[0].astype(jnp.int32),
            reward=reward,
            discount=discount,
            next_obs=self.next_obs(replay, last_row),
            weight=(flags[0] != _SKIP).astype(jnp.float32),
            row=index,
            last_row=last_row,
        )

    def window_length(self, replay: Replay) -> Array | int:
        """The most steps that a return sums now."""
        if self.shrinking is None:
            return self.n_step
        length, steps = self.shrinking
        line = optax.linear_schedule(self.n_step, length, steps)
        return jnp.round(line(replay.ticks.astype(jnp.float32) * self.num_envs)).astype(jnp.int32)

    def obs(self, replay: Replay, index: Array) -> Any:
        """The observations before the steps in rows `index` (batch,)."""
        return self.store.obs(replay.observations, self.num_envs, *self._locate(replay, index))

    def next_obs(self, replay: Replay, index: Array) -> Any:
        """The observations after the steps in rows `index` (batch,)."""
        return self.store.next_obs(replay.observations, self.num_envs, *self._locate(replay, index))

    def reprioritize(self, replay: Replay, batch: Batch, td_error: Array, exponent: Array | float) -> Replay:
        """Sets the priorities of `batch`'s rows from their TD errors (batch,)."""
        if replay.priorities is None or replay.max_priority is None:
            return replay
        priority = jnp.where(batch.weight > 0, priorities.td_priority(td_error, exponent), 0)
        return replay._replace(
            priorities=priorities.set_priorities(replay.priorities, batch.row, priority),
            max_priority=jnp.maximum(replay.max_priority, priority.max()),
        )

    def newest_rows(self, replay: Replay) -> Array:
        """(num_envs,): where the last tick added is kept."""
        return self.row(replay.ticks - 1, jnp.arange(self.num_envs))

    def row(self, tick: Array, env: Array) -> Array:
        """Where the step of `env` at `tick` is kept."""
        return ring_index(self.rows, self.num_envs, tick, env)

    def _by_age(self, replay: Replay, age: Array) -> Array:
        """The row that was written `age` rows before the newest."""
        return (replay.ticks * self.num_envs - 1 - age) % self.rows

    def _locate(self, replay: Replay, index: Array) -> tuple[Array, Array]:
        slot, env = jnp.divmod(index, self.num_envs)
        newest = replay.ticks - 1
        return newest - (newest - slot) % self.ticks_kept, env
