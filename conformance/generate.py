"""Random scenarios with faults. Their times are irregular, so that few events race."""

from random import Random

from flowsim.timing.start import start_ms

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
PATTERNS = ["* * * * * *", "*/2 * * * * *", "*/3 * * * * *", "1,2,7 * * * * *", "*/2 0 1,2 * * *"]
# Each start is a few seconds before the clocks of one of the zones change.
ZONES = ["Europe/Paris", "America/New_York", "UTC"]
STARTS = ["2025-03-30T00:59:55.137Z", "2025-10-26T00:59:55.137Z", "2025-11-02T05:59:55.137Z"]
SCHEDULER_CALLS = ["removeJobScheduler", "getJobScheduler", "getJobSchedulers"]


def random_scenario(seed, schedulers=False):
    generator = _Generator(seed)
    scenario = generator.scenario()
    return generator.with_schedulers(scenario) if schedulers else scenario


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

    def with_schedulers(self, scenario):
        """Adds schedulers, whose jobs often outlast their periods, and calls that disturb them."""
        start, actions = self.choice(STARTS), scenario["actions"]
        for name in ["s0", "s1"][: self.randint(1, 2)]:
            queue = {"queue": self.choice("ab")}
            for at in sorted(self.time() for _ in range(self.choice([1, 1, 2]))):
                opts = self.job(2)["opts"]
                template = self.some(0.7, data={"n": at}, opts=opts)
                args = [name, self.repeat(start_ms(start) + at), template]
                actions.append({"at": at, **queue, "call": "upsertJobScheduler", "args": args})
            for call in self.sample([*SCHEDULER_CALLS, "getJobSchedulersCount"], 2):
                args = [name] if call.endswith("Scheduler") else []
                actions.append({"at": self.time(15_000), **queue, "call": call, "args": args})
            if self.random() < 0.3:  # while the name still fits only one job
                (call, *args), when = self.choice(JOB_CALLS), {"job": name, "becomes": "delayed"}
                when["after"] = self.time(500)
                actions.append({"when": when, "job": name, "call": call, "args": args})
            behavior = {"match": {"name": name}, "duration": DURATION}
            scenario["behaviors"].insert(0, behavior | self.some(0.3, failRate=0.5))
        return scenario | {"start": start}

    def repeat(self, now):
        if self.random() < 0.5:
            repeat = {"every": self.randint(300, 3000), **self.some(0.2, offset=self.time(300))}
        else:
            repeat = {"pattern": self.choice(PATTERNS), **self.some(0.7, tz=self.choice(ZONES))}
        begin = self.choice([{}, {}, {"startDate": now + self.time()}, {"immediately": True}])
        if "every" in repeat:
            begin.pop("immediately", None)  # it has no effect there, and Node prints a warning
        ends = [{"limit": self.randint(1, 6)}, {"endDate": now + self.time(12_000)}]
        return repeat | begin | self.choice([*ends, ends[0] | ends[1]])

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
