"""Node applications: versions of BullMQ, time, faults and how a run ends."""

import json

import pytest
from helpers import ROOT, assert_timeline_is_whole, history, job, times

import flowsim

HOUR, DAY = 3_600_000, 86_400_000

FLOW = """
    const retry = { attempts: 2, backoff: { type: 'fixed', delay: 7 * 86400000 } };
    const leaf = (name, opts) => ({ name, queueName: 'q', opts: { jobId: name, ...opts } });
    let tries = 0;
    const worker = new Worker('q', async (job) => {
      await sleep(job.name === 'slow' ? 3600000 : 1000);
      if (job.name === 'flaky' && ++tries === 1) throw new Error('not yet');
      return job.name === 'root' ? Object.values(await job.getChildrenValues()).sort() : job.name;
    }, { connection, concurrency: 2 });
    (async () => {
      const events = new QueueEvents('q', { connection });
      const queue = new Queue('q', { connection });
      const flows = new FlowProducer({ connection });
      await queue.pause();
      const children = [leaf('slow'), leaf('flaky', retry), leaf('urgent', { priority: 1 })];
      const { job } = await flows.add({ ...leaf('root'), children });
      await sleep(60000);
      await queue.resume();
      say(await job.waitUntilFinished(events));
      await Promise.all([worker, events, queue, flows].map((each) => each.close()));
    })();
"""
WORKER = """
    const worker = new Worker('q', async (job) => {
      say('start', job.name);
      await sleep(10000);
      say('end', job.name);
    }, { connection });
    worker.on('error', (error) => say('error', error.code ?? error.message));
    process.on('SIGTERM', () => worker.close());
"""


def about(result, job_id):
    """A job's changes in whole seconds, which leaves out the round trips."""
    return [(time // 1000, state) for time, state in history(result, job_id)]


def with_fault(call, *args, **when):
    action = {**(when or {"at": 5000}), "worker": "app", "call": call, "args": list(args)}
    return {"flows": [job("a")], "actions": [action]}


@pytest.mark.parametrize("package", ["bullmq4", "bullmq5.1", "bullmq5.34", "bullmq5", "bullmq"])
def test_one_program_on_each_version(project, monkeypatch, package):
    monkeypatch.setenv("BULLMQ", package)
    result = project.run(FLOW)
    assert project.said() == [[["flaky", "slow", "urgent"]]]
    week = 7 * DAY // 1000
    assert about(result, "slow") == [(0, "waiting"), (60, "active"), (3660, "completed")]
    assert about(result, "urgent") == [(0, "prioritized"), (61, "active"), (62, "completed")]
    assert about(result, "flaky") == [
        *[(0, "waiting"), (60, "active"), (61, "delayed")],
        *[(week + 61, "waiting"), (week + 61, "active"), (week + 62, "completed")],
    ]
    assert about(result, "root")[-1] == (week + 63, "completed")
    assert result.outcome == "completed"
    assert list(result.errors.error) == ["not yet"]
    assert set(result.timeline.worker.dropna()) == {"app"}
    assert [(row.target, row.call, row.result) for row in result.record.calls] == [
        ("app", "exit", 0)
    ]
    manifest = json.loads((ROOT / "node_modules" / package / "package.json").read_text())
    assert result.record.scripts == f"bullmq {manifest['version']} (npm)"


def test_bullmq_on_node_redis_with_a_host_that_does_not_exist(project):
    code = """
        const { createNodeRedisClient } = require('bullmq');
        const client = () => require('redis').createClient({ url: 'redis://redis.invalid' });
        const options = () => ({ connection: createNodeRedisClient(client()) });
        new Worker('q', async () => {}, options());
        new QueueEvents('q', options()).on('completed', () => say(Date.now() - START));
        new Queue('q', options()).add('a', {}, { delay: 604800000 });
    """
    project.run(code, {"patience": 0.1})
    assert [time // 1000 for (time,) in project.said()] == [604_800]


def test_findings_fit_an_old_version(project, monkeypatch):
    monkeypatch.setenv("BULLMQ", "bullmq4")
    code = """
        new Worker('q', async () => { throw new Error('no'); }, { connection });
        const flow = (opts) => {
          return { name: 'root', queueName: 'q', children: [{ name: 'a', queueName: 'q', opts }] };
        };
        new FlowProducer({ connection }).addBulk([flow({ failParentOnFailure: true }), flow({})]);
    """
    result = project.run(code)
    assert list(result.jobs.state) == ["failed", "failed", "waiting-children", "failed"]
    explanation = str(result.explain())
    assert "has no failure policy" in explanation
    assert "continueParentOnFailure" not in explanation
    assert "ran on after" not in explanation


def test_the_same_seed_gives_the_same_bytes(project):
    code = """
        const crypto = require('node:crypto');
        new Worker('q', () => sleep(Math.random() * 1000), { connection, concurrency: 3 });
        const children = Array.from({ length: 5 }, () => ({ name: 'child', queueName: 'q' }));
        new FlowProducer({ connection }).add({ name: 'root', queueName: 'q', children });
        say(crypto.randomUUID(), crypto.randomBytes(4), crypto.randomInt(1e9));
        say(crypto.webcrypto.randomUUID(), crypto.getRandomValues(new Uint32Array(1)));
    """
    runs = [(project.run(code, seed=seed).to_json(), project.said()) for seed in (1, 1, 2)]
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[2][0]
    values, other_values = ([value for line in run[1] for value in line] for run in runs[1:])
    assert len(values) == 5
    assert not any(value in other_values for value in values)


def test_every_clock_and_timer_follows_the_run(project):
    project.run(
        """
        const { AsyncLocalStorage } = require('node:async_hooks');
        const timers = require('node:timers/promises');
        const at = (what) => say(what, Date.now() - START);
        const storage = new AsyncLocalStorage();
        const tell = (word) => at(word + storage.getStore());
        storage.run('kept', () => setTimeout(tell, 50, 'store '));
        clearTimeout(Number(setTimeout(() => at('cleared'), 10)));
        const refreshed = setTimeout(() => at('refreshed'), 100);
        setTimeout(() => refreshed.refresh(), 80);
        let ticks = 0;
        const interval = setInterval(() => {
          if (++ticks < 3) return;
          clearInterval(interval);
          at('ticks');
        }, 70);
        AbortSignal.timeout(300).onabort = () => at('aborted');
        timers.setTimeout(1e6, 0, { signal: AbortSignal.timeout(400) }).catch((e) => at(e.name));
        setTimeout(() => at('unreferenced'), 1e7).unref();
        require('node:util').promisify(setTimeout)(86400000 / 100).then(async () => {
          say(new Date().toISOString(), performance.now(), process.hrtime(), process.uptime());
          let isDone = false;
          setTimeout(() => { isDone = true; }, 3);
          while (!isDone) await timers.setImmediate();
          at('spun');
          Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1000);
          at('blocked');
        });
        """,
        bullmq=False,
    )
    assert project.said() == [
        *[["store kept", 50], ["refreshed", 180], ["ticks", 210], ["aborted", 300]],
        ["AbortError", 400],
        ["2010-01-01T00:14:24.000Z", 864_000, [864, 0], 864],
        *[["spun", 864_003], ["blocked", 865_003]],
    ]


def test_real_work_takes_no_virtual_time(project):
    project.write("module.mjs", "")
    project.run(
        """
        const { promisify } = require('node:util');
        const crypto = require('node:crypto');
        const fs = require('node:fs');
        const ticking = setInterval(() => {}, 1);
        (async () => {
          await fs.promises.writeFile('file', Buffer.alloc(1e6));
          const zip = require('node:zlib').createGzip();
          const { pipeline } = require('node:stream/promises');
          await pipeline(fs.createReadStream('file'), zip, fs.createWriteStream('zip'));
          await promisify(crypto.pbkdf2)('a', 'b', 50000, 8, 'sha256');
          await crypto.subtle.digest('SHA-256', Buffer.alloc(1e7));
          const exec = promisify(require('node:child_process').exec);
          const { stdout } = await exec('sleep 0.05; echo hi');
          await import('./module.mjs');
          say(stdout, Date.now() - START);
          clearInterval(ticking);
        })();
        """,
        bullmq=False,
    )
    assert project.said() == [["hi\n", 0]]


def test_a_loop_that_watches_the_clock_loses_its_lock(project):
    code = """
        new Worker('q', async () => {
          for (const end = Date.now() + 100000; Date.now() < end; );
        }, { connection }).on('error', (error) => say(error.message));
    """
    result = project.run(code, {"flows": [job("a")], "workers": [{"queueName": "q", "at": 1000}]})
    assert [state for _, state in history(result, "a")] == [
        *["waiting", "active", "waiting", "active", "completed"]
    ]
    assert 30_000 <= times(result, "completed")[0] <= 62_000
    assert any("Missing lock for job a" in message for (message,) in project.said())


def test_a_crash_leaves_the_job_active(project):
    result = project.run(WORKER, with_fault("crash"))
    assert (result.outcome, list(result.jobs.state)) == ("stuck", ["active"])
    assert project.said() == [["start", "a"]]
    assert [row.status for row in result.record.workers] == ["crashed"]


def test_a_restart_as_the_job_finishes_runs_it_twice(project):
    result = project.run(WORKER, with_fault("restart", when={"job": "a", "becomes": "finishing"}))
    assert project.said() == [["start", "a"], ["end", "a"]] * 2
    assert result.outcome == "completed"
    assert [row.status for row in result.record.workers] == ["crashed", "running"]


def test_a_freeze_holds_the_event_loop(project):
    result = project.run(WORKER, with_fault("freeze", 15_000))
    assert about(result, "a") == [(0, "waiting"), (0, "active"), (20, "completed")]


def test_close_lets_the_process_finish_its_job(project):
    scenario = with_fault("close")
    scenario["flows"].append(job("b"))
    result = project.run(WORKER, scenario)
    assert list(result.jobs.state) == ["completed", "waiting"]
    assert [(row.time // 1000, row.result, row.error) for row in result.record.calls] == [
        (10, 0, None)
    ]


def test_close_kills_a_process_that_has_no_handler(project):
    result = project.run(WORKER.replace("process.on", "void"), with_fault("close"))
    assert list(result.jobs.state) == ["active"]
    assert [(row.time, row.error) for row in result.record.calls] == [(5000, None)]


def test_an_outage_drops_the_connections(project):
    outage = {"at": 5000, "call": "outage", "args": [10_000]}
    result = project.run(WORKER, {"flows": [job("a")], "actions": [outage]})
    # BullMQ tries again after 1, 1, 1, 1, 1, 1, 1.1, 3 and 8.1 seconds.
    assert about(result, "a")[-1] == (15, "completed")
    assert ["error", "ECONNREFUSED"] in project.said()


def test_several_processes_and_simulated_workers_share_one_redis(project):
    project.write("api.js", "new Queue('q', { connection }).add(process.env.JOB, {});")
    project.write("worker.js", WORKER)
    scenario = {
        "flows": [job("root", job("a"), queue="other")],
        "workers": [{"queueName": "other"}],
        "behaviors": [{"match": {"name": "a"}, "duration": 5000}],
    }
    commands = ["JOB=b node api.js", "w=node worker.js"]
    result = flowsim.run(scenario, node=commands, progress=False)
    done = result.timeline[result.timeline.to_state == "completed"]
    assert list(zip(done.time // 1000, done.name, done.worker, strict=True)) == [
        *[(15, "a", "w"), (15, "root", "other-worker"), (25, "b", "w")]
    ]
    assert_timeline_is_whole(json.loads(result.to_json()))


def test_a_scheduler_runs_until_it_is_told_to_stop(project):
    code = """
        new Worker('q', async () => {}, { connection });
        new Queue('q', { connection }).upsertJobScheduler('s', { pattern: '0 * * * *', tz: 'UTC' });
    """
    assert [t // HOUR for t in times(project.run(code, {"until": "210m"}), "completed")] == [
        1,
        2,
        3,
    ]
    endless = project.run(code, {"patience": 0.05})
    assert endless.outcome == "unfinished"
    assert "`until`" in endless.stop_reason


def test_a_service_that_adds_jobs_on_a_timer_is_told_to_stop(project):
    code = "const queue = new Queue('q', { connection }); setInterval(() => queue.add('a'), 1000);"
    assert "`until`" in project.run(code, {"patience": 0.01}).stop_reason


def test_a_long_rate_limit_is_skipped(project):
    code = "new Worker('q', () => {}, { connection, limiter: { max: 1, duration: 604800000 } });"
    result = project.run(code, {"flows": [job("a"), job("b")], "patience": 0.01})
    assert [time // 1000 for time in times(result, "completed")] == [0, 604_800]


def test_a_service_with_a_heartbeat_ends_as_stuck(project):
    code = "setInterval(() => {}, 1000); new Queue('q', { connection }).add('a', {});"
    assert project.run(code, {"patience": 0.05}).outcome == "stuck"


@pytest.mark.parametrize(
    "code",
    [
        "new Worker('q', async () => assert.equal(1, 2, 'twice'), { connection });",
        "new Worker('q', () => {}, { connection }).on('completed', () => assert.fail('twice'));",
        "new Worker('q', () => {}, { connection }).on('active', async () => assert(0, 'twice'));",
    ],
    ids=["processor", "listener", "async listener"],
)
def test_a_failed_assertion_stops_the_run(project, code):
    with pytest.raises(AssertionError, match="twice") as raised:
        project.run(code, {"flows": [job("a")]})
    assert "app.js:7" in "".join(raised.value.__notes__)


def test_a_process_that_fails_is_reported_with_its_output(project):
    result = project.run("setTimeout(() => { throw new Error('boom'); }, 500);", bullmq=False)
    ((time, target, call, status, error, *_),) = result.record.calls
    assert (time, target, call, status) == (500, "app", "exit", 1)
    assert "Error: boom" in error
    assert result.stop_reason == "app exited with status 1 at 500ms."
    with pytest.raises(AssertionError, match="no application should fail"):
        result.expect()


@pytest.mark.parametrize("threads", ["false", "true"], ids=["process", "thread"])
def test_a_sandboxed_processor_shares_the_clock(project, threads):
    processor = """
        module.exports = async (job) => {
          await job.updateProgress(1);
          await require('node:timers/promises').setTimeout(3600000);
          console.log('x'.repeat(300000));
          say(job.name);
          return Date.now() - START;
        };
    """
    project.write("processor.js", processor, bullmq=False)
    code = f"""
        const options = {{ connection, useWorkerThreads: {threads} }};
        const worker = new Worker('q', __dirname + '/processor.js', options);
        worker.on('completed', (job) => job.name === 'b' && worker.close());
    """
    result = project.run(code, {"flows": [job("a"), job("b")]})
    assert [value // 1000 for value in result.jobs.return_value] == [3600, 7200]
    assert project.said() == [["a"], ["b"]]
    assert [row.result for row in result.record.calls] == [0]


def test_a_sandbox_dies_with_its_parent(project):
    processor = """
        module.exports = () => new Promise(() => setInterval(() => say(Date.now() - START), 2000));
    """
    project.write("processor.js", processor, bullmq=False)
    project.run(
        "new Worker('q', __dirname + '/processor.js', { connection });", with_fault("crash")
    )
    assert [time // 1000 for (time,) in project.said()] == [2, 4]


def test_a_process_can_exit_as_it_starts_a_sandbox(project):
    code = """
        const thread = new (require('node:worker_threads').Worker)(__dirname + '/main-worker.js');
        require('node:child_process').fork('main-worker.js');
        process.exit(3);
    """
    project.write("main-worker.js", "say('started');", bullmq=False)
    assert [row.result for row in project.run(code, bullmq=False).record.calls] == [3]
    assert project.said() == []


def test_a_python_processor_runs_beside_node(project):
    code = "new Queue('q', { connection }).add('a', { n: 20 });"
    scenario = {"workers": [{"queueName": "q"}]}
    result = project.run(code, scenario, processors={"q": lambda job: job.data["n"] + 1})
    assert list(result.jobs.return_value) == [21]


@pytest.mark.parametrize("tsx", ["npx --offline tsx", "node --import tsx"])
def test_typescript_through_a_launcher_or_a_loader(project, tsx):
    code = """
        import { Queue, Worker } from 'bullmq';
        const connection: { host: string } = { host: 'redis.invalid' };
        new Worker('q', async () => (await import('./value.mts')).value, { connection });
        await new Queue('q', { connection }).add('a', {}, { delay: 86_400_000 });
    """
    project.write("main.mts", code)
    project.write("value.mts", "export const value: number = 42;")
    result = flowsim.run({}, node=f"{tsx} main.mts", progress=False)
    assert (list(result.jobs.return_value), result.end_time // 1000) == ([42], DAY // 1000)


def test_the_clock_does_not_go_back_when_a_fault_follows_a_blocked_event_loop(project):
    code = """
        new Worker('q', async () => {
          const began = Date.now();
          while (Date.now() < began + 50);
          await sleep(10).catch(() => {});
          say(Date.now() - began);
        }, { connection });
    """
    result = project.run(code, with_fault("freeze", 1, when={"job": "a", "becomes": "before-wait"}))
    assert project.said() == [[50 + 1 + 10]]
    (started,) = times(result, "active")
    assert result.faults.time[0] >= started + 50
