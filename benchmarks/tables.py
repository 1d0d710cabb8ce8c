"""Markdown tables, which may be printed a row at a time as their figures come in."""

from collections.abc import Iterable
from typing import Any


def table_row(cells: Iterable[Any]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header: str, rows: Iterable[Iterable[Any]] = ()) -> str:
    """`header` has semicolons between its names."""
    names = header.split("; ")
    return "\n".join(map(table_row, [names, ["---"] * len(names), *rows]))
