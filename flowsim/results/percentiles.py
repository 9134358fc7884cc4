"""The one definition of a percentile that tables, sweeps and `expect` use."""

from collections.abc import Sequence
from math import ceil, nan
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


def percentile(ordered: "Sequence[float] | NDArray[Any]", share: float) -> float:
    """The least of these sorted values that at least this share of them do not exceed."""
    if not len(ordered):
        return nan
    # Rounding keeps 0.07 * 100, which is just over 7 as a float, from becoming 8.
    return ordered[max(ceil(round(share * len(ordered), 6)), 1) - 1]
