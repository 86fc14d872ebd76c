"""Every case from a real runtime, through the adapter for its framework."""

import pytest

import tkernels
from tests import golden
from tests.golden import assert_matches
from tests.support import assert_equal
from tkernels.compat import acl, mindspore, mnn, onert, paddle


@golden.cases("paddle_bipartite_match", slow=lambda inputs: len(inputs["dist"]) > 100)
def test_paddle_bipartite_match(backend, case):
    indices, dist = backend(paddle.bipartite_match, **case.inputs, **case.attrs)
    assert_equal(indices, case.outputs["indices"])
    assert_equal(dist, case.outputs["dist"])


@golden.cases("paddle_iou_similarity")
def test_paddle_iou_similarity(backend, case):
    assert_matches(backend(paddle.iou_similarity, **case.inputs, **case.attrs), case.outputs["out"])


@golden.cases("mindspore_iou")
def test_mindspore_iou(backend, case):
    assert_matches(backend(mindspore.iou, **case.inputs, **case.attrs), case.outputs["out"])


@golden.cases("mmdet_bbox_overlaps")
def test_mmdet_bbox_overlaps(backend, case):
    options = {"mode": case.attrs["mode"], "aligned": case.attrs["is_aligned"]}
    assert_matches(backend(tkernels.box_iou, **case.inputs, **options), case.outputs["out"])


@golden.cases("torchvision_box_iou")
def test_torchvision_box_iou(backend, case):
    actual, expected = backend(tkernels.box_iou, **case.inputs, **case.attrs), case.outputs["out"]
    assert actual.isfinite().all()  # also where torchvision divides 0 by 0
    assert_matches(actual[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.interpreted
@golden.cases("tensorflow_scatter_nd", share=slice(0, None, 2))
def test_acl_scatter(backend, case):
    data, indices, updates = (case.inputs[name] for name in ("data", "indices", "updates"))
    actual = backend(
        acl.scatter, data, updates, indices, case.attrs["reduce"], case.attrs["zero_init"]
    )
    assert_equal(actual, case.outputs["out"])


def check_scatter_nd(backend, case):
    reduce, zero_init, rule = (case.attrs[name] for name in ("reduce", "zero_init", "bad_index"))
    actual = backend(
        tkernels.scatter_nd, **case.inputs, reduce=reduce, zero_init=zero_init, out_of_range=rule
    )
    (assert_matches if reduce == "mul" else assert_equal)(actual, case.outputs["out"])


@pytest.mark.interpreted
@golden.cases("tensorflow_scatter_nd", share=slice(1, None, 2))
def test_tensorflow_scatter_nd(backend, case):
    """The cases that `test_acl_scatter` leaves. It sorts, and this uses atomics."""
    check_scatter_nd(backend, case)


@pytest.mark.interpreted
@golden.cases("onnxruntime_scatter_nd")
def test_onnxruntime_scatter_nd(backend, case):
    check_scatter_nd(backend, case)


@golden.cases("mnn_binary")
def test_mnn_binary_op(backend, case):
    assert_matches(backend(mnn.binary_op, **case.inputs, **case.attrs), case.outputs["out"])


@golden.cases("onert_compare")
def test_onert_compare(backend, case):
    assert_equal(backend(onert.compare, **case.inputs, **case.attrs), case.outputs["out"])


@golden.cases("litert_compare")
def test_litert_compare(backend, case):
    if "a_scale" in case.attrs:
        actual = backend(tkernels.quantized_compare, **case.inputs, **case.attrs, rescale="litert")
    else:
        actual = backend(getattr(tkernels, case.attrs["op"]), **case.inputs)
    assert_equal(actual, case.outputs["out"])
