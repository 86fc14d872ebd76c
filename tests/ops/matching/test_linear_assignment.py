import itertools
import math
from fractions import Fraction

import pytest
import torch
from scipy.optimize import linear_sum_assignment

import tkernels
from tests.support import FLOATS, INF, NAN, assert_equal, dtypes, far_apart
from tkernels import linear_assignment
from tkernels.ops.matching import configs


def pairs_of(result, cost):
    """The matched pairs of one problem, once its three results are seen to tell one story."""
    pairs = [(row, col) for row, col in enumerate(result[0].tolist()) if col != -1]
    col_to_row, col_scores = torch.full(cost.shape[1:], -1), cost.new_zeros(cost.shape[1:])
    for row, col in pairs:
        assert col_to_row[col] == -1
        col_to_row[col], col_scores[col] = row, cost[row, col]
    assert result[0].shape == cost.shape[:1]
    assert_equal(result[1:], (col_to_row, col_scores))
    return pairs


def each_problem(result, cost):
    for at in itertools.product(*map(range, cost.shape[:-2])):
        yield cost[at], pairs_of([each[at] for each in result], cost[at])


def scipy_pairs(cost, maximize=False):
    rows, cols = linear_sum_assignment(cost.double().numpy(), maximize)
    return list(zip(rows.tolist(), cols.tolist(), strict=True))


def total(cost, pairs):
    return sum(Fraction(cost[pair].item()) for pair in pairs)


def by_exhaustion(cost):
    """The size and total of the best of the largest matchings that avoid NaN and +inf."""
    best = {frozenset(): Fraction(0)}  # by the columns used
    for row in cost.tolist():
        for used, so_far in list(best.items()):
            for col, value in enumerate(row):
                if col not in used and value < INF:
                    more = used | {col}
                    best[more] = min(best.get(more, INF), so_far + Fraction(value))
    size = max(map(len, best))
    return size, min(value for used, value in best.items() if len(used) == size)


@pytest.fixture(params=["registers", "tiles"])
def solver(request, backend, monkeypatch):
    """`backend`, and again with small problems sent to the kernel for the longest sides."""
    kernel = "hungarian_kernel"
    if request.param == "tiles":
        if backend.name == "reference":
            pytest.skip("the CPU path has one solver")
        monkeypatch.setattr(configs, "HUNGARIAN_BLOCKS", ())
        monkeypatch.setattr(configs, "HUNGARIAN_TILES", {"TILE": 64, "num_warps": 2})
        kernel = "tiled_hungarian_kernel"
    yield backend
    assert {launch.name for launch in backend.launches} <= {kernel}


def test_beats_the_greedy_choice(backend):
    score = torch.tensor([[0.9, 0.8], [0.7, 0.0]])
    result = backend(linear_assignment, score, True)
    assert isinstance(result, tkernels.Matching)
    assert pairs_of(result, score) == [(0, 1), (1, 0)]


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (7, 1), (12, 12), (9, 32), (33, 9), (300, 40)])
@pytest.mark.parametrize("maximize", [False, True])
def test_equals_scipy(solver, shape, maximize):
    cost = torch.randn(shape)
    assert pairs_of(solver(linear_assignment, cost, maximize), cost) == scipy_pairs(cost, maximize)


@pytest.mark.parametrize("shape", [(3, 4096), (4096, 3), (9, 4097), (8192, 9)])
def test_longest_side(backend, shape):
    cost = torch.rand(shape)
    cost[-3:, -3:] -= 2  # the last lanes are fought over
    assert pairs_of(backend(linear_assignment, cost), cost) == scipy_pairs(cost)


@pytest.mark.sweep
@dtypes(FLOATS)
def test_dtypes(backend, dtype):
    cost = (torch.rand(2, 7, 8) * 60000).to(dtype)  # totals overflow float16
    for problem, pairs in each_problem(backend(linear_assignment, cost), cost):
        assert total(problem, pairs) == total(problem, scipy_pairs(problem))


def test_long_chains(solver):
    """Under costs i x j each new row moves every row before it."""
    cost = torch.outer(torch.arange(1.0, 13), torch.arange(1.0, 13))
    assert pairs_of(solver(linear_assignment, cost), cost) == [(i, 11 - i) for i in range(12)]


def test_small_differences_survive_beside_large_costs(solver):
    """Duals in float32 would pass 1e6 and lose every other cost."""
    cost = torch.rand(4, 8, 8) * 1e-3
    cost[:, :3, 2:] = 1e6  # three rows want two columns, so one pays
    for problem, pairs in each_problem(solver(linear_assignment, cost), cost):
        assert abs(total(problem, pairs) - by_exhaustion(problem)[1]) < 1e-9


@dtypes([torch.float32, torch.float64])
def test_largest_finite_costs(backend, dtype):
    largest = torch.finfo(dtype).max
    cost = torch.randint(-4, 5, (4, 6, 6)).to(dtype) * 2.0 ** (math.frexp(largest)[1] - 3)
    cost[2:] = torch.rand(2, 6, 6, dtype=dtype).where(torch.rand(2, 6, 6) < 0.5, largest)
    cost[2:].diagonal(0, 1, 2).fill_(1)  # so `largest` need not be paid
    for problem, pairs in each_problem(backend(linear_assignment, cost), cost):
        assert (len(pairs), total(problem, pairs)) == by_exhaustion(problem)


def test_tiny_costs(backend):
    cost = (1 + torch.rand(8, 8, dtype=torch.float64) * 1e-6) * 1e-300
    assert pairs_of(backend(linear_assignment, cost), cost) == scipy_pairs(cost)


@pytest.mark.parametrize("shape", [(6, 6), (5, 7), (7, 5)])
@pytest.mark.parametrize("maximize", [False, True])
def test_forbidden_pairs_give_the_best_of_the_largest_matchings(solver, shape, maximize):
    count = 200
    cost = torch.randint(-9, 10, (count, *shape)).float()
    forbidden = torch.rand(cost.shape) < torch.linspace(0.5, 0.85, count)[:, None, None]
    cost = torch.where(forbidden, torch.where(torch.rand(cost.shape) < 0.5, NAN, INF), cost)
    sign = -1 if maximize else 1
    for problem, pairs in each_problem(
        solver(linear_assignment, sign * cost, maximize), sign * cost
    ):
        assert (len(pairs), sign * total(problem, pairs)) == by_exhaustion(sign * problem)


def test_a_row_of_huge_gains_takes_no_digits_from_the_others(solver):
    cost = torch.tensor([[-1e20] * 3, [2, 1, 3], [1, 2, 3]])
    assert solver(linear_assignment, cost).row_to_col.tolist() == [2, 1, 0]


def test_huge_costs_that_are_dismissed_leave_no_trace(solver):
    """Early rows pay up to 1e36, until later ones take their columns."""
    count = 300
    magnitude = torch.tensor([1e36, 1e36, 1e18, 1, 1, 1, 1])[:, None]
    cost = torch.rand(count, 7, 7) * magnitude.where(torch.rand(count, 7, 7) < 0.7, 1)
    cost[..., 4:] = NAN
    result = solver(linear_assignment, cost)
    for problem, pairs in each_problem(result, cost):
        assert (len(pairs), total(problem, pairs)) == by_exhaustion(problem)


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        ([[5, INF, INF], [1, INF, INF], [3, INF, INF]], [(1, 0)]),  # a later row dismisses one
        ([[0, 1e30], [1e30, NAN]], [(0, 1), (1, 0)]),  # size comes before cost
        ([[9, NAN, NAN], [1, 2, NAN], [NAN, 1, NAN]], [(1, 0), (2, 1)]),  # through a chain
        ([[1, 2, 9], [2, -INF, 9], [5, 1, 3]], [(0, 0), (1, 1), (2, 2)]),
        ([[-3e38, 0], [-INF, 3e38]], [(0, 1), (1, 0)]),
        ([[NAN, NAN], [INF, INF]], []),
    ],
)
def test_special_values(solver, cost, expected):
    cost = torch.tensor(cost)
    assert pairs_of(solver(linear_assignment, cost), cost) == expected


@pytest.mark.parametrize("value", [0.0, 7.0, -INF])
def test_equal_costs_match_in_order(solver, value):
    cost = torch.full((9, 12), value)
    assert pairs_of(solver(linear_assignment, cost), cost) == [(i, i) for i in range(9)]


def test_ties_fall_alike_under_every_configuration(kernels):
    values = torch.tensor([-0.0, 0.0, 0.1, 0.2, 0.3, 1e30, NAN, INF, INF, -INF])
    cost = values[torch.randint(10, (6, 9, 40))]
    cost[:3] = cost[:3].abs()
    cost[..., 8:] = NAN
    results = []
    for warps in (1, 4):
        with kernels.using(augment={"num_warps": warps}):
            results.append(kernels(linear_assignment, cost))
    assert_equal(*results)


@pytest.mark.parametrize("maximize", [False, True])
def test_square_problems_of_every_kind(backend, maximize):
    """Only some may start from their columns' least costs."""
    cost = torch.randint(1, 10, (5, 60, 6, 6)).double()
    cost[1] -= 5
    cost[2, :, :, 0] = 1e30
    cost[3].masked_fill_(torch.rand(60, 6, 6) < 0.6, INF)
    cost[4].masked_fill_(torch.rand(60, 6, 6) < 0.3, 1e30).diagonal(0, 1, 2).fill_(20)
    result = backend(linear_assignment, -cost if maximize else cost, maximize)
    for problem, pairs in each_problem(result, -cost if maximize else cost):
        problem = -problem if maximize else problem
        if (problem[:, 0] == 1e30).all():  # beside which it does not matter who pays it
            pairs = [(row, col) for row, col in pairs if col > 0]
            rest = problem[[row for row, _ in pairs], 1:]
            assert (len(pairs), total(problem, pairs)) == by_exhaustion(rest)
        else:
            assert (len(pairs), total(problem, pairs)) == by_exhaustion(problem)


def test_masks_leave_the_problem_of_the_real_entries(solver):
    cost = torch.randn(6, 8, 10)
    rows = torch.rand(6, 8) < torch.tensor([1, 0.9, 0.5, 0.5, 0, 1])[:, None]
    cols = torch.rand(6, 10) < torch.tensor([1, 0.3, 0.9, 0.5, 1, 0])[:, None]
    cost.masked_fill_(~(rows[:, :, None] & cols[:, None]), -INF)  # irresistible, if it were seen
    result = solver(linear_assignment, cost, row_mask=rows, col_mask=cols)
    for (problem, pairs), row, col in zip(each_problem(result, cost), rows, cols, strict=True):
        row, col = row.nonzero()[:, 0], col.nonzero()[:, 0]
        assert pairs == [(row[i], col[j]) for i, j in scipy_pairs(problem[row][:, col])]


@pytest.mark.sweep
@pytest.mark.parametrize("as_offsets", [list, lambda x: torch.tensor(x, dtype=torch.int32)])
def test_ragged(backend, as_offsets):
    """Wide, empty and tall problems, one of them too tall for the first launch."""
    offsets = [0, 0, 3, 8, 48, 48, 57]
    cost, rows, cols = torch.randn(57, 5), torch.rand(57) < 0.8, torch.rand(6, 5) < 0.8
    row_to_col, *by_column = backend(
        linear_assignment, cost, row_offsets=as_offsets(offsets), row_mask=rows, col_mask=cols
    )
    for i, (start, end) in enumerate(itertools.pairwise(offsets)):
        problem = cost[start:end]
        pairs = pairs_of([row_to_col[start:end], *(each[i] for each in by_column)], problem)
        row, col = rows[start:end].nonzero()[:, 0], cols[i].nonzero()[:, 0]
        assert pairs == [(row[i], col[j]) for i, j in scipy_pairs(problem[row][:, col])]
    assert len(backend.launches) <= 2


def test_the_limit_on_rows_is_for_each_problem(backend):
    cost = torch.rand(8196, 2)
    result = backend(linear_assignment, cost, row_offsets=[0, 8192, 8196])
    for col_to_row, problem in zip(result.col_to_row, cost.split(8192), strict=True):
        assert sorted(zip(col_to_row.tolist(), [0, 1], strict=True)) == scipy_pairs(problem)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0].mT,
        lambda x: x[:, ::2, 1::2, 1:].transpose(0, 1),
        lambda x: x[0, 0].expand(2, 6, 7),
        lambda x: far_apart(x[0, 0, :3].half()),
    ],
    ids=["transposed", "sliced", "expanded", "far_apart"],
)
def test_views(backend, view):
    cost = view(torch.randn(2, 3, 6, 7))
    for problem, pairs in each_problem(backend(linear_assignment, cost), cost):
        assert pairs == scipy_pairs(problem)


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (0, 2, 3), (2, 0, 3)])
def test_empty(backend, shape):
    by_column = (*shape[:-2], shape[-1])
    expected = torch.full(shape[:-1], -1), torch.full(by_column, -1), torch.zeros(by_column)
    assert_equal(tuple(backend(linear_assignment, torch.zeros(shape))), expected)


def test_no_gradient_and_no_change_to_the_input(backend):
    cost = torch.tensor([[NAN, 1.0], [2.0, -INF]], dtype=torch.float64, requires_grad=True)
    before = cost.detach().clone()
    assert not backend(linear_assignment, cost).col_scores.requires_grad
    assert_equal(cost.detach(), before)


@pytest.mark.parametrize("shape", [(48, 300, 40), (1, 300, 300), (70000, 2, 3)])
def test_large_problems_and_batches(backend, shape):
    cost = torch.rand(shape)
    result = backend(linear_assignment, cost)
    for i in {*range(0, len(cost), 997), len(cost) - 1}:
        assert pairs_of([each[i] for each in result], cost[i]) == scipy_pairs(cost[i])


@pytest.mark.parametrize("maximize", [False, True])
def test_infinitely_good_pairs_leave_the_rest_optimal(solver, maximize):
    cost = torch.randint(10, (600, 4, 5)).float()
    cost[0, :3, :3] = torch.tensor([[8, 4, 2], [9, 0, 2], [4, -INF, -INF]])
    cost.masked_fill_(torch.rand(cost.shape) < 0.15, -INF)
    result = solver(linear_assignment, -cost if maximize else cost, maximize)
    finite = cost.clamp(min=-1e6)
    for problem, row_to_col in zip(finite, result.row_to_col.tolist(), strict=True):
        assert total(problem, list(enumerate(row_to_col))) == total(problem, scipy_pairs(problem))


def test_one_row_with_two_infinitely_good_pairs(backend):
    cost = torch.tensor([[8, 4, 2], [9, 0, 2], [4, -INF, -INF]])
    assert backend(linear_assignment, cost).row_to_col.tolist() == [0, 1, 2]


def test_a_limit_is_not_a_ban_on_the_pairs_beyond_it(solver):
    cost = torch.tensor([[0.05, 0.75], [0.75, 1]])
    assert solver(linear_assignment, cost, limit=0.8).row_to_col.tolist() == [0, -1]
    assert solver(linear_assignment, cost.where(cost < 0.8, NAN)).row_to_col.tolist() == [1, 0]


def best_gain(cost, limit):
    """The least total of `cost - limit`, where each row has a column of its own that costs 0."""
    extended = torch.cat(
        [(cost.double() - limit).nan_to_num(1, 1), cost.new_zeros(len(cost), len(cost))], 1
    )
    return total(extended, scipy_pairs(extended))


@pytest.mark.parametrize("shape", [(60, 6, 6), (60, 5, 7), (60, 7, 5), (1, 70, 100)])
@pytest.mark.parametrize("maximize", [False, True])
def test_a_limit_gives_the_best_total_of_cost_minus_limit(solver, shape, maximize):
    cost = torch.randint(-2, shape[1] * 2, shape).float()
    cost = cost.where(torch.rand(shape) < 0.8, torch.where(torch.rand(shape) < 0.5, NAN, INF))
    sign, limit = -1 if maximize else 1, 3
    result = solver(linear_assignment, sign * cost, maximize, limit=sign * limit)
    for problem, pairs in each_problem(result, sign * cost):
        assert all(sign * problem[pair] < limit for pair in pairs)
        gain = sign * total(problem, pairs) - limit * len(pairs)
        assert gain == best_gain(sign * problem, limit)


@pytest.mark.parametrize(
    ("cost", "limit", "expected"),
    [
        ([[0.8, 9]], 0.8, []),  # the limit is rounded as the cost was, and they are equal
        ([[1, 2], [3, NAN]], INF, [(0, 1), (1, 0)]),
        ([[1, -INF], [3, 4]], -INF, []),
        ([[-3e38, -INF], [9, -3e38]], 0, [(0, 1)]),
    ],
)
def test_limits_at_the_edges(solver, cost, limit, expected):
    cost = torch.tensor(cost)
    assert pairs_of(solver(linear_assignment, cost, limit=limit), cost) == expected


@pytest.mark.parametrize("shape", [(70, 70), (70, 90), (90, 70)])
def test_rows_and_columns_with_nothing_below_the_limit(solver, shape):
    """From all of one side to none, so that the shorter side changes. Masks hide the best pairs."""
    shares = torch.tensor([*itertools.product((0, 0.5, 1), (0, 0.1, 0.6), (0.03, 0.9))])
    lost_rows, lost_cols, below = shares.T[..., None, None]
    cost = torch.randint(-9, 3, (len(shares), *shape)).float()
    is_beyond = torch.rand(cost.shape) > below
    is_beyond |= torch.rand(len(shares), shape[0], 1) < lost_rows
    is_beyond |= torch.rand(len(shares), 1, shape[1]) < lost_cols
    cost = torch.tensor([3, 8, NAN, INF])[torch.randint(4, cost.shape)].where(is_beyond, cost)
    rows, cols = (torch.arange(side).expand(len(cost), -1) % 31 != 1 for side in shape)
    real = rows[:, :, None] & cols[:, None]
    result = solver(linear_assignment, cost.where(real, -99), limit=3, row_mask=rows, col_mask=cols)
    for problem, pairs in each_problem(result, cost.where(real, NAN)):
        assert all(problem[pair] < 3 for pair in pairs)
        assert total(problem, pairs) - 3 * len(pairs) == best_gain(problem, 3)


@pytest.mark.parametrize("shape", [(40, 40), (34, 45), (45, 34)])
def test_ties_under_a_limit_fall_alike_under_every_configuration(kernels, shape):
    """Rows and columns that are set aside change the shorter side, and how the search starts."""
    below = torch.tensor([0.03, 0.1, 0.5, 1])[:, None, None]
    cost = torch.randint(2, (4, *shape)).float().where(torch.rand(4, *shape) < below, 2)
    cost[:, :11:2], cost[:, :, 3:9] = 2, 5
    results = []
    for warps in (1, 4):
        with kernels.using(augment={"num_warps": warps}):
            results.append(kernels(linear_assignment, cost, limit=2))
    assert_equal(*results)
    for problem, pairs in each_problem(results[0], cost):
        assert total(problem, pairs) - 2 * len(pairs) == best_gain(problem, 2)


def test_a_limit_leaves_masked_entries_out(solver):
    cost = torch.tensor([[[-9.0, -9, -9], [-9, 5, 1], [-9, NAN, 0]]])
    real = torch.tensor([[False, True, True]])
    result = solver(linear_assignment, cost, limit=2, row_mask=real, col_mask=real)
    assert result.row_to_col.tolist() == [[-1, -1, 2]]


@pytest.mark.parametrize("limit", [1e18, 1e30, INF])
def test_a_huge_limit_takes_no_digits_from_the_costs(solver, limit):
    cost = torch.randint(1, 10, (100, 5, 5)).float()
    cost = cost.where(torch.rand(cost.shape) < 0.3, 2 * limit)
    for problem, pairs in each_problem(solver(linear_assignment, cost, limit=limit), cost):
        assert (len(pairs), total(problem, pairs)) == by_exhaustion(
            problem.where(problem < 10, INF)
        )
