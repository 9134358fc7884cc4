import json
import re

import jsonschema
import pytest
import yaml
from helpers import EXAMPLES, LIVE_CASES, RECORDED, ROOT, job, run_json

import flowsim
from flowsim.scenario.schema import json_schema

WORKERS = [{"queueName": "q"}]


def test_each_example_expects_something():
    assert [path for path in EXAMPLES if "expect" not in yaml.safe_load(path.read_text())] == []


def test_the_published_schema_is_current_and_fits_every_scenario():
    published = json.loads((ROOT / "docs" / "scenario.schema.json").read_text())
    assert published == json_schema(), "run: flowsim schema > docs/scenario.schema.json"
    validator = jsonschema.Draft202012Validator(published)
    for path in [*EXAMPLES, *LIVE_CASES, *RECORDED]:
        validator.validate(yaml.safe_load(path.read_text()))
    assert not validator.is_valid({"flows": [job("a", job("b", atempts=2))]})


def ids(flow):
    return [row["id"] for row in run_json({"flows": [flow]})["jobs"]]


def test_copies_get_suffixes():
    assert ids({**job("p", {**job("c"), "count": 2}), "count": 2}) == [
        *("p-1", "c-1-1", "c-1-2", "p-2", "c-2-1", "c-2-2")
    ]
    assert ids({**job("link", job("leaf")), "chain": 2}) == ["link-1", "link-2", "leaf"]


def test_generated_ids_are_unique_across_queues_and_copies():
    leaves = [{"name": "x", "queueName": queue, "count": 3} for queue in ("a", "b", "a")]
    assert len(set(ids({"name": "x", "queueName": "a", "count": 4, "children": leaves}))) == 40


def test_the_first_matching_behavior_wins():
    behaviors = [
        {"match": {"name": "a*", "queueName": "other"}, "returns": "wrong queue"},
        {"match": {"jobId": "ab"}, "returns": "id"},
        {"match": {"name": "a*"}, "returns": "glob"},
        {"match": {"name": "ac"}, "returns": "too late"},
        {"match": {"name": "[red]"}, "returns": "itself"},
    ]
    flows = [job(name) for name in ("ab", "ac", "[red]", "z")]
    result = run_json({"flows": flows, "workers": WORKERS, "behaviors": behaviors})
    assert [row["returnValue"] for row in result["jobs"]] == ["id", "glob", "itself", None]


def test_until_stops_a_run_only_if_more_would_happen():
    scenario = {"flows": [job("x")], "workers": WORKERS, "behaviors": [{"duration": "2s"}]}
    assert flowsim.run({**scenario, "until": 1999}).outcome == "unfinished"
    assert flowsim.run({**scenario, "until": "2s"}).outcome == "completed"
    assert flowsim.run({**scenario, "until": "7d"}).end_time == 2000


def test_running_leaves_the_users_dict_as_it_was():
    scenario = yaml.safe_load((ROOT / "scenarios" / "backoff.flow.yaml").read_text())
    before = json.dumps(scenario)
    flowsim.run(scenario)
    assert json.dumps(scenario) == before


def test_a_processor_takes_the_place_of_returns():
    def largest(job):
        return max(value["count"] for value in job.getChildrenValues().values())

    result = flowsim.run(ROOT / "scenarios/report.flow.yaml", processors={"report-parent": largest})
    assert result.end_time == 700
    assert result.unmet_expectations == ["returnValue of job 'report' should be 110, but is 100"]


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        ({"outcome": ["stuck", "failed"]}, "should be stuck or failed, but is completed"),
        ({"within": 199}, "within 199ms, but it ended at 200 ms"),
        ({"order": ["parent", "child"]}, "'parent' should finish before 'child'"),
        ({"jobs": {"ch*": "failed"}}, "state of job 'child' should be \"failed\""),
        ({"jobs": {"child": {"returnValue": True}}}, "should be true, but is 1"),
        ({"counts": {"completed": 3}}, "3 jobs should be completed, but 2 are"),
        ({"leftovers": 0}, "no job should be left in Redis"),
        ({"calls": [{"call": "getState", "result": "x"}]}, 'should give "x", but gave "active"'),
        ({"calls": [{"call": "getState", "error": "*"}]}, "should fail with '*'"),
        ({"calls": [{"target": "child", "call": "getState", "nth": 2}]}, "called 1 times"),
        ({"jobs": {"late": "completed"}}, "no job 'late' was added"),
    ],
)
def test_each_kind_of_expectation_can_fail(expect, message):
    flows = [job("parent", job("child")), job("x", jobId="child") | {"name": "late"}]
    behaviors = [{"duration": 100, "returns": 1, "calls": ["getState"]}]
    scenario = {"flows": flows, "workers": WORKERS, "behaviors": behaviors, "expect": expect}
    (unmet,) = flowsim.run(scenario).unmet_expectations
    assert message in unmet
    with pytest.raises(AssertionError, match=re.escape(message)):
        flowsim.run({**scenario, "expect": {}}).expect(**expect)


def test_expectations_that_hold():
    flowsim.run(ROOT / "scenarios/remove-flow.flow.yaml").expect(
        leftovers=0,
        repeats=0,
        counts={"removed": 3, "failed": 0},
        calls=[
            {"target": "export", "call": "remove", "nth": 1, "error": "*is locked*"},
            {"call": "remove", "result": None},
        ],
    )
    with pytest.raises(AssertionError, match=r"(?s)no job should run again.*Replay: flowsim run"):
        flowsim.run(ROOT / "scenarios/crash.flow.yaml").expect(repeats=0)
    with pytest.raises(flowsim.InputError, match="Did you mean 'outcome'"):
        flowsim.run(ROOT / "scenarios/car.flow.yaml").expect(outcom="failed")


def test_shuffle_changes_only_the_order_within_an_instant():
    scenario = {
        "flows": [job("parent", job("a"), job("b"))],
        "workers": [{"queueName": "q", "opts": {"concurrency": 2}}],
        "behaviors": [{"duration": 100}],
    }
    results = [flowsim.run({**scenario, "shuffle": seed}) for seed in range(12)]
    orders = {tuple(result.completion_order.job_id) for result in results}
    assert orders == {("a", "b", "parent"), ("b", "a", "parent")}
    assert {result.end_time for result in results} == {200}
