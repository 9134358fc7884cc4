"""Plays a scenario through the real client of a Node BullMQ package.

Python decides everything, and `player.cjs` only makes the calls.
"""
