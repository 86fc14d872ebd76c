"""The launches of `nms`: a sort between two kernels, then two for each chunk of boxes."""

import torch
from torch import Tensor

from tkernels import tuning
from tkernels.ops.boxes.measures import Measure
from tkernels.ops.nms import kernels, spaces
from tkernels.ops.nms.kernels import Chunk
from tkernels.ops.nms.queue import WORD, Output, Queue
from tkernels.runtime import dtypes
from tkernels.runtime.layout import Strided, cdiv, divisor, matrix, strided
from tkernels.runtime.plan import Const, Multiple, Number, Operand, Plan, Scalar

_WORD = WORD.value


def nms(
    plan: Plan, boxes: Operand, scores: Operand, labels: Operand | None, mask: Operand | None,
    iou_threshold: Scalar, max_out: int | None, fmt: str,
) -> None:  # fmt: skip
    indices, counts = plan.results
    images, n = counts.numel, boxes.shape[-2]
    if indices.numel == 0 or n == 0:
        plan.call(_keep_nothing, plan.results)
        return

    def by_box(operand: Operand | None) -> Strided | None:
        return None if operand is None else matrix(operand.expand((*counts.shape, n)).unsqueeze(-2))

    out = Output(indices, counts, indices.shape[-1])
    dtype, block = dtypes.working_float(boxes.dtype), spaces.PER_BOX["BLOCK"]
    keys = plan.scratch([images, n], scores.dtype)
    queue = _queue(plan, keys, dtype, None if labels is None else labels.dtype)
    plan.launch(
        kernels.key_kernel,
        cdiv(keys.numel, block),
        keys,
        by_box(scores),
        by_box(mask),
        divisor(n),
        keys.numel,
        **spaces.PER_BOX,
    )
    plan.call(_stable_sort, [queue.key_ptr, queue.index_ptr], [keys])
    tiles = cdiv(max(n, out.max_out), block)
    plan.launch(
        kernels.gather_kernel,
        images * tiles,
        queue,
        out,
        matrix(boxes.expand((*counts.shape, n, 4))),
        by_box(labels),
        _iou(fmt, dtype),
        divisor(tiles),
        **spaces.PER_BOX,
    )
    _rounds(plan, queue, out, iou_threshold.to(dtype))


def _keep_nothing(indices: Tensor, counts: Tensor) -> None:
    indices.fill_(-1)
    counts.zero_()


def _stable_sort(keys: Tensor, order: Tensor, unsorted: Tensor) -> None:
    torch.sort(unsorted, stable=True, out=(keys, order))


def _iou(fmt: str, dtype: torch.dtype) -> Measure:
    return Measure(Const("iou"), Const(fmt), Const(False), Number(0, dtype), Number(0, dtype))


def _queue(plan: Plan, keys: Operand, dtype: torch.dtype, label_dtype: torch.dtype | None) -> Queue:
    images, n = keys.shape
    length = cdiv(n, _WORD) * _WORD
    corners = plan.scratch([images, 4, length], dtype)
    labels = None if label_dtype is None else plan.scratch([images, length], label_dtype)
    return Queue(
        corners=strided(corners, [0], [2], [1], _WORD),
        labels=None if labels is None else strided(labels, [0], (), [1], _WORD),
        key_ptr=plan.scratch(keys.shape, keys.dtype),
        index_ptr=plan.scratch(keys.shape, torch.int64),
        dropped_ptr=plan.scratch([images, length], torch.int32),
        kept_ptr=plan.scratch([images, length], torch.int32),
        n_boxes=n,
        length=Multiple(length, _WORD),
    )


def _rounds(plan: Plan, queue: Queue, out: Output, threshold: Scalar) -> None:
    images, end, dtype = out.counts_ptr.numel, queue.length.value, threshold.dtype
    compare = tuning.choose(plan, spaces.COMPARE, dtype, images=images, boxes=queue.n_boxes)
    settle = tuning.choose(plan, spaces.SETTLE, dtype, images=images, boxes=queue.n_boxes)
    longest, measure = min(settle["CHUNK"], end), _iou("xyxy", dtype)
    bits = plan.scratch([images, longest // _WORD, longest], torch.int32)
    for start in range(0, end, longest):
        size = min(longest, end - start)
        chunk = Chunk(
            Multiple(start, _WORD), Multiple(size, _WORD), strided(bits, [0], [1], [2], _WORD)
        )
        tiles, words = cdiv(size, compare["COLS"]), cdiv(size + min(start, out.max_out), _WORD)
        plan.launch(
            kernels.compare_kernel,
            images * words * tiles,
            queue,
            out,
            chunk,
            measure,
            threshold,
            divisor(tiles),
            divisor(words),
            **compare,
        )
        plan.launch(kernels.settle_kernel, images, queue, out, chunk, **settle)
