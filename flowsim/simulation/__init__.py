"""Virtual time, and the workers that live in it."""
