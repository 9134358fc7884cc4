"""How a time, or a distribution of times, is written."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field
from typing_extensions import TypedDict

from flowsim.support.times import PositiveTime, Time
from flowsim.support.validation import closed, one_of, suggest


@closed
class Fixed(TypedDict):
    distribution: Literal["fixed"]
    value: Time


@closed
class Uniform(TypedDict):
    distribution: Literal["uniform"]
    min: Time
    max: Time


@closed
class Exponential(TypedDict):
    distribution: Literal["exponential"]
    mean: Time


@closed
class Normal(TypedDict):
    """`mean` and `stddev` are those of the durations, for the lognormal too."""

    distribution: Literal["normal", "lognormal"]
    mean: PositiveTime
    stddev: Time


@closed
class Samples(TypedDict):
    distribution: Literal["samples"]
    values: Annotated[list[Time], Field(min_length=1)]


def _ordered(uniform: Mapping[str, int]) -> Mapping[str, int]:
    if uniform["min"] > uniform["max"]:
        raise ValueError("min must not be greater than max")
    return uniform


def plain_or_drawn(
    plain: Any, fixed: Any, uniform: Any, exponential: Any, normal: Any, samples: Any
) -> Any:
    """The type of a value that is either given as it is, or as one of these distributions."""
    distributions = {
        "fixed": fixed,
        "uniform": Annotated[uniform, AfterValidator(_ordered)],
        "exponential": exponential,
        "normal": normal,
        "lognormal": normal,
        "samples": samples,
    }

    def variant(value: object) -> str:
        if not isinstance(value, dict):
            return "plain"
        name = str(value.get("distribution"))
        if name not in distributions:
            raise ValueError(f"name a known `distribution`. {suggest(name, distributions)}")
        return name

    return one_of(variant, plain=plain, **distributions)


if TYPE_CHECKING:
    Duration = Time | Fixed | Uniform | Exponential | Normal | Samples
else:
    Duration = plain_or_drawn(Time, Fixed, Uniform, Exponential, Normal, Samples)
