"""The order in which faults are tried."""

from collections import Counter
from collections.abc import Iterable

from flowsim.search.faults import NO_JOB, InjectedFault
from flowsim.timing.triggers import AFTER_WAIT


def priority(fault: InjectedFault) -> int:
    """How early a fault is tried, from 0. Those that repeat or interrupt work find most bugs."""
    in_code = fault.wait is not None
    match fault.kind:
        case "failure":
            return 5 if fault.amount else 0
        case "crash" if in_code:
            return 1 if fault.is_after_the_work else 2 if fault.moment == AFTER_WAIT else 5
        case "producer crash":
            return 2
        case "late failure":
            return 3 if fault.is_after_the_work else 5
        case "duration":
            return 4
        case "freeze" if in_code and not fault.is_after_the_work:
            return 4
        case "outage" if fault.time is not None:
            return 5
        case "crash" | "refusal" | "shutdown":
            return 6
    return 7


def in_turns(faults: Iterable[InjectedFault]) -> list[InjectedFault]:
    """Sorts by priority. Each further fault of a kind ranks one later, so that kinds take turns."""
    seen, ranks, have_waited = Counter[object](), {}, {NO_JOB}
    for fault in faults:
        rank = priority(fault)
        # Before its first wait, a processor has seldom done anything.
        if (fault.kind, fault.moment) == ("crash", AFTER_WAIT) and fault.job not in have_waited:
            have_waited.add(fault.job)
            rank += 2
        ranks[fault] = rank + (seen[fault.kind, rank] if rank else 0)
        seen[fault.kind, rank] += 1
    return sorted(ranks, key=ranks.__getitem__)
