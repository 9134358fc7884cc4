"""Plays scenarios on real Node BullMQ and Redis, in real time, and compares flowsim with that."""
