"""flowsim against Node BullMQ on a real Redis, in real time."""

import json
import shlex
import subprocess

import pytest
from helpers import ROOT, job

import flowsim

pytestmark = pytest.mark.usefixtures("node_and_redis")

# Two runs of 100 ms, a backoff of 300 ms and the parent's 100 ms; one window of the limiter; the
# first check after a lock of 300 ms has lapsed.
LAST_EVENTS = {"flow": 600, "limiter": 400, "stall": 400}


@pytest.mark.parametrize("package", ["bullmq4", "bullmq5", "bullmq"])
def test_the_node_host_does_what_a_real_redis_and_clock_do(package, redis_url, capsys):
    """A busy machine can only make real events later, so nothing here depends on its speed."""
    command = ["node", str(ROOT / "conformance" / "real_time.cjs"), package, redis_url]
    real = json.loads(subprocess.check_output(command, timeout=60))
    flowsim.run({"latency": 1}, node=shlex.join(command), progress=False)
    virtual = json.loads(capsys.readouterr().out)
    for case, end in LAST_EVENTS.items():
        assert [row[:2] for row in virtual[case]] == [row[:2] for row in real[case]]
        assert end <= virtual[case][-1][2] <= end + 20  # its round trips
        assert real[case][-1][2] >= (300 if case == "stall" else end)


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
