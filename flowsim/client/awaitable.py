"""The handles that an `async def` processor gets: the same methods, awaited."""

from collections.abc import Callable, Coroutine, Sequence
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from flowsim.client.backoff import awaited_strategy
from flowsim.client.codec import Json
from flowsim.client.connection import Connection
from flowsim.client.flow_producer import FlowProducer, JobNode, NodeOptions
from flowsim.client.job import Job
from flowsim.client.missing import Handle
from flowsim.client.options import FlowJob, FlowOptions, JobOptions
from flowsim.client.processing import failed_reason
from flowsim.client.queue import Queue
from flowsim.client.schedulers import RepeatOptions, SchedulerTemplate
from flowsim.support.errors import BullMQError

H = TypeVar("H", bound=Handle)
P = ParamSpec("P")
T = TypeVar("T")


class _Wrapper(Handle, Generic[H]):
    """Wraps a handle so that each of its calls first waits for a round trip to Redis."""

    _handle: H

    def __init__(self, handle: H) -> None:
        self.__dict__["_handle"] = handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._handle, name, value)  # the worker reads what a processor sets on its job

    def __dir__(self) -> list[str]:
        return dir(self._handle)

    def __repr__(self) -> str:
        return repr(self._handle)

    @property
    def _connection(self) -> Connection:
        return self._handle._connection

    async def _call(
        self, method: Callable[Concatenate[H, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        connection, handle = self._connection, self._handle
        sent_at = connection.time
        worker = handle._processing if isinstance(handle, Job) else None
        while True:
            try:
                await connection.round_trip()
                break
            except BullMQError:  # an outage has outlasted ioredis's default retries
                if not (worker and worker.waits_out_outages):
                    raise
        return connection.as_sent_at(sent_at, lambda: method(handle, *args, **kwargs))


def _awaited(
    method: Callable[Concatenate[H, P], T],
) -> Callable[Concatenate[_Wrapper[H], P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: _Wrapper[H], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._call(method, *args, **kwargs)

    return call


def _awaited_jobs(
    method: Callable[Concatenate[H, P], list[Job]],
) -> Callable[Concatenate[_Wrapper[H], P], Coroutine[Any, Any, list["AsyncJob"]]]:
    @wraps(method)
    async def call(self: _Wrapper[H], /, *args: P.args, **kwargs: P.kwargs) -> list[AsyncJob]:
        return list(map(AsyncJob, await self._call(method, *args, **kwargs)))

    return call


class AsyncJob(_Wrapper[Job]):
    """A `Job` whose methods are awaited. It has all of a Job's attributes."""

    id: str
    name: str
    data: Any
    opts: Json
    attemptsMade: int
    queueName: str
    queueQualifiedName: str
    epoch_ms: int

    @property
    def queue(self) -> "AsyncQueue":
        return AsyncQueue(self._handle.queue)

    @property
    def flow_producer(self) -> "AsyncFlowProducer":
        return AsyncFlowProducer(self._handle.flow_producer)

    async def moveToFailed(self, err: Any, token: str, fetchNext: bool = False) -> list[Any]:
        job, strategy = self._handle, None
        if job._processing and (ask := job._processing.async_strategy_for(job, err)):
            job.failedReason = failed_reason(err)
            strategy = await awaited_strategy(ask, self, err)
        return await self._call(Job._move_to_failed, err, token, fetchNext, strategy)

    moveToCompleted = _awaited(Job.moveToCompleted)
    clearLogs = _awaited(Job.clearLogs)
    getState = _awaited(Job.getState)
    isCompleted = _awaited(Job.isCompleted)
    isFailed = _awaited(Job.isFailed)
    isDelayed = _awaited(Job.isDelayed)
    isActive = _awaited(Job.isActive)
    isWaiting = _awaited(Job.isWaiting)
    isWaitingChildren = _awaited(Job.isWaitingChildren)
    getChildrenValues = _awaited(Job.getChildrenValues)
    getIgnoredChildrenFailures = _awaited(Job.getIgnoredChildrenFailures)
    getFailedChildrenValues = _awaited(Job.getFailedChildrenValues)
    getDependencies = _awaited(Job.getDependencies)
    getDependenciesCount = _awaited(Job.getDependenciesCount)
    removeUnprocessedChildren = _awaited(Job.removeUnprocessedChildren)
    removeChildDependency = _awaited(Job.removeChildDependency)
    moveToWaitingChildren = _awaited(Job.moveToWaitingChildren)
    moveToDelayed = _awaited(Job.moveToDelayed)
    moveToWait = _awaited(Job.moveToWait)
    extendLock = _awaited(Job.extendLock)
    updateData = _awaited(Job.updateData)
    updateProgress = _awaited(Job.updateProgress)
    log = _awaited(Job.log)
    remove = _awaited(Job.remove)
    retry = _awaited(Job.retry)
    promote = _awaited(Job.promote)
    changeDelay = _awaited(Job.changeDelay)
    changePriority = _awaited(Job.changePriority)
    removeDeduplicationKey = _awaited(Job.removeDeduplicationKey)


class AsyncQueue(_Wrapper[Queue[Job]]):
    name: str
    qualifiedName: str

    async def add(self, name: str, data: Any = ..., opts: JobOptions | None = None) -> AsyncJob:
        return AsyncJob(await self._call(Queue.add, name, data, opts))

    async def getJob(self, jobId: str) -> AsyncJob | None:
        job = await self._call(Queue.getJob, jobId)
        return None if job is None else AsyncJob(job)

    async def upsertJobScheduler(
        self,
        jobSchedulerId: str,
        repeatOpts: RepeatOptions,
        jobTemplate: SchedulerTemplate | None = None,
    ) -> AsyncJob | None:
        job = await self._call(Queue.upsertJobScheduler, jobSchedulerId, repeatOpts, jobTemplate)
        return None if job is None else AsyncJob(job)

    removeJobScheduler = _awaited(Queue.removeJobScheduler)
    getJobScheduler = _awaited(Queue.getJobScheduler)
    getJobSchedulers = _awaited(Queue.getJobSchedulers)
    getJobSchedulersCount = _awaited(Queue.getJobSchedulersCount)
    addBulk = _awaited_jobs(Queue.addBulk)
    getJobs = _awaited_jobs(Queue.getJobs)
    getWaiting = _awaited_jobs(Queue.getWaiting)
    getPrioritized = _awaited_jobs(Queue.getPrioritized)
    getDelayed = _awaited_jobs(Queue.getDelayed)
    getWaitingChildren = _awaited_jobs(Queue.getWaitingChildren)
    getActive = _awaited_jobs(Queue.getActive)
    getCompleted = _awaited_jobs(Queue.getCompleted)
    getFailed = _awaited_jobs(Queue.getFailed)
    getRanges = _awaited(Queue.getRanges)
    getDependencies = _awaited(Queue.getDependencies)
    getMeta = _awaited(Queue.getMeta)
    addJobLog = _awaited(Queue.addJobLog)
    updateJobProgress = _awaited(Queue.updateJobProgress)
    getDebounceJobId = _awaited(Queue.getDeduplicationJobId)
    removeDebounceKey = _awaited(Queue.removeDeduplicationKey)
    waitUntilReady = _awaited(Queue.waitUntilReady)
    close = _awaited(Queue.close)
    getJobState = _awaited(Queue.getJobState)
    getJobCounts = _awaited(Queue.getJobCounts)
    getJobCountByTypes = _awaited(Queue.getJobCountByTypes)
    count = _awaited(Queue.count)
    getWaitingCount = _awaited(Queue.getWaitingCount)
    getPrioritizedCount = _awaited(Queue.getPrioritizedCount)
    getDelayedCount = _awaited(Queue.getDelayedCount)
    getWaitingChildrenCount = _awaited(Queue.getWaitingChildrenCount)
    getActiveCount = _awaited(Queue.getActiveCount)
    getCompletedCount = _awaited(Queue.getCompletedCount)
    getFailedCount = _awaited(Queue.getFailedCount)
    getCountsPerPriority = _awaited(Queue.getCountsPerPriority)
    getJobLogs = _awaited(Queue.getJobLogs)
    pause = _awaited(Queue.pause)
    resume = _awaited(Queue.resume)
    isPaused = _awaited(Queue.isPaused)
    isMaxed = _awaited(Queue.isMaxed)
    setGlobalConcurrency = _awaited(Queue.setGlobalConcurrency)
    getGlobalConcurrency = _awaited(Queue.getGlobalConcurrency)
    removeGlobalConcurrency = _awaited(Queue.removeGlobalConcurrency)
    setGlobalRateLimit = _awaited(Queue.setGlobalRateLimit)
    getGlobalRateLimit = _awaited(Queue.getGlobalRateLimit)
    removeGlobalRateLimit = _awaited(Queue.removeGlobalRateLimit)
    rateLimit = _awaited(Queue.rateLimit)
    getRateLimitTtl = _awaited(Queue.getRateLimitTtl)
    removeRateLimitKey = _awaited(Queue.removeRateLimitKey)
    getDeduplicationJobId = _awaited(Queue.getDeduplicationJobId)
    removeDeduplicationKey = _awaited(Queue.removeDeduplicationKey)
    retryJobs = _awaited(Queue.retryJobs)
    promoteJobs = _awaited(Queue.promoteJobs)
    remove = _awaited(Queue.remove)
    drain = _awaited(Queue.drain)
    clean = _awaited(Queue.clean)
    obliterate = _awaited(Queue.obliterate)


def _awaitable_node(node: JobNode[Job]) -> JobNode[AsyncJob]:
    return JobNode(AsyncJob(node.job), lambda: list(map(_awaitable_node, node.children)))


class AsyncFlowProducer(_Wrapper[FlowProducer[Job]]):
    async def add(self, flow: FlowJob, opts: FlowOptions | None = None) -> JobNode[AsyncJob]:
        return _awaitable_node(await self._call(FlowProducer.add, flow, opts))

    async def addBulk(self, flows: Sequence[FlowJob]) -> list[JobNode[AsyncJob]]:
        return list(map(_awaitable_node, await self._call(FlowProducer.addBulk, flows)))

    async def getFlow(self, opts: NodeOptions) -> JobNode[AsyncJob] | None:
        node = await self._call(FlowProducer.getFlow, opts)
        return None if node is None else _awaitable_node(node)

    waitUntilReady = _awaited(FlowProducer.waitUntilReady)
    close = _awaited(FlowProducer.close)
