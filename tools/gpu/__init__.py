"""Tests, benchmarks and tuning on a machine with a GPU. See docs/gpu.md.

Each call stops at its deadline, and the next carries on. Nothing is installed or downloaded.
"""


class UsageError(Exception):
    """Ends the command with one line and exit status 2."""
