"""How many runs fit in memory at once, worked out before anything is allocated."""

import math
from typing import Any

import jax

from jaxdqn import machine
from jaxdqn.agent import learning
from jaxdqn.agent.dqn import DQN
from jaxdqn.agent.pieces import example_batch
from jaxdqn.cpu_forms import on_cpu
from jaxdqn.envs.atari import MAX_EMULATORS
from jaxdqn.errors import UsageError
from jaxdqn.experiment import devices

_USABLE_SHARE = 0.9
_EMULATOR_BYTES = 2_000_000


def size_of(tree: Any) -> int:
    """Bytes in a pytree of arrays or shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def free_bytes() -> int:
    """On one accelerator; or on a CPU, in the memory that all its devices share."""
    stats = jax.local_devices()[0].memory_stats() or {}
    free = machine.free_memory() if on_cpu() else stats["bytes_limit"] - stats["bytes_in_use"]
    return int(_USABLE_SHARE * devices.from_all_hosts([free]).min())


def _working_bytes(dqn: DQN, params: Any) -> int:
    """A generous estimate of one run's gradients, activations and random numbers."""
    config = dqn.config
    one_pass = jax.eval_shape(
        lambda params: dqn.network.apply({"params": params}, example_batch(dqn.env), capture_intermediates=True), params
    )
    rows = max(config.batch_size * learning.burst_size(dqn), config.num_envs, config.eval_episodes, 1024)
    draws = 16 * config.batch_size * (2 * learning.most_updates(config) + config.n_step)
    return 2 * size_of(params) + 4 * rows * size_of((one_pass, dqn.env.example)) + draws


def wave_size(dqn: DQN, runs: int) -> int:
    """How many of `runs` runs to train at once. Refuses a run that cannot fit even alone."""
    fit = _runs_that_fit(dqn)
    if dqn.config.wave_size is not None:
        return min(fit, dqn.config.wave_size)
    waves = -(-runs // fit)
    return -(-runs // waves)


def require_room(dqn: DQN, runs: int) -> None:
    """For a saved wave, whose runs cannot be parted. The margin that new waves leave may be used up."""
    if runs > 1.5 * _runs_that_fit(dqn):
        raise UsageError(f"the experiment trains {runs} runs at once, which needs more memory than is free here")


def _runs_that_fit(dqn: DQN) -> int:
    config, emulated = dqn.config, dqn.config.kind == "atari"
    state = dqn.state_shapes
    replay, free = size_of((state.replay, state.target_q)), free_bytes()
    rest = size_of(state) - replay + _working_bytes(dqn, state.params)
    if replay + rest > free:
        fitting = int((free - rest) / replay * dqn.buffer.rows * 0.95)
        advice = (
            f"replay_capacity {int(float(f'{fitting:.2g}')):,} would fit"
            if fitting > max(config.batch_size, config.num_envs)
            else "lower hidden, batch_size, num_envs or eval_episodes"
        )
        raise UsageError(
            f"one run needs {(replay + rest) / 1e9:,.1f} GB, of which {replay / 1e9:,.1f} GB for replay_capacity "
            f"{config.replay_capacity:,}, but {free / 1e9:,.1f} GB is free; {advice}"
        )
    if on_cpu():
        # Runs that take turns are copied in and out, and so is a checkpoint.
        fit = max(1, free // (2 * replay + rest)) * jax.process_count()
    else:
        fit = free // (replay + rest) * jax.device_count()
    if emulated:
        fit = min(fit, _runs_with_emulators(max(config.num_envs, config.eval_episodes)))
    return fit


def evaluation_size(dqn: DQN) -> int:
    """How many runs to evaluate at once."""
    fit = free_bytes() // _working_bytes(dqn, dqn.state_shapes.params)
    if fit == 0:
        raise UsageError(f"eval_episodes {dqn.config.eval_episodes:,} do not fit in memory at once")
    return min(fit, _runs_with_emulators(dqn.config.eval_episodes)) if dqn.config.kind == "atari" else fit


def _runs_with_emulators(per_run: int) -> int:
    most = min(MAX_EMULATORS, int(devices.from_all_hosts([machine.free_memory()]).min()) // (4 * _EMULATOR_BYTES))
    if per_run > most:
        raise UsageError(f"num_envs and eval_episodes ask for {per_run:,} emulators; the limit here is {most:,}")
    return most // per_run
