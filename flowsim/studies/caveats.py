"""What a study says under its answer about how far that can be trusted."""

from flowsim.support.flat import Json
from flowsim.support.markup import clipped

WHAT_INTERVALS_COVER = (
    "Intervals cover only the chance from seed to seed, and not any error in the scenario itself."
)


def caveats_of(scenario: Json | None) -> list[str]:
    """A scenario's `caveats`, safe to print. A fitted model says there where it does not fit."""
    return [clipped(caveat, 2000) for caveat in (scenario or {}).get("caveats", ())]
