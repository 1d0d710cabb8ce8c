"""Whole runs for `scripts/gpu-checks`, through the functions that users call.

python benchmarks/gpu_runs.py atari|learning|memory
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import jaxdqn
from jaxdqn.backend import machine
from jaxdqn.experiment import learners, memory
from jaxdqn.experiment.devices import size_of

Rows = Iterator[dict[str, Any]]
WAYS = {
    "bfloat16": {"precision": "bfloat16", "learner": "xla"},
    "float32": {"precision": "float32"},
    "fused": {"precision": "bfloat16", "learner": "fused"},  # Last, so that its failure would cost no other row.
}


def atari(options: argparse.Namespace, settings: dict[str, Any]) -> Rows:
    """The whole loop beside its two halves."""
    for precision in ("bfloat16", "float32"):
        config = jaxdqn.preset("atari", **{"learning_starts": 1024, "precision": precision} | settings)
        report = jaxdqn.bench(config, seconds=options.seconds)
        yield {name: report[name] for name in report if name.endswith(("_second", "_seconds", "precision"))}


def learning(options: argparse.Namespace, settings: dict[str, Any]) -> Rows:
    """The book's recipe from start to end, in each precision and with each learner."""
    for way in options.ways:
        if way == "fused" and not machine.has_hopper_gpu():
            continue
        config, began = jaxdqn.preset("gridworld-book", **WAYS[way] | settings), time.perf_counter()
        with tempfile.TemporaryDirectory() as out:
            summary = jaxdqn.train(config, seeds=options.seeds, out=out).summary()
        won = [run["win_rate"] for run in summary["runs"]]
        row = {"way": way, "seeds": len(won), "won": statistics.mean(won), "seconds": time.perf_counter() - began}
        row |= {name: summary[name] for name in ("train_seconds", "compile_seconds")}
        row["won_error"] = statistics.stdev(won) / len(won) ** 0.5
        if way == "fused":
            row["error"], row["speedup"] = learners.compare(jaxdqn.DQN(config), options.seeds)
        yield row


def fill_memory(options: argparse.Namespace, settings: dict[str, Any]) -> Rows:
    """Trains, grades, saves and resumes a wave that holds over 64 GiB, if the card has room for it."""
    large = {"replay_capacity": 530_000, "steps": 800, "eval_period": 0, "log_period": 200}
    config = jaxdqn.preset("gridworld-book", **large | settings)
    dqn, began = jaxdqn.DQN(config), time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        result = jaxdqn.train(config, seeds=options.seeds, out=out)
        runs = len(result.manifest.waves[0].runs)
        row = {
            "seeds": options.seeds,
            "waves": len(result.manifest.waves),
            "state": runs * size_of(dqn.state_shapes),
            "estimate": memory.wave_bytes(dqn, runs, memory.compile_programs(dqn, runs)),
            "peak": (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
            "save_seconds": result.summary()["save_seconds"],
        }
        yield row | {"resumed": False, "seconds": time.perf_counter() - began}
        resumed = jaxdqn.resume(out, steps=config.steps + 200).summary()["finished"]
        yield row | {"resumed": resumed, "seconds": time.perf_counter() - began}


def main() -> None:
    checks = {"atari": atari, "learning": learning, "memory": fill_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=checks)
    parser.add_argument("--seeds", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    parser.add_argument("--save", type=Path, default=Path(os.devnull), help="a file to append to, as JSON lines")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.97")  # JAX's own 75% of an H100 is below 64 GiB.
    for row in checks[options.name](options, dict(word.split("=") for word in options.set)):
        print(row, flush=True)
        with options.save.open("a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
