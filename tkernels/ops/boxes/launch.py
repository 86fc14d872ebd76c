"""The launches of the box operators. A forward overlap is always one, with no scratch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.ops.boxes import configs
from tkernels.ops.boxes.checks import NMS_EPS, NUMBERS, OverlapOptions
from tkernels.ops.boxes.kernels import nms as nms_kernels
from tkernels.ops.boxes.kernels import overlap, overlap_backward, sorted_boxes
from tkernels.ops.boxes.kernels.measures import Measure
from tkernels.ops.boxes.kernels.sorted_boxes import WORD, Output, SortedBoxes
from tkernels.runtime import dtypes, layout
from tkernels.runtime.arguments import const, multiple_of, number_of
from tkernels.runtime.call import Call, stable_sort
from tkernels.runtime.groups import grouped
from tkernels.runtime.layout import VECTOR_BYTES, Strided, cdiv, divisor
from tkernels.tuning import Config, configure

NARROW = 64  # with fewer columns, over half of the smallest tile would be idle
_MIN_STEPS = 16  # tiles in a split of a gradient's sum, which keeps the partial sums small
WORD_BITS = WORD.value
_whole_words = multiple_of(WORD_BITS)


def measure_of(
    call: Call,
    dtype: torch.dtype,
    fmt: str,
    mode: str = "iou",
    offset: float | None = None,
    eps: float = 0,
    is_loss: bool = False,
) -> Measure:
    measure, compiled_in = _measure(dtype, fmt, mode, offset, eps, is_loss)
    call.key.append(compiled_in)
    return measure


@layout.memoised
def _measure(
    dtype: torch.dtype, fmt: str, mode: str, offset: float | None, eps: float, is_loss: bool
) -> tuple[Measure, str]:
    number, has_offset = number_of(dtype), offset is not None
    measure = Measure(
        mode, fmt, has_offset, number(offset or 0), number(eps), is_loss, NUMBERS[fmt] > 4
    )
    return measure, f"{dtype} {mode} {fmt} {has_offset} {is_loss}"


def _paired_strides(
    boxes: Tensor, pairs: Sequence[int], pairing: str, is_first: bool
) -> Sequence[int]:
    """The strides of `boxes` as `[*pairs, numbers]`: in a matrix, it is repeated along one axis."""
    shape, strides = [*boxes.shape], [*boxes.stride()]
    if pairing == "pairwise":
        shape.insert(-1 if is_first else -2, 1)
        strides.insert(-1 if is_first else -2, 0)
    return layout.broadcast_strides(shape, strides, [*pairs, shape[-1]])


def _by_pair(call: Call, boxes: Tensor, pairs: Sequence[int], pairing: str, first: bool) -> Strided:
    """A row for each pair, and a column for each coordinate."""
    strides, rank = _paired_strides(boxes, pairs, pairing, first), len(pairs)
    count = boxes.shape[-1]
    axes = layout.strided((*pairs, count), strides, (), range(rank), [rank], vector_of(count))
    return call.view(boxes, axes)


def vector_of(count: int) -> int:
    """The numbers of a box that are loaded at once."""
    return 4 if count == 4 else 1


def row_tiles(config: Config, dtype: torch.dtype, rows: int, cols: int) -> tuple[int, int, int]:
    """The skew that `iou_rows_kernel` describes, then one matrix's programs down and across."""
    vector = VECTOR_BYTES // dtype.itemsize
    skew = vector if cols % vector else 1
    whole_groups, left_over = divmod(rows, skew * config["rows_each"])
    row_groups = whole_groups * skew + (left_over if left_over < skew else skew)
    return skew, row_groups, cdiv(cols + skew - 1, config["COLS"])


@grouped
def box_iou(
    call: Call,
    out: Tensor,
    boxes1: Tensor,
    boxes2: Tensor,
    options: OverlapOptions,
    out_dtype: torch.dtype | None,
) -> None:
    offset, eps, fmt, mode, pairing = options
    n_pairs, shape, dtype = out.numel(), out.shape, out.dtype
    if n_pairs == 0:
        return
    working = dtypes.working_float(boxes1.dtype, boxes2.dtype)
    measure = measure_of(call, working, fmt, mode, offset, eps, options.is_loss)

    if pairing != "pairwise" or shape[-1] < NARROW:
        config: Config = configs.ROTATED_PAIRS
        if not measure.is_rotated:
            config = configure(call, configs.IOU_PAIRS, dtype, n_pairs)
        first = _by_pair(call, boxes1, shape, pairing, True)
        second = _by_pair(call, boxes2, shape, pairing, False)
        call.launch(
            overlap.iou_pairs_kernel,
            cdiv(n_pairs, config["BLOCK"]),
            config["num_warps"],
            (out, first, second, measure, n_pairs),
            config["BLOCK"],
        )
        return

    *batch, rows, cols = shape
    if measure.is_rotated:
        width = configs.rotated_cols(fmt, working)
        config = {"COLS": width, "rows_each": configs.ROTATED_ROWS_EACH, "num_warps": 1}
    else:
        config = configure(call, configs.IOU_ROWS, dtype, n_pairs // cols, cols)
    vector, rows_each = VECTOR_BYTES // dtype.itemsize, config["rows_each"]
    skew, row_groups, col_tiles = row_tiles(config, dtype, rows, cols)
    first, second = call.matrix(boxes1, batch), call.matrix(boxes2, batch, vector_of(NUMBERS[fmt]))
    args = (
        out,
        first,
        second,
        measure,
        rows,
        call.index(cols, vector),
        rows_each,
        divisor(row_groups),
        divisor(col_tiles),
    )
    programs = n_pairs // (rows * cols) * row_groups * col_tiles
    is_nvidia = isinstance(call.gpu.arch, int)
    checks_range = is_nvidia and working == torch.float32 and not measure.is_rotated
    constants = config["COLS"], skew, checks_range
    call.launch(overlap.iou_rows_kernel, programs, config["num_warps"], args, *constants)


@grouped
def box_iou_backward(
    call: Call,
    grad1: Tensor,
    grad2: Tensor,
    grad: Tensor,
    boxes1: Tensor,
    boxes2: Tensor,
    options: OverlapOptions,
    wants_grad1: bool,
    wants_grad2: bool,
) -> None:
    offset, eps, fmt, mode, pairing = options
    n_pairs, shape = grad.numel(), grad.shape
    working = dtypes.working_float(boxes1.dtype, boxes2.dtype)
    measure = measure_of(call, working, fmt, mode, offset, eps, options.is_loss)
    if n_pairs == 0:
        call.torch_step(Tensor.zero_, [grad1])
        call.torch_step(Tensor.zero_, [grad2])
    elif boxes1.numel() == boxes2.numel() == NUMBERS[fmt] * n_pairs:  # each box is in one pair
        config: Config = configs.ROTATED_PAIRS
        if not measure.is_rotated:
            config = configure(call, configs.IOU_PAIRS_BACKWARD, grad.dtype, n_pairs)
        call.key += wants_grad1, wants_grad2
        args = (
            grad1 if wants_grad1 else None,
            grad2 if wants_grad2 else None,
            call.view(grad, layout.strided(shape, grad.stride(), (), range(grad.ndim), ())),
            _by_pair(call, boxes1, shape, pairing, True),
            _by_pair(call, boxes2, shape, pairing, False),
            measure,
            n_pairs,
        )
        kernel = overlap_backward.iou_pairs_backward_kernel
        programs = cdiv(n_pairs, config["BLOCK"])
        call.launch(kernel, programs, config["num_warps"], args, config["BLOCK"])
    else:
        if wants_grad1:
            _sum_backward(call, grad1, grad, boxes1, boxes2, measure, pairing, own_is_first=True)
        if wants_grad2:
            _sum_backward(call, grad2, grad, boxes2, boxes1, measure, pairing, own_is_first=False)


def _sum_backward(
    call: Call,
    out: Tensor,
    grad: Tensor,
    own: Tensor,
    others: Tensor,
    measure: Measure,
    pairing: str,
    own_is_first: bool,
) -> None:
    """The gradient of `own`: for each of its boxes, a sum over the boxes that it is paired with."""
    count = own.shape[-1]
    shape, rank, dtype = (*grad.shape, count), grad.ndim, measure.eps.dtype
    sizes = [*own.shape[:-1]]
    if pairing == "pairwise":
        sizes.insert(len(sizes) if own_is_first else -1, 1)
    kept = [axis for axis, size in enumerate(sizes, rank - len(sizes)) if size > 1]
    summed = [axis for axis in range(rank) if axis not in kept]
    n_own = own.numel() // count
    n_partners = grad.numel() // n_own
    tile = configs.sum_backward_tile(dtype, n_own, n_partners, rank - 1 in summed)
    tile = configs.ROTATED_SUM_BACKWARD if measure.is_rotated else tile
    own_tiles, steps = cdiv(n_own, tile["OWN"]), cdiv(n_partners, tile["PARTNERS"])
    steps_each = max(cdiv(steps * own_tiles, configs.SUM_BACKWARD_PROGRAMS), _MIN_STEPS)
    splits = cdiv(steps, steps_each)
    own_strides = _paired_strides(own, grad.shape, pairing, own_is_first)
    other_strides = _paired_strides(others, grad.shape, pairing, not own_is_first)
    args = (
        sums := out if splits == 1 else call.empty((splits, *out.shape), dtype),
        call.view(grad, layout.strided(shape, grad.stride(), kept, summed, ())),
        call.view(own, layout.strided(shape, own_strides, (), kept, [rank])),
        call.view(others, layout.strided(shape, other_strides, kept, summed, [rank])),
        measure,
        n_own,
        n_partners,
        steps_each * tile["PARTNERS"],
        divisor(own_tiles),
    )
    call.launch(
        overlap_backward.iou_sum_backward_kernel,
        splits * own_tiles,
        tile["num_warps"],
        args,
        own_is_first,
        count,
        tile["OWN"],
        tile["PARTNERS"],
    )
    if splits > 1:
        call.torch_step(_add_splits, [out], [sums])


def _add_splits(out: Tensor, sums: Tensor) -> None:
    if out.dtype == sums.dtype:
        torch.sum(sums, 0, out=out)
    else:
        out.copy_(sums.sum(0))


def nms(
    call: Call,
    indices: Tensor,
    counts: Tensor,
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    mask: Tensor | None,
    iou_threshold: float,
    max_out: int | None,
    fmt: str,
    mode: str,
) -> None:
    """A sort between two kernels, then two more for each chunk of boxes.

    If `max_out` is small and the boxes are many, the first chunks nearly always fill it, and the
    launches for later chunks would only exit. One pair of launches then handles all of those.
    """
    batch, images, n = counts.shape, counts.numel(), boxes.shape[-2]
    if indices.numel() == 0 or n == 0:
        call.torch_step(_keep_nothing, [indices, counts])
        return
    out, dtype = Output(indices, counts, indices.shape[-1]), dtypes.working_float(boxes.dtype)
    in_chunks = min(n, configs.NMS_LEADING) if out.max_out <= configs.NMS_FEW else n
    if is_rotated := NUMBERS[fmt] > 4:
        compare: Config = {"COLS": configs.rotated_cols(fmt, dtype, 2), "num_warps": 1}
        suppress = configs.rotated_suppress(call.gpu, dtype, images, in_chunks)
    else:
        compare = configure(call, configs.NMS_COMPARE, dtype, images, in_chunks)
        suppress = configure(call, configs.NMS_SUPPRESS, dtype, images, in_chunks)
    longest, warps = suppress["CHUNK"], suppress["num_warps"]

    keys, block = call.empty((images, n), scores.dtype), configs.NMS_KEYS["BLOCK"]
    by_box = call.row_vectors(scores, batch), call.row_vectors(mask, batch)
    call.launch(
        sorted_boxes.sort_key_kernel,
        cdiv(images * n, block),
        configs.NMS_KEYS["num_warps"],
        (keys, *by_box, divisor(n), images * n),
        block,
    )
    ordered = _sorted_boxes(call, keys, dtype, labels, NUMBERS[fmt] if is_rotated else 0)
    call.torch_step(stable_sort, [ordered.key_ptr, ordered.index_ptr], [keys])
    chunks = cdiv(max(n, out.max_out), longest)
    # These are gathered, so a stride compiled in would only multiply the compilations.
    corners = call.view(boxes, layout.matrix(boxes.shape, boxes.stride(), batch, 1, False))
    unsorted = corners, call.row_vectors(labels, batch, may_be_constant=False)
    call.launch(
        sorted_boxes.reorder_kernel,
        images * chunks,
        warps,
        (ordered, out, *unsorted, measure_of(call, dtype, fmt), in_chunks, divisor(chunks)),
        longest,
    )

    # ProbIoU is above 0 for boxes that do not touch, and rounding can make GIoU so too.
    call.key.append(must_touch := iou_threshold >= 0 and mode not in ("giou", "probiou"))
    measure = measure_of(call, dtype, fmt if is_rotated else "xyxy", mode, None, NMS_EPS)
    rule = nms_kernels.DropRule(measure, number_of(dtype)(iou_threshold), must_touch)
    side = min(longest, ordered.length)
    words = call.empty((images, side // WORD_BITS, side), torch.int32)
    bits = Strided(words, _words(side // WORD_BITS * side), _words(side), _words(1))

    def compared(start: int, size: int, own_words: int) -> nms_kernels.Chunk:
        chunk = nms_kernels.Chunk(_whole_words(start), _whole_words(size), bits)
        tiles = cdiv(size, compare["COLS"])
        rivals = own_words + cdiv(min(start, out.max_out), WORD_BITS)
        call.launch(
            nms_kernels.compare_kernel,
            images * rivals * tiles,
            compare["num_warps"],
            (ordered, out, chunk, rule, own_words, divisor(tiles), divisor(rivals)),
            compare["COLS"],
        )
        return chunk

    for start in range(0, in_chunks, longest):
        size = min(longest, ordered.length - start)
        args = ordered, out, compared(start, size, size // WORD_BITS)
        call.launch(nms_kernels.suppress_kernel, images, warps, args, longest)
    if in_chunks < n:
        rest = compared(in_chunks, ordered.length - in_chunks, 0).start
        finish = configs.ROTATED_FINISH if is_rotated else configs.NMS_FINISH
        block, warps = finish["BLOCK"], finish["num_warps"]
        call.launch(nms_kernels.finish_kernel, images, warps, (ordered, out, rest, rule), block)


def _words(stride: int) -> layout.Axes:
    """An axis of NMS's scratch, where every stride is 1 or a whole number of words."""
    return layout.single_axis(stride, WORD_BITS)[0]


def _sorted_boxes(
    call: Call, keys: Tensor, dtype: torch.dtype, labels: Tensor | None, n_rotated: int
) -> SortedBoxes:
    images, n = keys.shape
    length = cdiv(n, WORD_BITS) * WORD_BITS

    def by_number(count: int) -> Strided:
        scratch = call.empty((images, count, length), dtype)
        return Strided(scratch, _words(count * length), _words(1), _words(length))

    call.key.append(n_rotated)
    ordered_labels = None if labels is None else call.empty((images, length), labels.dtype)
    return SortedBoxes(
        corners=by_number(4),
        rotated=by_number(n_rotated) if n_rotated else None,
        labels=None if labels is None else Strided(ordered_labels, _words(length), (), _words(1)),
        rank_ptr=call.empty((images, length), torch.int32),
        key_ptr=call.empty((images, n), keys.dtype),
        index_ptr=call.empty((images, n), torch.int64),
        n_boxes=n,
        length=_whole_words(length),
        n_rotated=const(n_rotated),
    )


def _keep_nothing(indices: Tensor, counts: Tensor) -> None:
    indices.fill_(-1)
    counts.zero_()
