"""gymnax environments, built in or the user's own, in the form that the agent uses."""

from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.bsuite.bandit import SimpleBandit
from gymnax.environments.environment import Environment
from gymnax.environments.spaces import Box
from jax import Array

from jaxdqn.envs import gymnax_pictures, spaces
from jaxdqn.envs.base import JaxEnv, Outcome, Pictures
from jaxdqn.envs.interface import Bounds, Interface
from jaxdqn.envs.sticky import StickyActions
from jaxdqn.errors import UsageError, unknown
from jaxdqn.exploration import legal_actions
from jaxdqn.observation_stores import PairStore
from jaxdqn.settings import names
from jaxdqn.settings.config import MAX_STEPS, Config


class GymnaxEnv(JaxEnv):
    """Wraps `env` with its `params`. `binary` says that observations hold only 0 and 1; the rest are settings."""

    def __init__(
        self, env: Any, params: Any, *, binary: bool = False, one_hot: str = "all", scaled: bool = False
    ) -> None:
        self.env, self.params, self._scaled = env, params, scaled
        self.num_actions, self._first_action = spaces.read_actions(env, params)
        self.has_cheap_steps = type(env).__module__.startswith("gymnax.") or isinstance(env, FixedBandit)
        # gymnax's own `step` deals a new episode at every step. Unless it is overridden, we deal them ahead in bulk.
        self._resets_ahead = all(
            getattr(type(env), name, None) is getattr(Environment, name) for name in ("step", "reset")
        )
        raw = jax.eval_shape(lambda: env.reset(jax.random.key(0), params)[0])
        self._categories = spaces.read_categories(env, params, raw, one_hot)
        self._store = PairStore(jax.eval_shape(self._encode, raw), binary)
        mask = jax.eval_shape(legal_actions, self.example)
        if mask is not None and mask.shape != (self.num_actions,):
            raise UsageError(f"env's action_mask has shape {mask.shape}, but there are {self.num_actions} actions")

    @property
    def example(self) -> Any:
        return self._store.example

    @property
    def store(self) -> PairStore:
        return self._store

    @property
    def max_steps(self) -> int | None:
        return getattr(self.params, "max_steps_in_episode", None)

    @property
    def interface(self) -> Interface:
        known = {"first_action": self._first_action, "bounds": self._bounds() if self._scaled else None}
        return Interface.of(self.example, self.num_actions, self._categories, **known)

    @property
    def parameters(self) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path(self.params)
        named = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
        layer = self.env
        while layer is not None:  # Down through gymnax's wrappers.
            named |= {f"{type(layer).__name__}.{name}": value for name, value in getattr(layer, "__dict__", {}).items()}
            layer = getattr(layer, "__dict__", {}).get("_env")
        return {name: value for name, value in named.items() if _is_numeric(value)}

    def pictures(self) -> Pictures | None:
        return gymnax_pictures.pictures(getattr(self.env, "name", ""), self.example)

    def check_step(self) -> None:
        """Refuses a `step` of the user's whose `final_observation`, which replay stores, is not its observation."""
        if self._resets_ahead:
            return

        def agrees(key: Array) -> Array:
            result = self.env.step(key, self.env.reset(key, self.params)[1], jnp.int32(self._first_action), self.params)
            if len(result) != 6 or "final_observation" not in result[5]:
                raise UsageError("env.step must return gymnax 1.1's six values, with info['final_observation']")
            obs, _, _, terminated, truncated, info = result
            pairs = zip(jax.tree.leaves(obs), jax.tree.leaves(info["final_observation"]), strict=False)
            same = [jnp.shape(a) == jnp.shape(b) and jnp.allclose(a, b, equal_nan=True) for a, b in pairs]
            return jnp.array(same).all() | terminated | truncated

        with jax.core.eval_context():  # An agent may be built inside the user's jit.
            if not jax.jit(jax.vmap(agrees))(jax.random.split(jax.random.key(0), 8)).all():
                raise UsageError("env.step changes the observation but not info['final_observation']; change both")

    def reset(self, key: Array) -> tuple[Any, Any]:
        obs, state = self.env.reset(key, self.params)
        return self._encode(obs), state

    def draw(self, key: Array) -> tuple[Array, Any]:
        if not self._resets_ahead:
            return key, None
        step_key, reset_key = jax.random.split(key)
        return step_key, self.reset(reset_key)

    def step(self, drawn: tuple[Array, Any], state: Any, action: Array) -> Outcome:
        (key, fresh), action = drawn, action + self._first_action
        if fresh is None:
            obs, after, reward, terminated, truncated, info = self.env.step(key, state, action, self.params)
            obs, next_obs = self._encode(obs), self._encode(info["final_observation"])
        else:
            next_obs, after, reward, terminated, _ = self.env.step_env(key, state, action, self.params)
            next_obs, truncated = self._encode(next_obs), self.env.is_truncated(after, self.params)
            ended = jnp.logical_or(terminated, truncated)
            obs, after = jax.tree.map(
                lambda new, old: jax.lax.select(ended, new, _like(old, new)), fresh, (next_obs, after)
            )
        reward = jnp.asarray(reward, jnp.float32).reshape(())
        terminated, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in (terminated, truncated))
        return Outcome(obs, jax.tree.map(_like, after, state), next_obs, reward, terminated, truncated)

    def _bounds(self) -> Bounds | None:
        """None unless the observation is one array, and its space gives finite bounds."""
        space, shape = spaces.observation_space(self.env, self.params), getattr(self.example, "shape", None)
        if not isinstance(space, Box) or shape is None:
            return None
        low, high = (np.broadcast_to(end, shape).astype(float).ravel() for end in (space.low, space.high))
        return (tuple(low.tolist()), tuple(high.tolist())) if ((low < high) & (high - low < 1e30)).all() else None

    def _encode(self, obs: Any) -> Any:
        """A Discrete observation is a category, which a network needs one-hot."""
        return spaces.encode(obs, self._categories)


class FixedBandit(SimpleBandit):
    """bsuite's bandit, whose arms stay in place. gymnax's shuffles them after every pull, leaving nothing to learn."""

    def reset_env(self, key: Array, params: Any) -> tuple[Array, Any]:
        return super().reset_env(jax.random.key(0), params)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | Array) or (
        isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    )


def _like(value: Any, example: Array) -> Array:
    """States mix Python numbers with arrays, but a loop's carry must keep its types."""
    value = jnp.asarray(value)
    if value.dtype == example.dtype:
        return value
    if not np.can_cast(value.dtype, example.dtype, "same_kind"):
        raise UsageError(f"env resets a field as {example.dtype} and steps it as {value.dtype}; use one type for both")
    return value.astype(example.dtype)


def from_id(config: Config) -> JaxEnv:
    """The registered environment `config.env`, in any case and punctuation."""
    env_id, registered = config.env, {names.squash(known): known for known in gymnax.registered_envs}
    if names.squash(env_id) not in registered:
        raise unknown("env", env_id, ["gridworld", *gymnax.registered_envs, *names.ATARI_GAMES])
    env_id = registered[names.squash(env_id)]
    try:
        env, params = gymnax.make(env_id)
    except OSError as error:
        raise UsageError(f"env {env_id} could not fetch its data: {error}") from error
    env = FixedBandit() if isinstance(env, SimpleBandit) else env
    if jax.config.values["jax_enable_x64"]:
        _require_64_bit_support(env_id, env, params)
    if config.max_episode_steps == 0 and env_id != "Freeway-MinAtar":  # The original Freeway has its limit too.
        params = params.replace(max_steps_in_episode=MAX_STEPS)
    game = _wrapped(config, env, params, binary=names.is_minatar(env_id))
    return StickyActions(game, config.sticky_actions) if config.sticky_actions else game


def _require_64_bit_support(env_id: str, env: Any, params: Any) -> None:
    def first_step(key: Array) -> Any:
        return env.step_env(key, env.reset(key, params)[1], jnp.int32(0), params)

    try:
        jax.eval_shape(first_step, jax.random.key(0))
    except TypeError as error:
        raise UsageError(
            f"env {env_id} mixes 32-bit and 64-bit numbers under jax_enable_x64; turn that option off to train it"
        ) from error


def from_piece(config: Config, piece: Any) -> GymnaxEnv:
    """The user's environment, a pair of it and its parameters, or a function that returns either."""
    if isinstance(piece, type) or (callable(piece) and not hasattr(piece, "step")):
        piece = piece()
    env, params = piece if isinstance(piece, tuple) else (piece, getattr(piece, "default_params", None))
    if not all(hasattr(env, name) for name in ("reset", "step", "action_space")) or params is None:
        raise UsageError(f"env must be a gymnax environment or a pair (env, params), not {type(env).__name__}")
    wrapped = _wrapped(config, env, params)
    wrapped.check_step()
    return wrapped


def _wrapped(config: Config, env: Any, params: Any, *, binary: bool = False) -> GymnaxEnv:
    if config.max_episode_steps:
        params = params.replace(max_steps_in_episode=config.max_episode_steps)
    return GymnaxEnv(env, params, binary=binary, one_hot=config.one_hot, scaled=config.scale_observations)


def discrete_ids() -> list[str]:
    """The registered environments with discrete actions. MNIST is not made, since that downloads its data."""

    def is_discrete(env_id: str) -> bool:
        env, params = gymnax.make(env_id)
        return spaces.categories_of(env.action_space(params)) is not None

    return [env_id for env_id in gymnax.registered_envs if env_id == "MNISTBandit-bsuite" or is_discrete(env_id)]
