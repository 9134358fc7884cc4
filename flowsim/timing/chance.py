"""Random draws and durations.

A draw is a hash of the seed and of what it is for. No draw depends on any other, so
changing one part of a scenario leaves the rest as it was.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from hashlib import blake2b
from math import exp, log, log1p, sqrt
from statistics import NormalDist
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field
from typing_extensions import TypedDict

from flowsim.times import PositiveTime, Time
from flowsim.validation import closed, one_of, suggest

_NORMAL = NormalDist()

# The seed of a Simulation that is given none. A study sets it while a user's function builds one.
DEFAULT_SEED = ContextVar("DEFAULT_SEED", default=0)


def draw(seed: int, purpose: str) -> float:
    """A number strictly between 0 and 1."""
    digest = blake2b(f"{seed}\n{purpose}".encode(), digest_size=6).digest()
    return (int.from_bytes(digest) + 0.5) / 2**48


def draw_for_start(seed: int, job_key: str, start: int, purpose: str) -> float:
    return draw(seed, f"{purpose}\n{start}\n{job_key}")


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


def quantile(distribution: Mapping[str, Any], share: float) -> int:
    """The time below which this share of a validated distribution's draws lie."""
    match distribution:
        case {"distribution": "fixed", "value": time}:
            pass
        case {"distribution": "uniform", "min": low, "max": high}:
            time = low + share * (high - low)
        case {"distribution": "exponential", "mean": mean}:
            time = -mean * log(1 - share)
        case {"distribution": "normal", "mean": mean, "stddev": stddev}:
            time = max(0, mean + stddev * _NORMAL.inv_cdf(share))
        case {"distribution": "lognormal", "mean": mean, "stddev": stddev}:
            variance = log1p((stddev / mean) ** 2)
            time = mean * exp(sqrt(variance) * _NORMAL.inv_cdf(share) - variance / 2)
        case _:
            time = distribution["values"][int(share * len(distribution["values"]))]
    return round(float(time))
