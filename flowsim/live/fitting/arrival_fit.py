"""Fits when one kind of flow is added: at random, at a steady beat, or in batches."""

from collections.abc import Sequence
from itertools import pairwise
from math import log

import numpy as np

from flowsim.client.codec import Json
from flowsim.live.fitting.distributions import fit_counts, fit_times
from flowsim.support.times import UNITS, milliseconds

_MOST_STEPS = 24
_MOST_BINS = 300
_BIN_WIDTHS = [UNITS[unit] * n for unit in "smhd" for n in (1, 2, 5, 10, 15, 30)]
_LONGEST_GAP_IN_A_BATCH = 20
# Arrivals count as batches if this share of the gaps is far too short for chance.
_BATCHED = 0.2
# Arrivals count as regular if neighbouring gaps differ by less than this. Random ones score 1.
_REGULAR = 0.5
_LEAST_GAPS = 8


def fit_arrivals(
    times: Sequence[int], older: Sequence[tuple[int, float]], covered_from: int, span: int
) -> Json:
    """Fits a stream that lasts for `span` to arrival times, which begin at `covered_from`.

    `older` has times and counts for an earlier stretch, whose jobs were too many to read.
    """
    starts, sizes = _batches(times, span - covered_from)
    if not older and _is_regular(np.diff(starts), is_batched=max(sizes) > 1):
        stream = _regular(starts, covered_from, span)
    else:
        mean_size = len(times) / len(starts)
        counted = [*((time, 1.0) for time in starts), *((t, n / mean_size) for t, n in older)]
        stream = {"rate": _rates(counted, covered_from, span), "for": written(span)}
    return stream | ({"batch": fit_counts(sizes)} if max(sizes) > 1 else {})


def mean_arrivals(times: Sequence[int], span: int) -> Json:
    """Fits a stream of one rate that lasts for `span`. Times before its start are negative."""
    starts, sizes = _batches(times, span - times[0])
    stream: Json = {"rate": _rate(len(starts) / (span - times[0])), "for": written(span)}
    return stream | ({"batch": fit_counts(sizes)} if max(sizes) > 1 else {})


def repeated(stream: Json, span: int, times: int) -> Json:
    """A fitted stream, which lasts for `span`, made to last that many times as long."""
    period = {"period": written(span)} if isinstance(stream.get("rate"), dict) else {}
    return stream | period | {"for": written(milliseconds(stream["for"]) + (times - 1) * span)}


def without_the_first(span: int, stream: Json) -> Json:
    """Cuts `span` off the start of a fitted stream."""
    start = milliseconds(stream.get("at", 0)) - span
    rest = stream | {"at": max(start, 0), "for": milliseconds(stream["for"]) + min(start, 0)}
    if rest["for"] <= 0:  # it has ended by then
        return {"rate": 0, "for": 1}
    if isinstance(steps := stream.get("rate"), dict):
        rest["rate"] = {written(max(milliseconds(at) - span, 0)): steps[at] for at in steps}
    return rest


def written(span: int) -> str:
    """A time in the largest unit that it is a whole number of."""
    unit = next(unit for unit, size in UNITS.items() if span % size == 0)
    return f"{span // UNITS[unit]}{unit}" if span else "0s"


def _batches(times: Sequence[int], span: int) -> tuple[list[int], list[int]]:
    """The start and the size of each batch. Without batches, each flow is its own."""
    shortest = min(_LONGEST_GAP_IN_A_BATCH, span / len(times) / 20)
    is_joined = np.diff(times) <= shortest
    if is_joined.sum() <= _BATCHED * len(times):
        return list(times), [1] * len(times)
    firsts = [0, *(np.flatnonzero(~is_joined) + 1)]
    return [times[at] for at in firsts], np.diff([*firsts, len(times)]).tolist()


def _is_regular(gaps: np.ndarray, is_batched: bool) -> bool:
    if len(gaps) < _LEAST_GAPS:  # such as a nightly import
        return is_batched and (len(gaps) == 0 or gaps.std() <= 0.05 * gaps.mean())
    # Only neighbours are compared, so a beat that changes over the day is still regular.
    sums = np.maximum(gaps[1:] + gaps[:-1], 1)
    return bool(3 * np.mean((np.diff(gaps) / sums) ** 2) < _REGULAR)


def _regular(starts: Sequence[int], covered_from: int, span: int) -> Json:
    gaps = np.diff(starts).tolist() or [max(span - covered_from, 1)]
    gap = max(round(sum(gaps) / len(gaps)), 1)
    first = starts[0] % gap if covered_from else starts[0]
    stream = {"every": fit_times(gaps), "for": written(max(min(starts[-1] + gap, span) - first, 1))}
    return stream | ({"at": written(first)} if first else {})


def _rates(counted: Sequence[tuple[int, float]], start: int, span: int) -> str | Json:
    width = next((w for w in sorted(_BIN_WIDTHS) if span - start <= w * _MOST_BINS), span)
    edges = np.array([start, *range(start - start % width + width, span, width), span])
    times, weights = np.array(counted).T
    totals = np.cumsum([0, *np.histogram(times, edges, weights=weights)[0]])
    cuts = _changes_of_rate(edges, totals)
    steps = {
        int(edges[a]): _rate((totals[b] - totals[a]) / (edges[b] - edges[a]))
        for a, b in pairwise(cuts)
    }
    if len(steps) == 1:
        return steps[start]
    steps.setdefault(0, _rate(totals[-1] / (span - start)))
    return {written(time - time % 1000): steps[time] for time in sorted(steps)}


def _changes_of_rate(edges: np.ndarray, totals: np.ndarray) -> list[int]:
    """Finds where the rate changes, as indexes into `edges`. `totals` counts arrivals by each.

    It cuts where that most raises the likelihood of a Poisson process, until the gain could be
    chance.
    """

    def fit(first: int | np.ndarray, last: int | np.ndarray) -> np.ndarray:
        count = totals[last] - totals[first]
        return np.asarray(count * np.log(np.maximum(count, 1e-9) / (edges[last] - edges[first])))

    cuts = [0, len(edges) - 1]
    while len(cuts) <= _MOST_STEPS:
        gain, cut = 0.0, 0
        for first, last in pairwise(cuts):
            if len(inner := np.arange(first + 1, last)):
                gains = fit(first, inner) + fit(inner, last) - fit(first, last)
                gain, cut = max((gain, cut), (float(gains.max()), int(inner[gains.argmax()])))
        if gain <= 2 + log(len(edges)):
            break
        cuts = sorted([*cuts, cut])
    return cuts


def _rate(per_millisecond: float) -> str:
    unit = next((unit for unit in "smh" if per_millisecond * UNITS[unit] >= 1), "d")
    number = np.format_float_positional(
        per_millisecond * UNITS[unit], 3, fractional=False, trim="-"
    )
    return f"{number}/{unit}"
