"""For each kind of finding, runs that show it, and the same runs with each remedy applied.

A case takes the name of a fix, or None for the run with the mistake. Its decorator gives, for
each fix, the words of the remedy that the fix follows.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import bullmq
from helpers import job

import flowsim

CONNECTION = {"host": "redis.invalid", "socket_timeout": None}


class Case(NamedTuple):
    kind: str
    run: Callable
    says: tuple  # words in the finding's sentence
    fixes: dict
    needs: str | None  # what the run itself uses that older versions lack


CASES = []


def shows(kind, *says, needs=None, **fixes):
    return lambda run: CASES.append(Case(kind, run, says, fixes, needs)) or run


def run(*flows, workers=None, processor=None, **scenario):
    scenario = {"flows": list(flows), "workers": workers or [worker()], **scenario}
    return flowsim.run(scenario, processors={"q": processor} if processor else {}, progress=False)


def worker(queue="q", name="w", at=0, **opts):
    return {"queueName": queue, "name": name, "at": at, "opts": opts}


def does(name, **behavior):
    return {"match": {"name": name}, **behavior}


def call(at, method, *args, **target):
    return {"at": at, "call": method, "args": list(args), **target}


def after(name, state, method, **target):
    return {"when": {"job": name, "becomes": state}, "call": method, **target}


def at(time, flow):
    return {**flow, "at": time}


def child_of(parent, name="c", queue=None):
    return job(name, parent={"id": parent.id, "queue": queue or parent.queueQualifiedName})


FAILS_ONCE = [does("c", failAttempts=1, duration=100)]
TAKES_10S = [does("c", duration="10s")]

# Why a flow is stuck or failed


@shows(
    "failed-child",
    "'p' waits for ever",
    policy="ignoreDependencyOnFailure",
    attempts="attempts and a backoff",
    retry="retry or remove the child",
    remove="retry or remove the child",
)
def a_child_without_a_policy(fix):
    opts = {
        "policy": {"ignoreDependencyOnFailure": True},
        "attempts": {"attempts": 2, "backoff": 5},
    }
    actions = [call(500, fix, job="c")] if fix in ("retry", "remove") else []
    return run(job("p", job("c", **opts.get(fix, {}))), behaviors=FAILS_ONCE, actions=actions)


@shows("failed-child", "a policy belongs on the child", move="Give the child a failure policy")
def a_policy_on_the_parent(fix):
    on_parent, on_child = {"removeDependencyOnFailure": True}, {}
    if fix:
        on_parent, on_child = on_child, on_parent
    return run(job("p", job("c", **on_child), **on_parent), behaviors=FAILS_ONCE)


@shows("failed-again", "added again", before="Remove a failed job before", retry="retry or remove")
def a_failed_job_added_again(fix):
    actions = {"before": [call(500, "remove", job="c")], "retry": [call(2000, "retry", job="c")]}
    flow = at(1000, job("p", job("c", failParentOnFailure=True)))
    broken = []

    def process(job):
        if not broken:
            broken.append(job)
            raise RuntimeError("once")

    return run(job("c"), flow, processor=process, actions=actions.get(fix, [])), {"dropped-add"}


@shows(
    "failure",
    "'p' has 3 attempts, but they go unused",
    attempts="set attempts and a backoff on the job that threw it",
    optional="ignoreDependencyOnFailure in place of failParentOnFailure",
    resume="retry 'c', wait until it has completed, and then do the same for each failed ancestor",
)
def a_failure_that_climbs(fix):
    opts = {"failParentOnFailure": True, **({"attempts": 2} if fix == "attempts" else {})}
    child = job("c", **({"ignoreDependencyOnFailure": True} if fix == "optional" else opts))
    resume = [
        call(500, "retry", job="c"),
        after("c", "completed", "retry", job="p"),
        after("p", "completed", "retry", job="top"),
    ]
    flow = job("top", job("p", child, attempts=3, failParentOnFailure=True))
    return run(flow, behaviors=FAILS_ONCE, actions=resume * (fix == "resume"))


@shows("failure", "does not bring a failed parent back", retry="retry 'p'.")
def only_the_child_was_retried(fix):
    actions = [call(500, "retry", job="c"), *[call(1000, "retry", job="p")] * bool(fix)]
    return run(job("p", job("c", failParentOnFailure=True)), behaviors=FAILS_ONCE, actions=actions)


@shows("failure", "a backoff but only one attempt", attempts="set attempts to 2 or more")
def a_backoff_without_attempts(fix):
    return run(job("c", backoff=100, **{"attempts": 2} if fix else {}), behaviors=FAILS_ONCE)


@shows("failure", "after 3 attempts", backoff="add a backoff")
def retries_without_a_pause(fix):
    def process(job):
        if job.epoch_ms < job.timestamp + 1000:
            raise RuntimeError("down for a second")

    return run(job("c", attempts=3, **{"backoff": 600} if fix else {}), processor=process)


@shows("failure", "Every start", needs="maxStartedAttempts", more="Raise the workers' maxStarted")
def a_step_job_that_starts_too_often(fix):
    steps = [does("p", addChildren=[job("c")])]
    return run(job("p"), behaviors=steps, workers=[worker(maxStartedAttempts=2 if fix else 1)])


@shows(
    "stalled-too-often", "attempts do not cover stalls", more="raise the workers' maxStalledCount"
)
def stalls_taken_for_attempts(fix):
    restarts = [call(time, "restart", worker="w") for time in ("1s", "65s")]
    workers = [worker(maxStalledCount=2 if fix else 1)]
    result = run(job("c", attempts=10), behaviors=TAKES_10S, workers=workers, actions=restarts)
    return result, {"ran-twice"}


@shows("no-worker", "queue 'other'", start="Start a worker")
def a_queue_without_a_worker(fix):
    return run(job("c", queue="other"), workers=[worker("other" if fix else "q")])


@shows("no-worker", "workers on 'shop:q'", same="the same prefix")
def a_worker_with_another_prefix(fix):
    return run(job("c"), workers=[worker(prefix="bull" if fix else "shop")])


@shows("no-worker", "workers on 'bull:emails'", same="the same queue name")
def a_misspelt_queue(fix):
    return run(job("c", queue="emails" if fix else "email"), workers=[worker("emails")])


@shows("lazy-failure", "only a worker can fail it", start="Run a worker on the parent's queue")
def a_parent_that_nobody_can_fail(fix):
    workers = [worker(), *[worker("other", "second")] * bool(fix)]
    flow = job("p", job("c", failParentOnFailure=True), queue="other")
    return run(flow, behaviors=FAILS_ONCE, workers=workers), {"failure"}


@shows("paused-queue", "paused", resume="Call resume()")
def a_paused_queue(fix):
    resume = [call(100, "resume", queue="q")] * bool(fix)
    return run(job("c"), actions=[call(0, "pause", queue="q"), *resume])


@shows("workers-stopped", "paused", resume="call resume()")
def a_paused_worker(fix):
    resume = [call(100, "resume", worker="w")] * bool(fix)
    return run(job("c"), actions=[call(0, "pause", worker="w"), *resume])


@shows("workers-stopped", "not started", start="call run()")
def a_worker_that_was_never_run(fix):
    actions = [call(100, "run", worker="w")] * bool(fix)
    return run(job("c"), workers=[worker(autorun=False)], actions=actions)


@shows("workers-stopped", "closed", start="start a new worker")
def a_closed_worker(fix):
    workers = [worker(), *[worker(name="new", at=100)] * bool(fix)]
    return run(job("c"), workers=workers, actions=[call(0, "close", worker="w")])


@shows("queue-full", "global concurrency", needs="setGlobalConcurrency", more="Raise the limit")
def no_global_concurrency(fix):
    return run(job("c"), actions=[call(0, "setGlobalConcurrency", 1 if fix else 0, queue="q")])


async def hangs_on_c(job):
    if job.name == "c":
        await asyncio.Event().wait()


@shows("queue-full", "'d'", more="raise the workers' concurrency")
def all_slots_taken(fix):
    workers = [worker(concurrency=2 if fix else 1)]
    return run(job("c"), job("d"), workers=workers, processor=hangs_on_c), {"hung-processor"}


@shows("crashed-worker", "when that worker died", start="Start a worker")
def the_only_worker_died(fix):
    workers = [worker(), *[worker(name="new", at="2s")] * bool(fix)]
    crash = [call("1s", "crash", worker="w")]
    return run(job("c"), behaviors=TAKES_10S, workers=workers, actions=crash), {"ran-twice"}


@shows("crashed-worker", "no other worker checks", check="Turn skipStalledCheck off")
def nobody_checks_for_stalls(fix):
    workers = [worker(), worker(name="other", at=500, skipStalledCheck=not fix)]
    crash = [call("1s", "crash", worker="w")]
    return run(job("c"), behaviors=TAKES_10S, workers=workers, actions=crash), {"ran-twice"}


@shows("hung-processor", "never returns", timeout="Put a timeout")
def a_processor_that_hangs(fix):
    async def process(job):
        await asyncio.wait_for(hangs_on_c(job), 5 if fix else None)

    return run(job("c"), processor=process), {"failure"}


@shows("hung-processor", "a slot that its child 'c' needs", park="Call moveToWaitingChildren")
def a_parent_that_awaits_its_child(fix):
    done = asyncio.Event()

    async def process(job, token):
        if job.name == "c":
            done.set()
        elif not done.is_set():
            await job.flow_producer.add(child_of(job))
            if fix and await job.moveToWaitingChildren(token):
                raise flowsim.WaitingChildrenError
            await done.wait()

    return run(job("p"), processor=process)


@shows("other-parent", "'c' already belonged to 'p'", ids="ids of their own")
def a_child_of_two_parents(fix):
    return run(job("p", job("c")), job("p2", job("c2" if fix else "c")))


def run_app(program):
    """Run `program(flows, queue, redis)` beside a worker, with the official Python client."""

    async def main():
        async def process(job, token):
            await asyncio.sleep(0.1)

        options = {"connection": CONNECTION}
        flows, queue = bullmq.FlowProducer(CONNECTION), bullmq.Queue("q", options)
        bullmq.Worker("q", process, options)
        await program(flows, queue, queue.client)
        await asyncio.sleep(2)

    return flowsim.run_app(main, progress=False)


@shows(
    "lost-child", "'c' is gone from Redis", again="Add the child again", remove="remove the flow"
)
def an_evicted_child(fix):
    async def program(flows, queue, redis):
        await flows.add(job("p", job("c", queue="idle")))
        await redis.delete("bull:idle:c", "bull:idle:wait")
        if fix == "again":

            async def process(job, token):
                return None

            await flows.add(job("c", queue="idle", parent={"id": "p", "queue": "bull:q"}))
            bullmq.Worker("idle", process, {"connection": CONNECTION})
        elif fix == "remove":
            await queue.remove("p")

    return run_app(program)


@shows("never-released", "'c' was left from an earlier flow", again="the parent and the old child")
def a_child_left_from_a_removed_flow(fix):
    async def program(flows, queue, redis):
        await flows.add(job("old", job("c"), removeOnComplete=True))
        await asyncio.sleep(1)
        await flows.add(job("p", job("c")))
        if fix:
            await queue.remove("p")
            await queue.remove("c")
            await flows.add(job("p", job("c")))

    return run_app(program), {"dropped-add"}


# Mistakes in a processor


def steps(move, error):
    """A processor that, on the first start of 'p', makes a move and throws an error."""

    def process(job, token):
        if job.name == "p" and not job.data:
            job.updateData({"step": 2})
            move(job, token)
            if error:
                raise error

    return process


def park(job, token):
    job.flow_producer.add(child_of(job))
    job.moveToWaitingChildren(token)


def delay(job, token):
    job.moveToDelayed(job.epoch_ms + 1000, token)


@shows("moved-without-error", "called moveToWaitingChildren", throw="throw WaitingChildrenError")
def parked_without_the_error(fix):
    return run(job("p"), processor=steps(park, fix and flowsim.WaitingChildrenError))


@shows("moved-without-error", "called moveToDelayed", throw="throw DelayedError")
def delayed_without_the_error(fix):
    return run(job("p", attempts=3), processor=steps(delay, fix and flowsim.DelayedError))


@shows("moved-without-error", "called moveToDelayed", throw="Let no catch block swallow")
def the_error_was_caught_and_wrapped(fix):
    error = flowsim.DelayedError if fix else RuntimeError("step failed")
    return run(job("p", attempts=3, backoff=50), processor=steps(delay, error))


@shows("moved-without-error", "called moveToWait ", throw="throw WaitingError")
def put_back_without_the_error(fix):
    process = steps(lambda job, token: job.moveToWait(token), fix and flowsim.WaitingError)
    return run(job("p"), processor=process)


@shows("error-without-move", "threw WaitingChildrenError", "maxStalledCount", check="returned true")
def thrown_with_no_child_pending(fix):
    def process(job, token):
        if job.name == "p" and (job.moveToWaitingChildren(token) or not fix):
            raise flowsim.WaitingChildrenError

    return run(job("top", job("p", job("c"))), processor=process)


@shows("error-without-move", "threw DelayedError", "still active", move="Await moveToDelayed")
def thrown_without_a_delay(fix):
    process = steps(delay if fix else lambda job, token: None, flowsim.DelayedError)
    return run(job("p"), processor=process, workers=[worker(skipStalledCheck=True)])


@shows("pending-sibling", "'c' was still waiting", wait="call moveToWaitingChildren")
def children_added_and_not_awaited(fix):
    def add(job, token):
        job.flow_producer.add(child_of(job))

    process = steps(park, flowsim.WaitingChildrenError) if fix else steps(add, None)
    return run(job("p"), processor=process)


@shows(
    "pending-sibling",
    "continueParentOnFailure had started it",
    needs="continueParentOnFailure",
    wait="call moveToWaitingChildren",
)
def a_parent_that_continued(fix):
    def process(job, token):
        if job.name == "p" and fix and job.moveToWaitingChildren(token):
            raise flowsim.WaitingChildrenError

    flow = job("p", job("c", continueParentOnFailure=True), job("slow"))
    behaviors = [*FAILS_ONCE, does("slow", duration=500)]
    return run(flow, behaviors=behaviors, processor=process, workers=[worker(concurrency=3)])


@shows("pending-sibling", "retried before its children", wait="wait until it has completed")
def child_and_parent_retried_at_once(fix):
    parent = after("c", "completed", "retry", job="p") if fix else call(500, "retry", job="p")
    return run(
        job("p", job("c", failParentOnFailure=True)),
        behaviors=FAILS_ONCE,
        workers=[worker(concurrency=2)],
        actions=[call(500, "retry", job="c"), parent],
    )


@shows("wrong-token", "moveToDelayed was called on 'p'", own="its second argument")
def a_made_up_token(fix):
    process = steps(lambda job, token: delay(job, token if fix else "mine"), flowsim.DelayedError)
    return run(job("p"), processor=process)


@shows("delay-in-the-past", "due again at once", timestamp="current time plus the delay")
def a_duration_for_a_timestamp(fix):
    move = delay if fix else lambda job, token: job.moveToDelayed(1000, token)
    return run(job("p"), processor=steps(move, flowsim.DelayedError))


@shows("finished-by-hand", "moveToCompleted", leave="return a value")
def completed_inside_the_processor(fix):
    def process(job, token):
        return "done" if fix else job.moveToCompleted("done", token, False)

    return run(job("p"), processor=process)


@shows(
    "blocked-event-loop",
    "blocked for 40s",
    "lockDuration is 30s",
    shorter="break it up",
    longer="raise lockDuration above 1m 20s",
)
def a_long_computation(fix):
    blocks = [("1s", "40s")] if fix != "shorter" else [(n * 11_000, "10s") for n in range(1, 5)]
    return run(
        job("c"),
        behaviors=[does("c", duration="50s")],
        workers=[worker(lockDuration=81_000 if fix == "longer" else 30_000)],
        actions=[call(time, "freeze", length, worker="w") for time, length in blocks],
    )


# Mistakes in options


@shows(
    "parent-without-prefix", "given as 'q'", "'bull:q'", "'p' ran without it", key="queueQualified"
)
def a_bare_queue_name(fix):
    def add(job, token):
        job.flow_producer.addBulk([child_of(job, queue=None if fix else "q")])
        if job.moveToWaitingChildren(token):
            raise flowsim.WaitingChildrenError

    return run(job("p"), processor=steps(add, None))


@shows("parent-without-prefix", "given as 'bull:q'", "'shop:q'", key="queueQualifiedName")
def the_default_prefix_for_another(fix):
    def add(job, token):
        job.queue.add("c", {}, child_of(job, queue=None if fix else "bull:q")["opts"])
        job.moveToWaitingChildren(token)

    process = steps(add, flowsim.WaitingChildrenError)
    return run(job("p") | {"prefix": "shop"}, workers=[worker(prefix="shop")], processor=process)


@shows("added-twice", "'p' had already completed", look="queue.getJob", ids="every child a jobId")
def a_root_added_twice(fix):
    flow = job("p", job("c") if fix == "ids" else {"name": "c", "queueName": "q"})
    with flowsim.Simulation(progress=False) as sim:
        sim.add_worker("q")
        for time in (0, 1000):
            sim.run_until(time)
            if fix != "look" or sim.queue("q").getJob("p") is None:
                sim.add_flow(flow)
        return sim.run(), {"dropped-add"} if fix == "ids" else set()


@shows("added-twice", "freed its id", keep="keep the children")
def removed_children_added_again(fix):
    flow = job("p", job("c", removeOnComplete=not fix))
    return run(flow, at(1000, flow)), {"dropped-add"}


@shows(
    "added-twice", "an attempt that did not finish", step="updateData", ids="every child a jobId"
)
def a_retry_that_adds_the_children_again(fix):
    def process(job, token):
        if job.name == "c":
            return
        if job.attemptsStarted <= 2 and not job.data:
            opts = child_of(job)["opts"]
            job.queue.add("c", {}, opts if fix == "ids" else {"parent": opts["parent"]})
            if fix == "step":
                job.updateData({"added": True})
        if not job.attemptsMade:
            raise RuntimeError("once")
        if job.moveToWaitingChildren(token):
            raise flowsim.WaitingChildrenError

    return run(job("p", attempts=2), processor=process), {"dropped-add"}


@shows("unused-defaults", "did not get attempts", "once", given="queuesOptions", own="own opts")
def a_queues_defaults(fix):
    def process(job):
        if job.name == "c" and not job.attemptsMade:
            raise TimeoutError("once")

    defaults = {"defaultJobOptions": {"attempts": 3}}
    with flowsim.Simulation(progress=False) as sim:
        sim.queue("q", defaults)
        flow = job("p", job("c", **{"attempts": 3} if fix == "own" else {}))
        sim.add_flow(flow, {"queuesOptions": {"q": defaults}} if fix == "given" else None)
        sim.add_worker("q", process)
        return sim.run()


@shows("ignored-option", "`timeout`", remove="Remove it")
def bulls_timeout(fix):
    return run(job("c", **{} if fix else {"timeout": 100}), behaviors=TAKES_10S)


@shows("unknown-backoff", "custom backoff type", strategy="backoffStrategy", built_in="fixed")
def a_backoff_type_that_nobody_knows(fix):
    backoff = {"type": "fixed" if fix == "built_in" else "jitter", "delay": 100}
    with flowsim.Simulation(progress=False) as sim:

        def process(job):
            if not job.attemptsMade:
                raise RuntimeError("once")

        sim.add_flow(job("c", attempts=2, backoff=backoff))
        opts = {"settings": {"backoffStrategy": lambda *_: 50}} if fix == "strategy" else {}
        sim.add_worker("q", process, opts)
        return sim.run()


@shows(
    "lock-not-renewed", "skipLockRenewal", renew="skipLockRenewal off", longer="raise lockDuration"
)
def no_lock_renewal(fix):
    opts = {"skipLockRenewal": fix != "renew", "lockDuration": "11s" if fix == "longer" else "5s"}
    return run(job("c"), behaviors=TAKES_10S, workers=[worker(**opts)])


@shows("lock-not-renewed", "lockRenewTime is too long", half="half of lockDuration")
def a_late_lock_renewal(fix):
    workers = [worker(lockDuration="4s", lockRenewTime="2s" if fix else "15s")]
    return run(job("c"), behaviors=TAKES_10S, workers=workers)


@shows("no-limiter", "'other' started 'c'", limiter="the limiter option")
def a_rate_limit_without_a_limiter(fix):
    def process(job):
        if not job.data and job.name == "c":
            job.updateData({"limited": True})
            job.queue.rateLimit(60_000)
            raise flowsim.RateLimitError

    opts = {"limiter": {"max": 100, "duration": 1000}} if fix else {}
    workers = [worker(**opts), worker(name="other", at=500, **opts)]
    return run(job("c"), at(1000, job("d")), workers=workers, processor=process)


@shows("overtaken", "'urgent' has priority 1", every="every job in the queue a priority")
def priority_one_is_not_first(fix):
    plain = {"priority": 5} if fix else {}
    flows = job("c", **plain), at(1, job("urgent", priority=1)), at(2, job("later", **plain))
    return run(*flows, behaviors=TAKES_10S)


@shows("kept-past-age", "not a time to live", clean="clean(3600000, 0, 'completed')")
def an_age_on_a_quiet_queue(fix):
    clean = [call("2h", "clean", 3_600_000, 0, "completed", queue="q")] * bool(fix)
    actions = [*clean, call("2d", "getCompletedCount", queue="q")]
    return run(job("c", removeOnComplete={"age": 3600}), actions=actions)


# What BullMQ did silently


@shows("removed-on-fail", "'p' went on", policy="failParentOnFailure", keep="removeOnFail off")
def a_failure_that_was_removed(fix):
    child = job("c", removeOnFail=fix != "keep", failParentOnFailure=fix == "policy")
    return run(job("p", child), behaviors=FAILS_ONCE), {"failure", "failed-child"}


@shows("cleared-children", "drain", "released", root="call remove() on its root")
def a_drained_child(fix):
    action = call(100, "remove", job="p") if fix else call(100, "drain", queue="idle")
    return run(job("p", job("c", queue="idle")), actions=[action])


@shows("dropped-add", "kept its own data", ids="use new ids", remove="remove the old job first")
def an_id_used_again(fix):
    remove = [call(500, "remove", job="c")] * (fix == "remove")
    return run(job("c"), at(1000, job("d" if fix == "ids" else "c")), actions=remove)


@shows("dropped-add", "Its parent 'p2' ran without it", ids="ids of their own")
def a_parent_that_ran_without_a_child(fix):
    return run(job("p", job("c")), job("p2", job("c2" if fix else "c"), job("d")))


@shows("dropped-add", "'c' held", needs="deduplication", ids="different deduplication ids")
def a_deduplicated_job(fix):
    return run(job("c", deduplication={"id": "x"}), job("d", deduplication={"id": fix or "x"}))


@shows("dropped-add", "no parent job 'bull:q:p'", first="Add the parent first")
def a_child_before_its_parent(fix):
    child = at(100, job("c", parent={"id": "p", "queue": "bull:q"}))
    return run(at(0 if fix else 200, job("p", delay=1000)), child)


@shows("dropped-add", "its parent 'p' had been removed", early="before their parent is removed")
def a_child_after_its_parent(fix):
    child = at(
        100 if fix else 2000, job("c", parent={"id": "p", "queue": "bull:q"}, removeOnComplete=True)
    )
    return run(job("p", delay=1000, removeOnComplete=True), child)


@shows(
    "work-after-failure",
    "'slow' ran on",
    check="throw UnrecoverableError once it has failed",
    remove="removeUnprocessedChildren",
)
def siblings_of_a_fatal_failure(fix):
    async def process(job):
        if fix == "check" and await job.queue.getJobState("p") == "failed":
            raise flowsim.UnrecoverableError("the flow has failed")
        await asyncio.sleep(1)

    flow = job("p", job("c", failParentOnFailure=True), job("slow", delay=500))
    remove = [after("p", "failed", "removeUnprocessedChildren", job="p")] * (fix == "remove")
    return run(flow, behaviors=FAILS_ONCE, processor=process, actions=remove), {"failure"}


@shows("ran-twice", "Its worker 'w' was closed by force", close="await its close() without force")
def a_worker_stopped_abruptly(fix):
    workers, close = (
        [worker(), worker(name="new", at="2s")],
        call("1s", "close", not fix, worker="w"),
    )
    return run(job("c"), behaviors=TAKES_10S, workers=workers, actions=[close])


@shows("ran-twice", "Redis was unreachable", longer="Raise lockDuration")
def a_long_outage(fix):
    workers = [worker(lockDuration="3m" if fix else "30s")]
    return run(job("c"), behaviors=TAKES_10S, workers=workers, actions=[call("1s", "outage", "1m")])


@shows(
    "leftovers", "'c' is still", children="Set removeOnComplete", root="call remove() on the root"
)
def only_the_root_is_removed(fix):
    flow = job("p", job("c", removeOnComplete=fix == "children"), removeOnComplete=fix != "root")
    return run(flow, actions=[call(100, "remove", job="p")] * (fix == "root"))


@shows("leftovers", "'c' is still", at_once="set it to true")
def children_kept_by_count(fix):
    return run(job("p", job("c", removeOnComplete=True if fix else 100), removeOnComplete=True))


@shows("leftovers", "'p' was removed by clean", root="call remove() on the root")
def a_cleaned_parent(fix):
    clean = call(500, "clean", 0, 100, "waiting-children", queue="q")
    action = call(500, "remove", job="p") if fix else clean
    return run(job("p", job("c")), behaviors=FAILS_ONCE, actions=[action])


# Limits of a real deployment


@shows("slow-removal", "8,000 waiting jobs", split="split the flow")
def removing_a_wide_flow(fix):
    parts = 8 if fix else 1
    children = {"name": "c", "queueName": "idle", "count": 8000 // parts}
    flows = [job(f"p{n}", children) for n in range(parts)]
    return run(*flows, actions=[call(1, "remove", job=f"p{n}") for n in reversed(range(parts))])


@shows("too-deep", "5,002 jobs deep", parts="add the next part as its child")
def a_very_deep_flow(fix):
    def chain(length, *below):
        return {"name": "link", "queueName": "idle", "chain": length, "children": list(below)}

    if not fix:
        return run(chain(5002)), {"no-worker"}
    behaviors = [does("joint", addChildren=[job("next", chain(2500))])]
    return run(chain(2500, job("joint")), behaviors=behaviors), {"no-worker"}


@shows("socket-timeout", "socket_timeout of 5s", none="Set socket_timeout to None")
def a_short_socket_timeout(fix):
    async def main():
        connection = {**CONNECTION, "socket_timeout": None if fix else 5}
        bullmq.Worker("q", hangs_on_c, {"connection": connection})
        await asyncio.sleep(6)

    return flowsim.run_app(main, progress=False)
