"""What `nms` refuses, and what its launches look like."""

import collections
import itertools

import pytest
import torch

import tkernels
from tests.support import NAN, boxes, meta
from tkernels import nms


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"boxes": torch.zeros(3, 5)}, ValueError, r"pass boxes\[..., :4\]"),
        ({"boxes": meta(2**20 + 1, 4)}, ValueError, "at most 1048576 an image, got 1048577"),
        ({"boxes": boxes(2, 3), "scores": torch.ones(5, 3)}, ValueError, "must broadcast"),
        ({"scores": torch.ones(3, 1)}, ValueError, r"scores must have shape \[..., 3\]"),
        ({"scores": torch.ones(3).long()}, TypeError, "scores must have one of the dtypes"),
        ({"scores": meta(3)}, ValueError, "scores must be on cpu"),
        ({"labels": torch.ones(3).bool()}, TypeError, "labels must have one of the dtypes"),
        ({"labels": torch.tensor(1)}, ValueError, "labels must have shape"),
        ({"mask": torch.ones(3)}, TypeError, "mask must have one of the dtypes bool"),
        ({"iou_threshold": NAN}, ValueError, "iou_threshold must be a number"),
        ({"iou_threshold": torch.tensor([0.5])}, TypeError, "iou_threshold must be a real number"),
        ({"max_out": -1}, ValueError, "max_out must be from 0"),
        ({"max_out": 2.0}, TypeError, "max_out must be an integer or None, got float"),
        ({"fmt": "yxyx"}, ValueError, "fmt must be one of"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=f"^nms: .*{message}"):
        nms(**{"boxes": boxes(3), "scores": torch.ones(3), "iou_threshold": 0.5, **change})


@pytest.mark.kernel
@pytest.mark.parametrize(("shape", "rounds"), [((100_000,), 25), ((32, 80, 2000), 4)])
def test_scratch_grows_with_the_boxes_not_the_pairs(shape, rounds):
    scores = meta(*shape)
    with tkernels.testing.record(compile=False) as launches:
        nms(meta(*shape, 4), scores, 0.5, labels=meta(*shape, dtype=torch.int64))
    used = sum(each.numel * each.dtype.itemsize for each in launches.plans[0].buffers)
    assert used < 80 * scores.numel()
    assert len(launches) == 2 + 2 * rounds


@pytest.mark.kernel
def test_comparing_stops_at_max_out():
    """Once enough are kept, the programs of later chunks only look at the count."""

    def compared(n):
        with tkernels.testing.execute(
            configs={"nms_settle": {"CHUNK": 64, "num_warps": 1}}
        ) as runs:
            assert nms(boxes(n), torch.rand(n), 0.5, max_out=10).counts == 10
        return [run for run in runs if run.name == "compare_kernel"]

    first, *later = compared(512)
    assert len(later) == 7
    assert first.sectors_read > 10 * first.grid[0]
    assert [run.sectors_read for run in later] == [run.grid[0] for run in later]


@pytest.mark.kernel
def test_few_boxes_of_many_take_few_launches():
    with tkernels.testing.record(compile=False) as launches:
        nms(meta(2**20, 4), meta(2**20), 0.5, max_out=300)
    assert len(launches) == 12


@pytest.mark.kernel
def test_sizes_share_compilations():

    with tkernels.testing.record(compile=False) as launches:
        for shape in itertools.product([1, 2, 16], [1, 2, 32, 100, 500, 1000, 5000, 20000]):
            labels, mask = meta(*shape, dtype=torch.int64), meta(*shape, dtype=torch.bool)
            nms(
                meta(*shape, 4),
                meta(*shape),
                1 / sum(shape),
                labels=labels,
                mask=mask,
                max_out=sum(shape),
            )
    variants = {(each.name, each.launch.signature) for each in launches}
    assert max(collections.Counter(name for name, _ in variants).values()) <= 4


@pytest.mark.kernel
def test_comparing_needs_no_barrier_and_loads_whole_vectors():
    from tkernels.testing.audit import MachineCode

    with tkernels.testing.record(compile=False) as launches:
        nms(meta(16, 5001, 4), meta(16, 5001), 0.5, labels=meta(16, 5001, dtype=torch.int64))
    code = MachineCode(next(each for each in launches if each.name == "compare_kernel").compiled)
    assert code.widest("LDG") == code.widest("STG") == 128
    assert not any(opcode.startswith("BAR") for opcode in code.opcodes)


@pytest.mark.kernel
def test_a_batch_of_over_2_to_the_31_boxes_compiles():
    from tkernels.testing import audit

    with tkernels.testing.record(compile=False) as launches:
        nms(meta(2**22, 600, 4), meta(2**22, 600), 0.5)
    for each in launches:
        assert each.launch.index_dtype == torch.int64
        audit(each.compiled)
