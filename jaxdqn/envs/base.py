"""What the rest of jaxdqn knows of an environment: it is a `JaxEnv` or a `HostEnv`."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdqn.backend.control import strongly_typed
from jaxdqn.envs.interface import Interface
from jaxdqn.observation_stores import ObservationStore

QValues = Callable[[Any], Array]  # Observations (batch, ...) -> (batch, actions).


class Pictures(NamedTuple):
    """How to show an environment. Each function takes the `view` of one moment."""

    draw: Callable[[Any], np.ndarray]  # uint8 (height, width, 3)
    milliseconds: int  # For each step.
    episodes: int = 1  # In a film, by default.
    text: Callable[[Any], str] | None = None
    values: Callable[[Any, Any, QValues, float], None] | None = None  # (matplotlib figure, view, q_values, gamma)


class Env(abc.ABC):
    """An environment brings its own shapes, store, grades and pictures."""

    num_actions: int
    frames = False  # Observations are stacks of uint8 frames.
    has_cheap_steps = False  # One costs no more than training on a few samples.
    quick_grade_steps = 0  # What a grading that is not `final` costs, in steps.
    grade_rows = 0  # Observations that grading gives the network at once.

    @property
    @abc.abstractmethod
    def example(self) -> Any:
        """The shapes and dtypes of one observation, as the network gets it."""

    @property
    @abc.abstractmethod
    def store(self) -> ObservationStore:
        """How the replay keeps observations."""

    @property
    @abc.abstractmethod
    def max_steps(self) -> int | None:
        """The time limit of an episode, if known."""

    @abc.abstractmethod
    def reset_all(self, key: Array, count: int) -> tuple[Any, Any]:
        """The first `obs` and `env_state` of a train state with `count` environments."""

    @property
    def interface(self) -> Interface:
        """What a policy must know of it."""
        return Interface.of(self.example, self.num_actions, frames=self.frames)

    def grade(self, q_values: QValues, gamma: Array, *, final: bool) -> dict[str, Array]:
        """Exact measures of an agent, beyond its score. `Suite.grades` names them."""
        return {}

    def pictures(self) -> Pictures | None:
        return None


def example_batch(env: Env | Interface, size: int = 1) -> Any:
    """Zeros in the shape of `size` observations."""
    return jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), env.example)


class Outcome(NamedTuple):
    """One step of one environment. After an ending, `obs` and `state` already belong to the next episode."""

    obs: Any
    state: Any
    next_obs: Any  # The true successor.
    reward: Array
    terminated: Array
    truncated: Array


class JaxEnv(Env):
    """One environment as pure functions. Its randomness is drawn apart from its steps, so it can be drawn in bulk."""

    @abc.abstractmethod
    def reset(self, key: Array) -> tuple[Any, Any]:
        """The first observation and state."""

    @abc.abstractmethod
    def draw(self, key: Array) -> Any:
        """Whatever one step needs that does not depend on the state."""

    @abc.abstractmethod
    def step(self, drawn: Any, state: Any, action: Array) -> Outcome: ...

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The numbers that shape it, by name."""
        return {}

    def reset_all(self, key: Array, count: int) -> tuple[Any, Any]:
        return strongly_typed(jax.vmap(self.reset)(jax.random.split(key, count)))

    def view(self, obs: Any, state: Any) -> Any:
        """What `pictures` needs of a moment."""
        return obs, state

    def view_after(self, state: Any, action: Array, outcome: Outcome) -> Any:
        """The `view` after a step from `state`. An episode's last state is lost, so the one before stands in."""
        ended = outcome.terminated | outcome.truncated
        return self.view(outcome.next_obs, jax.tree.map(lambda a, b: jax.lax.select(ended, a, b), state, outcome.state))


class HostStep(NamedTuple):
    """One step of some environments on the host; each array is (environments, ...)."""

    obs: Any  # In training, as the environment's store takes it. In evaluation, as the network does.
    reward: Any  # To learn from.
    terminated: Any
    truncated: Any
    skip: Any  # The agent's action was not used: the step only began an episode.
    score: Any  # The true points.
    game_over: Any  # The whole game ended, or ran out of time. It may hold several episodes.


class Pool(Protocol):
    """Environments that step together. Call `receive` first: the first step is the reset that starts them."""

    def send(self, actions: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Starts a step of the environments numbered `rows`, by default all, and returns at once."""

    def receive(self) -> HostStep:
        """Waits for the step under way."""

    def view(self) -> Any:
        """What `pictures` needs of the first environment."""

    def close(self) -> None: ...


class HostEnv(Env):
    """An environment that steps outside JAX. Of its state, JAX holds only the last actions sent."""

    max_pool_size: int
    bytes_each: int  # Of host memory.

    @abc.abstractmethod
    def open(
        self, seeds: Sequence[int], count: int, *, evaluation: bool, number: int = 0, threads: int | None = None
    ) -> Pool:
        """`count` environments for each run's seed. Another `number` gives other episodes.

        `threads` is how many CPUs they should use, unless the user has chosen; None is all of them.
        """

    @abc.abstractmethod
    def example_step(self, count: int) -> HostStep:
        """Zeros in the shape of a training step of `count` environments."""

    def reset_all(self, key: Array, count: int) -> tuple[None, Array]:
        return None, jnp.zeros(count, jnp.int32)
