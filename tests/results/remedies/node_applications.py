"""Workers, calls and schedulers that stop, in applications on Node's own BullMQ."""

from pathlib import Path
from tempfile import TemporaryDirectory

from helpers import ROOT

import flowsim
from remedies.cases import call, shows

_PROGRAM = """
const { setTimeout: sleep } = require('node:timers/promises');
const library = %r;
const { Queue, QueueEvents, Worker } = require(library);
const connection = { host: 'redis.invalid' };
const quiet = (emitter) => emitter.on('error', () => {});
const queue = quiet(new Queue('q', { connection }));
const fix = %r;
(async () => { %s })();
"""


def run_node(code, fix, package="bullmq", **scenario):
    with TemporaryDirectory() as folder:
        file = Path(folder, "app.js")
        file.write_text(_PROGRAM % (str(ROOT / "node_modules" / package), fix or "", code))
        return flowsim.run(scenario, node=f"app=node {file}", progress=False, start="2025-01-01")


def a_worker_that_gives_up_reconnecting(fix, **scenario):
    code = """
    const options = { connection: { ...connection, retryStrategy: () => null } };
    quiet(new Worker('q', async () => {}, options));
    setInterval(() => {}, 1000);
    """
    restart = [call("20s", "restart", worker="app")] if fix else []
    return run_node(code, fix, actions=[call("3s", "outage", "2s"), *restart], **scenario)


@shows(
    "stopped-fetching",
    *("has room", "'c' has been waiting since 10s", "cause is unknown", "from 3s to 5s"),
    restart="Restart the worker's process",
)
def a_worker_that_stopped_fetching(fix):
    flows = [{"name": "c", "queueName": "q", "at": "10s"}]
    return a_worker_that_gives_up_reconnecting(fix, flows=flows)


@shows("stopped-fetching", "was due at 12s", restart="Restart the worker's process")
def an_overdue_job_in_a_run_that_was_stopped(fix):
    flows = [{"name": "c", "queueName": "q", "at": "10s", "opts": {"delay": "2s"}}]
    return a_worker_that_gives_up_reconnecting(fix, flows=flows, until="1m")


@shows("never-settled", "waitUntilFinished", "app.js:", "was removed at 1", ttl="a ttl")
def waiting_for_a_job_that_was_removed(fix):
    code = """
    const events = new QueueEvents('q', { connection });
    const job = await queue.add('c', {}, { delay: 3000 });
    setTimeout(() => job.remove(), 1000);
    await job.waitUntilFinished(events, fix ? 5000 : undefined).catch(() => {});
    """
    return run_node(code, fix)


@shows("never-settled", "Worker.close()", "cause is unknown", "from 2s", race="a timer")
def a_close_during_an_outage(fix):
    code = """
    const worker = quiet(new Worker('q', async () => {}, { connection }));
    await sleep(4000);
    await Promise.race([worker.close(), ...(fix ? [sleep(5000)] : [])]);
    process.exit(0);
    """
    return run_node(code, fix, "bullmq5", actions=[call("2s", "outage", "10s")])


@shows("dead-scheduler", "'tick'", "before it had finished", again="Upsert the scheduler again")
def a_scheduler_that_was_removed_and_upserted(fix):
    code = """
    new Worker('q', async () => {}, { connection });
    const upsert = () => queue.upsertJobScheduler('tick', { every: 3000 });
    await sleep(200);
    await upsert();
    await sleep(800);
    await queue.removeJobScheduler('tick');
    await upsert();
    await sleep(3000);
    if (fix) await upsert();
    """
    return run_node(code, fix, "bullmq5.34", until="20s")


@shows("doubled-scheduler", "'tick'", "has 2", remove="Remove the jobs that should not run")
def a_scheduler_whose_job_was_promoted(fix):
    code = """
    const worker = new Worker('q', async () => {}, { connection });
    await worker.pause();
    const first = await queue.upsertJobScheduler('tick', { pattern: '0 9 * * *' });
    await first.promote();
    await queue.upsertJobScheduler('tick', { pattern: '0 10 * * *' });
    if (fix) await queue.remove(first.id);
    """
    return run_node(code, fix, "bullmq5.34", until="10s")


@shows("stranded-by-close", "'b #2'", "never passed", upgrade="Upgrade BullMQ")
def a_close_while_a_finish_is_on_its_way(fix):
    code = """
    const options = { connection, lockDuration: 2000, stalledInterval: 1000 };
    await queue.addBulk([{ name: 'a', data: {} }, { name: 'b', data: {} }]);
    const replace = () => old.close().then(() => new Worker('q', async () => {}, options));
    const old = new Worker('q', async (job) => {
      await sleep(200);
      if (job.name === 'a') setTimeout(replace, 1);
    }, options);
    """
    return run_node(code, fix, "bullmq" if fix else "bullmq5.34", latency=5)


@shows("unknown-cause", "no processor was called", "cause is unknown", finish="also finishes it")
def a_job_that_was_fetched_by_hand(fix):
    code = """
    await queue.add('c', {});
    const job = await new Worker('q', null, { connection }).getNextJob('t');
    if (fix) await job.moveToCompleted(null, 't', false);
    """
    return run_node(code, fix)


@shows("late-start", "'b #2' was ready from 1", "to 5m", newest="the newest BullMQ")
def a_limiter_and_a_long_job(fix):
    """Before its fix, a rate-limited worker slept until one of its running jobs had finished."""
    code = """
    const limiter = { max: 1, duration: 1000 };
    await queue.addBulk([{ name: 'a', data: {} }, { name: 'b', data: {} }]);
    const work = async (job) => job.name === 'a' && sleep(300_000);
    new Worker('q', work, { connection, limiter, concurrency: 5 });
    """
    return run_node(code, fix, "bullmq" if fix else "bullmq5.34")


@shows("no-limiter", "had been rate limited", limiter="the limiter option")
def a_rate_limit_error_without_a_limiter(fix):
    code = """
    const limiter = fix ? { max: 100, duration: 1000 } : undefined;
    await queue.add('c', {});
    const worker = new Worker('q', async () => {
      await worker.rateLimit(60_000);
      throw Worker.RateLimitError();
    }, { connection, limiter, concurrency: 10 });
    """
    return run_node(code, fix, "bullmq4", until="500ms")


@shows("finished-by-hand", 'moveToFailed, with "bad"', "at 1", leave="throw an error to fail it")
def failing_by_hand_and_throwing_too(fix):
    """The call by hand retries the job, which the UnrecoverableError would not have done."""
    code = """
    const { UnrecoverableError } = require(library);
    quiet(new Worker('q', async (job, token) => {
      await sleep(1000);
      if (!fix) await job.moveToFailed(new Error('bad'), token);
      throw new UnrecoverableError('bad');
    }, { connection }));
    await queue.add('c', {}, { attempts: 3, backoff: 1000 });
    """
    return run_node(code, fix), {"failure"} if fix else set()


@shows(
    "dropped-add",
    *("'c #1' still held", "became removed", "no ttl"),
    needs="deduplication",
    free="removeDeduplicationKey",
)
def a_deduplication_id_that_outlived_its_job(fix):
    code = """
    const add = () => queue.add('c', {}, { deduplication: { id: 'x' } });
    await add();
    await (await queue.client).del('bull:q:1', 'bull:q:wait');
    new Worker('q', async () => {}, { connection });
    await sleep(1000);
    if (fix) await queue.removeDeduplicationKey('x');
    await add();
    """
    return run_node(code, fix, "bullmq5.34"), {"lost-job"}


@shows("pending-sibling", "has pending dependencies", wait="call moveToWaitingChildren")
def a_refused_parent_that_then_stalls(fix):
    """BullMQ 4 takes the lock away as it refuses, and the stall is no finding of its own."""
    code = """
    const { WaitingChildrenError } = require(library);
    quiet(new Worker('q', async (job, token) => {
      if (job.name === 'c' || job.data.added) return;
      await job.updateData({ added: true });
      await queue.add('c', {}, { delay: 600_000, parent: { id: job.id, queue: 'bull:q' } });
      if (fix && await job.moveToWaitingChildren(token)) throw new WaitingChildrenError();
    }, { connection }));
    await queue.add('p', {});
    """
    return run_node(code, fix, "bullmq4")


@shows("queue-full", "'c #1' has run since", "Whether it would finish", end="End the jobs")
def a_slot_that_is_still_held_when_the_run_is_stopped(fix):
    code = """
    await queue.addBulk([{ name: 'c', data: {} }, { name: 'd', data: {} }]);
    new Worker('q', () => sleep(fix ? 1000 : 86_400_000), { connection });
    """
    return run_node(code, fix, until="10m")


@shows("ignored-upsert", "'tick'", "data differ", again="remove the scheduler")
def a_next_job_with_old_data(fix):
    """Only versions that the tests do not install leave the old data there by themselves."""
    code = """
    new Worker('q', async () => {}, { connection });
    const template = { data: { n: 2 } };
    const upsert = () => queue.upsertJobScheduler('tick', { pattern: '* * * * *' }, template);
    await (await upsert()).updateData({ n: 1 });
    if (fix) await queue.removeJobScheduler('tick').then(() => sleep(60_000)).then(upsert);
    """
    return run_node(code, fix, until="90s" if fix else "30s")


@shows("not-deduplicated", "'c #3'", "'b #2'", "'a #1'", needs="deduplication", upgrade="Upgrade")
def a_removal_that_frees_another_jobs_deduplication_id(fix):
    code = """
    new Worker('q', async () => {}, { connection });
    const add = (name) => queue.add(name, {}, { deduplication: { id: 'x' }, delay: 1000 });
    const first = await add('a');
    await sleep(2000);
    await add('b');
    await first.remove();
    await add('c');
    """
    return run_node(code, fix, "bullmq" if fix else "bullmq5.34"), {"dropped-add"} if fix else set()


@shows("work-not-awaited", "'c #1'", "a timer of 2s", wait="await that work", clear="clear it")
def a_processor_that_does_not_await_its_work(fix):
    code = """
    new Worker('q', async () => {
      const timer = fix === 'wait' ? await sleep(2000) : setTimeout(() => {}, 2000);
      if (fix === 'clear') clearTimeout(timer);
    }, { connection });
    await queue.add('c', {});
    """
    return run_node(code, fix)


@shows("failed-child", "has failParentOnFailure", "did not apply the policy", upgrade="Upgrade")
def a_policy_that_the_stalled_check_passes_over(fix):
    code = """
    const { FlowProducer } = require(library);
    const child = { name: 'c', queueName: 'q', opts: { failParentOnFailure: true } };
    await new FlowProducer({ connection }).add({ name: 'p', queueName: 'q', children: [child] });
    const options = { connection, maxStalledCount: 0 };
    const dying = new Worker('q', () => new Promise(() => dying.close(true)), options);
    await sleep(100);
    new Worker('q', async () => {}, options);
    """
    return run_node(code, fix, "bullmq" if fix else "bullmq5.1"), {"stalled-too-often"}


@shows("stopped-fetching", '"Command timed out" more than once', longer="Fix what the worker's")
def a_command_timeout_that_is_shorter_than_a_poll(fix):
    code = """
    const commandTimeout = fix ? 60_000 : 1000;
    quiet(new Worker('q', async () => {}, { connection: { ...connection, commandTimeout } }));
    await queue.add('c', {}, { delay: 8000 });
    """
    return run_node(code, fix, "bullmq5.34", until="40s")


@shows("ignored-option", "a startDate of 6s", later="only once that date has come")
def a_repeatable_job_that_starts_too_soon(fix):
    code = """
    new Worker('q', async () => {}, { connection });
    const repeat = { every: 1000, startDate: new Date('2025-01-01T00:00:06Z') };
    if (fix) await sleep(6000);
    await queue.add('c', {}, { repeat });
    """
    return run_node(code, fix, "bullmq5.34", until="10s")


@shows("dropped-add", "held its deduplication id", needs="deduplication", ids="different")
def children_of_a_deduplicated_parent(fix):
    code = """
    const flows = new (require(library).FlowProducer)({ connection });
    const children = [{ name: 'c', queueName: 'q' }];
    for (const id of ['x', fix ? 'y' : 'x']) {
      await flows.add({ name: 'p', queueName: 'q', opts: { deduplication: { id } }, children });
    }
    new Worker('q', async () => {}, { connection });
    """
    result = run_node(code, fix, "bullmq5.34")
    assert fix or "had just been deduplicated" in result.explain().found[1].message
    return result


@shows("parent-without-prefix", "'bull:q'", qualify="queueQualifiedName")
def a_refused_add_to_a_queue_that_has_no_jobs(fix):
    code = """
    const { FlowProducer } = require(library);
    const { id } = await queue.add('p', {}, { delay: 1000 });
    const opts = { parent: { id, queue: fix ? 'bull:q' : 'q' } };
    await new FlowProducer({ connection }).add({ name: 'c', queueName: 'new', opts });
    for (const name of ['q', 'new']) new Worker(name, async () => {}, { connection });
    """
    return run_node(code, fix, "bullmq5.34")
