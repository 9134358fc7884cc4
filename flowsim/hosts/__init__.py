"""Whoever talks to Redis in a run, and the world that they share."""
