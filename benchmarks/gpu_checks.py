"""Everything that needs a GPU, most important first. Each part saves as it goes, and survives the others' failure.

scripts/gpu-checks all           every part, in at most 25 minutes; then the tables of docs/gpu.md
scripts/gpu-checks book atari    some parts
scripts/gpu-checks table         only the tables, from the saved results
scripts/gpu-checks compile       what XLA would run on an H100; needs no card
"""

import argparse
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import gpu_tables

ROOT = Path(__file__).resolve().parents[1]
TOY = "learning_starts=8 replay_capacity=64 batch_size=8 steps_per_update=4 num_envs=4 target_period=16"
TOY_ATARI = f"{TOY} network=linear"


class Part(NamedTuple):
    seconds: int  # After which it is stopped.
    command: Callable[[bool], str]  # For Python; given whether to rehearse. It takes --save FILE.


def compare(real: str, toy: str, rehearse: bool) -> str:
    """Rows are saved for each number of seeds, and a contender that hangs costs no other row."""
    if rehearse:
        sizes = f"{toy} --seeds 2 --rounds 1 --seconds 0.01 --chunk-updates 50"
    else:
        sizes = f"{real} --rounds 3 --seconds 0.2 --precision float32 bfloat16 --fused --patience 70"
    return f"benchmarks/compare.py {sizes} --at-once 2"


def book(rehearse: bool) -> str:
    return compare("book --seeds 1 64 1024", f"book --precision bfloat16 --set {TOY} hidden=8", rehearse)


def gymnax(rehearse: bool) -> str:
    # The peers keep MinAtar's bits as floats, so a larger buffer would not leave room for all contenders at once.
    real = "cartpole minatar --seeds 1 64 --capacity 20000"
    return compare(real, f"minatar --peers plain --set {TOY} hidden=8", rehearse)


def atari(rehearse: bool) -> str:
    return f"benchmarks/gpu_runs.py atari {f'--seconds 0.05 --set {TOY_ATARI}' if rehearse else '--seconds 4'}"


def breakout(rehearse: bool) -> str:
    toy = f"-1 --set {TOY_ATARI} max_episode_steps=5 log_period=40"
    return f"benchmarks/atari_race.py Breakout {toy if rehearse else '317 --seconds 300 --set precision=bfloat16'}"


def learning(rehearse: bool) -> str:
    toy = f"--seeds 2 --ways bfloat16 --set {TOY} hidden=8 steps=64 eval_episodes=2 eval_period=0 mode=player"
    return f"benchmarks/gpu_runs.py learning {toy if rehearse else '--seeds 256'}"


def memory(rehearse: bool) -> str:
    toy = f"--seeds 2 --set {TOY} hidden=8 mode=player"
    return f"benchmarks/gpu_runs.py memory {toy if rehearse else '--seeds 256'}"


PARTS = {
    "book": Part(270, book),
    "atari": Part(130, atari),
    "breakout": Part(340, breakout),
    "gymnax": Part(270, gymnax),
    "learning": Part(200, learning),
    "memory": Part(260, memory),
}


def run(name: str, results: Path, rehearse: bool) -> bool:
    """Whether the part succeeded. Its earlier results are replaced only once it has some of its own."""
    part, began, complete = PARTS[name], time.monotonic(), False
    command, partial = part.command(rehearse), results / f"{name}.partial"
    partial.unlink(missing_ok=True)
    print(f"== {name}: python {command}", flush=True)
    job = subprocess.Popen([sys.executable, *shlex.split(command), "--save", partial], cwd=ROOT, process_group=0)
    try:
        complete = job.wait(part.seconds) == 0
    except subprocess.TimeoutExpired:
        print(f"== {name} was stopped after {part.seconds} s", flush=True)
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
    if partial.exists():
        record = {
            "command": command,
            "complete": complete,
            "seconds": round(time.monotonic() - began),
            "machine": describe_machine(),
            "rows": [json.loads(line) for line in partial.read_text().splitlines()],
        }
        (results / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
        partial.unlink()
    return complete


def describe_machine() -> str:
    """Asked in a process of its own, since JAX would keep the card's memory."""
    code = "from jaxdqn.backend import machine; print(f'{machine.device_name()}, {machine.usable_cpus()} CPU cores')"
    hardware = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return f"{hardware.strip()}, Python {platform.python_version()}, jax {version('jax')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=["all", *PARTS, "table"])
    parser.add_argument("--rehearse", action="store_true", help="at toy sizes on a CPU, into a temporary folder")
    parser.add_argument("--results", type=Path, help="where to save (benchmarks/results/gpu); leaves the docs alone")
    options = parser.parse_args()
    if options.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    elif options.names != ["table"] and describe_machine().startswith("cpu"):
        sys.exit("JAX finds no GPU here; --rehearse runs the checks on a CPU, and `compile` needs no card")
    with tempfile.TemporaryDirectory() as scratch:
        results = (options.results or (Path(scratch) if options.rehearse else gpu_tables.RESULTS)).resolve()
        results.mkdir(parents=True, exist_ok=True)
        names = [name for name in PARTS if {name, "all"} & set(options.names)]
        failed = [name for name in names if not run(name, results, options.rehearse)]
        print(gpu_tables.markdown(results))
        if results == gpu_tables.RESULTS:
            gpu_tables.write_docs(results)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
