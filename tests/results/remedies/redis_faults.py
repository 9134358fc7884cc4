"""Redis's own faults."""

from helpers import job

from remedies.cases import at, call, does, run, shows, worker

_TAKES_1S = [does("c", duration="1s")]
_HEAVY = {"name": "big", "queueName": "q", "data": "x" * 100_000, "count": 20, "every": 100}


@shows("lost-job", "Redis restarted without it at 1s", always="appendfsync to always")
def an_add_that_was_not_on_disk(fix):
    restart = call(1000, "restartRedis", "1s", 0 if fix else "1s")
    return run(at(500, job("c")), behaviors=_TAKES_1S, actions=[restart])


@shows(
    "rolled-back",
    "lost its writes since 500ms",
    "'c' had completed, and went back from completed to active",
    "ran twice",
    always="appendfsync to always",
)
def a_completion_that_was_not_on_disk(fix):
    restart = call(1500, "restartRedis", "1s", 0 if fix else "1s")
    return run(job("c"), behaviors=_TAKES_1S, actions=[restart])


@shows("denied-write", "maxmemory of 2mb", "adds of jobs", more="Raise Redis's maxmemory")
def adds_to_a_full_redis(fix):
    limit = call(0, "limitMemory", "20mb" if fix else "2mb")
    return run(_HEAVY, actions=[limit]), {"full-memory"}


@shows("denied-write", "old primary", "finishes and fetches with READONLY")
def a_finish_on_the_old_primary(_fix):
    return run(job("c"), behaviors=_TAKES_1S, actions=[call(500, "failover", "5s")])


@shows("full-memory", "each fetch with OOM", "2mb", more="Raise Redis's maxmemory")
def a_backlog_that_fills_redis(fix):
    workers = [{"queueName": "q", "at": "5s"}]
    return run(_HEAVY, workers=workers, actions=[call(0, "limitMemory", "20mb" if fix else "2mb")])


@shows("evicted-key", "the lock of 'c'", "volatile-lru", keep="noeviction")
def a_lock_that_was_evicted(fix):
    limit = call(100, "limitMemory", 1, "noeviction" if fix else "volatile-lru")
    return run(job("c"), behaviors=_TAKES_1S, actions=[limit, call(200, "limitMemory", 0)])


@shows("full-memory", "each fetch with OOM", more="Raise Redis's maxmemory")
def a_full_redis_whose_worker_is_closed_later(fix):
    actions = [call(0, "limitMemory", "20mb" if fix else "2mb"), call("5m", "close", worker="w")]
    return run(_HEAVY, workers=[worker(at="5s")], actions=actions)


@shows("evicted-key", "after it had finished", "allkeys-lru", keep="noeviction")
def finished_jobs_that_were_evicted(fix):
    limit = call(0, "limitMemory", "2mb", "noeviction" if fix else "allkeys-lru")
    result = run(_HEAVY | {"count": 7, "every": "10s"}, actions=[limit])
    return result, {"denied-write", "full-memory"} if fix else set()
