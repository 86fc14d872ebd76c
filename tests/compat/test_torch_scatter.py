"""`compat.torch_scatter`, against loops, torch and worked examples of torch_scatter's rules."""

import inspect
import math
import random

import pytest
import torch

from tests.ops.scatter import serial
from tests.ops.scatter.serial import values, with_gradients
from tests.support import INF, assert_equal
from tkernels.compat import torch_scatter as ts

SRC = torch.tensor([[1.0, 5, 3, 3], [4, -2, 6, 0]])
INDEX = torch.tensor([0, 0, 2, 2])
INDPTR = torch.tensor([[0, 2, 2, 4], [1, 2, 4, 4]])
SEGMENTS = torch.tensor([[0, 0, 2, 2], [-1, 0, 1, 1]])
segment_reductions = pytest.mark.parametrize("reduce", ["sum", "add", "mean", "min", "max"])


def test_names_signatures_and_defaults():
    along = "src, index, dim=-1, out=None, dim_size=None"
    coo, csr = "src, index, out=None, dim_size=None", "src, indptr, out=None"
    expected = {
        "scatter": f"{along}, reduce='sum'",
        "scatter_mul": along,
        "scatter_std": f"{along}, unbiased=True",
        "scatter_logsumexp": f"{along}, eps=1e-12",
        "scatter_softmax": "src, index, dim=-1, dim_size=None",
        "scatter_log_softmax": "src, index, dim=-1, eps=1e-12, dim_size=None",
        "segment_coo": f"{coo}, reduce='sum'",
        "segment_csr": f"{csr}, reduce='sum'",
        "gather_coo": "src, index, out=None",
        "gather_csr": csr,
    }
    for r in ("sum", "add", "mean", "min", "max"):
        expected |= {f"scatter_{r}": along, f"segment_{r}_coo": coo, f"segment_{r}_csr": csr}

    def signature(name):
        parameters = inspect.signature(getattr(ts, name)).parameters.values()
        return ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)

    assert len(expected) == 25
    assert {name: signature(name) for name in ts.__all__} == expected


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.sweep
@pytest.mark.parametrize("reduce", ["sum", "add", "mul", "mean", "min", "max"])
def test_an_index_gains_axes_at_the_end(backend, reduce):
    src, index = values(3, 3, 3), torch.tensor([[0, 3, 0], [1, 1, 1], [2, 0, 2]])
    expected = serial.scatter(src, index[..., None], 1, 4, reduce)
    assert_equal(backend(ts.scatter, src, index, 1, reduce=reduce), expected)
    assert_equal(first(backend(getattr(ts, f"scatter_{reduce}"), src, index, -2)), expected)
    assert_equal(ts.broadcast(index, src, 1), index[..., None].expand_as(src))
    if reduce != "mul":
        assert_equal(backend(ts.segment_coo, src, index, reduce=reduce), expected)
        assert_equal(first(backend(getattr(ts, f"segment_{reduce}_coo"), src, index)), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("reduce", "expected", "gradient"),
    [
        ("sum", [10, 4, 10], [1, 1, 1, 1]),
        ("mul", [20, 4, 36], [20, 4, 12, 12]),
        ("mean", [5, 4, 5], [0.5] * 4),
        ("max", [5, 4, 4], [0, 1, 0, 0]),
        ("min", [1, 4, 3], [1, 0, 1, 0]),
    ],
)
def test_out_takes_part(backend, reduce, expected, gradient, requires_grad):
    src = backend.put(SRC[0].clone()).requires_grad_(requires_grad)
    out = backend.put(torch.full([3], 4.0))
    assert ts.scatter(src, backend.put(INDEX), out=out, dim_size=9, reduce=reduce) is out
    assert out.tolist() == expected
    if requires_grad:
        assert torch.autograd.grad(out.sum(), src)[0].tolist() == gradient


def test_arg_is_the_length_where_out_wins_or_ties():
    out, arg = ts.scatter_max(SRC[0], INDEX, out=torch.tensor([2.0, -1, 3]))
    assert (out.tolist(), arg.tolist()) == ([5, -1, 3], [1, 4, 4])


def test_an_integer_mean_floors_and_dim_size_may_be_a_tensor():
    src = torch.tensor([-1, -2, 1, 2])
    assert ts.scatter_mean(src, INDEX, dim_size=INDEX.max() + 2).tolist() == [-2, 0, 1, 0]
    assert ts.scatter_mean(src, INDEX, out=torch.tensor([0, 7, 2])).tolist() == [-2, 7, 2]


@pytest.mark.sweep
@segment_reductions
def test_csr(backend, reduce):
    src = values(2, 4, 3)
    expected = serial.scatter(src, SEGMENTS[..., None], 1, 3, reduce, out_of_range="skip")
    named = getattr(ts, f"segment_{reduce}_csr")
    assert_equal(backend(ts.segment_csr, src, INDPTR, reduce=reduce), expected)
    assert_equal(first(backend(named, src, INDPTR, torch.ones(2, 3, 3))), expected)
    assert_equal(first(backend(named, src[1], INDPTR[1])), expected[1])
    assert_equal(first(backend(named, src, INDPTR[:1]))[0], expected[0])
    assert first(backend(named, src[0, :0], INDPTR[0, :0])).shape == (0, 3)


def test_csr_arg_counts_from_the_start_of_src_and_takes_the_gradient():
    assert ts.segment_max_csr(SRC, INDPTR)[1].tolist() == [[1, 4, 2], [1, 2, 4]]
    _, grad = with_gradients(ts.segment_csr)(SRC[0], INDPTR[0, [0, 1, 3]], reduce="max")
    assert grad.tolist() == [0, -2, -1, 0]


def test_gathers():
    slots = SRC[:, :3]
    assert ts.gather_coo(slots[0], INDEX).tolist() == [1, 1, 3, 3]
    assert ts.gather_coo(slots, INDEX[None]).tolist() == [[1, 1, 3, 3], [4, 4, 6, 6]]
    assert ts.gather_csr(slots.T, INDPTR[0]).tolist() == [[1, 4], [1, 4], [3, 6], [3, 6]]
    out = torch.full((2, 4), 9.0)
    assert ts.gather_csr(slots, INDPTR, out) is out
    assert out.tolist() == [[1, 1, 3, 3], [9, 4, -2, -2]]
    assert ts.gather_csr(slots[0, :0], INDPTR[0, :0]).shape == (0,)


@pytest.mark.sweep
@pytest.mark.parametrize("unbiased", [False, True])
def test_std(backend, unbiased):
    src, index = torch.randn(12, 4), torch.arange(12) % 3

    def in_torch(x):
        return serial.per_slot(lambda rows: rows.std(0, correction=int(unbiased)), x, index, 3)

    actual = backend(with_gradients(ts.scatter_std), src, index, 0, unbiased=unbiased)
    torch.testing.assert_close(actual, with_gradients(in_torch)(src))


def test_softmax_and_logsumexp_default_to_the_last_axis():
    close, pairs = torch.testing.assert_close, SRC.view(2, 2, 2)
    close(ts.scatter_softmax(SRC, INDEX), pairs.softmax(2).view(2, 4))
    close(ts.scatter_log_softmax(SRC, INDEX), pairs.log_softmax(2).view(2, 4))
    close(ts.scatter_logsumexp(SRC, INDEX)[:, ::2], pairs.logsumexp(2))
    assert ts.scatter_logsumexp(torch.tensor([-INF, 2]), INDEX[1:3]).tolist() == [0, 0, 2]
    out = torch.tensor([0.0, 7, -INF])
    ts.scatter_logsumexp(torch.zeros(4), INDEX, out=out)
    close(out, torch.tensor([math.log(3), 7, math.log(2)]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: ts.scatter_mul(x, INDEX, out=out.clone()),
        lambda x, out: ts.scatter_mean(x, INDEX, out=out.clone()),
        lambda x, out: ts.scatter_min(x, INDEX, out=out.clone())[0],
        lambda x, out: ts.scatter_logsumexp(x, INDEX, out=out.clone()),
        lambda x, out: ts.scatter_std(x, INDEX, out=out.exp() + 0),
        lambda x, out: ts.segment_mean_csr(x, INDPTR) + out,
        lambda x, out: ts.gather_csr(out, INDPTR) + x,
    ],
    ids=["mul", "mean", "min", "logsumexp", "std", "csr", "gather"],
)
def test_composed_gradients(call):
    arguments = [torch.randn(2, n).double().requires_grad_() for n in (4, 3)]
    assert torch.autograd.gradcheck(call, arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ts.scatter(SRC, INDEX, reduce="amax"), ValueError, "reduce must be one of"),
        (lambda: ts.segment_coo(SRC[0], INDEX, reduce="mul"), ValueError, "reduce must be one of"),
        (lambda: ts.scatter_softmax(INDEX, INDEX), ValueError, "float dtype"),
        (lambda: ts.scatter_max(SRC, INDEX, out=torch.zeros(1, 3)), ValueError, "out must have"),
        (lambda: ts.scatter_max(SRC, INDEX, dim_size=2), IndexError, "within the 2 slots"),
        (lambda: ts.segment_csr(SRC[0], INDPTR), ValueError, "from 1 to 1 axes"),
        (lambda: ts.segment_csr(SRC, INDPTR, torch.zeros(3, 3)), ValueError, "out must have"),
        (lambda: ts.segment_csr(SRC, INDPTR.flip(1)), IndexError, "must ascend"),
        (lambda: ts.gather_csr(SRC, INDPTR), ValueError, "5 offsets"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def by_torch(src, index, dim, size, reduce, start):
    """torch's operators on the expanded index, with each slot's count for a mean."""
    if index.ndim == 1:
        index = index[(None,) * dim]
    index = index[(..., *[None] * (src.ndim - index.ndim))].long().expand_as(src)
    zeros = src.new_zeros(*src.shape[:dim], size, *src.shape[dim + 1 :])
    if reduce in ("max", "min"):
        return zeros.scatter_reduce(dim, index, src, f"a{reduce}", include_self=False)
    total = (zeros + (start or 0)).scatter_add(dim, index, src)
    counts = torch.zeros(zeros.shape).scatter_add(dim, index, torch.ones(src.shape)).clamp(min=1)
    if reduce == "sum":
        return total
    return total / counts if src.is_floating_point() or src.is_complex() else total // counts.long()


@pytest.mark.sweep
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_drawn_calls(backend, reduce):
    """Empty in each way, with indices of each rank and dtype, in autocast and out of it."""
    choose, is_sum = random.Random(reduce).choice, reduce in ("sum", "mean")
    dtypes = [torch.float32, torch.float16, torch.bfloat16, torch.int64, *[torch.cfloat] * is_sum]
    for _ in range(120 if backend.name == "reference" else 15):
        shape = [choose([0, 1, 3, 3, 5, 5]) for _ in range(choose([1, 2, 3]))]
        dim, dtype, size = choose(range(len(shape))), choose(dtypes), choose([1, 4])
        src = torch.randint(-9, 9, shape) * choose([1, 1024]) * (1 + 2j if dtype.is_complex else 1)
        src = src.to(dtype).conj() if choose([False, True]) else src.to(dtype)
        spanned = choose(range(max(dim + 1, 2), len(shape) + 2))  # beyond the rank: a vector
        index = torch.randint(size, shape[:spanned] if spanned <= len(shape) else [shape[dim]])
        index = index.to(choose([torch.int64, torch.int32, *[torch.float32] * (not index.numel())]))
        start = choose([None, 2]) if is_sum else None
        wide = src.float() if dtype.is_floating_point else src
        expected = by_torch(wide, index, dim, size, reduce, start).to(dtype)
        out = start and torch.full_like(expected, start)
        with torch.autocast(backend.device.type, enabled=choose([False, True])):
            actual = backend(ts.scatter, src, index, dim - choose([0, src.ndim]), out, size, reduce)
        torch.testing.assert_close(actual, expected)


def test_the_gradient_of_a_complex_mean():
    src = torch.randn(4, 2, dtype=torch.cdouble, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: ts.scatter_mean(x, INDEX, 0), src)
