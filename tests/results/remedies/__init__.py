"""For each kind of finding, runs that show it, and the same runs with each remedy applied.

A case takes the name of a fix, or None for the run with the mistake. Its decorator gives, for
each fix, the words of the remedy that the fix follows.
"""

from remedies import (
    applications,
    limits,
    node_applications,
    options,
    processors,
    redis_faults,
    silent_effects,
    stuck_flows,
)
from remedies.cases import CASES

__all__ = [
    "CASES",
    "applications",
    "limits",
    "node_applications",
    "options",
    "processors",
    "redis_faults",
    "silent_effects",
    "stuck_flows",
]
