import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.scatter import serial
from tests.ops.scatter.serial import DTYPES, ND_REDUCTIONS, values, with_gradients
from tests.sampling import partly_compiled
from tests.support import FLOATS, INF, NAN, assert_equal, dtypes, far_apart, meta
from tkernels import scatter_nd, scatter_nd_

reductions = pytest.mark.parametrize("reduce", ND_REDUCTIONS)
strategies = pytest.mark.parametrize(
    ("reduce", "deterministic"), [("update", False), ("add", False), ("max", False), ("add", True)]
)


def problem(rows=20, slots=6, cols=4, dtype=torch.float32):
    indices = torch.randint(slots - 1, (rows, 1))
    return values(slots, cols, dtype=dtype), indices, values(rows, cols, dtype=dtype)


def check(backend, *args, deterministic=None, **options):
    actual = backend(scatter_nd, *args, deterministic=deterministic, **options)
    assert_equal(actual, serial.scatter_nd(*args, **options))


@reductions
@pytest.mark.parametrize("slots", [6, 20, 50], ids=["few slots", "as many", "few rows"])
def test_reductions(backend, reduce, slots):
    data, indices, updates = problem(slots=slots)
    before = data.clone()
    check(backend, data, indices, updates, reduce)
    check(backend, data, indices, updates, reduce, zero_init=True)
    assert_equal(data, before)


@pytest.mark.sweep
@partly_compiled(3, dtype=DTYPES, reduce=ND_REDUCTIONS)
def test_dtypes(backend, dtype, reduce):
    if (dtype, reduce) == (torch.bool, "sub"):
        pytest.skip("bools have no difference")
    check(backend, *problem(rows=12, dtype=dtype), reduce)


@pytest.mark.interpreted
def test_any_ranks_against_a_loop(backend):
    @given(
        shape=st.lists(st.integers(1, 3), max_size=4),
        batch=st.lists(st.integers(0, 4), max_size=2),
        k=st.integers(0, 4),
        reduce=st.sampled_from(ND_REDUCTIONS),
        deterministic=st.booleans(),
    )
    def run(shape, batch, k, reduce, deterministic):
        indices = torch.randint(-1, 3, (*batch, min(k, len(shape))), dtype=torch.int32)
        args = values(*shape), indices, values(*batch, *shape[k:]), reduce
        check(backend, *args, out_of_range="skip", deterministic=deterministic)

    run()


@pytest.mark.sweep
def test_rank_eight_with_three_components(backend):
    data, indices = values(*[2] * 8), torch.randint(2, (2, 3, 3))
    check(backend, data, indices, values(2, 3, *[2] * 5), "add")


@pytest.mark.sweep
@strategies
def test_skip_drops_and_wrap_counts_from_the_end(backend, reduce, deterministic):
    data, _, updates = problem(rows=6)
    wild = torch.tensor([[-1], [6], [2], [2**32 + 1], [-(2**63)], [2]])
    check(backend, data, wild, updates, reduce, out_of_range="skip", deterministic=deterministic)
    negative = torch.tensor([[-1], [5], [-6], [0], [-2], [1]])
    check(
        backend, data, negative, updates, reduce, out_of_range="wrap", deterministic=deterministic
    )


@pytest.mark.sweep
def test_each_component_is_checked_against_its_own_axis(backend):
    indices = torch.tensor([[0, 3], [1, -1], [1, 2]])  # flattened, the first two would fit
    check(backend, values(2, 3), indices, values(3), "add", out_of_range="skip")


@strategies
@pytest.mark.parametrize(("rule", "bad"), [("error", -1), ("error", 6), ("wrap", -7), ("wrap", 6)])
def test_a_refused_call_leaves_its_target_untouched(host, reduce, deterministic, rule, bad):
    data, indices, updates = problem()
    indices[-1] = bad
    before, options = data.clone(), {"out_of_range": rule, "deterministic": deterministic}
    with pytest.raises(IndexError, match="range"):
        scatter_nd_(data, indices, updates, reduce, zero_init=True, **options)
    assert_equal(data, before)


@pytest.mark.parametrize("fn", [scatter_nd, scatter_nd_], ids=lambda fn: fn.__name__)
def test_the_cpu_names_the_bad_index(fn):
    with pytest.raises(IndexError, match=rf"{fn.__name__}: .* within \[2, 3\] .* got \[1, 3\]"):
        fn(torch.zeros(2, 3), torch.tensor([[0, 0], [1, 3]]), torch.ones(2))


@pytest.mark.sweep
@reductions
def test_in_place_writes_only_its_view(backend, reduce):
    _, indices, updates = problem()
    whole = values(4, 13)
    expected = whole.clone()
    expected[:, 1::2] = serial.scatter_nd(whole[:, 1::2].T, indices, updates, reduce).T
    whole = backend.put(whole)
    view, version = whole[:, 1::2].T, whole._version
    assert scatter_nd_(view, backend.put(indices), backend.put(updates), reduce) is view
    assert_equal(whole.cpu(), expected)
    assert whole._version > version


def test_updates_may_share_memory_with_the_target(backend):
    data, indices = values(6, 4), torch.arange(6).roll(1)[:, None]
    expected, data = data + data.roll(-1, 0), backend.put(data)
    assert_equal(scatter_nd_(data, backend.put(indices), data, "add").cpu(), expected)


@pytest.mark.sweep
@strategies
def test_strided_and_expanded_arguments(backend, reduce, deterministic):
    indices = torch.randint(6, (2, 10)).T[::2, None, :1].expand(5, 3, 1)
    args = values(1, 4).expand(6, 4), indices, values(4, 3, 11).permute(2, 1, 0)[1::2]
    check(backend, *args, reduce, deterministic=deterministic)


@pytest.mark.sweep
@pytest.mark.may_launch_nothing
@partly_compiled(3, reduce=ND_REDUCTIONS, without=["rows", "columns", "slots", "axes", "a batch"])
def test_empty_and_zero_dimensional(backend, reduce, without):
    index = torch.tensor([[1], [0], [1]])
    arguments = {
        "rows": (values(2, 4), index[:0], values(0, 4)),
        "columns": (values(2, 0), index, values(3, 0)),
        "slots": (values(0, 4), index, values(3, 4)),
        "axes": (values(), index[:, :0], values(3)),
        "a batch": (values(2), index[0], values()),
    }
    out_of_range = "skip" if without == "slots" else "error"
    check(backend, *arguments[without], reduce, out_of_range=out_of_range)


@pytest.mark.sweep
@strategies
def test_offsets_beyond_32_bits(backend, reduce, deterministic):
    data, indices = values(3, 4, dtype=torch.float16), torch.tensor([[2], [0], [2]])
    updates = values(3, 4, dtype=torch.float16)
    expected = serial.scatter_nd(data, indices, updates, reduce)
    args = far_apart(data), indices, far_apart(updates), reduce
    assert_equal(backend(scatter_nd_, *args, deterministic=deterministic), expected)


@pytest.mark.parametrize("seed", range(3))
def test_the_last_row_wins_whole(backend, seed):
    rows, cols = 50_000, 64
    updates = torch.arange(float(rows))[:, None].repeat(1, cols)
    with backend.using(seed):
        out = backend(scatter_nd, torch.zeros(5, cols), torch.full((rows, 1), 3), updates)
    assert out.tolist() == [[0] * cols] * 3 + [[rows - 1] * cols, [0] * cols]


@pytest.mark.sweep
@dtypes(FLOATS[:2])
@pytest.mark.parametrize("reduce", ["add", "sub"])
def test_half_precision_is_rounded_once(backend, dtype, reduce):
    """Beside 4,096, each single update would be rounded away."""
    data, updates = torch.full((2, 4), 4096, dtype=dtype), torch.ones(64, 4, dtype=dtype)
    check(backend, data, torch.zeros(64, 1, dtype=torch.long), updates, reduce)


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_zeros_infinities_and_nan(backend, reduce):
    sign = 1 if reduce == "max" else -1
    data = sign * torch.tensor([-INF, 1, 1, NAN, -INF, 0])[:, None].repeat(1, 4)
    updates = sign * torch.tensor([-0.0, -3, NAN, 2, -NAN, 2, 5, -INF, INF])[:, None].repeat(1, 4)
    check(backend, data, torch.tensor([0, 0, 1, 1, 2, 2, 3, 4, 5])[:, None], updates, reduce)


def _in_torch(data, indices, updates, reduce, zero_init):
    """Each slot as a stack of its own value and its updates."""
    fold = {
        "update": lambda x: x[-1],
        "add": lambda x: x.sum(0),
        "sub": lambda x: x[0] - x[1:].sum(0),
        "mul": lambda x: x.prod(0),
        "max": lambda x: x.amax(0),
        "min": lambda x: x.amin(0),
    }[reduce]
    rows = torch.cat([data * (not zero_init), updates])
    return serial.per_slot(
        fold, rows, torch.cat([torch.arange(len(data)), indices[:, 0]]), len(data)
    )


@pytest.mark.sweep
@partly_compiled(2, reduce=ND_REDUCTIONS, zero_init=[False, True])
def test_gradients_with_ties_zeros_and_dropped_rows(backend, reduce, zero_init):
    data, indices, updates = problem(rows=14)
    data, updates = data.trunc(), updates.trunc()
    indices[:2, 0] = torch.tensor([-1, 9])
    expected = with_gradients(_in_torch)(data, indices, updates, reduce, zero_init)
    options = {"zero_init": zero_init, "out_of_range": "skip"}

    def in_place(data, *rest, **options):
        return scatter_nd_(data.clone(), *rest, **options)

    for fn in (scatter_nd, in_place):
        actual = backend(with_gradients(fn), data, indices, updates, reduce, **options)
        torch.testing.assert_close(actual, expected)


@pytest.mark.interpreted
@reductions
@dtypes([torch.bfloat16, torch.float64])
def test_gradients_with_batch_axes_and_wrapped_components(backend, reduce, dtype):
    data, updates = values(2, 3, 2, dtype=dtype), values(2, 4, 2, dtype=dtype)
    indices = torch.randint(-2, 2, (2, 4, 2))

    def flat(data, updates):
        slots = (indices[..., 0] % 2 * 3 + indices[..., 1] % 3).view(8, 1)
        out = _in_torch(data.view(6, 2).double(), slots, updates.view(8, 2).double(), reduce, False)
        return out.view(data.shape).to(dtype)

    actual = backend(
        with_gradients(scatter_nd), data, indices, updates, reduce, out_of_range="wrap"
    )
    torch.testing.assert_close(actual, with_gradients(flat)(data, updates))


@reductions
def test_gradients_match_finite_differences(reduce):
    data, updates = (
        torch.randn(shape).double().requires_grad_() for shape in [(2, 3, 2), (2, 4, 2)]
    )
    indices = torch.randint(-2, 2, (2, 4, 2))

    def fn(data, updates):
        return scatter_nd(data, indices, updates, reduce, out_of_range="wrap")

    assert torch.autograd.gradcheck(fn, (data, updates))
    if reduce == "mul":
        with pytest.raises(NotImplementedError, match="second derivative"):
            torch.autograd.gradgradcheck(fn, (data, updates))
    else:
        assert torch.autograd.gradgradcheck(fn, (data, updates))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"data": [1.0]}, TypeError, "data must be a tensor"),
        ({"indices": torch.zeros(20, 1)}, TypeError, "indices must have one of the dtypes"),
        ({"updates": torch.zeros(20, 4).double()}, TypeError, "updates must have one of"),
        ({"updates": torch.zeros(20, 3)}, ValueError, r"shape \[20, 4\], got \[20, 3\]"),
        ({"indices": torch.zeros(20).long()}, ValueError, r"indices\[\.\.\., None\]"),
        ({"data": torch.zeros([1] * 9)}, ValueError, "at most 8 axes"),
        ({"reduce": "mean"}, ValueError, "reduce must be one of"),
        ({"out_of_range": "clip"}, ValueError, "out_of_range must be one of"),
        ({"updates": meta(20, 4)}, ValueError, "updates must be on cpu"),
        ({"data": torch.zeros(4).expand(6, 4)}, ValueError, "expanded"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = dict(zip(["data", "indices", "updates"], problem(), strict=True))
    with pytest.raises(error, match=f"scatter_nd_: .*{message}"):
        scatter_nd_(**arguments | changes)
