"""Matching when an IoU is rounded differently in each place that computes it.

An assembler that fuses a multiply and an add in some places and not in others has that effect.
"""

import copy
import itertools
import re

import pytest

import tkernels
from tests.support import assert_equal, boxes
from tkernels.runtime import compiler
from tkernels.testing.ptx import kernel as emulator

pytestmark = pytest.mark.kernel


@pytest.fixture
def disagree(monkeypatch):
    """`disagree(*roundings)`: each kernel in turn rounds its divisions by the next of these."""
    compile_launch, skewed = compiler.compile_launch, {}
    monkeypatch.setattr(emulator, "HANG", 2_000_000)

    def install(*roundings):
        upcoming = iter(roundings)

        def compile_skewed(launch, *args):
            if launch.signature not in skewed:
                kernel = skewed[launch.signature] = copy.copy(compile_launch(launch, *args))
                ways = itertools.cycle(next(upcoming).split())
                ptx = re.sub(r"div\.rn\.f32", lambda _: f"div.{next(ways)}.f32", kernel.asm["ptx"])
                kernel.asm = {**kernel.asm, "ptx": ptx}
            return skewed[launch.signature]

        monkeypatch.setattr(compiler, "compile_launch", compile_skewed)

    return install


@pytest.mark.parametrize("scan", ["rm", "rp"])
@pytest.mark.parametrize("bid", ["rm", "rp", "rm rp", "rp rm", "rm rp rp"])
def test_bidding_ends(disagree, scan, bid):
    """Each box comes three times, so its copies tie for every anchor, but for the rounding."""
    gt, anchors = boxes(4).repeat(3, 1), boxes(300)
    wanted = tkernels.assign_boxes(gt, anchors, 2.0, force="bipartite").indices
    disagree(scan, bid, "rn")
    with tkernels.testing.execute(seed=0):
        actual = tkernels.assign_boxes(gt, anchors, 2.0, force="bipartite").indices
    assert actual[actual >= 0].sort().values.tolist() == list(range(12))
    # Which of its copies an anchor gets is all that the rounding may decide.
    assert_equal(actual.where(actual < 0, actual % 4), wanted.where(wanted < 0, wanted % 4))


@pytest.mark.parametrize("force", ["best", "ties"])
@pytest.mark.parametrize(("first", "later"), [("rm", "rp"), ("rp", "rm")])
def test_no_forced_match_is_lost(disagree, force, first, later):
    gt, anchors = boxes(12), boxes(150).repeat(2, 1)
    wanted = tkernels.assign_boxes(gt, anchors, 2.0, force=force).indices
    disagree(first, later, later)
    with tkernels.testing.execute(seed=0):
        actual = tkernels.assign_boxes(gt, anchors, 2.0, force=force).indices
    assert (wanted >= 0).sum() >= 10
    assert_equal(actual, wanted)
