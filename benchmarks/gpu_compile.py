"""Compiles every preset for an H100, without a card, and prints what the programs would launch, wait for and hold.

scripts/gpu-checks compile [PRESET ...] [--seeds 1 64 1024] [--set precision=bfloat16]

It fails if a program copies its replay, if Atari's loop waits more than once in 50 updates, or if a program needs more
memory than the bound by which jaxdqn decides that a wave plainly fits.
"""

import argparse
import sys
from typing import Any

import deviceless  # First, since it sets JAX up.
import jax
from tables import table, table_row

import jaxdqn
from jaxdqn.envs.base import HostEnv
from jaxdqn.experiment import memory
from jaxdqn.experiment.devices import size_of
from jaxdqn.loops import compiled
from jaxdqn.loops.tricks import most_updates
from jaxdqn.settings.presets import PRESETS

HEADER = (
    "preset; seeds; kernels a tick; waits a tick; updates a tick; replay copies; "
    "state, MB; largest program, MB; estimate, MB; rough bound, MB"
)


def examine(name: str, dqn: jaxdqn.DQN, seeds: int, device: Any) -> tuple[list[Any], list[str]]:
    """A row of the table, and what is wrong."""
    programs, state = memory.compile_programs(dqn, seeds, device), seeds * size_of(dqn.state_shapes)
    texts = {part: deviceless.Program(program.as_text()) for part, program in programs.items()}
    updates, on_host = most_updates(dqn.config), isinstance(dqn.env, HostEnv)
    if on_host:
        cost = deviceless.Cost(*map(sum, zip(texts["act"].cost(), texts["train"].cost(), strict=True)))
    else:
        cost = texts["train"].steady_tick(compiled.block_ticks(dqn))
    ring = max(leaf.size for leaf in jax.tree.leaves(dqn.state_shapes.replay))
    copies = sum(texts[part].copies(seeds * ring) for part in texts.keys() & {"act", "train", "log"})
    needs = {part: memory.program_bytes(program, state) for part, program in programs.items()}
    largest, rough = max(needs, key=needs.__getitem__), seeds * memory.rough_bytes(dqn)
    faults = {
        "it copies the replay": copies,
        "it has no loop of a known length": cost is None,
        "it waits more than once in 50 updates": on_host and cost and cost.waits > updates / 50,
        f"{largest} needs more than the rough bound": needs[largest] > rough,
    }
    sizes = [f"{size / 1e6:,.1f}" for size in (state, needs[largest], memory.wave_bytes(dqn, seeds, programs), rough)]
    sizes[1] += f" ({largest})"
    launches = [f"{cost.kernels:,.0f}", f"{cost.waits:.2f}"] if cost else ["-", "-"]
    row = [name, seeds, *launches, f"{dqn.config.num_envs / dqn.config.steps_per_update:g}", copies, *sizes]
    return row, [f"{name} at {seeds} seeds: {fault}" for fault, found in faults.items() if found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=list(PRESETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 64, 1024])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="changes to every preset")
    options, device, faults = parser.parse_args(), deviceless.pretend_h100(), []
    print(table(HEADER), flush=True)
    for name in options.presets:
        dqn = jaxdqn.DQN(jaxdqn.preset(name, **dict(word.split("=") for word in options.set)))
        room = deviceless.H100_BYTES // size_of(dqn.state_shapes)
        for seeds in dict.fromkeys(min(seeds, int(0.9 * room)) for seeds in options.seeds):
            row, found = examine(name, dqn, seeds, device)
            print(table_row(row), flush=True)
            faults += found
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
