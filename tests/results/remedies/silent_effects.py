"""What BullMQ did silently."""

import asyncio

from helpers import job

import flowsim
from remedies.cases import (
    FAILS_ONCE,
    TAKES_10S,
    after,
    at,
    call,
    run,
    run_app,
    shows,
    worker,
)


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


@shows("dropped-add", "parent 'bull:q:p' did not exist", first="Add the parent first")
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


@shows("ran-twice", "Its worker 'w' was closed at 1s", close="await its close() without force")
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


@shows("lost-job", "'c' was lost while it was delayed", "evicted", policy="noeviction")
def an_evicted_job(fix):
    return run(job("c", delay=1000), actions=[] if fix else [call(500, "evict", "c")])


@shows("lost-job", "while it was active", "FLUSHALL", remove="remove jobs only through BullMQ")
def a_flush(fix):
    async def program(flows, queue, redis):
        await flows.add(job("c"))
        await asyncio.sleep(0.05)
        await (queue.obliterate(force=True) if fix else redis.flushall())

    return run_app(program), {"worker-error"}


@shows("lost-job", "its queue no longer lists it", remove="remove jobs only through BullMQ")
def a_deleted_list(fix):
    async def program(flows, queue, redis):
        await flows.add(job("c", delay=1000))
        if fix:
            await queue.remove("c")
        else:
            await redis.delete("bull:q:delayed")

    return run_app(program)


@shows("worker-error", "Missing lock", stop="fix what they report")
def a_job_moved_from_under_its_worker(fix):
    move = [] if fix else [call(50, "moveToDelayed", 0, job="c")]
    return run(job("c"), behaviors=TAKES_10S, actions=move)


@shows("failure", "'c' failed with", attempts="set attempts and a backoff")
def a_detached_child_that_fails(fix):
    """It outlives its root, but is no leftover, since removing the root would not remove it."""
    flow = job("p", job("c", attempts=2 if fix else 1), removeOnComplete=True)
    return run(flow, behaviors=FAILS_ONCE, actions=[call(50, "removeChildDependency", job="c")])


@shows("ran-twice", "'w' died at 0ms")
def a_restart_at_the_instant_of_a_start(_fix):
    return run(job("c"), actions=[after("c", "finishing", "restart", worker="w")])
