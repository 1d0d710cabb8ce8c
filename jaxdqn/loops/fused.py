"""`DQN.fit` as one kernel for Hopper GPUs (H100, H200), on the same parameters and optimiser state."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxdqn import optimizers
from jaxdqn.agent.agent import Agent
from jaxdqn.agent.state import TrainState
from jaxdqn.agent.statistics import trained_rows
from jaxdqn.backend import control, machine
from jaxdqn.backend.kernels.plan import Plan
from jaxdqn.errors import UsageError
from jaxdqn.replay import Batch
from jaxdqn.settings.config import Config

Fit = Callable[[Any, Any, Batch, Array, Mapping[str, Array]], tuple[Any, Any, Array]]

_LAYERS = ("hidden_0", "hidden_1", "output")


def fit(agent: Agent, state: TrainState, batch: Batch, targets: Array) -> TrainState:
    """`Agent.fit`. The kernel returns the Q-values that it trained, from which the head makes the loss to record."""
    require_device()
    step = make_fit(agent.config, agent.env.example, agent.env.num_actions)
    params, opt_state, q = step(state.params, state.opt_state, batch, targets, state.hyper)
    loss = agent.head.loss_of_taken(q, targets, state.hyper)
    return agent.record(state._replace(params=params, opt_state=opt_state), batch, loss)


def require_device() -> None:
    if not machine.has_hopper_gpu():
        raise UsageError(f"learner fused needs a Hopper GPU (H100 or H200), not {machine.device_name()}")


def unsupported(config: Config, obs_example: Any, num_actions: int) -> str | None:
    """The setting that rules out the fused learner, as a sentence, or None. The device is not looked at.

    `obs_example` is one observation, without a batch axis.
    """
    needs = [
        ("network", config.network == "mlp", "mlp"),
        ("hidden", len(config.hidden) == 2, "exactly two layers"),
        ("dueling", not config.dueling, "it off"),
        ("layer_norm", not config.layer_norm, "it off"),
        ("scale_observations", not config.scale_observations, "it off"),
        ("optimizer", config.optimizer == "adam", "adam"),
        ("max_grad_norm", config.max_grad_norm is None, "none"),
        ("loss", config.loss in ("squared", "huber"), "squared or huber"),
        ("precision", config.precision != "float32", "bfloat16 or auto"),
    ]
    for name, met, needed in needs:
        if not met:
            return f"{name} is {getattr(config, name)}, and the fused learner needs {needed}"
    return _plan(config, obs_example, num_actions).misfit()


def make_fit(config: Config, obs_example: Any, num_actions: int, *, interpret: Any = False) -> Fit:
    """`(params, opt_state, batch, targets, hyper) -> (params, opt_state, q)` for one run; `vmap` makes one launch.

    `q` is float32 (batch,): the values of the actions taken, before the step. `interpret` runs the kernel slowly on
    a CPU: with one warpgroup if True, or with all of them if it is Pallas's `InterpretGPUParams`.
    """
    if reason := unsupported(config, obs_example, num_actions):
        raise UsageError(reason)
    # Imported only when needed: Mosaic is slow to import, and absent on some platforms.
    from jaxdqn.backend.kernels.launch import pad_to_tiles, update_run
    from jaxdqn.backend.kernels.mlp_step import FIRST_DECAY, SECOND_DECAY, Inputs, Layer, Trained

    plan, huber = _plan(config, obs_example, num_actions), config.loss == "huber"
    epsilon = config.optimizer_epsilon or optimizers.ADAM_EPSILON

    def fit(
        params: Any, opt_state: Any, batch: Batch, targets: Array, hyper: Mapping[str, Array]
    ) -> tuple[Any, Any, Array]:
        if targets.shape != (plan.batch,):
            raise ValueError(f"the kernel is built for batch_size {plan.batch}, and targets is {targets.shape}")
        if control.varying_axes(targets):
            # Pallas cannot update arrays in place while it tracks how they vary over devices.
            raise UsageError("the fused learner needs shard_map(..., check_vma=False); or set learner to xla")
        adam, schedule = opt_state
        rate = optimizers.learning_rate_schedule(hyper["learning_rate"], config.learning_rate_decay, config.updates)
        count = optax.safe_increment(adam.count)
        steps = count.astype(jnp.float32)
        obs = [leaf.astype(jnp.bfloat16).reshape(plan.batch, -1) for leaf in jax.tree.leaves(batch.obs)]
        slope = (1 if huber else 2) / trained_rows(batch.weight)
        inputs = Inputs(
            obs=pad_to_tiles(jnp.concatenate(obs, -1)),
            action=pad_to_tiles(batch.action.astype(jnp.int32)),
            target=pad_to_tiles(targets.astype(jnp.float32)),
            scale=pad_to_tiles(jnp.maximum(batch.weight.astype(jnp.float32), 0) * slope),
            adam=jnp.stack([rate(schedule.count) / (1 - FIRST_DECAY**steps), 1 / (1 - SECOND_DECAY**steps)]),
        )
        trees = (params, adam.mu, adam.nu)
        layers = tuple(
            Layer(Trained(*(t[name]["kernel"] for t in trees)), Trained(*(t[name]["bias"][None] for t in trees)))
            for name in _LAYERS
        )
        layers, q = update_run(layers, inputs, plan=plan, huber=huber, epsilon=epsilon, interpret=interpret)
        params, mu, nu = (
            {
                name: {"kernel": layer.kernel[part], "bias": layer.bias[part].squeeze(0)}
                for name, layer in zip(_LAYERS, layers, strict=True)
            }
            for part in range(len(trees))
        )
        schedule = schedule._replace(count=optax.safe_increment(schedule.count))
        return params, (adam._replace(count=count, mu=mu, nu=nu), schedule), q[: plan.batch]

    return fit


def _plan(config: Config, obs_example: Any, num_actions: int) -> Plan:
    inputs = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(obs_example))
    first, second = config.hidden
    return Plan(config.batch_size, inputs, first, second, num_actions)
