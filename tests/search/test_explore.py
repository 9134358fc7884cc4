"""Faults are planted, and the search must find each, and nothing once it is mended."""

import asyncio
import itertools
import secrets
from functools import partial

import pytest
from helpers import FOR_ANY_ENGINE, ROOT, job
from hypothesis import given, settings
from typer.testing import CliRunner

import flowsim
from flowsim.cli import app
from flowsim.scenario.running import read_scenario
from flowsim.search.grouping import written_out
from flowsim.strategies import flow_trees

WORKERS = [{"queueName": "q", "opts": {"concurrency": 4}}]
COMPLETED = {"outcome": "completed"}


def names(find):
    return sorted(find.result.jobs.name)


def assert_replays(find, tmp_path, **options):
    for name in ("found.flow.yaml", "found.flow.json"):
        find.save(tmp_path / name)
        replay = flowsim.run(tmp_path / name, **options)
        assert replay.to_json() == find.result.to_json()
        assert replay.unmet_expectations


def assert_clean(found):
    found.expect()
    assert "Tried all " in found.coverage


def two_hundred_leaves(careless):
    leaves = [job(f"leaf{n}", ignoreDependencyOnFailure=n != careless) for n in range(200)]
    return {"flows": [job("root", *leaves)], "workers": WORKERS, "behaviors": [{"duration": 100}]}


def test_one_leaf_in_200_lacks_a_policy(tmp_path):
    found = flowsim.explore(two_hundred_leaves(careless=137), max_runs=8)
    (find,) = found.finds
    assert (find.faults, names(find)) == (["'leaf137' fails"], ["leaf137", "root"])
    assert_replays(find, tmp_path)
    assert len(found.failures) == 200
    assert list(found.failures.query("outcome == 'stuck'").job_id) == ["leaf137"]
    assert_clean(flowsim.explore(two_hundred_leaves(careless=None), max_runs=16))


def chain(missing):
    node = job("g", failParentOnFailure=True)
    for name in "fedcba":
        node = job(name, node, failParentOnFailure=name != missing)
    return {"flows": [node], "workers": WORKERS}


def test_a_chain_with_one_edge_missing(tmp_path):
    found = flowsim.explore(chain(missing="d"), max_runs=10)
    (find,) = found.finds
    assert (find.faults, names(find)) == (["'d' fails"], ["c", "d"])
    assert_replays(find, tmp_path)
    assert list(found.failures.outcome) == ["failed"] * 2 + ["stuck"] * 4
    assert_clean(flowsim.explore(chain(missing=None), max_runs=60))


async def compensate(job, token):
    if await job.getFailedChildrenValues():
        await job.removeUnprocessedChildren()


async def compensate_and_wait(job, token):
    await compensate(job, token)
    if await job.moveToWaitingChildren(token):
        raise flowsim.WaitingChildrenError


# The optional bookings end before the flight can fail, so no single fault shows the race.
TRIP = {
    "flows": [
        job(
            "trip",
            job("flight", continueParentOnFailure=True),
            job("hotel", ignoreDependencyOnFailure=True),
            job("car", ignoreDependencyOnFailure=True),
            queue="trips",
        )
    ],
    "workers": [*WORKERS, {"queueName": "trips"}],
    "behaviors": [{"match": {"name": "flight"}, "duration": 500}, {"duration": 100}],
    "expect": COMPLETED,
}


def test_a_compensating_parent_with_an_active_sibling(tmp_path):
    found = flowsim.explore(TRIP, processors={"trips": compensate}, max_runs=120)
    (find,) = found.finds
    assert (len(find.faults), find.faults[0], find.size) == (2, "'flight' fails", 3)
    assert find.result.explain().findings.kind[0] == "pending-sibling"
    assert_replays(find, tmp_path, processors={"trips": compensate})
    assert "test_explore.py:compensate" in (tmp_path / "found.flow.yaml").read_text()
    assert_clean(flowsim.explore(TRIP, processors={"trips": compensate_and_wait}, max_runs=80))


ORDER = {
    "flows": [
        job(
            "order",
            job("charge", queue="cards", failParentOnFailure=True),
            job("pack", failParentOnFailure=True),
        )
    ],
    "workers": [*WORKERS, {"queueName": "cards"}],
}
CHARGES = []


def charge(job):
    CHARGES.append(job.id)


async def charge_once(job):
    if job.id not in CHARGES:
        CHARGES.append(job.id)
    await asyncio.sleep(1)


def test_a_processor_that_is_not_idempotent():
    def at_most_one_charge(result):
        return len(CHARGES) <= 1

    search = partial(flowsim.explore, ORDER, at_most_one_charge, max_runs=50)
    (find,) = search(processors={"cards": charge}).finds
    assert find.faults == ["the worker crashes and restarts when 'charge' is finishing"]
    assert names(find) == ["charge", "order"]
    assert_clean(search(processors={"cards": charge_once}))
    assert CHARGES == []  # each run had its own copy


def test_an_assertion_in_a_processor_is_a_find():
    def strict(job):
        assert job.attemptsStarted == 1, "started twice"

    (find,) = flowsim.explore(ORDER, processors={"cards": strict}, max_runs=50).finds
    assert (find.result, "started twice" in find.problem) == (None, True)


def test_a_find_that_needs_another_order_of_simultaneous_events(tmp_path):
    scenario = {
        "flows": [job("p", job("a"), job("b"), job("c"))],
        "workers": WORKERS,
        "behaviors": [{"duration": 100}],
        "expect": {"order": ["a", "b"]},
    }
    (find,) = flowsim.explore(scenario, vary=["order"], max_runs=30).finds
    assert find.faults == ["simultaneous events come in another order"]
    assert_replays(find, tmp_path)


def test_causes_are_apart_and_the_same_for_any_number_of_processes():
    flow = job("top", job("mail"), job("mid", job("sms"), failParentOnFailure=True))
    scenario = {"flows": [flow], "workers": WORKERS}
    one, two = (flowsim.explore(scenario, max_runs=60, processes=n) for n in (1, 2))
    assert [names(find) for find in one.finds] == [["mail", "top"], ["mid", "sms"]]
    assert repr(one) == repr(two)
    assert one.failures.equals(two.failures)


def test_a_job_that_is_made_slow_may_miss_the_deadline():
    scenario = {**chain(missing=None), "expect": {"within": 100}}
    assert not flowsim.explore(scenario, vary=["durations"], max_runs=30)
    assert flowsim.explore(scenario, vary=["crashes"], max_runs=30)


def test_a_check_that_cannot_fail_is_refused():
    async def never_awaited(result):
        raise AssertionError

    with pytest.raises(flowsim.InputError, match="plain function"):
        flowsim.explore(ORDER, never_awaited)


def test_five_causes_from_single_faults_end_the_search():
    flow = job("root", *map(job, "abcdef"))
    found = flowsim.explore({"flows": [flow], "workers": WORKERS}, vary=["failures"])
    assert (len(found.finds), found.more_causes, found.runs, found.exhaustive) == (5, 1, 7, False)


def test_bounds_and_coverage():
    scenario = chain(missing="d")
    assert not flowsim.explore(scenario, may_fail=["b", "c"], max_runs=100)
    assert not flowsim.explore(scenario, max_faults=0, max_runs=20)
    cut_short = flowsim.explore(scenario, max_runs=3)
    assert (bool(cut_short), cut_short.runs, cut_short.exhaustive) == (False, 3, False)
    assert "2 of 48 single faults" in cut_short.coverage
    with pytest.raises(flowsim.InputError, match="no job has the id or name 'x'"):
        flowsim.explore(scenario, may_fail="x")


def test_processors_that_differ_from_run_to_run_are_refused():
    with pytest.raises(flowsim.InputError, match="two runs of the scenario differed"):
        flowsim.explore(ORDER, processors={"cards": lambda job: secrets.token_hex()})


@pytest.mark.parametrize("path", FOR_ANY_ENGINE, ids=lambda path: path.name)
def test_writing_a_scenario_out_keeps_its_run(path):
    assert flowsim.run(written_out(read_scenario(path))).to_json() == flowsim.run(path).to_json()


@settings(max_examples=10)
@given(flow_trees(max_jobs=6, policies=[None, "failParentOnFailure", "ignoreDependencyOnFailure"]))
def test_a_flow_can_stick_just_when_a_child_has_no_policy(flow):
    nodes = [flow]
    for node in nodes:
        nodes += node["children"]
    careless = any(set(node["opts"]) == {"jobId"} for node in itertools.islice(nodes, 1, None))
    scenario = {"flows": [flow], "workers": [{"queueName": "work"}]}
    assert bool(flowsim.explore(scenario, vary=["failures"], max_runs=7)) == careless


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)

    def flowsim_command(*args):
        return CliRunner().invoke(app, list(map(str, args))).exit_code

    found, bounds = tmp_path / "found.flow.yaml", ["--max-runs", "15"]
    explore = ["explore", "scenarios/car.flow.yaml", "--save", found, *bounds]
    assert flowsim_command(*explore, "--table", tmp_path / "table.csv") == 1
    assert "stuck" in (tmp_path / "table.csv").read_text()
    assert flowsim_command("run", found) == 1
    assert flowsim_command(*explore) == 2
    assert flowsim_command("explore", "scenarios/car.flow.yaml", "--vary", "order", *bounds) == 0


def test_an_error_that_reads_like_a_stall_excuses_nothing():
    def fail_if_run_again(job):
        if job.attemptsStarted > 1:
            raise RuntimeError("job stalled more than allowable limit")

    scenario = {"flows": [job("x")], "workers": [{"queueName": "q"}]}
    scenario |= {"behaviors": [{"duration": 10}], "expect": {"outcome": "completed"}}
    found = flowsim.explore(
        scenario, processors={"q": fail_if_run_again}, vary="crashes", max_faults=1
    )
    assert "should be completed" in found.finds[0].problem


def test_a_find_that_does_not_repeat_says_so(tmp_path):
    def fails_once(result):
        if result.record.faults and not (tmp_path / "seen").exists():
            (tmp_path / "seen").touch()
            return False
        return True

    scenario = {"flows": [job("x")], "workers": [{"queueName": "q"}]}
    found = flowsim.explore(scenario, fails_once, vary="crashes", max_faults=1)
    assert (found.finds, found.exhaustive) == ([], False)
    with pytest.raises(AssertionError, match=r"(?s)^No verdict.*Run 2 went wrong, but did not"):
        found.expect()


def test_state_that_a_faulty_run_leaves_behind_is_not_blamed_on_a_fault(tmp_path):
    def fails_from_then_on(result):
        if result.record.faults:
            (tmp_path / "left").touch()
        return not (tmp_path / "left").exists()

    scenario = {"flows": [job("x")], "workers": [{"queueName": "q"}]}
    found = flowsim.explore(scenario, fails_from_then_on, vary="crashes", max_faults=1)
    assert (found.finds, found.exhaustive) == ([], False)
    assert "state leaks between runs" in repr(found)


def test_an_object_that_runs_must_share_is_named(tmp_path):
    with (tmp_path / "ledger").open("w") as ledger:
        processors = {"cards": lambda job: ledger.write(job.id)}
        found = flowsim.explore(ORDER, processors=processors, vary="crashes", max_faults=1)
    assert (found.exhaustive, "TextIOWrapper" in found.coverage) == (False, True)


def test_a_search_of_single_faults_stops_when_they_are_done():
    scenario = {"flows": [job("x")], "workers": [{"queueName": "q"}]}
    found = flowsim.explore(scenario, vary="crashes", max_faults=1, max_runs=500)
    # The job is active, is finishing, and has completed.
    assert (found.runs, found.exhaustive) == (1 + 3, True)
    assert repr(found).startswith("Found nothing in 4 runs.\nExhaustive: every single fault, ")


def test_an_error_in_the_check_while_shrinking_keeps_the_find():
    def needs_b(result):
        return result.jobs.query("name == 'b'").state.item() and result.outcome != "stuck"

    flow = job("root", job("a"), job("b", ignoreDependencyOnFailure=True))
    (find,) = flowsim.explore({"flows": [flow], "workers": WORKERS}, needs_b, max_runs=3).finds
    assert names(find) == ["a", "b", "root"]


def test_an_id_is_not_read_as_a_glob():
    flow = job("root", job("row[1]", ignoreDependencyOnFailure=True), job("row1"))
    found = flowsim.explore(
        {"flows": [flow], "workers": WORKERS}, may_fail="row[1]", vary="failures"
    )
    assert (bool(found), list(found.failures.outcome)) == (False, ["completed"])
