"""The samples that torch tests its own operators on."""

import pytest
import torch

import tkernels
from tests.ops.elementwise.test_values import OPERATORS

NAMES = sorted({name.partition(":")[0] for name in OPERATORS} - {"squared_difference"})


@pytest.fixture(scope="module")
def database():
    pytest.importorskip("expecttest", reason="torch's OpInfo database needs expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


@pytest.mark.interpreted
@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.int32) for name in NAMES]
    + [(name, torch.float32) for name in NAMES if not name.startswith("bitwise")],
    ids=str,
)
def test_samples(backend, database, name, dtype):
    entries = [info for info in database if info.name == name]
    samples = [(info.op, each) for info in entries for each in info.sample_inputs("cpu", dtype)]
    assert samples
    for theirs, sample in samples:
        args = (sample.input, *sample.args)
        actual = backend(getattr(tkernels, name), *args, **sample.kwargs)
        torch.testing.assert_close(actual, theirs(*args, **sample.kwargs), equal_nan=True)
