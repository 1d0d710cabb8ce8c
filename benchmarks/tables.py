"""Markdown tables, which may be printed a row at a time as their figures come in, and written into the docs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any


def table_row(cells: Iterable[Any]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header: str, rows: Iterable[Iterable[Any]] = ()) -> str:
    """`header` has semicolons between its names."""
    names = header.split("; ")
    return "\n".join(map(table_row, [names, ["---"] * len(names), *rows]))


def with_text(page: Path, writer: str, text: str) -> str:
    """The page, with `text` between the comments that say that `writer` writes there."""
    start, end = f"<!-- Written by {writer} -->\n", "<!-- End of what it writes -->\n"
    before, rest = page.read_text().split(start)
    return f"{before}{start}\n{text}\n{end}{rest.split(end, 1)[1]}"
