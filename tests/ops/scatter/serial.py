"""Scatter as loops over Python numbers, and inputs on which every order of addition is exact."""

import itertools
import math

import torch

from tests.support import FLOATS, INTEGERS

DTYPES = [*FLOATS, *INTEGERS, torch.uint16, torch.uint32, torch.uint64, torch.bool]
REDUCTIONS = ["sum", "mean", "mul", "max", "min"]
ND_REDUCTIONS = ["update", "add", "sub", "mul", "max", "min"]


def values(*shape, dtype=torch.float32):
    """Floats whose sums and products are exact, with many ties; integers from end to end."""
    if dtype.is_floating_point:
        choices = [-2, -1, -1, -0.5, 0.5, 1, 1, 2]
    elif dtype == torch.bool:
        choices = [False, True, True]
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        choices = [low, low + 1, 0, 1, 3, 7, high // 2 + 2, high]
    picks = torch.randint(len(choices), (math.prod(shape),)).tolist()
    return torch.tensor([choices[i] for i in picks], dtype=dtype).view(shape)


def tensor(numbers, shape, dtype):
    """Integers wrap."""
    if not dtype.is_floating_point and dtype != torch.bool:
        low, span = torch.iinfo(dtype).min, 2 ** (8 * dtype.itemsize)
        numbers = [(x - low) % span + low for x in numbers]
    return torch.tensor(numbers, dtype=dtype).view(shape)


def _places(shape):
    return itertools.product(*map(range, shape))


def _resolve(index, bound, out_of_range):
    index += bound if index < 0 and out_of_range == "wrap" else 0
    return index if 0 <= index < bound else None


def _fold(group, reduce, dtype):
    if reduce == "update":
        return group[-1]
    if reduce == "sub":
        return group[0] - sum(group[1:])
    if reduce == "mean":
        if dtype.is_floating_point:
            return sum(group) / len(group)
        total = tensor([sum(group)], (), torch.uint64 if dtype == torch.uint64 else torch.int64)
        return total.item() // len(group)
    if any(x != x for x in group):
        return math.nan
    return {"sum": sum, "add": sum, "mul": math.prod, "max": max, "min": min}[reduce](group)


def _groups(src, index, dim, size, out_of_range):
    """The result's shape, and for each of its elements a list of (position, value)."""
    dim %= src.dim()
    if index.dim() == 1:
        index = index.view([-1 if axis == dim else 1 for axis in range(src.dim())])
    shape = [size if axis == dim else n for axis, n in enumerate(src.shape)]
    groups = {place: [] for place in _places(shape)}
    entries = index.expand_as(src).flatten().tolist(), src.flatten().tolist()
    for place, slot, value in zip(_places(src.shape), *entries, strict=True):
        if (slot := _resolve(slot, size, out_of_range)) is not None:
            groups[*place[:dim], slot, *place[dim + 1 :]].append((place[dim], value))
    return shape, list(groups.values())


def scatter(src, index, dim, size, reduce="sum", into=None, out_of_range="error"):
    shape, groups = _groups(src, index, dim, size, out_of_range)
    starts = [int(reduce == "mul")] * len(groups) if into is None else into.flatten().tolist()
    results = []
    for start, group in zip(starts, groups, strict=True):
        first = [] if into is None or reduce == "mean" else [start]
        results.append(_fold(first + [x for _, x in group], reduce, src.dtype) if group else start)
    return tensor(results, shape, src.dtype)


def extremes(src, index, dim, size, reduce, out_of_range="error"):
    shape, groups = _groups(src, index, dim, size, out_of_range)
    winners = []
    for group in groups:
        best = _fold([x for _, x in group], reduce, src.dtype) if group else None
        winners.append(
            next(((x, at) for at, x in group if x == best or x != x), (0, src.shape[dim]))
        )
    return tuple(
        tensor([winner[i] for winner in winners], shape, dtype)
        for i, dtype in enumerate([src.dtype, torch.int64])
    )


def scatter_nd(data, indices, updates, reduce, zero_init=False, out_of_range="error"):
    k, numbers = indices.shape[-1], iter(updates.flatten().tolist())
    starts = [0] * data.numel() if zero_init else data.flatten().tolist()
    groups = {place: [x] for place, x in zip(_places(data.shape), starts, strict=True)}
    for index in indices.reshape(math.prod(indices.shape[:-1]), k).tolist():
        slot = [_resolve(i, n, out_of_range) for i, n in zip(index, data.shape, strict=False)]
        for place in _places(data.shape[k:]):
            value = next(numbers)
            if None not in slot:
                groups[*slot, *place].append(value)
    results = [_fold(group, reduce, data.dtype) for group in groups.values()]
    return tensor(results, data.shape, data.dtype)


def per_slot(fn, src, index, size):
    """`fn` of each slot's rows, which torch can differentiate."""
    return torch.stack([fn(src[index == slot]) for slot in range(size)])


def within_slots(fn, src, index):
    """`fn(rows, 0)` of each slot's rows, put back in their places."""
    out = torch.empty_like(src)
    for slot in index.unique():
        out[index == slot] = fn(src[index == slot], 0)
    return out


def with_gradients(fn):
    """`fn`, returning its result and the gradient of each float argument."""

    def call(*args, **kwargs):
        args = [
            x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x
            for x in args
        ]
        out = fn(*args, **kwargs)
        out = out[0] if isinstance(out, tuple) else out
        weights = torch.arange(out.numel(), device=out.device).view(out.shape) % 7 - 2
        leaves = [x for x in args if torch.is_tensor(x) and x.requires_grad]
        grads = torch.autograd.grad(out, leaves, weights.to(out.dtype), materialize_grads=True)
        return out.detach(), *grads

    return call
