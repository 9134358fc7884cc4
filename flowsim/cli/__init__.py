"""The command line. It is thin, and imports nothing heavy until a command needs it."""

# Importing a module registers its commands, and `--help` lists them in this order.
from flowsim.cli import single_runs, many_runs  # noqa: I001
from flowsim.cli.root import app

__all__ = ["app", "many_runs", "single_runs"]
