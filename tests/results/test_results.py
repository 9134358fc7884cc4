import csv
import pickle

import pandas as pd
import pytest
from helpers import ROOT, job

import flowsim
from flowsim.results.result import TABLES

NAMES = ["=1+1", "\x1b[31mred", "销售报告", "[red]", "<script>"]


@pytest.fixture(scope="module")
def retried():
    return flowsim.run(
        {
            "flows": [job("parent", job("flaky", attempts=2, backoff=50), job("steady"))],
            "workers": [{"queueName": "q", "name": "w"}],
            "behaviors": [
                {"match": {"name": "flaky"}, "duration": 100, "fail": "no", "failAttempts": 1},
                {"duration": 200, "returns": {"n": 1}},
            ],
        }
    )


def test_the_timeline_says_who_when_and_why(retried):
    rows = retried.timeline.query("job_id == 'flaky'").astype(object).fillna("")
    assert rows[["time", "to_state", "worker", "attempt", "reason"]].values.tolist() == [
        [0, "waiting", "", 0, ""],
        [0, "active", "w", 1, ""],
        [100, "delayed", "w", 1, "no"],
        [300, "waiting", "", 1, ""],  # due at 150, but promoted only by the next fetch
        [300, "active", "w", 2, ""],
        [400, "completed", "w", 2, ""],
    ]


def test_jobs_and_completion_order(retried):
    columns = ["depth", "wait_time", "run_time", "started_at", "finished_at", "attempts_made"]
    assert retried.jobs[columns].values.tolist() == [
        [0, 0, 200, 400, 600, 1],
        [1, 0, 200, 0, 400, 2],
        [1, 100, 200, 100, 300, 1],
    ]
    assert list(retried.jobs.parent_id.dropna()) == ["parent", "parent"]
    assert retried.jobs.return_value[0] == {"n": 1}
    assert list(retried.completion_order.job_id) == ["steady", "flaky", "parent"]


@pytest.mark.parametrize("table", TABLES)
def test_an_empty_table_has_the_same_columns_and_types(retried, table):
    empty, full = getattr(flowsim.Simulation().run(), table), getattr(retried, table)
    assert empty.empty
    assert empty.dtypes.astype(str).to_dict() == full.dtypes.astype(str).to_dict()


def test_a_result_survives_pickling():
    result = flowsim.run(ROOT / "scenarios" / "crash.flow.yaml")
    assert pickle.loads(pickle.dumps(result)).to_json() == result.to_json()


@pytest.fixture
def oddly_named(sim):
    sim.add_flow(job("parent", *({"name": name, "queueName": "q"} for name in NAMES)))
    sim.add_worker("q", lambda job: job.name)
    return sim.run()


def test_names_stay_text_in_a_terminal(oddly_named):
    assert "\x1b" not in str(oddly_named)
    assert all(name in str(oddly_named) for name in ["\\x1b[31mred", *NAMES[2:]])


def test_names_stay_text_in_a_spreadsheet(oddly_named, tmp_path):
    oddly_named.to_csv(tmp_path)
    assert list(pd.read_csv(tmp_path / "run.jobs.csv").name) == ["parent", "'=1+1", *NAMES[1:]]
    for path in tmp_path.iterdir():
        with path.open(encoding="utf-8-sig") as file:
            assert not [cell for row in csv.reader(file) for cell in row if cell.startswith("=")]
    with pytest.raises(flowsim.InputError, match="exists"):
        oddly_named.to_csv(tmp_path)


def test_a_folded_tree_still_shows_the_job_that_failed(sim):
    sim.add_flow(job("parent", *(job(f"child{n}") for n in range(500))))
    sim.add_worker("q", lambda job: 1 / (job.id != "child321"))
    text = str(sim.run())
    assert "child321 [q]  failed at 0ms: division by zero" in text
    assert "499 completed" in text


def test_diff_sees_what_an_application_or_a_call_returned():
    def app_returning(value):
        async def main():
            return value

        return flowsim.run_app(main)

    def reading(data):
        flow = {**job("j"), "data": data}
        return flowsim.run(
            {"flows": [flow], "actions": [{"queue": "q", "call": "getJob", "args": ["j"]}]}
        )

    assert not app_returning({"a": 1, "b": 2}).diff(app_returning({"b": 2, "a": 1}))
    assert "returned 1 → returned true" in repr(app_returning(1).diff(app_returning(True)))
    assert reading({"n": 1}).diff(reading({"n": 2}))
