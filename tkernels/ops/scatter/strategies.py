"""The ways to reduce a term into slots: by atomics, or by an owner for each slot."""

import functools

import torch
from torch import Tensor

from tkernels.ops.scatter import kernels, owner_kernels, spaces, terms
from tkernels.ops.scatter.owner_kernels import CHUNK, Segments
from tkernels.ops.scatter.problem import VECTOR, Problem, Term
from tkernels.runtime import checks, dtypes
from tkernels.runtime.layout import Strided, cdiv, strided
from tkernels.runtime.plan import NARROW_LIMIT, Const, Operand

SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def accumulated_as(dtype: torch.dtype, reduce: str) -> torch.dtype:
    if reduce in ("max", "min"):
        return SIGNED[max(dtype.itemsize, 4)]
    if dtype.is_floating_point:
        return dtypes.working_float(dtype)
    if reduce == "mean":
        return dtype if dtype.itemsize == 8 else torch.int64
    return SIGNED[max(dtype.itemsize, 4)]


def needs_owners(dtype: torch.dtype, reduce: str, deterministic: bool) -> bool:
    order_matters = dtype.is_floating_point and reduce in ("add", "mean")
    return reduce == "mul" or (deterministic and order_matters)


def clear(problem: Problem, *targets: tuple[Strided, str], in_place: bool = False) -> None:
    """Start several accumulators, each given with its reduction, in one launch."""
    views, reductions = zip(*targets, strict=True)
    constants = tuple(Const(reduce) for reduce in reductions)
    problem.launch_on_slots(kernels.clear_kernel, in_place, views, constants)


def accumulate(problem: Problem, totals: Strided, term: Term, reduce: str) -> None:
    # Only float32 has vector atomics. For the others, neighbouring lanes should hold neighbouring
    # columns, so that the atomics of a warp fall in few sectors.
    slots, vector = problem.slots, VECTOR if totals.ptr.dtype == torch.float32 else 1
    problem.launch(
        kernels.accumulate_kernel, slots.n_rows, totals, term.operands, slots,
        vector=vector, TERM=term.fn, REDUCE=reduce,
    )  # fmt: skip


def spread(problem: Problem, out: Operand, term: Term) -> None:
    slots = problem.slots
    problem.launch(
        kernels.spread_kernel, slots.n_rows, problem.rows(out), term.operands, slots, TERM=term.fn
    )


def by_atomics(problem: Problem, out: Operand, term: Term, reduce: str, in_place: bool) -> None:
    if problem.cols == 0:  # there are only indices to check
        reduce = "add" if reduce == "mean" else reduce
    wide = accumulated_as(out.dtype, reduce)
    if wide == out.dtype and (reduce == "add" or (in_place and reduce != "mean")):
        if not in_place:
            problem.plan.call(Tensor.zero_, [out])
        accumulate(problem, problem.table(out), term, reduce)
        return

    totals, counts = problem.scratch(wide), None
    operation = "add" if reduce == "mean" else reduce
    every_key_is_a_value = not out.dtype.is_floating_point and out.dtype.itemsize >= 4
    if in_place and reduce != "mean":
        data = problem.table(out)
        problem.launch_on_slots(kernels.widen_kernel, True, totals, data, REDUCE=reduce)
    elif problem.cols and (reduce == "mean" or every_key_is_a_value):
        counts = problem.scratch_column()
        clear(problem, (totals, operation), (counts, "add"), in_place=in_place)
        accumulate(problem.indices_only(), counts, Term.of(terms.one), "add")
    else:
        clear(problem, (totals, operation))
    accumulate(problem, totals, term, operation)
    problem.launch_on_slots(
        kernels.conclude_kernel, in_place, problem.table(out), totals, counts, REDUCE=reduce
    )


def last_wins(problem: Problem, data: Operand, updates: Operand) -> None:
    slots, bits = problem.slots, SIGNED[data.dtype.itemsize]
    winners, indices = problem.scratch_column(), problem.indices_only()
    clear(indices, (winners, "max"), in_place=True)
    accumulate(indices, winners, Term.of(terms.place), "max")
    views = problem.table(data.view(bits)), problem.rows(updates.view(bits))
    problem.launch(kernels.copy_kernel, slots.n_rows, *views, winners, slots)


def _stable_sort(slots: Tensor, rows: Tensor, unsorted: Tensor) -> None:
    torch.sort(unsorted, stable=True, out=(slots, rows))


def sort_into_segments(problem: Problem, in_place: bool) -> Segments:
    """A segment for each slot; in place, for each row instead unless that makes more."""
    plan, slots, block = problem.plan, problem.slots, spaces.ROW_BLOCK
    n_rows, n_slots = slots.n_rows, slots.n_slots
    checks.axis_limit("scatter", "the rows to sort for a product or a deterministic sum", n_rows)
    narrow = torch.int32 if max(n_rows, n_slots) < NARROW_LIMIT else torch.int64
    unsorted, ordered, rows = (plan.scratch([n_rows], t) for t in (narrow, narrow, torch.int64))
    if n_rows:
        programs = cdiv(n_rows, block["ROWS"])
        plan.launch(owner_kernels.slot_kernel, programs, unsorted, slots, **block)
        plan.call(_stable_sort, [ordered, rows], [unsorted])

    n_segments = min(n_rows, n_slots) if in_place else n_slots
    offsets = strided(plan.scratch([n_segments + 1], narrow), rows=[0])
    segments = Segments(offsets, n_segments, n_rows, rows, ordered if in_place else None)
    plan.launch(
        owner_kernels.offsets_kernel, cdiv(n_segments + 1, block["ROWS"]),
        segments, strided(ordered, rows=[0]), n_slots, **block,
    )  # fmt: skip
    return segments


def by_owners(
    problem: Problem, segments: Segments, out: Strided, term: Term, reduce: str, in_place: bool
) -> None:
    chunks = segments.n_rows // CHUNK.value
    partials = problem.scratch(accumulated_as(out.ptr.dtype, reduce), max(chunks, 1))
    launch = functools.partial(
        problem.launch,
        config=problem.choose(spaces.OWNER, segments.n_rows),
        vector=spaces.owner_vector(problem.dtype),
        TERM=term.fn,
    )
    launch(
        owner_kernels.partial_kernel, chunks, partials, term.operands, segments,
        REDUCE="add" if reduce == "mean" else reduce,
    )  # fmt: skip
    launch(
        owner_kernels.owner_kernel, segments.n_segments,
        out, Term.of(terms.itself, [partials]).operands, term.operands, segments,
        REDUCE=reduce, IN_PLACE=in_place,
    )  # fmt: skip
