"""Estimates over seeds, each with a 95% confidence interval.

Runs are independent, but the flows of one run are not, since they share its workers. So they
count as fewer flows: as many as would give the spread that is seen between runs.
"""

from collections.abc import Sequence
from math import nan
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    value: float = nan
    low: float = nan
    high: float = nan


def mean(values: Sequence[float | None]) -> Estimate:
    """With Student's interval."""
    known = np.array([value for value in values if value is not None], dtype=float)
    if len(known) < 2:
        return Estimate(*known)
    centre = float(known.mean())
    reach = float(stats.t.interval(CONFIDENCE, len(known) - 1)[1] * stats.sem(known))
    return Estimate(centre, max(centre - reach, 0), centre + reach)


def share(hits: Sequence[int], totals: Sequence[int]) -> Estimate:
    """Of all runs' flows together, with Wilson's interval."""
    if not sum(totals):
        return Estimate()
    value, size = sum(hits) / sum(totals), _effective_size(hits, totals)
    if len(totals) < 2:
        return Estimate(value)
    test = stats.binomtest(round(value * size), size)
    low, high = test.proportion_ci(CONFIDENCE, "wilson")
    return Estimate(value, min(float(low), value), max(float(high), value))


def percentile(runs: Sequence[Sequence[int]], part: float) -> Estimate:
    """Of all runs' values together, between order statistics. Too few give no bound."""
    pooled = np.sort([value for run in runs for value in run])
    if not len(pooled):
        return Estimate()

    def at(rank: float) -> float:
        return float(np.quantile(pooled, rank, method="inverted_cdf")) if 0 < rank <= 1 else nan

    value = at(part)
    if len(runs) < 2:
        return Estimate(value)
    below = [int(np.count_nonzero(np.asarray(run) <= value)) for run in runs]
    size = _effective_size(below, list(map(len, runs)))
    low, high = stats.binom.interval(CONFIDENCE, size, part)
    return Estimate(value, at(float(low) / size), at(float(high + 1) / size))


def _effective_size(hits: Sequence[int], totals: Sequence[int]) -> int:
    count, flows = len(totals), sum(totals)
    value = sum(hits) / flows
    spread = float(np.sum((np.array(hits) - value * np.array(totals)) ** 2))
    if count < 2 or spread < 1e-9:
        return flows
    variance = spread * count / (count - 1) / flows**2
    # Few runs tell their spread only roughly.
    doubt = (stats.t.interval(CONFIDENCE, count - 1)[1] / stats.norm.interval(CONFIDENCE)[1]) ** 2
    return round(float(min(flows, max(value * (1 - value) / variance / doubt, min(count, flows)))))
