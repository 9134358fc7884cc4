"""What a flow costs Redis, against a real one under Node BullMQ."""

import pytest
import redis
from helpers import flowsim_command, job

import flowsim
from benchmarks.against_node import time_node
from flowsim import trees
from flowsim.store.private_server import private_server

WORKERS = [{"queueName": "work", "opts": {"concurrency": 10}}]


def removing(children):
    return {"flows": [trees.wide(children)], "actions": [{"job": "root", "call": "remove"}]}


@pytest.mark.usefixtures("node_and_redis")
def test_keys_commands_and_memory_are_near_nodes():
    flow = trees.wide(3000)
    with private_server() as url, redis.Redis.from_url(url) as client:
        time_node(url, [flow], jobs=3001, concurrency=10)
        commands = sum(each["calls"] for each in client.info("commandstats").values())
        keys, full = client.dbsize(), client.info("memory")["used_memory"]
        client.flushall()
        memory = full - client.info("memory")["used_memory"]
    cost = flowsim.redis_cost({"flows": [flow], "workers": WORKERS})
    assert (cost.jobs, cost.peak_jobs) == (3001, 3001)
    assert cost.peak_keys == pytest.approx(keys, abs=20)
    assert cost.commands_per_job == pytest.approx(commands / 3001, rel=0.03)
    assert cost.peak_memory == pytest.approx(memory, rel=0.2)
    assert cost.heaviest.name == "add (one transaction)"


def test_peaks_follow_retention():
    flow = {**trees.wide(4, opts={"removeOnComplete": True}), "opts": {"removeOnComplete": True}}
    cost = flowsim.redis_cost({"flows": [{**flow, "count": 50, "every": "1s"}], "workers": WORKERS})
    assert (cost.jobs, cost.peak_jobs) == (250, 5)
    assert cost.peak_keys < 25


def test_removal_scans_a_quarter_of_the_square():
    """Each child is found, on average, half way along a list that has shrunk by half."""
    heaviest = flowsim.redis_cost(removing(2000)).heaviest
    assert (heaviest.name, heaviest.scanned) == ("removeJob", pytest.approx(10**6, rel=0.01))


def test_on_a_server_it_is_measured_too(redis_url):
    cost = flowsim.redis_cost(removing(1500), engine=redis_url)
    assert cost.measured.memory == pytest.approx(cost.peak_memory, rel=0.25)
    assert cost.measured.longest_block > 1
    assert min(cost.measured.prelude_memory, cost.measured.prelude_commands) > 1500
    assert "prelude adds" in repr(cost)


def test_explain_warns_of_a_long_block():
    (warning,) = flowsim.run(removing(10_000)).explain().findings.itertuples()
    assert (warning.kind, "25,000,000 list entries" in warning.message) == ("slow-removal", True)
    assert flowsim.run(removing(1000)).explain().findings.empty


@pytest.mark.parametrize(("depth", "warnings"), [(5000, 0), (10_000, 1)])
def test_explain_warns_of_a_depth_that_overflows_node(depth, warnings):
    result = flowsim.run({"flows": [{**job("link"), "chain": depth}]})
    assert list(result.explain().findings.kind).count("too-deep") == warnings


def test_bench():
    (row,) = flowsim.bench(["chain"], [40], duration=10).to_dict("records")
    assert (row["jobs"], row["depth"], row["virtual_end_time"]) == (40, 39, 400)
    assert 0 < row["flowsim_wall_time"] < 60_000
    assert row["redis_keys"] > 40
    assert "wide   101" in flowsim_command("bench", "--shapes=wide", "--sizes=100").stdout
    assert flowsim_command("bench", "--sizes=100,lots").returncode == 2


def test_the_cost_of_another_major_version_is_refused(npm_bullmq):
    with pytest.raises(flowsim.InputError, match="BullMQ 6 only"):
        flowsim.redis_cost(
            {"flows": [flowsim.trees.wide(1)]}, bullmq=npm_bullmq.with_name("bullmq5")
        )
