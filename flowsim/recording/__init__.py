"""Derives what happened to each job from the writes to the store."""
