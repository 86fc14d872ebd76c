"""See docs/benchmarking.md. This is `perf` in a checkout, and `tkernels.perf` once installed."""

SUMMARY = "Benchmarks of tkernels against its rivals, and what is known of its speed without a GPU."
IS_INSTALLED = __name__ != "perf"


class PerfError(Exception):
    """Ends a command with one line and exit status 2."""
