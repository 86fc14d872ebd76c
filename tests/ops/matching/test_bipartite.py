import itertools

import numpy as np
import pytest
import torch

import tkernels
from tests.ops.matching import serial
from tests.support import FLOATS, INF, NAN, assert_equal, dtypes, far_apart, meta
from tkernels.ops.matching import api

SMALL_CHUNKS = {"BLOCK": 32, "num_warps": 1}


def tie_heavy(*shape):
    return torch.randint(0, 4, shape).float()


def special(*shape):
    values = torch.tensor([NAN, -NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 1e-42])
    return values[torch.randint(0, len(values), shape)]


def chain(n):
    """Each row prefers the column of the row before it, so one bid displaces all in turn."""
    steps = torch.arange(2 * n, 0, -1.0)
    return steps[::2].diag() + steps[1:-1:2].diag(-1)


MATRICES = {
    "ties": lambda: tie_heavy(7, 9),
    "tall": lambda: tie_heavy(20, 3),
    "special": lambda: special(8, 8),
    "all_nan": lambda: torch.full((3, 4), NAN),
    "all_equal": lambda: torch.ones(7, 7),
    "chain": lambda: chain(9),
    "identical_rows": lambda: torch.arange(6, 0, -1.0).expand(6, 6),
    "last_row_best": lambda: torch.arange(1.0, 7).outer(torch.arange(6, 0, -1.0)),
}


@pytest.mark.parametrize("kind", MATRICES)
def test_serial_rule_under_interleaving(backend, kind):
    for seed in range(6):
        score, min_score = MATRICES[kind](), (1e-6, -INF)[seed % 2]
        with backend.using(seed):
            actual = backend(tkernels.bipartite_match, score, min_score)
        assert_equal(tuple(actual), serial.bipartite(score, min_score))


def test_a_lost_bid_moves_on_to_other_chunks(kernels):
    for seed in range(4):
        score = tie_heavy(8, 100) * (torch.rand(100) < 0.1)
        with kernels.using(seed, bidding=SMALL_CHUNKS):
            assert_equal(tuple(kernels(tkernels.bipartite_match, score)), serial.bipartite(score))


def test_chunks_of_several_blocks(kernels):
    score = torch.zeros(3, 32 * 128 + 5)
    score[:, [64, 100, 127, 4100]] = torch.tensor([[1.0, 2, 2, 0], [1, 3, 2, 0], [1, 2, 2, 1]])
    with kernels.using(bidding=SMALL_CHUNKS):
        assert_equal(tuple(kernels(tkernels.bipartite_match, score)), serial.bipartite(score))


def test_valid_pairs_are_not_lost(backend):
    score = torch.tensor([[0.9, 0.8], [0.1, 0.6]])
    assert backend(tkernels.bipartite_match, score, 0.5).row_to_col.tolist() == [0, 1]


@pytest.mark.sweep
@dtypes(FLOATS)
def test_dtypes_are_compared_exactly(backend, dtype):
    score = 1 + tie_heavy(5, 1040).to(dtype) * torch.finfo(dtype).eps
    assert_equal(tuple(backend(tkernels.bipartite_match, score)), serial.bipartite(score))


@pytest.mark.parametrize(
    ("value", "dtype", "matches"),
    [
        (0.7, torch.float32, True),
        (0.7, torch.float64, True),
        (0.6997, torch.float16, False),
        (float(np.float32(0.7)), torch.float64, False),
    ],
)
def test_threshold_is_rounded_to_float32_or_float64(backend, value, dtype, matches):
    match = backend(tkernels.bipartite_match, torch.tensor([[value]], dtype=dtype), 0.7)
    assert (match.row_to_col.item() == 0) == matches


def test_threshold_is_not_rounded_to_half(backend):
    score = torch.tensor([[0.5]]).half()
    assert backend(tkernels.bipartite_match, score, 0.50001).row_to_col.item() == -1


def test_strided_batch_with_masks(backend):
    score = tie_heavy(3, 2, 6, 10).permute(1, 0, 3, 2)[..., ::2, :]
    row_mask, col_mask = torch.rand(2, 3, 5) < 0.7, torch.rand(3, 12)[:, ::2].lt(0.7)
    actual = backend(tkernels.bipartite_match, score, row_mask=row_mask, col_mask=col_mask)
    expected = serial.stack(
        serial.bipartite(score[i, j], 1e-6, row_mask[i, j], col_mask[j])
        for i in range(2)
        for j in range(3)
    )
    assert_equal(tuple(each.flatten(0, 1) for each in actual), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "as_offsets", [list, torch.tensor, lambda x: torch.tensor(x).int(), np.array]
)
@pytest.mark.parametrize("shared_mask", [False, True])
def test_ragged(backend, as_offsets, shared_mask):
    offsets, score = [0, 0, 4, 5, 5, 11, 11], tie_heavy(11, 6)
    row_mask, col_mask = torch.rand(11) < 0.8, torch.rand(6 if shared_mask else (6, 6)) < 0.8
    masks = {"row_mask": row_mask, "col_mask": col_mask}
    actual = backend(tkernels.bipartite_match, score, row_offsets=as_offsets(offsets), **masks)
    expected = [
        serial.bipartite(
            score[start:end], 1e-6, row_mask[start:end], col_mask.expand(6, 6)[problem]
        )
        for problem, (start, end) in enumerate(itertools.pairwise(offsets))
    ]
    assert_equal(actual.row_to_col, torch.cat([each[0] for each in expected]))
    assert_equal(actual[1:], serial.stack(each[1:] for each in expected))


@pytest.mark.parametrize("offsets", [[5, 1, 3], [-9, 2**40, 4], [0, 1, 2], [9, 9, 9]])
def test_unvalidated_offsets_stay_in_bounds(kernels, monkeypatch, offsets):
    """Offsets on a GPU are not read by the host. The emulator checks every access."""
    for operator in (api._BIPARTITE_MATCH, api._ARGMAX_MATCH):
        monkeypatch.setattr(operator, "_prepare", None)
    score, options = tie_heavy(4, 5), {"row_offsets": torch.tensor(offsets)}
    assert kernels(tkernels.bipartite_match, score, **options).row_to_col.max() < 5
    assert kernels(tkernels.argmax_match, score, force="best", **options).indices.max() < 4


def test_offsets_beyond_32_bits(backend):
    score = tie_heavy(3, 4).half()
    assert_equal(
        tuple(backend(tkernels.bipartite_match, far_apart(score))), serial.bipartite(score)
    )


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (0, 2, 3), (2, 0, 3)])
def test_empty(backend, shape):
    *batch, rows, cols = shape
    expected = (
        torch.full((*batch, rows), -1),
        torch.full((*batch, cols), -1),
        torch.zeros(*batch, cols),
    )
    assert_equal(tuple(backend(tkernels.bipartite_match, torch.ones(shape))), expected)


@pytest.mark.may_launch_nothing
def test_no_problems(backend):
    match = backend(tkernels.bipartite_match, torch.ones(0, 3), row_offsets=[0])
    assert [each.shape for each in match] == [(0,), (0, 3), (0, 3)]


def test_no_gradient_flows(backend):
    assert not backend(
        tkernels.bipartite_match, torch.ones(2, 2, requires_grad=True)
    ).col_scores.requires_grad


@pytest.mark.parametrize(
    ("score", "options", "error", "message"),
    [
        (torch.ones(2, 2).long(), {}, TypeError, "score must have one of the dtypes"),
        (torch.ones(2), {}, ValueError, r"score must have shape \[\.\.\., R, C\], got \[2\]"),
        (meta(1, 2**31), {}, ValueError, r"columns must be fewer than 2\^31"),
        (torch.ones(2, 2), {"min_score": NAN}, ValueError, "min_score must be a number"),
        (
            torch.ones(2, 2),
            {"min_score": torch.ones(1)},
            TypeError,
            "min_score must be a real number",
        ),
        (torch.ones(2, 2), {"row_offsets": [0, 1]}, ValueError, "must run from 0 to 2, got 0 to 1"),
        (
            torch.ones(2, 2),
            {"row_offsets": [0, 3, 2]},
            ValueError,
            "must not decrease, got 3 then 2",
        ),
        (torch.ones(2, 2), {"row_offsets": []}, ValueError, r"B \+ 1 integers"),
        (torch.ones(2, 2), {"row_offsets": [0, 2.0]}, TypeError, "must hold integers, got float"),
        (torch.ones(1, 2, 2), {"row_offsets": [0, 2]}, ValueError, r"must have shape \[R, C\]"),
        (
            torch.ones(2, 3),
            {"row_mask": torch.ones(2)},
            TypeError,
            "row_mask must have one of the dtypes bool",
        ),
        (
            torch.ones(2, 3),
            {"col_mask": torch.ones(2).bool()},
            ValueError,
            r"col_mask must have shape \[3\], got \[2\]",
        ),
    ],
)
def test_errors(score, options, error, message):
    with pytest.raises(error, match=f"^bipartite_match: .*{message}"):
        tkernels.bipartite_match(score, **options)


@pytest.mark.parametrize("shape", [(30, 9, 7), (3, 40, 200), (1, 12, 2500)])
def test_rows_choose_in_turn(backend, shape):
    score = tie_heavy(*shape)
    score[..., 9:] *= torch.rand(shape[2])[9:] < 8 / shape[2]  # so that rows compete
    rows, cols = torch.rand(shape[:2]) < 0.9, torch.rand(shape[::2]) < 0.9
    expected = serial.stack(
        serial.bipartite(x, 1, *masks, order="rows")
        for x, *masks in zip(score, rows, cols, strict=True)
    )
    for seed in range(3):
        with backend.using(seed):
            found = backend(
                tkernels.bipartite_match, score, 1, order="rows", row_mask=rows, col_mask=cols
            )
        assert_equal(tuple(found), expected)
    by_score = backend(tkernels.bipartite_match, score, 1, row_mask=rows, col_mask=cols)
    assert not found.row_to_col.equal(by_score.row_to_col)


def test_an_unknown_order_is_refused():
    with pytest.raises(ValueError, match="order must be one of 'score', 'rows', got 'cols'"):
        tkernels.bipartite_match(torch.ones(2, 2), order="cols")
