"""Showing the tables and confusion matrices of a `metrics.json`."""

import re
from collections.abc import Mapping
from typing import Any

from engines.eval_func import Table

_CONSOLE_ROWS = 40
MOST_ROWS, MOST_CLASSES = 500, 60  # on a page


def as_table(value: Any) -> Table | None:
    match value:
        case {"columns": columns, "rows": rows}:
            return Table(columns, rows)
        case {"classes": classes, "matrix": matrix}:
            return Table(
                ["truth \\ predicted", *classes], [[name, *row] for name, row in zip(classes, matrix, strict=False)]
            )
    return None


def format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}"
    return "-" if value is None else str(value)


def markdown_text(text: str) -> str:
    """Names and captions stay text: no tags, links, emphasis or table cells come out of them."""
    text = text.encode(errors="backslashreplace").decode()  # a file name that is not UTF-8
    return re.sub(r"[&<>\[\]|*`\\\n]", lambda found: f"&#{ord(found[0])};", text)


def markdown_table(table: Table) -> str:
    """The top left of it, where the whole would stall a browser."""
    rows = [table.columns, ["---"] * len(table.columns), *table.rows[:MOST_ROWS]]
    lines = [" | ".join(markdown_text(format_cell(cell)) for cell in row[: MOST_CLASSES + 1]) for row in rows]
    is_cut = len(table.rows) > MOST_ROWS or len(table.columns) > MOST_CLASSES + 1
    return "\n".join(f"| {line} |" for line in lines) + "\n\nThe rest is in metrics.json." * is_cut


def headline(metrics: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {format_cell(value)}" for key, value in metrics.items() if isinstance(value, int | float))


def console_tables(metrics: Mapping[str, Any]) -> list[str]:
    """The tables short enough to read there; matrices are left to the report."""
    texts = []
    for key, value in metrics.items():
        table = as_table(value)
        if table and "rows" in value and len(table.rows) <= _CONSOLE_ROWS:
            cells = [[format_cell(cell) for cell in row] for row in [table.columns, *table.rows]]
            widths = [max(map(len, column)) for column in zip(*cells, strict=False)]
            lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
            texts.append("\n  ".join([f"{key}:", *lines]))
    return texts
