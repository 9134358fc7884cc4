"""Virtual time: the clock, chance, outages and triggers."""
