"""DQN in five steps: initialise; act and store; sample and set targets; fit; sync."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxdqn import exploration, td
from jaxdqn.agent import control, loop, metrics, target_cache
from jaxdqn.agent import pieces as built
from jaxdqn.agent.state import Episodes, Fitted, Stream, TrainState, mean_of_trained, stream_key
from jaxdqn.config import Config
from jaxdqn.envs.base import legal_actions
from jaxdqn.errors import UsageError, unknown
from jaxdqn.replay import Batch, ReplayBuffer, Transition
from jaxdqn.sync import Hyper


class DQN:
    """One run as pure functions, for use under jit, vmap, scan and shard_map.

    `pieces` are your own `env`, `network`, `optimizer`, `loss` and `target_update`; see docs/extending.md.
    """

    def __init__(self, config: Config, **pieces: Any) -> None:
        config, pieces = built.name_pieces(config, pieces)
        built.require_pieces(config, pieces)
        self.config = config
        self.env: Any = built.make_env(config, pieces.get("env"))
        self.network = built.make_network(config, pieces.get("network"), self.env)
        self.optimizer = built.make_optimizer(config, pieces.get("optimizer"))
        self.loss = built.make_loss(config, pieces.get("loss"))
        self.target_update = built.make_target_update(config, pieces.get("target_update"))
        capacity = config.replay_capacity if config.replay else config.batch_size
        self.buffer = ReplayBuffer(self.env.store, capacity, config.num_envs, config.n_step, config.prioritized)
        self._fused_step = built.fused_step(config, self.env)
        self.learner = "xla" if self._fused_step is None else "fused"

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The shapes and dtypes of a state, found without allocating one."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def q_values(self, params: Any, obs: Any) -> Array:
        """Observations (batch, ...) -> float32 (batch, actions)."""
        return jnp.asarray(self.network.apply({"params": params}, obs), jnp.float32)

    # 1. Initialise the online parameters; the target parameters start as a copy.

    def init(self, key: Array, hyper: Mapping[str, Any] | None = None) -> TrainState:
        """A new run. `hyper` overrides sweepable numbers, such as `{"gamma": 0.9}`; they may be traced."""
        defaults = self.config.hyper()
        for name in (hyper or {}).keys() - defaults.keys():
            raise unknown("sweepable setting", name, defaults)
        numbers = {
            name: jnp.asarray((hyper or {}).get(name, default), jnp.int32 if type(default) is int else jnp.float32)
            for name, default in defaults.items()
        }
        params = self.network.init(stream_key(key, Stream.NETWORK), built.example_batch(self.env))["params"]
        obs, env_state = loop.reset_envs(self, key)
        state = TrainState(
            params=params,
            target_params=jax.tree.map(jnp.copy, params) if self.target_update else None,
            opt_state=self.optimizer(numbers).init(params),
            sync_state=self.target_update.init(params) if self.target_update else (),
            target_syncs=jnp.zeros((), jnp.int32),
            replay=self.buffer.init(),
            target_q=target_cache.init(self),
            obs=obs,
            env_state=env_state,
            key=key,
            hyper=numbers,
            episodes=Episodes(*(jnp.zeros((rows, self.config.num_envs), jnp.float32) for rows in (2, 3))),
            updates=metrics.no_updates(self, numbers),
        )
        return control.vary_together(state)

    # 2. Act epsilon-greedily on the online network, and store the transition.

    def epsilon(self, state: TrainState) -> Array:
        hyper, step = state.hyper, state.tick * self.config.num_envs - self.config.learning_starts
        return exploration.linear_epsilon(
            step, start=hyper["epsilon_start"], end=hyper["epsilon"], steps=hyper["epsilon_steps"]
        )

    def act(self, state: TrainState, obs: Any, uniforms: Array) -> Array:
        """Actions (num_envs,) for `obs` (num_envs, ...), given random numbers (num_envs, 2)."""
        q = self.q_values(state.params, obs)
        return exploration.choose_action(uniforms, q, self.epsilon(state), legal_actions(obs))

    def store(self, state: TrainState, transition: Transition) -> TrainState:
        """Adds one step of every environment to the replay, which moves the clock on by a tick."""
        return target_cache.add_newest(self, state._replace(replay=self.buffer.add(state.replay, transition)))

    # 3. Sample a minibatch, and work out what its Q-values should be.

    def sample(self, state: TrainState, bits: Array) -> Batch:
        """A transition for each of the random uint32 `bits` (batch,)."""
        if not self.config.replay:
            return self.buffer.newest(state.replay, len(bits), state.hyper["gamma"])
        start, progress = state.hyper["importance_start"], state.tick.astype(jnp.float32) / self.config.ticks
        importance = start + (1 - start) * jnp.minimum(progress, 1)
        return self.buffer.draw(state.replay, bits, state.hyper["gamma"], importance)

    def targets(self, state: TrainState, batch: Batch) -> Array:
        """(batch,): the reward plus, unless the episode terminated, the discounted value of the next state."""
        q, next_q = target_cache.target_q_values(self, state, batch)
        reward, legal = batch.reward, legal_actions(batch.next_obs)
        chooser_q = self.q_values(state.params, batch.next_obs) if self.config.double else None
        if self.config.munchausen:
            temperature, scale = state.hyper["munchausen_temperature"], state.hyper["munchausen_scale"]
            reward += td.munchausen_bonus(
                q, batch.action, temperature=temperature, scale=scale, legal=legal_actions(batch.obs)
            )
            next_value = td.soft_value(next_q, temperature, chooser_q=chooser_q, legal=legal)
        elif chooser_q is not None:
            next_value = td.double_value(next_q, chooser_q=chooser_q, legal=legal)
        else:
            next_value = td.max_value(next_q, legal)
        return td.td_target(reward, batch.discount, next_value)

    # 4. Fit: one gradient step towards the targets, in the online parameters only.

    def fit(self, params: Any, opt_state: Any, batch: Batch, targets: Array, hyper: Hyper) -> tuple[Any, Any, Fitted]:
        """The new parameters and optimiser state, with the loss and the TD errors before the step."""

        def loss_of(q: Array) -> tuple[Array, Fitted]:
            losses, logged = metrics.split_loss(self.loss(q, targets, hyper), q)
            loss = mean_of_trained(batch.weight * losses, batch.weight)
            return loss, Fitted(loss, q, targets - q, logged)

        def q_taken(params: Any) -> Array:
            q = built.for_training(self.network).apply({"params": params}, batch.obs)
            return td.q_of(jnp.asarray(q, jnp.float32), batch.action)

        if self._fused_step is not None:
            params, opt_state, q = self._fused_step(params, opt_state, batch, targets, hyper)
            return params, opt_state, loss_of(q)[1]
        gradients, fitted = jax.grad(lambda params: loss_of(q_taken(params)), has_aux=True)(params)
        changes, opt_state = self.optimizer(hyper).update(gradients, opt_state, params)
        return optax.apply_updates(params, changes), opt_state, fitted

    # 5. Sync the target network: after every update, or at the end of a tick when the rule is due.

    def sync(self, state: TrainState) -> TrainState:
        """Applies the target-update rule once."""
        if self.target_update is None:
            return state
        target, sync_state = self.target_update.update(state.params, state.target_params, state.sync_state, state.hyper)
        state = state._replace(target_params=target, sync_state=sync_state, target_syncs=state.target_syncs + 1)
        return target_cache.refresh(self, state)

    # The steps in a loop.

    def step(self, state: TrainState) -> tuple[TrainState, dict[str, Array]]:
        """One tick: every environment steps once, then the updates and the sync that are due. Scalar metrics."""
        return metrics.log_point(self, loop.single_tick(self._compilable(), state))

    def advance(self, state: TrainState, ticks: Array | int) -> TrainState:
        """`ticks` ticks, faster than by `step`. The count may be traced, so one compilation serves any."""
        return loop.advance(self._compilable(), state, ticks)

    def run(self, key: Array, hyper: Mapping[str, Any] | None = None) -> tuple[TrainState, dict[str, Array]]:
        """A whole run: the final state, and its metrics at each log point, each (log points,)."""
        return loop.run(self._compilable(), self.init(key, hyper))

    def _compilable(self) -> "DQN":
        if self.config.kind == "atari":
            raise UsageError("Atari's emulators are not JAX functions; train them with jaxdqn.train")
        return self
