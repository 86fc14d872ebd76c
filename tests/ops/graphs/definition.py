"""Message passing with the messages stored, and graphs to try it on."""

import torch

from tests.ops.scatter.serial import values
from tkernels import scatter, sort_index
from tkernels.runtime import mode

REDUCTIONS = ["sum", "mean", "max", "min"]


def stored(x, source, target, dim_size, reduce="sum", weight=None):
    messages = x[source]
    if weight is not None:
        messages = (weight[..., None] if x.ndim > 1 else weight) * messages
    with mode.use(mode.ORDINARY):
        return scatter(messages, target, 0, dim_size, reduce)


def graph(*features, edges=60, sources=11, targets=9, dtype=torch.float32):
    """Features, both ends and weights. The last source and the last target have no edge."""
    source, target = (torch.randint(n - 1, (edges,)) for n in (sources, targets))
    weight = values(edges, *features[:-1], dtype=dtype)
    return values(sources, *features, dtype=dtype), source, target, weight


def ends(form, source, n_sources, target, n_targets, **options):
    """`form` names those that are sorted."""
    return (
        sort_index(source, n_sources, **options) if form in ("source", "both") else source,
        sort_index(target, n_targets, **options) if form in ("target", "both") else target,
    )


def with_gradients(fn, grad, *leaves):
    leaves = [x if x is None else x.detach().requires_grad_() for x in leaves]
    out = fn(*leaves)
    return out.detach(), *torch.autograd.grad(out, [x for x in leaves if x is not None], grad)
