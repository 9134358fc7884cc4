"""Arrivals, windows of time, autoscaling and deploys. Expected values follow from theory."""

import asyncio
from collections import Counter
from itertools import pairwise
from statistics import fmean, stdev

import pytest
from helpers import ROOT, job, run_json

import flowsim
from flowsim.record.format import ROUTINE
from flowsim.scenario.arrivals import expected_jobs, timed_flows
from flowsim.scenario.running import read_scenario
from flowsim.scenario.writing import save_scenario
from flowsim.search.grouping import written_out

FLOW = {"name": "a", "queueName": "q"}
WORKERS = [{"queueName": "q"}]
HOUR = 3_600_000
DAY = ROOT / "scenarios" / "day.flow.yaml"


def arrivals(*flows, **scenario):
    return list(timed_flows(read_scenario({"flows": list(flows), **scenario}), seed=1))


def times(stream, **scenario):
    return [time for time, _ in arrivals({**FLOW, "arrivals": stream}, **scenario)]


def about(mean):
    """Within four standard deviations of a Poisson count."""
    return pytest.approx(mean, abs=4 * mean**0.5)


@pytest.mark.parametrize("load", [0.5, 1, 3])
def test_each_hour_gets_its_rate_times_the_load(load):
    rate = {0: "1000/h", "1h": "0/s", "2h": "10/9s"}
    stream = {"rate": rate, "period": "3h", "at": "1h", "for": "4h 30m"}
    hours = Counter(time // HOUR for time in times(stream, load=load))
    assert hours == {1: about(1000 * load), 3: about(4000 * load), 4: about(1000 * load)}
    scenario = read_scenario({"flows": [{**FLOW, "arrivals": stream}], "load": load})
    assert expected_jobs(scenario) == 6000 * load


def test_the_gaps_of_a_steady_rate_are_exponential():
    gaps = [b - a for a, b in pairwise(times({"rate": "1/s", "for": "2h"}))]
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((1000, 1000), rel=0.06)


def test_cron_counts_from_midnight_on_a_friday():
    assert times({"cron": "0 */12 * * *", "for": "1d"}) == [0, 12 * HOUR]
    assert times({"cron": "30 2 * * MON", "for": "1w"}) == [74.5 * HOUR]
    assert times({"cron": "*/20 * * * * *", "at": 1, "for": "1m"}) == [20_000, 40_000, 60_000]
    assert times({"cron": "0 1 * * *", "for": "1d"}, load=2) == [HOUR, HOUR]


def test_regular_batches():
    assert times({"every": "1s", "batch": 2, "for": "1s"}, load=2) == [0, 0, 500, 500]


def test_a_mix_follows_its_weights():
    flows = [{**FLOW, "arrivals": "s", "weight": 3}, {**FLOW, "name": "b", "arrivals": "s"}]
    added = arrivals(*flows, arrivals={"s": {"every": 1, "for": 4000}})
    assert (len(added), sum(flow["name"] == "b" for _, flow in added)) == (4000, about(1000))


def test_a_count_is_drawn_for_each_copy():
    leaves = {**FLOW, "count": {"distribution": "uniform", "min": 0, "max": 2}}
    flow = {**FLOW, "count": 30, "children": [{**FLOW, "count": 100, "children": [leaves]}]}
    sizes = Counter(len(c["children"]) for _, root in arrivals(flow) for c in root["children"])
    assert sizes == dict.fromkeys([0, 1, 2], about(1000))


def test_added_children_may_be_drawn_or_chained():
    drawn = {**FLOW, "name": "b", "count": {"distribution": "samples", "values": [3]}}
    behavior = {"match": {"name": "a"}, "addChildren": [drawn, {**FLOW, "name": "c", "chain": 2}]}
    result = flowsim.run({"flows": [FLOW], "workers": WORKERS, "behaviors": [behavior]})
    assert (result.outcome, [row.parent for row in result.record.jobs]) == (
        "completed",
        [None, 0, 0, 0, 0, 4],
    )


def test_load_multiplies_flows_that_have_no_stream():
    added = arrivals({**job("a"), "count": 2, "every": 10}, {**job("b"), "at": 7}, load=2)
    assert [(time, flow["opts"]["jobId"]) for time, flow in added] == [
        *[(0, "a-1"), (5, "a-2"), (10, "a-3"), (15, "a-4")],
        *[(7, "b"), (7, "b-copy2")],
    ]
    singles = [{**FLOW, "at": time} for time in range(1000)]
    assert len(arrivals(*singles, load=0.3)) == about(300)


@pytest.mark.parametrize(
    ("root", "scenario", "message"),
    [
        ({"arrivals": {"rate": 5, "for": 1}}, {}, "such as 5/s"),
        ({"arrivals": {"rate": "5/0s", "for": 1}}, {}, "such as 5/s"),
        ({"arrivals": {"rate": "5/s"}}, {}, "Add 'for'"),
        ({"arrivals": {"for": 1}}, {}, "exactly one"),
        ({"arrivals": {"rate": {"8h": "5/s"}, "for": 1}}, {}, "from 0"),
        ({"arrivals": {"cron": "61 * * * *", "for": 1}}, {}, "minute"),
        ({"arrivals": {"every": 0, "for": 1}}, {}, "at least 1ms"),
        ({"arrivals": {"cron": "* * * * * *", "for": "999d"}}, {}, "the limit"),
        ({"arrivals": "dya"}, {"arrivals": {"day": {"every": 1, "for": 1}}}, "from: day"),
        ({}, {"arrivals": {"day": {"every": 1, "for": 1}}}, "no flow uses"),
        ({"arrivals": {"every": 1, "for": 1}, "count": 2}, {}, "count: .*Leave this out"),
        ({"weight": 2}, {}, "named stream"),
        ({"count": 10}, {"load": 1e6}, "the limit"),
        ({"count": {"distribution": "exponential", "mean": "2s"}}, {}, "a number"),
    ],
)
def test_mistakes(root, scenario, message):
    with pytest.raises(flowsim.InputError, match=message):
        arrivals({**FLOW, **root}, **scenario)


def finishes(result):
    return [(row[0], row[3]) for row in result.record.transitions if row[2] == "active"]


def test_a_window_changes_the_usual_behavior_of_jobs_that_start_in_it():
    behaviors = [{"duration": 5, "failRate": 0}, {"at": 10, "for": 20, "fail": "down"}]
    flows = [{**FLOW, "count": 4, "every": 10}]
    result = flowsim.run({"flows": flows, "workers": WORKERS, "behaviors": behaviors})
    assert finishes(result) == [(5, "completed"), (15, "failed"), (25, "failed"), (35, "completed")]


async def waits_two_seconds(job):
    await asyncio.sleep(2)


@pytest.mark.parametrize(
    ("duration", "processor", "end"),
    [
        ("3s", None, (3000, "completed")),
        ("4s", None, (3000, "failed")),
        (500, waits_two_seconds, (2500, "completed")),
        ("2s", waits_two_seconds, (3000, "failed")),
    ],
)
def test_a_timeout(duration, processor, end):
    behaviors = [{"duration": duration, "timeout": "3s"}]
    scenario = {"flows": [FLOW], "workers": WORKERS, "behaviors": behaviors}
    result = flowsim.run(scenario, processors=processor and {"q": processor})
    assert finishes(result) == [end]
    assert result.record.jobs[0].failed_reason == {"failed": "timed out after 3s"}.get(end[1])


def pool_run(flows, duration, actions=(), **pool):
    workers = [{"queueName": "q", "name": "w", **pool}]
    scenario = {"flows": flows, "workers": workers, "behaviors": [{"duration": duration}]}
    result = flowsim.run({**scenario, "actions": list(actions)})
    return result, [(row.time / 1000, row.target, row.fault) for row in result.record.faults]


def test_an_autoscaler_waits_for_startup_and_cooldown():
    rule = {"max": 3, "backlogPerWorker": 1, "every": "10s", "startup": "5s", "cooldown": "1m"}
    flows = [{**FLOW, "count": 4}, {**FLOW, "at": "10m"}]
    _, faults = pool_run(flows, "38s", autoscale=rule)
    # Three are last wanted at 50s: the first job ends at 38s, and the next two at 53s.
    assert faults == [
        *[(15, "w-2", "scale-up"), (15, "w-3", "scale-up")],
        *[(110, "w-2", "scale-down"), (110, "w-3", "scale-down")],
    ]


@pytest.mark.parametrize(("startup", "end"), [(0, 71_000), ("5s", 76_000)])
def test_an_autoscaler_wakes_from_zero_for_the_last_job(startup, end):
    rule = {"min": 0, "max": 3, "backlogPerWorker": 5, "every": "10s", "startup": startup}
    result, _ = pool_run([{**FLOW, "at": "61s"}], "1s", autoscale=rule)
    assert (result.outcome, result.end_time) == ("completed", end)


def test_an_autoscaler_replaces_a_crashed_worker():
    crash = {"at": "1s", "worker": "w", "call": "crash"}
    result, faults = pool_run([FLOW], "5s", [crash], autoscale={"max": 1, "backlogPerWorker": 1})
    assert (result.outcome, faults[1:]) == ("completed", [(15, "w-2", "scale-up")])


def test_an_autoscaler_does_not_keep_a_run_going():
    rule = {"max": 9, "backlogPerWorker": 1, "every": "1s", "startup": "1h"}
    result, faults = pool_run([{**FLOW, "count": 3}], "1s", autoscale=rule)
    assert (result.outcome, result.end_time, faults) == ("completed", 3000, [])
    result, _ = pool_run([FLOW], 0, [{"queue": "q", "call": "pause"}], autoscale=rule)
    assert result.outcome == "stuck"


def test_a_rolling_deploy_kills_only_what_outlasts_the_grace_period():
    deploy = {"worker": "w", "call": "deploy", "args": [{"grace": "12s", "startup": "5s"}]}
    result, faults = pool_run([{**FLOW, "count": 2}], "20s", [deploy], count=2)
    assert faults == [
        *[(5, "w-3", "deploy-start"), (5, "w-1", "deploy-stop")],
        *[(10, "w-4", "deploy-start"), (10, "w-2", "deploy-stop")],
        (17, "w-1", "crash"),
    ]
    assert {fault for _, _, fault in faults} - set(ROUTINE) == {"crash"}
    result.expect(outcome="completed", repeats=1)
    assert [row[6] for row in result.record.transitions].count("stalled") == 1


def test_a_day_is_the_same_when_saved_or_written_out(tmp_path):
    scenario = {**read_scenario(DAY), "load": 0.5}
    save_scenario(scenario, tmp_path / "day.yaml", overwrite=False)
    assert run_json(tmp_path / "day.yaml") == run_json(scenario) == run_json(written_out(scenario))
