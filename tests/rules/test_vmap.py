"""`vmap` over a scatter, message passing or an elementwise operator is one call, not a loop."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tkernels
from tests.ops.scatter.serial import values
from tests.support import assert_equal

INDEX = torch.tensor([0, 2, 2, 1, 0, 2])


def indices(*shape):
    return torch.randint(3, shape)


CALLS = {
    "scatter": (lambda x, i: tkernels.scatter(x, i, 0, 3, "mean"), (6, 4), (6,)),
    "scatter along 1": (lambda x, i: tkernels.scatter(x, i, -1, 3), (4, 6), (6,)),
    "scatter by element": (lambda x, i: tkernels.scatter(x, i, 0, 3, "max"), (6, 4), (6, 4)),
    "scatter_max": (lambda x, i: tkernels.scatter_max(x, i, 0, 3), (6, 4), (6,)),
    "scatter_softmax": (lambda x, i: tkernels.scatter_softmax(x, i, 0, 3), (6,), (6,)),
    "scatter_nd": (lambda x, i: tkernels.scatter_nd(x[:3], i, x, "add"), (6, 4), (6, 1)),
    "sub": (tkernels.sub, (6, 4), (4,)),
    "gt": (tkernels.gt, (), (2, 4)),
}
AXES = [axes for axes in itertools.product((None, 0, -1), repeat=2) if axes != (None, None)]


def batched(make, shape, axis):
    return make(*shape) if axis is None else make(5, *shape).movedim(0, axis)


def looped(fn, axes, *args):
    results = [
        tree_leaves(fn(*(x if at is None else x.select(at, i) for x, at in zip(args, axes))))  # noqa: B905
        for i in range(5)
    ]
    return [torch.stack(each) for each in zip(*results, strict=True)]


def calls_made(fn, *args):
    with tkernels.testing.record(compile=False) as launches:
        fn(*(x.to("meta") for x in args))
    return len(launches.plans)


@pytest.mark.parametrize("axes", AXES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_any_argument_may_hold_the_batch(name, axes):
    fn, first, second = CALLS[name]
    args = batched(values, first, axes[0]), batched(indices, second, axes[1])
    torch.testing.assert_close(tree_leaves(torch.vmap(fn, axes)(*args)), looped(fn, axes, *args))
    assert calls_made(torch.vmap(fn, axes), *args) == 1


@pytest.mark.parametrize("axes", AXES, ids=str)
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_gradients_for_each_sample_of_message_passing(axes, reduce):
    def loss(x, weight):
        index = INDEX.to(x.device)
        return (
            tkernels.gather_scatter(x, index, index.flip(0), 3, reduce, weight=weight).sin().sum()
        )

    fn = torch.func.grad(loss, (0, 1))
    args = batched(torch.randn, (3, 4), axes[0]), batched(torch.randn, (6,), axes[1])
    torch.testing.assert_close(tree_leaves(torch.vmap(fn, axes)(*args)), looped(fn, axes, *args))
    assert calls_made(torch.vmap(fn, axes), *args) == (3 if reduce == "mean" else 4)


def test_gradients_for_each_sample_with_a_sorted_index():
    index = tkernels.sort_index(INDEX, 3)
    fn = torch.func.grad(lambda x: tkernels.scatter_softmax(x, index).square().sum())
    x = torch.randn(5, 6, 4)
    torch.testing.assert_close([torch.vmap(fn)(x)], looped(fn, [0], x))


def test_a_graph_for_each_sample():
    def fn(x, index):
        return tkernels.gather_scatter(x, index, tkernels.sort_index(index.flip(0), 3))

    args = values(5, 3, 4), indices(5, 6)
    assert_equal([torch.vmap(fn)(*args)], looped(fn, [0, 0], *args))


@pytest.mark.parametrize("fn", [tkernels.add, tkernels.div, tkernels.lt], ids=lambda x: x.__name__)
@pytest.mark.parametrize(
    ("of_rows", "of_number"),
    [(torch.float16, torch.float64), (torch.uint8, torch.int64), (torch.int32, torch.float64)],
    ids=str,
)
def test_a_batch_of_0d_tensors_is_promoted_as_one_is(fn, of_rows, of_number):
    args = (torch.rand(5, 4) * 9).to(of_rows), (1 + torch.rand(5) * 9).to(of_number)
    assert_equal([torch.vmap(fn)(*args)], looped(fn, [0, 0], *args))
