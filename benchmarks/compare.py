"""Times jaxdqn and its peers on equal work, in turns, and prints a Markdown table.

python benchmarks/compare.py book cartpole --seeds 1 16 --capacity 1000 1000000 --precision float32 bfloat16
"""

import argparse
import contextlib
import itertools
import json
import os
import select
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tables import table, table_row

import jaxdqn

WORKLOADS: dict[str, tuple[str, dict[str, Any]]] = {
    "book": ("gridworld-book", {}),
    "book-10": ("gridworld-book", {"num_envs": 10}),  # 10 steps, then 10 updates.
    "gridworld": ("gridworld", {}),
    "cartpole": ("cartpole", {}),
    "minatar": ("minatar", {}),
    "atari": ("atari", {"learning_starts": 1024}),
}
PEERS, ATARI_PEERS = ("plain", "rejax"), ("usual", "sb3", "torch")
OURS = ("jaxdqn", "fused", "learner")
HEADER = "workload; seeds; buffer; precision; contender; steps/s; updates/s; ratio; compile s; start s; peak GB"


class Case(NamedTuple):
    workload: str
    seeds: int
    settings: dict[str, Any]

    @property
    def config(self) -> jaxdqn.Config:
        return jaxdqn.preset(WORKLOADS[self.workload][0], **self.settings)


def chunk_ticks(contender: str, config: jaxdqn.Config, updates: int) -> int:
    """Ticks in one compiled call: enough to hide the call itself, and fewer where an update is very slow."""
    if config.kind == "atari":
        updates //= 50
    if contender == "rejax":  # It sorts its whole buffer for every minibatch.
        updates //= max(1, config.replay_capacity // 2000)
    return max(1, updates * config.steps_per_update // config.num_envs)


def contenders(config: jaxdqn.Config, options: argparse.Namespace) -> list[str]:
    if options.against:
        return ["jaxdqn", "other"]
    fused = options.fused and config.precision == "bfloat16" and config.network == "mlp"
    reshaped = config.torso_width > 1 or config.frame_differences or config.frame_size != 84
    if reshaped or config.network in ("impala", "atari_light"):
        sys.exit("the peers have only the plain networks, on whole frames")
    if config.sticky_actions:
        sys.exit("the peers have no sticky actions")
    if options.peers == ["torch"]:  # Updates alone, on both sides.
        return ["learner", "torch"]
    peers = [name for name in options.peers if (name in ATARI_PEERS) == (config.kind == "atari")]
    return ["jaxdqn", *["fused"] * fused, *peers, *["limit"] * (options.limit and config.kind != "atari")]


def launch(name: str, case: Case, options: argparse.Namespace) -> subprocess.Popen:
    root = options.against.resolve() if name == "other" else Path(__file__).resolve().parents[1]
    path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "PYTHONPATH": path,
    }
    ticks = chunk_ticks(name, case.config, options.chunk_updates)
    job = ["jaxdqn" if name == "other" else name, WORKLOADS[case.workload][0], case.settings, case.seeds, ticks]
    python = options.torch_python if name in ("sb3", "torch") else sys.executable
    command = [python, root / "benchmarks/contender.py", json.dumps(job)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    )


def measure(cases: list[Case], options: argparse.Namespace) -> list[dict[str, dict[str, Any]]]:
    """Each contender's figures in each case. One that fails, as for lack of memory, is left out."""
    figures: list[dict[str, dict[str, Any]]] = [{} for _ in cases]

    def read(number: int, name: str) -> None:
        worker = workers[number, name]
        if select.select([worker.stdout], [], [], options.patience)[0] and (line := worker.stdout.readline()):
            figures[number].setdefault(name, {"speeds": []}).update(json.loads(line))
        else:
            workers.pop((number, name)).kill()
            figures[number].pop(name, None)

    with contextlib.ExitStack() as stack:
        workers: dict[tuple[int, str], Any] = {}
        for number, case in enumerate(cases):
            for name in contenders(case.config, options):
                workers[number, name] = stack.enter_context(launch(name, case, options))
                if not options.at_once:
                    read(number, name)
        for number, name in list(workers) if options.at_once else ():
            read(number, name)
        for _ in range(options.rounds):
            for (number, name), worker in list(workers.items()):
                print(options.seconds, file=worker.stdin, flush=True)
                read(number, name)
                if found := figures[number].get(name):
                    found["speeds"].append(found["steps_per_second"])
        for worker in workers.values():
            worker.stdin.close()  # All leave together.
    return figures


def paired_ratio(ours: list[float], theirs: list[float]) -> str:
    """The median ratio over the turns, and from six turns on its 95% interval by the sign test."""
    from scipy import stats

    ratios = np.sort(np.divide(ours, theirs))
    beyond = int(stats.binom.ppf(0.025, len(ratios), 0.5)) - 1
    return f"{np.median(ratios):.2f}" + (f" [{ratios[beyond]:.2f}, {ratios[-1 - beyond]:.2f}]" if beyond >= 0 else "")


def report(case: Case, figures: dict[str, dict[str, Any]], save: Path | None) -> None:
    config = case.config
    peers = [found["speeds"] for name, found in figures.items() if name not in (*OURS, "limit")]
    for name, found in figures.items():
        speed = statistics.median(found["speeds"])
        row = dict(workload=case.workload, seeds=case.seeds, buffer=config.replay_capacity, precision=config.precision)
        row |= {"contender": name}
        ratio = paired_ratio(found["speeds"], max(peers, key=statistics.median)) if peers and name in OURS else ""
        cells = [*row.values(), f"{speed:,.0f}", f"{speed / config.steps_per_update:,.0f}", ratio]
        cells += [f"{found['compile']:.1f}", f"{found['start']:.1f}", f"{found['peak'] / 1e9:.2f}"]
        print(table_row(cells), flush=True)
        if save:
            speeds = {"steps_per_second": speed, "updates_per_second": speed / config.steps_per_update}
            with save.open("a") as file:
                print(json.dumps(row | found | speeds), file=file)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["book"], help=", ".join(WORKLOADS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--capacity", nargs="+", type=int, default=[None], help="replay capacities (the preset's)")
    parser.add_argument("--full", action="store_true", help="fill the buffer before timing")
    parser.add_argument("--precision", nargs="+", default=["float32"], choices=["float32", "bfloat16"])
    parser.add_argument("--peers", nargs="+", default=[*PEERS, "usual"], choices=PEERS + ATARI_PEERS)
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter with the extra torch-peers")
    parser.add_argument("--fused", action="store_true", help="add the fused learner, where it applies")
    parser.add_argument("--limit", action="store_true", help="add the speed that large matrix products would allow")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version of jaxdqn, in place of peers")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="other settings")
    parser.add_argument("--chunk-updates", type=int, default=250, help="updates of one run in one compiled call (250)")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender; the median counts (3)")
    parser.add_argument("--seconds", type=float, default=2, help="length of a turn (2)")
    parser.add_argument("--at-once", type=int, metavar="N", help="compile N cases side by side, which skews start-up")
    parser.add_argument("--patience", type=float, metavar="S", help="leave out a contender that is silent this long")
    parser.add_argument("--save", type=Path, help="a file to append the rows to, as JSON lines")
    options = parser.parse_args()
    for workload in set(options.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workload {workload}")
    if "torch" in options.peers and options.peers != ["torch"]:
        parser.error("the peer torch makes updates alone, so time it apart from the others")
    return options


def main() -> None:
    options, cases = parse(), []
    for workload, seeds, capacity, precision in itertools.product(
        options.workloads, options.seeds, options.capacity, options.precision
    ):
        settings = WORKLOADS[workload][1] | dict(word.split("=") for word in options.set) | {"precision": precision}
        settings |= {"replay_capacity": capacity} if capacity else {}
        if options.full:
            settings |= {"steps": 10**9, "learning_starts": Case(workload, seeds, settings).config.replay_capacity}
        # A constant rate, so that no contender's weights come to rest, however long it is timed.
        cases.append(Case(workload, seeds, settings | {"learning_rate_decay": "constant"}))
    print(table(HEADER), flush=True)
    size, complete = options.at_once or 1, True
    for group in (cases[start : start + size] for start in range(0, len(cases), size)):
        for case, figures in zip(group, measure(group, options), strict=True):
            report(case, figures, options.save)
            complete &= len(figures) == len(contenders(case.config, options))
    sys.exit(0 if complete else "a contender failed, and its row is missing")


if __name__ == "__main__":
    main()
