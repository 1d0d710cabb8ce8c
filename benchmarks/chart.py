"""Draws the README's chart from what `compare.py --save FILE` wrote: python benchmarks/chart.py FILE"""

import json
import sys
from pathlib import Path

from jaxdqn.reports.plots import figure_file

rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
cases: dict[str, dict[str, float]] = {}
for row in rows:
    name = f"{row['workload']}\n{row['seeds']} seed{'s' * (row['seeds'] > 1)}"
    cases.setdefault(name, {})[row["contender"]] = row["updates_per_second"]

with figure_file(Path(__file__).parents[1] / "docs/pictures/speed.png", 9, 3) as figure:
    axes = figure.subplots()
    fastest_peer = [max(speed for name, speed in case.items() if name != "jaxdqn") for case in cases.values()]
    for offset, (name, colour) in enumerate({"jaxdqn": "#0072b2", "plain": "#999999", "rejax": "#e69f00"}.items()):
        ratios = [case.get(name, 0) / peer for case, peer in zip(cases.values(), fastest_peer, strict=True)]
        bars = axes.bar(
            [place + 0.27 * (offset - 1) for place in range(len(cases))], ratios, 0.27, color=colour, label=name
        )
        if name == "jaxdqn":
            axes.bar_label(bars, fmt="%.1fx")
    axes.set_xticks(range(len(cases)), cases)
    axes.set(
        ylabel="Speed against the faster peer",
        title=f"Equal work on {rows[0]['device']}, {rows[0]['precision']}",
    )
    axes.margins(y=0.1)
    axes.grid(False, axis="x")
    figure.legend(loc="outside right upper", frameon=False)
