import math

from tkernels.tuning.pool import compile_in_parallel


def test_the_summary_counts_only_the_tasks_that_worked():
    summary = compile_in_parallel(math.sqrt, [(4,), (-1,), (9,)], "calls", jobs=2, timeout=120)
    assert summary.startswith("Compiled 2 of 3 calls in 2 processes, in ")


def test_nothing_is_compiled_ahead_by_one_process():
    assert compile_in_parallel(math.sqrt, [(4,)], "calls", jobs=8, timeout=120) is None
