"""Mistakes in a processor."""

import asyncio
import contextlib

from helpers import job

import flowsim
from remedies.cases import (
    FAILS_ONCE,
    after,
    call,
    child_of,
    does,
    run,
    shows,
    steps,
    worker,
)


def park(job, token):
    job.flow_producer.add(child_of(job))
    job.moveToWaitingChildren(token)


def delay(job, token):
    job.moveToDelayed(job.epoch_ms + 1000, token)


@shows(
    "moved-without-error", "moveToWaitingChildren was called", throw="throw WaitingChildrenError"
)
def parked_without_the_error(fix):
    return run(job("p"), processor=steps(park, fix and flowsim.WaitingChildrenError))


@shows("moved-without-error", "moveToDelayed was called", throw="throw DelayedError")
def delayed_without_the_error(fix):
    return run(job("p", attempts=3), processor=steps(delay, fix and flowsim.DelayedError))


@shows("moved-without-error", "moveToDelayed was called", throw="Let no catch block swallow")
def the_error_was_caught_and_wrapped(fix):
    error = flowsim.DelayedError if fix else RuntimeError("step failed")
    return run(job("p", attempts=3, backoff=50), processor=steps(delay, error))


@shows("moved-without-error", "moveToWait was called", throw="throw WaitingError")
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


@shows("move-not-awaited", "after its processor had returned", wait="Await moveToDelayed")
def a_move_left_in_the_background(fix):
    tasks = []

    async def postpone(job, token):
        await asyncio.sleep(0.01)
        with contextlib.suppress(flowsim.BullMQError):
            await job.moveToDelayed(job.epoch_ms + 1000, token)

    async def process(job, token):
        if not tasks:
            tasks.append(asyncio.create_task(postpone(job, token)))
            if fix:
                await tasks[0]
                raise flowsim.DelayedError

    return run(job("p"), processor=process)


@shows("delay-in-the-past", "due again at once", timestamp="current time plus the delay")
def a_duration_for_a_timestamp(fix):
    move = delay if fix else lambda job, token: job.moveToDelayed(1000, token)
    return run(job("p"), processor=steps(move, flowsim.DelayedError))


@shows("wrong-token", "moveToCompleted or moveToFailed", leave="return a value")
def completed_by_hand_with_a_made_up_token(fix):
    def process(job):
        return "done" if fix else job.moveToCompleted("done", "completed", False)

    return run(job("p"), processor=process)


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
