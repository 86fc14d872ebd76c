"""0-d CPU tensors beside tensors elsewhere, for which meta tensors stand in."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tkernels
from tests.support import meta, meta_indices


class NoCopyFromTheHost(TorchDispatchMode):
    """A CUDA graph cannot capture one, unless it is from pinned memory."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            assert args[-1].device == result.device
        return result


@pytest.mark.parametrize(
    "call",
    [
        tkernels.div,
        tkernels.pow,
        tkernels.maximum,
        lambda x, y: tkernels.scatter_nd(x, meta_indices(1), y, "mul"),
    ],
)
def test_backward_passes_them_by_value(call):
    x = meta(3).requires_grad_()
    result = call(x, torch.tensor(2.0))
    with NoCopyFromTheHost():
        result.sum().backward()
    assert x.grad.shape == (3,)


def test_one_value_is_scattered_into_any_device():
    into = meta(3)
    assert tkernels.scatter(torch.tensor(2.0), torch.tensor(1), into=into) is into
