"""Tells a service, which may be restarted anywhere, from a script that drives the run."""

from flowsim.client.codec import Json
from flowsim.record.format import APP, Record
from flowsim.search.candidates import Roles
from flowsim.search.faults import Variation
from flowsim.search.places import own_adds, places_of
from flowsim.search.trials import Trial, Trials


def find_roles(trials: Trials, base: Trial) -> Roles:
    """Gives a role to each application that adds or runs jobs.

    Any other has none, and is never hit. It stands for the world outside, such as a payment API.
    """
    assert base.result is not None
    record = base.result.record
    if trials.declares_services:
        return Roles(services=base.applications)
    adders = own_adds(places_of(base.points, by_name=False), base.applications).keys()
    runners = {worker.name for worker in record.workers}
    with_effects = {point.process for point in base.points if point.job is None}
    scripts, services = list[str](), list[str]()
    for name in base.applications:
        if name == APP:  # Python's `main`, which is the run itself
            scripts.append(name)
        elif name in adders or name in runners:
            is_in_doubt = name in adders or name in with_effects
            is_script = is_in_doubt and _starts_over(trials, record, name)
            (scripts if is_script else services).append(name)
    return Roles(scripts, services)


def _starts_over(trials: Trials, base: Record, name: str) -> bool:
    """Whether restarting an application, when all is over, adds jobs again or breaks the run."""
    scenario: Json = trials.scenario
    end = scenario.get("until", base.end_time)
    if "until" in scenario:
        scenario = {**scenario, "until": 2 * end}
        if (longer := trials.run(scenario, Variation()).result) is None:
            return True
        base = longer.record
    restart = {"at": end + 1, "worker": name, "call": "restart"}
    # What is expected of the run as it is, such as a deadline, need not hold for this one.
    probe = {**scenario, "actions": [*scenario["actions"], restart], "expect": {}}
    trial = trials.run(probe, Variation())
    if trial.result is None or trial.verdict.cause is not None:
        return True
    return _adds(trial.result.record) > _adds(base)


def _adds(record: Record) -> int:
    """Counts the adds in a run, with those that BullMQ ignored, but not a scheduler's."""
    ids = [row.id for row in record.jobs] + [row.id for row in record.drops]
    return sum(not job_id.startswith("repeat:") for job_id in ids) + len(record.reuses)
