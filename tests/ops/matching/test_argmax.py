import itertools

import pytest
import torch

import tkernels
from tests.ops.matching import serial
from tests.ops.matching.test_bipartite import special, tie_heavy
from tests.sampling import partly_compiled
from tests.support import FLOATS, INF, assert_equal, dtypes
from tkernels.ops.matching import api

FORCES = ["none", "ties", "best", "bipartite"]
forces = pytest.mark.parametrize("force", FORCES)


@partly_compiled(2, force=FORCES, shape=[(6, 9), (70, 5), (6, 300)])
def test_rules(backend, force, shape):
    for seed, (high, low, above) in enumerate([(5, 3, 0), (6, 2, -INF), (9, 9, 4)]):
        score = tie_heavy(*shape) * torch.randint(0, 3, shape)
        score[1] = 0  # a row that matches nothing
        with backend.using(seed):
            actual = backend(
                tkernels.argmax_match, score, high, low, force=force, force_above=above
            )
        assert_equal(tuple(actual), serial.argmax(score, high, low, force, above))


@forces
@pytest.mark.parametrize(("high", "low"), [(1, 0), (-INF, -INF), (INF, -INF)])
def test_special_values(backend, force, high, low):
    score = special(3, 29)
    actual = backend(tkernels.argmax_match, score, high, low, force=force, force_above=-INF)
    assert_equal(tuple(actual), serial.argmax(score, high, low, force, -INF))


@forces
def test_ragged_with_masks(backend, force):
    offsets, score = [0, 5, 5, 6, 12], tie_heavy(12, 8)
    row_mask, col_mask = torch.rand(12) < 0.7, torch.rand(4, 8) < 0.7
    options = {"row_offsets": offsets, "row_mask": row_mask, "col_mask": col_mask}
    expected = serial.stack(
        serial.argmax(score[start:end], 3, 2, force, 0, row_mask[start:end], col_mask[problem])
        for problem, (start, end) in enumerate(itertools.pairwise(offsets))
    )
    assert_equal(
        tuple(backend(tkernels.argmax_match, score, 3, 2, force=force, **options)), expected
    )


def test_a_tile_may_overhang_the_last_row_that_int32_can_number(kernels, monkeypatch):
    monkeypatch.setattr(api._ARGMAX_MATCH, "_prepare", None)  # so that the rows before go unread
    rows = 2**31 - 1

    def match(score, offsets):
        return tkernels.argmax_match(score.expand(rows, 2), row_offsets=offsets).indices

    assert kernels(match, torch.ones(2), torch.tensor([rows - 3, rows])).tolist() == [[0, 0]]


@dtypes(FLOATS)
def test_batch_in_each_dtype(backend, dtype):
    score = torch.rand(3, 5, 40).to(dtype)
    expected = serial.stack(serial.argmax(each, 0.9, 0.9, "ties") for each in score)
    assert_equal(tuple(backend(tkernels.argmax_match, score, 0.9, force="ties")), expected)


@forces
@pytest.mark.may_launch_nothing
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 2, 3)])
def test_empty(backend, force, shape):
    out = (*shape[:-2], shape[-1])
    actual = backend(tkernels.argmax_match, torch.ones(shape), -1, force=force)
    assert_equal(tuple(actual), (torch.full(out, -1), torch.zeros(out)))


def test_errors():
    with pytest.raises(
        ValueError, match=r"argmax_match: low must be at most high \(0.4\), got 0.5"
    ):
        tkernels.argmax_match(torch.ones(1, 1), 0.4, 0.5)
    with pytest.raises(ValueError, match="argmax_match: force must be one of 'none'"):
        tkernels.argmax_match(torch.ones(1, 1), force=True)
