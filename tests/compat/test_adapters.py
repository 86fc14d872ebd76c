"""What the small adapters add to the golden cases: their options and their refusals."""

import pytest
import torch

from tests.support import assert_equal
from tkernels.compat import acl, mindspore, mnn, onert, paddle

X, CODES, INDICES = torch.ones(2, 4), torch.ones(2).byte(), torch.tensor([[0], [1]])


def test_legacy_shapes_pair_elements_in_order(backend):
    a, b = torch.tensor([[1], [2]]), torch.tensor([10, 20])
    assert_equal(backend(mnn.binary_op, a, b, "ADD"), a + b)
    assert_equal(backend(mnn.binary_op, a, b, "ADD", legacy_shapes=True), a + b[:, None])
    assert_equal(backend(mnn.binary_op, a, b[:1], "ADD", legacy_shapes=True), a + 10)


@pytest.mark.parametrize(
    ("fn", "args", "error", "message"),
    [
        (paddle.bipartite_match, (X[None],), ValueError, r"dist must have shape \[R, C\]"),
        (paddle.bipartite_match, (X, None, "best"), ValueError, "match_type must be one of"),
        (paddle.bipartite_match, (X, [0, 1]), ValueError, "row_offsets must"),
        (mindspore.iou, (X, X, "giou"), ValueError, "mode must be one of 'iou', 'iof'"),
        (mindspore.iou, (X, X.half()), TypeError, "gt must have one of the dtypes float32,"),
        (mindspore.iou, (X[:, :3], X), ValueError, r"anchors must have shape \[n, 4 or more\]"),
        (acl.scatter, (X, X, INDICES, "mul"), ValueError, "func must be one of"),
        (acl.scatter, (X, X, INDICES, "max", True), ValueError, "'add' with zero_initialization"),
        (onert.compare, (CODES, CODES, "eq"), ValueError, "need both a_scale and b_scale"),
        (onert.compare, (X, X, "eq", 0.5), ValueError, "need both a_scale and b_scale"),
        (onert.compare, (X, X.int(), "eq"), TypeError, "b must have one of the dtypes float32,"),
        (mnn.binary_op, (X, X, "add"), ValueError, "op must be one of 'ADD'"),
        (mnn.binary_op, (X, CODES[0], "MUL_SILU"), TypeError, "b, for MUL_SILU, must have"),
    ],
)
def test_refusals(fn, args, error, message):
    with pytest.raises(error, match=message):
        fn(*args)
