"""Runs a scenario over ranges of parameters and seeds."""
