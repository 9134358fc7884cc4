"""Compares flowsim with real Node BullMQ."""
