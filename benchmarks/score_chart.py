"""Draws the runs that `time_to_score.py` saved for one command, and prints their table for docs/atari.md.

python benchmarks/score_chart.py benchmarks/results/atari/pong.jsonl docs/pictures/pong.png
"""

import json
import sys
from pathlib import Path

from tables import table

from jaxdqn.reports.plots import figure_file

results, picture = map(Path, sys.argv[1:])
runs = [json.loads(line) for line in results.read_text().splitlines()]
(arguments,) = {run["arguments"] for run in runs}

with figure_file(picture, 5.6, 3.4) as figure:
    axes = figure.subplots()
    for run in runs:
        returns = run["training_returns"]
        (line,) = axes.plot([int(step) / 1000 for step in returns], returns.values(), lw=1, label=f"seed {run['seed']}")
        axes.plot(run["env_steps"] / 1000, run["score"], "o", color=line.get_color())
    axes.set(title=f"jaxdqn train {arguments}", xlabel="Thousands of steps")
    axes.set_ylabel("Training games; dots: final weights")
    axes.legend(frameon=False)

print(table("Seed; Score; Seconds", [[run["seed"], f"{run['score']:.1f}", run["seconds"]] for run in runs]))
