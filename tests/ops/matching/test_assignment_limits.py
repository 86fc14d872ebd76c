"""What `linear_assignment` refuses, and what its launches look like."""

import itertools

import pytest
import torch

import tkernels
from tests.support import meta
from tkernels import linear_assignment


@pytest.mark.parametrize(
    ("cost", "options", "error", "message"),
    [
        (torch.zeros(2, 8193), {}, ValueError, "at most 8192 columns a problem, got 8193"),
        (meta(10**6, 2), {}, ValueError, "at most 8192 rows a problem, got 1000000"),
        (torch.zeros(8195, 2), {"row_offsets": [0, 2, 8195]}, ValueError, "8192 rows .* got 8193"),
        (torch.zeros(3, 2), {"row_offsets": [0, 2]}, ValueError, "run from 0 to 3"),
        (torch.zeros(3, 2), {"limit": float("nan")}, ValueError, "limit must be a number, got NaN"),
        (torch.zeros(3, 2), {"limit": "0.8"}, TypeError, "limit must be a real number, got str"),
        (torch.zeros(3), {}, ValueError, r"cost must have shape \[..., R, C\]"),
        (torch.zeros(2, 2).long(), {}, TypeError, "cost must have one of the dtypes"),
        ([[1.0]], {}, TypeError, "cost must be a tensor"),
        (torch.zeros(2, 3), {"row_mask": torch.ones(3).bool()}, ValueError, "row_mask must have"),
    ],
)
def test_refusals(cost, options, error, message):
    with pytest.raises(error, match=f"^linear_assignment: .*{message}"):
        linear_assignment(cost, **options)


@pytest.fixture
def unvalidated(monkeypatch):
    """Offsets reach the kernel unread, as those on a GPU do."""
    monkeypatch.setattr("tkernels.ops.matching.api._LINEAR_ASSIGNMENT._prepare", None)


@pytest.mark.kernel
def test_the_kernel_refuses_a_problem_that_is_too_tall(unvalidated):
    with tkernels.testing.execute(), pytest.raises(RuntimeError, match="at most 8192 rows"):
        linear_assignment(torch.zeros(8193, 1), row_offsets=[0, 8193])


@pytest.mark.kernel
def test_wild_offsets_stay_in_bounds(unvalidated):
    with tkernels.testing.execute():
        result = linear_assignment(torch.eye(3), True, row_offsets=[-(2**40), 2**40, -5])
    assert result.col_to_row.tolist() == [[0, 1, 2], [-1, -1, -1]]


@pytest.mark.kernel
def test_sizes_share_compilations():

    sizes = [1, 2, 33, 100, 256, 300, 1000, 2000, 4096]
    with tkernels.testing.record(compile=False) as launches:
        for batch, rows, cols in itertools.product([1, 2**30], sizes, sizes):
            row_mask, col_mask = (meta(batch, n, dtype=torch.bool) for n in (rows, cols))
            linear_assignment(meta(batch, rows, cols), row_mask=row_mask, col_mask=col_mask)
    assert len(launches) == len(launches.plans)
    assert all(plan.buffers == plan.results for plan in launches.plans)
    assert len({each.launch.signature for each in launches}) == 12  # 6 blocks, 2 index widths


@pytest.mark.kernel
def test_a_search_in_one_warp_has_no_barrier():
    from tkernels.testing.audit import MachineCode

    with tkernels.testing.record() as launches:
        linear_assignment(meta(48, 100, 40))
    code = MachineCode(launches[0].compiled).instructions
    loops = [code[each.target : at] for at, each in enumerate(code) if (each.target or at) < at]
    opcodes = ([each.opcode for each in loop] for loop in loops)
    search = next(loop for loop in opcodes if any(x.startswith("DADD") for x in loop))
    assert sum(opcode.startswith("REDUX") for opcode in search) == 3
    assert not any(opcode.startswith("BAR") for opcode in search)


@pytest.mark.kernel
@pytest.mark.parametrize(("batch", "side", "warps"), [(2, 512, 1), (2**20, 4096, 8)])
def test_sixteen_tasks_a_thread_fit_in_registers(batch, side, warps):
    """The heaviest forms: float64 with both masks, and the second with 64-bit offsets."""
    from tkernels.testing import audit

    row_mask, col_mask = (meta(batch, n, dtype=torch.bool) for n in (8, side))
    cost = meta(batch, 8, side, dtype=torch.float64)
    with tkernels.testing.record(configs={"augment": {"num_warps": warps}}) as launches:
        linear_assignment(cost, row_mask=row_mask, col_mask=col_mask)
    assert launches[0].launch.num_warps == warps
    audit(launches[0].compiled)


@pytest.mark.kernel
def test_the_longest_sides_have_scratch_only_for_the_programs_that_can_work():
    def scratch_bytes(cost, **options):
        with tkernels.testing.record(compile=False) as launches:
            linear_assignment(cost, **options)
        (plan,) = launches.plans
        assert len(launches) <= 2
        return sum(x.numel * x.dtype.itemsize for x in plan.buffers[len(plan.results) :])

    each = 28 * 8192
    assert scratch_bytes(meta(2, 300, 5000)) == 2 * each
    assert scratch_bytes(meta(2**16, 300, 5000)) == 132 * each
    assert scratch_bytes(meta(5000, 300), row_offsets=range(0, 5001, 10)) == 9 * each


@pytest.mark.kernel
@pytest.mark.parametrize("side", [pytest.param(4096, marks=pytest.mark.thorough), 8192])
def test_the_largest_problems_fit_in_registers_under_a_limit(side):
    from tkernels.testing import audit

    mask = meta(200, side, dtype=torch.bool)
    with tkernels.testing.record() as launches:
        cost = meta(200, side, side, dtype=torch.float64)
        linear_assignment(cost, limit=1, row_mask=mask, col_mask=mask)
    audit(launches[0].compiled)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("shape", "side"), [((100, 100), "row"), ((100, 100), "col"), ((60, 4100), "row")]
)
def test_what_has_no_pair_below_the_limit_takes_no_search(shape, side):
    cost = torch.rand(shape)
    is_kept = torch.arange(shape[side == "col"]) % 4 == 0
    cost = cost.where(is_kept[:, None] if side == "row" else is_kept, 1)
    with tkernels.testing.execute() as runs:
        found = linear_assignment(cost, limit=0.8)
        masked = linear_assignment(cost, limit=0.8, **{f"{side}_mask": is_kept})
    assert torch.equal(found.row_to_col, masked.row_to_col)
    assert runs[0].longest < 1.5 * runs[1].longest
