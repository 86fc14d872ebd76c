"""The tile of the attention kernels. It is not tuned, for it sets the order of their sums."""

from typing import NamedTuple

import torch

from tkernels.runtime.layout import cdiv, next_power_of_2

CHUNK_SIZE = 64
"""A quarter of a plain sum's. An edge is more work here, and only half as many are in flight."""

ATT_ROWS = 1024

_ALIGNED_SIZES = (16, 32, 64, 128, 256, 1024, 4096)
_OTHER_SIZES = (8, 32, 256, 4096)
"""Features of a head, with vector accesses and without. Few, since each is a kernel to compile."""


class Tile(NamedTuple):
    rows: int  # (target, head) pairs
    lanes: int  # that share a pair, in one warp or in several
    pieces: int  # vectors in each lane
    unroll: int  # edges in flight
    warps: int


def tile(features: int, vector: int, dtype: torch.dtype) -> Tile:
    """Eight features a lane: the work that a logit takes once is spread over that many."""
    size = next(n for n in (_ALIGNED_SIZES if vector > 1 else _OTHER_SIZES) if features <= n)
    lanes = min(size // 8, 256)
    registers = size // lanes * dtype.itemsize // 4  # that one row takes in each lane
    unroll = 4 if registers == 8 else 2 if registers == 16 and lanes < 256 else 1
    if vector == 1:  # each feature has an address of its own, and backward would spill
        unroll = cdiv(unroll, 2)
    return Tile(cdiv(32, lanes), lanes, size // (lanes * vector), unroll, cdiv(lanes, 32))


def att_rows(n_targets: int, repeats: bool) -> int:
    """The rows over which the targets spread their atomics for `att`'s gradient: a power of two.

    If the sum must repeat from run to run, each has its own. Otherwise a few rows spare the memory.
    """
    return next_power_of_2(n_targets if repeats else min(n_targets, ATT_ROWS))
