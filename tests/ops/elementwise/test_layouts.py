import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tkernels
from tests.support import assert_equal, far_apart, meta
from tkernels.ops.elementwise import configs

rand = torch.rand


def channels_last(*shape):
    return rand(shape).contiguous(memory_format=torch.channels_last)


LAYOUTS = {
    "whole and partial tiles": (configs.FLAT, lambda: (rand(2700), rand(2700))),
    "misaligned": (configs.FLAT, lambda: (rand(1100)[1:], rand(1099))),
    "one permutation": (
        configs.FLAT,
        lambda: (channels_last(2, 3, 4, 5), channels_last(2, 3, 4, 5)),
    ),
    "one element": (configs.FLAT, lambda: (rand(3, 4), rand(1, 1))),
    "0-d": (configs.FLAT, lambda: (rand(()), rand(()))),
    "every other": (configs.FLAT, lambda: (rand(3, 8)[:, ::2], rand(3, 4))),
    "row": (configs.ROWS, lambda: (rand(21, 132), rand(132))),
    "column": (configs.ROWS, lambda: (rand(21, 1), rand(21, 132))),
    "outer": (configs.ROWS, lambda: (rand(42, 2)[::2, :1], rand(264)[::2])),
    "channel": (configs.ROWS, lambda: (rand(2, 5, 8, 8), rand(5, 1, 1))),
    "channels last": (configs.ROWS, lambda: (rand(32, 1, 1), channels_last(2, 32, 5, 5))),
    "sliced": (configs.ROWS, lambda: (rand(3, 9, 70)[:, 1:, 3:], rand(3, 8, 67))),
    "odd row": (configs.GATHERED, lambda: (rand(9, 131), rand(131))),
    "odd channel": (configs.GATHERED, lambda: (rand(3, 5, 7, 7), rand(5, 1, 1))),
    "rank 8": (
        configs.GATHERED,
        lambda: (rand([2] * 8), rand([2] * 8).permute(7, 2, 5, 0, 3, 6, 1, 4)),
    ),
    "transposed": (configs.TRANSPOSED, lambda: (rand(70, 45), rand(45, 70).T)),
    "three channels": (configs.TRANSPOSED, lambda: (rand(2, 3, 9, 31), channels_last(2, 3, 9, 31))),
    "small transposed": (configs.GATHERED, lambda: (rand(9, 3, 20), rand(9, 20, 3).mT)),
    "two memory formats": (
        configs.TRANSPOSED,
        lambda: (channels_last(2, 32, 6, 6), rand(2, 32, 6, 6)),
    ),
}


def steps(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def check(backend, a, b):
    actual, expected = tkernels.sub(backend.put(a), backend.put(b)), a - b
    assert_equal(actual.cpu(), expected)
    assert expected.numel() == 0 or steps(actual) == steps(expected)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(backend, name):
    check(backend, *LAYOUTS[name][1]())


@pytest.mark.kernel
@pytest.mark.parametrize("name", LAYOUTS)
def test_one_launch_and_no_temporary(name):
    space, operands = LAYOUTS[name]
    with tkernels.testing.record(compile=False) as launches:
        tkernels.sub(*operands())
    (plan,) = launches.plans
    assert (len(plan.steps), plan.buffers, plan.choices[0].space) == (1, plan.results, space)


@st.composite
def views(draw, shape):
    shape = [draw(st.sampled_from([size, size, 1])) for size in shape][draw(st.integers(0, 1)) :]
    order = draw(st.permutations(range(len(shape))))
    gaps = [draw(st.sampled_from([1, 1, 2])) for _ in shape]
    base = torch.empty_permuted(
        [n * gap for n, gap in zip(shape, gaps, strict=True)], order
    ).uniform_()
    return base[tuple(slice(gap - 1, None, gap) for gap in gaps)]


SHAPES = st.lists(st.sampled_from([1, 2, 3, 5, 16, 20]), max_size=4).filter(
    lambda shape: torch.Size(shape).numel() < 5000
)


@pytest.mark.sweep
@given(st.data())
def test_drawn_shapes_and_strides(backend, data):
    for _ in range(3):
        shape = data.draw(SHAPES)
        check(backend, data.draw(views(shape)), data.draw(views(shape)))


@pytest.mark.may_launch_nothing
def test_empty(backend):
    check(backend, rand(0, 3), rand(1, 3))


@pytest.mark.parametrize("width", [1, 32])
def test_offsets_beyond_32_bits(backend, width):
    x = torch.arange(3 * width, dtype=torch.int8).view(3, width)
    assert_equal(backend(tkernels.add, far_apart(x), 1), x + 1)


@pytest.mark.parametrize(
    "view", [lambda x: x[:20, :20], lambda x: x[::2, 1::2], lambda x: x[:20, :20].T]
)
def test_strided_out_is_written_and_nothing_else(backend, view):
    a, b, memory = rand(20, 20), rand(20), backend.put(torch.zeros(40, 40).double())
    out, expected = view(memory), torch.zeros(40, 40).double()
    assert tkernels.add(backend.put(a), backend.put(b), out=out) is out
    torch.add(a, b, out=view(expected))
    assert_equal(memory.cpu(), expected)


def test_in_place_and_interleaved_out(backend):
    x = backend.put(torch.arange(1200.0))
    expected = x * x
    tkernels.mul(x, x.view(1200), out=x)
    assert_equal(x, expected)
    expected[2::2] = x[:-2:2] + 1  # torch cannot tell that these overlap
    tkernels.add(x[:-2:2], 1, out=x[2::2])
    assert_equal(x, expected)


def test_an_empty_out_is_resized(backend):
    assert backend(tkernels.gt, torch.arange(3), 1, out=torch.empty(0)).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        (lambda x: (x[1:], x[:-1]), RuntimeError, "partial overlap"),
        (
            lambda x: (x[:2], x.view(2, 2).flatten()[:2].expand(2, 2)),
            ValueError,
            "out must have shape",
        ),
        (lambda x: (x.view(2, 2).T, x.view(2, 2)), ValueError, "partial overlap"),
        (lambda x: (torch.ones(4), x[:1].expand(4)), RuntimeError, "separate memory location"),
        (lambda x: (x, x.long()), TypeError, "out must have one of the dtypes float16"),
        (lambda x: (x, meta(4)), ValueError, "out must be on cpu"),
        (lambda x: (x.clone().requires_grad_(), x), RuntimeError, "require no gradient"),
        (lambda x: (x, [1]), TypeError, "out must be a tensor"),
    ],
)
def test_a_refused_out_is_left_alone(operands, error, message):
    memory = torch.arange(4.0)
    a, out = operands(memory)
    with pytest.raises(error, match=f"^add: .*{message}"):
        tkernels.add(a, 1, out=out)
    assert memory.tolist() == [0, 1, 2, 3]
