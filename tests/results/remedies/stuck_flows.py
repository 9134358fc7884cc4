"""Why a flow is stuck or failed."""

import asyncio

import bullmq
import simpy
from helpers import job

import flowsim
from remedies.cases import (
    CONNECTION,
    FAILS_ONCE,
    TAKES_10S,
    after,
    at,
    call,
    child_of,
    does,
    hangs_on_c,
    run,
    run_app,
    shows,
    worker,
)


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


@shows("queue-full", "'d'", more="raise the workers' concurrency")
def all_slots_taken(fix):
    workers = [worker(concurrency=2 if fix else 1)]
    return run(job("c"), job("d"), workers=workers, processor=hangs_on_c), {"hung-processor"}


@shows("crashed-worker", "when that worker died", start="Start a worker")
def the_only_worker_died(fix):
    workers = [worker(), *[worker(name="new", at="2s")] * bool(fix)]
    crash = [call("1s", "crash", worker="w")]
    return run(job("c"), behaviors=TAKES_10S, workers=workers, actions=crash), {"ran-twice"}


@shows("crashed-worker", "no worker checks", check="Turn skipStalledCheck off")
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


@shows(
    "resource-wait",
    *("Resource(capacity=2)", "stuck_flows.py:", "held by 'a' and 'b'", "deadlocked"),
    more="more capacity",
)
def each_job_holds_one_connection_and_wants_another(fix):
    sim = flowsim.Simulation()
    pool = simpy.Resource(sim.env, capacity=3 if fix else 2)

    async def transfer(job):
        with pool.request() as first:
            await first
            await sim.env.timeout(10)
            with pool.request() as second:
                await second

    for name in "ab":
        sim.add_flow(job(name))
    sim.add_worker("q", transfer, {"concurrency": 2})
    return sim.run()


@shows("other-parent", "'c' already belonged to 'p'", ids="ids of their own")
def a_child_of_two_parents(fix):
    return run(job("p", job("c")), job("p2", job("c2" if fix else "c")))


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

    return run_app(program), {"lost-job"}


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


@shows("crashed-worker", "lost its lock", check="Turn skipStalledCheck off")
def a_lost_lock_that_nobody_notices(fix):
    workers, outage = [worker(skipStalledCheck=not fix)], [call("1s", "outage", "1m")]
    return run(job("c"), behaviors=TAKES_10S, workers=workers, actions=outage), {"ran-twice"}


@shows("circular-wait", "each waits for the other", new="an id that none of its ancestors has")
def a_job_under_its_own_child(fix):
    again = job("other" if fix else "p", parent={"id": "c", "queue": "bull:q"})
    return run(job("p", job("c", job("leaf", delay=1000))), at(100, again))
