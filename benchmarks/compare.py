"""Times jaxdqn, rejax and a plain baseline on equal work, in turns, and prints a Markdown table.

python benchmarks/compare.py book cartpole --seeds 1 16 --capacity 1000 1000000 --precision float32 bfloat16
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import jaxdqn

WORKLOADS: dict[str, tuple[str, dict[str, Any]]] = {
    "book": ("gridworld-book", {}),
    "book-10": ("gridworld-book", {"num_envs": 10}),  # 10 steps, then 10 updates.
    "gridworld": ("gridworld", {}),
    "cartpole": ("cartpole", {}),
    "minatar": ("minatar", {}),
    "atari": ("atari", {"learning_starts": 1024}),
}
HEADER = [
    "workload",
    "seeds",
    "buffer",
    "precision",
    "contender",
    "steps/s",
    "updates/s",
    "ratio",
    "compile s",
    "start s",
    "peak GB",
]


def chunk_ticks(contender: str, config: jaxdqn.Config, updates: int) -> int:
    """Ticks in one compiled call: enough to hide the call itself, and fewer where an update is very slow."""
    if config.kind == "atari":
        updates //= 50
    if contender == "rejax":  # It sorts its whole buffer for every minibatch.
        updates //= max(1, config.replay_capacity // 2000)
    return max(1, updates * config.steps_per_update // config.num_envs)


def measure(
    preset: str, settings: dict[str, Any], seeds: int, options: argparse.Namespace
) -> dict[str, dict[str, Any]]:
    """Each contender's figures; one that fails, as for lack of memory, is left out with its error on stderr."""
    config = jaxdqn.preset(preset, **settings)
    names = ["jaxdqn", *(["usual"] if config.kind == "atari" else options.peers)]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    with contextlib.ExitStack() as stack:
        workers, figures = {}, {}
        for name in names:
            command = [
                sys.executable,
                Path(__file__).with_name("contender.py"),
                json.dumps([name, preset, settings, seeds, chunk_ticks(name, config, options.chunk_updates)]),
            ]
            worker = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
            )
            if line := worker.stdout.readline():
                workers[name], figures[name] = worker, json.loads(line) | {"speeds": []}
        for _, (name, worker) in itertools.product(range(options.rounds), workers.items()):
            print(options.seconds, file=worker.stdin, flush=True)
            figures[name] |= json.loads(worker.stdout.readline())
            figures[name]["speeds"].append(figures[name]["steps_per_second"])
    return {name: found | {"steps_per_second": statistics.median(found["speeds"])} for name, found in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["book"], help=", ".join(WORKLOADS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--capacity", nargs="+", type=int, default=[None], help="replay capacities (the preset's)")
    parser.add_argument("--precision", nargs="+", default=["float32"], choices=["float32", "bfloat16"])
    parser.add_argument("--peers", nargs="+", default=["plain", "rejax"], choices=["plain", "rejax"])
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="NAME=VALUE", help="other settings, such as learner=fused"
    )
    parser.add_argument("--chunk-updates", type=int, default=250, help="updates of one run in one compiled call (250)")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender; the median counts (3)")
    parser.add_argument("--seconds", type=float, default=2, help="length of a turn (2)")
    parser.add_argument("--save", type=Path, help="a file to append the rows to, as JSON lines")
    options = parser.parse_args()
    for workload in set(options.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workload {workload}")
    print("| " + " | ".join(HEADER) + " |\n" + "| --- " * len(HEADER) + "|", flush=True)
    for workload, seeds, capacity, precision in itertools.product(
        options.workloads, options.seeds, options.capacity, options.precision
    ):
        preset, settings = WORKLOADS[workload]
        settings = settings | dict(word.split("=") for word in options.set) | {"precision": precision}
        settings |= {"replay_capacity": capacity} if capacity else {}
        # A constant rate, so that no contender's weights come to rest, however long it is timed.
        settings |= {"learning_rate_decay": "constant"}
        config, figures = jaxdqn.preset(preset, **settings), measure(preset, settings, seeds, options)
        best_peer = max(
            (found["steps_per_second"] for name, found in figures.items() if name != "jaxdqn"), default=float("nan")
        )
        for name, found in figures.items():
            speed = found["steps_per_second"]
            case = dict(
                workload=workload, seeds=seeds, buffer=config.replay_capacity, precision=precision, contender=name
            )
            cells = [
                *case.values(),
                f"{speed:,.0f}",
                f"{speed / config.steps_per_update:,.0f}",
                f"{speed / best_peer:.2f}",
            ]
            cells += [f"{found['compile']:.1f}", f"{found['start']:.1f}", f"{found['peak'] / 1e9:.2f}"]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
            if options.save:
                with options.save.open("a") as file:
                    print(json.dumps(case | found | {"updates_per_second": speed / config.steps_per_update}), file=file)


if __name__ == "__main__":
    main()
