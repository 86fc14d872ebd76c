"""Beyond 2^31 elements without the memory: only a few programs run, and they read zeros.

The sizes are below 2^32, so an offset that was worked out in 32 bits comes out negative.
"""

import numpy as np
import pytest

import tkernels
from tests.support import meta, meta_indices
from tkernels.runtime.plan import Operand
from tkernels.testing.check.verdict import outputs

pytestmark = pytest.mark.kernel
interpreter = pytest.importorskip("tkernels.testing.interpreter")

SIDE, LONG, TAG = 50_000, 2_500_000_001, 48


class Nowhere:
    """Stands in for the interpreter's memory. It checks each address and keeps no value."""

    def __init__(self, plan):
        self.operands = {
            x.number: x for x in (*plan.arguments, *plan.buffers) if type(x) is Operand
        }
        self.furthest, self.room = 0, np.zeros(2**18, np.uint64)

    def pointer(self, number):
        return (2 * number + 1) << (TAG - 1)

    def load(self, program, pointers, mask, *_):
        if (active := pointers[mask].astype(np.int64)).size:
            operand = self.operands[active[0] >> TAG]
            offsets = (active - self.pointer(operand.number)) // operand.dtype.itemsize
            assert 0 <= offsets.min() <= offsets.max() < operand.extent, operand
            self.furthest = max(self.furthest, offsets.max())
        self.room[: pointers.size] = 0
        lanes = np.arange(pointers.size, dtype=np.uint64).reshape(pointers.shape)
        return self.room.ctypes.data + 8 * lanes

    store = atomic = load

    def barrier(self, *_):
        pass


class OuterPrograms:
    def run(self, programs, run_program):
        for program in {0, programs * 9 // 10, programs - 1}:
            run_program(program)

    def pause(self):
        pass


def variable(*shape):
    return meta(*shape).requires_grad_()


CALLS = {
    "flat": (tkernels.add, meta(LONG), meta(LONG)),
    "rows": (tkernels.add, meta(SIDE, SIDE), meta(SIDE)),
    "sliced": (tkernels.add, meta(500, 100, SIDE)[:, 1:], meta(SIDE)),
    "gathered": (tkernels.add, meta(LONG // 7, 7), meta(7)),
    "transposed": (tkernels.add, meta(SIDE, SIDE), meta(SIDE, SIDE).T),
    "gathered from afar": (tkernels.add, meta(LONG // 9, 9), meta(9, LONG // 9).T),
    "iou": (tkernels.box_iou, meta(SIDE, 4), meta(SIDE, 4)),
    "iou, odd": (tkernels.box_iou, meta(SIDE, 4), meta(SIDE + 1, 4)),
    "iou, batched": (tkernels.box_iou, *(variable(LONG // 1400, n, 4) for n in (20, 70))),
    "iou, narrow": (tkernels.box_iou, meta(LONG // 7, 4), meta(7, 4)),
    "loss": (tkernels.box_iou_loss, variable(LONG // 4, 4), meta(LONG // 4, 4)),
    "assign": (lambda *x: tkernels.assign_boxes(*x, force="best"), meta(SIDE, 3, 4), meta(SIDE, 4)),
    "nms": (lambda *x: tkernels.nms(*x, 0.5), meta(LONG // 40, 40, 4), meta(LONG // 40, 40)),
    "bipartite": (tkernels.bipartite_match, meta(LONG // 3000, 3, 1000)),
    "argmax": (lambda x: tkernels.argmax_match(x, force="ties"), meta(LONG // 3000, 3, 1000)),
    "optimal": (tkernels.linear_assignment, meta(LONG // 3000, 3, 1000)),
    "scatter": (lambda *x: tkernels.scatter(*x, 0, SIDE), variable(SIDE, SIDE), meta_indices(SIDE)),
    "arg": (lambda *x: tkernels.scatter_max(*x, 1, SIDE), variable(SIDE, SIDE), meta_indices(SIDE)),
    "softmax": (
        lambda *x: tkernels.scatter_softmax(*x, 0, 9),
        variable(SIDE, SIDE),
        meta_indices(SIDE),
    ),
    "segments": (tkernels.segment_csr, meta(SIDE, SIDE), meta_indices(SIDE + 1)),
    "nd": (
        lambda *x: tkernels.scatter_nd(*x, "max"),
        meta(SIDE, SIDE),
        meta_indices(SIDE, 1),
        meta(SIDE, SIDE),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_outer_programs_stay_in_bounds(name):
    fn, *inputs = CALLS[name]
    with tkernels.testing.record(compile=False) as launches:
        outputs(fn, tuple(inputs))
    assert launches
    for plan in launches.plans:
        memory = Nowhere(plan)
        for launch in plan.launches:
            interpreter._Run(launch, memory, OuterPrograms()).start()
        assert memory.furthest >= 2**31


def test_a_short_index_is_sorted_however_long_the_batch():
    with tkernels.testing.record(compile=False) as launches:
        tkernels.scatter(meta(SIDE, SIDE, 4), meta_indices(SIDE), 1, 4, deterministic=True)
    assert launches[0].name == "slot_kernel"
    assert launches.plans[0].buffers[1].shape == (SIDE,)
