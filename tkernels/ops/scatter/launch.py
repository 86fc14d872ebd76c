"""The launches of the scatter operators. `strategies.py` has the reductions that they share.

Each operator's `order` and `offsets` are those of a SortedIndex, or None.
"""

import math

import torch
from torch import Tensor

from tkernels.ops.scatter import axis, segments, strategies
from tkernels.ops.scatter.configs import accumulator_dtype
from tkernels.ops.scatter.formulas import FORMULAS
from tkernels.ops.scatter.kernels import atomic, segmented, terms
from tkernels.ops.scatter.kernels.stages import Segments
from tkernels.ops.scatter.problem import ScatterProblem, Term, column, slots_of
from tkernels.ops.scatter.strategies import start_totals, total
from tkernels.runtime.call import Call


def scatter(
    call: Call,
    out: Tensor,
    src: Tensor,
    index: Tensor,
    dim: int,
    dim_size: int,
    reduce: str,
    out_of_range: str,
    deterministic: bool,
    order: Tensor | None,
    offsets: Tensor | None,
) -> None:
    problem = ScatterProblem.along(
        call, src.dtype, src.shape, index, dim, dim_size, out_of_range, order, offsets
    )
    _reduce(problem, out, src, reduce, deterministic, in_place=False)


def scatter_into(
    call: Call,
    into: Tensor,
    src: Tensor,
    index: Tensor,
    dim: int,
    reduce: str,
    out_of_range: str,
    deterministic: bool,
    order: Tensor | None,
    offsets: Tensor | None,
) -> None:
    problem = ScatterProblem.along(
        call, src.dtype, src.shape, index, dim, into.shape[dim], out_of_range, order, offsets
    )
    _reduce(problem, into, src, reduce, deterministic, in_place=True)


def scatter_nd(
    call: Call,
    out: Tensor,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduce: str,
    zero_init: bool,
    out_of_range: str,
    deterministic: bool,
) -> None:
    if not zero_init:
        call.torch_step(Tensor.copy_, [out], [data])
    scatter_nd_(call, out, indices, updates, reduce, zero_init, out_of_range, deterministic)


def scatter_nd_(
    call: Call,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduce: str,
    zero_init: bool,
    out_of_range: str,
    deterministic: bool,
) -> None:
    if zero_init:
        call.torch_step(Tensor.zero_, [data])
    problem = ScatterProblem.by_coordinates(call, data, indices, updates, out_of_range)
    if reduce != "update":
        _reduce(problem, data, updates, reduce, deterministic, in_place=True)
        return
    problem.tune_as("max")
    bits, slots = strategies.SIGNED[data.itemsize], problem.slots
    matrices = problem.per_slot(data.view(bits)), problem.per_row(updates.view(bits))
    if strategies.is_sparse(slots, 1):
        _, *in_order = segments.sort_slots(call, slots)
        args = *map(problem.view, matrices), *in_order
        problem.launch(segmented.copy_last_kernel, slots.n_rows, args)
        return
    # The last row for each slot wins: an atomic max of row numbers, then a copy by the winners.
    winners, by_row = problem.scratch_column(), problem.indices_only()
    strategies.clear(by_row, (winners, "max"), in_place=True)
    strategies.accumulate(by_row, winners, Term(terms.row_position), "max")
    args = *map(problem.view, (*matrices, winners)), slots
    problem.launch(atomic.copy_kernel, slots.n_rows, args)


def scatter_arg(
    call: Call,
    values: Tensor,
    arg: Tensor,
    src: Tensor,
    index: Tensor,
    dim: int,
    dim_size: int,
    reduce: str,
    out_of_range: str,
    order: Tensor | None,
    offsets: Tensor | None,
) -> None:
    """The least of (value, position) pairs, which `kernels/packing.py` describes."""
    problem = ScatterProblem.along(
        call, src.dtype, src.shape, index, dim, dim_size, out_of_range, order, offsets
    )
    problem.tune_as("max", torch.int64)
    rows, winners, keys = [problem.per_row(src)], problem.scratch(torch.int64), None
    if src.itemsize < 8:
        start_totals(problem, (winners, "min"))
        packed = terms.packed_for_max if reduce == "max" else terms.packed_for_min
        total(problem, winners, Term(packed, rows), "min")
    else:  # the value alone fills 64 bits, so the position takes a second pass
        keys = problem.scratch(torch.int64)
        start_totals(problem, (winners, "min"), (keys, reduce))
        total(problem, keys, Term(terms.itself, rows), reduce)
        total(problem, winners, Term(terms.tag_if_tied, rows, [keys]), "min")
    view = problem.view
    results = view(problem.per_slot(values)), view(problem.per_slot(arg))
    args = *results, keys and view(keys), view(winners), src.shape[dim]
    problem.launch(atomic.unpack_kernel, problem.slots.n_slots, args, reduce)


def scatter_exp(
    call: Call,
    out: Tensor,
    src: Tensor,
    index: Tensor,
    dim: int,
    dim_size: int,
    function: str,
    deterministic: bool,
    out_of_range: str,
    order: Tensor | None,
    offsets: Tensor | None,
) -> None:
    """Softmax and its kin: each slot's maximum, then its sum of exp(x - maximum)."""
    problem = ScatterProblem.along(
        call, src.dtype, src.shape, index, dim, dim_size, out_of_range, order, offsets
    )
    problem.tune_as("softmax", accumulator_dtype(src.dtype, "add"))
    rows = [problem.per_row(src)]
    maxima = problem.scratch(accumulator_dtype(src.dtype, "max"))
    totals = problem.scratch(accumulator_dtype(src.dtype, "add"))
    if problem.segments or deterministic:
        in_order = problem.segments or segments.sort(call, problem.slots)
        segments.sum_exponentials(problem, in_order, maxima, totals, *rows)
    else:
        strategies.clear(problem, (maxima, "max"), (totals, "add"))
        strategies.accumulate(problem, maxima, Term(terms.itself, rows), "max")
        strategies.accumulate(problem, totals, Term(terms.shifted_exp, rows, [maxima]), "add")
    if function == "logsumexp":
        args = tuple(map(problem.view, (problem.per_slot(out), maxima, totals)))
        problem.launch(atomic.logsumexp_kernel, problem.slots.n_slots, args)
    elif function == "softmax":
        _gather(problem, out, Term(terms.softmax, rows, [maxima, totals]))
    else:
        _gather(problem, out, Term(terms.log_softmax, rows, [maxima, totals]), -math.inf)


def segment_csr(call: Call, out: Tensor, src: Tensor, indptr: Tensor, reduce: str) -> None:
    problem = ScatterProblem(call, src.dtype, src.shape, out.shape, range(1 - src.ndim, 0))
    given = Segments(column(call, indptr), out.shape[0], src.shape[0], None, None, True)
    out, src, reduce = strategies.simplify(out, src, reduce)
    term = Term(terms.itself, [problem.per_row(src)])
    segments.reduce(problem, given, problem.per_slot(out), term, reduce, "result")


def sort_index(
    call: Call,
    resolved: Tensor,
    order: Tensor,
    offsets: Tensor,
    index: Tensor,
    dim_size: int,
    out_of_range: str,
) -> None:
    slots = slots_of(call, index, dim_size, out_of_range)
    call.torch_step(Tensor.copy_, [resolved], [segments.sort_into(call, slots, order, offsets)])


def scatter_term(
    call: Call,
    out: Tensor,
    index: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    p: Tensor | None,
    dim: int,
    dim_size: int,
    name: str,
    out_of_range: str,
    deterministic: bool,
    order: Tensor | None,
    offsets: Tensor | None,
) -> None:
    """Reduce the term `name` of `a` and `b`, which are per row, and `p`, which is per slot."""
    like, reduce = index if a is None else a, FORMULAS[name].reduce
    problem = ScatterProblem.along(
        call, like.dtype, like.shape, index, dim, dim_size, out_of_range, order, offsets
    )
    term, totals = _named_term(problem, name, (a, b), (p,)), problem.per_slot(out)
    if problem.segments or strategies.needs_order(out.dtype, reduce, deterministic):
        in_order = problem.segments or segments.sort(call, problem.slots)
        segments.reduce(problem, in_order, totals, term, reduce, "totals")
    else:
        problem.tune_as(strategies.sum_or_max(out.dtype, reduce), out.dtype)
        strategies.clear(problem, (totals, reduce))
        strategies.accumulate(problem, totals, term, reduce)


def gather_term(
    call: Call,
    out: Tensor,
    index: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    p: Tensor,
    q: Tensor | None,
    dim: int,
    length: int,
    name: str,
    out_of_range: str,
    deterministic: bool,
    order: Tensor | None,
    offsets: Tensor | None,
) -> None:
    """Give each row the term `name` of its `a` and `b`, and of its slot's `p` and `q`."""
    shape = axis.resized(p.shape, dim, length)
    problem = ScatterProblem.along(call, out.dtype, shape, index, dim, p.shape[dim], out_of_range)
    problem.tune_as("gather")
    _gather(problem, out, _named_term(problem, name, (a, b), (p, q)))


def _named_term(
    problem: ScatterProblem,
    name: str,
    per_row: tuple[Tensor | None, ...],
    per_slot: tuple[Tensor | None, ...],
) -> Term:
    return Term(
        terms.OF_GRADIENTS[name],
        [problem.per_row(x) for x in per_row if x is not None],
        [problem.per_slot(x) for x in per_slot if x is not None],
    )


def _gather(problem: ScatterProblem, out: Tensor, term: Term, if_dropped: float = 0) -> None:
    args = problem.view(problem.per_row(out)), problem.operands(term), problem.slots
    problem.launch(atomic.gather_kernel, problem.slots.n_rows, args, term.fn, if_dropped)


def _reduce(
    problem: ScatterProblem,
    out: Tensor,
    src: Tensor,
    reduce: str,
    deterministic: bool,
    in_place: bool,
) -> None:
    fn, reduce = (terms.negated, "add") if reduce == "sub" else (terms.itself, reduce)
    out, src, reduce = strategies.simplify(out, src, reduce)
    term = Term(fn, [problem.per_row(src)])
    strategies.reduce_term(problem, out, term, reduce, deterministic, in_place)
