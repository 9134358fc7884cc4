"""The command line. It is thin, and imports nothing heavy until a command needs it."""

from flowsim.cli import commands, studies
from flowsim.cli.root import app

__all__ = ["app", "commands", "studies"]
