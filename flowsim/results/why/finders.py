"""Runs every finder over a record.

To add a kind of finding:

1. Name it in `Kind`, in `findings.py`.
2. Write a finder, which takes a `Findings` and calls its `add`, and list it in `FINDERS`. It reads
   only the record. If the fact that it needs is not there, add a row type to `record/format.py`.
3. In `tests/results/remedies/`, add a run that shows it, and the same run with the remedy applied.
4. Describe it in `docs/explaining.md`.

A finding states a cause only if a row of the record shows it, and never because other causes have
been ruled out. Without such a row it gives the symptom, and says that the cause is unknown.
"""

from collections.abc import Callable

from flowsim.results.why.add_mistakes import find_add_mistakes
from flowsim.results.why.causes import find_causes
from flowsim.results.why.failed_jobs import find_detached_failures, find_earlier_failures
from flowsim.results.why.findings import Finding, Findings
from flowsim.results.why.limits import find_limits
from flowsim.results.why.lost_jobs import find_lost_jobs
from flowsim.results.why.lost_locks import find_lost_locks
from flowsim.results.why.option_mistakes import find_option_mistakes
from flowsim.results.why.processor_mistakes import find_processor_mistakes
from flowsim.results.why.redis_faults import find_redis_faults
from flowsim.results.why.removals import find_removals
from flowsim.results.why.schedulers import find_scheduler_faults
from flowsim.results.why.silent_workers import (
    find_deaf_workers,
    find_late_starts,
    find_worker_errors,
)
from flowsim.results.why.unsettled_calls import find_unsettled_calls
from flowsim.results.why.wasted_work import find_work_after_failure

FINDERS: list[Callable[[Findings], None]] = [
    # These note `Findings.first_mistakes`, which `find_causes` blames in place of their symptoms.
    find_lost_jobs,
    find_redis_faults,
    find_add_mistakes,
    find_processor_mistakes,
    find_lost_locks,
    find_option_mistakes,
    # Why flows are stuck or failed
    find_causes,
    find_earlier_failures,
    # Warnings
    find_detached_failures,
    find_deaf_workers,
    find_late_starts,
    find_scheduler_faults,
    find_unsettled_calls,
    find_work_after_failure,
    find_removals,
    find_limits,
    find_worker_errors,
]


def find_all(findings: Findings) -> list[Finding]:
    """The causes of stuck and failed flows, and then the warnings."""
    for find in FINDERS:
        find(findings)
    return findings.causes_first()
