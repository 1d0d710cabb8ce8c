"""How a wave of runs uses a CPU's cores. The limits come from benchmarks/compare.py; none changes the algorithm."""

import functools
import os
from typing import Any, NamedTuple

import jax
from jaxlib import xla_client

from jaxdqn import machine
from jaxdqn.agent.dqn import DQN
from jaxdqn.config import PIECES
from jaxdqn.cpu_forms import on_cpu
from jaxdqn.envs.names import is_piece
from jaxdqn.experiment.memory import size_of

_LARGE_REPLAY_BYTES = 2**25
# Multiplications in the largest matrix product of an update.
_GROUPED_UP_TO = 2**19
_THREADED_FROM = 1_500_000


class Tuning(NamedTuple):
    compiler_options: dict[str, Any]
    per_turn: int | None = None  # Runs that a core trains at once; None for all of its own.
    device: Any = None  # For a lone run, in place of JAX's first.


def tune(dqn: DQN, *, only_run: bool) -> Tuning:
    """`only_run` says that the whole experiment is a single run."""
    config, shapes = dqn.config, dqn.state_shapes
    if not on_cpu():
        return Tuning({})
    in_cache = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    if config.kind == "atari":
        return Tuning(in_cache)  # A turn copies its states in and out, which an emulator's short ticks cannot afford.
    product = config.batch_size * max(leaf.size for leaf in jax.tree.leaves(shapes.params))
    # Only here does the product tell the work. A user's piece may also hold a branch or a callback that vmap changes.
    plain = config.network in ("mlp", "linear") and not any(is_piece(getattr(config, name)) for name in PIECES)
    if only_run and jax.process_count() == 1 and machine.usable_cpus() > 1:
        if product < _THREADED_FROM:
            return Tuning(in_cache, device=_one_thread_device() if plain else None)
        # Eigen's products are slower on one core than YNNPACK's, but at an MLP's sizes only they use a second.
        return Tuning({"xla_cpu_experimental_ynn_fusion_type": ""} if config.network == "mlp" else {})
    if size_of(shapes.replay) > _LARGE_REPLAY_BYTES:
        return Tuning(in_cache)  # Each turn would copy the replay.
    # Small networks spend their time on calls, which runs can share. Large ones need the cache to themselves.
    return Tuning(in_cache, per_turn=16 if plain and product <= _GROUPED_UP_TO else 1)


@functools.cache
def _one_thread_device() -> Any:
    """XLA hands even tiny operations to other threads, which costs more than they do.

    Its thread count is fixed when a client starts, so this is a second client, and the user's JAX keeps its threads.
    """
    users = os.environ.get("PJRT_NPROC")
    os.environ["PJRT_NPROC"] = "1"
    try:
        client: Any = xla_client.make_cpu_client(num_devices=1)
        return client.devices()[0]
    finally:
        if users is None:
            del os.environ["PJRT_NPROC"]
        else:
            os.environ["PJRT_NPROC"] = users
