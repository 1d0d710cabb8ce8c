"""One contender in a process of its own, which `compare.py` starts and tells when to run."""

import json
import math
import pkgutil
import resource
import sys
import time
from collections.abc import Callable

import jax
import psutil

import jaxdqn

Advance = Callable[[int, int], None]  # Trains `repeats` chunks of `ticks`, and waits once, at the end.
_CALL_SECONDS = 0.2
_PEERS = {
    "plain": "peers:plain",
    "rejax": "peers:rejax",
    "limit": "product_limit:limit",
    "usual": "usual_atari_loop:usual",
    "sb3": "torch_peers:sb3",
    "torch": "torch_peers:tuned_updates",
}


def start_jaxdqn(config: jaxdqn.Config, seeds: int, *, updates_alone: bool) -> Advance:
    """The same runner as `jaxdqn.train`'s, with all seeds in one wave."""
    from jaxdqn.experiment import devices, plan, runners, timing

    devices.use_all_cpus()
    runner = runners.make_runner(jaxdqn.DQN(config), seeds, timing.Stopwatch(), only_run=seeds == 1)
    runner.start(plan.Plan(config, seeds).runs)
    if not updates_alone:
        return lambda ticks, repeats: runner.advance(ticks * repeats)
    runner.advance(config.ticks_in(config.learning_starts) + 1)

    def learn(ticks: int, repeats: int) -> None:
        for _ in range(ticks * repeats):
            runner.learn()
        jax.block_until_ready(runner.states)

    return learn


def start_peer(name: str, config: jaxdqn.Config, seeds: int) -> Advance:
    state, advance = pkgutil.resolve_name(_PEERS[name])(config, seeds)

    def run(ticks: int, repeats: int) -> None:
        nonlocal state
        for _ in range(repeats):
            state = advance(state, ticks)
        jax.block_until_ready(state)

    return run


def peak_bytes() -> int:
    on_device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return on_device or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def covered(spans: list[tuple[float, float]]) -> float:
    """Seconds within at least one of `spans`, which may overlap."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def main() -> None:
    name, preset, settings, seeds, ticks = json.loads(sys.argv[1])
    config, compiling = jaxdqn.preset(preset, **settings), []
    jax.monitoring.register_event_time_span_listener(
        lambda event, *span, **_: compiling.append(span) if event.endswith("backend_compile_duration") else None
    )
    if name in _PEERS:
        advance = start_peer(name, config, seeds)
    else:
        own = config.replace(learner="fused") if name == "fused" else config
        advance = start_jaxdqn(own, seeds, updates_alone=name == "learner")
    advance(ticks, 1)
    first_chunk = time.time() - psutil.Process().create_time()
    advance(ticks, config.learning_starts // (ticks * config.num_envs) + 1)
    print(
        json.dumps({"compile": covered(compiling), "start": first_chunk, "device": jax.devices()[0].device_kind}),
        flush=True,
    )
    repeats = 1
    for line in sys.stdin:
        start, chunks = time.perf_counter(), 0
        while (began := time.perf_counter()) - start < float(line):
            advance(ticks, repeats)
            chunks += repeats
            if jax.default_backend() != "cpu":  # A chunk is so short there that waiting for each would count.
                repeats = math.ceil(repeats * _CALL_SECONDS / (time.perf_counter() - began))
        speed = chunks * ticks * config.num_envs * seeds / (time.perf_counter() - start)
        print(json.dumps({"steps_per_second": speed, "peak": peak_bytes()}), flush=True)


if __name__ == "__main__":
    main()
