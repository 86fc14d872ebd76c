"""The launches of the focal loss: a kernel and a sum forward, and one kernel backward."""

import torch
from torch import Tensor

from tkernels.ops.losses import configs, reference
from tkernels.ops.losses.kernels import focal
from tkernels.runtime import dtypes, layout
from tkernels.runtime.arguments import number_of
from tkernels.runtime.call import Call
from tkernels.runtime.layout import VECTOR_BYTES, cdiv, divisor

_BLOCK, _WARPS = configs.FOCAL["BLOCK"], configs.FOCAL["num_warps"]


def _arguments(
    call: Call, logits: Tensor, labels: Tensor, alpha: float, gamma: float
) -> tuple[focal.LogitBatch, focal.Weighting]:
    *images, n_anchors, n_classes = shape = logits.shape
    rank, vector = len(images), VECTOR_BYTES // logits.itemsize
    size = n_anchors * n_classes
    flat = layout.strided(shape, logits.stride(), range(rank), (), (rank, rank + 1), vector)
    batch = focal.LogitBatch(
        call.view(logits, flat),
        call.row_vectors(labels, images, may_be_constant=False),
        call.index(size, vector),
        divisor(n_classes),
        divisor(cdiv(size, _BLOCK)),
    )
    numbers = map(number_of(dtypes.working_float(logits.dtype)), (*reference.weights(alpha), gamma))
    call.key.append(is_squared := gamma == 2)
    return batch, focal.Weighting(is_squared, *numbers)


def focal_loss(
    call: Call, total: Tensor, logits: Tensor, labels: Tensor, alpha: float, gamma: float
) -> None:
    if logits.numel() == 0:
        return call.torch_step(Tensor.zero_, [total])
    batch, weighting = _arguments(call, logits, labels, alpha, gamma)
    sums = call.empty((*total.shape, batch.tiles.value), total.dtype)
    call.launch(focal.focal_loss_kernel, sums.numel(), _WARPS, (sums, batch, weighting), _BLOCK)
    call.torch_step(_add_tiles, [total], [sums])


def _add_tiles(total: Tensor, sums: Tensor) -> None:
    torch.sum(sums, -1, out=total)


def focal_loss_backward(
    call: Call,
    out: Tensor,
    grad: Tensor,
    logits: Tensor,
    labels: Tensor,
    alpha: float,
    gamma: float,
) -> None:
    if logits.numel() == 0:
        return
    batch, weighting = _arguments(call, logits, labels, alpha, gamma)
    by_image = layout.strided(grad.shape, grad.stride(), range(grad.ndim), (), ())
    args = out, call.view(grad, by_image), batch, weighting
    programs = grad.numel() * batch.tiles.value
    call.launch(focal.focal_loss_backward_kernel, programs, _WARPS, args, _BLOCK)
