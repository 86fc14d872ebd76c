"""Sizes and contention that only a GPU can show. Each test is rehearsed, small, on the CPU."""

import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

import tkernels
from tests.support import assert_equal, boxes


class Scale(NamedTuple):
    device: str
    side: int  # its square is beyond 2^31 on a GPU
    batch: int  # beyond 65,535 on a GPU
    repeats: int

    def randint(self, high, *shape, dtype=torch.int64):
        return torch.randint(high, shape, dtype=dtype, device=self.device)


GPU = pytest.param(Scale("cuda", 46_400, 70_000, 50), marks=[pytest.mark.cuda, pytest.mark.stress])


@pytest.fixture(params=[Scale("cpu", 48, 30, 2), GPU], ids=lambda scale: scale.device)
def scale(request):
    if request.param.device == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 32 * 2**30:
            pytest.skip("needs 32 GiB of GPU memory")
    return request.param


def ends(x):
    return torch.cat([x[:3], x[-3:]]).cpu()


def test_a_huge_elementwise_result(scale):
    a = scale.randint(100, scale.side, scale.side, dtype=torch.int8)
    for b in (a.flip(0), a[0], a[:, :1], a.T):
        assert tkernels.sub(a, b).equal(a - b)
    odd = a.flatten()[: scale.side**2 // 7 * 7].view(-1, 7)
    assert tkernels.sub(odd, odd[0]).equal(odd - odd[0])


@pytest.mark.parametrize("extra", [0, 1])
def test_a_huge_overlap_matrix(scale, extra):
    a, b = boxes(scale.side), boxes(scale.side + extra)
    iou = tkernels.box_iou(a.to(scale.device), b.to(scale.device))
    assert_equal(ends(iou), tkernels.box_iou(ends(a), b))
    assert_equal(ends(iou.T), tkernels.box_iou(ends(b), a))
    assigned = tkernels.assign_boxes(a.to(scale.device), b.to(scale.device), 0.0)
    assert_equal(assigned.scores, iou.amax(0))
    assert_equal(tkernels.argmax_match(iou, 0.0), assigned)


def test_a_huge_greedy_matching(scale):
    score = torch.zeros(scale.side, scale.side, dtype=torch.float16, device=scale.device)
    chosen = torch.randperm(scale.side, device=scale.device)
    score[torch.arange(scale.side, device=scale.device), chosen] = 1
    assert_equal(tkernels.bipartite_match(score).row_to_col, chosen)


def test_a_huge_scatter(scale):
    src = scale.randint(9, scale.side, scale.side, dtype=torch.int32)
    index = torch.arange(scale.side, device=scale.device).flip(0)
    assert_equal(ends(tkernels.scatter(src, index, 0, scale.side)), ends(src).flip(0))
    pairs = torch.arange(0, scale.side + 1, 2, device=scale.device)
    assert_equal(tkernels.segment_csr(src, pairs)[-1], src[-1] + src[-2])
    corner = torch.full((2, 2), scale.side - 1, device=scale.device)
    tkernels.scatter_nd_(src, corner, src.new_tensor([40, 50]))
    assert src[-1, -1] == 50


def test_a_long_batch(scale):
    gt, anchors = boxes(scale.batch, 3), boxes(scale.batch, 70)
    score = tkernels.box_iou(gt, anchors)
    calls = [
        (tkernels.box_iou, gt, anchors),
        (lambda *pair: tkernels.assign_boxes(*pair, force="bipartite").indices, gt, anchors),
        (lambda *pair: tkernels.nms(*pair, 0.3).indices, anchors, score[:, 0]),
        (lambda x: tkernels.bipartite_match(x).row_to_col, score),
        (lambda x: tkernels.linear_assignment(x, True).row_to_col, torch.rand_like(score)),
        (lambda x: tkernels.scatter_max(x, (x * 3).long(), 2, 4).arg, score),
    ]
    for call, *inputs in calls:
        assert_equal(ends(call(*(x.to(scale.device) for x in inputs))), call(*map(ends, inputs)))


@pytest.mark.parametrize("width", [1, 3, 16])
def test_contended_slots(scale, width):
    n = 20 * scale.batch
    src, index = scale.randint(8, n, width).float(), scale.randint(3, n)
    calls = [
        lambda src, index: tkernels.scatter(src, index, 0, 3),
        lambda src, index: tkernels.scatter_max(src, index, 0, 3).arg,
        lambda src, index: tkernels.scatter_nd(src[:3], index[:, None], src),
    ]
    for call in calls:
        expected = call(src.cpu(), index.cpu())
        for _ in range(scale.repeats):
            assert_equal(call(src, index).cpu(), expected)


def test_deterministic_sums_repeat(scale):
    n = 20 * scale.batch
    src, index = torch.randn(n, 4, device=scale.device), scale.randint(50, n)
    first = tkernels.scatter(src, index, 0, 50, deterministic=True)
    for _ in range(scale.repeats):
        assert_equal(tkernels.scatter(src, index, 0, 50, deterministic=True), first)


@pytest.mark.parametrize("kind", ["all equal", "few values", "one preference"])
def test_contended_columns(scale, kind):
    n = min(scale.side, 700)
    score = {
        "all equal": torch.ones(n, n),
        "few values": torch.randint(1, 4, (n, n)).float(),
        "one preference": torch.rand(n, 1) * torch.rand(n),
    }[kind]
    expected = tkernels.bipartite_match(score).row_to_col
    for _ in range(scale.repeats):
        assert_equal(tkernels.bipartite_match(score.to(scale.device)).row_to_col.cpu(), expected)


def test_a_bad_index_fails_and_says_why(scale):
    """In a process of its own, since a device assertion ends the CUDA context."""
    program = (
        f"import torch, tkernels; x = torch.ones(2, device={scale.device!r});"
        "print(tkernels.scatter(x, (x * 5).long(), 0, 3))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0
    assert ("IndexError" if scale.device == "cpu" else "device-side assert") in done.stderr
