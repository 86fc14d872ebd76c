"""Sweeps over shapes and GPUs, which write the tables that tkernels ships. See docs/tuning.md."""


class UsageError(Exception):
    """Ends a command with one line and a non-zero exit."""
