"""The tables of docs/gpu.md, from the results that `scripts/gpu-checks` saved."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tables import table, with_text

RESULTS = Path(__file__).resolve().parent / "results/gpu"
PAGE = Path(__file__).resolve().parents[1] / "docs/gpu.md"
Rows = list[dict[str, Any]]


def speeds(rows: Rows) -> str:
    lines = []
    for case, found in itertools.groupby(rows, lambda row: (row["workload"], row["seeds"], row["precision"])):
        speed = {row["contender"]: row["updates_per_second"] for row in found}
        ours, peers = (
            [speed[name] for name in side if name in speed] for side in (("jaxdqn", "fused"), ("plain", "rejax"))
        )
        cells = [f"{speed[name]:,.0f}" if name in speed else "-" for name in ("jaxdqn", "fused", "plain", "rejax")]
        lines.append([*case, *cells, f"**{max(ours) / max(peers):.2f}**" if ours and peers else "-"])
    return table(
        "Workload; Seeds; Precision; jaxdqn updates/s; with `fused`; plain; rejax; Our faster over theirs", lines
    )


def atari(rows: Rows) -> str:
    def line(row: dict[str, Any]) -> list[str]:
        whole, emulators, learner = (row[f"{part}_steps_per_second"] for part in ("env", "emulator", "learner"))
        return [row["precision"], *(f"{x:,.0f}" for x in (whole, emulators, learner)), f"**{whole / emulators:.0%}**"]

    return table("Precision; Steps/s; Emulators alone; Learner alone; Share of the emulators'", list(map(line, rows)))


def race(rows: Rows) -> str:
    shown = rows[:: -max(1, len(rows) // 5)][::-1]
    lines = [[f"{row['seconds']:.0f}", f"{row['env_steps']:,}", f"{row['score']:.1f}", row["games"]] for row in shown]
    return table("Seconds since the command; Steps; Training score; Games in that mean", lines)


def learning(rows: Rows) -> str:
    def line(row: dict[str, Any]) -> list[Any]:
        times = [f"{row[name]:.1f}" for name in ("train_seconds", "compile_seconds", "seconds")]
        check = f"{row['error']:.2%} off, {row['speedup']:.1f}x as fast" if "error" in row else ""
        return [row["way"], row["seeds"], f"{row['won']:.1%} ({row['won_error']:.1%})", *times, check]

    header = "Way; Seeds; Boards won (standard error); Training, s; Compiling, s; In all, s; One update against XLA's"
    return table(header, list(map(line, rows)))


def memory(rows: Rows) -> str:
    row = rows[-1]
    sizes = [f"{row[name] / 1e9:.1f}" if row[name] else "-" for name in ("state", "estimate", "peak")]
    line = [
        row["seeds"],
        row["waves"],
        *sizes,
        f"{row['save_seconds']:.0f}",
        "yes" if row["resumed"] else "not reached",
    ]
    return table("Seeds; Waves; A wave's state, GB; Estimate, GB; Peak, GB; Saving, s; Resumed", [line])


SECTIONS: dict[str, tuple[str, Callable[[Rows], str]]] = {
    "book": ("The book's recipe against the peers", speeds),
    "gymnax": ("CartPole and MinAtar against the peers", speeds),
    "atari": ("Atari's loop", atari),
    "breakout": ("Breakout against the clock", race),
    "learning": ("Learning the book's recipe", learning),
    "memory": ("A wave that fills the card", memory),
}


def markdown(results: Path) -> str:
    sections, missing = [], []
    for name, (title, draw) in SECTIONS.items():
        if not (results / f"{name}.json").exists():
            missing.append(f"`{name}`")
            continue
        record = json.loads((results / f"{name}.json").read_text())
        cut = "" if record["complete"] else " It did not run to its end."
        sections.append(
            f"### {title}\n\n`scripts/gpu-checks {name}` on {record['machine']}.{cut}\n\n{draw(record['rows'])}\n"
        )
    return "\n".join([*sections, *([f"**Not measured:** {', '.join(missing)}.\n"] if missing else [])])


def write_docs(results: Path) -> None:
    PAGE.write_text(with_text(PAGE, "scripts/gpu-checks", markdown(results)))
