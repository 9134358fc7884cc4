"""A number of copies, which may be drawn from a distribution."""

from collections.abc import Mapping
from statistics import NormalDist, fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from flowsim.client.options import Count, PositiveCount
from flowsim.client.tree_validation import MAX_JOBS
from flowsim.support.validation import closed
from flowsim.timing.chance import quantile
from flowsim.timing.durations import plain_or_drawn

_Mean = Annotated[float, Field(gt=0, le=MAX_JOBS)]
_Count = Annotated[Count, Field(le=MAX_JOBS)]


@closed
class FixedCount(TypedDict):
    distribution: Literal["fixed"]
    value: _Count


@closed
class UniformCount(TypedDict):
    """Each whole number from `min` to `max` is equally likely."""

    distribution: Literal["uniform"]
    min: _Count
    max: _Count


@closed
class ExponentialCount(TypedDict):
    distribution: Literal["exponential"]
    mean: _Mean


@closed
class NormalCount(TypedDict):
    distribution: Literal["normal", "lognormal"]
    mean: _Mean
    stddev: Annotated[float, Field(ge=0, le=MAX_JOBS)]


@closed
class SampledCount(TypedDict):
    distribution: Literal["samples"]
    values: Annotated[list[_Count], Field(min_length=1)]


if TYPE_CHECKING:
    Copies = int | FixedCount | UniformCount | ExponentialCount | NormalCount | SampledCount
else:
    Copies = plain_or_drawn(
        PositiveCount, FixedCount, UniformCount, ExponentialCount, NormalCount, SampledCount
    )


def drawn_count(distribution: Mapping[str, Any], share: float) -> int:
    """The count for a uniform draw between 0 and 1."""
    if distribution["distribution"] == "uniform":  # rounding would halve the chance of each end
        low, high = distribution["min"], distribution["max"]
        return int(low + share * (high - low + 1))
    return quantile(distribution, share)


def mean_of(value: Any) -> float:
    """The mean of a validated count or duration, before rounding."""
    match value:
        case int():
            return value
        case {"distribution": "uniform", "min": low, "max": high}:
            return float(low + high) / 2
        case {"distribution": "samples", "values": values}:
            return fmean(values)
        case {"distribution": "normal", "mean": mean, "stddev": stddev} if stddev:
            unit = NormalDist()  # a negative draw becomes 0
            return float(mean * unit.cdf(mean / stddev) + stddev * unit.pdf(mean / stddev))
    return float(value.get("mean", value.get("value")))
