"""Trains an Atari game until its training score passes a mark, and plots the score against the wall clock.

python benchmarks/atari_race.py Breakout 317
"""

import argparse
import math
import time
from typing import Any

import psutil

import jaxdqn
from jaxdqn.reports.plots import figure_file


class Passed(Exception):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("game")
    parser.add_argument("mark", type=float)
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    options, points = parser.parse_args(), []

    def record(row: dict[str, Any]) -> None:
        if not math.isnan(row["return"]):
            points.append((time.time() - psutil.Process().create_time(), row["return"]))
            print(
                f"{points[-1][0]:.0f} s, {row['env_steps']:,} steps: {row['return']:.1f} over {row['episodes']} games",
                flush=True,
            )
            if row["return"] > options.mark:
                raise Passed

    settings = dict(word.split("=") for word in options.settings)
    try:
        jaxdqn.train(jaxdqn.preset("atari", env=options.game, eval_period=0, **settings), callback=record)
        print(f"never passed {options.mark:g}")
    except Passed:
        print(f"passed {options.mark:g} after {points[-1][0]:.0f} s, start-up included")
    with figure_file(f"runs/race-{options.game}.png", 5, 3) as figure:
        axes = figure.subplots()
        axes.plot(*zip(*points, strict=True))
        axes.set(xlabel="Seconds since the command", ylabel="Training score", title=options.game)


if __name__ == "__main__":
    main()
