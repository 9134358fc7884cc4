"""Estimates over seeds, each with a 95% confidence interval.

Runs are independent, but the flows of one run are not, and a kind of run that is rare may be in
none of the seeds. So every bound assumes one more run that is as extreme as a run can be, and takes
a quantile of the mean under random weights. This is the bound of Learned-Miller and
Thomas ("A New Confidence Interval for the Mean of a Bounded Random Variable"). It assumes no
distribution, and for runs that are all or nothing it is the Clopper-Pearson interval.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from math import isnan, nan, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from flowsim.results import percentiles
from flowsim.results.spans import Array

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float = nan
    low: float = nan
    high: float = nan


def mean(values: Sequence[float], most: float | None = None, is_smooth: bool = False) -> Estimate:
    """Estimates the mean of a figure that lies between 0 and `most`.

    Without a known limit there is no upper bound, since a run that was not seen could be of any
    size. But `is_smooth` says that runs differ only by degrees, and limits are then guessed.
    """
    known = np.array([value for value in values if not isnan(value)], dtype=float)
    if len(known) < 2:
        return Estimate(*known.tolist())
    centre, lowest, highest = float(known.mean()), float(known.min()), float(known.max())
    least = 0.0
    if most is None and is_smooth and lowest < highest:
        # Few runs show little of the spread. The factor is chosen by simulation, to give 95%
        # for normal and exponential values, and for lognormal ones up to a sigma of 1.
        reach = (highest - lowest) * (4 + 50 / len(known)) / len(known)
        least, most = max(lowest - reach, 0), highest + reach * highest / centre
    high = nan if most is None else _upper_bound(known, most)
    return Estimate(centre, 0 - _upper_bound(-known, -least), high)


def share(hits: Sequence[int], totals: Sequence[int], excess: float = 0) -> Estimate:
    """Estimates `sum(hits) / sum(totals)`, where each run gives one number of both.

    A run that was not seen may have `excess` more flows than the largest that was.
    """
    if not sum(totals):
        return Estimate()
    if len(totals) < 2:
        return Estimate(hits[0] / totals[0])
    some, sizes = np.array(hits), np.array(totals)
    low = 1.0 - _highest_share(sizes - some, sizes, excess)
    high = _highest_share(some, sizes, excess)
    value = sum(hits) / sum(totals)
    return Estimate(value, min(low, value), max(high, value))


def percentile(
    runs: Sequence[Sequence[int]], parts: Sequence[float], excess: float = 0
) -> list[Estimate]:
    """Estimates each percentile in `parts`, of all runs' values pooled. Few runs give no bound.

    A value is in the interval if `part` is in the interval of the share that lies below it.
    """
    sizes = np.array([len(run) for run in runs])
    if not sizes.sum():
        return [Estimate()] * len(parts)
    pooled = np.concatenate(runs)
    order = np.argsort(pooled)
    pooled, owners = pooled[order], np.repeat(np.arange(len(runs)), sizes)[order]
    # How many values are at or below each distinct one, after 0 for a value below them all.
    counts = [0, *(np.flatnonzero(np.diff(pooled)) + 1).tolist(), len(pooled)]

    def first_value(reaches: Callable[[Array], bool]) -> float:
        def test(count: int) -> bool:
            return reaches(np.bincount(owners[:count], minlength=len(runs)))

        if len(runs) < 2 or test(0) or not test(len(pooled)):
            return nan
        return float(pooled[counts[bisect_left(counts, True, 1, key=test)] - 1])

    def estimate(part: float) -> Estimate:
        return Estimate(
            float(percentiles.percentile(pooled, part)),
            first_value(lambda below: _highest_share(below, sizes, excess) >= part),
            first_value(lambda below: 1 - _highest_share(sizes - below, sizes, excess) >= part),
        )

    return list(map(estimate, parts))


def _highest_share(hits: Array, totals: Array, excess: float) -> float:
    """The upper bound of a share. Each run is weighted by its size."""
    flows = totals.sum()
    overall = hits.sum() / flows
    scale = len(totals) / flows
    most = overall + (1 - overall) * (totals.max() + excess) * scale
    return min(_upper_bound(overall + (hits - overall * totals) * scale, float(most)), 1.0)


def _upper_bound(values: Array, most: float) -> float:
    """The upper bound of the mean of `values`, with one more value at `most`.

    The randomly weighted mean is approximated by the beta distribution of equal mean and variance.
    """
    count, least = len(values) + 1, min(float(values.min()), most)
    if (width := max(float(values.max()), most) - least) < 1e-12:
        return most
    scaled, extra = (values - least) / width, (most - least) / width
    centre = (float(scaled.sum()) + extra) / count
    variance = ((float(scaled @ scaled) + extra**2) / count - centre**2) / (count + 1)
    size = centre * (1 - centre) / variance - 1
    return least + width * _beta_quantile(centre * size, (1 - centre) * size)


def _beta_quantile(a: float, b: float) -> float:
    """The 97.5% quantile of Beta(a, b), for a, b >= 1, by Paulson's approximation."""
    p, q = 1 / (9 * a), 1 / (9 * b)
    spread = _Z * sqrt(p * (1 - q) ** 2 + q * (1 - p) ** 2 - p * q * _Z**2)
    ratio = (((1 - p) * (1 - q) + spread) / ((1 - q) ** 2 - q * _Z**2)) ** 3
    return a * ratio / (a * ratio + b)
