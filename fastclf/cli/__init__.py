"""The `fastclf` command. Nothing heavy is imported until a command runs."""

from fastclf.cli.commands import main

__all__ = ["main"]
