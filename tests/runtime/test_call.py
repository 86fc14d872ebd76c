"""What a `Call` caches by, and that nothing is cached by shape."""

import pytest
import torch

pytest.importorskip("triton")

import tkernels
from perf.timing.stub import Stub, idle
from perf.workloads import host
from tests.support import meta
from tkernels.ops.boxes import launch as box_launch
from tkernels.runtime.call import Call

pytestmark = pytest.mark.kernel


class Uncompiled(Stub):
    def prepare(self, launch):
        return idle, None, None


@pytest.mark.parametrize(
    "block",
    [lambda: tkernels.testing.record(compile=False), tkernels.testing.interpret],
    ids=["record", "interpret"],
)
def test_a_key_that_leaves_out_an_option_is_caught(monkeypatch, block):
    def forgetful(call, *options):
        return box_launch._measure(*options)[0]

    monkeypatch.setattr(box_launch, "measure_of", forgetful)
    batches = torch.ones(2, 2, 4), torch.ones(2, 99, 4)
    with block():
        tkernels.box_iou(*batches, mode="giou")
        with pytest.raises(AssertionError, match="one cache key stands for two kernels"):
            tkernels.box_iou(*batches, mode="diou")


def test_an_index_that_outgrows_32_bits_unnoticed_is_caught(monkeypatch):
    monkeypatch.setattr(Call, "_widen_for", lambda self, x: None)
    with tkernels.testing.record(compile=False), pytest.raises(AssertionError, match="64-bit"):
        tkernels.box_iou(meta(2**16, 4), meta(2**16, 4))


@pytest.mark.parametrize("name", host.CALLS)
def test_new_shapes_leave_nothing_behind(name):
    with Uncompiled().installed():
        objects, blocks = host.growth(host.CALLS[name], 4000)
    assert objects < 2000  # what the memos hold varies by less than half an object a shape
    assert blocks < 4000
