"""What a program would run in place of each operator. All take its arguments by name, as `a`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.runtime.dtypes import working_float

from ..workload import Contender
from . import dense_heads, matching, rotated
from .boxes import stacked


class Form(NamedTuple):
    """An operator under its public name. Where nothing does the same, it has no rivals."""

    name: str
    rivals: Sequence[Contender] = ()
    compiled: Contender | None = None  # the rival that `torch.compile` is given too
    observe: Callable[[list[Tensor], Any], Any] = lambda results, a: results
    rounds: bool = False  # its results depend on the order of operations


def _first(results: list[Tensor], a: Any) -> Tensor:
    return results[0]


def _of(name: str, run: Any, needs: str | None = None, **rest: Any) -> Form:
    rival = Contender(needs or "torch", run, needs)
    return Form(name, [rival], rival, **rest)


def _xyxy(boxes: Tensor, fmt: str) -> Tensor:
    from torchvision.ops import box_convert

    return boxes if fmt == "xyxy" else box_convert(boxes, fmt, "xyxy")


def _images(x: Tensor, batch: Sequence[int], rank: int) -> Tensor:
    return x.expand(*batch, *x.shape[-rank:]).reshape(math.prod(batch), *x.shape[-rank:])


def _plain_overlap(a: Any) -> Tensor:
    first, second = _xyxy(a.boxes1, a.fmt), _xyxy(a.boxes2, a.fmt)
    if a.pairing == "pairwise":
        first, second = first.unsqueeze(-2), second.unsqueeze(-3)
    sides = first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])
    parts = sides.clamp(min=0), first[..., 2:] - first[..., :2], second[..., 2:] - second[..., :2]
    common, own, other = (x[..., 0] * x[..., 1] for x in parts)
    whole = own if a.mode == "iof" else own + other - common
    return 1 - common / (whole + a.eps) if a.pairing == "loss" else common / whole


def _overlap_of_torchvision(a: Any) -> Tensor:
    from torchvision import ops

    prefix = {"iou": "", "giou": "generalized_", "diou": "distance_", "ciou": "complete_"}[a.mode]
    pair = _xyxy(a.boxes1, a.fmt), _xyxy(a.boxes2, a.fmt)
    if a.pairing == "pairwise":
        return getattr(ops, f"{prefix}box_iou")(*pair)
    loss = getattr(ops, f"{prefix}box_iou_loss")(*pair)
    return loss if a.pairing == "loss" else 1 - loss


def box_iou(a: Any) -> Form:
    name, is_matrix = "box_iou_loss" if a.pairing == "loss" else "box_iou", a.pairing == "pairwise"
    if a.boxes1.shape[-1] == 4 and a.offset is None:
        is_plain = a.mode == "iof" or (a.mode == "iou" and not is_matrix)
        overlap = _plain_overlap if is_plain else _overlap_of_torchvision

        def run(a: Any) -> Tensor:
            return overlap(a) if a.out_dtype is None else overlap(a).to(a.out_dtype)

        return _of(name, run, "torchvision", rounds=True)
    if (a.fmt, a.mode, a.boxes1.ndim, a.boxes2.ndim, is_matrix) == ("cxcywhr", "iou", 2, 2, True):
        rivals = [
            replace(x, run=lambda a, run=x.run: run(a.boxes1, a.boxes2))
            for x in (rotated.MATRIX, rotated.TORCHVISION)
        ]
        return Form(name, rivals, rounds=True)
    return Form(name, rounds=True)


def _matched(scores: Any, a: Any) -> Tensor:
    """In float32, which keeps the thresholds. An image with no boxes is all background."""
    matcher = matching.matcher(a.high, a.low, a.force)
    return torch.stack(
        [
            matcher(x.float() if x.itemsize < 4 else x)
            if len(x)
            else x.new_full(x.shape[1:], -1, dtype=torch.int64)
            for x in scores
        ]
    )


def _flat(results: list[Tensor], a: Any) -> Tensor:
    return results[0].flatten()


def assign_boxes(a: Any) -> Form:
    def loop(a: Any) -> Tensor:
        from torchvision.ops import box_iou

        batch = torch.broadcast_shapes(a.gt.shape[:-2], a.anchors.shape[:-2])
        gt, anchors = (_images(_xyxy(x, a.fmt), batch, 2) for x in (a.gt, a.anchors))
        return _matched(map(box_iou, gt, anchors), a)

    has_rival = a.gt.shape[-1] == 4 and a.offset is None and a.force != "bipartite"
    rivals = [Contender("torchvision", loop, "torchvision")] * has_rival
    return Form("assign_boxes", rivals, observe=_flat)


def argmax_match(a: Any) -> Form:
    rival = Contender("torchvision", lambda a: _matched(_stacked(a.score), a), "torchvision")
    has_rival = a.row_offsets is None and a.force != "bipartite"
    return Form("argmax_match", [rival] * has_rival, observe=_flat)


def _stacked(score: Tensor) -> Tensor:
    return score.reshape(-1, *score.shape[-2:])


def _all(score: Tensor, axis: int) -> Tensor:
    return score.new_ones(score.shape[:-2].numel(), score.shape[axis], dtype=torch.bool)


def bipartite_match(a: Any) -> Form:
    def greedy(a: Any) -> Tensor:
        score = _stacked(a.score)
        if a.order == "rows":
            return matching.rows_in_turn(score, _all(score, -1), a.min_score)
        return matching.greedy_in_rounds(score.where(score >= a.min_score, 0), _all(score, -2))

    return Form(
        "bipartite_match", [Contender("torch", greedy)] * (a.row_offsets is None), None, _flat
    )


def linear_assignment(a: Any) -> Form:
    def on_host(a: Any) -> Tensor:
        from scipy.optimize import linear_sum_assignment

        costs = _stacked(a.cost).to("cpu", torch.promote_types(a.cost.dtype, torch.float32))
        row_to_col = torch.full(costs.shape[:2], -1, device="cpu").numpy()
        for cost, found in zip(costs.numpy(), row_to_col, strict=True):
            rows, cols = linear_sum_assignment(cost, a.maximize)
            found[rows] = cols
        return torch.from_numpy(row_to_col).to(a.cost.device)

    def total(results: list[Tensor], a: Any) -> Tensor:
        """Which equal optima share."""
        cols = results[0].view(*a.cost.shape[:-1], 1)
        return a.cost.gather(-1, cols.clamp(min=0)).double().where(cols >= 0, 0).sum()

    has_rival = a.row_offsets is None and a.limit is None
    return Form("linear_assignment", [Contender("SciPy", on_host)] * has_rival, None, total)


def nms(a: Any) -> Form:
    def loop(a: Any) -> Tensor:
        from torchvision import ops

        batch = torch.broadcast_shapes(a.boxes.shape[:-2], a.scores.shape[:-1])
        boxes = a.boxes.to(dtype := working_float(a.boxes.dtype))
        parts = [_images(boxes if is_rotated else _xyxy(boxes, a.fmt), batch, 2)]
        parts += [_images(x, batch, 1) for x in (a.scores.to(dtype), a.labels) if x is not None]
        suppress: Any = (
            rotated.nms if is_rotated else ops.nms if a.labels is None else ops.batched_nms
        )
        most = a.boxes.shape[-2] if a.max_out is None else a.max_out
        return stacked(
            [suppress(*x, a.iou_threshold)[:most] for x in zip(*parts, strict=True)], most
        )

    is_rotated = a.boxes.shape[-1] > 4
    has_rival = a.mode == "iou" and (not is_rotated or (a.fmt == "cxcywhr" and a.labels is None))
    rival = Contender("torch" if is_rotated else "torchvision", loop, "torchvision")
    return Form("nms", [rival] * has_rival, observe=_flat)


def assign_task_aligned(a: Any) -> Form:
    def run(a: Any) -> Any:
        given = a.gt, a.gt_labels.long(), a.points, a.pred_boxes, a.pred_scores, _all(a.gt, -2)
        return dense_heads.task_aligned(*given, selects=True, min_side=a.min_side)

    has_rival = (a.topk, a.alpha, a.beta, a.gt.ndim, a.pred_boxes.ndim) == (10, 0.5, 6, 3, 3)
    has_rival &= a.topk2 is None and a.fmt == "xyxy"
    return Form("assign_task_aligned", [Contender("torch", run)] * has_rival, rounds=True)


def focal_loss(a: Any) -> Form:
    def run(a: Any) -> Tensor:
        from torchvision.ops import sigmoid_focal_loss

        classes = torch.arange(a.logits.shape[-1], device=a.labels.device)
        targets = (a.labels[..., None] == classes).to(a.logits.dtype)
        return sigmoid_focal_loss(a.logits, targets, a.alpha, a.gamma).sum((-2, -1))

    return _of("focal_loss", run, "torchvision", rounds=True)


_REDUCTIONS = {"mean": "mean", "mul": "prod", "max": "amax", "min": "amin"}


def _spread(index: Tensor, src: Tensor, dim: int) -> Tensor:
    if index.ndim == 1:
        index = index.view(-1, *[1] * (src.ndim - 1 - dim))
    return index.long().expand_as(src)


def _reduced(src: Tensor, index: Tensor, dim: int, size: Any, reduce: str) -> Tensor:
    """`size` is a number of slots, or a tensor whose values take part."""
    into = size
    if not isinstance(size, Tensor):
        into = src.new_full((*src.shape[:dim], size, *src.shape[dim + 1 :]), reduce == "mul")
    if reduce == "add":
        return into.scatter_add_(dim, _spread(index, src, dim), src)
    takes_part = into is size and reduce != "mean"
    return into.scatter_reduce_(
        dim, _spread(index, src, dim), src, _REDUCTIONS[reduce], include_self=takes_part
    )


def _with(form: Form, name: str, run: Any, applies: bool) -> Form:
    return form._replace(rivals=[*form.rivals, *[Contender(name, run)] * applies])


def scatter(a: Any) -> Form:
    def by_rows(a: Any) -> Tensor:
        shape = *a.src.shape[: a.dim], a.dim_size, *a.src.shape[a.dim + 1 :]
        return a.src.new_zeros(shape).index_add_(a.dim, a.index, a.src)

    form = _of(
        "scatter", lambda a: _reduced(a.src, a.index, a.dim, a.dim_size, a.reduce), rounds=True
    )
    is_vector = a.index.shape == (a.src.shape[a.dim],)
    return _with(form, "index_add_", by_rows, a.reduce == "add" and is_vector)


def scatter_into(a: Any) -> Form:
    return _of("scatter", lambda a: _reduced(a.src, a.index, a.dim, a.into, a.reduce), rounds=True)


def scatter_arg(a: Any) -> Form:
    """torch gives no positions, and shares the gradient among ties."""
    return scatter(a)._replace(name=f"scatter_{a.reduce}", observe=_first, rounds=False)


def scatter_exp(a: Any) -> Form:
    def run(a: Any) -> Tensor:
        index = _spread(a.index, a.src, a.dim)
        top = _reduced(a.src.detach(), index, a.dim, a.dim_size, "max")
        shifted = a.src - top.gather(a.dim, index)
        total = _reduced(weights := shifted.exp(), index, a.dim, a.dim_size, "add")
        if a.form == "logsumexp":
            return top + total.where(total > 0, 1).log()
        total = total.gather(a.dim, index)
        return weights / total if a.form == "softmax" else shifted - total.log()

    return _of(f"scatter_{a.form}", run, rounds=True)


def segment_csr(a: Any) -> Form:
    def run(a: Any) -> Tensor:
        index = torch.repeat_interleave(a.indptr.diff(), output_size=len(a.src))
        return _reduced(a.src, index, 0, len(a.indptr) - 1, a.reduce)

    def summed(a: Any) -> Tensor:
        return torch.segment_reduce(a.src, "sum", offsets=a.indptr, unsafe=True)

    is_sum = a.reduce == "add" and a.src.is_floating_point()
    return _with(_of("segment_csr", run, rounds=True), "segment_reduce", summed, is_sum)


def gather_scatter(a: Any) -> Form:
    def run(a: Any) -> Tensor:
        messages = a.x.index_select(0, a.source)
        if hasattr(a, "features"):
            messages = messages + a.features
            messages = messages.relu() if a.activation else messages
        if a.weight is not None:
            messages = a.weight.view(*a.weight.shape, *[1] * (a.x.ndim - a.weight.ndim)) * messages
        return _reduced(messages, a.target, 0, a.dim_size, a.reduce)

    def without_counts(results: list[Tensor], a: Any) -> list[Tensor]:
        is_extreme = a.reduce in ("max", "min")  # whose ties depend on the precision
        return results[:1] if is_extreme else [x for x in results if x.dtype != torch.int32]

    return _of("gather_scatter", run, observe=without_counts, rounds=True)


def graph_attention(a: Any) -> Form:
    def run(a: Any) -> Tensor:
        query, n_targets = a.query.index_select(0, a.target), len(a.query)
        keys, messages = (x.index_select(0, a.source) for x in (a.key, a.value))
        if a.edge is not None:
            keys, messages = keys + a.edge, messages + a.edge if a.score == "dot" else messages
        if a.score == "dot":
            scale = query.shape[-1] ** -0.5 if a.factor is None else a.factor
            logits = scale * (query * keys).sum(-1)
        else:
            activated = torch.nn.functional.leaky_relu(query + keys, a.factor)
            logits = (activated if a.att is None else a.att * activated).sum(-1)
        weights = (
            logits - _reduced(logits.detach(), a.target, 0, n_targets, "max")[a.target]
        ).exp()
        weights = weights / _reduced(weights, a.target, 0, n_targets, "add")[a.target]
        weights = weights if a.keep is None else weights * a.keep
        return _reduced(weights[..., None] * messages, a.target, 0, n_targets, "add")

    def without_what_backward_needs(results: list[Tensor], a: Any) -> list[Tensor]:
        """Ours returns statistics and a sort after its result."""
        is_ours = not all(x.is_floating_point() for x in results)
        return [results[0], *results[4:]] if is_ours else results

    return _of("graph_attention", run, observe=without_what_backward_needs, rounds=True)


def scatter_nd(a: Any, name: str = "scatter_nd") -> Form:
    def start(a: Any) -> Tensor:
        data = a.data.clone() if name == "scatter_nd" else a.data
        return data.zero_() if a.zero_init else data

    def run(a: Any) -> Tensor:
        return start(a).index_put_(a.indices.unbind(-1), a.updates, a.reduce == "add")

    def by_rows(a: Any) -> Tensor:
        """`index_put_` sorts in order to add on a GPU."""
        updates = a.updates.reshape(-1, *a.data.shape[1:])
        return start(a).index_add_(0, a.indices.flatten(), updates)

    if a.reduce not in ("update", "add"):
        return Form(name, rounds=True)
    if a.reduce == "update":  # torch gives a gradient to the updates that lose, too
        return _of(name, run, observe=_first)
    adds_rows = a.reduce == "add" and a.indices.shape[-1] == 1
    return _with(_of(name, run, rounds=True), "index_add_", by_rows, adds_rows)


def scatter_nd_into(a: Any) -> Form:
    return scatter_nd(a, "scatter_nd_")


def sort_index(a: Any) -> Form:
    def run(a: Any) -> tuple[Tensor, ...]:
        ascending, order = a.index.sort(stable=True)
        slots = torch.arange(a.dim_size + 1, device=order.device)
        return a.index.long(), order, torch.searchsorted(ascending, slots)

    return Form("sort_index", [Contender("torch", run)])


def arithmetic(a: Any) -> Form:
    def run(a: Any) -> Tensor:
        pair = [a.number if x is None else x for x in (a.a, a.b)]
        if a.op == "squared_difference":
            return (pair[0] - pair[1]).square()
        if a.op in ("minimum", "maximum", "atan2") or a.a is None:  # which take only tensors
            pair = [x if isinstance(x, Tensor) else torch.tensor(x) for x in pair]
        if a.op == "floor_divide":  # which has no gradient under that name
            return torch.div(pair[0], pair[1], rounding_mode="floor", out=getattr(a, "out", None))
        options = {"alpha": a.alpha, "out": getattr(a, "out", None)}
        return getattr(torch, a.op)(*pair, **{k: x for k, x in options.items() if x is not None})

    return Form(a.op, [Contender("torch", run)], rounds=a.op in ("pow", "atan2"))


_FORMS: dict[str, Callable[[Any], Form]] = {
    "predicate": arithmetic,
    "binary_out": arithmetic,
    **{
        form.__name__: form
        for form in (
            *(box_iou, assign_boxes, argmax_match, bipartite_match, linear_assignment, nms),
            *(assign_task_aligned, focal_loss, scatter, scatter_into, scatter_arg, scatter_exp),
            *(segment_csr, gather_scatter, scatter_nd, scatter_nd_into, sort_index, arithmetic),
            graph_attention,
        )
    },
    "gather_add_scatter": gather_scatter,
}


def form_of(operator: str, a: Any) -> Form:
    return _FORMS[operator](a) if operator in _FORMS else Form(operator, rounds=True)
