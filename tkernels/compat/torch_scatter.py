"""The functions of torch_scatter 2.1, with its signatures, defaults and gradients.

Unlike torch_scatter, these check their indices, accumulate half precision in float32, give a tied
`arg` to the first position on every device, and treat NaN and infinities in max and min as torch
does. Leaving out both `out` and `dim_size` waits for the GPU, as it does there.

>>> from tkernels.compat import torch_scatter
>>> torch_scatter.scatter_max(torch.tensor([[2, 5, 1]]), torch.tensor([0, 0, 2]))
(tensor([[5, 0, 1]]), tensor([[1, 3, 2]]))
"""

import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from tkernels.ops.scatter import api, axis, offsets
from tkernels.ops.scatter import arguments as scatter_arguments
from tkernels.ops.scatter import checks as scatter_checks
from tkernels.runtime import checks, dtypes, guard

__all__ = [
    "gather_coo", "gather_csr", "scatter", "scatter_add", "scatter_log_softmax",
    "scatter_logsumexp", "scatter_max", "scatter_mean", "scatter_min", "scatter_mul",
    "scatter_softmax", "scatter_std", "scatter_sum", "segment_add_coo", "segment_add_csr",
    "segment_coo", "segment_csr", "segment_max_coo", "segment_max_csr", "segment_mean_coo",
    "segment_mean_csr", "segment_min_coo", "segment_min_csr", "segment_sum_coo", "segment_sum_csr",
]  # fmt: skip

_SEGMENT_REDUCTIONS = ("sum", "add", "mean", "min", "max")


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """`torch_scatter.utils.broadcast`: `src`, of any dtype, in the shape of `other`."""
    return _aligned(src, other, dim, scatter_checks.DTYPES).expand_as(other)


def _aligned(
    index: Tensor, src: Tensor, dim: int, allowed: Collection[torch.dtype] = dtypes.INDICES
) -> Tensor:
    """A vector lies along `dim`. Any other index gains axes at the end, not at the front."""
    checks.tensor("torch_scatter", "src", src, scatter_checks.DTYPES)
    if isinstance(index, Tensor) and index.dtype not in allowed and index.numel() == 0:
        index = index.long()  # torch takes an empty index of any dtype, such as `torch.tensor([])`
    checks.tensor("torch_scatter", "index", index, allowed)
    if index.dim() == 1:
        return axis.aligned(index, src.dim(), _axis(src, dim))
    return index[(..., *[None] * (src.dim() - index.dim()))]


def _axis(src: Tensor, dim: int) -> int:
    return scatter_arguments.dimension("torch_scatter", src, dim)


def _size(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | Tensor | None
) -> int:
    """The number of slots. `out` overrules `dim_size`, which may be a tensor."""
    if out is not None:
        dim = _axis(src, dim)
        scatter_checks.target("torch_scatter", "out", out, src, dim)
        return out.shape[dim]
    dim_size = int(dim_size) if isinstance(dim_size, Tensor) else dim_size
    return scatter_arguments.size("torch_scatter", index, dim_size)


def _counts(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """The entries in each slot, in a shape that broadcasts to the result's."""
    shape = axis.resized(index.shape, _axis(src, dim), src.shape[dim])
    return api.scatter(index.new_ones((), dtype=torch.int32).expand(shape), index, dim, size)


def _accumulate(
    reduce: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> Tensor:
    index = _aligned(index, src, dim)
    size = _size(src, index, dim, out, dim_size)
    if out is None or not guard.wants_gradient((src, out)):
        return api.scatter(src, index, dim, size, reduce, into=out)
    total = api.scatter(src, index, dim, size, reduce)
    return out.add_(total) if reduce == "sum" else out.mul_(total)


def _is_complex(src: object) -> bool:
    return isinstance(src, Tensor) and src.is_complex()


def _by_parts(
    function: Callable[..., Tensor],
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    dim_size: int | None,
) -> Tensor:
    """A sum or a mean of complex numbers, with their two parts along a further axis."""
    src = src.resolve_conj()
    index, dim = _aligned(index, src.real, dim)[..., None], _axis(src, dim)
    if out is None:
        return torch.view_as_complex(function(torch.view_as_real(src), index, dim, None, dim_size))
    function(torch.view_as_real(src), index, dim, torch.view_as_real(out))
    return out


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Each slot's sum, added to `out` if given."""
    if _is_complex(src):
        return _by_parts(scatter_sum, src, index, dim, out, dim_size)
    return _accumulate("sum", src, index, dim, out, dim_size)


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Each slot's product, multiplied into `out` if given."""
    return _accumulate("mul", src, index, dim, out, dim_size)


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Each slot's mean. A value in `out` joins the sum, but not the count."""
    if _is_complex(src):
        return _by_parts(scatter_mean, src, index, dim, out, dim_size)
    index = _aligned(index, src, dim)
    size = _size(src, index, dim, out, dim_size)
    if out is None:
        return api.scatter(src, index, dim, size, "mean")
    floats = src.is_floating_point()
    wide = dtypes.working_float(src.dtype) if floats else torch.int64
    total = api.scatter(src.to(wide), index, dim, size) + out
    count = _counts(src, index, dim, size).clamp(min=1)
    return out.copy_(total / count if floats else total // count)


def _extreme(
    reduce: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> tuple[Tensor, Tensor]:
    index = _aligned(index, src, dim)
    find = api.scatter_max if reduce == "max" else api.scatter_min
    values, arg = find(src, index, dim, _size(src, index, dim, out, dim_size))
    if out is None:
        return values, arg
    length, better = src.shape[dim], values > out if reduce == "max" else values < out
    better = (better | values.isnan()) & (arg < length)
    return out.copy_(values.where(better, out)), arg.where(better, length)


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each slot's minimum and its position: `src.size(dim)` if there is none, or `out` holds it."""
    return _extreme("min", src, index, dim, out, dim_size)


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each slot's maximum and its position: `src.size(dim)` if there is none, or `out` holds it."""
    return _extreme("max", src, index, dim, out, dim_size)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """The function that `reduce` names. For max and min the whole gradient goes to one entry."""
    checks.option("torch_scatter.scatter", "reduce", reduce, (*_SEGMENT_REDUCTIONS, "mul"))
    if reduce in ("min", "max"):
        return _extreme(reduce, src, index, dim, out, dim_size)[0]
    function = {"mean": scatter_mean, "mul": scatter_mul}.get(reduce, scatter_sum)
    return function(src, index, dim, out, dim_size)


def _floats_only(fn: str, src: Tensor) -> None:
    if not src.is_floating_point():  # torch_scatter's callers expect a ValueError
        raise ValueError(f"torch_scatter.{fn}: src must have a float dtype, got {src.dtype}")


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """Softmax over the entries that share a slot."""
    index = _aligned(index, src, dim)
    _floats_only("scatter_softmax", src)
    return api.scatter_softmax(src, index, dim, _size(src, index, dim, None, dim_size))


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`. `eps` has no effect: the sum it guards is at least 1."""
    index = _aligned(index, src, dim)
    _floats_only("scatter_log_softmax", src)
    return api.scatter_log_softmax(src, index, dim, _size(src, index, dim, None, dim_size))


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """Each slot's logsumexp, with `out` taking part; 0 for -inf. `eps` has no effect."""
    index = _aligned(index, src, dim)
    _floats_only("scatter_logsumexp", src)
    size = _size(src, index, dim, out, dim_size)
    total = api.scatter_logsumexp(src, index, dim, size)
    if out is None:
        return total.masked_fill(total == -math.inf, 0)
    start = out.clone()  # backward needs it, and the copy would overwrite it
    return out.copy_(start.logaddexp(total).where(_counts(src, index, dim, size) > 0, start))


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each slot's standard deviation. `out` receives the sum of squares and is not returned."""
    index = _aligned(index, src, dim)
    size = _size(src, index, dim, out, dim_size)
    x = src.to(dtypes.working_float(src.dtype))
    mean = api.scatter(x, index, dim, size, "mean")
    squares = (x - mean.gather(dim, index.long().expand_as(x))).square()
    total = api.scatter(squares, index, dim, size)
    if out is not None:
        total = total + out
        out.copy_(total)
    count = (_counts(src, index, dim, size) - int(unbiased)).clamp(min=1).to(x.dtype)
    variance = total / (count + 1e-6)
    flat = variance == 0  # where the slope of the root is infinite; as in torch, it counts as 0
    std = variance.masked_fill(flat, 1).sqrt().masked_fill(flat, 0)
    return std.to(src.dtype if src.is_floating_point() else x.dtype)


def _last_axis(name: str, index: Tensor, src: Tensor) -> int:
    """Segments run along the last axis of their index or offsets."""
    checks.tensor("torch_scatter", "src", src, scatter_checks.DTYPES)
    checks.tensor("torch_scatter", name, index, dtypes.INDICES)
    if not 1 <= index.dim() <= src.dim():
        raise ValueError(
            f"torch_scatter: {name} must have from 1 to {src.dim()} axes, got {index.dim()}"
        )
    return index.dim() - 1


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter_sum` along the last axis of `index`, which need not be sorted."""
    return scatter_sum(src, index, _last_axis("index", index, src), out, dim_size)


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter_mean` along the last axis of `index`."""
    return scatter_mean(src, index, _last_axis("index", index, src), out, dim_size)


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter_min` along the last axis of `index`."""
    return scatter_min(src, index, _last_axis("index", index, src), out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter_max` along the last axis of `index`."""
    return scatter_max(src, index, _last_axis("index", index, src), out, dim_size)


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """`scatter` along the last axis of `index`."""
    checks.option("torch_scatter.segment_coo", "reduce", reduce, _SEGMENT_REDUCTIONS)
    return scatter(src, index, _last_axis("index", index, src), out, dim_size, reduce)


def _written(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    checks.tensor("torch_scatter", "out", out, [result.dtype])
    if out.shape != result.shape:
        raise ValueError(
            f"torch_scatter: out must have shape {list(result.shape)}, got {list(out.shape)}"
        )
    return out.copy_(result)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """The slot of `src` that each entry of `index` names, along the last axis of `index`."""
    dim = _last_axis("index", index, src)
    if dim == 0:
        return _written(src.index_select(0, index), out)
    shape = axis.resized(src.shape, dim, index.shape[dim])
    return _written(src.gather(dim, _aligned(index.long(), src, dim).expand(shape)), out)


def _as_index(src: Tensor, indptr: Tensor) -> tuple[Tensor, int, int]:
    """`index`, `dim` and `dim_size` of the same scatter, which must skip what is out of range."""
    dim = _last_axis("indptr", indptr, src)
    offsets.require_ascending("torch_scatter", indptr, src.shape[dim])
    index = _aligned(offsets.segment_of(indptr, src.shape[dim]), src, dim)
    return index, dim, checks.at_least(indptr.shape[dim] - 1, 0)


def _segment(reduce: str, src: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    if _last_axis("indptr", indptr, src) == 0 and indptr.numel() > 0:
        return _written(api.segment_csr(src, indptr, reduce), out)
    along = _as_index(src, indptr)
    return _written(api.scatter(src, *along, reduce, out_of_range="skip", deterministic=True), out)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each segment's sum, along the last axis of `indptr`. `out` is overwritten."""
    return _segment("sum", src, indptr, out)


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each segment's mean, along the last axis of `indptr`. `out` is overwritten."""
    return _segment("mean", src, indptr, out)


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's minimum and its position in `src`. `out` is overwritten."""
    values, arg = api.scatter_min(src, *_as_index(src, indptr), out_of_range="skip")
    return _written(values, out), arg


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each segment's maximum and its position in `src`. `out` is overwritten."""
    values, arg = api.scatter_max(src, *_as_index(src, indptr), out_of_range="skip")
    return _written(values, out), arg


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """The `segment_*_csr` function that `reduce` names."""
    checks.option("torch_scatter.segment_csr", "reduce", reduce, _SEGMENT_REDUCTIONS)
    if reduce in ("min", "max") and guard.wants_gradient([src]):  # the gradient all goes to `arg`
        return (segment_min_csr if reduce == "min" else segment_max_csr)(src, indptr, out)[0]
    return _segment(reduce, src, indptr, out)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each slot of `src`, repeated over its segment. Without `out` this waits for the GPU."""
    dim = _last_axis("indptr", indptr, src)
    size = src.shape[dim]
    if size != checks.at_least(indptr.shape[dim] - 1, 0):
        raise ValueError(
            f"torch_scatter.gather_csr: indptr must have {size + 1} offsets along its last axis, "
            f"got {indptr.shape[dim]}"
        )
    if out is not None:
        scatter_checks.target("torch_scatter.gather_csr", "out", out, src, dim)
    if src.numel() == 0:
        nothing = src.narrow(dim, 0, 0)  # which keeps the result in the graph
        return nothing.clone() if out is None else out.add_(nothing.sum())
    length = int(indptr[..., -1].max()) if out is None else out.shape[dim]
    offsets.require_ascending("torch_scatter.gather_csr", indptr, length)
    index = offsets.segment_of(indptr, length)
    rows = gather_coo(src, index.clamp(0, size - 1))
    inside = _aligned(index, rows, dim)
    inside = (inside >= 0) & (inside < size)
    return rows.masked_fill(~inside, 0) if out is None else out.copy_(rows.where(inside, out))


scatter_add = scatter_sum
segment_add_coo = segment_sum_coo
segment_add_csr = segment_sum_csr
