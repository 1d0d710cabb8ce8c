"""Spreading runs over devices and hosts."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdqn.agent.state import TrainState
from jaxdqn.backend import machine
from jaxdqn.backend.machine import on_cpu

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
    """(processes, len(values)). Every process must call it."""
    local = np.array(values, np.float32)
    return local[None] if jax.process_count() == 1 else multihost_utils.process_allgather(local)


def wait_for_all_hosts() -> None:
    from_all_hosts([0])


def may_split(error: BaseException | None, runs: int) -> bool:
    """Whether `error` says that a device ran out of memory, and fewer than `runs` runs could be tried."""
    out_of_memory = isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)
    return out_of_memory and runs > 1 and jax.process_count() == 1  # Other processes might not have run out.


def size_of(tree: Any) -> int:
    """Bytes in a pytree of arrays or shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def device_count(runs: int, *, on_host: bool) -> int:
    """How many devices `runs` runs use."""
    if jax.process_count() > 1:
        return jax.device_count()
    # Those runs' calls are short, and their large products use every core from one CPU device.
    return 1 if on_host and on_cpu() else min(runs, jax.device_count())


def runs_per_device(runs: int, *, on_host: bool) -> int:
    """On the fullest device."""
    return -(-runs // device_count(runs, on_host=on_host))


class Spread:
    """A layout of `runs` runs along the first axis of arrays, padded to fill its devices and their turns evenly.

    Where each CPU core is a device, its runs take turns, at most `per_turn` at once, so that they stay in its cache.
    Anywhere else, or if `per_turn` is None, a device vmaps all its runs.
    """

    def __init__(self, runs: int, *, on_host: bool = False, per_turn: int | None = None, device: Any = None) -> None:
        devices = [device] if device else jax.devices()[: device_count(runs, on_host=on_host)]
        share = -(-runs // len(devices))
        own_cores = on_cpu() and jax.local_device_count() >= machine.usable_cpus()
        self.turns = -(-share // per_turn) if per_turn and own_cores else 1
        self.runs, self.per_device = runs, self.turns * -(-share // self.turns)
        self.padded = self.per_device * len(devices)
        self.sharding = NamedSharding(Mesh(np.array(devices), ("runs",)), PartitionSpec("runs"))
        owners = np.repeat([device.process_index for device in devices], self.per_device)
        self._local_rows = np.flatnonzero(owners == jax.process_index()).tolist()

    def local[T](self, items: Sequence[T]) -> list[T]:
        """Of one item for each run, those on this process's devices. Padding repeats the last."""
        return [items[min(row, self.runs - 1)] for row in self._local_rows]

    def put(self, local_rows: Any) -> Any:
        """Arrays on the devices, from a pytree of this process's rows."""
        return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(self.sharding, rows), local_rows)

    def argument(self, local_rows: Any) -> Any:
        """`put` for one call of a program, which takes NumPy arrays faster than they can be put first."""
        return local_rows if jax.process_count() == 1 else self.put(local_rows)

    def put_each(self, items: Sequence[Any]) -> Any:
        """Arrays on the devices, from one pytree for each run."""
        return self.put(jax.tree.map(lambda *rows: np.stack(rows), *self.local(items)))

    def shapes(self, one_run: Any) -> Any:
        """Stand-ins for what `put_each` would make of pytrees like `one_run`."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((self.padded, *leaf.shape), leaf.dtype, sharding=self.sharding), one_run
        )

    def repeat_last(self, array: jax.Array) -> jax.Array:
        """`array`, whose memory is reused, with the last run in its padding."""
        fill = jax.jit(
            lambda rows: rows.at[self.runs :].set(rows[self.runs - 1]), donate_argnums=0, out_shardings=self.sharding
        )
        return fill(array)

    def get_local(self, array: jax.Array) -> np.ndarray:
        shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return np.concatenate([np.asarray(shard.data) for shard in shards])

    def get(self, arrays: Any) -> Any:
        """NumPy copies of all runs' rows, without the padding, on every process."""
        if jax.process_count() > 1:
            arrays = multihost_utils.process_allgather(arrays, tiled=True)
        return jax.tree.map(lambda rows: np.array(rows[: self.runs]), jax.device_get(arrays))

    def over_runs(self, function: RunFunction) -> Any:
        """`function` jitted for all runs. It reuses the memory of the states it is given."""
        on_device = functools.partial(_alone if self.per_device == self.turns else _together, function)
        if self.turns > 1:
            on_device = functools.partial(_in_turn, on_device, self.turns)
        mesh, runs = self.sharding.mesh, self.sharding.spec

        def on_all_devices(states: Any, inputs: Any, shared: Any) -> tuple[Any, Any]:
            # An empty array that enters shard_map crashes jax 0.11's compiler. So empty leaves are made inside it,
            # and the inner jit keeps the function's constants there too.
            def refill(whole: jax.Array, rows: jax.Array | None) -> jax.Array:
                return jnp.zeros((self.per_device, *whole.shape[1:]), whole.dtype) if rows is None else rows

            @jax.shard_map(mesh=mesh, in_specs=(runs, PartitionSpec()), out_specs=runs, check_vma=False)
            @jax.jit
            def mapped(filled: Any, shared: Any) -> tuple[Any, Any]:
                own_states, own_inputs = jax.tree.map(refill, (states, inputs), filled)
                return on_device(own_states, own_inputs, shared)

            return mapped(jax.tree.map(lambda rows: rows if rows.size else None, (states, inputs)), shared)

        return jax.jit(on_all_devices, donate_argnums=0, out_shardings=self.sharding)


def _alone(function: RunFunction, states: Any, inputs: Any, shared: Any) -> tuple[Any, Any]:
    """A single run is faster without vmap. The barriers keep XLA from merging the reshapes into the replay's writes."""
    state, inputs = jax.tree.map(lambda rows: rows[0], (states, inputs))
    results = jax.lax.optimization_barrier(function(jax.lax.optimization_barrier(state), inputs, shared))
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), results)


def _together(function: RunFunction, states: Any, inputs: Any, shared: Any) -> tuple[Any, Any]:
    """vmap with one clock for all runs, so that loops stay loops and writes to the replay stay slices."""

    def one(state: Any, inputs: Any) -> tuple[Any, Any]:
        return function(state.at_tick(states.tick[0]) if isinstance(state, TrainState) else state, inputs, shared)

    return jax.vmap(one)(states, inputs)


def _in_turn(function: RunFunction, turns: int, states: Any, inputs: Any, shared: Any) -> tuple[Any, Any]:
    """`function` on equal groups of rows, one after the other. Unlike `lax.map`, writes the states back in place."""
    size = len(jax.tree.leaves((states, inputs))[0]) // turns

    def turn(states: Any, first: jax.Array) -> tuple[Any, Any]:
        group, own = jax.tree.map(lambda rows: jax.lax.dynamic_slice_in_dim(rows, first, size), (states, inputs))
        group, outputs = function(group, own, shared)
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return jax.tree.map(write, states, group), outputs

    states, outputs = jax.lax.scan(turn, states, size * jnp.arange(turns))
    return states, jax.tree.map(lambda rows: rows.reshape(turns * size, *rows.shape[2:]), outputs)
