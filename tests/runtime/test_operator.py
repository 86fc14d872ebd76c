"""The dispatcher is skipped only where that changes nothing."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import tkernels
from tests.support import assert_equal


def test_dispatch_and_function_modes_see_the_operator(backend):
    seen, x = [], backend.put(torch.ones(2))

    def watch(self, op, types, args=(), kwargs=None):
        seen.append(op)
        return op(*args, **kwargs or {})

    for base, hook in (
        (TorchDispatchMode, "__torch_dispatch__"),
        (TorchFunctionMode, "__torch_function__"),
    ):
        seen.clear()
        with type("Watch", (base,), {hook: watch})():
            result = tkernels.add(x, 1)
        assert torch.ops.tkernels.arithmetic.default in seen
        assert result.tolist() == [2, 2]


def test_subclasses(backend):
    class Tagged(torch.Tensor):
        pass

    x = backend.put(torch.ones(2))
    assert type(tkernels.add(x.as_subclass(Tagged), 1)) is Tagged
    pair = tkernels.mul(TwoTensor(x, x + 1), 3)
    assert (pair.a.tolist(), pair.b.tolist()) == ([3, 3], [6, 6])


def test_tensors_whose_memory_is_not_their_value(backend):
    x = backend.put(torch.ones(2))
    assert tkernels.add(x._neg_view(), 3).tolist() == [2, 2]
    assert tkernels.add(torch._efficientzerotensor(2, device=x.device), x).tolist() == [1, 1]
    tkernels.add(x, 1, out=(out := x.clone())._neg_view())
    assert out.tolist() == [-2, -2]


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
def test_tracing(backend):
    traced = torch.jit.trace(lambda x: tkernels.mul(x, x), backend.put(torch.ones(2)))
    assert backend(traced, torch.tensor([2.0, 3])).tolist() == [4, 9]


def test_func_transforms(backend):
    x = backend.put(torch.rand(3, 4))
    assert_equal(torch.func.vmap(lambda row: tkernels.mul(row, row))(x), x * x)
    assert_equal(torch.func.grad(lambda x: tkernels.mul(x, x).sum())(x), 2 * x)
    assert_equal(torch.func.functionalize(lambda x: tkernels.gt(x, 0.5))(x), x > 0.5)


def test_tangents_are_refused_rather_than_dropped(backend):
    x = backend.put(torch.ones(2))
    with forward_ad.dual_level():
        assert tkernels.add(x, 1).tolist() == [2, 2]
        dual = forward_ad.make_dual(x, x)
        for call in (lambda: tkernels.add(dual, 1), lambda: tkernels.add(dual, 1, out=x.clone())):
            with pytest.raises(NotImplementedError, match="forward-mode"):
                call()


def test_a_write_bumps_the_version(backend):
    index = backend.put(torch.tensor([0]))
    for write in (
        lambda x: tkernels.add(x, 1, out=x),
        lambda x: tkernels.scatter_nd_(x, index, x.new_ones(()), "add"),
    ):
        saved = backend.put(torch.ones(2))
        product = saved * torch.ones_like(saved, requires_grad=True)
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


def test_changing_numbers_share_a_kernel_and_changing_alignment_does_not(kernels):
    x = kernels.put(torch.arange(9.0))
    for number in (1.0, 2.0, 3.0):
        assert_equal(tkernels.mul(x[:8], number), x[:8] * number)
    assert len({each.launch.signature for each in kernels.launches}) == 1
    assert_equal(tkernels.mul(x[1:], 2.0), x[1:] * 2)
    assert len({each.launch.signature for each in kernels.launches}) == 2


def test_a_change_of_default_dtype_is_seen(backend):
    x = torch.ones(2, dtype=torch.int32)
    assert backend(tkernels.mul, x, 0.5).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert backend(tkernels.mul, x, 0.5).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
