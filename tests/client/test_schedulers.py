"""Job schedulers. tests/fidelity/test_oracle.py compares whole runs with the real client's."""

import json
import subprocess
from datetime import datetime
from random import Random

import pytest
from helpers import ROOT, times

import flowsim
from flowsim.client.cron import next_time, zone_named
from flowsim.record.format import EPOCH
from flowsim.timing.start import start_ms

MINUTE, HOUR = 60_000, 3_600_000
CHANGES = {
    "Europe/Paris": ["2025-03-30T01:00", "2025-10-26T01:00"],
    "America/St_Johns": ["2025-03-09T05:30", "2025-11-02T04:30"],
    "America/Santiago": ["2025-04-06T03:00", "2025-09-07T04:00"],
    "Africa/Cairo": ["2025-04-24T22:00", "2025-10-30T21:00"],
}
FIELDS = [
    ["", "", "*", "*/20", "59"],
    ["*", "0", "30", "*/15", "5-50/9", "0,59", "0,0-5", "60"],
    ["*", "?", "0", "1", "2", "3", "23", "1-3", "*/2", "0-23", "2,22"],
    ["*", "*", "*", "?", "*/2", "L", "26,30", "31", "LW"],
    ["*", "*", "*", "*", "mar-NOV", "2", "10/1"],
    ["*", "*", "*", "?", "0", "7", "*/2", "SUN#1", "0L", "FRIL", "6-7", "0,7", "sat-sun"],
]
CRON_PARSER = """
const { CronExpressionParser } = require('cron-parser');
const next = ([pattern, tz, now]) => {
  try {
    return CronExpressionParser.parse(pattern, { tz, currentDate: now }).next().getTime();
  } catch {
    return null;
  }
};
console.log(JSON.stringify(JSON.parse(require('fs').readFileSync(0)).map(next)));
"""


def upsert(repeat, at=0):
    return {"at": at, "queue": "q", "call": "upsertJobScheduler", "args": ["s", repeat]}


def run(*actions, duration=0, **more):
    scenario = {"workers": [{"queueName": "q", "name": "w"}], "behaviors": [{"duration": duration}]}
    return flowsim.run(scenario | {"actions": list(actions)} | more, progress=False)


def kinds(result):
    return [finding.kind for finding in result.explain().found]


@pytest.mark.usefixtures("node_and_redis")
def test_patterns_are_due_when_cron_parser_says():
    random, cases, ours = Random(1), [], []
    for _ in range(1500):
        zone, pattern = random.choice(list(CHANGES)), " ".join(map(random.choice, FIELDS))
        away = random.choice([random.randint(-8, 8) * 15 * MINUTE, random.randint(-HOUR, HOUR)])
        cases.append([pattern, zone, start_ms(random.choice(CHANGES[zone])) + away])
        try:
            ours.append(next_time(pattern, zone_named(zone), cases[-1][2]))
        except ValueError:
            ours.append(None)
    real = subprocess.check_output(
        ["node", "-e", CRON_PARSER], input=json.dumps(cases).encode(), cwd=ROOT
    )
    assert list(zip(cases, ours, strict=True)) == list(zip(cases, json.loads(real), strict=True))
    assert 100 < ours.count(None) < 1000


@pytest.mark.parametrize(
    ("repeat", "message"),
    [
        ({"pattern": "H * * * *"}, "in place of H"),
        ({"pattern": "0 25 * * *"}, "'25' is no hour"),
        ({"pattern": "0 0 30 2 *"}, "one of these months"),
        ({"pattern": "* * * * *", "tz": "Europe/Pariss"}, "Did you mean 'Europe/Paris'"),
        ({"every": 5, "startDate": "tomorrow"}, "ISO date"),
        ({"every": 5, "endDate": "2025-02-30"}, "endDate"),
        ({"every": 5, "endDate": 60_000}, "End date must be greater"),
        ({"every": 5, "pattern": "* * * * *"}, "Both .pattern and .every"),
        ({"cron": "* * * * *"}, "cron"),
        ({}, "Either .pattern or .every"),
        ({"pattern": "0 2 * * *", "tz": "Australia/Lord_Howe"}, "from 02:00 to 02:30"),
    ],
)
def test_what_cannot_be_followed_is_refused(repeat, message):
    with pytest.raises(flowsim.InputError, match=message):
        run(upsert(repeat), start="2025-10-04", until="1d")


@pytest.mark.parametrize("owner", ["queue", "worker"])
def test_a_repeat_strategy_is_refused_once_it_would_matter(owner):
    opts = {owner: {"settings": {"repeatStrategy": lambda *_: 0}}}
    with flowsim.Simulation(progress=False) as sim:
        sim.add_worker("q", lambda job: None, opts.get("worker"))
        queue = sim.queue("q", opts.get("queue"))

        def repeat(**how):
            queue.upsertJobScheduler("s", {"limit": 2, **how})
            return sim.run()

        assert repeat(every=5).outcome == "completed"
        with pytest.raises(flowsim.InputError, match="repeatStrategy"):
            repeat(pattern="@hourly")


def test_from_python_and_from_a_processor():
    async def process(job):
        if (await job.queue.getJobScheduler(job.repeatJobKey))["iterationCount"] > 2:
            await job.queue.removeJobScheduler("s")
        return [job.data, job.opts["attempts"]]

    with flowsim.Simulation(start="2025-01-01", progress=False) as sim:
        queue = sim.queue("q", {"defaultJobOptions": {"attempts": 4}})
        repeat = {"every": "1h", "startDate": datetime(2025, 1, 1, 9)}
        first = queue.upsertJobScheduler("s", repeat, {"data": 7})
        assert (first.name, first.delay, queue.getJobSchedulersCount()) == ("s", 9 * HOUR, 1)
        with pytest.raises(flowsim.BullMQError, match="belongs to a job scheduler"):
            first.remove()
        sim.add_worker("q", process)
        assert times(sim.run(), "completed") == [9 * HOUR, 10 * HOUR]
        assert [job.returnvalue for job in queue.getCompleted()] == [[7, 4]] * 2
        assert (queue.getJobSchedulers(), queue.getJobScheduler("s")) == ([], None)


def test_the_example_skips_what_its_comment_says():
    jobs = flowsim.run(ROOT / "scenarios" / "scheduler.flow.yaml").jobs.dropna(subset="started_at")
    starts = {name: list(group.started_at // MINUTE) for name, group in jobs.groupby("name")}
    assert starts == {"backup": [90], "sync": [0, 25, 50, 75]}


def test_a_scheduler_with_no_end_needs_until_or_a_removal():
    endless = run(upsert({"every": "1s"}), patience=0.1)
    assert (endless.outcome, "`until`" in endless.stop_reason) == ("unfinished", True)
    stopped = run(upsert({"every": "1s"}), patience=0.1, until="99500ms")
    assert (stopped.outcome, len(times(stopped, "completed")), kinds(stopped)) == (
        "unfinished",
        100,
        [],
    )
    removal = {"at": 99_500, "queue": "q", "call": "removeJobScheduler", "args": ["s"]}
    removed = run(upsert({"every": "1s"}), removal, patience=0.1)
    assert (removed.outcome, len(times(removed, "completed")), kinds(removed)) == (
        "completed",
        100,
        [],
    )


def test_a_flows_latency_counts_from_when_its_job_was_due():
    flows = run(upsert({"pattern": "@hourly", "limit": 2}), duration="1m").flows
    assert flows[["added_at", "latency", "running"]].to_numpy().tolist() == [
        [HOUR, MINUTE, MINUTE],
        [2 * HOUR, MINUTE, MINUTE],
    ]


def test_a_scheduler_that_lost_its_next_job_is_dead():
    lose = {"at": "90s", "call": "evict", "args": [f"repeat:s:{EPOCH + 2 * MINUTE}"]}
    assert "dead-scheduler" in kinds(run(upsert({"every": "1m"}), lose))


def test_a_scheduler_is_not_dead_while_its_job_may_start_again():
    """The worker crashes between fetching the job and adding the next."""
    crash = {"when": {"becomes": "active"}, "worker": "w", "call": "crash"}
    restart = {"at": "1m", "worker": "w", "call": "restart"}
    actions = upsert({"every": "1h"}), crash, restart
    early = run(*actions, until="50s", latency=5)
    assert (len(early.jobs), "dead-scheduler" in kinds(early)) == (1, False)
    assert len(times(run(*actions, until="90m", latency=5), "completed")) == 2
