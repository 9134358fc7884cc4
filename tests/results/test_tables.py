"""`flows` and `queues`, against times that are worked out by hand."""

import pytest
from helpers import ROOT, job

import flowsim

PHASES = ["running", "waiting", "rate_limited", "backing_off", "delayed", "paused", "stalled"]


def scenario(*flows, workers=({"queueName": "q"},), behaviors=(), **rest):
    behaviors = [*behaviors, {"duration": 100}]
    return {"flows": list(flows), "workers": list(workers), "behaviors": behaviors, **rest}


def test_a_flow_has_its_latency_and_where_that_went():
    flaky = {"match": {"name": "flaky"}, "duration": 100, "fail": "no", "failAttempts": 1}
    flow = job("root", job("first"), job("flaky", attempts=2, backoff=500))
    (row,) = flowsim.run(scenario({**flow, "at": 50}, behaviors=[flaky])).flows.itertuples()
    assert (row.state, row.jobs, row.added_at, row.latency) == ("completed", 3, 50, 900)
    assert (row.running, row.waiting, row.backing_off) == (300, 100, 500)


@pytest.mark.parametrize("name", ["random-load", "crash", "rate-limit", "dynamic-children"])
def test_the_phases_add_up_to_the_latency_and_the_sizes_to_the_jobs(name):
    result = flowsim.run(ROOT / "scenarios" / f"{name}.flow.yaml")
    finished = result.flows.dropna(subset="latency")
    assert list(finished[[*PHASES, "other"]].sum(axis=1)) == list(finished.latency) != []
    assert result.flows.jobs.sum() == len(result.jobs) == result.queues.added.sum()


def test_each_use_of_an_id_is_a_flow(sim):
    flow = job("sync", job("part", removeOnComplete=True), removeOnFail=True)
    sim.add_worker("q", lambda job: 1 / (job.name == "part" or sim.now > 1000), duration=100)
    sim.add_flow(flow)
    sim.at("1h", lambda: sim.add_flow(flow))
    result = sim.run()
    assert result.flows[["state", "jobs", "latency"]].values.tolist() == [
        ["failed", 2, 200],
        ["completed", 2, 200],
    ]
    assert result.outcome == "failed"
    assert result.explain().findings.flows.tolist() == [1]
    root = result.jobs.iloc[0]
    assert (root.finished_at - root.added_at, root.run_time) == (200, 100)


def test_a_reused_child_belongs_to_each_flow_in_turn(sim):
    child = job("part", removeOnComplete=True)
    sim.add_worker("q", duration=100)
    sim.add_flow(job("first", child))
    sim.at("1h", lambda: sim.add_flow(job("second", child)))
    sim.at("2h", lambda: sim.add_flow(child))
    assert sim.run().flows[["name", "jobs", "latency", "running"]].values.tolist() == [
        ["first", 2, 200, 200],
        ["second", 2, 200, 200],
        ["part", 1, 100, 100],
    ]


CRASH = {"at": 50, "worker": "w", "call": "crash"}
PAUSE = {"at": 50, "queue": "q", "call": "pause"}


@pytest.mark.parametrize(
    ("children", "actions", "state"),
    [
        ([job("bad"), job("slow")], [], "stuck"),
        ([job("middle", job("bad"))], [], "stuck"),
        ([job("child", queue="unserved")], [], "stuck"),
        ([job("child")], [CRASH], "stuck"),
        ([job("child")], [PAUSE], "stuck"),
        ([job("slow")], [], "open"),
        ([job("bad"), job("slow", failParentOnFailure=True)], [], "open"),
        ([job("child")], [CRASH, {**CRASH, "at": "2h", "call": "restart"}], "open"),
        ([job("child")], [PAUSE, {**PAUSE, "at": "2h", "call": "resume"}], "open"),
    ],
)
def test_stuck_or_open_when_the_run_is_cut_short(children, actions, state):
    later = {**job("later", job("bad", queue="z"), job("slow", queue="z"), queue="z"), "at": "2h"}
    behaviors = [
        {"match": {"name": "bad"}, "fail": "x"},
        {"match": {"name": "slow"}, "duration": "1d"},
    ]
    workers = [{"queueName": "q", "name": "w"}]
    rest = {"workers": workers, "behaviors": behaviors, "actions": actions, "until": "1h"}
    assert list(flowsim.run(scenario(job("root", *children), later, **rest)).flows.state) == [state]


def test_a_queue_as_a_whole_and_over_time():
    jobs = {"name": "j", "queueName": "q", "count": 6}
    workers = [{"queueName": "q", "opts": {"concurrency": 2}}, {"queueName": "idle", "at": 100}]
    result = flowsim.run(scenario(jobs, {**job("late"), "at": 500}, workers=workers))
    busy, idle = result.queues.itertuples()
    assert (busy.added, busy.completed, busy.peak_backlog, busy.backlog) == (7, 7, 4, 0)
    assert (busy.busy_time, busy.slot_time, busy.worker_time) == (700, 1200, 600)
    assert (busy.wait_mean, busy.wait_p50, busy.wait_max) == (600 / 7, 100, 200)
    assert (busy.throughput, idle.utilisation, idle.worker_time) == (7000 / 600, 0, 500)
    parts = result.queues_over_time(250).query("queue_name == 'q'")
    assert parts[["time", "utilisation", "completed", "peak_backlog"]].values.tolist() == [
        [0, 1, 4, 4],
        [250, 0.2, 2, 0],
        [500, 0.5, 1, 0],
    ]
    with pytest.raises(flowsim.InputError, match="longer"):
        result.queues_over_time(0)


def test_jobs_that_never_start_count_as_waiting():
    jobs = {"name": "j", "queueName": "q", "count": 100}
    (row,) = flowsim.run(scenario(jobs, until=250)).queues.itertuples()
    assert (row.backlog, row.wait_p50, row.utilisation) == (97, 250, 1)


@pytest.mark.parametrize(
    ("before", "after", "restart", "slot_time"),
    [
        (1, 10, False, 1 * 150 + 10 * 850),
        (10, 1, False, 10 * 200 + 1 * 800),  # its ten jobs keep their slots until they end
        (1, 10, True, 1 * 150 + 10 * 350 + 1 * 500),
    ],
)
def test_utilisation_follows_changes_of_concurrency(sim, before, after, restart, slot_time):
    sim.queue("q").addBulk([{"name": "j", "data": {}}] * 200)
    worker = sim.add_worker("q", None, {"concurrency": before}, duration=100)
    sim.at(150, lambda: setattr(worker, "concurrency", after))
    if restart:
        sim.at(500, worker.restart)
    sim.run_until(1000)
    (row,) = sim.result().queues.itertuples()
    assert row.slot_time == slot_time
    assert 0.85 < row.utilisation <= 1


def test_expect_bounds_a_percentile():
    # The flows take 100, 200, ... 2,000 ms, and then one more fails.
    flows = {"name": "good", "queueName": "q", "count": 20}, job("bad")
    result = flowsim.run(scenario(*flows, behaviors=[{"match": {"name": "bad"}, "fail": "x"}]))
    result.expect(latency=[{"of": "good", "p50": "1s", "max": "2s"}, {"p95": "2s"}])
    for bounds, message in [
        ({"of": "g*", "p95": 1899}, "it is 1,900 ms"),
        ({"p99": "1h"}, "1 of 21 did not complete"),
        ({"of": "other", "p50": "1h"}, "none was added"),
    ]:
        with pytest.raises(AssertionError, match=message):
            result.expect(latency=bounds)
    with pytest.raises(flowsim.InputError, match="give a bound"):
        result.expect(latency={"of": "good"})


def test_an_open_flow_is_late_once_it_is_older_than_the_bound():
    def run(every):
        flows = {"name": "j", "queueName": "q", "count": 100, "every": every}
        return flowsim.run(scenario(flows, until=450))

    run(every=100).expect(latency={"max": 100})
    with pytest.raises(AssertionError, match="2 of 6 did not complete"):
        run(every=10).expect(latency={"p95": 400})


def test_a_job_whose_finish_was_turned_down_stops_using_its_slot(sim):
    sim.queue("q").add("c")
    sim.add_worker("q", duration="2s")
    sim.at("1s", lambda: sim.failover("5s"))
    assert sim.run().queues.busy_time[0] == 2 * 2000  # it runs again once it has stalled
