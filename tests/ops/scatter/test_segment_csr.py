import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.scatter import serial
from tests.ops.scatter.serial import DTYPES, REDUCTIONS, values, with_gradients
from tests.sampling import partly_compiled
from tests.support import assert_equal, far_apart
from tkernels import scatter, segment_csr

reductions = pytest.mark.parametrize("reduce", REDUCTIONS)


def index_of(indptr, length):
    index = torch.full([length], -1)
    for segment in range(len(indptr) - 1):
        index[indptr[segment] : indptr[segment + 1]] = segment
    return index


def check(backend, src, indptr, reduce):
    index = index_of(indptr, len(src))
    expected = serial.scatter(src, index, 0, len(indptr) - 1, reduce, out_of_range="skip")
    assert_equal(backend(segment_csr, src, indptr, reduce), expected)


@pytest.mark.sweep
@reductions
def test_reductions_and_gradients(backend, reduce):
    src, indptr = values(20, 4).trunc(), torch.tensor([2, 2, 7, 8, 8, 17])
    check(backend, src, indptr, reduce)
    args = src, index_of(indptr, 20), 0, 5, reduce
    expected = backend(with_gradients(scatter), *args, out_of_range="skip")
    assert_equal(backend(with_gradients(segment_csr), src, indptr, reduce), expected)


@pytest.mark.sweep
@partly_compiled(3, dtype=DTYPES, reduce=REDUCTIONS)
def test_dtypes(backend, dtype, reduce):
    if (dtype, reduce) == (torch.bool, "mean"):
        pytest.skip("bools have no mean")
    check(backend, values(8, 4, dtype=dtype), torch.tensor([0, 1, 1, 4, 8]), reduce)


@pytest.mark.sweep
def test_any_offsets_against_a_loop(backend):
    @given(
        offsets=st.lists(st.integers(0, 9), min_size=1, max_size=6),
        shape=st.lists(st.integers(0, 3), max_size=2),
        reduce=st.sampled_from(REDUCTIONS),
    )
    def run(offsets, shape, reduce):
        indptr = torch.tensor(sorted(offsets), dtype=torch.int32)
        check(backend, values(max(offsets), *shape), indptr, reduce)

    run()


@pytest.mark.parametrize("reduce", ["mean", "min"])
def test_long_segments_are_split(backend, reduce):
    """One of two chunks and a little, one of a chunk and one row, and one of exactly a chunk."""
    src = torch.randint(-999, 999, (1290, 4)).float()
    check(backend, src, torch.tensor([250, 775, 776, 1033, 1289, 1290]), reduce)


def test_a_sum_does_not_depend_on_where_its_segment_lies(kernels):
    rows = torch.randn(600, 4) * 10 ** torch.randint(8, (600, 1))
    src, indptr = torch.cat([rows, rows[:77], rows]), torch.tensor([0, 600, 677, 1277])
    first, _, last = kernels(segment_csr, src, indptr)
    assert_equal(first, last)


@pytest.mark.sweep
def test_strided_and_far_apart(backend):
    indptr = torch.tensor([0, 9, 1, 9, 3])[::2]
    check(backend, far_apart(values(3, 8, dtype=torch.int8))[:, ::2], indptr, "sum")


@pytest.mark.parametrize(
    "indptr", [[0, 7], [-1, 3], [4, 2, 6], [0, 2**40, 6], [0, -(2**40), 6]], ids=str
)
def test_malformed_offsets_are_refused(host, indptr):
    with pytest.raises(IndexError, match="indptr must ascend"):
        segment_csr(values(6, 4), torch.tensor(indptr))


@pytest.mark.parametrize(
    ("src", "indptr", "error", "message"),
    [
        (torch.tensor(1.0), torch.arange(2), ValueError, "src must have shape"),
        (torch.ones(3), torch.arange(0), ValueError, "indptr must have shape"),
        (torch.ones(3), torch.arange(2)[None], ValueError, "indptr must have shape"),
        (torch.ones(3), torch.ones(2), TypeError, "indptr must have one of"),
        (torch.ones(3), [0, 3], TypeError, "indptr must be a tensor"),
    ],
)
def test_bad_arguments(src, indptr, error, message):
    with pytest.raises(error, match=f"segment_csr: {message}"):
        segment_csr(src, indptr)
