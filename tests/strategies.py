"""Random scenarios that use most of what a file can say."""

from hypothesis import strategies as st

from flowsim.strategies import flow_trees

QUEUES = st.sampled_from(["a", "b"])
TIMES = st.integers(0, 40).map(lambda tens: tens * 10)
RETENTION = st.sampled_from([True, 1, {"age": 0.1}])

JOB_OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "attempts": st.integers(0, 3),
        "backoff": st.sampled_from([50, {"type": "exponential", "delay": 40, "jitter": 0.5}]),
        "delay": TIMES,
        "priority": st.integers(0, 2),
        "lifo": st.booleans(),
        "removeOnComplete": RETENTION,
        "removeOnFail": RETENTION,
    },
)
WORKER_OPTIONS = st.fixed_dictionaries(
    {"concurrency": st.integers(1, 3)},
    optional={"lockDuration": st.just(100), "stalledInterval": st.just(70)},
)
LIMITERS = st.fixed_dictionaries({"max": st.integers(1, 3), "duration": st.just(150)})
BEHAVIORS = st.fixed_dictionaries(
    {"duration": TIMES | st.just({"distribution": "exponential", "mean": 80})},
    optional={
        "failRate": st.sampled_from([0.5, 1]),
        "calls": st.lists(st.sampled_from(["getDependencies", "removeUnprocessedChildren"])),
        "addChildren": st.just([{"name": "extra", "queueName": "b", "count": 2}]),
        "returns": st.sampled_from([1, "é/\n", {"b": [], "a": {}}]),
    },
)
JOB_CALLS = [
    *(("retry", []), ("remove", []), ("promote", []), ("changeDelay", [30])),
    *(("changePriority", [{"priority": 1}]), ("removeChildDependency", []), ("toJSON", [])),
]
QUEUE_CALLS = [
    *(("pause", []), ("resume", []), ("drain", [True]), ("retryJobs", []), ("getJobs", [])),
    *(("clean", [0, 0, state]) for state in ("failed", "wait", "completed", "delayed")),
    *(("obliterate", []), ("promoteJobs", []), ("setGlobalConcurrency", [1])),
]
WORKER_CALLS = [("crash", []), ("restart", []), ("freeze", [250]), ("pause", []), ("resume", [])]


@st.composite
def scenarios(draw):
    nodes = [draw(flow_trees(queues=["a", "b"], opts=JOB_OPTIONS))]
    for node in nodes:  # grows as it goes
        nodes += node["children"]
    limiters = draw(st.dictionaries(QUEUES, LIMITERS))
    workers = []
    for number, queue in enumerate(["a", "b", *draw(st.lists(QUEUES, max_size=2))]):
        limiter = {"limiter": limiters[queue]} if queue in limiters else {}
        opts = draw(WORKER_OPTIONS) | limiter
        workers.append({"queueName": queue, "name": f"w{number}", "opts": opts})

    def calls(target, names, choices):
        return st.builds(
            lambda at, name, call: {"at": at, target: name, "call": call[0], "args": call[1]},
            *(TIMES, st.sampled_from(names), st.sampled_from(choices)),
        )

    actions = st.one_of(
        calls("job", [node["name"] for node in nodes], JOB_CALLS),
        calls("queue", ["a", "b"], QUEUE_CALLS),
        calls("worker", [worker["name"] for worker in workers], WORKER_CALLS),
        st.builds(lambda at: {"at": at, "call": "outage", "args": [100]}, TIMES),
    )
    return {
        "seed": draw(st.integers(0, 9)),
        **draw(st.sampled_from([{}, {"shuffle": 1}])),
        "latency": draw(st.sampled_from([0, 0, 3])),
        "flows": [nodes[0]],
        "workers": workers,
        "behaviors": [{"match": {"name": node["name"]}, **draw(BEHAVIORS)} for node in nodes],
        "actions": draw(st.lists(actions, max_size=4)),
    }
