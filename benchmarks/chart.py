"""Draws the README's chart from a file of `compare.py --limit --save`, and prints the table of docs/speed.md.

python benchmarks/chart.py benchmarks/results/speed/cpu.jsonl docs/pictures/speed.png
"""

import json
import sys
from pathlib import Path
from typing import Any

from tables import table

from jaxdqn.reports.plots import figure_file

PEERS = ("plain", "rejax")
HEADER = (
    "Workload; Seeds; Buffer; jaxdqn updates/s; plain; rejax; Ratio to the faster; Share of the limit; "
    "Compile, s; Start, s; Peak GB"
)
Case = dict[str, dict[str, Any]]  # Each contender's row.


def ratio(case: Case, *others: str) -> float:
    return case["jaxdqn"]["updates_per_second"] / max(case[name]["updates_per_second"] for name in others)


def cells(case: Case) -> list[Any]:
    ours, plain = case["jaxdqn"], case["plain"]
    scales = {"compile": 1, "start": 1, "peak": 1e9}
    return [
        *(ours["workload"], ours["seeds"], f"{ours['buffer']:,}"),
        *(f"{case[name]['updates_per_second']:,.0f}" for name in ("jaxdqn", *PEERS)),
        *(f"**{ratio(case, *PEERS):.2f}**", f"{ratio(case, 'limit'):.0%}"),
        *(f"{ours[name] / scale:.1f} / {plain[name] / scale:.1f}" for name, scale in scales.items()),
    ]


results, picture = map(Path, sys.argv[1:])
cases: dict[tuple[str, int], Case] = {}
for row in map(json.loads, results.read_text().splitlines()):
    cases.setdefault((row["workload"], row["seeds"]), {})[row["contender"]] = row
workloads, counts = (list(dict.fromkeys(column)) for column in zip(*cases, strict=True))

with figure_file(picture, 9, 2.8) as figure:
    axes, width = figure.subplots(), 0.8 / len(counts)
    for number, seeds in enumerate(counts):
        places = [place + width * (number + 0.5) - 0.4 for place in range(len(workloads))]
        ratios = [ratio(cases[workload, seeds], *PEERS) for workload in workloads]
        axes.bar_label(axes.bar(places, ratios, width, label=f"{seeds} seed{'s' * (seeds > 1)}"), fmt="%.1fx")
    axes.axhline(1, color="black", lw=1, label="the faster peer")
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set(ylabel="jaxdqn's speed", title="Equal work on two CPU cores")
    axes.margins(y=0.15)
    axes.grid(False, axis="x")
    figure.legend(loc="outside right upper", frameon=False)

print(table(HEADER, [cells(cases[workload, seeds]) for workload in workloads for seeds in counts]))
