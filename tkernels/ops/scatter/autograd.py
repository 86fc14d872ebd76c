"""Backward for every scatter, from two operators that store no temporary as large as the rows.

A *term* is one of the elementwise formulas in `formulas.py`. `scatter_term` reduces a term into the
slots, and `gather_term` gives each row a term of its slot. What lies between them has the size of
the slots, and is left to torch. With the term "itself" each is the other's gradient, so when
backward is itself differentiated the other terms run as torch formulas.

Exported programs know the two as `scatter_tally` and `scatter_spread`.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.ops.scatter import axis, batching, checks, offsets, reference
from tkernels.ops.scatter.formulas import FORMULAS, tied
from tkernels.runtime import dtypes
from tkernels.runtime.autograd import Gradient, first_gradients
from tkernels.runtime.host import beside
from tkernels.runtime.operator import Operator

_Gradients = tuple[Tensor | None, ...]
_READS_VALUES = ("mul", "max", "min")


def launches() -> ModuleType:
    from tkernels.ops.scatter import launch  # which imports Triton

    return launch


def size_functions() -> ModuleType:
    from tkernels.ops.scatter import dense

    return dense


def _pair(operands: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    return (*operands, None, None)[:2]


class _Index(NamedTuple):
    """An index, with all else that says how rows went to slots."""

    slot: Tensor
    dim: int
    length: int
    dim_size: int
    out_of_range: str
    deterministic: bool
    order: Tensor | None = None  # these two are a SortedIndex's
    offsets: Tensor | None = None

    def scatter(
        self, name: str, rows: Sequence[Tensor] = (), of_slots: Tensor | None = None
    ) -> Tensor:
        """In float32 or wider; an integer term in int32. Without `rows`, in the index's shape."""
        per_slot = [] if of_slots is None else [of_slots]
        if torch.is_grad_enabled() and FORMULAS[name].integer:
            rows, of_slots = (
                [x.detach() for x in rows],
                None if of_slots is None else of_slots.detach(),
            )
        elif torch.is_grad_enabled():
            name, rows, of_slots = "itself", [self._formula(name, rows, per_slot)], None
        options = name, *self[4:]
        return _SCATTER_TERM(self.slot, *_pair(rows), of_slots, self.dim, self.dim_size, *options)

    def gather(self, name: str, rows: Sequence[Tensor], *per_slot: Tensor) -> Tensor:
        """In the dtype of the first operand."""
        if torch.is_grad_enabled() and name != "itself":
            return self._formula(name, rows, per_slot).to((*rows, *per_slot)[0].dtype)
        operands = (*_pair(rows), *_pair(per_slot))
        return _GATHER_TERM(self.slot, *operands, self.dim, self.length, name, *self[4:])

    def _formula(self, name: str, rows: Sequence[Tensor], per_slot: Sequence[Tensor]) -> Tensor:
        if rows and self.out_of_range == "skip":  # every formula gives 0 for zeros
            slot = axis.aligned(self.slot, rows[0].dim(), self.dim)
            rows = [x.masked_fill((slot < 0) | (slot >= self.dim_size), 0) for x in rows]
        operands = [*rows, *(self.gather("itself", (), x.expand_as(per_slot[0])) for x in per_slot)]
        if FORMULAS[name].positioned:
            position = torch.arange(self.length, device=self.slot.device)
            operands.insert(0, axis.aligned(position, operands[0].dim(), self.dim))
        return FORMULAS[name](*operands)

    def counts(self, rank: int) -> Tensor:
        """The rows in each slot, in a shape that broadcasts to the slots'."""
        if self.offsets is not None:
            return axis.aligned(self.offsets.diff(), rank, self.dim)
        index = axis.aligned(self.slot, rank, self.dim)
        index = index.expand(axis.resized(index.shape, self.dim, self.length))
        return self._replace(slot=index).scatter("one")


def _save(ctx: Any, route: _Index, *tensors: Tensor) -> None:
    ctx.route = tuple(route[1:-2])
    ctx.save_for_backward(route.slot, route.order, route.offsets, *tensors)


def _load(ctx: Any) -> tuple[_Index, list[Tensor]]:
    index, order, offsets, *tensors = ctx.saved_tensors
    return _Index(index, *ctx.route, order, offsets), tensors  # type: ignore[call-arg]


def _scatter_term_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    index, a, _, _, dim, dim_size, _, *options = inputs
    _save(ctx, _Index(index, dim, (index if a is None else a).shape[dim], dim_size, *options))


def _scatter_term_backward(ctx: Any, grad: Tensor) -> _Gradients:
    return first_gradients(ctx, None, _load(ctx)[0].gather("itself", (), grad))


def _gather_term_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    index, _, _, of_slots, _, dim, length, _, *options = inputs
    _save(ctx, _Index(index, dim, length, of_slots.shape[dim], *options))


def _gather_term_backward(ctx: Any, grad: Tensor) -> _Gradients:
    return first_gradients(ctx, None, None, None, _load(ctx)[0].scatter("itself", [grad]))


SORTING = "Tensor? order=None, Tensor? offsets=None"
_SCATTER_TERM = Operator(
    "scatter_tally(Tensor index, Tensor? a, Tensor? b, Tensor? table, int dim, SymInt dim_size,"
    f" str term, str out_of_range, bool deterministic, {SORTING}) -> Tensor",
    check=checks.scatter_term,
    reference=reference.scatter_term,
    launch=lambda: launches().scatter_term,
    size_function=lambda: size_functions().scatter_term,
    gradient=Gradient(_scatter_term_context, _scatter_term_backward),
    batch=batching.along(index=0, dim=4),
)
_GATHER_TERM = Operator(
    "scatter_spread(Tensor index, Tensor? a, Tensor? b, Tensor p, Tensor? q, int dim,"
    f" SymInt length, str term, str out_of_range, bool deterministic=True, {SORTING}) -> Tensor",
    check=checks.gather_term,
    reference=reference.gather_term,
    launch=lambda: launches().gather_term,
    size_function=lambda: size_functions().gather_term,
    gradient=Gradient(_gather_term_context, _gather_term_backward),
    batch=batching.along(index=0, dim=5),
)


def _wide(x: Tensor) -> Tensor:
    return x.to(dtypes.working_float(x.dtype))


def _extreme(
    route: _Index, grad: Tensor, src: Tensor, out: Tensor, start: Tensor | None = None
) -> _Gradients:
    """For `src` and `start`: equal shares for the values that equal the result."""
    ties = route.scatter("tied", [src], out)
    start_tied = None if start is None else tied(start, out)
    share = _wide(grad) / (ties.clamp(min=1) if start_tied is None else ties + start_tied)
    grad_src = route.gather("share_if_tied", [src], out, share)
    return grad_src, None if start_tied is None else share.where(start_tied, 0)


def _product(
    fn: str, route: _Index, grad: Tensor, src: Tensor, start: Tensor | None = None
) -> _Gradients:
    """For `src` and `start`: the product of the other factors, with zeros counted apart."""
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{fn}: reduce='mul' has no second derivative")
    zeros, product = route.scatter("is_zero", [src]), route.scatter("factor", [src]) * grad
    if start is None:
        return route.gather("cofactor", [src], product, zeros), None
    grad_src = route.gather("cofactor", [src], product * start, zeros)
    return grad_src, product.masked_fill(zeros > 0, 0)


def _reduced(
    fn: str, route: _Index, reduce: str, grad: Tensor, saved: Sequence[Tensor]
) -> Tensor | None:
    if reduce == "mul":
        return _product(fn, route, grad, *saved)[0]
    if reduce in ("max", "min"):
        return _extreme(route, grad, *saved)[0]
    if reduce != "mean":
        return route.gather("itself", (), grad)
    counts = route.counts(grad.dim())
    if grad.dtype in dtypes.HALVES:  # dividing here would take two float32 copies of the slots
        return route.gather("mean_share", (), grad, counts)
    return route.gather("itself", (), grad / counts.clamp(min=1))


def _needed(reduce: str, src: Tensor, out: Tensor) -> tuple[Tensor, ...]:
    return (src,) if reduce == "mul" else (src, out) if reduce in _READS_VALUES else ()


def _scatter_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    src, index, dim, dim_size, ctx.reduce, *options = inputs
    route = _Index(index, dim, src.shape[dim], dim_size, *options)
    _save(ctx, route, *_needed(ctx.reduce, src, output))


def _scatter_backward(ctx: Any, grad: Tensor) -> _Gradients:
    route, saved = _load(ctx)
    return first_gradients(ctx, _reduced("scatter", route, ctx.reduce, grad, saved))


def _segment_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    src, indptr, ctx.reduce = inputs
    route = _Index(indptr, 0, src.shape[0], output.shape[0], "skip", True)
    _save(ctx, route, *_needed(ctx.reduce, src, output))


def _segment_backward(ctx: Any, grad: Tensor) -> _Gradients:
    route, saved = _load(ctx)
    route = route._replace(slot=offsets.segment_of(route.slot, route.length))
    return _reduced("segment_csr", route, ctx.reduce, grad, saved), None, None


def _arg_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    src, index, dim, dim_size, reduce, out_of_range, *sorting = inputs
    ctx.fn = f"scatter_{reduce}"
    ctx.set_materialize_grads(False)  # or autograd would make zeros for `arg`
    # A second derivative adds one value and zeros for each slot, so their order does not matter.
    route = _Index(index, dim, src.shape[dim], dim_size, out_of_range, False, *sorting)
    _save(ctx, route, output[1])


def _arg_backward(ctx: Any, grad: Tensor | None, _: None) -> _Gradients:
    route, (arg,) = _load(ctx)
    return first_gradients(ctx, None if grad is None else route.gather("all_to_arg", (), grad, arg))


def _exp_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    src, index, dim, dim_size, ctx.function, deterministic, out_of_range, *sorting = inputs
    ctx.fn = f"scatter_{ctx.function}"
    route = _Index(index, dim, src.shape[dim], dim_size, out_of_range, deterministic, *sorting)
    _save(ctx, route, output, *([src] if ctx.function == "logsumexp" else []))


def _exp_backward(ctx: Any, grad: Tensor) -> _Gradients:
    route, (out, *src) = _load(ctx)
    if ctx.function == "softmax":
        grad = route.gather("softmax_gradient", [grad, out], route.scatter("times", [grad, out]))
    elif ctx.function == "log_softmax":
        grad = route.gather("log_softmax_gradient", [grad, out], route.scatter("itself", [grad]))
    else:
        if out.dtype in dtypes.HALVES:  # so coarse that the weights are far from summing to 1
            total = route.scatter("weight", src, out)
            grad = grad / total.masked_fill(total == 0, 1)
        grad = route.gather("logsumexp_gradient", src, out, grad)
    return first_gradients(ctx, grad)


def _nd_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    data, indices, updates, *ctx.options = inputs
    needed = _needed(ctx.options[0], updates, output)
    ctx.save_for_backward(indices, *needed, *([data] if needed else []))


def _nd_backward(ctx: Any, grad: Tensor) -> _Gradients:
    """As a scatter along axis 0, of [rows, cols] into [slots, cols]."""
    indices, *saved = ctx.saved_tensors
    reduce, zero_init, out_of_range, deterministic = ctx.options
    shape, k = grad.shape, int(indices.shape[-1])
    slot = reference.slots_of(indices, shape[:k], out_of_range)
    n_rows, n_slots, cols = slot.shape[0], math.prod(shape[:k]), math.prod(shape[k:])
    route = _Index(slot, 0, n_rows, n_slots, "skip", deterministic)
    grad = grad.reshape(n_slots, cols)
    grads: Any
    if reduce in _READS_VALUES:
        updates = beside(saved[0], grad).reshape(n_rows, cols)
        *out, data = (x.reshape(n_slots, cols) for x in saved[1:])
        start = data.new_zeros(()).expand_as(data) if zero_init else data
        if reduce == "mul":
            grads = _product("scatter_nd", route, grad, updates, start)
        else:
            grads = _extreme(route, grad, updates, out[0], start)
    elif reduce == "update":
        last = route.scatter("place")[:, None]
        grads = route.gather("all_to_arg", (), grad, last), grad.masked_fill(last >= 0, 0)
    else:
        grads = route.gather("negated" if reduce == "sub" else "itself", (), grad), grad
    grad_data = grad.new_zeros(()).expand(shape) if zero_init else grads[1].reshape(shape)
    grad_updates = grads[0].reshape((*indices.shape[:-1], *shape[k:]))
    return first_gradients(ctx, grad_data, None, grad_updates)


SCATTER = Gradient(_scatter_context, _scatter_backward)
SCATTER_ARG = Gradient(_arg_context, _arg_backward)
SCATTER_EXP = Gradient(_exp_context, _exp_backward)
SCATTER_ND = Gradient(_nd_context, _nd_backward)
SEGMENT_CSR = Gradient(_segment_context, _segment_backward)
