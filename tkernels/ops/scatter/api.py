"""Scatter: by coordinates, along an axis, and by segments."""

from typing import NamedTuple

from torch import Tensor

from tkernels.ops.scatter import arguments, autograd, batching, checks, on_cpu, reference
from tkernels.ops.scatter.autograd import SORTING, launches, size_functions
from tkernels.ops.scatter.sorted_index import SortedIndex
from tkernels.runtime import checks as shared_checks
from tkernels.runtime import dtypes, guard
from tkernels.runtime.layout import new
from tkernels.runtime.operator import Operator, exportable

_ARGUMENTS = (
    "Tensor indices, Tensor updates,"
    " str reduce, bool zero_init, str out_of_range, bool deterministic"
)
_SCATTER_ND = Operator(
    f"scatter_nd(Tensor data, {_ARGUMENTS}) -> Tensor",
    check=checks.scatter_nd,
    prepare=arguments.place_updates,
    reference=reference.scatter_nd,
    launch=lambda: launches().scatter_nd,
    gradient=autograd.SCATTER_ND,
    batch=batching.by_coordinates,
)
_SCATTER_ND_INTO = Operator(
    f"scatter_nd_into(Tensor(a!) data, {_ARGUMENTS}) -> ()",
    check=checks.scatter_nd_,
    prepare=arguments.separate_from_target,
    reference=reference.scatter_nd_,
    launch=lambda: launches().scatter_nd_,
    batch=batching.by_coordinates,
)

_ALONG = "Tensor src, Tensor index, int dim"
_OPTIONS = f"str reduce, str out_of_range, bool deterministic, {SORTING}"
_SCATTER = Operator(
    f"scatter({_ALONG}, SymInt dim_size, {_OPTIONS}) -> Tensor",
    check=checks.scatter,
    reference=reference.scatter,
    launch=lambda: launches().scatter,
    size_function=lambda: size_functions().scatter,
    gradient=autograd.SCATTER,
    batch=batching.along(index=1, dim=2),
)
_SCATTER_INTO = Operator(
    f"scatter_into(Tensor(a!) into, {_ALONG}, {_OPTIONS}) -> ()",
    check=checks.scatter_into,
    prepare=arguments.separate_from_target,
    reference=reference.scatter_into,
    launch=lambda: launches().scatter_into,
    batch=batching.along(index=2, dim=3),
)
_SCATTER_ARG = Operator(
    f"scatter_arg({_ALONG}, SymInt dim_size, str reduce, str out_of_range, {SORTING})"
    " -> (Tensor, Tensor)",
    check=checks.scatter_arg,
    reference=reference.scatter_arg,
    launch=lambda: launches().scatter_arg,
    size_function=lambda: size_functions().scatter_arg,
    gradient=autograd.SCATTER_ARG,
    batch=batching.along(index=1, dim=2),
)
_SCATTER_EXP = Operator(
    f"scatter_exp({_ALONG}, SymInt dim_size, str form, bool deterministic,"
    f' str out_of_range="error", {SORTING}) -> Tensor',
    check=checks.scatter_exp,
    reference=reference.scatter_exp,
    launch=lambda: launches().scatter_exp,
    size_function=lambda: size_functions().scatter_exp,
    gradient=autograd.SCATTER_EXP,
    batch=batching.along(index=1, dim=2),
)
_SEGMENT_CSR = Operator(
    "segment_csr(Tensor src, Tensor indptr, str reduce) -> Tensor",
    check=checks.segment_csr,
    reference=reference.segment_csr,
    launch=lambda: launches().segment_csr,
    gradient=autograd.SEGMENT_CSR,
    batch=batching.by_segments,
)
_SORT_INDEX = Operator(
    "sort_index(Tensor index, SymInt dim_size, str out_of_range) -> (Tensor, Tensor, Tensor)",
    check=checks.sort_index,
    reference=reference.sort_index,
    launch=lambda: launches().sort_index,
)


@exportable
class Extremes(NamedTuple):
    """Each slot's extreme value, and its position along `dim`: `src.size(dim)` if there is none."""

    values: Tensor
    arg: Tensor


def scatter_nd(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduce: str = "update",
    *,
    zero_init: bool = False,
    out_of_range: str = "error",
    deterministic: bool | None = None,
) -> Tensor:
    """A contiguous copy of `data` with slices of `updates` reduced into it.

    `indices` is `[*batch, k]` and addresses the first k axes of `data`; `updates` is
    `[*batch, *data.shape[k:]]`. The existing value takes part. Integers wrap, NaN propagates
    through max and min, and float16 and bfloat16 accumulate in float32 and are rounded once.

    Args:
        reduce: "update", where the last duplicate wins as a whole slice; "add" (or "sum"), "sub",
            "mul" ("prod"), "max" ("amax") or "min" ("amin").
        zero_init: Start from zeros instead of the values in `data`.
        out_of_range: "error" is an IndexError on the CPU and a device assertion on a GPU. "wrap"
            first counts negative components from the end. "skip" drops the update.
        deterministic: Add floats in a fixed order; all else is always repeatable. None follows
            `torch.use_deterministic_algorithms`.

    >>> indices = torch.tensor([[0], [2], [0]])
    >>> tkernels.scatter_nd(torch.ones(3), indices, torch.tensor([1.0, 2.0, 3.0]), "add")
    tensor([5., 1., 3.])
    """
    reduce = arguments.reduction("scatter_nd", reduce, arguments.ND_REDUCTIONS)
    deterministic = arguments.is_deterministic(deterministic)
    return _SCATTER_ND(data, indices, updates, reduce, bool(zero_init), out_of_range, deterministic)


def scatter_nd_(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduce: str = "update",
    *,
    zero_init: bool = False,
    out_of_range: str = "error",
    deterministic: bool | None = None,
) -> Tensor:
    """`scatter_nd` in place, in time proportional to the updates unless a gradient is needed.

    On the CPU a refused call leaves `data` untouched.

    >>> data, indices = torch.zeros(2, 2), torch.tensor([[0, 1], [5, 5]])
    >>> _ = tkernels.scatter_nd_(data, indices, torch.ones(2), out_of_range="skip")
    >>> data
    tensor([[0., 1.],
            [0., 0.]])
    """
    reduce = arguments.reduction("scatter_nd_", reduce, arguments.ND_REDUCTIONS)
    is_plain_sum = reduce == "add" and not zero_init and getattr(data, "is_cpu", False)
    if is_plain_sum and on_cpu.scatter_nd_(data, indices, updates, out_of_range) is not None:
        return data
    deterministic = arguments.is_deterministic(deterministic)
    options = reduce, bool(zero_init), out_of_range, deterministic
    if guard.wants_gradient((data, updates)) or guard.is_transformed():
        checks.scatter_nd_(data, indices, updates, *options)
        # Backward may need these values, and the copy would overwrite them.
        start, values = (
            x.clone() if reduce in ("mul", "max", "min") else x for x in (data, updates)
        )
        return data.copy_(_SCATTER_ND(start, indices, values, *options))
    _SCATTER_ND_INTO(data, indices, updates, *options)
    return data


def scatter(
    src: Tensor,
    index: Tensor | SortedIndex,
    dim: int = 0,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    into: Tensor | None = None,
    out_of_range: str = "error",
    deterministic: bool | None = None,
) -> Tensor:
    """Reduce the entries of `src` along `dim` into the slots that `index` names.

    Empty slots hold 0, or 1 for a product. Integer sums wrap and an integer mean floors. NaN
    propagates through max and min, whose gradient is shared among tied values. float16 and
    bfloat16 accumulate in float32 and are rounded once.

    Args:
        index: A vector that lies along `dim`, or any other shape that broadcasts to `src`; or a
            vector that has been through `sort_index`.
        dim_size: The number of slots. None takes it from a sorted index or `into`, or else from
            the largest index, which waits for the GPU.
        reduce: "sum" (or "add"), "mean", "mul" ("prod"), "max" ("amax") or "min" ("amin").
        into: Reduce into this tensor and return it. Its values take part, except that a mean
            overwrites the slots that receive anything. Neither it nor `src` may need a gradient.
        out_of_range: As in `scatter_nd`.
        deterministic: As in `scatter_nd`.

    >>> src, index = torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 2, 0])
    >>> tkernels.scatter(src, index, dim_size=4, reduce="mean")
    tensor([2.5000, 0.0000, 2.0000, 0.0000])
    """
    reduce = arguments.reduction("scatter", reduce, arguments.REDUCTIONS)
    is_plain_sum = reduce == "add" and into is None and getattr(src, "is_cpu", False)
    out = on_cpu.scatter(src, index, dim, dim_size, out_of_range) if is_plain_sum else None
    if out is not None:
        return out
    src, index, dim, slots, out_of_range, order, offsets = arguments.along(
        "scatter", src, index, dim, dim_size, out_of_range, into
    )
    deterministic = arguments.is_deterministic(deterministic)
    if into is None:
        return _SCATTER(src, index, dim, slots, reduce, out_of_range, deterministic, order, offsets)
    arguments.into(into, src, dim, slots)
    _SCATTER_INTO(into, src, index, dim, reduce, out_of_range, deterministic, order, offsets)
    return into


def _extremes(
    reduce: str,
    src: Tensor,
    index: Tensor | SortedIndex,
    dim: int,
    dim_size: int | None,
    out_of_range: str,
) -> Extremes:
    src, index, dim, slots, out_of_range, order, offsets = arguments.along(
        f"scatter_{reduce}", src, index, dim, dim_size, out_of_range
    )
    return new(Extremes, _SCATTER_ARG(src, index, dim, slots, reduce, out_of_range, order, offsets))


def scatter_max(
    src: Tensor,
    index: Tensor | SortedIndex,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    out_of_range: str = "error",
) -> Extremes:
    """Each slot's largest value and its position along `dim`. The arguments are `scatter`'s.

    The first of equal values wins, as does the first NaN, and takes the whole gradient. An empty
    slot holds 0, and its `arg` is `src.size(dim)`, which is not a valid position.

    >>> tkernels.scatter_max(torch.tensor([-8, -2, -2, 5]), torch.tensor([0, 0, 0, 2]))
    Extremes(values=tensor([-2,  0,  5]), arg=tensor([1, 4, 3]))
    """
    return _extremes("max", src, index, dim, dim_size, out_of_range)


def scatter_min(
    src: Tensor,
    index: Tensor | SortedIndex,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    out_of_range: str = "error",
) -> Extremes:
    """Each slot's smallest value and its position along `dim`, by the rules of `scatter_max`.

    >>> tkernels.scatter_min(torch.tensor([3, 1, 2]), torch.tensor([0, 0, 1]))
    Extremes(values=tensor([1, 2]), arg=tensor([1, 2]))
    """
    return _extremes("min", src, index, dim, dim_size, out_of_range)


def _exponential(
    function: str,
    src: Tensor,
    index: Tensor | SortedIndex,
    dim: int,
    dim_size: int | None,
    out_of_range: str,
    deterministic: bool | None,
) -> Tensor:
    rows, index, dim, slots, out_of_range, order, offsets = arguments.along(
        f"scatter_{function}", src, index, dim, dim_size, out_of_range
    )
    options = function, arguments.is_deterministic(deterministic), out_of_range, order, offsets
    out = _SCATTER_EXP(rows, index, dim, slots, *options)
    return out[0] if src.dim() == 0 and function != "logsumexp" else out


def scatter_softmax(
    src: Tensor,
    index: Tensor | SortedIndex,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    out_of_range: str = "error",
    deterministic: bool | None = None,
) -> Tensor:
    """`torch.softmax` over the entries that share a slot. The arguments are `scatter`'s.

    The result has the shape of `src`. A skipped entry gets 0, and no gradient.

    >>> tkernels.scatter_softmax(torch.tensor([3.0, 7.0, 3.0]), torch.tensor([0, 1, 0]))
    tensor([0.5000, 1.0000, 0.5000])
    """
    return _exponential("softmax", src, index, dim, dim_size, out_of_range, deterministic)


def scatter_log_softmax(
    src: Tensor,
    index: Tensor | SortedIndex,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    out_of_range: str = "error",
    deterministic: bool | None = None,
) -> Tensor:
    """The logarithm of `scatter_softmax`, which stays finite where that underflows.

    A skipped entry gets -inf, and no gradient.

    >>> tkernels.scatter_log_softmax(torch.tensor([0.0, -200.0]), torch.tensor([0, 0]))
    tensor([   0., -200.])
    """
    return _exponential("log_softmax", src, index, dim, dim_size, out_of_range, deterministic)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor | SortedIndex,
    dim: int = 0,
    dim_size: int | None = None,
    *,
    out_of_range: str = "error",
    deterministic: bool | None = None,
) -> Tensor:
    """`torch.logsumexp` of each slot's entries, or 0 if it has none. The arguments are `scatter`'s.

    >>> tkernels.scatter_logsumexp(torch.tensor([0.0, 0.0, 5.0]), torch.tensor([0, 0, 2]))
    tensor([0.6931, 0.0000, 5.0000])
    """
    return _exponential("logsumexp", src, index, dim, dim_size, out_of_range, deterministic)


def segment_csr(src: Tensor, indptr: Tensor, reduce: str = "sum") -> Tensor:
    """Row i of the result reduces `src[indptr[i] : indptr[i + 1]]`, by the rules of `scatter`.

    It uses no atomics and gives the same bits on every run. Offsets that descend or lie outside
    `src` are an IndexError on the CPU and a device assertion on a GPU.

    >>> tkernels.segment_csr(torch.tensor([1, 2, 3, 4]), torch.tensor([0, 3, 3, 4]))
    tensor([6, 0, 4])
    """
    return _SEGMENT_CSR(
        src, indptr, arguments.reduction("segment_csr", reduce, arguments.REDUCTIONS)
    )


def sort_index(index: Tensor, dim_size: int, *, out_of_range: str = "error") -> SortedIndex:
    """Sort a vector once, for use as an `index`, `source` or `target`. This does not wait.

    A call that is given the result takes `dim_size` from it, sorts nothing, uses no atomics, and
    gives the same bits on every run. `out_of_range`, as in `scatter_nd`, is applied here: entries
    that it skips are skipped by every later call.

    >>> index = tkernels.sort_index(torch.tensor([2, 0, 2]), 3)
    >>> index.order, index.offsets
    (tensor([1, 0, 2]), tensor([0, 1, 1, 3]))
    >>> tkernels.scatter(torch.tensor([1.0, 2.0, 4.0]), index)
    tensor([2., 0., 5.])
    """
    shared_checks.tensor("sort_index", "index", index, dtypes.INDICES)
    dim_size = arguments.size(
        "sort_index", index, arguments.integer("sort_index", "dim_size", dim_size)
    )
    return SortedIndex(*_SORT_INDEX(index, dim_size, out_of_range))
