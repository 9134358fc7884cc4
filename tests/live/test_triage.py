"""Triage of servers on which real Node BullMQ has left known troubles."""

import json
import re
import shutil
import time
from contextlib import ExitStack

import pytest
import redis
from incidents.servers import READER, as_reader, cluster_with_tls, node, valkey, wait_for
from prerequisites import require
from typer.testing import CliRunner

import flowsim
from flowsim.cli import app
from flowsim.store.private_server import private_server

pytestmark = pytest.mark.usefixtures("node_and_redis")

HOUR = 3_600_000
# Status, kind and queue; then the number of jobs, and the roots. production.cjs sets them up.
EXPECTED = [
    ("stuck", "failed-child", "{a}:steps", 3, ["failed-1", "failed-2", "failed-3"]),
    ("stuck", "no-worker", "{b}:steps", 2, ["stray-1", "stray-2"]),
    ("stuck", "failed-child", "{a}:steps", 1, ["climbed"]),
    ("stuck", "no-worker", "{a}:email", 2, ["typo"]),
    ("stuck", "paused-queue", "{a}:paused", 1, ["held"]),
    ("stuck", "lost-child", "{a}:steps", 1, ["lost"]),
    ("stuck", "unlisted-job", "{a}:emptied", 1, ["unlisted"]),
    ("stuck", "hung-processor", "{a}:hanging", 1, ["hung"]),
    ("stuck", "queue-full", "{a}:hanging", 1, ["hung"]),
    ("stuck", "crashed-worker", "{a}:dying", 1, ["orphaned"]),
    ("waiting", "rate-limited", "{a}:api", 2, ["limited"]),
    ("waiting", "backoff", "{a}:steps", 1, ["retrying"]),
    ("waiting", "delayed", "{a}:steps", 1, ["later"]),
    ("waiting", "delayed", "{a}:emptied", 1, ["unlisted"]),
]


def rows(triage):
    return [
        (row.status, row.kind, row.queue, row.jobs, [root.id for root in row.roots])
        for row in triage.findings.itertuples()
    ]


def production(stack, library, url, *cluster):
    stack.enter_context(node("production.cjs", library, url, *cluster))
    with (redis.RedisCluster if cluster else redis.Redis).from_url(url) as client:
        client.delete("{a}:steps:lost-1", "{a}:emptied:wait")
        client.zrem("{a}:steps:delayed", "lost-1")
        (hung,) = client.lrange("{a}:hanging:active", 0, -1)
        client.hincrby(b"{a}:hanging:" + hung, "processedOn", -2 * HOUR)
        client.hincrby("{a}:dying:orphaned-1", "processedOn", -2 * HOUR)
        client.hincrby("{a}:roots:failed-1", "timestamp", -3 * HOUR)
    return url


@pytest.fixture(scope="module")
def url(node_and_redis):
    with ExitStack() as stack:
        yield production(stack, "bullmq", stack.enter_context(private_server(READER)))


@pytest.fixture(scope="module")
def triage(url):
    return flowsim.explain(url, progress=False)


def test_every_cause_is_found_worst_first(triage):
    assert sorted(rows(triage)) == sorted(EXPECTED)
    assert rows(triage)[:2] == EXPECTED[:2]
    assert (triage.stuck, triage.unknown) == (12, [])
    found = triage.findings.set_index(["kind", "queue", "jobs"])
    assert 3 * HOUR < found.oldest_age["failed-child", "{a}:steps", 3] < 3.1 * HOUR
    assert "was refused" in found.message["failed-child", "{a}:steps", 3]
    assert "disk full" in found.message["failed-child", "{a}:steps", 1]
    for queue, meant in ("{a}:email", "emails"), ("{b}:steps", "{a}"):
        assert meant in found.message["no-worker", queue, 2] + found.remedy["no-worker", queue, 2]
    assert "confidential" not in triage.to_json()


def test_a_wait_says_when_it_ends(triage):
    waits = triage.findings.query("status == 'waiting'")
    hours = {r.kind: (r.until.timestamp() - time.time()) / 3600 for r in waits.itertuples()}
    assert hours == pytest.approx({"rate-limited": 1, "backoff": 1, "delayed": 2}, abs=0.1)


@pytest.mark.parametrize(
    "number", [n for n, row in enumerate(EXPECTED[:10]) if row[1] != "unlisted-job"]
)
def test_each_remedy_frees_a_copy(triage, number):
    result = triage.try_remedy(rows(triage).index(EXPECTED[number]) + 1)
    root = EXPECTED[number][4][0]
    assert result.jobs.set_index("job_id").state[root] == "completed"
    assert re.search(f"Tried on a copy of '{root}'[^.]*completed", str(triage))


def test_the_command_is_a_monitor_that_only_reads(url):
    with redis.Redis.from_url(url) as client:
        client.acl_log_reset()
        ran = CliRunner().invoke(app, ["explain", as_reader(url), "--json", "--try", "1"])
        denied = {entry["object"] for entry in client.acl_log()}
    report = json.loads(ran.stdout)
    assert (ran.exit_code, report["stuck"], len(report["findings"])) == (1, 12, len(EXPECTED))
    assert report["findings"][0]["tried"]["outcome"] == "completed"
    assert re.search("TIME.*CLIENT LIST", " ".join(report["unknown"]))
    assert {name for name in denied if not name.startswith("client|")} == {"time", "info"}
    assert "hunter2" not in ran.output
    empty = CliRunner().invoke(app, ["explain", url + "/1"])
    assert (empty.exit_code, "No BullMQ queue" in empty.stdout) == (0, True)
    wrong = CliRunner().invoke(app, ["explain", as_reader(url).replace("er2", "er3")])
    assert (wrong.exit_code, "hunter" in wrong.output) == (2, False)


def assert_is_triaged_and_captured(url):
    assert sorted(rows(flowsim.explain(as_reader(url), progress=False))) == sorted(EXPECTED)
    for root in ("climbed", "hung", "limited", "retrying"):
        captured = flowsim.capture(as_reader(url), "roots", root, prefix="{a}")
        assert (captured.differing, flowsim.run(captured).unmet_expectations) == ([], [])


@pytest.mark.slow
def test_bullmq_4_on_valkey(tmp_path):
    require(shutil.which("valkey-server"), "valkey-server")
    with ExitStack() as stack:
        url = production(stack, "bullmq4", stack.enter_context(valkey(tmp_path)))
        assert_is_triaged_and_captured(url)


@pytest.mark.slow
def test_bullmq_5_on_a_cluster_with_tls(tmp_path):
    require(shutil.which("openssl"), "openssl")
    with ExitStack() as stack:
        url = stack.enter_context(cluster_with_tls(tmp_path))
        assert_is_triaged_and_captured(production(stack, "bullmq5", url, tmp_path / "cert.pem"))
        queues = flowsim.explain(url, queue=["roots", "emails"], progress=False).queues
        assert list(queues.connected) == [1, 1]  # though each has a connection to both nodes
        with pytest.raises(flowsim.InputError, match="ssl_ca_certs"):
            flowsim.explain(url.partition("?")[0])


def test_a_replay_keeps_what_only_the_server_shows(url):
    def replay(root, **changes):
        return flowsim.run(flowsim.capture(url, "roots", root, prefix="{a}") | changes)

    assert replay("hung").end_time >= 2 * HOUR
    assert list(replay("lost").explain().findings.kind) == ["lost-child"]
    limited = replay("limited", until="1d", expect={})
    starts = limited.timeline.query("to_state == 'active' and name == 'call'").time
    assert list(starts / HOUR) == pytest.approx([0, 1, 2], abs=0.1)


BUSY = """
const { FlowProducer, Queue, Worker } = require('bullmq');
const { setTimeout: sleep } = require('node:timers/promises');
const { hostname: host, port, password } = new URL(process.argv[1]);
const options = { connection: { host, port: +port, password }, skipStalledCheck: true };
const producer = new FlowProducer(options);
const opts = { removeOnComplete: true, removeOnFail: true, ignoreDependencyOnFailure: true };
const children = ['ok', 'ok', 'bad'].map((name) => ({ name, queueName: 'fast', opts }));
new Worker('fast', async (job) => {
  await sleep(20);
  if (job.name === 'bad') throw new Error('no');
}, { ...options, concurrency: 20 });
new Worker('slow', () => sleep(200), options);
new Worker('capped', () => sleep(60000), { ...options, concurrency: 5 });
const [slow, capped] = ['slow', 'capped'].map((name) => new Queue(name, options));
(async () => {
  await capped.setGlobalConcurrency(1);
  await capped.addBulk([{ name: 'a' }, { name: 'b' }]);
  for (let n = 0; ; n++) {
    await producer.add({ name: 'root', queueName: 'fast', children, opts });
    await slow.add('job', {});
    if (n === 60) console.log('ready');
    await sleep(25);
  }
})();
"""


def test_busy_queues_are_not_accused_though_no_key_shows_their_workers():
    with private_server(READER) as url, node("-e", BUSY, url), redis.Redis.from_url(url) as client:
        wait_for(lambda: client.llen("bull:slow:wait") > 50)
        assert client.keys("*:stalled-check") == []
        for _ in range(8):
            triage = flowsim.explain(as_reader(url), progress=False)
            assert triage.stuck == 0, triage
        found = {row[:3] for row in rows(triage) if row[2] != "fast"}
        assert found == {
            ("warning", "growing-backlog", "slow"),
            ("waiting", "full-slots", "slow"),
            ("waiting", "global-concurrency", "capped"),
        }
        impatient = flowsim.explain(url, hung_after="1s", progress=False)
        stuck = {row[1:3] for row in rows(impatient) if row[0] == "stuck"}
        assert stuck == {("hung-processor", "capped"), ("queue-full", "capped")}


def test_other_programs_keys_are_not_queues_and_denied_ones_are_named(url):
    with redis.Redis.from_url(url + "/2") as client:
        client.hset("user:1:meta", "a", "b")
        client.set(b"\xff:cache:events", "x")
        client.mset({"bull:legacy:id": 1, "bull:legacy:stalled-check": 1})
        client.execute_command("ACL SETUSER narrow on >pw ~{b}:* +@read")
    assert flowsim.explain(url + "/2").queues.empty
    triage = flowsim.explain(as_reader(url).replace("reader:hunter2", "narrow:pw"))
    assert (list(triage.queues.queue), triage.stuck) == (["steps"], 2)
    assert "may not read" in triage.unknown[-1]
