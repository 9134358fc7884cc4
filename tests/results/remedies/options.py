"""Mistakes in options."""

from helpers import job

import flowsim
from remedies.cases import TAKES_10S, at, call, child_of, run, shows, steps, worker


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


@shows("ignored-option", "The worker 'w'", "`settings.lockDuration`", move="top level")
def a_worker_option_in_bulls_place(fix):
    lock = {"lockDuration": 60_000}
    return run(job("c"), workers=[worker(**lock if fix else {"settings": lock})])


@shows("ignored-option", "The worker 'w'", "`attempts`", move="options of each job")
def a_jobs_option_on_the_worker(fix):
    on_job, on_worker = ({"attempts": 2}, {}) if fix else ({}, {"attempts": 2})
    return run(job("c", **on_job), workers=[worker(**on_worker)])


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
