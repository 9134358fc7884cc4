"""Over random scenarios with faults, findings state only facts, and their remedies work.

The facts are checked against the scenario and the record's plain rows, without the finders' code.
"""

import re
from copy import deepcopy
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import QUEUES, TIMES, scenarios

import flowsim
from flowsim.record.format import ENDED
from flowsim.results.history import Transition
from flowsim.results.why.critical_path import CriticalPaths
from flowsim.support.times import readable

LATE = 3_600_000  # after all that a scenario does by itself
READY = ("waiting", "prioritized", "delayed")


def nodes_of(scenario):
    nodes = list(scenario["flows"])
    for node in nodes:  # grows as it goes
        nodes += node.get("children", [])
    return nodes


@st.composite
def troubled_scenarios(draw):
    scenario = draw(scenarios())
    names = st.sampled_from([node["name"] for node in nodes_of(scenario)])
    workers = st.sampled_from([worker["name"] for worker in scenario["workers"]])

    def action(call, *args, **target):
        fields = {"at": TIMES, "call": st.just(call), "args": st.tuples(*args).map(list)}
        return st.fixed_dictionaries(fields | target)

    faults = st.one_of(
        action("evict", names),
        action("outage", st.sampled_from([30, 400])),
        action("freeze", st.sampled_from([30, 400]), worker=workers),
        action("close", st.booleans(), worker=workers),
        *(action(call, worker=workers) for call in ("crash", "restart", "pause")),
        action("pause", queue=QUEUES),
        action("setGlobalConcurrency", st.integers(0, 1), queue=QUEUES),
    )
    scenario["actions"] += draw(st.lists(faults, min_size=1, max_size=3))
    for worker in scenario["workers"]:
        worker["opts"]["maxStalledCount"] = draw(st.integers(0, 1))
    return scenario


class Facts:
    """Has a method for each kind of finding, which checks it for one of its jobs."""

    def __init__(self, scenario, result):
        self.scenario, self.record, self.jobs = scenario, result.record, result.record.jobs
        self.rows = [Transition(*row) for row in result.record.transitions]

    def changes(self, job):
        return [row for row in self.rows if row.job == job]

    def adds(self, job_id):
        return [row for row in self.rows if row.before is None and self.jobs[row.job].id == job_id]

    def stalls(self, job):
        """The start and the end of each attempt that stalled."""
        pairs = pairwise(self.changes(job))
        return [(start, end) for start, end in pairs if end.script == "moveStalledJobsToWait"]

    def statuses(self, job):
        return {w.status for w in self.record.workers if w.queue_key == self.jobs[job].queue_key}

    def calls(self, job, *methods):
        calls = self.record.calls
        return [c for c in calls if c.call in methods and c.target == self.jobs[job].queue]

    def faults(self, start, end, *kinds):
        """Those of the attempt's worker, and outages, that overlap the attempt."""
        return [
            fault
            for fault in self.record.faults
            if fault.fault in kinds
            and (fault.fault == "outage" or fault.target == start.worker)
            and fault.time <= end.time
            and start.time <= (fault.until or fault.time)
        ]

    def failed_child(self, job, finding):
        row = self.jobs[job]
        assert (row.state, self.jobs[row.parent].state) == ("failed", "waiting-children")
        assert job in self.record.pending[row.parent]
        assert (row.policy is None) == ("has no failure policy" in finding.message)

    def failure(self, job, finding):
        assert any(row.state == "failed" for row in self.changes(job))

    def stalled_too_often(self, job, finding):
        limits = [worker["opts"]["maxStalledCount"] for worker in self.scenario["workers"]]
        assert self.jobs[job].last_finish == "failed"
        assert len(self.stalls(job)) > min(limits)

    def paused_queue(self, job, finding):
        assert self.jobs[job].state in READY
        assert self.calls(job, "pause", "resume", "obliterate")[-1].call != "resume"

    def workers_stopped(self, job, finding):
        assert self.jobs[job].state in READY
        assert "running" not in self.statuses(job)
        assert all(status in finding.message for status in self.statuses(job))

    def crashed_worker(self, job, finding):
        assert self.jobs[job].state in (*READY, "active")
        assert "running" not in self.statuses(job)
        assert any(
            fault.fault in ("crash", "close", "restart") for fault in self.record.faults
        ) or ("lost its lock" in finding.message)

    def queue_full(self, job, finding):
        queue = self.jobs[job].queue
        limit = int(re.search(r"concurrency was set to (\d+)", finding.message)[1])
        assert self.calls(job, "setGlobalConcurrency")
        assert sum((row.queue, row.state) == (queue, "active") for row in self.jobs) >= limit

    def lost_job(self, job, finding):
        removals = [row for row in self.changes(job) if row.script == "eviction"]
        assert any(row.before not in ENDED for row in removals)

    def lost_child(self, job, finding):
        assert self.jobs[job].state == "removed"
        assert job in self.record.pending[self.jobs[job].parent]
        assert ("evicted" in finding.message) == (self.changes(job)[-1].script == "eviction")

    def never_released(self, job, finding):
        assert self.jobs[job].state == "waiting-children"
        pending = [self.jobs[child].state for child in self.record.pending[job]]
        assert not pending or "completed" in pending

    def ran_twice(self, job, finding):
        start, end = self.stalls(job)[0]
        assert self.changes(job)[-1].attempt > start.attempt
        claims = {
            "died": ("crash", "restart"),
            "was closed": ("close",),
            "was unreachable": ("outage",),
        }
        for words, kinds in claims.items():
            assert words not in finding.message or self.faults(start, end, *kinds)

    def blocked_event_loop(self, job, finding):
        unfinished = [(self.changes(job)[-1], self.rows[-1]._replace(time=LATE))]
        attempts = self.stalls(job) + unfinished
        assert any(self.faults(start, end, "freeze") for start, end in attempts)

    def removed_on_fail(self, job, finding):
        assert (self.jobs[job].policy, self.jobs[job].state) == (None, "removed")
        assert any(row.state == "failed" for row in self.changes(job))
        removed_at = self.changes(job)[-1].time
        parent = [row for row in self.changes(self.jobs[job].parent) if row.time >= removed_at]
        assert any(row.state in ("active", "completed", *READY) for row in parent)

    def cleared_children(self, job, finding):
        assert any(call.call in ("clean", "drain", "obliterate") for call in self.record.calls)

    def work_after_failure(self, job, finding):
        root = job
        while self.jobs[root].parent is not None:
            root = self.jobs[root].parent
        failed_at = max(row.time for row in self.changes(root) if row.state == "failed")
        last = self.changes(job)[-1]
        ends = [row.time for row in self.changes(job) if row.before == "active"]
        assert last.state == "active" or max(ends) >= failed_at

    def leftovers(self, job, finding):
        assert self.jobs[job].state != "removed"
        while self.jobs[job].parent is not None:
            job = self.jobs[job].parent
        assert self.jobs[job].state == "removed"

    def kept_past_age(self, job, finding):
        assert self.jobs[job].state in ("completed", "failed")
        assert self.changes(job)[-1].time + 100 < self.record.end_time

    def pending_sibling(self, job, finding):
        errors = [row.error for row in self.record.errors if row.job == job]
        assert any("pending dependencies" in error for error in errors)

    def overtaken(self, job, finding):
        assert '"priority":1' in self.jobs[job].options
        waits = [row.time for row in self.changes(job) if row.state == "prioritized"]
        queue, starts = self.jobs[job].queue, [row for row in self.rows if row.state == "active"]
        later = [row for row in starts if self.changes(row.job)[0].time > waits[0]]
        assert any(self.jobs[row.job].queue == queue for row in later)

    def added_twice(self, job, finding):
        names = [row.name for row in self.jobs if row.parent == job]
        assert len(set(names)) < len(names)

    def dropped_add(self, job, finding):
        drop = self.record.drops[job[1]]
        assert all(row.time != drop.time for row in self.adds(drop.id))
        assert drop.cause != "missing-parent" or self.jobs[drop.parent].state == "removed"

    def worker_error(self, job, finding):
        assert any(row.error and row.error in finding.message for row in self.record.worker_events)

    def times(self):
        """Every time that the record holds, as findings write it."""
        record = self.record
        tables = self.rows, record.faults, record.calls, record.errors, record.refusals
        tables += record.drops, record.worker_events, record.settings
        times = {row[0] for table in tables for row in table} | {record.end_time}
        times |= {fault.until for fault in record.faults if fault.until}
        return set(map(readable, times))


@settings(max_examples=200)
@given(troubled_scenarios())
def test_each_fact_that_an_explanation_states_is_true(scenario):
    result = flowsim.run(scenario)
    check_findings(Facts(scenario, result), result)
    check_waits(Facts(scenario, result), result)


def check_findings(facts, result):
    found = result.explain().found
    for finding in found:
        # No processor here makes a mistake, so a kind with no check is a false accusation.
        check = getattr(facts, finding.kind.replace("-", "_"))
        for job in finding.jobs:
            check(job, finding)
        times = re.findall(
            r"\b(?:at|from|since) (\d[\d.]*m?s|\d+[mh](?: \d+[sm])?)", finding.message
        )
        assert set(times) <= facts.times(), finding.message
    lost = {row.job for row in facts.rows if row.script == "eviction" and row.before not in ENDED}
    assert lost <= {job for f in found if f.kind.startswith("lost-") for job in f.jobs}
    assert result.outcome != "completed" or not lost
    assert result.outcome not in ("stuck", "failed") or any(finding.roots for finding in found)


def check_waits(facts, result):
    record = result.record
    paths = CriticalPaths(result.history)
    for job in range(len(record.jobs)):
        for step in paths.back_from(result.history.positions[job][-1]):
            now, queue = step.start, record.jobs[step.job].queue_key
            latest = {row.job: row for row in facts.rows if row.time <= now}
            active = [
                row
                for row in latest.values()
                if row.state == "active" and record.jobs[row.job].queue_key == queue
            ]
            alive = [
                worker
                for worker in record.workers
                if worker.queue_key == queue
                and worker.started_at
                <= now
                < (LATE if worker.stopped_at is None else worker.stopped_at)
            ]
            so_far = [fault for fault in record.faults if fault.time <= now]
            lasting = {f.fault for f in so_far if now < (f.reconnects_at or f.until or 0)}
            acted_on = {fault.target for fault in so_far}
            full = {
                w.name for w in alive if sum(r.worker == w.name for r in active) >= w.concurrency
            }
            is_true = {
                "waiting for a worker": full and all(w.name in full | acted_on for w in alive),
                "waiting to be fetched": alive,
                "no live worker": all(worker.name in acted_on for worker in alive),
                "workers paused": any(fault.fault == "pause" for fault in so_far),
                "blocked event loop": "freeze" in lasting,
                "outage": "outage" in lasting,
                "global concurrency": facts.calls(step.job, "setGlobalConcurrency"),
                "paused": facts.calls(step.job, "pause", "obliterate"),
                "running": latest[step.job].state == "active",
            }
            assert is_true.get(step.phase, True), step


def remedied(scenario, finding, job):
    """The scenario with the finding's remedy applied, or None if that takes more than settings."""
    fixed, remedy = deepcopy(scenario), finding.remedy

    def later(call, *args, **target):
        fixed["actions"].append({"at": LATE, "call": call, "args": list(args), **target})

    own_workers = [worker for worker in fixed["workers"] if worker["queueName"] == job.queue]
    if "Call resume() on the queue" in remedy:
        later("resume", queue=job.queue)
    elif "Raise the limit with setGlobalConcurrency" in remedy:
        later("setGlobalConcurrency", 100, queue=job.queue)
    elif "call resume() on the paused worker" in remedy:
        for worker in own_workers:
            later("resume", worker=worker["name"])
    elif re.search("start a (new )?worker", remedy, re.IGNORECASE):
        fixed["workers"].append({"queueName": job.queue, "name": "new", "at": LATE})
    elif "retry or remove the child" in remedy:
        later("remove", job=job.id)
    elif "noeviction" in remedy:
        fixed["actions"] = [action for action in fixed["actions"] if action["call"] != "evict"]
    elif finding.kind == "stalled-too-often" and "maxStalledCount" in remedy:
        for worker in own_workers:
            worker["opts"]["maxStalledCount"] = 100
    elif re.search("raise lockDuration", remedy, re.IGNORECASE):
        for worker in own_workers:
            worker["opts"]["lockDuration"] = 60_000
    elif "Give every job in the queue a priority" in remedy:
        for node in nodes_of(fixed):
            node["opts"]["priority"] = node["opts"].get("priority") or 2
        for behavior in fixed["behaviors"]:
            for node in behavior.get("addChildren", ()):
                node["opts"] = {"priority": 2}
    elif "turn removeOnFail off" in remedy:
        for node in nodes_of(fixed):
            node["opts"].pop("removeOnFail", None)
    elif call := re.search(r"clean\((\d+), 0, '(\w+)'\)", remedy):
        later("clean", int(call[1]), 0, call[2], queue=job.queue)
    else:
        return None
    return fixed


def symptoms(result):
    """Each finding, by its kind and the id of each of its jobs."""
    jobs = result.record.jobs
    return {
        (finding.kind, jobs[job].id): (finding, jobs[job])
        for finding in result.explain().found
        for job in finding.jobs
        if isinstance(job, int)
    }


@pytest.mark.slow
def test_applying_a_remedy_ends_its_finding():
    tried = set()

    @settings(max_examples=150)
    @given(troubled_scenarios())
    def check(scenario):
        for symptom, (finding, job) in list(symptoms(flowsim.run(scenario)).items())[:3]:
            if fixed := remedied(scenario, finding, job):
                tried.add(finding.kind)
                assert symptom not in symptoms(flowsim.run(fixed)), finding.sentence

    check()
    assert len(tried) >= 6, tried
