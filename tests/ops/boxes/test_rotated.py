import enum
import itertools
import math

import pytest
import torch

import tkernels
from tests.ops.boxes import polygons
from tests.ops.boxes.polygons import (
    FIVE,
    FORMATS,
    PARTNERS,
    clipped,
    hard_pairs,
    in_format,
    scattered,
)
from tests.support import INF, NAN, assert_equal, boxes, dtypes, meta
from tkernels import box_iou
from tkernels.compat import torchvision as adapter
from tkernels.runtime import mode as modes

formats = pytest.mark.parametrize("fmt", FORMATS)
MEASURES = [(fmt, mode) for fmt in FORMATS for mode in ("iou", "iof")]


def on_cpu(*args, **kwargs):
    with modes.use(modes.ORDINARY):
        return box_iou(*args, **kwargs)


def of(partner, values):
    return values[:, [*PARTNERS].index(partner)]


@pytest.mark.parametrize(("fmt", "mode"), MEASURES)
def test_hard_pairs_agree_with_shapely(backend, fmt, mode):
    a, b = hard_pairs(50, fmt)
    a, b = torch.cat([a, b]), torch.cat([b, a])
    actual = backend(box_iou, a, b, fmt, mode=mode, aligned=True)
    assert ((actual >= 0) & (actual <= 1)).all()
    assert (of("copy", actual) == 1).all()
    assert fmt not in FIVE or not of("zero side", actual).any()
    assert_equal(actual, on_cpu(a, b, fmt, mode=mode, aligned=True))
    errors = (actual - clipped(a, b, fmt, mode)).abs()
    assert errors.max() <= 1e-4
    assert errors[[0, 1, 4]].max() <= 2e-6  # all but the thin ones


def test_four_corners_mean_their_hull(backend):
    """Random corners cross, and a third have one inside. On a coarse grid some are in line too."""
    a, b = torch.cat([torch.rand(2, 500, 8) * 50, torch.randint(4, (2, 500, 8))], 1)
    actual = backend(box_iou, a, b, "xyxyxyxy", aligned=True)
    assert_equal(actual, on_cpu(a, b, "xyxyxyxy", aligned=True))
    torch.testing.assert_close(actual.double(), clipped(a, b, "xyxyxyxy"), rtol=0, atol=2e-6)


def test_a_copy_with_its_corners_in_any_order_is_the_same_box(backend):
    orders = torch.tensor([*itertools.permutations(range(4))])
    crossed = torch.tensor([[0.0, 0, 4, 0, 0, 4, 4, 4]])
    given = torch.cat([crossed, torch.rand(200, 8) * 9 + torch.rand(200, 1) * 1e5])
    copies = given.view(-1, 4, 2)[:, orders].flatten(2)
    originals = given[:, None].expand_as(copies).flatten(0, 1)
    actual = backend(box_iou, originals, copies.flatten(0, 1), "xyxyxyxy", aligned=True)
    assert (actual == 1).all()
    assert backend(tkernels.nms, copies[0], torch.ones(24), 0.5, fmt="xyxyxyxy").counts == 1


@pytest.mark.sweep
@formats
def test_float64(backend, fmt):
    a, b = hard_pairs(10, fmt, torch.float64)
    actual = backend(box_iou, a, b, fmt, aligned=True)
    assert (of("copy", actual) == 1).all()
    assert_equal(actual, on_cpu(a, b, fmt, aligned=True))
    torch.testing.assert_close(actual, clipped(a, b, fmt), rtol=0, atol=1e-9)


@pytest.mark.parametrize("cols", [132, pytest.param(131, marks=pytest.mark.thorough), 7])
@pytest.mark.parametrize("fmt", ["cxcywha", "xyxyxyxy"])
def test_matrices(backend, fmt, cols):
    a, b = (in_format(scattered(*shape, extent=200), fmt) for shape in ((2, 19), (cols,)))
    b = b[b[:, 0].argsort()]  # so that some tiles are passed over
    actual = backend(box_iou, a, b, fmt)
    assert_equal(actual, on_cpu(a[:, :, None], b, fmt, aligned=True))
    expected = clipped(a[:, :, None], b, fmt)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-6)
    assert_equal(actual > 0, expected > 0)


@formats
def test_boxes_apart_give_exactly_0_though_their_bounds_meet(fmt):
    a = scattered(3000)
    beside = polygons.moved(a, torch.rand(3000) - 0.5, 1.01, math.pi * torch.randint(2, (3000,)))
    in_line = polygons.moved(a, 1.01, 0.0, math.pi * torch.randint(2, (3000,)))
    for b in (beside, in_line):
        assert not box_iou(in_format(a, fmt), in_format(b, fmt), fmt, aligned=True).any()


@formats
def test_at_angle_0_it_is_the_upright_result(backend, fmt):
    a, b = ((boxes(n) * 4).round() / 4 for n in (20, 132))
    centred = [
        torch.cat([(x[:, :2] + x[:, 2:]) / 2, x[:, 2:] - x[:, :2], 0 * x[:, :1]], 1) for x in (a, b)
    ]
    actual = backend(box_iou, *(in_format(x.double(), fmt) for x in centred), fmt)
    torch.testing.assert_close(actual, on_cpu(a, b), rtol=1e-6, atol=0)


@pytest.mark.interpreted
def test_quadrilaterals_run_either_way_from_any_corner(backend):
    rays = (torch.arange(4) + torch.rand(2, 200, 4) * 0.9) * math.pi / 2
    circles = torch.stack([rays.cos(), rays.sin()], -1) * 20 + torch.rand(2, 200, 1, 2) * 30
    a, b = circles * torch.tensor([1, 0.3])
    a[:20, 1] = a[:20, 0]  # triangles
    for x, y in ((a, b), (a.flip(1), b), (a.roll(1, 1), b.flip(1))):
        x, y = x.flatten(1), y.flatten(1)
        actual = backend(box_iou, x, y, "xyxyxyxy", aligned=True)
        torch.testing.assert_close(actual.double(), clipped(x, y, "xyxyxyxy"), rtol=0, atol=1e-6)


@pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr"])
def test_the_formats_are_torchvisions(fmt):
    ops, given = pytest.importorskip("torchvision.ops"), in_format(scattered(30), fmt)
    quadrilaterals = ops.box_convert(given, fmt, "xyxyxyxy")
    expected = box_iou(quadrilaterals, quadrilaterals, "xyxyxyxy")
    name = enum.Enum("BoundingBoxFormat", [fmt.upper()])[fmt.upper()]
    torch.testing.assert_close(adapter.box_iou(given, given, name), expected)


def test_positive_radians_turn_clockwise_on_the_image():
    bar, below_right = torch.tensor([[0, 0, 20, 2, 0.8], [5, 5, 1, 1, 0]])
    assert box_iou(below_right, bar, "cxcywha", mode="iof", aligned=True) == 1


def probiou(a, b, fmt):
    """As the paper has it, in float64."""
    points = [polygons.corners(x, fmt) for x in (a, b)]
    gap = points[0].mean(-2) - points[1].mean(-2)
    first, second = (x.mT @ x / 12 for x in (x - x.mean(-2, keepdim=True) for x in points))
    mean = (first + second) / 2
    distance = (gap * torch.linalg.solve(mean, gap)).sum(-1) / 8
    distance = distance + (mean.det() / (first.det() * second.det()).sqrt()).log() / 2
    return 1 - (-(-distance).expm1()).relu().sqrt()


@pytest.mark.parametrize("fmt", FIVE)
def test_probiou(backend, fmt):
    a, b = hard_pairs(20, fmt)
    actual = backend(box_iou, a, b, fmt, mode="probiou", aligned=True)
    assert (of("copy", actual) == 1).all()
    assert not of("zero side", actual).any()
    assert ((actual >= 0) & (actual <= 1)).all()
    errors = (actual[:, :-1] - probiou(a[:, :-1], b[:, :-1], fmt)).abs()
    assert errors.max() <= 1e-4
    assert errors[[0, 1, 4]].max() <= 2e-6


@pytest.mark.interpreted
@pytest.mark.parametrize(("fmt", "mode"), [*MEASURES, ("xywhr", "probiou")])
@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_number_that_is_not_finite_gives_nan(backend, fmt, mode, bad):
    good = in_format(scattered(1), fmt)
    spoilt = good.where(~torch.eye(good.shape[1], dtype=torch.bool), bad)
    spoilt = spoilt[[0, 1, 4]] if bad == -INF and fmt in FIVE else spoilt  # else a side of 0
    for a, b in ((spoilt, good), (good, spoilt), (spoilt, good + 1000)):
        assert backend(box_iou, a, b, fmt, mode=mode).isnan().all()


@pytest.mark.interpreted
@pytest.mark.parametrize("fmt", FIVE)
@pytest.mark.parametrize("mode", ["iou", "iof", "probiou"])
def test_negative_sides_and_extreme_angles(backend, fmt, mode):
    box = torch.tensor([[1.0, 2, 8, 4, 0]])
    inverted = box * torch.tensor([[1, 1, -1, 1, 1], [1, 1, -1, -1, 1]])
    assert not backend(box_iou, inverted, torch.cat([box, inverted]), fmt, mode=mode).any()
    turned = box + torch.tensor([1e-45, 1e-30, 1e9, -3e38])[:, None] * torch.eye(5)[4]
    actual = backend(box_iou, turned, torch.cat([box, turned]), fmt, mode=mode)
    assert (actual[:, 1:].diagonal() == 1).all()
    assert (actual[:2, 0] == 1).all()
    assert ((actual >= 0) & (actual <= 1)).all()


@pytest.mark.interpreted
@formats
@dtypes([torch.float16, torch.bfloat16, torch.int32])
def test_other_dtypes_and_strides(backend, fmt, dtype):
    a, b = in_format(scattered(9), fmt, dtype), in_format(scattered(70), fmt)
    wider = torch.cat([a, a], 1)[:, : a.shape[1]]
    actual = backend(box_iou, wider, b.T.contiguous().T, fmt, out_dtype=torch.float16)
    assert_equal(actual, on_cpu(a.float(), b, fmt).half())


@formats
@pytest.mark.parametrize("shapes", [((0,), (3,)), ((2,), (0,)), ((0, 2), (3,))], ids=str)
def test_no_boxes(fmt, shapes):
    a, b = (in_format(scattered(*shape), fmt).requires_grad_() for shape in shapes)
    out = box_iou(a, b, fmt)
    assert out.shape == (*shapes[0], *shapes[1])
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), (a, b)))


@pytest.mark.kernel
@pytest.mark.parametrize(("fmt", "mode"), [("xywhr", "iou"), ("cxcywha", "probiou")])
def test_a_matrix_is_one_launch_with_no_temporary(fmt, mode):
    with tkernels.testing.record() as launches:
        box_iou(meta(500, 5), meta(200_000, 5), fmt, mode=mode)
    (plan,) = launches.plans
    assert (len(plan.steps), [*plan.buffers]) == (1, [*plan.results])
    tkernels.testing.audit(launches[0].compiled)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (5, {}, r"pass boxes1\[..., :4\]; .* fmt='cxcywhr' or 'xywhr' or 'cxcywha'$"),
        (8, {}, r"pass boxes1\[..., :4\]; .* fmt='xyxyxyxy'$"),
        (6, {"fmt": "cxcywha"}, r"must have 5 coordinates .* pass boxes1\[..., :5\]$"),
        (4, {"fmt": "xywhr"}, "must have 5 coordinates"),
        (5, {"fmt": "xywhr", "mode": "giou"}, "for fmt='xywhr', must be one of .*'probiou'"),
        (8, {"fmt": "xyxyxyxy", "mode": "probiou"}, "must be one of 'iou', 'iof', got 'probiou'"),
        (4, {"mode": "probiou"}, "mode must be one of .*'ciou', got 'probiou'"),
        (5, {"fmt": "xywhr", "offset": 1}, "offset must be 0 for fmt='xywhr'"),
    ],
)
def test_refusals(columns, options, message):
    with pytest.raises(ValueError, match=message):
        box_iou(torch.ones(2, columns), torch.ones(2, columns), **options)
