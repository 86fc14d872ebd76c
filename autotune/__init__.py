"""See docs/tuning.md. This is `autotune` in a checkout, and `tkernels.autotune` once installed."""

SUMMARY = "Sweeps over shapes and GPUs, and care of the tuning cache."


class UsageError(Exception):
    """Ends a command with one line and a non-zero exit."""
