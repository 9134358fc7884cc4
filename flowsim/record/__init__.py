"""The record of a run: its saved format, and what derives it from the store's writes."""
