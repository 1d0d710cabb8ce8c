"""Times `jaxdqn train`, from the command with an empty compilation cache until the final weights are saved.

python benchmarks/time_to_score.py "atari-fast --env Pong" --seeds 101 102 103 --save FILE

Seeds train one after another. Each adds a line of JSON to the file, and those that it already holds are skipped.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import provenance

import jaxdqn
from jaxdqn.experiment.files import free_name
from jaxdqn.experiment.folder import Folder


def train(arguments: str, seed: int, out: Path) -> float:
    """Seconds until the weights appear. They are saved before the final evaluation, and here never earlier."""
    command = [sys.executable, "-m", "jaxdqn", "train", *shlex.split(arguments), "--seed", str(seed), "--out", out]
    with tempfile.TemporaryDirectory() as cache:
        environment, began = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}, time.perf_counter()
        with subprocess.Popen([*command, "--checkpoint-seconds", "1e9"], env=environment) as job:
            while job.poll() is None and not Folder(out).weights(0).exists():
                time.sleep(0.1)
            seconds = time.perf_counter() - began
    if job.returncode:
        sys.exit(job.returncode)
    return seconds


def describe(result: jaxdqn.Result) -> dict[str, Any]:
    summary, (steps, (returns,)) = result.summary(), result.curve("return")
    measured = np.isfinite(returns)
    return {
        "score": result.runs[0]["score"],
        "env_steps": summary["env_steps"],
        "jax": summary["versions"]["jax"],
        "device": summary["device"],
        "training_returns": dict(zip(steps[measured].tolist(), returns[measured].round(2).tolist(), strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arguments", help="of jaxdqn train, in quotes")
    parser.add_argument("--seeds", nargs="+", type=int, required=True)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--keep", type=Path, help="a folder to move the finished experiments into")
    options = parser.parse_args()
    if {"--seeds", "--sweep"} & set(shlex.split(options.arguments)):
        parser.error("the arguments must describe one run")
    options.save.touch()
    done = {(row["arguments"], row["seed"]) for row in map(json.loads, options.save.read_text().splitlines())}
    for seed in (seed for seed in options.seeds if (options.arguments, seed) not in done):
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, str(seed))
            row = {"arguments": options.arguments, "seed": seed, **provenance.origin()}
            row["seconds"] = round(train(options.arguments, seed, out), 1)
            with options.save.open("a") as file:
                print(json.dumps(row | describe(jaxdqn.load(out))), file=file)
            if options.keep:
                shutil.move(out, free_name(options.keep / out.name))


if __name__ == "__main__":
    main()
