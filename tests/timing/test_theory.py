"""The time model against queueing and scheduling theory."""

from statistics import mean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowsim

SECOND = 1000


def exponential(mean_seconds):
    return {"distribution": "exponential", "mean": mean_seconds * SECOND}


def assert_mean_is(samples, expected):
    """Within three standard errors, by batch means, as successive waits are correlated."""
    size = len(samples) // 20
    batches = [mean(samples[start : start + size]) for start in range(0, 20 * size, size)]
    error = stdev(batches) / 20**0.5
    assert error < 0.05 * expected
    assert mean(batches) == pytest.approx(expected, abs=3 * error)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [{"count": 3}, {"opts": {"concurrency": 3}}])
def test_erlang_c(workers):
    arrivals = {"name": "x", "queueName": "q", "count": 100_000, "every": exponential(1 / 2.4)}
    result = flowsim.run(
        {
            "flows": [arrivals],
            "workers": [{"queueName": "q", **workers}],
            "behaviors": [{"duration": exponential(1)}],
        }
    )
    assert_mean_is(list(result.jobs.wait_time / SECOND), 1.0787)


@pytest.mark.slow
def test_two_way_fork_join():
    branches = [{"name": queue, "queueName": queue} for queue in ("left", "right")]
    root = {"name": "join", "queueName": "join", "children": branches}
    result = flowsim.run(
        {
            "flows": [{**root, "count": 30_000, "every": exponential(2)}],
            "workers": [{"queueName": queue} for queue in ("left", "right", "join")],
            "behaviors": [{"match": {"name": "join"}}, {"duration": exponential(1)}],
        }
    )
    roots = result.jobs.query("depth == 0")
    assert_mean_is(list((roots.finished_at - roots.added_at) / SECOND), (12 - 0.5) / (8 * 0.5))


@given(st.data(), st.integers(1, 4), st.integers(1, 3))
def test_grahams_bound(data, count, concurrency):
    durations = data.draw(st.lists(st.integers(0, 100_000), min_size=1, max_size=40))
    nodes = [{"name": f"n{i}", "queueName": "q", "children": []} for i in range(len(durations))]
    to_root = durations[:1]
    for index in range(1, len(nodes)):
        parent = data.draw(st.integers(0, index - 1))
        nodes[parent]["children"].append(nodes[index])
        to_root.append(to_root[parent] + durations[index])
    result = flowsim.run(
        {
            "flows": nodes[:1],
            "workers": [{"queueName": "q", "count": count, "opts": {"concurrency": concurrency}}],
            "behaviors": [
                {"match": {"name": f"n{i}"}, "duration": time} for i, time in enumerate(durations)
            ],
        }
    )
    work, path, slots = sum(durations), max(to_root), count * concurrency
    assert result.outcome == "completed"
    assert max(work, path * slots) <= result.end_time * slots <= work + (slots - 1) * path


@pytest.mark.parametrize(
    ("duration", "expected_mean", "expected_stddev"),
    [
        ({"distribution": "fixed", "value": "2s"}, 2000, 0),
        ({"distribution": "uniform", "min": 1000, "max": 4000}, 2500, 3000 / 12**0.5),
        ({"distribution": "exponential", "mean": "2s"}, 2000, 2000),
        ({"distribution": "normal", "mean": 2000, "stddev": 300}, 2000, 300),
        ({"distribution": "lognormal", "mean": 2000, "stddev": 1000}, 2000, 1000),
        ({"distribution": "samples", "values": ["1s", "3s"]}, 2000, 1000),
    ],
)
def test_durations_have_their_moments(duration, expected_mean, expected_stddev):
    result = flowsim.run(
        {
            "flows": [{"name": "x", "queueName": "q", "count": 5000}],
            "workers": [{"queueName": "q"}],
            "behaviors": [{"duration": duration}],
        }
    )
    assert result.jobs.run_time.mean() == pytest.approx(expected_mean, rel=0.05)
    assert result.jobs.run_time.std() == pytest.approx(expected_stddev, rel=0.08)
