"""Keeps users' text as text in terminals and in HTML."""

from collections.abc import Iterable, Sequence
from html import escape

from flowsim.support.passwords import without_passwords

# Spaces and joiners that ordinary names have, but that Python counts as unprintable.
_HARMLESS = "\u00a0\u3000\u200c\u200d"


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise steer a terminal."""
    return "".join(c if c.isprintable() or c in _HARMLESS else ascii(c)[1:-1] for c in text)


def clipped(text: str, width: int = 100) -> str:
    """Make text printable, hide its passwords, and cut off its end to fit the width."""
    text = without_passwords(text)  # first, since a URL that is cut short is not recognised
    return printable(text if len(text) <= width else text[: width - 1] + "…")


def shortened(name: str, width: int) -> str:
    """Shorten a name by cutting out its middle, since long names often differ at the end."""
    name = without_passwords(name)
    if len(name) <= width:
        return printable(name)
    tail = (width - 1) // 2
    return printable(f"{name[: width - 1 - tail]}…{name[-tail:]}")


def text_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (heading, *rows)]
    return "\n".join(lines)


def html_block(*parts: str) -> str:
    """Wrap HTML so that a notebook does not typeset text between dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def html_text(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def html_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        start = f'<{tag} style="text-align:left">'
        return "".join(f"{start}{escape(clipped(str(cell), 300))}</{tag}>" for cell in cells)

    lines = [line("td", row) for row in rows]
    if heading:
        lines.insert(0, line("th", heading))
    return f"<table>{''.join(f'<tr>{each}</tr>' for each in lines)}</table>"
