"""The short path against the general one, call by call, as sizes wander.

A size function that forgets a number or a size class makes a template that is wrong only for some
later size. So each call is compared with its own plan: kernels, grids, arguments and buffers. That
compiles and runs nothing, so it reaches far more sizes and configurations than values could.
"""

import bisect
import contextlib
import math
import os
import random
import weakref

import pytest
import torch
from torch import empty

pytest.importorskip("triton")

import tkernels
from perf.timing.stub import Stub
from tests.support import meta, meta_indices
from tests.tuning.fixtures import cache, entry  # noqa: F401
from tkernels.runtime.arguments import Const, leaves
from tkernels.runtime.operator import Operator
from tkernels.runtime.plan import Launch, Operand
from tkernels.tuning import catalog, lookup, store

pytestmark = pytest.mark.kernel

CALLS = int(os.environ.get("TKERNELS_DENSE_CALLS", "60"))
"""For each case. Raise it to a few thousand after changing a size function."""


def _passed(compiled_for, given, address):
    if isinstance(compiled_for, tuple):
        return [_passed(*pair, address) for pair in zip(compiled_for, given, strict=True)]
    if isinstance(compiled_for, Operand):
        return address(given)
    assert isinstance(given, int) or not isinstance(compiled_for, int)
    return None if isinstance(compiled_for, Const) else given


class Witness(Stub):
    """Compiles nothing, and fails if a call on the short path differs from its plan."""

    def __init__(self):
        super().__init__()
        self.served, self.traced, self._allocate = [], 0, self.allocate
        self.steps, self.buffers = [], []
        self.allocate = self._noted

    def torch_step(self, fn, n_written):
        return lambda *tensors: self.steps.append((fn, *map(id, tensors)))

    def template(self, examples, scalars):
        self.traced += 1
        return super().template(examples, scalars)

    def _noted(self, *described):
        self.buffers.append(self._allocate(*described))
        return self.buffers[-1]

    def prepare(self, launch):
        def start(*given):
            self.steps.append((launch.signature, given[:9], _passed(launch.args, given[9:], id)))

        return start, "function", "metadata"

    def watch(self, operator, short_path):
        def watched(args):
            self.steps, self.buffers = [], []
            if (output := short_path(args)) is not None:
                self._compare(operator, args, output)
            return output

        return watched

    def _compare(self, operator, args, output):
        self.served.append(operator.name)
        operator.check(*args)
        usual = [x.view(-1).view(x.shape) if torch.is_tensor(x) else x for x in args]
        plan, values = operator.trace(usual, self.gpu), [*args, *self.buffers]

        def address(operand):
            return id(values[operand.number])

        assert [Operand.of(x, n) for n, x in enumerate(values) if n >= len(args)] == plan.buffers
        assert [*map(id, leaves(output))] == [*map(address, plan.results)]
        assert self.steps == [
            (x.signature, (x.programs, 1, 1, 0, "function", "metadata", None, None, None),
             _passed(x.args, x.args, address))
            if isinstance(x, Launch) else (x.fn, *map(address, (*x.writes, *x.reads)))
            for x in plan.steps
        ]  # fmt: skip


@pytest.fixture
def witness(monkeypatch):
    stub = Witness()
    for operator in Operator.by_name.values():
        if operator.short_path is not None:
            monkeypatch.setattr(operator, "short_path", stub.watch(operator, operator.short_path))
    with stub.installed():
        yield stub


@pytest.fixture(params=["heuristic", "tuned"])
def configurations(request, monkeypatch):
    """Tuned, a problem gets any of a few configurations, whatever its sizes."""

    def tuned(space):
        few = random.Random(space.name).sample(space.candidates(), 3)
        return lambda gpu, dtype, *sizes, **named: few[hash((*sizes, *named.values())) % 7 % 3]

    for space in catalog.spaces().values() if request.param == "tuned" else ():
        assert space.sizes  # read from the real heuristic's signature
        monkeypatch.setitem(vars(space), "heuristic", tuned(space))
    lookup._entries.cache_clear()
    yield
    lookup._entries.cache_clear()
    lookup.refresh()


class Draw(random.Random):
    """Sizes that often repeat, coincide or sit beside a power of two."""

    def __init__(self, seed):
        super().__init__(seed)
        self.recent = [2]

    def size(self, most, least=1):
        edge = 2 ** self.randrange(most.bit_length()) + self.choice((-1, 0, 0, 1))
        ways = self.choice(self.recent[-6:]), edge, self.randint(1, 5), self.randint(1, most)
        self.recent.append(min(max(self.choice(ways), least), most))
        return self.recent[-1]

    def placed(self, *shape, dtype=torch.float32):
        """A tensor that is now and then misaligned."""
        skipped = self.random() < 0.15
        return empty(math.prod(shape) + skipped, dtype=dtype)[int(skipped) :].view(shape)

    def threshold(self):
        return self.choice((0.5, 0.0, 1.0, 2.0, -0.25, self.random()))


def mask(*shape):
    return empty(shape, dtype=torch.bool)


def index(n, dtype=torch.int64):
    return empty(n, dtype=dtype)


def overlap(draw, dtype=torch.float32, **options):
    rows, cols = draw.placed(draw.size(3000), 4, dtype=dtype), draw.placed(draw.size(5000), 4)
    tkernels.box_iou(rows, cols, eps=draw.threshold(), **options)


def overlap_loss(draw):
    n = draw.size(9000)
    tkernels.box_iou_loss(empty(n, 4, requires_grad=True), empty(n, 4), eps=draw.threshold())


def nms(draw, batch=(), dtype=torch.float32, all_options=False):
    shape = *[draw.size(3) for _ in batch], draw.size(6000)
    options = {}
    if all_options:
        options = {"labels": index(shape), "mask": mask(*shape), "max_out": draw.size(9000)}
    tkernels.nms(draw.placed(*shape, 4, dtype=dtype), empty(shape), draw.threshold(), **options)


def assign(draw, force, gt_batch=False, anchor_batch=False, masked=False, **options):
    batch, rows, cols = [draw.size(9)] * gt_batch, draw.size(200), draw.size(9000)
    masks = {"gt_mask": mask(*batch, rows), "anchor_mask": mask(*batch, cols)} if masked else {}
    low, high = sorted((draw.threshold(), draw.threshold()))
    tkernels.assign_boxes(
        draw.placed(*batch, rows, 4), empty(*batch * anchor_batch, cols, 4), high, low,
        force=force, force_above=draw.threshold(), **masks, **options,
    )  # fmt: skip


def matrices(draw, most_cols, batch=False, masked=False, dtype=torch.float32):
    *batch, rows, cols = shape = *[draw.size(5)] * batch, draw.size(150), draw.size(most_cols)
    masks = {"row_mask": mask(*batch, rows), "col_mask": mask(*batch, cols)} if masked else {}
    return draw.placed(*shape, dtype=dtype), masks


def greedy(draw, order="score", **layout):
    score, masks = matrices(draw, 140_000, **layout)
    tkernels.bipartite_match(score, draw.threshold(), order=order, **masks)


def hungarian(draw, maximize=False, limited=False, **layout):
    cost, masks = matrices(draw, 4096, **layout)
    limit = draw.threshold() if limited else None
    tkernels.linear_assignment(cost, maximize, limit=limit, **masks)


def graph(draw, rank):
    features = [draw.size(140)] if rank == 2 else [draw.size(9, 2) for _ in range(rank - 1)]
    return draw.size(1500, 2), draw.size(700, 2), features


def scatter(draw, function, *options, rank=2, dtype=torch.float32, **named):
    edges, nodes, features = graph(draw, rank)
    src = empty(edges, *features, dtype=dtype, requires_grad=dtype.is_floating_point)
    out = next(leaves(function(src, index((2, edges))[1], 0, nodes, *options, **named)))
    if out.requires_grad:
        out.backward(torch.empty_like(out))


def message_passing(draw, reduce, rank=2, weighted=False, dtype=torch.float32):
    edges, nodes, features = graph(draw, rank)
    index_dtype = torch.int32 if rank == 3 else torch.int64
    x = empty(draw.size(700, 2), *features, dtype=dtype, requires_grad=dtype.is_floating_point)
    weight = empty(edges, *features[:-1]) if weighted else None
    ends = index((2, edges), index_dtype)  # so the second is not always aligned
    out = tkernels.gather_scatter(x, *ends, nodes, reduce, weight=weight)
    if out.requires_grad:
        out.backward(torch.empty_like(out))


def elementwise(draw, function, a, b, dtype=torch.float32, alpha=False):
    """Each letter of `a` and `b` is an axis. A type stands for a number."""
    sizes = {letter: draw.size(most, 2) for letter, most in zip("nmk", (900, 70, 40), strict=True)}

    def operand(axes):
        if isinstance(axes, type):
            return axes(draw.choice((sizes["n"], draw.threshold())))
        return draw.placed(*[sizes.get(axis, 1) for axis in axes], dtype=dtype)

    function(operand(a), operand(b), **{"alpha": draw.threshold()} if alpha else {})


def case(operators, run, *args, **options):
    words = [run.__name__, *(getattr(x, "__name__", x) for x in args), *options.items()]
    name = "-".join("=".join(map(str, x)) if isinstance(x, tuple) else x for x in words)
    return pytest.param(set(operators.split()), lambda draw: run(draw, *args, **options), id=name)


SUM, BOTH_TERMS = "scatter scatter_spread", "scatter_tally scatter_spread"
CASES = [
    case("arithmetic", elementwise, tkernels.add, "n", "n"),
    case("arithmetic", elementwise, tkernels.add, "nmk", "nmk", alpha=True),
    case("arithmetic", elementwise, tkernels.mul, "nm", float, dtype=torch.int8),
    case("arithmetic", elementwise, tkernels.sub, int, "nm", dtype=torch.int32),
    case("arithmetic", elementwise, tkernels.div, "nm", "m", dtype=torch.float16),
    case("arithmetic", elementwise, tkernels.maximum, "1", "nm"),
    case("predicate", elementwise, tkernels.lt, "n1", "m"),
    case("predicate", elementwise, tkernels.eq, "1m1", "n1k", dtype=torch.float64),
    case("predicate", elementwise, tkernels.ge, "nmk", "n1k", dtype=torch.uint8),
    case("box_iou", overlap),
    case("box_iou", overlap, dtype=torch.float64, mode="ciou", offset=1),
    case("box_iou", overlap, dtype=torch.uint8, out_dtype=torch.bfloat16, fmt="cxcywh"),
    case("box_iou", overlap_loss),
    case("nms", nms),
    case("nms", nms, all_options=True, dtype=torch.float64),
    case("nms", nms, batch="B", all_options=True),
    case("assign_boxes", assign, "none"),
    case("assign_boxes", assign, "ties", masked=True, offset=1),
    case("assign_boxes", assign, "none", gt_batch=True),
    case("assign_boxes", assign, "ties", gt_batch=True, masked=True),
    case("assign_boxes", assign, "best", gt_batch=True, anchor_batch=True, masked=True),
    case("bipartite_match", greedy),
    case("bipartite_match", greedy, "rows", masked=True, dtype=torch.float16),
    case("bipartite_match", greedy, batch=True, masked=True, dtype=torch.float64),
    case("linear_assignment", hungarian),
    case("linear_assignment", hungarian, maximize=True, limited=True, masked=True),
    case("linear_assignment", hungarian, batch=True, limited=True, masked=True),
    case(SUM, scatter, tkernels.scatter, "sum", rank=1),
    case(SUM, scatter, tkernels.scatter, "sum", dtype=torch.bfloat16, out_of_range="skip"),
    case("scatter", scatter, tkernels.scatter, "mean", rank=3),
    case(f"scatter {BOTH_TERMS}", scatter, tkernels.scatter, "max"),
    case("scatter", scatter, tkernels.scatter, "min", dtype=torch.int32),
    case("scatter", scatter, tkernels.scatter, "sum", dtype=torch.uint8),
    case("scatter", scatter, tkernels.scatter, "sum", dtype=torch.bool, deterministic=True),
    case("scatter_arg scatter_spread", scatter, tkernels.scatter_max),
    case("scatter_arg scatter_spread", scatter, tkernels.scatter_min, rank=3, dtype=torch.float64),
    case(f"scatter_exp {BOTH_TERMS}", scatter, tkernels.scatter_softmax),
    case("scatter_exp scatter_spread", scatter, tkernels.scatter_logsumexp, rank=1),
    case("gather_scatter", message_passing, "sum", weighted=True),
    case("gather_scatter", message_passing, "sum", rank=3, weighted=True, dtype=torch.float16),
    case("gather_scatter", message_passing, "mean"),
    case("gather_scatter", message_passing, "mean", rank=3, weighted=True),
    case("gather_scatter", message_passing, "max", rank=3, weighted=True),
    case("gather_scatter", message_passing, "min", rank=1, dtype=torch.int64),
]


@pytest.mark.parametrize(("operators", "run"), CASES)
def test_it_launches_what_the_general_path_plans(operators, run, configurations, witness):
    draw = Draw(CALLS)
    for number in range(CALLS):
        if number % 200 == 0:  # which numbers a template confuses depends on its first examples
            witness.templates.clear()
        run(draw)
    for name in operators:
        assert witness.served.count(name) > CALLS * 0.8, name


def test_new_sizes_and_thresholds_are_soon_traced_no_more(witness):
    for n in range(300):
        tkernels.assign_boxes(empty(2 + n % 9, 4), empty(100 + n, 4), 0.5 + n / 999, force="ties")
    assert witness.served == ["assign_boxes"] * 300
    assert witness.traced <= 6


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_a_training_step_on_a_graph_stays_on_it(witness, monkeypatch, reduce):
    monkeypatch.delattr(Operator, "_run_general")
    for edges in (50, 51):
        x, (source, target) = empty(20, 8, requires_grad=True), index((2, edges))
        weight = tkernels.scatter_softmax(empty(edges), target, 0, 20)
        out = tkernels.gather_scatter(x, source, target, 20, reduce, weight=weight)
        out.backward(torch.empty_like(out))
    assert len(witness.served) >= 6


def test_so_do_lists_of_images_with_the_same_anchors(witness):
    tkernels.assign_boxes([empty(3, 4), empty(5, 4)], [empty(70, 4)] * 2, force="ties")
    assert witness.served == ["assign_boxes"]


def test_a_threshold_that_equals_a_size_does_not_take_its_place(witness):
    for n in (2, 3, 4, 2):
        tkernels.nms(empty(9, 4), empty(9), float(n), max_out=n)
        tkernels.bipartite_match(empty(n, 9), float(n))
    assert len(witness.served) == 8


def test_an_operator_may_be_given_an_int_for_a_float(witness):
    for eps in (1, 2**53 + 1, 0.5, 0.25, 3):
        args = empty(3, 4), empty(70, 4), None, eps, "xyxy", "diou", "pairwise", None
        assert torch.ops.tkernels.box_iou(*args).shape == (3, 70)
    assert len(witness.served) >= 2


GROWN = {  # the smallest sizes, and the operator's arguments for any
    "arithmetic": ((2, 2), lambda n, m: (meta(n, m), meta(m), None, None, "add", None)),
    "predicate": ((2,), lambda n: (meta(n), None, 1.0, None, "lt", torch.bool)),
    "box_iou": ((1, 1), lambda n, m: (
        meta(n, 4), meta(m, 4), None, 0.0, "xyxy", "iou", "pairwise", None)),
    "nms": ((1, 1, 1), lambda b, n, most: (
        meta(b, n, 4), meta(b, n), meta(b, n), None, 0.5, most, "xyxy", "iou")),
    "assign_boxes": ((1, 1, 1), lambda b, n, m: (
        meta(b, n, 4), meta(b, m, 4), None, None, None, 0.5, 0.5, 0.0, "ties", "xyxy")),
    "bipartite_match": ((1, 1, 1), lambda *shape: (meta(*shape), None, None, None, 0.0, "score")),
    "linear_assignment": ((1, 1, 1), lambda *shape: (meta(*shape), None, None, None, False, None)),
    "scatter_arg": ((2, 2, 1), lambda e, n, f: (
        meta(e, f), meta_indices(e), 0, n, "max", "error", None, None)),
    "gather_scatter": ((2, 2, 2, 1), lambda s, e, n, f: (
        meta(s, f), None, None, None, meta_indices(e), meta_indices(e), *[None] * 4,
        "error", "error", False, n, "mean", "message")),
}  # fmt: skip


@pytest.mark.parametrize("name", GROWN)
def test_the_largest_calls_that_it_takes_have_32_bit_indices(name):
    (smallest, arguments), operator, stub = GROWN[name], Operator.by_name[name], Stub()
    size_function = operator.short_path.__self__._import_size_function()
    for axis, least in enumerate(smallest):

        def grown(size, axis=axis):
            return arguments(*smallest[:axis], size, *smallest[axis + 1 :])

        def is_refused(size):
            return size_function(stub, torch.float32, *grown(size)) is None

        largest = bisect.bisect(range(2**33), False, lo=least, key=is_refused) - 1
        assert largest >= 4096
        plan = operator.trace(grown(largest), stub.gpu)
        assert {launch.index_dtype for launch in plan.launches} == {torch.int32}


def test_a_template_holds_no_tensor(witness):
    held = weakref.ref(boxes := empty(70, 4))
    tkernels.nms(boxes, empty(70), 0.5)
    del boxes
    assert witness.served == ["nms"]
    assert held() is None


def test_a_lone_row_may_have_any_stride(witness):
    for cost in (empty(1, 8)[:, :5], empty(3, 5), empty(5, 1).T):
        tkernels.bipartite_match(cost)
    assert len(witness.served) == 3


def test_it_follows_the_tuning_cache(witness):
    def warps():
        tkernels.linear_assignment(empty(200, 200))
        return witness.steps[0][0][1]

    assert warps() == 4
    sizes = {"problems": 1, "side": 512}
    store.save(entry(space="augment", sizes=sizes, config={"num_warps": 2}))
    lookup.refresh()  # or a second would have to pass
    assert warps() == 2


class Marked(torch.Tensor):
    pass


def unlike(x):
    """Tensors of the shape and dtype of `x`, whose memory is not laid out as a template's."""
    yield empty(x.shape[::-1], dtype=x.dtype).T
    yield x[:1].expand(x.shape)


def test_tensors_that_it_must_leave_alone(witness):
    gt, anchors = empty(3, 4), empty(70, 4)
    tkernels.box_iou(gt, anchors)
    for other in unlike(anchors):
        tkernels.box_iou(gt, other)
    tkernels.box_iou(gt, anchors[:0])
    tkernels.box_iou(gt, anchors, eps=float("nan"))
    assert witness.served == ["box_iou"]


@pytest.mark.parametrize("wrap", [torch._neg_view, lambda x: torch._efficientzerotensor(x.shape)])
def test_memory_that_does_not_hold_its_values_is_not_read(witness, wrap):
    tkernels.box_iou(empty(3, 4), anchors := empty(70, 4))
    short_path = Operator.by_name["box_iou"].short_path
    options = None, 1e-7, "xyxy", "iou", "pairwise", None
    assert short_path((empty(3, 4), anchors, *options)) is not None
    assert short_path((wrap(empty(3, 4)), anchors, *options)) is None


def test_autograd_subclasses_and_modes_still_see_the_call(witness):
    gt, anchors = empty(3, 4), empty(70, 4)
    learnt = empty(3, 4, requires_grad=True)
    for context in (contextlib.nullcontext, torch.no_grad, torch.inference_mode) * 2:
        with context():
            assert not tkernels.box_iou(gt, anchors).requires_grad
            assert tkernels.box_iou(learnt, anchors).requires_grad == torch.is_grad_enabled()
    assert len(witness.served) == 12
    assert type(tkernels.box_iou(gt.as_subclass(Marked), anchors)) is Marked
    assert torch.vmap(tkernels.box_iou, (0, None))(empty(2, 3, 4), anchors).shape == (2, 3, 70)
    with tkernels.testing.record(compile=False) as recorded:
        tkernels.box_iou(gt, anchors)
    assert len(recorded.plans) == 1


def _with_sizes_changed(args):
    """Each tensor in turn, with one axis longer or shorter, or with an axis more or fewer."""
    for n, x in enumerate(args):
        shapes = [(2, *x.shape), x.shape[1:]] if torch.is_tensor(x) else []
        for axis, size in enumerate(getattr(x, "shape", ())):
            shapes += [(*x.shape[:axis], to, *x.shape[axis + 1 :]) for to in (0, 1, size + 1)]
        for shape in shapes:
            yield *args[:n], empty(shape, dtype=x.dtype), *args[n + 1 :]


def _outcome(run, args):
    try:
        return [x.shape for x in leaves(run(*args))]
    except (ValueError, TypeError) as error:
        return str(error)


NEARLY = {
    "add": (tkernels.add, empty(16, 3), empty(16, 3)),
    "lt": (tkernels.lt, empty(16, 5, 3), empty(16, 1, 3)),
    "box_iou": (tkernels.box_iou, empty(3, 4), empty(70, 4)),
    "box_iou_loss": (tkernels.box_iou_loss, empty(9, 4), empty(9, 4)),
    "nms": (
        lambda boxes, scores, a, b: tkernels.nms(boxes, scores, 0.5, labels=a, mask=b),
        empty(2, 9, 4), empty(2, 9), index((2, 9)), mask(2, 9),
    ),
    "assign_boxes": (
        lambda gt, anchors, a, b: tkernels.assign_boxes(gt, anchors, gt_mask=a, anchor_mask=b),
        empty(2, 3, 4), empty(2, 9, 4), mask(2, 3), mask(2, 9),
    ),
    "bipartite_match": (
        lambda score, a, b: tkernels.bipartite_match(score, row_mask=a, col_mask=b),
        empty(2, 3, 9), mask(2, 3), mask(2, 9),
    ),
    "linear_assignment": (
        lambda cost, a, b: tkernels.linear_assignment(cost, row_mask=a, col_mask=b),
        empty(3, 9), mask(3), mask(9),
    ),
    "scatter": (lambda src, at: tkernels.scatter(src, at, 0, 5), empty(9, 3), index(9)),
    "gather_scatter": (
        lambda x, a, b, weight: tkernels.gather_scatter(x, a, b, 5, weight=weight),
        empty(4, 2, 3), index(9), index(9), empty(9, 2),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", NEARLY)
def test_sizes_that_do_not_fit_are_refused_as_ever(witness, name):
    run, *good = NEARLY[name]
    calls = [good, *_with_sizes_changed(good)]
    with tkernels.testing.record(compile=False):
        expected = [_outcome(run, args) for args in calls]
    assert sum(isinstance(outcome, str) for outcome in expected) > 2
    for args, outcome in zip(calls * 2, expected * 2, strict=True):
        assert _outcome(run, args) == outcome


@pytest.mark.filterwarnings("ignore:.*(prototype|beta):UserWarning")
def test_scalars_options_and_layouts_are_refused_as_ever(witness):
    boxes, scores, at = empty(9, 4), empty(9), index(9)
    nested = torch.nested.nested_tensor([scores, scores])
    for _ in range(2):
        tkernels.nms(boxes, scores, 0.5)
        tkernels.nms(boxes, scores, 0.5, max_out=3)
        tkernels.scatter(scores, at, 0, 4)
        for max_out in (-1, 2**31):
            with pytest.raises(ValueError, match="max_out must be from 0"):
                tkernels.nms(boxes, scores, 0.5, max_out=max_out)
        for mode in ("probiou", ["iou"]):
            with pytest.raises(ValueError, match="mode must be one of"):
                tkernels.nms(boxes, scores, 0.5, mode=mode)
        with pytest.raises(ValueError, match="must have 5 coordinates"):
            tkernels.nms(boxes, scores, 0.5, fmt="cxcywhr")
        with pytest.raises(ValueError, match="scores must be on cpu like boxes, got meta"):
            tkernels.nms(boxes, scores.to("meta"), 0.5)
        with pytest.raises(TypeError, match="scores must be a tensor, got NoneType"):
            tkernels.nms(boxes, None, 0.5)
        for odd in (boxes.to_sparse(), boxes.to_sparse_csr(), boxes.to_mkldnn(), nested):
            with pytest.raises(TypeError, match="boxes must be a dense tensor"):
                tkernels.nms(odd, scores, 0.5)
        with pytest.raises(ValueError, match="dim_size must be at least 0"):
            tkernels.scatter(scores, at, 0, -4)


def test_without_dynamos_guard_every_call_takes_the_general_path(witness, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    assert tkernels.box_iou(empty(3, 4, dtype=torch.int16), empty(70, 4)).shape == (3, 70)
    assert len(witness.steps) == 1
    assert not witness.served
