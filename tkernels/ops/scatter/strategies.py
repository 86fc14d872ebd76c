"""How a term of the rows is reduced into their slots.

By atomics, unless there is no such atomic (products), the order matters (deterministic sums), or a
few rows would need scratch for a huge target. Then the rows are sorted by slot, and each segment is
reduced in order. So it is too if they come sorted.
"""

import torch
from torch import Tensor

from tkernels.ops.scatter import configs, segments
from tkernels.ops.scatter.configs import accumulator_dtype
from tkernels.ops.scatter.kernels import atomic, edges, terms
from tkernels.ops.scatter.kernels.slots import Slots
from tkernels.ops.scatter.problem import VECTOR, EdgeOperands, Matrix, ScatterProblem, Term

SPARSE_ELEMENTS = 2**24
"""Up to this many accumulators, it is not worth a sort to spare an in-place call its scratch."""

SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


def simplify(out: Tensor, src: Tensor, reduce: str) -> tuple[Tensor, Tensor, str]:
    """An equal reduction that the kernels have: none adds bools or unsigned integers."""
    if out.dtype == torch.bool and reduce == "add":
        return out, src, "max"
    if not out.dtype.is_signed and reduce in ("add", "mul"):
        signed = SIGNED[out.itemsize]  # wrapping arithmetic is the same on these
        return out.view(signed), src.view(signed), reduce
    return out, src, reduce


def reduce_term(
    problem: ScatterProblem,
    out: Tensor,
    term: Term,
    reduce: str,
    deterministic: bool,
    in_place: bool = False,
    counts: Tensor | None = None,
) -> None:
    """A mean leaves the number of rows in each slot in `counts`, if that is given."""
    if in_place and problem.slots.n_rows == 0:
        return
    would_waste_scratch = in_place and is_sparse(problem.slots, problem.cols)
    would_waste_scratch = would_waste_scratch and not _is_own_accumulator(out, reduce, in_place)
    if problem.segments or would_waste_scratch or needs_order(out.dtype, reduce, deterministic):
        in_order = problem.segments or segments.sort(problem.call, problem.slots, in_place)
        role = "target" if in_place else "result"
        segments.reduce(problem, in_order, problem.per_slot(out), term, reduce, role, counts)
    else:
        problem.tune_as(sum_or_max(out.dtype, reduce), accumulator_dtype(out.dtype, reduce))
        _by_atomics(problem, out, term, reduce, in_place, counts)


def start_totals(problem: ScatterProblem, *accumulators: tuple[Matrix, str]) -> None:
    """Before `total`, for all its accumulators at once."""
    if problem.segments is None:
        clear(problem, *accumulators)


def total(problem: ScatterProblem, totals: Matrix, term: Term, reduce: str) -> None:
    """Reduce into accumulators that a later kernel will read."""
    if problem.segments is None:
        accumulate(problem, totals, term, reduce)
    else:
        segments.reduce(problem, problem.segments, totals, term, reduce, "totals")


def needs_order(dtype: torch.dtype, reduce: str, deterministic: bool) -> bool:
    return reduce == "mul" or (
        deterministic and dtype.is_floating_point and reduce in ("add", "mean")
    )


def sum_or_max(dtype: torch.dtype, reduce: str) -> str:
    """What a reduction is tuned as. Bools are added by a maximum."""
    return "max" if reduce in ("max", "min") or dtype is torch.bool else "sum"


def is_sparse(slots: Slots, width: int) -> bool:
    """Whether `width` values for every slot would be many, and out of proportion to the rows."""
    return slots.n_slots * width > SPARSE_ELEMENTS and slots.n_slots > 64 * slots.n_rows


def _is_own_accumulator(out: Tensor, reduce: str, in_place: bool) -> bool:
    suits = reduce == "add" or (in_place and reduce != "mean")
    return suits and accumulator_dtype(out.dtype, reduce) == out.dtype


def _by_atomics(
    problem: ScatterProblem,
    out: Tensor,
    term: Term,
    reduce: str,
    in_place: bool,
    counts_out: Tensor | None,
) -> None:
    if problem.cols == 0 and reduce == "mean":  # there are only indices to check
        reduce = "add"
        if counts_out is not None:
            problem.call.torch_step(Tensor.zero_, [counts_out])
    result = problem.per_slot(out)
    if _is_own_accumulator(out, reduce, in_place):
        if not in_place:
            problem.call.torch_step(Tensor.zero_, [out])
        accumulate(problem, result, term, reduce)
        return

    dtype, counts = accumulator_dtype(out.dtype, reduce), None
    if not in_place and dtype.itemsize == out.itemsize:  # each result replaces its accumulator
        totals = result if dtype == out.dtype else problem.per_slot(out.view(dtype))
    else:
        totals = problem.scratch(dtype)
    atomic_op = "add" if reduce == "mean" else reduce
    # The identity of max or min marks an empty slot, unless it is also a value that may occur.
    identity_is_a_value = not out.dtype.is_floating_point and out.itemsize >= 4
    if in_place and reduce != "mean":
        views = problem.view(totals), problem.view(result)
        problem.launch_on_slots(atomic.widen_kernel, in_place, views, reduce)
    elif problem.cols and (reduce == "mean" or identity_is_a_value):
        counts = problem.scratch_column() if counts_out is None else (counts_out, None)
        clear(problem, (totals, atomic_op), (counts, "add"), in_place=in_place)
        one = Term(terms.one)
        if term.edges:
            one = Term(edges.one, edges=EdgeOperands(term.edges.sources))
        accumulate(problem.indices_only(), counts, one, "add")
    else:
        clear(problem, (totals, atomic_op))
    accumulate(problem, totals, term, atomic_op)
    args = problem.view(result), problem.view(totals), counts and problem.view(counts)
    problem.launch_on_slots(atomic.finalize_kernel, in_place, args, reduce)


def clear(
    problem: ScatterProblem, *accumulators: tuple[Matrix, str], in_place: bool = False
) -> None:
    """Start accumulators, each given with its reduction, from its identity, in one launch."""
    matrices, reductions = zip(*accumulators)  # noqa: B905
    problem.call.key += reductions
    views = tuple(map(problem.view, matrices))
    problem.launch_on_slots(atomic.clear_kernel, in_place, (views, reductions))


def accumulate(problem: ScatterProblem, totals: Matrix, term: Term, reduce: str) -> None:
    # Only float32 has vector atomics. For the others, neighbouring lanes should hold neighbouring
    # columns, so that the atomics of a warp fall in few sectors.
    slots, vector = problem.slots, VECTOR if totals[0].dtype == torch.float32 else 1
    args = problem.view(totals, vector), problem.operands(term, vector), slots
    config, has_vectors = problem.config, vector > 1 and problem.cols % vector == 0
    blocks = config["ROWS"], config["COLS"], config["num_warps"]
    tile = configs.atomics(*blocks, has_vectors, term.wide_operands(len(problem.row_shape)))
    problem.launch(
        atomic.accumulate_kernel,
        slots.n_rows,
        args,
        term.fn,
        reduce,
        tile.depth,
        tile.lanes,
        vector=vector,
        config={"ROWS": tile.height, "COLS": config["COLS"], "num_warps": tile.warps},
        has_atomics=True,
    )
