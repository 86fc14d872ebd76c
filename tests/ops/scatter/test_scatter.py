"""`scatter`, `scatter_max` and `scatter_min`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.scatter import serial
from tests.ops.scatter.serial import DTYPES, REDUCTIONS, values, with_gradients
from tests.sampling import partly_compiled
from tests.support import FLOATS, INF, NAN, assert_equal, dtypes, far_apart, meta
from tkernels import scatter, scatter_max, scatter_min

EXTREMES = {"max": scatter_max, "min": scatter_min}
reductions = pytest.mark.parametrize("reduce", REDUCTIONS)
extremes = pytest.mark.parametrize("reduce", EXTREMES)


def check(backend, src, index, dim, size, reduce, deterministic=None, **options):
    """With and without `into`, and with `arg` if the reduction has one."""
    args = src, index, dim, size, reduce
    expected = serial.scatter(*args, **options)
    assert_equal(backend(scatter, *args, deterministic=deterministic, **options), expected)
    into = values(*expected.shape, dtype=src.dtype)
    expected = serial.scatter(*args, into=into, **options)
    actual = backend(scatter, *args, into=into, deterministic=deterministic, **options)
    assert_equal(actual, expected)
    if reduce in EXTREMES:
        actual = backend(EXTREMES[reduce], *args[:4], **options)
        assert_equal(tuple(actual), serial.extremes(*args, **options))


@reductions
@pytest.mark.parametrize("size", [7, 50], ids=["few slots", "few rows"])
def test_reductions(backend, reduce, size):
    check(backend, values(20, 4), torch.randint(6, (20,)), 0, size, reduce)


@pytest.mark.sweep
@partly_compiled(3, dtype=DTYPES, reduce=REDUCTIONS)
def test_dtypes(backend, dtype, reduce):
    if (dtype, reduce) == (torch.bool, "mean"):
        pytest.skip("bools have no mean")
    index = torch.tensor([0, 2, 2, 4, 0, 2, 2, 5, 5, 5])
    check(backend, values(10, 4, dtype=dtype), index, 0, 7, reduce)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "reduce"),
    [(torch.bfloat16, "sum"), (torch.int8, "mean"), (torch.int64, "min"), (torch.uint32, "max")],
    ids=str,
)
def test_each_kind_of_accumulator(backend, dtype, reduce):
    check(backend, values(20, 4, dtype=dtype), torch.randint(6, (20,)), 0, 7, reduce)


@pytest.mark.interpreted
def test_any_axis_and_broadcast_against_a_loop(backend):
    @given(
        axes=st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=4),
        dim=st.integers(-4, 3),
        vector=st.booleans(),
        size=st.integers(0, 5),
        reduce=st.sampled_from(REDUCTIONS),
        deterministic=st.booleans(),
    )
    def run(axes, dim, vector, size, reduce, deterministic):
        src, dim = values(*[n for n, _ in axes]), dim % len(axes) - len(axes) * (dim < 0)
        shape = [src.shape[dim]] if vector else [n if varies else 1 for n, varies in axes]
        index = torch.randint(-1, 5, shape)
        check(backend, src, index, dim, size, reduce, deterministic, out_of_range="skip")

    run()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((9,), 1), ((2, 9, 1), 1), ((9, 4), 1)],
    ids=["vector", "batched", "trailing"],
)
def test_index_shapes(backend, shape, dim):
    src, index = values(2, 9, 4), torch.randint(5, shape, dtype=torch.int32)
    actual = backend(scatter_max, src, index, dim, 5)
    assert_equal(tuple(actual), serial.extremes(src, index, dim, 5, "max"))


@pytest.mark.sweep
@partly_compiled(2, reduce=REDUCTIONS, deterministic=[False, True])
def test_batch_axes_before_a_shared_index(backend, reduce, deterministic):
    src = values(2, 3, 7, 4)
    if deterministic:
        check(backend, src, torch.randint(4, (3, 7, 1)), 2, 5, reduce, deterministic=True)
    else:
        check(backend, src, torch.randint(-1, 4, (7,)), 2, 5, reduce, out_of_range="skip")


@pytest.mark.sweep
@pytest.mark.parametrize("cols", [1, 3, 17, 512])
@pytest.mark.parametrize("deterministic", [False, True])
def test_widths(backend, cols, deterministic):
    src, index = values(40, cols), torch.randint(4, (40,))
    actual = backend(scatter, src, index, 0, 5, deterministic=deterministic)
    assert_equal(actual, torch.zeros(5, cols).index_add_(0, index, src))


@pytest.mark.sweep
@partly_compiled(3, reduce=REDUCTIONS, layout=["strided", "expanded", "one index"])
def test_strided_and_expanded_arguments(backend, reduce, layout):
    index = torch.randint(4, (18,))[1::2]
    arguments = {
        "strided": (values(3, 10).T[1:], index, 0),
        "expanded": (values(9, 1).expand(9, 3), index[:, None].expand(9, 3), 0),
        "one index": (values(3, 9), torch.tensor(2), -1),
    }
    check(backend, *arguments[layout], 5, reduce)


@pytest.mark.sweep
@pytest.mark.may_launch_nothing
@partly_compiled(2, reduce=REDUCTIONS, deterministic=[False, True])
def test_empty(backend, reduce, deterministic):
    index = torch.tensor([1, 0, 1])
    check(backend, values(0, 4), index[:0], 0, 4, reduce, deterministic)
    check(backend, values(3, 0), index, 0, 2, reduce, deterministic)
    check(backend, values(3, 4), index, 0, 0, reduce, deterministic, out_of_range="skip")


@pytest.mark.sweep
def test_zero_dimensional_source(backend):
    assert backend(scatter, torch.tensor(5.0), torch.tensor(1), 0, 3).tolist() == [0, 5, 0]


def test_offsets_beyond_32_bits(backend):
    src, index = values(3, 4, dtype=torch.int8), torch.tensor([1, 0, 1])
    actual = backend(scatter_max, far_apart(src), index, 0, 2)
    assert_equal(tuple(actual), serial.extremes(src, index, 0, 2, "max"))


def test_size_comes_from_the_index_or_into(backend):
    src, index = torch.ones(3, 4), torch.tensor([0, 4, 0])
    assert backend(scatter, src, index)[:, 0].tolist() == [2, 0, 0, 0, 1]
    assert backend(scatter, src[:0], index[:0]).shape == (0, 4)
    into = backend.put(torch.ones(6, 4))
    assert scatter(backend.put(src), backend.put(index), into=into) is into
    assert into[:, 0].tolist() == [3, 1, 1, 1, 2, 1]


def test_into_may_be_the_source(backend):
    src, index = values(6, 4), torch.arange(6).roll(1)
    expected, src = src + src.roll(-1, 0), backend.put(src)
    assert_equal(scatter(src, backend.put(index), into=src).cpu(), expected)


@pytest.mark.parametrize(
    ("alias", "reduce"), {"add": "sum", "prod": "mul", "amax": "max", "amin": "min"}.items()
)
def test_aliases(alias, reduce):
    src, index = values(9), torch.randint(3, (9,))
    assert_equal(scatter(src, index, 0, 3, alias), serial.scatter(src, index, 0, 3, reduce))


@pytest.mark.sweep
@partly_compiled(2, reduce=REDUCTIONS, deterministic=[False, True])
def test_skip_drops_and_wrap_counts_from_the_end(backend, reduce, deterministic):
    wild, negative = torch.tensor([[-1, 4, 2, 2**32 + 1, 2], [-1, 3, -4, 0, -2]])
    check(backend, values(5, 4), wild, 0, 4, reduce, deterministic, out_of_range="skip")
    check(backend, values(5, 4), negative, 0, 4, reduce, deterministic, out_of_range="wrap")


@reductions
@pytest.mark.parametrize(("rule", "bad"), [("error", -1), ("error", 4), ("wrap", -5)])
def test_an_index_out_of_range_is_refused(host, reduce, rule, bad):
    src, index, into = values(3, 4), torch.tensor([0, 1, bad]), torch.ones(4, 4)
    for options in ({"deterministic": True}, {"into": into}):
        with pytest.raises(IndexError, match="range"):
            scatter(src, index, 0, 4, reduce, out_of_range=rule, **options)
    assert_equal(into, torch.ones(4, 4))
    if reduce in EXTREMES:
        with pytest.raises(IndexError, match="range"):
            EXTREMES[reduce](src, index, 0, 4, out_of_range=rule)


@pytest.mark.sweep
@partly_compiled(2, dtype=FLOATS[:2], deterministic=[False, True])
def test_half_precision_is_rounded_once(backend, dtype, deterministic):
    src, index = torch.arange(4096).ge(2048).to(dtype), torch.zeros(4096, dtype=torch.long)
    assert backend(scatter, src, index, 0, 1, "mean", deterministic=deterministic).item() == 0.5
    if not deterministic:
        assert backend(scatter, src + 1, index, 0, 1).item() == 6144


def test_the_maximum_of_negatives_is_not_zero(backend):
    values, arg = backend(scatter_max, torch.tensor([-8.0, -2, -5]), torch.tensor([0, 0, 1]))
    assert (values.tolist(), arg.tolist()) == ([-2, -5], [1, 2])


def test_an_empty_slot_holds_zero_and_the_length(backend):
    values, arg = backend(scatter_max, torch.tensor([4.0, 9]), torch.tensor([0, 2]), 0, 3)
    assert (values.tolist(), arg.tolist()) == ([4, 0, 9], [0, 2, 1])


@pytest.mark.parametrize("seed", range(3))
def test_the_first_of_equals_wins(backend, seed):
    n = 100_000
    with backend.using(seed):
        best = backend(scatter_max, torch.full([n], 7.0), torch.zeros(n, dtype=torch.long))
    assert (best.values.item(), best.arg.item()) == (7, 0)


@pytest.mark.sweep
@partly_compiled(2, reduce=list(EXTREMES), dtype=FLOATS)
def test_zeros_infinities_and_nan(backend, reduce, dtype):
    pairs = [[-0.0, -3], [-0.0, 0], [0, -0.0], [1, NAN], [-NAN, NAN], [-INF, -INF], [INF, 1]]
    src = torch.tensor(pairs, dtype=dtype).flatten() * (1 if reduce == "max" else -1)
    index = torch.arange(len(src)) // 2
    check(backend, src, index, 0, 8, reduce)
    best = backend(EXTREMES[reduce], src, index, 0, 3, out_of_range="skip")
    assert_equal(best.values.signbit(), src[best.arg].signbit())


@pytest.mark.sweep
@reductions
def test_subnormals_survive_all_but_atomic_sums(backend, reduce):
    src = (values(8, 4) * 4).clamp(min=1)
    src[::2] *= 2.0**-140
    index = torch.arange(8) // 2 if reduce in ("mul", "min") else torch.arange(8) % 2
    actual = backend(scatter, src, index, 0, 4, reduce, deterministic=True)
    assert_equal(actual, serial.scatter(src, index, 0, 4, reduce))
    assert (actual[0] > 0).all()


@pytest.mark.sweep
@partly_compiled(2, reduce=list(EXTREMES), dtype=[torch.int8, torch.int32, torch.int64])
def test_the_last_integers_are_ordinary_values(backend, reduce, dtype):
    src = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    check(backend, src, torch.tensor([0, 2]), 0, 3, reduce)


_FOLDS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "mul": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}


@pytest.mark.sweep
@reductions
def test_gradients_with_ties_zeros_and_dropped_rows(backend, reduce):
    src, index = values(20, 4).trunc(), torch.arange(20) % 7 - 1
    expected = with_gradients(
        lambda x: serial.per_slot(lambda rows: _FOLDS[reduce](rows, 0), x, index, 5)
    )(src)
    actual = backend(with_gradients(scatter), src, index, 0, 5, reduce, out_of_range="skip")
    torch.testing.assert_close(actual, expected)


@pytest.mark.interpreted
@reductions
@dtypes([torch.bfloat16, torch.float64])
def test_gradients_along_an_inner_axis(backend, reduce, dtype):
    src, index = values(2, 6, 3, dtype=dtype), torch.randint(-3, 3, (6, 3))

    def in_torch(x):
        name = {"mul": "prod", "max": "amax", "min": "amin"}.get(reduce, reduce)
        start = x.new_full((2, 3, 3), int(reduce == "mul"), dtype=torch.float64)
        slots = (index % 3).expand_as(x)
        return start.scatter_reduce(1, slots, x.double(), name, include_self=False).to(dtype)

    actual = backend(with_gradients(scatter), src, index, 1, 3, reduce, out_of_range="wrap")
    torch.testing.assert_close(actual, with_gradients(in_torch)(src))


@pytest.mark.sweep
def test_an_empty_slots_zero_is_no_tie(backend):
    _, grad = backend(with_gradients(scatter), torch.zeros(1, 4), torch.tensor([0]), 0, 2, "max")
    assert grad.tolist() == [[-2, -1, 0, 1]]


@pytest.mark.sweep
@extremes
def test_arg_takes_the_whole_gradient(backend, reduce):
    src, index = values(20, 4), torch.randint(6, (20,))
    _, arg = serial.extremes(src, index, 0, 7, reduce)
    expected = with_gradients(lambda x: torch.cat([x, torch.zeros(1, 4)]).gather(0, arg))(src)
    assert_equal(backend(with_gradients(EXTREMES[reduce]), src, index, 0, 7), expected)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "arg"])
def test_second_derivatives(reduce):
    src, index = torch.randn(2, 5, 2).double().requires_grad_(), torch.randint(-1, 3, (2, 5, 1))

    def fn(x):
        if reduce == "arg":
            return scatter_min(x, index, 1, 4, out_of_range="skip").values.square()
        return scatter(x, index, 1, 4, reduce, out_of_range="skip").square()

    assert torch.autograd.gradcheck(fn, src)
    assert torch.autograd.gradgradcheck(fn, src)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"src": [1.0]}, TypeError, "src must be a tensor"),
        ({"src": torch.zeros(3, 2, dtype=torch.cfloat)}, TypeError, "src must have one of"),
        ({"src": torch.ones(3).bool(), "reduce": "mean"}, TypeError, "src must be numbers"),
        ({"index": torch.zeros(3)}, TypeError, "index must have one of"),
        ({"index": torch.zeros(2).long()}, ValueError, r"shape \[3\] or broadcast to \[3, 2\]"),
        ({"index": torch.zeros(1, 3, 2).long()}, ValueError, "index must have shape"),
        ({"index": meta(3, dtype=torch.long)}, ValueError, "index must be on cpu"),
        ({"dim": 2}, ValueError, "dim must be from -2 to 1, got 2"),
        ({"dim_size": -1}, ValueError, "dim_size must be at least 0"),
        ({"dim_size": 2.5}, TypeError, "dim_size must be an integer"),
        ({"reduce": "update"}, ValueError, "reduce must be one of"),
        ({"out_of_range": "clip"}, ValueError, "out_of_range must be one of"),
        ({"into": torch.zeros(4, 3)}, ValueError, "into must have the shape of src"),
        ({"into": torch.zeros(5, 2)}, ValueError, "dim_size must be 5"),
        ({"into": torch.zeros(4, 2).half()}, TypeError, "into must have one of"),
        ({"into": torch.zeros(2).expand(4, 2)}, ValueError, "expanded"),
        ({"into": torch.zeros(4, 2).requires_grad_()}, ValueError, "gradients"),
        ({"src": meta(2**31), "index": meta(1, dtype=torch.long)}, ValueError, r"fewer than 2\^31"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"src": torch.zeros(3, 2), "index": torch.arange(3), "dim_size": 4}
    with pytest.raises(error, match=f"scatter: .*{message}"):
        scatter(**arguments | changes)
