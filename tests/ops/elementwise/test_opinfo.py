"""The samples that torch tests its own operators on."""

import pytest
import torch

import tkernels
from tests.ops.elementwise.test_values import OPERATORS
from tests.support import dtypes

NAMES = sorted({name.partition(":")[0] for name in OPERATORS} - {"squared_difference"})


@pytest.fixture(scope="module")
def database():
    pytest.importorskip("expecttest", reason="torch's OpInfo database needs expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


@pytest.mark.interpreted
@pytest.mark.may_launch_nothing
@pytest.mark.parametrize("name", NAMES)
@dtypes([torch.float32, torch.int32])
def test_samples(backend, database, name, dtype):
    entries = [info for info in database if info.name == name]
    assert entries
    for info in entries:
        for sample in info.sample_inputs("cpu", dtype) if info.supports_dtype(dtype, "cpu") else ():
            args = (sample.input, *sample.args)
            actual = backend(getattr(tkernels, name), *args, **sample.kwargs)
            torch.testing.assert_close(actual, info.op(*args, **sample.kwargs), equal_nan=True)
