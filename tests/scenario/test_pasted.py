"""Flows and options as applications have them."""

import json
from typing import get_type_hints

import pytest
from helpers import job

import flowsim
from flowsim.client import options
from flowsim.record.format import EPOCH
from flowsim.support import option_names
from flowsim.support.times import milliseconds, readable

WORKERS = [{"queueName": "q"}]


@pytest.mark.parametrize(
    "child",
    [
        {"children": None, "opts": None, "prefix": None},
        {"name": 7},
        {"opts": {"delay": -5000}},
        {"opts": {"jobId": None, "priority": None, "delay": None, "repeat": None}},
        {"opts": {"backoff": {"type": "fixed", "delay": None}, "removeOnFail": 10.0}},
        {"opts": {"telemetry": {"omitContext": True}}},
        {"opts": {"priority": -1}},
    ],
    ids=str,
)
def test_a_child_that_bullmq_runs_at_once(child):
    result = flowsim.run({"flows": [job("a", {**job("b"), **child})], "workers": WORKERS})
    assert ([row.state for row in result.record.jobs], result.end_time) == (["completed"] * 2, 0)


def test_an_ignored_option_is_stored_and_can_be_named(sim):
    opts = {"timeout": 5, "backoff": {"type": "fixed", "maxDelay": 9}, "keepLogs": 1}
    sim.queue("q").add("a", {}, opts)
    sim.add_worker("q", lambda job: job.opts["timeout"], duration=100)
    (row,) = sim.run().record.jobs
    assert (row.state, row.return_json) == ("completed", "5")
    ignored = option_names.ignored_job_options(json.loads(row.options))
    assert sorted(ignored) == ["backoff.maxDelay", "timeout"]


def test_results_know_the_same_options_as_validation():
    assert option_names.WORKER_OPTIONS.keys() == get_type_hints(options.WorkerOptions).keys()
    refused = {"repeat", "repeatJobKey", "prevMillis"}
    assert option_names.JOB_OPTIONS.keys() == get_type_hints(options.JobOptions).keys() | refused


@pytest.mark.parametrize(("offset", "start"), [(-400, 600), (-5000, 0), (400, 1400)])
def test_a_delay_counts_from_the_jobs_timestamp(sim, offset, start):
    stamp = EPOCH + offset
    added = sim.queue("q").add("a", {}, {"timestamp": stamp, "delay": 1000})
    sim.add_worker("q", lambda job: job.timestamp)
    result = sim.run()
    assert (added.timestamp, result.jobs.return_value[0]) == (stamp, stamp)
    assert (result.jobs.started_at[0], result.flows.delayed[0]) == (start, start)


def test_a_real_timestamp_is_refused_only_if_a_delay_counts_from_it(sim):
    opts = {"timestamp": 1_700_000_000_000}
    assert sim.queue("q").add("a", {}, opts).timestamp == opts["timestamp"]
    with pytest.raises(flowsim.InputError, match="from the real clock"):
        sim.queue("q").add("a", {}, {**opts, "delay": 1})


def test_a_queue_ignores_unknown_options_but_not_mistaken_ones():
    def run(**opts):
        flow = {**job("a"), "queuesOptions": {"q": opts}}
        return flowsim.run({"flows": [flow], "workers": WORKERS})

    assert run(name="q", forceDisconnectOnShutdown=True, concurrency=3).outcome == "completed"
    for key in ("attempts", "limiter", "defaultJobOption"):
        with pytest.raises(flowsim.InputError, match=key):
            run(**{key: 3})


def test_no_credential_is_kept():
    secret = {"host": "redis.example.com", "password": "hunter2"}
    queue = {"connection": secret, "streams": {"events": {"maxLen": 10}}}
    worker = {"connection": secret, "redis": secret, "workerForkOptions": {"env": secret}}
    result = flowsim.run(
        {
            "flows": [{**job("a", connection=secret), "queuesOptions": {"q": queue}}],
            "workers": [{"queueName": "q", "opts": {**worker, "metrics": {"maxDataPoints": 9}}}],
        }
    )
    assert result.outcome == "completed"
    assert "hunter2" not in repr((result.scenario, vars(result.record)))


def test_undefined_is_left_out_as_json_leaves_it_out(tmp_path):
    child = "{ name: 'c', queueName: 'q', opts: { jobId: undefined }, data: undefined }"
    data = "{ a: undefined, b: [undefined], c: 'undefined' }"
    (tmp_path / "s.yaml").write_text(
        f"flows: [{{ name: 'a', queueName: 'q', data: {data}, children: [{child}, {child}] }}]\n"
        "workers: [{ queueName: 'q' }]"
    )
    result = flowsim.run(tmp_path / "s.yaml", processors={"q": lambda job: job.data})
    returned = [row.return_json for row in result.record.jobs]
    assert returned == ['{"b":[null],"c":"undefined"}', "{}", "{}"]


@pytest.mark.parametrize(("own", "attempts"), [({}, 3), ({"attempts": None}, 1)])
def test_an_unset_option_cancels_a_default_as_object_assign_does(own, attempts):
    flow = {**job("a", **own), "queuesOptions": {"q": {"defaultJobOptions": {"attempts": 3}}}}
    result = flowsim.run({"flows": [flow], "workers": WORKERS, "behaviors": [{"fail": "no"}]})
    assert result.record.jobs[0].attempts_made == attempts


def test_debounce_is_the_older_name_of_deduplication(sim):
    added = [sim.queue("q").add("a", {}, {"debounce": {"id": 7}}).id for _ in range(2)]
    assert added == ["1", "1"]


@pytest.mark.parametrize(("text", "minutes"), [("1h30m", 90), ("1h 11m", 71), ("1w", 10_080)])
def test_times_as_people_write_them(text, minutes):
    assert milliseconds(text) == minutes * 60_000


@pytest.mark.parametrize("span", [7, 2500, 61_000, 4_260_000, 90_000_000])
def test_times_as_flowsim_writes_them(span):
    assert milliseconds(readable(span)) == span
