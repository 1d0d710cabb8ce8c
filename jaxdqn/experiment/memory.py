"""How many runs fit in memory at once, worked out before anything is allocated.

A rough bound settles it where memory is plentiful. Elsewhere the programs are compiled, and their own figures decide.
"""

import platform
import zlib
from typing import Any

import jax
from flax import traverse_util

from jaxdqn.backend import machine
from jaxdqn.dqn import DQN
from jaxdqn.envs.base import HostEnv, example_batch
from jaxdqn.errors import UsageError
from jaxdqn.experiment import devices
from jaxdqn.experiment.devices import size_of
from jaxdqn.experiment.evaluator import Evaluator
from jaxdqn.experiment.runners import make_runner
from jaxdqn.experiment.timing import Stopwatch
from jaxdqn.loops.tricks import most_updates

_USABLE_SHARE = 0.9
_MARGIN = 1.05  # For what a library allocates beside a program.


def _least(free: int) -> int:
    return int(_USABLE_SHARE * devices.from_all_hosts([free]).min())


def _free_on_host() -> int:
    """Processes on one host share its memory."""
    host = zlib.crc32(platform.node().encode()) >> 8  # Exact in a float32.
    return _least(machine.free_memory() // int((devices.from_all_hosts([host]) == host).sum()))


def _free_bytes() -> int:
    """On one accelerator; or on a CPU, in the memory that all its devices share."""
    return _free_on_host() if machine.on_cpu() else _least(machine.free_device_memory())


def _sharers() -> int:
    """How many separate memories hold a wave."""
    return jax.process_count() if machine.on_cpu() else jax.device_count()


def _row_bytes(dqn: DQN) -> int:
    """Of one observation's activations and their gradients, its convolutions' windows, and its environment."""
    state = dqn.state_shapes

    def one_pass(params: Any) -> Any:
        rngs = {"params": jax.random.key(0)}
        return dqn.network.module.apply(
            {"params": params}, example_batch(dqn.env), rngs=rngs, capture_intermediates=True
        )

    passed = jax.eval_shape(one_pass, state.params)
    outputs = traverse_util.flatten_dict(passed[1]["intermediates"])
    windows = sum(
        size_of(outputs.get((*layer, "__call__"))) * kernel.size // kernel.shape[-1] ** 2
        for (*layer, name), kernel in traverse_util.flatten_dict(state.params).items()
        if name == "kernel" and getattr(kernel, "ndim", 0) > 1 and kernel.size
    )
    return 4 * (size_of((passed, dqn.env.example)) + size_of(state.env_state) // dqn.config.num_envs) + windows


def _evaluation_rows(dqn: DQN) -> int:
    return max(dqn.config.eval_episodes, dqn.env.grade_rows)


def _pass_bytes(dqn: DQN, rows: int) -> int:
    """Of one run's network on `rows` observations, with room for copies and gradients of its weights."""
    return 3 * size_of(dqn.state_shapes.params) + rows * _row_bytes(dqn)


def _working_bytes(dqn: DQN) -> int:
    """Of one run's gradients, activations, random numbers and episodes: more than any preset's programs take."""
    config = dqn.config
    rows = max(config.batch_size * dqn.tricks.burst, config.num_envs, _evaluation_rows(dqn), 1024)
    draws = 16 * config.batch_size * (2 * most_updates(config) + config.n_step)
    return _pass_bytes(dqn, rows) + draws


def rough_bytes(dqn: DQN) -> int:
    """A bound on one run's share of its memory, found without compiling."""
    copies = 2 if machine.on_cpu() else 1  # Runs that take turns are copied in and out, and so is a checkpoint.
    return copies * size_of(dqn.state_shapes) + _working_bytes(dqn)


def compile_programs(dqn: DQN, runs: int, device: Any = None) -> dict[str, Any]:
    """Every program of a wave of `runs` runs, by name. Nothing is allocated, so `device` need not be present."""
    stopwatch = Stopwatch()
    runner = make_runner(dqn, runs, stopwatch, only_run=False, device=device)
    coming = runner.prepare() | Evaluator(dqn, runner.spread, stopwatch).prepare()
    return {name: program.result() for name, program in coming.items()}


def program_bytes(program: Any, state_bytes: int) -> int:
    """On one device while a program runs. Its arguments may be part of the `state_bytes` that it holds in any case."""
    sizes = program.memory_analysis()
    made = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    held = max(state_bytes, sizes.argument_size_in_bytes) + made
    return sizes.temp_size_in_bytes + (made if made >= state_bytes > sizes.argument_size_in_bytes else held)


def wave_bytes(dqn: DQN, runs: int, programs: dict[str, Any]) -> int:
    """What a wave of `runs` runs with these `programs` needs of the fullest memory."""
    count = devices.device_count(runs, on_host=isinstance(dqn.env, HostEnv))
    state = -(-runs // count) * size_of(dqn.state_shapes)
    most = max(program_bytes(program, state) for program in programs.values())
    if machine.on_cpu():
        most = max(most, 2 * state * (dqn.config.checkpoint_seconds is not None)) * -(-count // jax.process_count())
    return int(_MARGIN * most)


def wave_size(dqn: DQN, runs: int) -> int:
    """How many of `runs` runs to train at once. Refuses a run that cannot fit even alone."""
    wanted = min(runs, dqn.config.wave_size or runs)
    fit = _runs_that_fit(dqn, wanted)
    return fit if dqn.config.wave_size is not None else -(-runs // -(-runs // fit))


def require_room(dqn: DQN, runs: int) -> None:
    """For a saved wave, whose runs cannot be parted. The margins that new waves leave may be used up."""
    if runs > _runs_that_fit(dqn, runs, _MARGIN / _USABLE_SHARE):
        raise UsageError(f"the experiment trains {runs} runs at once, which needs more memory than is free here")


def _runs_that_fit(dqn: DQN, wanted: int, stretch: float = 1) -> int:
    """At most `wanted`."""
    free, state = int(stretch * _free_bytes()), size_of(dqn.state_shapes)
    if isinstance(dqn.env, HostEnv):
        wanted = min(wanted, _runs_with_pools(dqn.env, max(dqn.config.num_envs, dqn.config.eval_episodes)))
    if dqn.config.checkpoint_seconds is not None:  # A save takes a copy of the state in the host's memory.
        host = int(stretch * _free_on_host()) // (1 + machine.on_cpu())
        if state > host:
            raise _too_large(dqn, state, host, "of host memory is free for saving it")
        wanted = min(wanted, host // state * jax.process_count())
    if wanted <= free // rough_bytes(dqn) * _sharers():
        return wanted
    runs, needed = min(wanted, free // state * _sharers()), state
    while runs:
        needed = wave_bytes(dqn, runs, compile_programs(dqn, runs))
        if needed <= free:
            return runs
        runs = min(runs - 1, max(1, runs * free // needed))
    raise _too_large(dqn, needed, free, "is free")


def _too_large(dqn: DQN, needed: int, free: int, where: str) -> UsageError:
    config, replay = dqn.config, size_of((dqn.state_shapes.replay, dqn.state_shapes.target_q))
    fitting = int((free - (needed - replay)) / replay * dqn.buffer.rows * 0.8)
    advice = "lower hidden, batch_size, num_envs or eval_episodes"
    if fitting > max(config.batch_size, config.num_envs):
        advice = f"replay_capacity {int(float(f'{fitting:.2g}')):,} would fit"
    return UsageError(
        f"one run needs {needed / 1e9:,.1f} GB, of which {replay / 1e9:,.1f} GB for replay_capacity "
        f"{config.replay_capacity:,}, but {free / 1e9:,.1f} GB {where}; {advice}"
    )


def evaluation_size(dqn: DQN) -> int:
    """How many runs to evaluate at once."""
    fit = _free_bytes() // _pass_bytes(dqn, _evaluation_rows(dqn))
    if fit == 0:
        raise UsageError(f"eval_episodes {dqn.config.eval_episodes:,} do not fit in memory at once")
    return min(fit, _runs_with_pools(dqn.env, dqn.config.eval_episodes)) if isinstance(dqn.env, HostEnv) else fit


def _runs_with_pools(env: HostEnv, per_run: int) -> int:
    most = min(env.max_pool_size, _free_on_host() // (4 * env.bytes_each))
    if per_run > most:
        raise UsageError(f"num_envs and eval_episodes ask for {per_run:,} emulators; the limit here is {most:,}")
    return most // per_run
