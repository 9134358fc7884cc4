"""Random draws.

A draw is a hash of the seed and of what it is for. No draw depends on any other, so
changing one part of a scenario leaves the rest as it was.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from hashlib import blake2b
from math import exp, log, log1p, sqrt
from statistics import NormalDist
from typing import Any, Final

_NORMAL: Final = NormalDist()

# The seed for a Simulation that is made without one. A study sets it around a user's builder.
DEFAULT_SEED = ContextVar("DEFAULT_SEED", default=0)


def draw(seed: int, purpose: str) -> float:
    """A number strictly between 0 and 1."""
    digest = blake2b(f"{seed}\n{purpose}".encode(), digest_size=6).digest()
    return (int.from_bytes(digest) + 0.5) / 2**48


def draw_for_start(seed: int, job_key: str, start: int, purpose: str) -> float:
    """A draw that belongs to one start of one job."""
    return draw(seed, f"{purpose}\n{start}\n{job_key}")


def quantile(distribution: Mapping[str, Any], share: float) -> int:
    """The time below which this share of a validated distribution's draws lie."""
    kind: str = distribution["distribution"]
    if kind == "fixed":
        time = distribution["value"]
    elif kind == "uniform":
        time = distribution["min"] + share * (distribution["max"] - distribution["min"])
    elif kind == "exponential":
        time = -distribution["mean"] * log(1 - share)
    elif kind == "normal":
        time = max(0, distribution["mean"] + distribution["stddev"] * _NORMAL.inv_cdf(share))
    elif kind == "lognormal":
        variance = log1p((distribution["stddev"] / distribution["mean"]) ** 2)
        time = distribution["mean"] * exp(sqrt(variance) * _NORMAL.inv_cdf(share) - variance / 2)
    else:
        time = distribution["values"][int(share * len(distribution["values"]))]
    return round(float(time))
