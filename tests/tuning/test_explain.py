from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tkernels
from tests.support import assert_equal, boxes, meta
from tests.tuning.fixtures import entry
from tkernels.runtime import compiler, mode
from tkernels.tuning import store
from tkernels.tuning.copies import copy_tensors


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delattr(compiler, "compile_launch")


def test_the_text_names_launch_configuration_and_source():
    store.save(entry())
    store.save(entry(triton="2.1", cols=2048))
    assert str(tkernels.explain(tkernels.add, torch.ones(4096), b=1)).splitlines() == [
        "arithmetic on stand-in for 90",
        "  launch binary_kernel[8] num_warps=2",
        "  elementwise_flat float32 elements=4096: COLS=512 num_warps=2, from the cache",
        f"    {entry()}",
        "    passed over: COLS=2048 num_warps=2 (stale: timed with Triton 2.1)",
        "CPU tensors run no kernel: this is what a GPU would launch.",
    ]


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.T, lambda x: x[1:, 1:], lambda x: x[:1].expand(64, 64)],
    ids=["dense", "transposed", "misaligned", "expanded"],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_it_shows_exactly_what_the_call_launches(view, device):
    x = view(torch.ones(64, 64, device=device))
    with tkernels.testing.record(compile=False) as launches:
        tkernels.mul(x, x[0])
    assert tkernels.explain(tkernels.mul, x, x[0]).launches == [each.launch for each in launches]


def test_meta_tensors_may_be_of_any_size():
    (launch,) = tkernels.explain(tkernels.box_iou, meta(2**20, 4), meta(2**20, 4)).launches
    assert launch.index_dtype == torch.int64


@pytest.mark.parametrize("gradient", [False, True])
def test_no_argument_changes(gradient):
    data = torch.tensor([10.0, 20.0], requires_grad=gradient) * 1
    updates, node = torch.ones(1, requires_grad=gradient), data.grad_fn
    tkernels.explain(tkernels.scatter_nd_, data, torch.tensor([[0]]), updates, zero_init=True)
    assert (data.tolist(), data._version, data.grad_fn) == ([10, 20], 0, node)


def test_an_empty_out_is_not_resized():
    out = torch.empty(0)
    assert tkernels.explain(tkernels.add, torch.ones(3), 1, out=out).launches
    assert out.shape == (0,)


def test_any_function_with_its_backward_pass():
    def step(pair):
        tkernels.mul(*pair).sum().backward()
        tkernels.argmax_match(tkernels.box_iou(boxes(2), boxes(3)))

    x = torch.ones(4, requires_grad=True)
    names = [plan.name for plan in tkernels.explain(step, [x, torch.ones(4)]).plans]
    assert names == ["arithmetic", "arithmetic", "box_iou", "argmax_match"]
    assert x.grad is None


def test_inside_the_interpreter_it_speaks_of_the_interpreter_and_runs_nothing():
    forced = {"COLS": 512, "num_warps": 2}
    with tkernels.testing.interpret(configs={"elementwise_flat": forced}) as launches:
        text = str(tkernels.explain(tkernels.add, torch.ones(4), 1))
    assert text.startswith("arithmetic on interpreter")
    assert text.endswith("COLS=512 num_warps=2, forced")
    assert launches == []


def test_other_threads_get_real_results_meanwhile():
    x, seen = torch.ones(2), []

    def both():
        seen.append(tkernels.add(x, 1))
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(tkernels.add, x, 1).result())

    assert len(tkernels.explain(both).plans) == 1
    assert [each.tolist() for each in seen] == [[0, 0], [2, 2]]


def test_calls_that_launch_nothing_say_so():
    assert "nothing to launch" in str(tkernels.explain(tkernels.add, meta(0), 1))
    assert str(tkernels.explain(torch.ones, 1)) == "The call reaches no tkernels operator."


def test_errors_are_the_calls_own_and_leave_the_mode_as_it_was():
    with pytest.raises(ValueError, match="box_iou: boxes1"):
        tkernels.explain(tkernels.box_iou, meta(3, 5), meta(3, 4))
    with pytest.raises(TypeError, match="explain: fn must be callable, got Tensor"):
        tkernels.explain(torch.ones(1))
    assert mode.current() is mode.ORDINARY


def test_copies_keep_values_strides_alignment_and_overlaps():
    base = torch.arange(4096.0)
    views = [base[101:133].view(4, 8).T, base[101:103].expand(3, 2), base[102].view(torch.int32)]
    copies = copy_tensors(views)
    for copy, view in zip(copies, views, strict=True):
        assert_equal(copy, view, check_stride=True)
        assert copy.data_ptr() % 16 == view.data_ptr() % 16
    assert copies[0].untyped_storage().nbytes() == 33 * 4
    copies[0].zero_()
    assert not copies[1].any()
    assert_equal(base, torch.arange(4096.0))
