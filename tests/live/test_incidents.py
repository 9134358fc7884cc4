"""Triage says only what the server shows. Each state here was made by BullMQ's own scripts."""

import json
import random
import time
from contextlib import contextmanager

import pytest
import redis
from helpers import job
from incidents.servers import READER, as_reader, node, wait_for
from incidents.virtual import on_a_server
from typer.testing import CliRunner

import flowsim
from flowsim.cli import app
from flowsim.live import health
from flowsim.store.private_server import private_server

pytestmark = pytest.mark.usefixtures("redis_program")


@pytest.fixture
def _one_look(monkeypatch):
    """Nothing moves on these servers, so a second look need not wait."""
    monkeypatch.setattr(health, "BETWEEN_LOOKS", 0)
    monkeypatch.setattr(health, "_LONGEST_SLEEP", 0)


still = pytest.mark.usefixtures("_one_look")


def findings(url, **options):
    return json.loads(flowsim.explain(url, progress=False, **options).to_json())["findings"]


def kinds(url, **options):
    return [(each["status"], each["kind"]) for each in findings(url, **options)]


def root_ids(finding):
    return [root["id"] for root in finding["roots"]]


@contextmanager
def server_with(*flows, until="1s", connected=None, **scenario):
    sim = flowsim.load({"flows": list(flows), "workers": [], **scenario}, progress=False)
    with on_a_server(sim, until, connected) as url, redis.Redis.from_url(url) as client:
        yield url, client


def random_flow(chance, name, depth=0):
    children = range(chance.randint(0, 2) if depth < 3 else 0)
    policies = ["failParentOnFailure", "ignoreDependencyOnFailure", "removeDependencyOnFailure"]
    policy = {chance.choice(policies): True} if depth and chance.random() < 0.5 else {}
    tree = job(
        name,
        *(random_flow(chance, f"{name}-{n}", depth + 1) for n in children),
        queue=chance.choices(["q", "unserved", "paused"], [14, 1, 1])[0],
        removeOnComplete=chance.random() < 0.3,
        **policy,
    )
    return tree | {"name": chance.choices(["good", "bad"], [6, 1])[0]}


@still
@pytest.mark.parametrize("seed", range(4))
def test_the_stuck_flows_are_those_that_never_finish(seed):
    chance = random.Random(seed)
    scenario = {
        "flows": [random_flow(chance, f"f{n}") for n in range(40)],
        "workers": [{"queueName": "q", "opts": {"concurrency": 50}}, {"queueName": "paused"}],
        "behaviors": [{"match": {"name": "bad"}, "fail": "no"}, {"duration": 10}],
        "actions": [{"queue": "paused", "call": "pause"}],
    }
    jobs = flowsim.run(scenario).jobs.set_index("job_id")
    # A job whose parent no longer waits for it is a flow of its own.
    is_awaited = jobs.parent_id.map(jobs.state) == "waiting-children"
    unfinished = set(jobs.index[jobs.finished_at.isna() & ~is_awaited])
    sim = flowsim.load(scenario, progress=False)
    with on_a_server(sim, "10s", {"bull:q": 1, "bull:paused": 1}) as url:
        triage = flowsim.explain(url, progress=False)
        assert triage.stuck == len(unfinished) > 5
        for number, row in triage.findings.iterrows():
            assert {root.id for root in row.roots} <= unfinished
            triage.try_remedy(number)
    assert all(each["tried"]["reproduced"] for each in json.loads(triage.to_json())["findings"])


@still
@pytest.mark.parametrize("is_still_listed", [True, False])
def test_the_real_root_is_named_above_an_evicted_job(is_still_listed):
    flow = job("top", job("upper", job("middle", job("leaf", queue="unserved"))))
    with server_with(flow) as (url, client):
        client.delete("bull:q:middle")
        if not is_still_listed:
            client.zrem("bull:q:waiting-children", "middle")
        found = {each["kind"]: each for each in findings(url)}
        triage = flowsim.explain(url)
        assert triage.stuck == 1
        with pytest.raises(flowsim.InputError, match="Remove the flow, and add it again"):
            triage.try_remedy(triage.findings.kind.eq("lost-child").idxmax())
    assert {kind: root_ids(each) for kind, each in found.items()} == {
        "lost-child": ["top"],
        "no-worker": ["top"],
    }
    assert "'middle' (removed)" in found["no-worker"]["chain"]
    assert "What deleted it is unknown" in found["lost-child"]["message"]
    assert "same jobId" not in found["lost-child"]["remedy"]  # it would not wait for `leaf`


@still
def test_an_evicted_root_and_a_cycle_are_found():
    flows = job("gone", job("child", delay=5000)), job("a", job("b", job("c", delay=5000)))
    with server_with(*flows) as (url, client):
        client.delete("bull:q:gone")
        client.sadd("bull:q:b:dependencies", "bull:q:a")
        assert sorted(kinds(url)) == [("stuck", "circular-wait"), ("stuck", "lost-root")]


@still
def test_an_id_that_bullmq_refuses_is_not_offered():
    sim = flowsim.Simulation()
    sim.add_flow(job("parent", job("named", delay=5000)))
    numbered = sim.queue("q").add("n", {}, {"parent": {"id": "parent", "queue": "bull:q"}})
    sim.add_flow(job("other", job("child", delay=5000)))
    sim.evict(numbered.id)
    sim.evict("child")
    with on_a_server(sim, 0) as url:
        triage = flowsim.explain(url)
        numbers = {row.example: number for number, row in triage.findings.iterrows()}
        assert "same jobId" in triage.findings.remedy[numbers["child"]]
        assert "same jobId" not in triage.findings.remedy[numbers[numbered.id]]
        with pytest.raises(flowsim.InputError, match="Remove the flow, and add it again"):
            triage.try_remedy(numbers[numbered.id])


@still
def test_a_second_add_is_blamed_only_if_the_server_shows_one():
    flow = job("top", job("bad", ignoreDependencyOnFailure=True), removeOnComplete=True)
    workers, behaviors = [{"queueName": "q"}], [{"match": {"name": "bad"}, "fail": "no"}]
    scenario = {"flows": [flow, flow | {"at": 500}], "workers": workers, "behaviors": behaviors}
    with on_a_server(flowsim.load(scenario), "1s") as url, redis.Redis.from_url(url) as client:
        assert kinds(url) == [("stuck", "failed-again")]
        client.delete("bull:q:events")
        client.hset("bull:q:top", "timestamp", client.hget("bull:q:bad", "timestamp"))
        (finding,) = findings(url)
    assert (finding["kind"], "cause is unknown" in finding["message"]) == ("failed-child", True)


@still
def test_a_job_without_a_lock_is_stuck_only_if_no_worker_will_take_it_back():
    sim = flowsim.Simulation()
    sim.add_flow(job("a"))
    worker = sim.add_worker("q", duration="1h")
    sim.at("1s", worker.crash)
    with on_a_server(sim, "70s") as url, redis.Redis.from_url(url) as idle_worker:
        assert kinds(url) == [("stuck", "crashed-worker")]
        # This user cannot list connections, and an idle worker leaves no other sign.
        assert kinds(as_reader(url)) == [("warning", "expired-lock")]
        idle_worker.client_setname("bull:cQ==")
        idle_worker.connection_pool.get_connection().send_command("BZPOPMIN", "bull:q:marker", 0)
        assert kinds(url) == [("warning", "expired-lock")]


@still
def test_workers_that_take_nothing_are_not_said_to_be_paused():
    with server_with(job("a"), until="5m", connected={"bull:q": 2}) as (url, _):
        (finding,) = findings(url)
    assert finding["kind"] == "workers-stopped"
    assert "none for 5m. It has 2 workers connected" in finding["message"]
    assert "cause is unknown" in finding["message"]
    assert finding["remedy"].startswith("Restart")


@still
def test_a_trial_says_when_its_copy_lacks_the_problem():
    """The job that holds the only slot is in another flow, which is not copied."""
    scenario = {"workers": [{"queueName": "q"}], "behaviors": [{"duration": "1d"}]}
    with server_with(job("hog"), job("behind"), until="2h", **scenario) as (url, _):
        triage = flowsim.explain(url)
        numbers = {kind: number for number, kind in triage.findings.kind.items()}
        triage.try_remedy(numbers["hung-processor"])
        assert "does not reproduce" not in str(triage)
        triage.try_remedy(numbers["queue-full"])
    assert "The copy of 'behind' does not reproduce the problem" in " ".join(str(triage).split())
    assert "Tried on a copy of 'behind'" not in str(triage)


@still
def test_a_monitor_can_live_with_a_dead_letter_queue():
    flows = [job("letter", queue="mail-dlq"), job("order", job("step", queue="steps"))]
    flows += [job("elsewhere", queue="mail-dlq") | {"prefix": "other"}]
    with server_with(*flows) as (url, _):

        def reported(*options):
            ran = CliRunner().invoke(app, ["explain", url, "--json", *options])
            if ran.exit_code == 2:
                return ran.stderr
            roots = {root for each in json.loads(ran.stdout)["findings"] for root in root_ids(each)}
            assert ran.exit_code == bool(roots)
            return roots

        assert reported() == {"letter", "order", "elsewhere"}
        assert reported("--ignore", "*-dlq") == {"order"}
        assert reported("--ignore", "other:mail-dlq", "--ignore", "steps") == {"letter", "order"}
        assert reported("--ignore", "*-dlq", "--ignore", "steps", "--ignore", "q") == set()
        assert reported("--queue", "q") == {"order"}  # whose cause is in another queue
        assert reported("--prefix", "other") == {"elsewhere"}
        assert "'steps'" in reported("--queue", "stepz")
        assert "'bull'" in reported("--prefix", "bul")


def test_a_stale_replica_is_not_judged():
    with server_with(job("a")) as (_, primary), private_server(READER) as copy:
        options = primary.get_connection_kwargs()
        primary.config_set("repl-diskless-sync-delay", 0)
        with redis.Redis.from_url(copy) as replica:
            replica.config_set("masterauth", options["password"])
            replica.replicaof("127.0.0.1", options["port"])
            wait_for(lambda: replica.info()["master_link_status"] == "up")
            fresh = flowsim.explain(copy)
            assert list(fresh.findings.kind) == ["no-worker"]
            assert fresh.queues.connected.isna().all()  # workers connect to the primary
            replica.config_set("masterauth", "another")
            replica.client_kill_filter(_type="master")
        stale = flowsim.explain(copy)
        assert kinds(as_reader(copy))[0] == ("warning", "stale-replica")
    assert (stale.stuck, stale.needs_action) == (0, True)
    assert list(stale.findings.kind) == ["stale-replica"]
    assert "nothing stuck was found" not in str(stale)


def test_a_server_that_is_out_of_memory():
    with private_server() as url, redis.Redis.from_url(url) as client:
        client.set("filler", "x" * 20_000_000)
        used = client.info()["used_memory"]
        for share, expected in (0.5, []), (0.93, ["warning"]), (1.1, ["stuck"]):
            client.config_set("maxmemory", int(used / share))
            assert kinds(url) == [(status, "out-of-memory") for status in expected]
        with pytest.raises(redis.OutOfMemoryError):
            client.set("more", "x")
        assert "nothing stuck was found" not in str(flowsim.explain(url))


@pytest.fixture(scope="module")
def troubled(node_and_redis):
    with private_server(READER) as url, node("troubles.cjs", url):
        time.sleep(2)  # Redis gives a connection's silence in whole seconds
        yield findings(url, hung_after=500)


def of_queue(found, queue):
    return [each for each in found if each["queue"] == queue]


def test_a_frozen_worker(troubled):
    (finding,) = of_queue(troubled, "frozen")
    assert (finding["status"], finding["kind"]) == ("stuck", "frozen-worker")


@pytest.mark.parametrize("library", ["bullmq", "bullmq5", "bullmq5.34", "bullmq4"])
def test_only_the_scheduler_that_lost_its_job_is_dead(troubled, library):
    (finding,) = of_queue(troubled, f"{library}-dead")
    assert (finding["kind"], "'nightly" in finding["message"]) == ("dead-scheduler", True)
    assert "like this" not in finding["message"]
    assert of_queue(troubled, f"{library}-busy") == []
    # BullMQ 4 keeps a repeatable job's limit only in its jobs, whose ids cannot be derived.
    ended = [each["status"] for each in of_queue(troubled, f"{library}-ended")]
    assert ended == (["warning"] if library == "bullmq4" else [])
    assert finding["status"] == ("warning" if library == "bullmq4" else "stuck")


@pytest.mark.parametrize(
    ("queue", "option"),
    [("bullmq4", "ignoreDependencyOnFailure"), ("bullmq5.34", "continueParentOnFailure")],
)
def test_an_option_that_the_version_ignores(troubled, queue, option):
    found = {each["kind"]: each for each in of_queue(troubled, queue)}
    assert found.keys() == {"ignored-option", "failed-child"}
    assert option in found["ignored-option"]["message"]
    assert option not in found["failed-child"]["remedy"]
