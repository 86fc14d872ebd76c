"""The launches of the matching operators: at most three, with scratch for rows plus columns."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from tkernels import tuning
from tkernels.ops.matching import kernels, problems, spaces
from tkernels.ops.matching.bidding import MAX_CHUNKS, Candidates, Floor
from tkernels.ops.matching.kernels import Forcing
from tkernels.ops.matching.problems import Problems, Scores
from tkernels.runtime import dtypes
from tkernels.runtime.layout import Strided, cdiv, divisor, matrix, multiple
from tkernels.runtime.plan import Const, Multiple, Operand, Plan, Scalar


@dataclass(frozen=True)
class Batch:
    """A batch of problems, with the search spaces that suit its kind of scores."""

    scores: Scores
    dtype: torch.dtype
    shape: tuple[int, ...]  # [..., R, C]
    offsets: Operand | None
    row_mask: Operand | None
    col_mask: Operand | None
    bidding: tuning.Space = spaces.BIDDING
    assign: tuning.Space = spaces.ASSIGN

    @property
    def axes(self) -> tuple[int, ...]:
        return self.shape[:-2] if self.offsets is None else (self.offsets.numel - 1,)

    @property
    def count(self) -> int:
        return math.prod(self.axes)

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def all_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def problems(self) -> Problems:
        return Problems(
            self.count,
            self.rows,
            multiple(self.cols, 16 // self.dtype.itemsize),
            None if self.offsets is None else matrix(self.offsets.unsqueeze(0)),
            self._mask(self.row_mask, self.rows),
            self._mask(self.col_mask, self.cols),
        )

    def _mask(self, mask: Operand | None, length: int) -> Strided | None:
        return None if mask is None else matrix(mask.expand((*self.axes, length)).unsqueeze(-2))


def stored(score: Operand, offsets: Any, row_mask: Any, col_mask: Any) -> Batch:
    """The batch whose scores are a matrix in memory."""
    source = matrix(score, score.vector)
    scores = Scores(source, Const(problems.matrix_columns), Const(problems.matrix_scores))
    return Batch(scores, score.dtype, score.shape, offsets, row_mask, col_mask)


def bipartite_match(plan: Plan, *arguments: Any) -> None:
    *tensors, min_score = arguments
    batch = stored(*tensors)
    if batch.count == 0:
        return
    floor = Floor(min_score.to(dtypes.working_float(batch.dtype)), Const(False))
    config = _bidding_config(plan, batch)
    holders = _bid(plan, batch, floor, config, row_to_col=plan.results[0])
    col_tiles = cdiv(batch.cols, config["BLOCK"])
    plan.launch(
        kernels.collect_kernel,
        batch.count * col_tiles,
        *plan.results,
        batch.scores,
        batch.problems,
        holders,
        divisor(col_tiles),
        config["BLOCK"],
        num_warps=config["num_warps"],
    )


def argmax_match(plan: Plan, *arguments: Any) -> None:
    assign(plan, stored(*arguments[:4]), *arguments[4:])


def assign(
    plan: Plan, batch: Batch, high: Scalar, low: Scalar, force_above: Scalar, force: str
) -> None:
    if batch.count * batch.cols == 0:
        return
    dtype = dtypes.working_float(batch.dtype)
    floor = Floor(force_above.to(dtype), Const(True))
    forcing = Forcing(Const(force), None, None, None)
    if force == "bipartite":
        forcing = forcing._replace(
            holder_ptr=_bid(plan, batch, floor, _bidding_config(plan, batch))
        )
    elif force != "none":
        candidates = _scan(plan, batch, floor, _bidding_config(plan, batch), holders=None)
        row_best = (
            plan.scratch([batch.all_rows], dtype),
            plan.scratch([batch.all_rows], torch.int32),
        )
        plan.launch(kernels.row_best_kernel, batch.all_rows, *row_best, candidates, num_warps=1)
        forcing = Forcing(Const(force), *row_best, None)

    rows_each = batch.all_rows // batch.count
    config = tuning.choose(plan, batch.assign, batch.dtype, rows=rows_each, cols=batch.cols)
    col_tiles = cdiv(batch.cols, config["COLS"])
    plan.launch(
        kernels.assign_kernel,
        batch.count * col_tiles,
        *plan.results,
        batch.scores,
        batch.problems,
        high.to(dtype),
        low.to(dtype),
        forcing,
        divisor(col_tiles),
        **{"ROWS": 1, **config},
    )


def _bidding_config(plan: Plan, batch: Batch) -> tuning.Config:
    return tuning.choose(plan, batch.bidding, batch.dtype, rows=batch.all_rows, cols=batch.cols)


def _scan(
    plan: Plan, batch: Batch, floor: Floor, config: tuning.Config, holders: Operand | None
) -> Candidates:
    block, rows = config["BLOCK"], config.get("ROWS", 1)
    chunk_cols = block * max(cdiv(batch.cols, block * MAX_CHUNKS.value), 1)
    chunks = cdiv(batch.cols, chunk_cols)
    candidates = Candidates(
        plan.scratch([batch.all_rows, chunks], floor.value.dtype),
        plan.scratch([batch.all_rows, chunks], torch.int32),
        divisor(chunks)._replace(value=chunks),  # 0 if there are no columns
        Multiple(chunk_cols, block),
    )
    groups_each = cdiv(batch.rows, rows)
    scans = math.prod(batch.shape[:-2]) * groups_each * chunks
    plan.launch(
        kernels.scan_kernel,
        scans + (0 if holders is None else cdiv(holders.numel, block)),
        batch.scores,
        batch.problems,
        floor,
        candidates,
        holders,
        scans,
        divisor(groups_each),
        **{"ROWS": rows, **config},
    )
    return candidates


def _bid(
    plan: Plan, batch: Batch, floor: Floor, config: tuning.Config, row_to_col: Operand | None = None
) -> Operand:
    """Returns each column's holder."""
    holders = plan.scratch([batch.count, batch.cols], torch.int32)
    candidates = _scan(plan, batch, floor, config, holders)
    plan.launch(
        kernels.bid_kernel,
        batch.all_rows,
        batch.scores,
        batch.problems,
        floor,
        candidates,
        holders,
        row_to_col,
        divisor(batch.rows),
        config["BLOCK"],
        num_warps=config["num_warps"],
    )
    return holders
