"""DQN in five steps: initialise; act and store; sample and set targets; fit; sync. `step` calls them in order."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxdqn import exploration
from jaxdqn.agent import pieces as build
from jaxdqn.agent import statistics
from jaxdqn.agent.network import make_network
from jaxdqn.agent.state import Stream, TrainState, stream_key
from jaxdqn.backend.control import strongly_typed, when
from jaxdqn.envs import registry
from jaxdqn.envs.base import JaxEnv, example_batch
from jaxdqn.errors import UsageError, unknown
from jaxdqn.heads import Lookahead, Loss
from jaxdqn.replay import Batch, ReplayBuffer, Transition
from jaxdqn.settings.config import Config


class Agent:
    """The algorithm, as pure functions of a `TrainState`. `jaxdqn.DQN` adds the fast loops; subclass that."""

    def __init__(self, config: Config, pieces: Mapping[str, Any]) -> None:
        self.config = config
        self.env = registry.make_env(config, pieces.get("env"))
        self.network = make_network(config, pieces.get("network"), self.env)
        self.head = build.make_head(config, pieces.get("loss"))
        self.optimizer = build.make_optimizer(config, pieces.get("optimizer"))
        self.target_update = build.make_target_update(config, pieces.get("target_update"))
        capacity = config.replay_capacity if config.replay else config.batch_size
        share = (config.replay_share, config.replay_share_steps) if config.replay else ()
        self.buffer = ReplayBuffer(
            self.env.store, capacity, config.num_envs, config.n_step, config.prioritized, config.shrinking, *share
        )

    def step(self, state: TrainState) -> tuple[TrainState, dict[str, Array]]:
        """One tick: every environment steps once, then come the updates and the sync that are due. Scalar metrics."""
        before, state = state, state.without_statistics()
        key = functools.partial(stream_key, state.key)

        action = self.act(state, state.obs, key(Stream.ACT, state.tick))
        state, transition = self.step_envs(state, action, self.draw_envs(state, state.tick))
        state = self.store(state, transition).at_tick(before.tick + 1)

        def update(number: Array, state: TrainState) -> TrainState:
            batch = self.sample(state, key(Stream.SAMPLE, number))
            targets = self.targets(state, batch, key(Stream.TARGETS, number))
            state = self.fit(state, batch, targets, key(Stream.FIT, number))
            return self.sync(state) if self.syncs_every_update else state

        state = jax.lax.fori_loop(self.updates_by(before.tick), self.updates_by(state.tick), update, state)
        if self.syncs_between_ticks:
            state = when(self.sync_due(state, state.tick), self.sync, state)
        return state.with_statistics_of(before), self.metrics(state)

    # 1. Initialise the online parameters; the target parameters start as a copy.

    def init(self, key: Array, hyper: Mapping[str, Any] | None = None) -> TrainState:
        """A new run. `hyper` overrides sweepable numbers, such as `{"gamma": 0.9}`; they may be traced."""
        numbers = self._numbers(hyper or {})
        params = self.network.init(stream_key(key, Stream.NETWORK), example_batch(self.env))
        obs, env_state = self.env.reset_all(stream_key(key, Stream.RESET), self.config.num_envs)
        state = TrainState(
            params=params,
            target_params=jax.tree.map(jnp.copy, params) if self.target_update else None,
            opt_state=self.optimizer(numbers).init(params),
            sync_state=self.target_update.init(params) if self.target_update else (),
            target_syncs=jnp.zeros((), jnp.int32),
            replay=self.buffer.init(),
            obs=obs,
            env_state=env_state,
            key=key,
            hyper=numbers,
            episodes=statistics.Episodes.none(self.config.num_envs),
            updates=statistics.Updates.none(),
        )
        state = state._replace(own=strongly_typed(self.init_own(state, stream_key(key, Stream.INIT_OWN))))
        return state._replace(updates=statistics.Updates.none(jax.eval_shape(self._loss_metrics, state)))

    def init_own(self, state: TrainState, key: Array) -> Any:
        """The first `state.own`: any pytree of arrays that a subclass keeps."""
        return ()

    # 2. Act epsilon-greedily on the online network, and store the transition.

    def act(self, state: TrainState, obs: Any, key: Array) -> Array:
        """int32 actions (num_envs,) for `obs` (num_envs, ...)."""
        noise = (jax.random.fold_in(key, 1),) if self.network.is_random else ()
        q = self.q_values(state.params, obs, *noise)
        return exploration.epsilon_greedy(key, q, self.epsilon(state), exploration.legal_actions(obs))

    def store(self, state: TrainState, transition: Transition) -> TrainState:
        """Adds one step of every environment to the replay, which moves the clock on by a tick."""
        return state._replace(replay=self.buffer.add(state.replay, transition))

    # 3. Sample a minibatch, and ask the target network what its Q-values should be.

    def sample(self, state: TrainState, key: Array) -> Batch:
        """`batch_size` transitions."""
        size, gamma = self.config.batch_size, state.hyper["gamma"]
        if not self.config.replay:
            return self.buffer.newest(state.replay, size, gamma)
        return self.buffer.sample(state.replay, key, size, gamma, self.importance(state))

    def targets(self, state: TrainState, batch: Batch, key: Array) -> Array:
        """(batch,): the reward plus, unless the episode terminated, the discounted value of the next state."""
        target_params = state.bootstrap_params
        network, head, keys = self.network, self.head, jax.random.split(key, 3)
        ahead = Lookahead(
            target_next=network(target_params, batch.next_obs, keys[0]),
            target_now=network(target_params, batch.obs, keys[1]) if head.reads_target_now else None,
            online_next=network(state.params, batch.next_obs, keys[2]) if head.reads_online_next else None,
        )
        return head.targets(batch, ahead, state.hyper)

    # 4. Fit: one gradient step towards the targets, in the online parameters only.

    def loss(self, params: Any, state: TrainState, batch: Batch, targets: Array, key: Array) -> Loss:
        """How far the network with `params` is from `targets`. `fit` differentiates it in `params`."""
        return self.head.loss(self.network.for_training(params, batch.obs, key), batch, targets, state.hyper)

    def fit(self, state: TrainState, batch: Batch, targets: Array, key: Array) -> TrainState:
        """One step of the optimiser."""

        def mean_loss(params: Any) -> tuple[Array, Loss]:
            loss = self.loss(params, state, batch, targets, key)
            return statistics.mean_loss(loss, batch.weight), loss

        (value, loss), grad = jax.value_and_grad(mean_loss, has_aux=True)(state.params)
        for_line_searches = {"value": value, "grad": grad, "value_fn": lambda params: mean_loss(params)[0]}
        change, opt_state = self.optimizer(state.hyper).update(grad, state.opt_state, state.params, **for_line_searches)
        state = state._replace(params=optax.apply_updates(state.params, change), opt_state=opt_state)
        return self.record(state, batch, loss)

    def record(self, state: TrainState, batch: Batch, loss: Loss) -> TrainState:
        """Keeps an update's errors as its rows' priorities, and its loss for the curves."""
        replay = self.buffer.reprioritize(state.replay, batch, loss.error, state.hyper["priority_exponent"])
        return state._replace(replay=replay, updates=state.updates.add(loss, batch.weight))

    # 5. Sync the target network: after every update, or at the end of a tick when the rule is due.

    def sync(self, state: TrainState) -> TrainState:
        """Applies the target-update rule once."""
        if self.target_update is None:
            return state
        target, sync_state = self.target_update.update(state.params, state.target_params, state.sync_state, state.hyper)
        return state._replace(target_params=target, sync_state=sync_state, target_syncs=state.target_syncs + 1)

    # What the agent believes, and what it reports.

    def q_values(self, params: Any, obs: Any, key: Array | None = None) -> Array:
        """Observations (batch, ...) -> float32 (batch, actions). Without `key`, a random network gets a fixed one."""
        return self.head.q_values(self.network(params, obs, key))

    def metrics(self, state: TrainState) -> dict[str, Array]:
        """The scalars of a log point, each of which becomes a curve."""
        finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((state.params, state.updates.loss))]
        return {
            "env_steps": state.tick * self.config.num_envs,
            "updates": self.updates_by(state.tick),
            "target_syncs": state.target_syncs,
            **state.episodes.curves(),
            **state.updates.curves(),
            "current_epsilon": self.epsilon(state),
            "diverged": ~jnp.stack(finite).all(),
            **statistics.scalars(self.target_update.metrics(state.sync_state) if self.target_update else {}),
        }

    # The schedules.

    def epsilon(self, state: TrainState) -> Array:
        hyper, step = state.hyper, state.tick * self.config.num_envs - self.config.learning_starts
        return exploration.linear_epsilon(
            step, start=hyper["epsilon_start"], end=hyper["epsilon"], steps=hyper["epsilon_steps"]
        )

    def importance(self, state: TrainState) -> Array:
        """The exponent of prioritised replay's weights, which rises to 1 over the run."""
        start, progress = state.hyper["importance_start"], state.tick.astype(jnp.float32) / self.config.ticks
        return start + (1 - start) * jnp.minimum(progress, 1)

    def updates_by(self, tick: Any) -> Any:
        """Updates made in the first `tick` ticks."""
        return self.config.updates_after(tick * self.config.num_envs)

    @property
    def syncs_every_update(self) -> bool:
        return self.target_update is not None and self.target_update.due is None

    @property
    def syncs_between_ticks(self) -> bool:
        return self.target_update is not None and self.target_update.due is not None

    def sync_due(self, state: TrainState, tick: Array) -> Array:
        """Whether a sync falls between ticks where the clock reaches `tick`."""
        if self.target_update is None or self.target_update.due is None:
            return jnp.asarray(False)
        steps = tick * self.config.num_envs
        return jnp.asarray(self.target_update.due(steps - self.config.num_envs, steps, state.hyper), bool)

    # The environments, if they are written in JAX.

    @property
    def jax_env(self) -> JaxEnv:
        if not isinstance(self.env, JaxEnv):
            raise UsageError(f"env {self.config.env} is not a JAX function; train it with jaxdqn.train")
        return self.env

    def draw_envs(self, state: TrainState, tick: Array) -> Any:
        """The randomness of every environment's step at `tick`, (num_envs, ...)."""
        keys = jax.random.split(stream_key(state.key, Stream.ENV, tick), self.config.num_envs)
        return jax.vmap(self.jax_env.draw)(keys)

    def step_envs(self, state: TrainState, action: Array, drawn: Any) -> tuple[TrainState, Transition]:
        out = jax.vmap(self.jax_env.step)(drawn, state.env_state, action)
        transition = Transition(state.obs, action, out.reward, out.next_obs, out.terminated, out.truncated)
        episodes = state.episodes.add(out.reward, out.terminated | out.truncated)
        return state._replace(obs=out.obs, env_state=out.state, episodes=episodes), transition

    def _numbers(self, hyper: Mapping[str, Any]) -> dict[str, Array]:
        defaults = self.config.hyper()
        for name in hyper.keys() - defaults.keys():
            raise unknown("sweepable setting", name, defaults)
        return {
            name: jnp.asarray(hyper.get(name, default), jnp.int32 if type(default) is int else jnp.float32)
            for name, default in defaults.items()
        }

    def _loss_metrics(self, state: TrainState) -> dict[str, Array]:
        batch = self.sample(state, state.key)
        return self.loss(state.params, state, batch, self.targets(state, batch, state.key), state.key).metrics
