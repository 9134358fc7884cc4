"""How a study's answer is shown, with the caveats that say how far it can be trusted."""

from collections.abc import Sequence

from flowsim.support.flat import Json
from flowsim.support.markup import clipped, html_block, html_table, html_text, text_table

# The heading, and the rows.
Table = tuple[Sequence[str], Sequence[Sequence[str]]]

WHAT_INTERVALS_COVER = (
    "Intervals cover only the chance from seed to seed, and not any error in the scenario itself."
)


class Answer:
    """Shows itself as a table and then some paragraphs, in a terminal or in a notebook."""

    def _shown(self) -> tuple[Table | None, Sequence[str]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(*self._shown())

    def _repr_html_(self) -> str:
        table, paragraphs = self._shown()
        return html_block(
            html_table(*table) if table else "", *(html_text("p", each) for each in paragraphs)
        )


def as_text(table: Table | None, paragraphs: Sequence[str]) -> str:
    return "\n\n".join([text_table(*table), *paragraphs] if table else paragraphs)


def caveats_of(scenario: Json | None) -> list[str]:
    """A scenario's `caveats`, safe to print. A fitted model says there where it does not fit."""
    return [clipped(caveat, 2000) for caveat in (scenario or {}).get("caveats", ())]
