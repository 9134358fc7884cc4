"""Runs users' Python code in virtual time: the event loop, clocks, sockets and killing a task."""
