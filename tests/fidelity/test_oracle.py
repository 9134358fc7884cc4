"""flowsim's own client against the real Node client, both in virtual time."""

import pytest
from helpers import EXAMPLES, LIVE_CASES, job

from conformance.generate import random_scenario
from conformance.oracle import ORDERS, differences, observations, run_real, smallest
from flowsim.scenario.running import read_scenario

pytestmark = pytest.mark.usefixtures("node_and_redis")

LARGE = ("random-load.flow.yaml", "import.flow.yaml", "day.flow.yaml", "redis-memory.flow.yaml")
CASES = [path for path in [*EXAMPLES, *LIVE_CASES] if path.name not in LARGE]
# As an outage ends, these turn on an order of replies that flowsim's own client never has.
RACES = {
    107: "two replies come in one read, so Node overlooks that one of them began a rate limit",
    196: "a worker fetches its own stalled job between two calls of that job's old processor",
}


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.name.split(".")[0])
def test_the_real_client_does_the_same(path):
    assert differences(read_scenario(path), orders=ORDERS) == []


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 200, 25))
def test_random_scenarios_with_faults(first):
    seeds = range(first, first + 25)
    found = {seed: differences(random_scenario(seed), orders=ORDERS) for seed in seeds}
    assert {seed: found[seed] for seed in seeds if found[seed] and seed not in RACES} == {}
    assert all(found[seed] for seed in seeds if seed in RACES)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (25, 50, 75))]
)
def test_random_scenarios_with_schedulers(first):
    scenarios = {seed: random_scenario(seed, schedulers=True) for seed in range(first, first + 25)}
    found = {seed: differences(scenario, orders=ORDERS) for seed, scenario in scenarios.items()}
    assert {seed: found[seed] for seed in found if found[seed]} == {}


@pytest.mark.parametrize("seed", [249, 1104, 1321, 1439, 1640, 1676, 1892])
def test_a_worker_that_is_paused_or_closed_during_an_outage(seed):
    assert differences(random_scenario(seed), orders=ORDERS) == []


def test_the_real_run_is_its_own(monkeypatch):
    monkeypatch.setattr("flowsim.timing.outages._gap_before", lambda retry: 20_000)
    scenario = {
        "flows": [job("a"), job("b", queue="other")],
        "workers": [{"queueName": "q"}],
        "behaviors": [{"duration": 100}],
        "actions": [{"at": 50, "call": "outage", "args": [500]}, {"job": "a", "call": "getState"}],
    }
    assert observations(run_real(scenario))["changes of q/a"][-1] == (1050, "completed", None)
    assert "(20050, 'completed', None)" in differences(scenario, orders=ORDERS)[0]
    small = smallest(scenario, differences)
    assert [len(small[part]) for part in ("flows", "actions")] == [1, 1]
