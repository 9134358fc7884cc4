"""Node applications: real processes, whose Redis, clock and faults are the run's."""
