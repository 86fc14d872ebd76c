"""How the compiler spreads a tile over a warp's lanes."""

import re

import pytest

import tkernels
from tests.support import meta

pytest.importorskip("triton")

from tkernels.testing import record

pytestmark = pytest.mark.kernel


def layouts(a, b, out=None):
    with record() as launches:
        tkernels.add(a, b, out=out)
    return launches[0].compiled.asm["ttgir"]


def test_lanes_follow_the_columns_where_no_axis_is_contiguous():
    spaced = [meta(4096, 130)[:, :128:2] for _ in range(2)]
    ttgir = layouts(spaced[0], meta(4096, 64), out=spaced[1])
    orders = dict(re.findall(r"^(#blocked\d*) = .* order = \[(.*)\]", ttgir, re.MULTILINE))
    accesses = re.findall(r"tt\.(?:load|store) .*, (#blocked\d*)>", ttgir)
    assert len(accesses) == 6
    assert {orders[layout] for layout in accesses} <= {"1, 0", "0"}


@pytest.mark.parametrize("order", [1, -1], ids=["second", "first"])
def test_only_the_transposed_operand_is_turned(order):
    operands = [meta(256, 256), meta(256, 256).T][::order]
    ttgir = layouts(*operands, out=meta(256, 256))
    assert ttgir.count("ttg.convert_layout") == 2  # one for whole tiles, and one for edges
