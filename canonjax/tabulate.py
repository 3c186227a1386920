"""Small tables for people to read, as text and as HTML."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple


class Table(NamedTuple):
    """The first column holds names. Without a header the table is a list of facts, set flush left."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in [self.header, *self.rows] if row]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        align = [str.ljust, *[str.rjust if self.header else str.ljust] * len(widths)]
        lines = ["  " + "  ".join(align[j](cell, widths[j]) for j, cell in enumerate(row)) for row in rows]
        return "\n".join(line.rstrip() for line in [printable(self.title), *lines, printable(self.note)] if line)

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            sides = ["left", *["right" if self.header else "left"] * len(cells)]
            cells = [f'<{tag} style="text-align:{sides[j]}">{escape(cell)}</{tag}>' for j, cell in enumerate(cells)]
            return f"<tr>{''.join(cells)}</tr>" if cells else ""

        body = "\n".join(row(cells, "td") for cells in self.rows)
        parts = [
            f"<h4>{escape(self.title)}</h4>" if self.title else "",
            f"<table><thead>{row(self.header, 'th')}</thead><tbody>\n{body}\n</tbody></table>" if body else "",
            f"<p>{escape(self.note)}</p>" if self.note else "",
        ]
        # The classes keep a notebook from reading what lies between dollar signs as mathematics.
        return f'<section class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</section>'


def as_text(tables: Sequence[Table]) -> str:
    return "\n\n".join(table.text() for table in tables)


def as_html(tables: Sequence[Table]) -> str:
    return "\n".join(table.html() for table in tables)


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in text)


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
