"""flowsim against Node BullMQ on a real Redis, in real time."""

import json
import subprocess

import pytest
from helpers import EXAMPLES, LIVE_CASES, ROOT, job

import flowsim
from conformance.compare import differences
from conformance.live import check, play

pytestmark = pytest.mark.usefixtures("node_and_redis")

TAKE_MINUTES = ("random-load.flow.yaml", "import.flow.yaml", "day.flow.yaml")
CASES = [path for path in [*EXAMPLES, *LIVE_CASES] if path.name not in TAKE_MINUTES]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.name.split(".")[0])
def test_real_bullmq_does_the_same(path):
    assert check(path) == []


def test_the_real_run_is_its_own():
    def scenario(**opts):
        return {
            "flows": [job("parent", job("child", **opts))],
            "workers": [{"queueName": "q"}],
            "behaviors": [{"match": {"name": "child"}, "fail": "broken"}],
        }

    real, _ = play(scenario())
    other = json.loads(flowsim.run(scenario(failParentOnFailure=True)).to_json())
    found = differences(real, other, lambda time: 1000)
    assert "state of q/parent: real 'waiting-children', simulated 'failed'" in found


def test_pages_add_up_to_the_same_children(redis_url):
    """Cursors differ from server to server, so the union of the pages is compared."""
    sizes = {"done": 600, "ignored": 600, "pending": 70, "fatal": 30}
    policies = {"ignored": "ignoreDependencyOnFailure", "fatal": "failParentOnFailure"}
    children = [
        job(
            f"{kind}{n}",
            queue="idle" if kind == "pending" else "q",
            **{policies.get(kind, "lifo"): True},
        )
        for kind, size in sizes.items()
        for n in range(size)
    ]
    flow = job("parent", *children, queue="top")
    output = subprocess.run(
        ["node", ROOT / "conformance" / "pages.cjs", redis_url],
        input=json.dumps(flow),
        capture_output=True,
        text=True,
        check=True,
        timeout=60,
    )
    real = json.loads(output.stdout)

    def process(job):
        if not job.name.startswith("done"):
            raise RuntimeError("broken")

    sim = flowsim.Simulation()
    sim.add_flow(flow)
    sim.add_worker("q", process)
    sim.run()
    for kind, real_pages in real.items():
        pages, cursor = [], 0
        while len(pages) < (3 if kind == "failed" else 1000):
            page = sim.job("parent").getDependencies({kind: {"cursor": cursor, "count": 20}})
            pages.append(list(page[kind]))
            if not (cursor := page[f"next{kind.title()}Cursor"]):
                break
        assert len(pages) > 1
        assert len(real_pages) > 1
        if kind == "failed":  # Node never gets past the first page
            assert list(map(len, pages)) == list(map(len, real_pages)) == [20, 0, 0]
        else:
            assert set().union(*pages) == set().union(*real_pages)
