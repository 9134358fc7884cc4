"""Runs an application of the official Python client, unmodified, in a simulation."""
