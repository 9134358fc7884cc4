"""Models fitted to traffic whose make-up is known: Node BullMQ's in virtual time, or theory's."""

import asyncio
from statistics import mean

import bullmq
import numpy as np
import pytest
import redis
import redis.asyncio
from incidents.servers import HERE, as_reader
from incidents.virtual import on_a_server
from typer.testing import CliRunner

import flowsim
from flowsim.cli import app
from flowsim.live.fitting import sources
from flowsim.live.fitting.arrival_fit import fit_arrivals
from flowsim.live.fitting.censoring import Running, with_the_running
from flowsim.live.fitting.distributions import fit_counts, fit_times
from flowsim.live.fitting.workload import WorkloadModel
from flowsim.store.private_server import private_server
from flowsim.support.times import milliseconds

HOUR = 3_600_000
LONG_AGO = 1_600_000_000_000


@pytest.fixture(scope="module")
def url(node_and_redis):
    sim = flowsim.Simulation(node=HERE / "workload.cjs", progress=False)
    with on_a_server(sim, "7s", {"kept:steps": 3, "removed:steps": 3}) as url:
        with redis.Redis.from_url(url) as client:  # so that only the hashes are left
            for key in client.keys("kept:*:events"):
                client.xtrim(key, 0, approximate=False)
        yield url


def by_name(nodes):
    return {node.get("name") or node["match"]["name"]: node for node in nodes}


def average(value):
    return mean(value.get("values") or [value.get("mean")]) if isinstance(value, dict) else value


@pytest.mark.parametrize("prefix", ["kept", "removed"])
def test_either_source_alone_gives_the_flows(url, prefix):
    model = flowsim.capture(url, prefix=prefix, since="1h", progress=False)
    shipped, refunded = model["flows"]
    assert (shipped["weight"], refunded["weight"]) == pytest.approx((0.75, 0.25), abs=0.04)
    assert by_name(refunded["children"]).keys() == {"charge", "refund"}
    children = by_name(shipped["children"])
    assert set(children["ship"]["count"]["values"]) <= {2, 3, 4}
    assert average(children["ship"]["count"]) == pytest.approx(10 / 3, abs=0.15)
    assert average(children["ship"]["children"][0]["count"]) == pytest.approx(2, abs=0.05)
    backoff = children["charge"]["opts"]["backoff"]
    assert (backoff["delay"] if prefix == "kept" else backoff) == pytest.approx(200, abs=1)
    charge = by_name(model["behaviors"])["charge"]
    # Without events, the first order predates the oldest finish, and so the known period.
    assert charge["failRate"] == pytest.approx(7 / 46 if prefix == "kept" else 8 / 48, abs=0.001)
    assert charge["duration"] == pytest.approx(150, abs=3)
    steps = next(entry for entry in model["workers"] if entry["queueName"] == "steps")
    assert (steps["count"], steps["opts"]["concurrency"]) == (3, 1)
    (row,) = model.check.itertuples()
    # A charge and then the order take 170 ms, and 520 ms if the charge is retried.
    assert 170 <= row.observed_p50 < 260
    assert 520 <= row.observed_p95 < 540
    assert row.simulated_p50 == pytest.approx(row.observed_p50, rel=0.15)
    assert row.simulated_p95 == pytest.approx(row.observed_p95, rel=0.15)
    assert "a few hundred" in model["description"]


def test_a_limiter_a_batch_and_children_added_by_a_processor(url):
    model = flowsim.capture(url, prefix="other", progress=False)
    mail = next(entry for entry in model["workers"] if entry["queueName"] == "mail")
    assert mail["opts"]["limiter"] == {"max": 3, "duration": 250}
    assert "--bullmq" in model["description"]
    assert model["arrivals"]["welcome N"]["batch"] == 45
    (page,) = by_name(model["behaviors"])["crawl"]["addChildren"]
    assert (page["name"], page["count"]) == ("page", 3)
    assert [(a["call"], a["args"]) for a in model["actions"]] == [("setGlobalConcurrency", [7])]


def test_jobs_that_are_too_many_to_read_are_counted(url, monkeypatch):
    monkeypatch.setattr(sources, "PAGE", 4)
    monkeypatch.setattr(sources, "_MOST_JOBS_IN_A_STATE", 24)
    model = flowsim.capture(url, prefix="kept", progress=False)
    flows = mean(len(flowsim.run(model, seed=seed).flows) for seed in range(8))
    assert flows == pytest.approx(40, rel=0.3)


def test_one_old_job_does_not_stretch_the_period_over_a_trimmed_queue(url):
    with redis.Redis.from_url(url) as client:
        for name, added in ("old", 1_200_000_000_000), ("stale", 1_100_000_000_000):
            client.hset(f"kept:{name}:meta", "opts.maxLenEvents", 10_000)
            job = {"name": name, "timestamp": added, "processedOn": added, "finishedOn": added}
            client.hset(f"kept:{name}:1", mapping=job)
            client.zadd(f"kept:{name}:completed", {"1": added})
        try:
            model = flowsim.capture(url, prefix="kept", progress=False)
        finally:
            client.delete(*client.keys("kept:old:*"), *client.keys("kept:stale:*"))
    assert list(model["arrivals"]) == ["order"]
    assert milliseconds(model["arrivals"]["order"]["for"]) < 60_000


def test_the_command_writes_a_short_file_without_data(url, tmp_path):
    path = tmp_path / "model.flow.yaml"
    line = ["capture", as_reader(url), "--since", "1d", "--watch", "300", "-o", str(path)]
    ran = CliRunner().invoke(app, line)
    assert (ran.exit_code, "p95 observed" in ran.stdout) == (0, True)
    text = path.read_text()
    assert "confidential" not in text
    assert "hunter2" not in text
    assert text.count("\n") < 130
    assert set(flowsim.run(path).flows.state) == {"completed"}
    for wrong, hint in ("--prefix=bul", "'kept'"), ("--job=1", "both"), ("--since=1", "--watch"):
        refused = CliRunner().invoke(app, ["capture", url, wrong])
        assert (refused.exit_code, hint in refused.stderr) == (2, True)


def test_jobs_that_always_fail_are_told_from_those_that_fail_by_chance():
    # Of 200 jobs, 40 fail all four attempts. A quarter of the other attempts fail.
    made = [1] * 120 + [2] * 30 + [3] * 8 + [4] * 2
    with private_server() as url, redis.Redis.from_url(url) as client:
        client.hset("bull:q:meta", "opts.maxLenEvents", 10_000)
        for id_, attempts in enumerate([*made, *[4] * 40], 1):
            time = 1_600_000_000_000 + id_ * 37 % 200 * 1000
            job = {"name": "j", "opts": '{"attempts":4}', "atm": attempts, "timestamp": time}
            client.hset(
                f"bull:q:{id_}", mapping=job | {"processedOn": time, "finishedOn": time + 9}
            )
            client.zadd(f"bull:q:{'completed' if id_ <= 160 else 'failed'}", {id_: time + 9})
        model = flowsim.capture(url, progress=False)
    (behavior,) = model["behaviors"]
    assert (behavior["poisonRate"], behavior["failRate"]) == pytest.approx((0.2, 0.25), abs=0.02)
    states = flowsim.run({**model, "load": 3}).flows.state
    assert (states == "failed").mean() == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("has_pool", [False, True], ids=["url", "shared pool"])
def test_python_workers_are_counted_though_none_waits_for_a_job(redis_program, has_pool):
    async def capture_while_busy(url):
        pool = redis.asyncio.from_url(url, decode_responses=True)
        queue = bullmq.Queue("q", {"connection": pool})
        await queue.addBulk([{"name": "j", "data": {}}] * 7)
        started = asyncio.Semaphore(0)

        async def process(job, _token):
            started.release()
            if job.id != "1":
                await asyncio.Event().wait()

        opts = {"connection": pool if has_pool else url, "concurrency": 2}
        workers = [bullmq.Worker("q", process, opts) for _ in range(3)]
        for _ in range(7):
            await started.acquire()
        try:
            return await asyncio.to_thread(flowsim.capture, url, progress=False)
        finally:
            for worker in workers:
                await worker.close(force=True)
            await queue.close()

    with private_server() as url:
        (entry,) = asyncio.run(capture_while_busy(url))["workers"]
    assert (entry["count"], entry["opts"]["concurrency"]) == (3, 2)


def traffic(*flows, slots=5, behaviors=(), **worker):
    workers = [{"queueName": "q", "opts": {"concurrency": slots, **worker}}]
    scenario = {"flows": list(flows), "workers": workers, "behaviors": list(behaviors)}
    return flowsim.load(scenario, progress=False)


def stream(name, arrivals, **opts):
    opts = {"removeOnComplete": True, **opts}
    return {"name": name, "queueName": "q", "arrivals": arrivals, "opts": opts}


def keep_last_events(url, count):
    with redis.Redis.from_url(url) as client:
        client.hset("bull:q:meta", "opts.maxLenEvents", count)
        client.xtrim("bull:q:events", count, approximate=False)


def busy_slots(model):
    result = flowsim.run(model, progress=False)
    return result.queues.busy_time.sum() / result.flows.added_at.max()


@pytest.mark.usefixtures("redis_program")
@pytest.mark.parametrize("long_name", ["job", "export"])
def test_jobs_that_outlast_the_history_keep_their_slots(long_name):
    """By Little's law, 10/s of 100 ms and one in 3 s of a minute hold 1 + 20 slots."""
    short = stream("job", {"rate": "10/s", "for": "2m"})
    every = "3s" if long_name == "job" else "30s"  # so that no export is added within the history
    long = stream(long_name, {"every": every, "for": "91s" if long_name == "export" else "2m"})
    long["opts"]["jobId"] = "long"
    long["arrivals"]["batch"] = 1 if long_name == "job" else 10
    behaviors = [{"match": {"jobId": "long*"}, "duration": "1m"}, {"duration": 100}]
    with on_a_server(traffic(short, long, slots=99, behaviors=behaviors), "105s") as url:
        keep_last_events(url, 400)
        model = flowsim.capture(url, progress=False)
    assert busy_slots(model) == pytest.approx(21, rel=0.2)
    (row,) = model.busy_slots.itertuples()
    assert row.observed == pytest.approx(21, abs=1)
    assert "caveats" not in model
    assert milliseconds(model["arrivals"]["job"]["for"]) > 5 * 60_000


@pytest.mark.usefixtures("redis_program")
def test_one_burst_beside_long_jobs_is_not_repeated():
    long = {"name": "long", "queueName": "q", "count": 2}
    burst = {"name": "job", "queueName": "q", "count": 50, "at": "9m"}
    behaviors = [{"match": {"name": "long"}, "duration": "1h"}, {"duration": 100}]
    with on_a_server(traffic(long, burst, behaviors=behaviors), "10m") as url:
        model = flowsim.capture(url, since="5m", progress=False)
    assert (flowsim.run(model).flows.name == "job").sum() == 50


@pytest.mark.usefixtures("redis_program")
def test_the_check_sees_slots_that_the_model_lacks(monkeypatch):
    monkeypatch.setattr(WorkloadModel, "_add_long_jobs", lambda *_: False)
    flows = stream("job", {"rate": "10/s", "for": "1m"}), {"name": "long", "queueName": "q"}
    behaviors = [{"match": {"name": "long"}, "duration": "1h"}, {"duration": 100}]
    with on_a_server(traffic(*flows, behaviors=behaviors), "1m") as url:
        keep_last_events(url, 400)
        model = flowsim.capture(url, progress=False)
    (caveat,) = model["caveats"]
    assert "does not fit the busy slots of queue 'q'" in caveat
    assert caveat in str(flowsim.fewest_workers(model, "1h", seeds=2, processes=1))


@pytest.mark.usefixtures("redis_program")
def test_jobs_that_wait_longer_than_the_history_still_take_time():
    flow = stream("job", {"rate": "10/s", "for": "1m"}, delay=30_000)
    with on_a_server(traffic(flow, behaviors=[{"duration": 200}]), "1m") as url:
        keep_last_events(url, 400)
        (behavior,) = flowsim.capture(url, progress=False)["behaviors"]
    assert behavior["duration"] == 200


def write_events(url, jobs):
    """Each job is its id and the times at which it was added, was due, and started."""
    events = []
    for job_id, added, due, start in jobs:
        ready = {"event": "delayed", "delay": LONG_AGO + due} if due else {"event": "waiting"}
        steps = [(added, {"event": "added", "name": "tick"}), (added, ready)]
        steps += [(start, {"event": "active"}), (start + 5, {"event": "completed"})]
        events += [(time, {"jobId": job_id, **fields}) for time, fields in steps]
    with redis.Redis.from_url(url) as client:
        client.hset("bull:q:meta", "opts.maxLenEvents", 10_000)
        for number, (time, fields) in enumerate(sorted(events, key=lambda event: event[0])):
            client.xadd("bull:q:events", fields, f"{LONG_AGO + time}-{number}")


@pytest.mark.usefixtures("redis_program")
@pytest.mark.parametrize("every", [300, 500, 1000])
@pytest.mark.parametrize("source", ["scheduler", "slow network"])
def test_a_regular_beat_is_not_a_limiter(every, source):
    """Redis wakes a worker for a delayed job up to 100 ms late."""
    random, beats = np.random.default_rng(every), range(every, 100 * every, every)
    late = [(t, t + 30 + int(random.integers(70))) for t in beats]
    with private_server() as url:
        if source == "scheduler":
            write_events(url, [(f"repeat:s:{t}", t - every, t, start) for t, start in late])
        else:
            write_events(url, [(t, t, None, t + 90) for t in beats])
        model = flowsim.capture(url, progress=False)
    assert "limiter" not in model["workers"][0]["opts"]
    assert len(flowsim.run(model).flows) == pytest.approx(99, abs=1)
    assert bool(model["flows"]) == (source != "scheduler")


def test_a_model_has_the_schedulers_that_were_found(node_and_redis, tmp_path, npm_bullmq):
    (tmp_path / "node_modules").symlink_to(npm_bullmq.parent)
    (tmp_path / "app.cjs").write_text("""
        const { Queue, Worker } = require('bullmq');
        const connection = { host: '127.0.0.1', port: 1 };
        const sleep = (ms) => new Promise((done) => setTimeout(done, ms));
        new Worker('q', (job) => sleep(job.name === 'sync' ? 2000 : 500), { connection });
        const queue = new Queue('q', { connection });
        const nightly = { pattern: '*/20 1-3 * * *', tz: 'Europe/Paris' };
        queue.upsertJobScheduler('ann@example.com', nightly, { name: 'report' });
        queue.upsertJobScheduler('s', { every: 300_000 }, { name: 'sync', opts: { attempts: 3 } });
    """)
    sim = flowsim.Simulation(node=tmp_path / "app.cjs", start="2025-10-25T22:01Z", progress=False)
    sim.run_until("5h")
    real = sim.result()
    with on_a_server(sim, "5h", {"bull:q": 1}) as url:
        model = flowsim.capture(url, progress=False)
    repeats = {action["args"][0]: action["args"][1] for action in model["actions"]}
    assert (repeats["sync"]["every"], repeats["report"]["tz"]) == ("5m", "Europe/Paris")
    assert not model["flows"]
    assert "caveats" not in model
    assert "ann@" not in str(dict(model))

    def finishes(result):
        done = result.flows[result.flows.state == "completed"]
        return sorted(zip(done.name, (done.finished_at + result.record.start) // 1000, strict=True))

    assert finishes(flowsim.run(model)) == finishes(real)


@pytest.mark.usefixtures("redis_program")
@pytest.mark.parametrize("keeps_jobs", [True, False])
def test_a_window_fits_the_peak_alone(keeps_jobs, monkeypatch):
    monkeypatch.setattr(sources, "_MOST_JOBS_IN_A_STATE", 400)
    monkeypatch.setattr(sources, "_MOST_JOBS_AFTER_THE_WINDOW", 20)
    rates = {"0h": "60/h", "1h": "300/h", "2h": "100/h"}
    flow = stream("job", {"rate": rates, "for": "6h"}, removeOnComplete=not keeps_jobs)
    behaviors = [{"duration": "1s"}, {"at": "1h", "for": "1h", "duration": "5s"}]
    with on_a_server(traffic(flow, behaviors=behaviors), "6h") as url:
        if keeps_jobs:
            keep_last_events(url, 10)
        model = flowsim.capture(url, since="5h", until="4h", progress=False)
        dates = ["--since", "2010-01-01T01:00", "--until", "2010-01-01T03:00+01:00"]
        assert CliRunner().invoke(app, ["capture", url, *dates]).stdout == str(model)
        for wrong, hint in ("--since=1h", "earlier"), ("--since=2010-13-01", "date and time"):
            assert hint in CliRunner().invoke(app, ["capture", url, wrong, "--until=2h"]).stderr
    assert model["behaviors"][0]["duration"] == pytest.approx(5000, rel=0.01)
    assert busy_slots(model) == pytest.approx(300 * 5 / 3600, rel=0.2)
    assert "caveats" not in model


def test_running_attempts_do_not_shorten_the_durations():
    random = np.random.default_rng(4)
    starts, lengths = random.uniform(-20_000, 1000, 42_000), random.exponential(1000, 42_000)
    is_running = starts + lengths > 1000
    seen = lengths[(starts >= 0) & ~is_running].tolist()
    ages = (1000 - starts[(starts >= 0) & is_running]).tolist()
    running = Running(ages, int(sum((starts < 0) & is_running)), 1000)
    times, shares = with_the_running(seen, [1] * len(seen), running)
    assert mean(seen) < 400
    assert np.average(times, weights=shares) == pytest.approx(1000, rel=0.05)


def test_a_rate_that_changes_over_the_day():
    random = np.random.default_rng(1)
    steps = [(0, 8, 20), (8, 18, 300), (18, 24, 60)]
    times = [t for a, b, n in steps for t in random.integers(a * HOUR, b * HOUR, (b - a) * n)]
    stream = fit_arrivals(sorted(times), [], 0, 24 * HOUR)
    assert stream == {"rate": {"0s": "20/h", "8h": "5/m", "18h": "1/m"}, "for": "1d"}


def test_steady_and_regular_arrivals():
    random = np.random.default_rng(2)
    steady = sorted(random.integers(0, HOUR, 7200))
    assert fit_arrivals(steady, [], 0, HOUR) == {"rate": "2/s", "for": "1h"}
    polled = [time + n for time in range(0, HOUR, 60_000) for n in range(5)]
    assert fit_arrivals(polled, [], 0, HOUR) == {"every": 60_000, "for": "1h", "batch": 5}
    nightly = fit_arrivals([2 * HOUR] * 900, [], 0, 24 * HOUR)
    assert nightly == {"at": "2h", "every": 24 * HOUR, "for": "22h", "batch": 900}


def test_distributions_keep_their_mean_and_their_tail():
    random = np.random.default_rng(3)
    assert fit_times(random.exponential(500, 5000))["distribution"] == "exponential"
    assert fit_times(random.lognormal(5, 0.5, 5000))["distribution"] == "lognormal"
    assert average(fit_times([100] * 990 + [30_000] * 10)) == pytest.approx(399, abs=1)
    assert fit_counts([1, 1, 1, 5] * 100) == {"distribution": "samples", "values": [1, 1, 1, 5]}
