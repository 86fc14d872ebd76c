"""Inputs at the edges of what is allowed, across operators."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.utils._pytree import tree_leaves

import tkernels
from tests.rules.cases import CASES, each, is_typical, make
from tests.support import INF, NAN, assert_equal, boxes
from tkernels.compat import torch_scatter, torchvision

DIFFERENTIABLE = [case for case in CASES if case.differentiable and is_typical(case)]
X, INDEX = torch.tensor([1.0, 2, 3]), torch.tensor([0, 0, 1])
BOXES = torch.tensor([[0.0, 0, 2, 2], [1, 1, 3, 4], [0, 0, 2, 3]])


@each([case for case in DIFFERENTIABLE if not case.form])
@pytest.mark.interpreted
def test_batched_gradients(backend, case):
    x, *rest = make(case, 3, backend.device, gradients=False)

    def fn(x):
        return tree_leaves(case.run(x, *rest))[0].flatten()[:4]

    torch.testing.assert_close(jacobian(fn, x, vectorize=True), jacobian(fn, x), equal_nan=True)


def test_vmap_over_a_call_in_place(backend):
    src, index = backend.put(torch.stack([X, 2 * X])), backend.put(INDEX)
    into = torch.ones(2, 2, device=backend.device)
    torch.vmap(lambda src, into: tkernels.scatter(src, index, into=into))(src, into)
    assert into.tolist() == [[4, 4], [7, 7]]
    with pytest.raises(ValueError, match="under vmap, map over the tensor that is written too"):
        torch.vmap(lambda src: tkernels.scatter(src, index, into=into[0]))(src)


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("mul", [2]),
        ("box_iou_loss", [BOXES]),
        ("scatter_min", [INDEX]),
        ("scatter_softmax", [INDEX]),
    ],
)
def test_a_refused_tangent_names_the_function(name, rest):
    with (
        forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match=f"^{name}: forward-mode"),
    ):
        getattr(tkernels, name)(forward_ad.make_dual(BOXES, BOXES), *rest)


WITH_A_NUMBER = {
    "div": lambda number: tkernels.div(X, number),
    "pow": lambda number: tkernels.pow(X, number),
    "alpha": lambda number: tkernels.sub(X, X, alpha=number),
    "nms": lambda number: tkernels.nms(BOXES, X, number),
    "assign_boxes": lambda number: tkernels.assign_boxes(BOXES[:1], BOXES, number),
    "offset": lambda number: tkernels.box_iou(BOXES, BOXES, offset=number),
}


@pytest.mark.parametrize("name", WITH_A_NUMBER)
@pytest.mark.parametrize("kind", [np.float64, np.float32])
def test_numpy_scalars_are_numbers_eager_or_compiled(name, kind):
    torch.compiler.reset()
    fn = WITH_A_NUMBER[name]
    for run in (fn, torch.compile(fn, fullgraph=kind is np.float64, backend="aot_eager")):
        for number in (0.125, 0.75):
            assert_equal(run(kind(number)), fn(number))


def test_a_narrow_numpy_scalar_cannot_be_in_one_graph():
    with pytest.raises(Exception, match="a NumPy scalar as b must have 64 bits"):
        torch.compile(WITH_A_NUMBER["div"], fullgraph=True, backend="eager")(np.float32(2))


def test_a_numpy_half_is_a_square_root(backend):
    result = backend(tkernels.pow, torch.tensor([-INF, -0.0]), np.float64(0.5))
    assert_equal(result, torch.tensor([NAN, 0]))
    assert result[1].signbit()


def test_an_empty_out_takes_the_layout_that_torch_gives_it(backend):
    x = backend.put(torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    ours, theirs = (add(x, 1, out=x.new_empty(0)) for add in (tkernels.add, torch.add))
    assert_equal(ours, theirs, check_stride=True)
    out = x.new_empty(0, dtype=torch.int32)
    with pytest.raises(TypeError, match="add: out must have one of the dtypes"):
        tkernels.add(x, 1, out=out)
    assert out.shape == (0,)


def test_a_dim_size_beyond_int64():
    with pytest.raises(ValueError, match="scatter_max: dim_size must fit in int64"):
        tkernels.scatter_max(X, INDEX, 0, 2**70)


@pytest.mark.parametrize("name", torch_scatter.__all__)
@pytest.mark.parametrize("shape", [(0,), (0, 3)])
def test_torch_scatter_keeps_an_empty_result_in_the_graph(name, shape):
    src = torch.empty(shape, requires_grad=True)
    index = torch.zeros(int(name.endswith("csr")), dtype=torch.int64)
    along = {} if name.endswith(("csr", "coo")) else {"dim": 0}
    tree_leaves(getattr(torch_scatter, name)(src, index, **along))[0].sum().backward()
    assert src.grad.shape == shape


def test_a_spread_of_zero_has_no_gradient():
    src = torch.tensor([1.0, 3, 6, 6, 9], requires_grad=True)
    torch_scatter.scatter_std(src, torch.tensor([0, 0, 1, 1, 2])).sum().backward()
    torch.testing.assert_close(src.grad, torch.tensor([-1.0, 1, 0, 0, 0]) * 0.5**0.5)


def test_adapters_take_what_their_originals_take():
    nothing = torch.tensor([])
    assert_equal(torchvision.batched_nms(nothing, nothing, nothing, 0.5), nothing.long())
    assert_equal(torch_scatter.broadcast(X, boxes(3), 0), X[:, None].expand(3, 4))
