"""The handles that an `async def` processor gets: the same methods, awaited."""

from collections.abc import Callable, Coroutine, Sequence
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from flowsim.client.codec import Json
from flowsim.client.flow_producer import FlowProducer, JobNode, NodeOptions
from flowsim.client.job import Job
from flowsim.client.options import BulkJob, FlowJob, FlowOptions, JobOptions
from flowsim.client.queue import JobType, Queue

H = TypeVar("H", bound=Job | Queue | FlowProducer)
P = ParamSpec("P")
T = TypeVar("T")


class _Wrapper(Generic[H]):
    def __init__(self, handle: H) -> None:
        self._handle = handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def __repr__(self) -> str:
        return repr(self._handle)

    async def _call(
        self, method: Callable[Concatenate[H, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        await self._handle._connection.round_trip()
        return method(self._handle, *args, **kwargs)


def _awaited(
    method: Callable[Concatenate[H, P], T],
) -> Callable[Concatenate[_Wrapper[H], P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: _Wrapper[H], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._call(method, *args, **kwargs)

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


class AsyncQueue(_Wrapper[Queue]):
    name: str
    qualifiedName: str

    async def add(self, name: str, data: Any = ..., opts: JobOptions | None = None) -> AsyncJob:
        return AsyncJob(await self._call(Queue.add, name, data, opts))

    async def addBulk(self, jobs: list[BulkJob]) -> list[AsyncJob]:
        return list(map(AsyncJob, await self._call(Queue.addBulk, jobs)))

    async def getJob(self, jobId: str) -> AsyncJob | None:
        job = await self._call(Queue.getJob, jobId)
        return None if job is None else AsyncJob(job)

    async def getJobs(
        self,
        types: list[JobType] | JobType | None = None,
        start: int = 0,
        end: int = -1,
        asc: bool = False,
    ) -> list[AsyncJob]:
        return list(map(AsyncJob, await self._call(Queue.getJobs, types, start, end, asc)))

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


class AsyncFlowProducer(_Wrapper[FlowProducer]):
    async def add(self, flow: FlowJob, opts: FlowOptions | None = None) -> JobNode[AsyncJob]:
        return _awaitable_node(await self._call(FlowProducer.add, flow, opts))

    async def addBulk(self, flows: Sequence[FlowJob]) -> list[JobNode[AsyncJob]]:
        return list(map(_awaitable_node, await self._call(FlowProducer.addBulk, flows)))

    async def getFlow(self, opts: NodeOptions) -> JobNode[AsyncJob] | None:
        node = await self._call(FlowProducer.getFlow, opts)
        return None if node is None else _awaitable_node(node)
