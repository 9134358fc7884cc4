"""How often each 95% interval holds a truth that probability theory gives."""

from math import exp, isnan, log

import numpy as np
import pytest

import flowsim
from flowsim.studies.sweeps import intervals

TRIALS = 300
RUNS = 20


def rare_runs(chance, rate, usual, rare, flows=50):
    """Runs in which every flow has the rare value, or none has."""
    return [rare(flows) if chance.random() < rate else usual(flows) for _ in range(RUNS)]


def smooth(values):
    return intervals.mean(values, is_smooth=True)


def share_of(runs):
    return intervals.share([int(sum(run)) for run in runs], [len(run) for run in runs])


def share_with_outages(chance, rate, background):
    return share_of(rare_runs(chance, rate, lambda n: chance.random(n) < background, np.ones))


def share_with_large_failing_runs(chance):
    hits = 200 * (chance.random(RUNS) < 0.05)
    return intervals.share(list(hits), list(np.maximum(hits, 10)), excess=190)


def percentile_with_slow_runs(chance, rate, part):
    runs = rare_runs(chance, rate, chance.random, lambda n: 100 + chance.random(n))
    return intervals.percentile(runs, [part])[0]


CASES = {
    "mean, normal": (lambda c: smooth(c.normal(10, 1, RUNS)), 10),
    "mean, two normal runs": (lambda c: smooth(c.normal(10, 1, 2)), 10),
    "mean, exponential": (lambda c: smooth(c.exponential(1, RUNS)), 1),
    "mean, three exponential runs": (lambda c: smooth(c.exponential(1, 3)), 1),
    "mean, lognormal": (lambda c: smooth(c.lognormal(0, 1, RUNS)), exp(0.5)),
    "mean, rare long run": (lambda c: intervals.mean(1 + 99 * (c.random(RUNS) < 0.05)), 5.95),
    "mean, rare short run in noise": (
        lambda c: intervals.mean(c.normal(1, 0.01, RUNS) * (c.random(RUNS) > 0.05)),
        0.95,
    ),
    "mean, rare long run in noise": (
        lambda c: intervals.mean(c.normal(1, 0.1, RUNS) + 99 * (c.random(RUNS) < 0.05)),
        5.95,
    ),
    "utilisation, rare full run": (
        lambda c: intervals.mean(np.where(c.random(RUNS) < 0.05, 1, c.random(RUNS) / 5), 1),
        0.05 + 0.95 * 0.1,
    ),
    "share, independent": (lambda c: share_with_outages(c, 0, 0.3), 0.3),
    "share, rare flow": (lambda c: share_with_outages(c, 0, 0.001), 0.001),
    "share, rare run": (lambda c: share_with_outages(c, 0.05, 0), 0.05),
    "share, half the runs": (lambda c: share_with_outages(c, 0.5, 0), 0.5),
    "share, rare run in noise": (lambda c: share_with_outages(c, 0.05, 0.1), 0.05 + 0.95 * 0.1),
    "share, runs of many sizes": (
        lambda c: share_of([c.random(n) < 0.2 for n in c.poisson(2, RUNS)]),
        0.2,
    ),
    "share, rare large run": (share_with_large_failing_runs, 10 / (10 + 9.5)),
    "median, one flow a run": (
        lambda c: intervals.percentile(c.exponential(1, (RUNS, 1)), [0.5])[0],
        log(2),
    ),
    "median, shared shift": (
        lambda c: intervals.percentile(c.normal(c.normal(0, 1, (RUNS, 1)), 1, (RUNS, 9)), [0.5])[0],
        0,
    ),
    "median, rare slow run": (lambda c: percentile_with_slow_runs(c, 0.1, 0.5), 0.5 / 0.9),
    "p99, rare slow run": (lambda c: percentile_with_slow_runs(c, 0.05, 0.99), 100.8),
}


@pytest.mark.parametrize("case", CASES)
def test_coverage(case):
    estimate, truth = CASES[case]
    chance = np.random.default_rng(1)
    found = [estimate(chance) for _ in range(TRIALS)]
    misses = sum(truth < each.low or truth > each.high for each in found)
    assert misses <= 0.05 * TRIALS + 2 * (0.05 * TRIALS) ** 0.5
    assert not all(isnan(each.low) for each in found)


@pytest.mark.parametrize(
    ("hits", "low", "high"), [(0, 0, 0.1684), (1, 0.0013, 0.2487), (10, 0.2720, 0.7280)]
)
def test_runs_that_are_all_or_nothing_get_the_clopper_pearson_interval(hits, low, high):
    found = intervals.share([7] * hits + [0] * (20 - hits), [7] * 20)
    assert found == pytest.approx((hits / 20, low, high), abs=0.001)


def test_intervals_narrow_with_more_runs():
    runs = np.random.default_rng(1).random((400, 20))
    found = smooth(runs.mean(axis=1)), share_of(runs < 0.5)
    for estimate in (*found, *intervals.percentile(runs, [0.5, 0.95])):
        assert estimate.high - estimate.low < 0.04


def test_a_sweep_is_exact_without_chance_and_wary_of_a_failure_that_it_never_saw():
    def row(**behavior):
        flow = {"name": "j", "queueName": "q", "opts": {"attempts": 2, "backoff": "1h"}}
        scenario = {"flows": [flow], "workers": [{"queueName": "q"}], "behaviors": [behavior]}
        return flowsim.sweep(scenario, seeds=5).table.iloc[0]

    exact = row(duration=100)
    assert (exact.end_time_low, exact.latency_p99_high, exact.failed_high) == (100, 100, 0)
    unseen = row(duration={"distribution": "uniform", "min": 90, "max": 110}, failRate=0.001)
    assert (unseen.end_time < 110, isnan(unseen.end_time_high)) == (True, True)


JOB = {"name": "j", "queueName": "q"}
ABOUT_100 = {"distribution": "uniform", "min": 90, "max": 110}


def five_runs(flow=JOB, opts=None, duration=ABOUT_100, **more):
    workers = [{"queueName": "q", "opts": opts or {}}]
    scenario = {"flows": [flow], "workers": workers, "behaviors": [{"duration": duration}]}
    return flowsim.sweep(scenario | more, seeds=5, processes=1)


@pytest.mark.parametrize(
    ("change", "is_bounded"),
    [
        ({}, True),
        ({"duration": {"distribution": "lognormal", "mean": 100, "stddev": 100}}, True),
        ({"duration": {"distribution": "lognormal", "mean": 100, "stddev": 700}}, False),
        ({"duration": {"distribution": "samples", "values": [*range(90, 110), 99999]}}, False),
        ({"opts": {"limiter": {"max": 9, "duration": 3_600_000}}}, False),
        ({"flow": JOB | {"arrivals": {"rate": "3/m", "for": "1m"}}}, False),
    ],
)
def test_a_mean_has_an_upper_bound_only_if_no_run_can_be_far_from_the_rest(change, is_bounded):
    assert isnan(five_runs(**change).table.end_time_high[0]) != is_bounded


def test_a_sweep_allows_for_a_large_draw_that_it_never_saw():
    # One run in 101 has half of all flows, and leaves 990 of them open. The others leave none.
    count = {"distribution": "samples", "values": [10] * 100 + [1000]}
    workers = [{"queueName": "q", "opts": {"concurrency": 10}}]
    scenario = {"flows": [JOB | {"count": count}], "workers": workers, "until": 1000}
    scenario |= {"behaviors": [{"duration": 900}], "seed": 20}
    swept = flowsim.sweep(scenario, seeds=20, processes=1)
    assert set(swept.runs.flows) == {10}
    assert swept.table.open_high[0] > 990 / 2000
    assert isnan(swept.queues.wait_p50_high[0])
