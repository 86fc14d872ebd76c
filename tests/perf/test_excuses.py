import pytest
import torch

from perf.rivals import excuses

# Rows 0 and 1 both like column 0 best. Row 2 has two favourites, 3 and 4, but for rounding.
# Column 1 is on the threshold of 0.5, and column 2 is clear of it.
SCORE = torch.tensor(
    [
        [0.6, 0.5, 0.0, 0.0, 0.0, 0.0],
        [0.7, 0.0, 0.6, 0.0, 0.0, 0.1],
        [0.0, 0.0, 0.0, 0.2, 0.2 - 1e-7, 0.0],
    ]
)
ON_CPU = {
    "best": [1, 0, 1, 2, -1, -1],
    "ties": [1, 0, 1, 2, -1, -1],
    "none": [1, 0, 1, -1, -1, -1],
    "bipartite": [1, 0, 1, 2, -1, -1],
}


@pytest.mark.parametrize(
    ("force", "changes", "when_exact", "when_rounded"),
    [
        ("best", {0: 0}, True, True),  # the other writer
        ("best", {0: 2}, False, False),
        ("best", {0: -1}, False, False),
        ("best", {0: 3}, False, False),  # no such row
        ("best", {3: -1, 4: 2}, False, True),
        ("ties", {0: 0}, False, False),  # a forced column gets its own best row
        ("ties", {4: 2}, False, True),
        ("ties", {3: -1, 4: 2}, False, True),
        ("ties", {5: 1}, False, False),
        ("none", {1: -2}, False, True),
        ("none", {1: -1}, False, False),
        ("none", {2: -2}, False, False),
        ("none", {3: 2}, False, False),
        ("none", {5: -2}, False, False),
        ("bipartite", {3: -1}, False, False),
    ],
)
def test_what_a_matcher_is_free_to_give(force, changes, when_exact, when_rounded):
    expected = torch.tensor([ON_CPU[force]])
    actual = expected.clone()
    actual[0, list(changes)] = torch.tensor(list(changes.values()))
    for error, excused in ((0, when_exact), (excuses.ROUNDING, when_rounded)):
        reason = excuses.of_matcher(actual, expected, [SCORE], (0.5, 0.4, force), error)
        assert bool(reason) == excused


@pytest.mark.parametrize(("actual", "excused"), [([1.0, 2], True), ([2.0, 1], False)])
def test_a_floor_may_differ_only_where_the_quotient_is_all_but_whole(actual, excused):
    a, b = torch.tensor([1.4, 1.75]), torch.tensor([0.7, 0.7])
    reason = excuses.of_whole_quotients(torch.tensor(actual), torch.floor_divide(a, b), a, b)
    assert bool(reason) == excused
