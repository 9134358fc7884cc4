"""The former name of `tree_validation`, until its last importers have moved."""

from flowsim.client.tree_validation import MAX_JOBS, check_data, validate_trees

__all__ = ["MAX_JOBS", "check_data", "validate_trees"]
