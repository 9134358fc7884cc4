"""Turns observed values into the shortest distribution that describes them."""

from collections import Counter
from collections.abc import Sequence
from math import gcd, sqrt

import numpy as np

from flowsim.client.codec import Json
from flowsim.timing.chance import quantile

_SAMPLES = 40
_SHARES = np.linspace(0.025, 0.975, 39)
_NEARLY_FIXED = 0.05  # standard deviation over mean
_CLOSE_ENOUGH = 0.04  # a share of the mean


def fit_times(values: Sequence[float], weights: Sequence[float] | None = None) -> int | Json:
    """Fits a fixed time, a named distribution or samples to the values, keeping their mean."""
    times, masses = _sorted(values, weights)
    mean = float(times @ masses)
    stddev = sqrt(float((times - mean) ** 2 @ masses))
    if stddev <= max(_NEARLY_FIXED * mean, 1) or round(mean) == 0:
        return round(mean)
    moments, half = {"mean": round(mean), "stddev": round(stddev)}, stddev * sqrt(3)
    named: list[Json] = [{"distribution": "exponential", "mean": round(mean)}]
    named += [{"distribution": "lognormal", **moments}]
    if half <= mean:
        named += [{"distribution": "uniform", "min": round(mean - half), "max": round(mean + half)}]
    if 3 * stddev < mean:
        named += [{"distribution": "normal", **moments}]
    ranks = np.cumsum(masses) - masses / 2
    observed = np.interp(_SHARES, ranks, times)
    best, quantiles = min(
        ((each, np.array([quantile(each, share) for share in _SHARES])) for each in named),
        key=lambda pair: np.abs(pair[1] - observed).mean(),
    )
    # A small sample differs from the distribution that it came from, in its values and its ranks.
    chance = 1.3 / sqrt(len(times))
    is_close = np.abs(quantiles - observed).mean() <= max(_CLOSE_ENOUGH * mean, chance * stddev)
    # A few very long values make that test easy to pass, so the usual ones must fit too.
    low, high = (np.interp(0.5 + side * chance, ranks, times) for side in (-1, 1))
    has_the_median = 0.9 * low <= quantile(best, 0.5) <= 1.1 * high
    return best if is_close and has_the_median else _samples(times, masses)


def fit_counts(values: Sequence[int]) -> int | Json:
    return values[0] if len(set(values)) == 1 else _samples(*_sorted(values, None))


def _sorted(
    values: Sequence[float], weights: Sequence[float] | None
) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(values)
    masses = np.ones(len(values)) if weights is None else np.asarray(weights, float)[order]
    return np.asarray(values, float)[order], masses / masses.sum()


def _samples(values: np.ndarray, masses: np.ndarray) -> int | Json:
    """Summarises the values as the mean of each fortieth, so a rare large one keeps its weight."""
    slices = min(_SAMPLES, len(values))
    shares, totals = np.cumsum([0, *masses]), np.cumsum([0, *(values * masses)])
    # Rounding the running total keeps the errors from adding up.
    running = np.round(np.interp(np.linspace(0, 1, slices + 1), shares, totals) * slices)
    counts = Counter(sorted(int(mean) for mean in np.diff(running)))
    if len(counts) == 1:
        return next(iter(counts))
    common = gcd(*counts.values())
    samples = [value for value, count in counts.items() for _ in range(count // common)]
    return {"distribution": "samples", "values": samples}
