"""Reads a flow from a live Redis, and makes a scenario that replays it."""
