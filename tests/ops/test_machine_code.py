"""What the streaming kernels must look like on an H100. Scatter and NMS have their own tests."""

import pytest
import torch

import tkernels
from tests.support import FLOATS, dtypes, meta

pytestmark = pytest.mark.kernel


def only_launch(fn, *args, **options):
    with tkernels.testing.record() as launches:
        fn(*args, **options)
    (plan,), (launch,) = launches.plans, launches
    assert plan.buffers == plan.results
    tkernels.testing.audit(launch.compiled)
    return launch.compiled, tkernels.testing.MachineCode(launch.compiled)


@pytest.mark.parametrize("columns", [8400, 8401, 8402, 8403, 8732])
@dtypes([torch.float32, torch.float16])
def test_iou_stores_are_wide_for_any_column_count(columns, dtype):
    _, code = only_launch(tkernels.box_iou, meta(4096, 4), meta(columns, 4), out_dtype=dtype)
    assert code.widest("STG") == 128


@pytest.mark.parametrize("fn", [tkernels.box_iou, tkernels.div])
def test_division_is_correctly_rounded(fn):
    ptx = only_launch(fn, meta(4096, 4), meta(4096, 4))[0].asm["ptx"]
    assert "div.rn.f32" in ptx
    if fn is tkernels.box_iou:  # which spells out the assembler's division: see test_division.py
        reciprocal = "rcp.approx.ftz.f32"
        assert ptx.count("fma.rn.f32") == 5 * ptx.count(reciprocal) > 0
        ptx = ptx.replace(reciprocal, "")
    assert not any(rough in ptx for rough in ("div.full", "div.approx", "rcp.approx", ".ftz"))


LAYOUTS = {
    "flat and odd": lambda dtype: (meta(2**20 + 1, dtype=dtype),) * 2,
    "row": lambda dtype: (meta(999, 1024, dtype=dtype), meta(1024, dtype=dtype)),
    "odd row": lambda dtype: (meta(999, 1023, dtype=dtype), meta(1023, dtype=dtype)),
    "column": lambda dtype: (meta(999, 1024, dtype=dtype), meta(999, 1, dtype=dtype)),
    "transposed": lambda dtype: (meta(512, 1024, dtype=dtype), meta(1024, 512, dtype=dtype).T),
    "beyond 2^31": lambda dtype: (meta(70_000, 2**16, dtype=dtype), meta(2**16, dtype=dtype)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@dtypes([torch.int8, *FLOATS[1:3]])
def test_elementwise_accesses_are_wide(layout, dtype):
    _, code = only_launch(tkernels.add, *LAYOUTS[layout](dtype))
    assert code.widest("LDG") == code.widest("STG") == 128


@pytest.mark.parametrize("batch", [32, 70_000])
def test_matching_takes_few_launches(batch):
    def count(fn, *args, **options):
        with tkernels.testing.record(compile=False) as launches:
            fn(*args, **options)
        return sum(len(plan.steps) for plan in launches.plans)

    gt, anchors = meta(batch, 40, 4), meta(8732, 4)
    assert 1 <= count(tkernels.bipartite_match, meta(batch, 40, 8732)) <= 3
    for force, most in (("none", 1), ("ties", 3), ("best", 3), ("bipartite", 5)):
        assert 1 <= count(tkernels.assign_boxes, gt, anchors, force=force) <= most
