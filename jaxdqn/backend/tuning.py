"""How a wave of runs uses the machine. The limits come from benchmarks/compare.py; none changes the algorithm."""

import ctypes
import functools
import os
import platform
from typing import Any, NamedTuple

import jax
from jaxlib import xla_client

from jaxdqn.backend import machine

_LARGE_REPLAY_BYTES = 2**25
_GROUP = 16  # Runs.
# Multiplications in the largest matrix product of an update.
_GROUPED_UP_TO = 2**19
_THREADED_FROM = 1_500_000
_UNSPLIT_UP_TO = 2**22
_LIGHT_UP_TO = 1_500_000  # Of them for each step, below which a learner needs no more cores than its emulators.
_MALLOC_LIMITS = {-1: 2**28, -3: 2**25}  # Bytes, for M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.


class Workload(NamedTuple):
    largest_product: int  # Multiplications.
    steps_per_update: int
    replay_bytes: int  # Of one run.
    network: str
    built_in: bool  # No code is the user's, which might hold a branch or a callback that vmap changes.
    on_host: bool  # The environment steps there.
    runs_per_device: int
    only_run: bool  # The whole experiment is a single run.


class Tuning(NamedTuple):
    compiler_options: dict[str, Any]
    per_turn: int | None = None  # Runs that a core trains at once; None for all of its own.
    device: Any = None  # For a lone run, in place of JAX's first.
    env_threads: int | None = None  # For environments on the host; None for all CPUs.


def compiler_options(training: dict[str, Any] | None = None) -> dict[str, Any]:
    """For a program that is rarely run, or given its `Tuning`'s options, for one that trains. XLA_FLAGS come first."""
    options: dict[str, Any] = {}
    if machine.on_cpu():
        options["xla_backend_optimization_level"] = 1  # LLVM's further passes take long, and gain nothing.
        if training is not None:
            options["xla_cpu_prefer_vector_width"] = 512  # Bits, where the processor has them.
    users = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in (options | (training or {})).items() if name not in users}


def tune(work: Workload) -> Tuning:
    """For the programs that train."""
    plain = work.built_in and work.network in ("mlp", "linear")  # Only here does the product tell the work.
    if not machine.on_cpu():
        return Tuning(_gpu_options(plain and work.largest_product <= _UNSPLIT_UP_TO) if machine.on_gpu() else {})
    in_cache = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    cpus = machine.usable_cpus()
    has_cores_to_itself = work.only_run and jax.process_count() == 1 and cpus > 1
    if work.on_host:  # No turns: one copies its states in and out, which such short calls cannot afford.
        small = plain or (work.built_in and work.network == "atari_light")
        light = has_cores_to_itself and small and work.largest_product <= _LIGHT_UP_TO * work.steps_per_update
        # A light learner gets threads for half the cores. More would wait for those that the emulators hold up.
        return Tuning(in_cache, device=_device_with_threads(cpus // 2) if light else None, env_threads=cpus - cpus // 2)
    if has_cores_to_itself:
        if work.largest_product < _THREADED_FROM:  # Handing operations this small to other threads costs more.
            return Tuning(in_cache, device=_device_with_threads(1) if plain else None)
        # Eigen's products are slower on one core than YNNPACK's, but at an MLP's sizes only they use a second.
        return Tuning({"xla_cpu_experimental_ynn_fusion_type": ""} if work.network == "mlp" else {})
    if work.replay_bytes > _LARGE_REPLAY_BYTES:
        return Tuning(in_cache)  # Each turn would copy the replay.
    # Small networks spend their time on calls, which runs can share. Large ones need the cache to themselves.
    if not plain or work.largest_product > _GROUPED_UP_TO:
        return Tuning(in_cache, per_turn=1)
    many_turns = work.runs_per_device > 2 * _GROUP  # Two would not repay their copying.
    return Tuning(in_cache, per_turn=_GROUP if many_turns else None)


@functools.cache
def keep_freed_memory() -> None:
    """For training on a CPU. glibc would return each product's scratch memory to the system, and fault it in again."""
    chosen = os.environ.keys() & {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}
    if machine.on_cpu() and platform.libc_ver()[0] == "glibc" and not chosen:
        for option, limit in _MALLOC_LIMITS.items():
            ctypes.CDLL(None).mallopt(option, limit)


def _gpu_options(small: bool) -> dict[str, Any]:
    # Merged products can make a fusion that Triton does not take, as minatar-best's do.
    options = {"xla_gpu_dot_merger_threshold_mb": 0}
    # Splitting a product's sum among blocks takes further launches, to pad its operands and to add the parts up.
    return options | ({"xla_gpu_experimental_force_split_k": 1} if small else {})


@functools.cache
def _device_with_threads(threads: int) -> Any:
    """XLA fixes its thread count when a client starts, so this is a second client, and the user's keeps its own."""
    users = os.environ.get("PJRT_NPROC")
    os.environ["PJRT_NPROC"] = str(min(threads, int(users or threads)))
    try:
        client: Any = xla_client.make_cpu_client(num_devices=1)
        return client.devices()[0]
    finally:
        if users is None:
            del os.environ["PJRT_NPROC"]
        else:
            os.environ["PJRT_NPROC"] = users
