"""Sorting rows by their slots, and the launches that reduce sorted rows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tkernels.ops.scatter import configs
from tkernels.ops.scatter.kernels import segmented
from tkernels.ops.scatter.kernels.slots import Slots
from tkernels.ops.scatter.kernels.stages import SPAN, Segments, Stage
from tkernels.ops.scatter.problem import Matrix, ScatterProblem, Term, column
from tkernels.runtime import checks
from tkernels.runtime.arguments import const
from tkernels.runtime.call import Call, stable_sort
from tkernels.runtime.layout import NARROW_LIMIT, Strided, cdiv
from tkernels.tuning import Config, configure

_BLOCK, _WARPS = configs.INDICES_ONLY["ROWS"], configs.INDICES_ONLY["num_warps"]

State = Sequence[tuple[torch.dtype, int]]
"""For each tensor of a walk's state, its dtype and the values in one row of the tile."""


def sort_slots(call: Call, slots: Slots, order: Tensor | None = None) -> tuple[Tensor, ...]:
    """The rows' slots as they come and in ascending order, and the row that each came from."""
    n_rows = slots.n_rows
    checks.axis_limit("scatter", "the rows to sort for a product or a deterministic sum", n_rows)
    narrow = torch.int32 if max(n_rows, slots.n_slots) < NARROW_LIMIT else torch.int64
    unsorted, ascending = call.empty((n_rows,), narrow), call.empty((n_rows,), narrow)
    order = call.empty((n_rows,), torch.int64) if order is None else order
    if n_rows:
        call.launch(segmented.slot_kernel, cdiv(n_rows, _BLOCK), _WARPS, (unsorted, slots), _BLOCK)
        call.torch_step(stable_sort, [ascending, order], [unsorted])
    return unsorted, ascending, order


def find_offsets(call: Call, segments: Segments, ascending: Tensor, n_slots: int) -> None:
    args, programs = (segments, column(call, ascending), n_slots), segments.n_segments // _BLOCK + 1
    call.launch(segmented.offsets_kernel, programs, _WARPS, args, _BLOCK)


def sort_into(call: Call, slots: Slots, order: Tensor, offsets: Tensor) -> Tensor:
    """Fill the `order` and `offsets` of a SortedIndex. It returns each row's slot."""
    unsorted, ascending, _ = sort_slots(call, slots, order)
    segments = Segments(column(call, offsets), slots.n_slots, slots.n_rows, None, None, False)
    find_offsets(call, segments, ascending, slots.n_slots)
    return unsorted


def sort(call: Call, slots: Slots, in_place: bool = False) -> Segments:
    """The segments of rows that come unsorted: usually one for each slot.

    An in-place call with fewer rows than slots has one for each row, most of them empty, so that
    its work follows its rows.
    """
    n_rows, n_slots = slots.n_rows, slots.n_slots
    _, ascending, order = sort_slots(call, slots)
    n_segments = min(n_rows, n_slots) if in_place else n_slots
    offsets = column(call, call.empty((n_segments + 1,), ascending.dtype))
    call.key.append(in_place)
    slot_ptr = ascending if in_place else None
    segments = Segments(offsets, n_segments, n_rows, column(call, order), slot_ptr, False)
    find_offsets(call, segments, ascending, n_slots)
    return segments


def stages(
    call: Call,
    segments: Segments,
    sources: Slots | None,
    state: State,
    n_groups: int,
    lanes: int,
    chunk_size: int = configs.CHUNK_SIZE,
) -> Iterator[Stage]:
    """The launches of one reduction, which `kernels/stages.py` describes, with their scratch.

    The middle stage, "spans", pays only for huge segments and costs a launch. So only a SortedIndex
    has it: that is how a graph's hubs come.
    """
    has_spans = segments.is_given and segments.order is not None
    chunks = segments.n_rows // chunk_size
    spans = chunks // SPAN.value if has_spans else 0
    records = (chunks + spans) * n_groups or 1
    partials = tuple([call.empty((records, width), dtype) for dtype, width in state])
    counts = None if sources is None else call.empty((records,), torch.int32)
    constants = const(lanes), const(chunk_size), has_spans
    for name, n_jobs in (("chunks", chunks), ("spans", spans), ("segments", segments.n_segments)):
        call.key += name, constants
        yield Stage(n_jobs, n_groups, partials, counts, segments, sources, *constants, name)


def if_last(stage: Stage, results: Sequence[Strided | None]) -> Sequence[Strided | None]:
    """An earlier stage writes only partial results, so it is given None for each of these."""
    return results if stage.name == "segments" else [None] * len(results)


def _tile_stages(
    problem: ScatterProblem, config: Config, segments: Segments, sources: Slots | None, state: State
) -> Iterator[Stage]:
    n_tiles = cdiv(problem.cols, config["COLS"]) or 1
    lanes = configs.segment_lanes(config, problem.dtype, problem.cols)
    return stages(problem.call, segments, sources, state, n_tiles, lanes)


def reduce(
    problem: ScatterProblem,
    segments: Segments,
    out: Matrix,
    term: Term,
    reduction: str,
    role: str,
    counts: Tensor | None = None,
) -> None:
    """`role` is that of `out` in `segment_kernel`. A mean may leave its `counts`."""
    call, sources = problem.call, term.edges and term.edges.sources
    space = configs.EDGE_SEGMENT if sources else configs.SEGMENT
    config = configure(call, space, problem.dtype, segments.n_rows, problem.cols)
    vector = configs.segment_vector(problem.dtype)
    state = [(configs.accumulator_dtype(out[0].dtype, reduction), config["COLS"])]
    results = problem.view(out, vector), None if counts is None else column(call, counts)
    operands = problem.operands(term, vector)
    constants = term.fn, reduction, role, configs.rows_in_flight(config, problem.dtype)
    for stage in _tile_stages(problem, config, segments, sources, state):
        problem.launch(
            segmented.segment_kernel,
            stage.n_jobs,
            (*if_last(stage, results), operands, stage),
            *constants,
            vector=vector,
            config=config,
        )


def sum_exponentials(
    problem: ScatterProblem, segments: Segments, maxima: Matrix, totals: Matrix, src: Matrix
) -> None:
    config = configure(problem.call, configs.SEGMENT, problem.dtype, segments.n_rows, problem.cols)
    config, vector = configs.for_exponentials(config), configs.segment_vector(problem.dtype)
    state = [(totals[0].dtype, config["COLS"])] * 2
    *results, logits = [problem.view(matrix, vector) for matrix in (maxima, totals, src)]
    for stage in _tile_stages(problem, config, segments, None, state):
        args = *if_last(stage, results), logits, stage
        problem.launch(
            segmented.exponentials_kernel, stage.n_jobs, args, vector=vector, config=config
        )
