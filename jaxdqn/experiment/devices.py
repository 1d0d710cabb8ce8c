"""Spreading runs over devices and hosts."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdqn import machine
from jaxdqn.agent.state import TrainState

T = TypeVar("T")
# One run's work: (its state, its inputs, inputs shared by all runs) -> (its state, its outputs). Any may be None.
RunFunction = Callable[[Any, Any, Any], tuple[Any, Any]]


def use_all_cpus() -> None:
    """Gives each core a JAX device, unless JAX has started or the user has chosen a number."""
    chosen = jax.config.values["jax_num_cpu_devices"] != -1
    if not chosen and "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", machine.usable_cpus())


def is_leader() -> bool:
    """Whether this is the one process that writes an experiment's files."""
    return jax.process_index() == 0


def from_all_hosts(values: Sequence[float]) -> np.ndarray:
    """(processes, len(values)). Every process must call it, so it is also a barrier."""
    local = np.array(values, np.float32)
    return local[None] if jax.process_count() == 1 else multihost_utils.process_allgather(local)


def device_count(runs: int, *, emulated: bool) -> int:
    """How many devices `runs` runs use."""
    if jax.process_count() > 1:
        return jax.device_count()
    # Atari's large products use every core from one CPU device.
    return 1 if emulated and jax.default_backend() == "cpu" else min(runs, jax.device_count())


class Spread:
    """A layout of `runs` runs along the first axis of arrays, padded to fill its devices evenly."""

    def __init__(self, runs: int, *, emulated: bool = False, large: bool = False) -> None:
        devices = jax.devices()[: device_count(runs, emulated=emulated)]
        self.runs, self.per_device = runs, -(-runs // len(devices))
        self.padded = self.per_device * len(devices)
        self.sharding = NamedSharding(Mesh(np.array(devices), ("runs",)), PartitionSpec("runs"))
        # With a CPU device for each core, runs take turns: each stays in cache, and rounds as it would alone.
        # A turn copies its state in and out, which `large` states and an emulator's short ticks cannot afford.
        own_cores = jax.default_backend() == "cpu" and jax.local_device_count() >= machine.usable_cpus()
        self.in_turn = own_cores and not emulated and not large
        owners = np.repeat([device.process_index for device in devices], self.per_device)
        self._local_rows = np.flatnonzero(owners == jax.process_index()).tolist()

    def local(self, items: Sequence[T]) -> list[T]:
        """Of one item for each run, those on this process's devices. Padding repeats the last."""
        return [items[min(row, self.runs - 1)] for row in self._local_rows]

    def put(self, local_rows: Any) -> Any:
        """Arrays on the devices, from a pytree of this process's rows."""
        return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(self.sharding, rows), local_rows)

    def put_each(self, items: Sequence[Any]) -> Any:
        """Arrays on the devices, from one pytree for each run."""
        return self.put(jax.tree.map(lambda *rows: np.stack(rows), *self.local(items)))

    def get_local(self, array: jax.Array) -> np.ndarray:
        shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return np.concatenate([np.asarray(shard.data) for shard in shards])

    def get(self, arrays: Any) -> Any:
        """NumPy copies of all runs' rows, without the padding, on every process."""
        if jax.process_count() > 1:
            arrays = multihost_utils.process_allgather(arrays, tiled=True)
        return jax.tree.map(lambda rows: np.array(rows[: self.runs]), jax.device_get(arrays))

    def over_runs(self, function: RunFunction, *, always_map: bool = False) -> Any:
        """`function` jitted for all runs. It reuses the memory of the states it is given.

        A device's only run is faster without a loop or vmap around it, unless that makes XLA copy its replay.
        """

        def on_device(states: Any, inputs: Any, shared: Any) -> tuple[Any, Any]:
            if self.per_device == 1 and not always_map:
                # Without the barriers, XLA merges these reshapes into the writes to the replay, and then copies it.
                results = function(jax.lax.optimization_barrier(_row(states, 0)), _row(inputs, 0), shared)
                results = jax.lax.optimization_barrier(results)
                return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), results)
            return (_in_turn if self.in_turn else _together)(function, self.per_device, states, inputs, shared)

        runs = self.sharding.spec
        mapped = jax.shard_map(
            on_device, mesh=self.sharding.mesh, in_specs=(runs, runs, PartitionSpec()), out_specs=runs, check_vma=False
        )
        return jax.jit(mapped, donate_argnums=0, out_shardings=self.sharding)


def _row(tree: Any, row: jax.Array | int) -> Any:
    return jax.tree.map(lambda rows: rows[row], tree)


def _in_turn(function: RunFunction, count: int, states: Any, inputs: Any, shared: Any) -> tuple[Any, Any]:
    """Unlike `lax.map`, writes each state back in place."""

    def one(states: Any, row: jax.Array) -> tuple[Any, Any]:
        state, outputs = function(_row(states, row), _row(inputs, row), shared)
        return jax.tree.map(
            lambda rows, new: jax.lax.dynamic_update_index_in_dim(rows, new, row, 0), states, state
        ), outputs

    return jax.lax.scan(one, states, jnp.arange(count))


def _together(function: RunFunction, count: int, states: Any, inputs: Any, shared: Any) -> tuple[Any, Any]:
    """vmap with one clock for all runs, so that loops stay loops and writes to the replay stay slices."""

    def one(state: Any, inputs: Any) -> tuple[Any, Any]:
        return function(state.at_tick(states.tick[0]) if isinstance(state, TrainState) else state, inputs, shared)

    return jax.vmap(one, axis_size=count)(states, inputs)
