"""Every remedy is tested by applying it. The runs are in the folder remedies."""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import get_args

import ormsgpack
import pytest
from helpers import ROOT, job
from remedies import CASES, node_applications, stuck_flows

import flowsim
from flowsim.hosts.upserts import check_upsert
from flowsim.record.format import DropRow, RefusalRow
from flowsim.results.history import History
from flowsim.results.why.explanation import Explanation
from flowsim.results.why.findings import Kind


@cache
def outcome_of(run, fix):
    """The result, and the other kinds of finding that the case says it may have."""
    outcome = run(fix)
    return outcome if isinstance(outcome, tuple) else (outcome, set())


def test_every_kind_of_finding_has_a_case_and_is_documented():
    kinds = set(get_args(Kind))
    assert {case.kind for case in CASES if case.fixes} == kinds
    rows = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/explaining.md").read_text(), re.M)
    assert kinds <= set(rows)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.run.__name__)
def test_the_finding_comes_first_and_each_remedy_ends_it(case, request):
    if case.run.__module__ == node_applications.__name__:
        request.getfixturevalue("npm_bullmq")
    result, may_remain = outcome_of(case.run, None)
    explanation = result.explain()
    finding = next((f for f in explanation.found if f.kind == case.kind), None)
    assert finding is not None, explanation
    assert finding is explanation.found[0] or explanation.found[0].kind in may_remain
    assert [words for words in case.says if words not in finding.sentence] == [], finding.sentence
    for fix, words in case.fixes.items():
        assert words in finding.remedy
        fixed, may_remain = outcome_of(case.run, fix)
        left = {finding.kind for finding in fixed.explain().found}
        assert left <= may_remain - {case.kind}, f"after {fix!r}: {fixed.explain()}"


@pytest.mark.usefixtures("npm_bullmq")
@pytest.mark.parametrize(
    ("cause", "words"), [("duplicate", "had the same id"), ("deduplicated", "deduplication id")]
)
def test_a_dead_schedulers_dropped_add_is_told_as_what_it_was(cause, words):
    """Only versions that the tests do not install drop a scheduler's next job in these ways."""
    result, _ = outcome_of(node_applications.a_scheduler_that_was_removed_and_upserted, None)
    (last,) = result.explain().found[0].jobs
    record = replace(result.record, drops=[DropRow(5000, "next", cause, last, None)])
    (finding,) = Explanation(History(record)).found
    assert words in finding.message


@pytest.mark.parametrize(
    ("version", "works"), [("5.52.2", True), ("5.52.3", False), ("5.58.1", False), ("5.58.2", True)]
)
def test_retrying_a_failed_parent_is_offered_only_where_it_works(version, works):
    """By BullMQ's changelog, 5.52.3 began to refuse such a parent, and 5.58.2 mended that."""
    result, _ = outcome_of(stuck_flows.only_the_child_was_retried, None)
    record = replace(result.record, scripts=f"bullmq {version} (npm)")
    (finding,) = Explanation(History(record)).found
    assert ("retry 'p'" in finding.remedy) == works


@pytest.mark.usefixtures("npm_bullmq")
def test_a_rate_limit_that_no_fetch_reports_is_no_silence():
    code = """
    const limiter = { max: 10, duration: 1000 };
    const worker = new Worker('q', async () => {
      if (Date.now() % 86_400_000 > 1000) return;
      await worker.rateLimit(300_000);
      throw Worker.RateLimitError();
    }, { connection, limiter });
    await queue.add('c', {});
    """
    why = node_applications.run_node(code, None, "bullmq4").explain()
    assert (why.found, why.bottleneck.phase) == ([], "rate limit")


def test_a_job_that_a_script_left_out_of_every_list_is_lost():
    """Some versions of BullMQ's own scripts do this, so the write here bypasses the record."""
    sim = flowsim.Simulation()
    sim.add_flow(job("c", delay=1000))
    sim.run_until(10)
    sim.world.connection.engine.command("ZREMRANGEBYRANK", "bull:q:delayed", 0, -1)
    sim.add_worker("q")
    (finding,) = sim.run().explain().found
    assert finding.kind == "lost-job"
    assert "no longer lists it" in finding.message


def test_a_policy_is_read_from_the_options_where_the_parent_field_lacks_it():
    """BullMQ 5.7 stores a child's ignoreDependencyOnFailure in that way."""
    sim = flowsim.Simulation()
    sim.add_flow(job("p"))
    sim.run_until(10)
    connection = sim.world.connection
    stored = {"name": "c", "opts": '{"idof":true}', "parentKey": "bull:q:p", "parent": "{}"}
    connection.engine.command("HSET", "bull:q:c", *chain(*stored.items()))
    connection.engine.command("LPUSH", "bull:q:wait", "c")
    connection.recorder.absorb(10, "addStandardJob")
    assert sim.result().record.jobs[1].policy == "ignoreDependencyOnFailure"


@pytest.mark.parametrize(("every", "ignored"), [(1000, []), (4000, [["every"]])])
def test_an_upsert_is_compared_with_what_redis_holds(every, ignored):
    sim = flowsim.Simulation()
    sim.queue("q").upsertJobScheduler("tick", {"every": 1000})
    recorder, notes = sim.world.recorder, sim.world.notes
    packed = ormsgpack.packb({"every": every}).decode("latin-1")
    words = ["EVALSHA", "digest", "1", "bull:q:repeat", "0", packed, "tick", "{}"]
    check_upsert(recorder, notes, 0, words)
    assert [row.settings for row in notes.ignored_upserts.values()] == ignored


def test_a_refusal_alone_does_not_show_a_finish_by_hand():
    """A client that sends a finish again, after losing its reply, is refused in the same way."""
    record = flowsim.run({"flows": [job("c")], "workers": [{"queueName": "q"}]}).record
    record = replace(record, refusals=[RefusalRow(record.end_time, 0, "moveToFinished", -2)])
    assert Explanation(History(record)).found == []


@pytest.mark.parametrize("package", ["bullmq4", "bullmq5.1", "bullmq5.34", "bullmq5", "bullmq"])
def test_no_remedy_names_what_a_version_lacks(npm_bullmq, package):
    """The package's own type declarations say which options and methods it has."""
    folder = npm_bullmq.parent / package
    version = json.loads((folder / "package.json").read_text())["version"]
    declarations = "".join(path.read_text() for path in folder.glob("dist/esm/**/*.d.ts"))
    declarations += (folder.parent / "ioredis/built/redis/RedisOptions.d.ts").read_text()
    known = {*re.findall(r"\w+", declarations), "BullMQ"}
    for case in CASES:
        if case.needs is None or case.needs in known:
            record = replace(
                outcome_of(case.run, None)[0].record, scripts=f"bullmq {version} (npm)"
            )
            for finding in Explanation(History(record)).found:
                named = set(re.findall(r"\b[A-Z]?[a-z]+[A-Z]\w+", finding.remedy))
                assert named - known == set(), finding.remedy
