"""Inputs and assertions that many tests share."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tkernels.inputs.boxes import random_boxes

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
NAN, INF = float("nan"), float("inf")

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


def dtypes(values, name="dtype"):
    return pytest.mark.parametrize(
        name, values, ids=lambda dtype: str(dtype).removeprefix("torch.")
    )


def boxes(*shape, scale=100.0):
    """Random xyxy boxes of positive area, of which about half overlap."""
    return random_boxes(*shape, sides=(0.05, 0.55)) * (2 * scale)


def scrambled(boxes, mask):
    """With what unwritten memory may hold in place of each masked box."""
    junk = torch.tensor([NAN, INF, -INF, 3e38, -3e38, 1e-44, 0.0, 50.0])
    return boxes.where(mask[..., None], junk[torch.randint(len(junk), boxes.shape)])


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def meta_indices(*shape):
    return meta(*shape, dtype=torch.int64)


def far_apart(values, stride=2**30):
    """`values` with its rows so far apart that offsets need 64 bits. The gaps are never touched."""
    strides = (stride, *values[0].contiguous().stride())
    return torch.empty_strided(values.shape, strides, dtype=values.dtype).copy_(values)


class Allocations(TorchDispatchMode):
    """The bytes of the tensors that operators return, views aside. It sees into none of them."""

    def __init__(self):
        super().__init__()
        self.sizes, self.in_place = [], []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        out = op(*args, **kwargs or {})
        if not op.is_view:
            found = self.in_place if op._schema.is_mutable else self.sizes
            found += [x.nbytes for x in tree_leaves(out) if torch.is_tensor(x)]
        return out


def stage_of(launch):
    """The kernel's name, with its stage if it reduces segments. Each stage is compiled apart."""
    stages = [x.name.value for x in launch.args if type(x).__name__ == "Stage"]
    return launch.name, *stages
