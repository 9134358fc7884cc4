"""Runs a Node project's own vitest or jest suite on flowsim, with one simulation for each file."""
