"""Looks for a run that goes wrong, and shrinks it."""
