import json
import subprocess
import sys
from pathlib import Path

import flowsim

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted(ROOT.glob("scenarios/*.flow.yaml"))
FOR_ANY_ENGINE = [path for path in EXAMPLES if not path.name.startswith("redis-")]
RECORDED = sorted(ROOT.glob("tests/recorded/scenarios/*.json"))
LIVE_CASES = sorted(ROOT.glob("conformance/scenarios/*.flow.yaml"))


def job(name, *children, queue="q", **opts):
    """A FlowJob whose id is its name."""
    opts = {"jobId": name, **opts}
    return {"name": name, "queueName": queue, "opts": opts, "children": list(children)}


def flowsim_command(*args, python_options=()):
    command = [sys.executable, *python_options, "-m", "flowsim", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=False)


def run_json(scenario, **options):
    return json.loads(flowsim.run(scenario, progress=False, **options).to_json())


def history(result, job_id):
    rows = result.timeline[result.timeline.job_id == job_id]
    return list(zip(rows.time, rows.to_state, strict=True))


def times(result, state):
    return list(result.timeline[result.timeline.to_state == state].time)


def assert_timeline_is_whole(result):
    """Each job's changes join up, agree with BullMQ's events, and end in its final state."""
    states = {}
    for row in result["timeline"]:
        key = row["queueName"], row["jobId"]
        assert row["from"] == (None if states.get(key) == "removed" else states.get(key))
        states[key] = row["to"]
    assert states == {(row["queueName"], row["id"]): row["state"] for row in result["jobs"]}
    for state in ("active", "completed", "failed"):
        moves = [(r["time"], r["jobId"]) for r in result["timeline"] if r["to"] == state]
        assert moves == [(r["time"], r["jobId"]) for r in result["events"] if r["event"] == state]
