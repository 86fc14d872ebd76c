"""Benchmarks of tkernels against its rivals, and what can be known of its speed without a GPU."""


class PerfError(Exception):
    """Ends a command with one line and exit status 2."""
