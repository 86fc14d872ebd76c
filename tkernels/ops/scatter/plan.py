"""Chooses each scatter's terms and strategy from its reduction and dtype."""

from typing import Any

import torch
from torch import Tensor

from tkernels.ops.scatter import axis, kernels, strategies, terms
from tkernels.ops.scatter.formulas import FORMULAS
from tkernels.ops.scatter.owner_kernels import Segments
from tkernels.ops.scatter.problem import Problem, Term
from tkernels.ops.scatter.strategies import accumulate, clear
from tkernels.runtime.layout import Strided, strided
from tkernels.runtime.plan import Operand, Plan


def _simplify(
    problem: Problem, out: Operand, src: Operand, reduce: str
) -> tuple[Operand, Term, str]:
    """An equal reduction that the kernels have: none subtracts, or adds unsigned integers."""
    fn, reduce = (terms.negated, "add") if reduce == "sub" else (terms.itself, reduce)
    if out.dtype == torch.bool and reduce == "add":
        reduce = "max"
    elif not out.dtype.is_floating_point and reduce in ("add", "mul"):
        signed = strategies.SIGNED[out.dtype.itemsize]  # wrapping arithmetic is the same on these
        out, src = out.view(signed), src.view(signed)
    return out, Term.of(fn, [problem.rows(src)]), reduce


def _by_sorting(problem: Problem, out: Strided, term: Term, reduce: str, in_place: bool) -> None:
    segments = strategies.sort_into_segments(problem, in_place)
    strategies.by_owners(problem, segments, out, term, reduce, in_place)


def _reduce(
    problem: Problem, out: Operand, src: Operand, reduce: str, deterministic: bool, in_place: bool
) -> None:
    if in_place and problem.slots.n_rows == 0:
        return
    out, term, reduce = _simplify(problem, out, src, reduce)
    if strategies.needs_owners(out.dtype, reduce, deterministic):
        _by_sorting(problem, problem.table(out), term, reduce, in_place)
    else:
        strategies.by_atomics(problem, out, term, reduce, in_place)


def scatter_nd(
    plan: Plan, data: Operand, indices: Operand, updates: Operand,
    reduce: str, zero_init: bool, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    (out,) = plan.results
    if not zero_init:
        plan.call(Tensor.copy_, [out], [data])
    scatter_nd_(plan, out, indices, updates, reduce, zero_init, out_of_range, deterministic)


def scatter_nd_(
    plan: Plan, data: Operand, indices: Operand, updates: Operand,
    reduce: str, zero_init: bool, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    if zero_init:
        plan.call(Tensor.zero_, [data])
    problem = Problem.by_coordinates(plan, data, indices, updates, out_of_range)
    if reduce == "update":
        strategies.last_wins(problem, data, updates)
    else:
        _reduce(problem, data, updates, reduce, deterministic, in_place=True)


def scatter(
    plan: Plan, src: Operand, index: Operand, dim: int, dim_size: int,
    reduce: str, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    problem = Problem.along(plan, src.dtype, src.shape, index, dim, dim_size, out_of_range)
    _reduce(problem, plan.results[0], src, reduce, deterministic, in_place=False)


def scatter_into(
    plan: Plan, into: Operand, src: Operand, index: Operand, dim: int,
    reduce: str, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    problem = Problem.along(plan, src.dtype, src.shape, index, dim, into.shape[dim], out_of_range)
    _reduce(problem, into, src, reduce, deterministic, in_place=True)


def scatter_arg(
    plan: Plan, src: Operand, index: Operand, dim: int, dim_size: int,
    reduce: str, out_of_range: str,
) -> None:  # fmt: skip
    problem = Problem.along(plan, src.dtype, src.shape, index, dim, dim_size, out_of_range)
    rows, winners, keys = [problem.rows(src)], problem.scratch(torch.int64), None
    if src.dtype.itemsize < 8:
        clear(problem, (winners, "min"))
        rank = terms.rank_for_max if reduce == "max" else terms.rank_for_min
        accumulate(problem, winners, Term.of(rank, rows), "min")
    else:
        keys = problem.scratch(torch.int64)
        clear(problem, (winners, "min"), (keys, reduce))
        accumulate(problem, keys, Term.of(terms.itself, rows), reduce)
        accumulate(problem, winners, Term.of(terms.tag_if_tied, rows, [keys]), "min")
    problem.launch(
        kernels.unpack_kernel, problem.slots.n_slots, *map(problem.table, plan.results),
        keys, winners, src.shape[dim], REDUCE=reduce,
    )  # fmt: skip


def scatter_exp(
    plan: Plan, src: Operand, index: Operand, dim: int, dim_size: int,
    form: str, deterministic: bool,
) -> None:  # fmt: skip
    problem = Problem.along(plan, src.dtype, src.shape, index, dim, dim_size, "error")
    (out,), rows = plan.results, [problem.rows(src)]
    peaks, totals = (
        problem.scratch(strategies.accumulated_as(src.dtype, reduce)) for reduce in ("max", "add")
    )
    clear(problem, (peaks, "max"), (totals, "add"))
    accumulate(problem, peaks, Term.of(terms.itself, rows), "max")
    weight = Term.of(terms.weight, rows, [peaks])
    if deterministic:
        _by_sorting(problem, totals, weight, "add", in_place=False)
    else:
        accumulate(problem, totals, weight, "add")
    if form == "logsumexp":
        n_slots = problem.slots.n_slots
        problem.launch(kernels.logsumexp_kernel, n_slots, problem.table(out), peaks, totals)
    else:
        strategies.spread(problem, out, Term.of(getattr(terms, form), rows, [peaks, totals]))


def segment_csr(plan: Plan, src: Operand, indptr: Operand, reduce: str) -> None:
    (out,) = plan.results
    problem = Problem(plan, src.dtype, src.shape, out.shape, range(1 - src.ndim, 0))
    segments = Segments(strided(indptr, rows=[0]), out.shape[0], src.shape[0], None, None)
    out, term, reduce = _simplify(problem, out, src, reduce)
    strategies.by_owners(problem, segments, problem.table(out), term, reduce, in_place=False)


def _term(problem: Problem, name: str, rows: tuple[Any, ...], tables: tuple[Any, ...]) -> Term:
    return Term.of(
        getattr(terms, name),
        [problem.rows(each) for each in rows if each is not None],
        [problem.table(each) for each in tables if each is not None],
    )


def tally(
    plan: Plan, index: Operand, a: Operand | None, b: Operand | None, table: Operand | None,
    dim: int, dim_size: int, name: str, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    (out,), like, reduce = plan.results, a or index, FORMULAS[name].reduce
    problem = Problem.along(plan, like.dtype, like.shape, index, dim, dim_size, out_of_range)
    term, totals = _term(problem, name, (a, b), (table,)), problem.table(out)
    if strategies.needs_owners(out.dtype, reduce, deterministic):
        _by_sorting(problem, totals, term, reduce, in_place=False)
    else:
        clear(problem, (totals, reduce))
        accumulate(problem, totals, term, reduce)


def spread(
    plan: Plan, index: Operand, a: Operand | None, b: Operand | None, p: Operand, q: Operand | None,
    dim: int, length: int, name: str, out_of_range: str,
) -> None:  # fmt: skip
    (out,), shape = plan.results, axis.resized(p.shape, dim, length)
    problem = Problem.along(plan, out.dtype, shape, index, dim, p.shape[dim], out_of_range)
    strategies.spread(problem, out, _term(problem, name, (a, b), (p, q)))
