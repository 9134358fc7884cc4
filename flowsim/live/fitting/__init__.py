"""Fits a scenario to the traffic that a live server has seen."""
