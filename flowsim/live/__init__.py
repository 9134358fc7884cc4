"""Reads a live Redis: what is stuck there, a replay of one flow, or a model of its workload."""
