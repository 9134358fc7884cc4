"""The `flowsim` command. Each part imports what it needs when called, so `--help` is quick."""

from flowsim.cli.commands import app

__all__ = ["app"]
