"""Tests a Triton kernel of your own without a GPU: its values, its work, and a fault in it."""

import torch
import triton
import triton.language as tl

import tkernels


@triton.jit
def transpose_kernel(out_ptr, x_ptr, rows, cols, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (col < cols)
    tile = tl.load(x_ptr + row * cols + col, inside if MASKED else None)
    tl.store(out_ptr + col * rows + row, tile, inside)


def transpose(x: torch.Tensor, masked: bool = True) -> torch.Tensor:
    rows, cols = x.shape
    out = x.new_empty(cols, rows)
    grid = triton.cdiv(rows, 32), triton.cdiv(cols, 32)
    transpose_kernel[grid](out, x, rows, cols, BLOCK=32, MASKED=masked)
    return out


x = torch.rand(100, 70)
with tkernels.testing.execute(arch=90, seed=0) as runs:
    print("right:", torch.equal(transpose(x), x.T))
    print(runs[0])
    try:
        transpose(x, masked=False)  # a GPU would most likely let this pass
    except tkernels.testing.OutOfBounds as fault:
        print(fault, *fault.__notes__, sep="\n")
