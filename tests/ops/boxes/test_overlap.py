import itertools

import pytest
import torch
from torchvision import ops

import tkernels
from tests.support import FLOATS, INF, NAN, assert_equal, boxes, dtypes, far_apart, meta
from tkernels.runtime.mode import ORDINARY, use

MODES = ["iou", "iof", "giou", "diou", "ciou"]
TORCHVISION = {
    "iou": ops.box_iou,
    "giou": ops.generalized_box_iou,
    "diou": ops.distance_box_iou,
    "ciou": ops.complete_box_iou,
}


@pytest.mark.parametrize(
    ("n", "m"),
    [(1, 1), (3, 63), (3, 64), (19, 65), (5, 126), (18, 131), (300, 7), (9, 1028), (6, 2047)],
)
def test_equals_torchvision_bit_for_bit(backend, n, m):
    a, b = boxes(n), boxes(m)
    assert_equal(backend(tkernels.box_iou, a, b), ops.box_iou(a, b))


@pytest.mark.parametrize("mode", TORCHVISION)
@pytest.mark.parametrize("m", [5, 70])
@dtypes([torch.float32, torch.float64])
def test_modes(backend, mode, m, dtype):
    a, b = boxes(6).to(dtype), boxes(m).to(dtype)
    tolerance = {"rtol": 0, "atol": 4 * torch.finfo(dtype).eps}
    actual = backend(tkernels.box_iou, a, b, mode=mode)
    torch.testing.assert_close(actual, TORCHVISION[mode](a, b), **tolerance)


@pytest.mark.parametrize("copies", [1, 70])
def test_iof_divides_by_the_first_box_and_offset_counts_pixels(backend, copies):
    a, b = torch.tensor([[0, 0, 3, 1]]), torch.tensor([[3, 0, 9, 9]] * copies)
    assert backend(tkernels.box_iou, a, b, mode="iof").unique().tolist() == [0]
    assert backend(tkernels.box_iou, a, b, mode="iof", offset=1).unique().tolist() == [2 / 8]


@pytest.mark.parametrize("fmt", ["xywh", "cxcywh"])
@pytest.mark.parametrize("m", [5, 70])
def test_formats(backend, fmt, m):
    a, b = boxes(4).round(), boxes(m).round()
    converted = (ops.box_convert(x, "xyxy", fmt) for x in (a, b))
    assert_equal(backend(tkernels.box_iou, *converted, fmt), ops.box_iou(a, b))


@pytest.mark.parametrize(
    ("first", "second"),
    [((3, 5), (3, 67)), ((2, 1, 3), (3, 66)), ((5,), (2, 3, 2)), ((40, 2), (40, 3))],
)
def test_batches_broadcast(backend, first, second):
    a, b = boxes(*first), boxes(*second)
    assert_equal(backend(tkernels.box_iou, a, b), ops.box_iou(a, b))


@pytest.mark.parametrize("n", [1, 512, 700])
def test_aligned_is_the_diagonal(backend, n):
    a, b = boxes(2, n), boxes(n)
    assert_equal(backend(tkernels.box_iou, a, b, aligned=True), ops.box_iou(a, b).diagonal(0, 1, 2))


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.uint8, torch.int64, torch.float32),
        (torch.float16, torch.float64, torch.float64),
    ],
)
def test_mixed_dtypes(backend, first, second, result):
    a, b = (boxes(3) + 1).to(first), (boxes(68) + 1).to(second)
    assert_equal(backend(tkernels.box_iou, a, b), ops.box_iou(a.to(result), b.to(result)))


@dtypes(FLOATS)
def test_out_dtype_rounds_once_at_every_misalignment(backend, dtype):
    a, b = boxes(2, 9), boxes(2, 67)
    assert_equal(backend(tkernels.box_iou, a, b, out_dtype=dtype), ops.box_iou(a, b).to(dtype))


@pytest.mark.parametrize("m", [3, 70])
def test_views_are_read_in_place(backend, m):
    a, b = torch.cat([boxes(8), boxes(8)], 1)[::2, 4:], boxes(m).T.contiguous().T
    assert_equal(backend(tkernels.box_iou, a, b), ops.box_iou(a, b))
    assert_equal(
        backend(tkernels.box_iou, a[:1].expand(3, 4), b), ops.box_iou(a[:1], b).expand(3, m)
    )


@pytest.mark.parametrize("m", [3, 70])
def test_offsets_beyond_32_bits(backend, m):
    a, b = (boxes(3) + 1).byte(), boxes(m)
    assert_equal(backend(tkernels.box_iou, far_apart(a), b), ops.box_iou(a.float(), b))


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(("n", "m"), [(0, 5), (5, 0), (0, 100)])
def test_empty(backend, n, m):
    assert backend(tkernels.box_iou, boxes(n), boxes(m)).shape == (n, m)


def test_half_precision_areas_do_not_overflow(backend):
    a, b = torch.tensor([[[0, 0, 400, 400]], [[0, 0, 400, 200]]]).half()
    assert backend(tkernels.box_iou, a, b).item() == 0.5


@pytest.mark.parametrize("mode", ["iou", "iof", "giou"])
@pytest.mark.parametrize("offset", [0, 1, 1e-20])
def test_a_matrix_is_correctly_rounded_at_every_scale(backend, mode, offset):
    """Rows and tiles of moderate boxes divide without a range check, and all others with one."""
    scales = 2.0 ** torch.tensor([-72, -63, -40, -18, -12, 0, 17, 18, 40, 64])[:, None, None]
    corners = torch.rand(len(scales), 140, 2, 2).sort(2).values.flatten(2) * scales
    a, b = corners[:, :10], corners[:, 10:]
    a[:, 0], b[:, 0], a[:, 1, :2], b[:, 1, :2] = 0, 0, 0, 0
    a = a.flatten(0, 1)  # every scale of row meets every scale of tile
    with use(ORDINARY):  # the CPU path
        expected = tkernels.box_iou(a, b, mode=mode, offset=offset)
    assert_equal(backend(tkernels.box_iou, a, b, mode=mode, offset=offset), expected)


@pytest.mark.kernel
def test_a_large_matrix_has_four_waves_and_no_branch_between_its_divisions():
    from tkernels.testing import MachineCode

    with tkernels.testing.record() as launches:
        tkernels.box_iou(meta(4096, 4), meta(8732, 4))
    launch, code = launches[0].launch, MachineCode(launches[0].compiled)
    resident = 2**16 // (32 * launch.num_warps * -(-code.registers // 8) * 8)  # by registers
    assert launch.programs >= 4 * 132 * resident
    blocks = " ".join(each.opcode for each in code.instructions).split("BRA")
    counts = [[block.count(x) for x in ("MUFU.RCP", "FFMA", "FCHK")] for block in blocks]
    assert [8, 8 * 5, 0] in counts  # what the assembler makes of one division is [1, 5, 1]
    assert [1, 5, 1] in counts


def test_exact_quotients(backend):
    """Multiplying by a reciprocal would miss these, and flip a test against 0.5."""
    box = torch.tensor([[0.0, 0, k, 1] for k in range(1, 4097)])
    twice = box * torch.tensor([1, 1, 2, 1])
    assert (backend(tkernels.box_iou, box, box, aligned=True) == 1).all()
    assert (backend(tkernels.box_iou, box, twice, aligned=True) == 0.5).all()


@pytest.mark.parametrize(
    ("a", "b", "mode", "expected"),
    [
        *[([5, 5, 5, 5], [5, 5, 5, 5], mode, 0) for mode in MODES],
        ([0, 4, 4, 0], [10, 10, 14, 14], "iou", 0),
        ([4, 4, 0, 0], [0, 0, 4, 4], "iof", 0),
        ([4, 4, 0, 0], [0, 0, 4, 4], "giou", 0),
        ([0, 0, 0, 0], [2, 2, 2, 2], "giou", -1),
        ([1, 2, 7, 9], [1, 2, 7, 9], "ciou", 1),
        ([0, 0, INF, 1], [0, 0, 1, 1], "iou", 0),
    ],
)
def test_degenerate_boxes(backend, a, b, mode, expected):
    a, b = torch.tensor([[a], [b]], dtype=torch.float32)
    assert backend(tkernels.box_iou, a, b, mode=mode, eps=0).item() == expected


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_coordinate_gives_nan(backend, mode):
    others = torch.tensor([[0.0, 0, 2, 2], [7, 7, 9, 9], [1, 1, 1, 1]])
    broken = torch.tensor([[0.0, 0, 2, 2]] * 4).fill_diagonal_(NAN)
    for a, b in itertools.permutations([broken, others]):
        assert backend(tkernels.box_iou, a, b, mode=mode).isnan().all()


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((torch.ones(2, 5), boxes(2)), {}, ValueError, r"boxes1\[\.\.\., :4\]"),
        (
            (boxes(2), torch.ones(4)),
            {},
            ValueError,
            r"boxes2 must have shape \[\.\.\., N, 4\], got \[4\]",
        ),
        ((boxes(2), [[0, 0, 1, 1]]), {}, TypeError, "boxes2 must be a tensor, got list"),
        (
            (boxes(2).bool(), boxes(2)),
            {},
            TypeError,
            "boxes1 must have one of the dtypes.*got torch.bool",
        ),
        ((boxes(2).to_sparse(), boxes(2)), {}, TypeError, "boxes1 must be a dense tensor"),
        ((boxes(2, 1), boxes(3, 1)), {}, ValueError, r"must broadcast, got \[2\] and \[3\]"),
        ((boxes(2), boxes(3)), {"aligned": True}, ValueError, "must broadcast"),
        (
            (boxes(2), boxes(2).to("meta")),
            {},
            ValueError,
            "boxes2 must be on cpu like boxes1, got meta",
        ),
        ((boxes(2), boxes(2)), {"mode": ["iou"]}, ValueError, "mode must be one of"),
        ((boxes(2), boxes(2), "yxyx"), {}, ValueError, "fmt must be one of 'xyxy'.*got 'yxyx'"),
        ((boxes(2), boxes(2)), {"out_dtype": torch.int32}, TypeError, "out_dtype"),
        ((boxes(2), boxes(2)), {"eps": "small"}, TypeError, "eps must be a real number, got str"),
    ],
)
def test_errors(args, options, error, message):
    with pytest.raises(error, match=f"^box_iou: .*{message}"):
        tkernels.box_iou(*args, **options)
