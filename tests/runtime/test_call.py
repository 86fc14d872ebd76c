"""The ordinary path, which makes no plan, against the plans that the other tests run."""

import itertools

import pytest
import torch

pytest.importorskip("triton")

import tkernels
from perf.static.census import Census
from perf.timing.stub import Stub
from perf.workloads import host
from tests.rules.cases import CASES, each, make
from tests.support import meta
from tests.tuning.fixtures import cache, entry  # noqa: F401
from tkernels.ops.boxes import launch as box_launch
from tkernels.ops.elementwise import dense
from tkernels.runtime.arguments import Const, leaves
from tkernels.runtime.call import Call
from tkernels.runtime.operator import Operator
from tkernels.runtime.plan import Operand
from tkernels.testing.check.verdict import outputs
from tkernels.tuning import store

pytestmark = pytest.mark.kernel


class Uncompiled(Stub):
    """Notes each launch: the kernel that its key found, its grid and its run-time arguments."""

    def __init__(self):
        super().__init__()
        self.started = None
        self.torch_step = lambda *_: self.started is None or self.started.append("torch")

    def prepare(self, launch):
        def start(programs, *rest):
            if self.started is not None:
                passed = _passed(launch.args, rest[8:])
                self.started.append((launch.signature, programs, passed))

        return start, None, None


def _passed(compiled_for, args):
    if isinstance(compiled_for, tuple):
        return [_passed(*pair) for pair in zip(compiled_for, args, strict=True)]
    if isinstance(compiled_for, Operand):
        x = args if isinstance(args, Operand) else Operand.of(args)
        return x.shape, x.strides, x.dtype.itemsize, x.aligned  # a kernel gets only the address
    return None if isinstance(compiled_for, Const) else args


STUB = Uncompiled()  # one for all, so that a key which stood for two kernels would show


def assert_launches_as_planned(run):
    with tkernels.testing.record(compile=False) as recorded:
        expected = run()
    STUB.started = []
    with STUB.installed():
        actual = run()
    assert STUB.started == [
        (x.signature, x.programs, _passed(x.args, x.args)) if hasattr(x, "kernel") else "torch"
        for plan in recorded.plans
        for x in plan.steps
    ]
    torch.testing.assert_close(
        *([x.to("meta") for x in leaves(found)] for found in (actual, expected)), check_stride=True
    )


@pytest.fixture(params=["general", "short"])
def path(request, monkeypatch):
    for operator in Operator.by_name.values() if request.param == "general" else ():
        monkeypatch.setattr(operator, "_short_path", None)


@each(CASES)
def test_every_operator_and_gradient(case, path):
    for n in (1, 13, 64, 65, 13):
        inputs = make(case, n)
        assert_launches_as_planned(lambda x=inputs: tuple(outputs(case.run, x).values()))


SHAPES = [(1,), (3,), (64,), (40, 1), (40, 64), (41, 64), (1, 64), (3, 64), (40, 3), (40, 5, 64),
          (5, 1), (40, 1, 1), (41, 1, 64), (40, 1, 1, 1), (0, 64), (40, 0), (64, 64)]  # fmt: skip


@pytest.mark.parametrize("dtypes", [(torch.float32,) * 2, (torch.int8, torch.float16)], ids=str)
def test_the_short_path_of_elementwise_operators(dtypes):
    dense._launch.cache_clear()
    for a_shape, b_shape in itertools.product(SHAPES, [*SHAPES, 2, 0.5, True]):
        a = torch.ones(a_shape, dtype=dtypes[0])
        b = torch.ones(b_shape, dtype=dtypes[1]) if isinstance(b_shape, tuple) else b_shape
        try:
            torch.add(a, b)
        except RuntimeError:
            with STUB.installed(), pytest.raises(ValueError, match="add: the shapes of a and b"):
                tkernels.add(a, b)
        else:
            assert_launches_as_planned(lambda a=a, b=b: (tkernels.add(a, b), tkernels.lt(a, b)))
    assert dense._launch.cache_info().currsize > 300


@pytest.mark.parametrize(("a", "b"), [((17,), (16,)), ((20, 4), (16, 4)), ((20, 4), (16, 1))])
def test_a_first_size_of_16_does_not_broadcast_to_a_longer_one(a, b):
    with STUB.installed(), pytest.raises(ValueError, match="add: the shapes of a and b must"):
        tkernels.add(torch.zeros(a), torch.zeros(b))


def test_what_the_short_path_must_leave_alone():
    x = torch.ones(40, 8)
    for a, b in [(x.view(-1)[1:], 1.0), (x[0, :7], x[0, 1:]), (x.T, x.T), (x, x[:, :1]), (2, x)]:
        assert_launches_as_planned(lambda a=a, b=b: tkernels.sub(a, b))
    assert_launches_as_planned(lambda: tkernels.sub(x, x, alpha=2))
    for bad, message in [(x.to_sparse(), "dense tensor"), (x.bool(), "got torch.bool")]:
        with STUB.installed(), pytest.raises(TypeError, match=message):
            tkernels.sub(bad, bad)


def test_a_key_that_leaves_out_an_option_is_caught(monkeypatch):
    def forgetful(call, *options):
        return box_launch._measure(*options)[0]

    monkeypatch.setattr(box_launch, "measure_of", forgetful)
    with tkernels.testing.record(compile=False):
        tkernels.box_iou(meta(2, 4), meta(99, 4), mode="giou")
        with pytest.raises(AssertionError, match="one cache key stands for two kernels"):
            tkernels.box_iou(meta(2, 4), meta(99, 4), mode="diou")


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


@pytest.mark.parametrize("name", host.CALLS)
def test_the_host_targets_allow_for_the_true_number_of_launches(name):
    function, arguments, launches = host.CALLS[name]
    args = arguments(host.SMALLEST)
    with tkernels.testing.record(compile=False) as recorded, Census() as census:
        function(*args)
    sent = name.endswith("list")  # on a GPU, the lengths are copied to it
    assert sum(len(plan.steps) for plan in recorded.plans) + census.operators + sent == launches


def test_a_tuned_configuration_may_list_its_parameters_in_any_order():
    """This one has the heuristic's values, 16, 64 and 4, under other names."""
    config = {"COLS": 16, "ROWS": 64, "num_warps": 4}
    store.save(entry(space="elementwise_rows", sizes={"rows": 4096, "cols": 64}, config=config))
    for rows in (48, 4096):
        a, b = torch.ones(rows, 64), torch.ones(64)
        assert_launches_as_planned(lambda a=a, b=b: tkernels.maximum(a, b))
