"""Simulated workers, which behave as those of Node BullMQ do."""
