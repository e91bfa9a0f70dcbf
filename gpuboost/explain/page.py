"""A page of facts, as text or as HTML. All that it shows passes through `printable`, and in HTML is escaped too."""

import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

PAGE_WIDTH = 100
HEADING_WIDTH = 14
LONGEST_NAME = 32
LONGEST_ENTRY = 600
ELLIPSIS = "..."  # The page's own text is ASCII, which every terminal can print.

CELL_STYLE = "text-align: left; vertical-align: top; padding: 0.15em 1em 0.15em 0"
# Notebooks read text between dollar signs as mathematics, except within elements of these classes.
NO_MATHEMATICS = "tex2jax_ignore mathjax_ignore"


class Table(NamedTuple):
    rows: Sequence[Sequence[str]]


class Entry(NamedTuple):
    heading: str
    content: str | Table


def printable(text: str) -> str:
    r"""The text with escapes such as \x1b in place of control characters, and of others that cannot be seen."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def shorten(text: str, length: int) -> str:
    """Too long a text loses its middle, since names tend to differ at their ends."""
    if len(text) <= length:
        return text
    n_kept = (length - len(ELLIPSIS)) // 2
    return text[:n_kept] + ELLIPSIS + text[-n_kept:]


def short_name(value: object, length: int = LONGEST_NAME) -> str:
    """A user's name or label, fit for a list or a table. It is cut first, so that a huge one costs nothing."""
    return shorten(printable(shorten(str(value), length)), length)


def shown(text: str) -> str:
    return shorten(printable(text), LONGEST_ENTRY)


def text_lines(content: str | Table) -> list[str]:
    if isinstance(content, str):
        return textwrap.wrap(shown(content), PAGE_WIDTH - HEADING_WIDTH, break_on_hyphens=False)
    rows = [list(map(shown, row)) for row in content.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def escape(text: str) -> str:
    # JupyterLab ignores those classes, but it does not pair dollar signs that are in different elements.
    return html.escape(shown(text)).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def html_cell(content: str | Table) -> str:
    if isinstance(content, str):
        return f'<td style="{CELL_STYLE}">{escape(content)}</td>'
    rows = "".join(f"<tr>{''.join(map(html_cell, row))}</tr>" for row in content.rows)
    return f'<td style="{CELL_STYLE}"><table style="margin: 0">{rows}</table></td>'


@dataclass(frozen=True, repr=False)
class Summary:
    """One page on a fitted model. `print` and `repr` give it as text, and a notebook shows it as HTML."""

    title: str
    entries: tuple[Entry, ...]

    def __repr__(self) -> str:
        title = shown(self.title)
        lines = [title, "=" * len(title)]
        for heading, content in self.entries:
            for number, line in enumerate(text_lines(content)):
                lines.append((heading if number == 0 else "").ljust(HEADING_WIDTH) + line)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = [
            f'<tr><th style="{CELL_STYLE}">{escape(heading)}</th>{html_cell(content)}</tr>'
            for heading, content in self.entries
        ]
        title = f"<p><strong>{escape(self.title)}</strong></p>"
        return "\n".join([f'<div class="{NO_MATHEMATICS}">', title, "<table>", *rows, "</table>", "</div>"])
