"""Starts each run of a study from the same state of the user's code, in any process."""
