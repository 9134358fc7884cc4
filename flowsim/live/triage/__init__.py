"""Finds what is stuck on a live server, and why."""
