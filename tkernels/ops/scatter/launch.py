"""The launches of the scatter operators.

Rows are reduced into their slots by atomics, unless there is no such atomic (products), the order
matters (deterministic sums), or a few rows would need scratch for a huge target. Then they are
sorted by slot, and each segment is reduced in order.
"""

import torch
from torch import Tensor

from tkernels.ops.scatter import axis, configs
from tkernels.ops.scatter.formulas import FORMULAS
from tkernels.ops.scatter.kernels import atomic, segmented, terms
from tkernels.ops.scatter.kernels.segmented import CHUNK, Segments
from tkernels.ops.scatter.kernels.slots import Slots
from tkernels.ops.scatter.problem import VECTOR, Matrix, Problem, Term
from tkernels.runtime import checks, dtypes, layout
from tkernels.runtime.call import Call, stable_sort
from tkernels.runtime.layout import NARROW_LIMIT, Strided, cdiv
from tkernels.tuning import configure

SPARSE_ELEMENTS = 2**24
"""Up to this many accumulators, it is not worth a sort to spare an in-place call its scratch."""

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


def scatter(
    call: Call, out: Tensor, src: Tensor, index: Tensor, dim: int, dim_size: int,
    reduce: str, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    problem = Problem.along(call, src.dtype, src.shape, index, dim, dim_size, out_of_range)
    _reduce(problem, out, src, reduce, deterministic, in_place=False)


def scatter_into(
    call: Call, into: Tensor, src: Tensor, index: Tensor, dim: int,
    reduce: str, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    problem = Problem.along(call, src.dtype, src.shape, index, dim, into.shape[dim], out_of_range)
    _reduce(problem, into, src, reduce, deterministic, in_place=True)


def scatter_nd(
    call: Call, out: Tensor, data: Tensor, indices: Tensor, updates: Tensor,
    reduce: str, zero_init: bool, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    if not zero_init:
        call.torch_step(Tensor.copy_, [out], [data])
    scatter_nd_(call, out, indices, updates, reduce, zero_init, out_of_range, deterministic)


def scatter_nd_(
    call: Call, data: Tensor, indices: Tensor, updates: Tensor,
    reduce: str, zero_init: bool, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    if zero_init:
        call.torch_step(Tensor.zero_, [data])
    problem = Problem.by_coordinates(call, data, indices, updates, out_of_range)
    if reduce != "update":
        _reduce(problem, data, updates, reduce, deterministic, in_place=True)
        return
    bits, slots = _SIGNED[data.itemsize], problem.slots
    matrices = problem.per_slot(data.view(bits)), problem.per_row(updates.view(bits))
    if _is_sparse(slots, 1):
        in_order = _sorted_slots(problem)
        args = *map(problem.view, matrices), *in_order
        problem.launch(segmented.copy_last_kernel, slots.n_rows, args)
        return
    # The last row for each slot wins: an atomic max of row numbers, then a copy by the winners.
    winners, by_row = problem.scratch_column(), problem.indices_only()
    _clear(by_row, (winners, "max"), in_place=True)
    _accumulate(by_row, winners, Term(terms.row_position), "max")
    args = *map(problem.view, (*matrices, winners)), slots
    problem.launch(atomic.copy_kernel, slots.n_rows, args)


def scatter_arg(
    call: Call, values: Tensor, arg: Tensor, src: Tensor, index: Tensor, dim: int, dim_size: int,
    reduce: str, out_of_range: str,
) -> None:  # fmt: skip
    """An atomic min over (value, position) pairs, which `kernels/packing.py` describes."""
    problem = Problem.along(call, src.dtype, src.shape, index, dim, dim_size, out_of_range)
    rows, winners, keys = [problem.per_row(src)], problem.scratch(torch.int64), None
    if src.itemsize < 8:
        _clear(problem, (winners, "min"))
        packed = terms.packed_for_max if reduce == "max" else terms.packed_for_min
        _accumulate(problem, winners, Term(packed, rows), "min")
    else:  # the value alone fills 64 bits, so the position takes a second pass
        keys = problem.scratch(torch.int64)
        _clear(problem, (winners, "min"), (keys, reduce))
        _accumulate(problem, keys, Term(terms.itself, rows), reduce)
        _accumulate(problem, winners, Term(terms.tag_if_tied, rows, [keys]), "min")
    view = problem.view
    results = view(problem.per_slot(values)), view(problem.per_slot(arg))
    args = *results, keys and view(keys), view(winners), src.shape[dim]
    problem.launch(atomic.unpack_kernel, problem.slots.n_slots, args, reduce)


def scatter_exp(
    call: Call, out: Tensor, src: Tensor, index: Tensor, dim: int, dim_size: int,
    function: str, deterministic: bool,
) -> None:  # fmt: skip
    """Softmax and its kin: each slot's maximum, then its sum of exp(x - maximum)."""
    problem = Problem.along(call, src.dtype, src.shape, index, dim, dim_size, "error")
    rows = [problem.per_row(src)]
    maxima = problem.scratch(_accumulator_dtype(src.dtype, "max"))
    totals = problem.scratch(_accumulator_dtype(src.dtype, "add"))
    _clear(problem, (maxima, "max"), (totals, "add"))
    _accumulate(problem, maxima, Term(terms.itself, rows), "max")
    shifted_exp = Term(terms.shifted_exp, rows, [maxima])
    if deterministic:
        _by_segments(problem, _sort(problem, False), totals, shifted_exp, "add", False)
    else:
        _accumulate(problem, totals, shifted_exp, "add")
    if function == "logsumexp":
        args = tuple(map(problem.view, (problem.per_slot(out), maxima, totals)))
        problem.launch(atomic.logsumexp_kernel, problem.slots.n_slots, args)
    else:
        normalise = terms.softmax if function == "softmax" else terms.log_softmax
        _gather(problem, out, Term(normalise, rows, [maxima, totals]))


def segment_csr(call: Call, out: Tensor, src: Tensor, indptr: Tensor, reduce: str) -> None:
    problem = Problem(call, src.dtype, src.shape, out.shape, range(1 - src.ndim, 0))
    segments = Segments(_column(call, indptr), out.shape[0], src.shape[0], None, None)
    out, term, reduce = _simplify(problem, out, src, reduce)
    _by_segments(problem, segments, problem.per_slot(out), term, reduce, in_place=False)


def scatter_term(
    call: Call, out: Tensor, index: Tensor, a: Tensor | None, b: Tensor | None, p: Tensor | None,
    dim: int, dim_size: int, name: str, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    """Reduce the term `name` of `a` and `b`, which are per row, and `p`, which is per slot."""
    like, reduce = index if a is None else a, FORMULAS[name].reduce
    problem = Problem.along(call, like.dtype, like.shape, index, dim, dim_size, out_of_range)
    term, totals = _named_term(problem, name, (a, b), (p,)), problem.per_slot(out)
    if _needs_order(out.dtype, reduce, deterministic):
        _by_segments(problem, _sort(problem, False), totals, term, reduce, False)
    else:
        _clear(problem, (totals, reduce))
        _accumulate(problem, totals, term, reduce)


def gather_term(
    call: Call, out: Tensor, index: Tensor, a: Tensor | None, b: Tensor | None,
    p: Tensor, q: Tensor | None, dim: int, length: int, name: str, out_of_range: str,
) -> None:  # fmt: skip
    """Give each row the term `name` of its `a` and `b`, and of its slot's `p` and `q`."""
    shape = axis.resized(p.shape, dim, length)
    problem = Problem.along(call, out.dtype, shape, index, dim, p.shape[dim], out_of_range)
    _gather(problem, out, _named_term(problem, name, (a, b), (p, q)))


def _named_term(
    problem: Problem, name: str,
    per_row: tuple[Tensor | None, ...], per_slot: tuple[Tensor | None, ...],
) -> Term:  # fmt: skip
    return Term(
        terms.OF_GRADIENTS[name],
        [problem.per_row(x) for x in per_row if x is not None],
        [problem.per_slot(x) for x in per_slot if x is not None],
    )


def _gather(problem: Problem, out: Tensor, term: Term) -> None:
    args = problem.view(problem.per_row(out)), problem.operands(term), problem.slots
    problem.launch(atomic.gather_kernel, problem.slots.n_rows, args, term.fn)


def _reduce(
    problem: Problem, out: Tensor, src: Tensor, reduce: str, deterministic: bool, in_place: bool
) -> None:
    if in_place and problem.slots.n_rows == 0:
        return
    out, term, reduce = _simplify(problem, out, src, reduce)
    is_sparse = in_place and _is_sparse(problem.slots, problem.cols)
    is_sparse = is_sparse and not _is_own_accumulator(out, reduce, True)
    if is_sparse or _needs_order(out.dtype, reduce, deterministic):
        segments = _sort(problem, in_place)
        _by_segments(problem, segments, problem.per_slot(out), term, reduce, in_place)
    else:
        _by_atomics(problem, out, term, reduce, in_place)


def _simplify(problem: Problem, out: Tensor, src: Tensor, reduce: str) -> tuple[Tensor, Term, str]:
    """An equal reduction that the kernels have: none subtracts, or adds unsigned integers."""
    fn, reduce = (terms.negated, "add") if reduce == "sub" else (terms.itself, reduce)
    if out.dtype == torch.bool and reduce == "add":
        reduce = "max"
    elif not out.dtype.is_signed and reduce in ("add", "mul"):
        signed = _SIGNED[out.itemsize]  # wrapping arithmetic is the same on these
        out, src = out.view(signed), src.view(signed)
    return out, Term(fn, [problem.per_row(src)]), reduce


def _needs_order(dtype: torch.dtype, reduce: str, deterministic: bool) -> bool:
    return reduce == "mul" or (
        deterministic and dtype.is_floating_point and reduce in ("add", "mean")
    )


def _is_sparse(slots: Slots, width: int) -> bool:
    """Whether `width` values for every slot would be many, and out of proportion to the rows."""
    return slots.n_slots * width > SPARSE_ELEMENTS and slots.n_slots > 64 * slots.n_rows


def _is_own_accumulator(out: Tensor, reduce: str, in_place: bool) -> bool:
    suits = reduce == "add" or (in_place and reduce != "mean")
    return suits and _accumulator_dtype(out.dtype, reduce) == out.dtype


def _accumulator_dtype(dtype: torch.dtype, reduce: str) -> torch.dtype:
    """`kernels/accumulators.py` gives the reasons."""
    if dtype.is_floating_point and reduce not in ("max", "min"):
        return dtypes.working_float(dtype)
    if reduce == "mean":
        return dtype if dtype.itemsize == 8 else torch.int64
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def _by_atomics(problem: Problem, out: Tensor, term: Term, reduce: str, in_place: bool) -> None:
    if problem.cols == 0 and reduce == "mean":  # there are only indices to check
        reduce = "add"
    result = problem.per_slot(out)
    if _is_own_accumulator(out, reduce, in_place):
        if not in_place:
            problem.call.torch_step(Tensor.zero_, [out])
        _accumulate(problem, result, term, reduce)
        return

    totals, counts = problem.scratch(_accumulator_dtype(out.dtype, reduce)), None
    atomic_op = "add" if reduce == "mean" else reduce
    # The identity of max or min marks an empty slot, unless it is also a value that may occur.
    identity_is_a_value = not out.dtype.is_floating_point and out.itemsize >= 4
    if in_place and reduce != "mean":
        views = problem.view(totals), problem.view(result)
        problem.launch_on_slots(atomic.widen_kernel, True, views, reduce)
    elif problem.cols and (reduce == "mean" or identity_is_a_value):
        counts = problem.scratch_column()
        _clear(problem, (totals, atomic_op), (counts, "add"), in_place=in_place)
        _accumulate(problem.indices_only(), counts, Term(terms.one), "add")
    else:
        _clear(problem, (totals, atomic_op))
    _accumulate(problem, totals, term, atomic_op)
    args = problem.view(result), problem.view(totals), counts and problem.view(counts)
    problem.launch_on_slots(atomic.finalize_kernel, in_place, args, reduce)


def _clear(problem: Problem, *accumulators: tuple[Matrix, str], in_place: bool = False) -> None:
    """Start accumulators, each given with its reduction, from its identity, in one launch."""
    matrices, reductions = zip(*accumulators)  # noqa: B905
    problem.call.key += reductions
    views = tuple(map(problem.view, matrices))
    problem.launch_on_slots(atomic.clear_kernel, in_place, (views, reductions))


def _accumulate(problem: Problem, totals: Matrix, term: Term, reduce: str) -> None:
    # Only float32 has vector atomics. For the others, neighbouring lanes should hold neighbouring
    # columns, so that the atomics of a warp fall in few sectors.
    slots, vector = problem.slots, VECTOR if totals[0].dtype == torch.float32 else 1
    args = problem.view(totals, vector), problem.operands(term, vector), slots
    problem.launch(atomic.accumulate_kernel, slots.n_rows, args, term.fn, reduce, vector=vector)


def _column(call: Call, x: Tensor) -> Strided:
    return call.view(x, layout.strided(x.shape, x.stride(), (), [0], ()))


def _sorted_slots(problem: Problem) -> tuple[Tensor, Tensor]:
    """The rows' slots in ascending order, and the row that each came from."""
    call, slots = problem.call, problem.slots
    n_rows, n_slots = slots.n_rows, slots.n_slots
    block, warps = configs.INDICES_ONLY["ROWS"], configs.INDICES_ONLY["num_warps"]
    checks.axis_limit("scatter", "the rows to sort for a product or a deterministic sum", n_rows)
    narrow = torch.int32 if max(n_rows, n_slots) < NARROW_LIMIT else torch.int64
    unsorted, ordered, rows = (call.empty((n_rows,), t) for t in (narrow, narrow, torch.int64))
    if n_rows:
        call.launch(segmented.slot_kernel, cdiv(n_rows, block), warps, (unsorted, slots), block)
        call.torch_step(stable_sort, [ordered, rows], [unsorted])
    return ordered, rows


def _sort(problem: Problem, in_place: bool) -> Segments:
    """A segment for each slot; in place, for each row instead unless that makes more."""
    call, n_rows, n_slots = problem.call, problem.slots.n_rows, problem.slots.n_slots
    block, warps = configs.INDICES_ONLY["ROWS"], configs.INDICES_ONLY["num_warps"]
    ordered, rows = _sorted_slots(problem)
    n_segments = min(n_rows, n_slots) if in_place else n_slots
    offsets = _column(call, call.empty((n_segments + 1,), ordered.dtype))
    call.key.append(in_place)
    segments = Segments(offsets, n_segments, n_rows, rows, ordered if in_place else None)
    args = segments, _column(call, ordered), n_slots
    call.launch(segmented.offsets_kernel, cdiv(n_segments + 1, block), warps, args, block)
    return segments


def _by_segments(
    problem: Problem, segments: Segments, out: Matrix, term: Term, reduce: str, in_place: bool
) -> None:
    chunks, vector = segments.n_rows // CHUNK.value, configs.segment_vector(problem.dtype)
    config = configure(problem.call, configs.SEGMENT, problem.dtype, segments.n_rows, problem.cols)
    partials = problem.scratch(_accumulator_dtype(out[0].dtype, reduce), chunks or 1)
    operands = problem.operands(term, vector)
    problem.launch(
        segmented.chunk_kernel, chunks, (problem.view(partials, vector), operands, segments),
        term.fn, "add" if reduce == "mean" else reduce, vector=vector, config=config,
    )  # fmt: skip
    reduced_chunks = problem.operands(Term(terms.itself, [partials]), vector)
    problem.launch(
        segmented.segment_kernel, segments.n_segments,
        (problem.view(out, vector), reduced_chunks, operands, segments),
        term.fn, reduce, in_place, vector=vector, config=config,
    )  # fmt: skip
