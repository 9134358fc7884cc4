"""How states and faults look in figures and in the report. This does not import matplotlib."""

from flowsim.record.format import ROUTINE

# Okabe and Ito's colours, which people with colour blindness can tell apart.
COLOURS = {
    "waiting-children": "#56B4E9",
    "delayed": "#CC79A7",
    "prioritized": "#F0E442",
    "waiting": "#E69F00",
    "active": "#0072B2",
    "completed": "#009E73",
    "failed": "#D55E00",
    "removed": "#777777",
}

# Entries of Record.faults that do no harm in themselves, and are marked faintly.
QUIET_FAULTS = frozenset([*ROUTINE, "start", "close", "restart", "resume"])
