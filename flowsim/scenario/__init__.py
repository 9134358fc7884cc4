"""Scenario files: reading, checking and playing them."""
