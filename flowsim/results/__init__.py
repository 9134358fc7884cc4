"""Views of a run's record: DataFrames, text, JSON and CSV."""
