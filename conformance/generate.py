"""Random scenarios with faults. Their times are irregular, so that few events race."""

from random import Random

POLICIES = [
    *("failParentOnFailure", "continueParentOnFailure"),
    *("ignoreDependencyOnFailure", "removeDependencyOnFailure"),
]
JOB_CALLS = [
    *(["retry"], ["remove"], ["promote"], ["changeDelay", 317], ["getState"]),
    *(["changePriority", {"priority": 1}], ["removeChildDependency"], ["getDependenciesCount"]),
    *(["removeUnprocessedChildren"], ["getChildrenValues"]),
]
QUEUE_CALLS = [
    *(["pause"], ["resume"], ["drain", True], ["retryJobs"], ["promoteJobs"], ["getJobCounts"]),
    *(["clean", 0, 0, state] for state in ("failed", "wait", "completed", "delayed")),
    *(["obliterate"], ["setGlobalConcurrency", 1], ["isPaused"]),
]
OWN_CALLS = ["getChildrenValues", "getDependenciesCount", "removeUnprocessedChildren"]
DURATION = {"distribution": "uniform", "min": 50, "max": 2500}
STATES = ["active", "completed", "failed", "delayed", "finishing"]


def random_scenario(seed):
    return _Generator(seed).scenario()


class _Generator(Random):
    def scenario(self):
        self.names = []
        flows = [self.job(0) | {"at": at} for at in [0, self.time()][: self.randint(1, 2)]]
        self.workers = [self.worker(queue) for queue in "ab"]
        self.behaviors = {name: self.behavior(name) for name in self.names}
        return {
            "seed": self.randrange(1000),
            "flows": flows,
            "workers": self.workers,
            "behaviors": [*self.behaviors.values(), {"duration": DURATION}],
            "actions": [action for _ in range(self.randint(1, 4)) for action in self.actions()],
        }

    def time(self, most=6000):
        return self.randint(most // 50, most)

    def some(self, chance, **options):
        return {name: value for name, value in options.items() if self.random() < chance}

    def job(self, depth):
        name = f"j{len(self.names)}"
        self.names.append(name)
        kind = self.choice(["fixed", "exponential"])
        backoff = {"type": kind, "delay": self.time(1500), **self.some(0.3, jitter=0.5)}
        opts = self.some(0.5, jobId=name, attempts=self.randint(2, 3), backoff=backoff)
        opts |= self.some(0.15, delay=self.time(), priority=self.randint(1, 2), lifo=True)
        opts |= self.some(0.1, removeOnComplete=True, removeOnFail=True)
        if depth:
            opts |= self.some(0.7, **{self.choice(POLICIES): True})
        count = self.choice([[1, 2, 3], [0, 0, 1, 2], [0]][depth])
        children = [self.job(depth + 1) for _ in range(count)]
        return {"name": name, "queueName": self.choice("ab"), "opts": opts, "children": children}

    def limiter(self):
        return {"max": self.randint(1, 2), "duration": self.time(2500)}

    def worker(self, queue):
        """A worker or a pool. A pool's workers are alike, since which one gets a job is a race."""
        pool = self.some(0.3, count=self.randint(2, 3))
        opts = {"concurrency": 1 if pool else self.randint(1, 3)}
        opts |= self.some(0.15, limiter=self.limiter())
        opts |= self.some(0.7, lockDuration=4 * self.randint(200, 900))
        opts |= self.some(0.7, stalledInterval=self.randint(700, 4000))
        opts |= self.some(0.1, maxStalledCount=0, maxStartedAttempts=2)
        return {"name": f"w{queue}", "queueName": queue, "at": self.time(500), "opts": opts, **pool}

    def behavior(self, name):
        behavior = {"match": {"name": name}, "duration": DURATION, "returns": name}
        behavior |= self.some(0.35, failRate=self.choice([0.5, 1]))
        behavior |= self.some(0.05, unrecoverable=True, timeout=self.time(1500))
        extra = [{"name": "extra", "queueName": self.choice("ab"), "count": 2}]
        extra[0]["opts"] = {"jobId": f"extra-{name}"}
        return behavior | self.some(0.1, calls=[self.choice(OWN_CALLS)], addChildren=extra)

    def actions(self):
        at, kind = self.time(), self.choice(["job", "queue", "worker", "worker", "outage"])
        if kind == "outage":
            return [{"at": at, "call": "outage", "args": [self.time(9000)]}]
        if kind == "worker":
            faults = [["crash"], ["restart"], ["freeze", self.time(9000)], ["close"], ["pause"]]
            target, (call, *args) = self.choice(["wa", "wb"]), self.choice(faults)
        elif kind == "job":
            target, (call, *args) = self.choice(self.names), self.choice(JOB_CALLS)
        else:
            target, (call, *args) = self.choice("ab"), self.choice(QUEUE_CALLS)
        action, job = {"call": call, "args": args}, self.choice(self.names)
        if kind == "worker" and call in ("crash", "freeze", "close") and self.random() < 0.5:
            when = {"job": job, "becomes": self.choice(["active", "finishing"])}
            is_safe = call == "crash" or when["becomes"] == "finishing"
            if not is_safe or "addChildren" in self.behaviors[job]:  # it would race with a fetch
                when["after"] = self.randint(20, 49)
            return [action | {"workerOf": job, "when": when}]
        action[kind] = target
        if self.random() < 0.25:
            when = {"job": job, "becomes": self.choice(STATES), "after": self.time(500)}
            return [action | {"when": when}]
        resume = {"at": at + self.time(), kind: target, "call": "resume"}
        return [action | {"at": at}, resume] if call == "pause" else [action | {"at": at}]
