"""Runs a Node project's own test suite on flowsim, with one simulation for each file."""
