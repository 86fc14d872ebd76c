import pytest
import torch

import tkernels
from tests.ops.graphs.definition import REDUCTIONS, ends, graph, stored, with_gradients
from tests.ops.scatter.serial import DTYPES, values
from tests.sampling import partly_compiled, sampled
from tests.support import FLOATS, INF, NAN, assert_equal, far_apart
from tkernels import gather_scatter, sort_index

reductions = pytest.mark.parametrize("reduce", REDUCTIONS)
FORMS = ["neither", "both"]
forms = pytest.mark.parametrize("form", FORMS)


def compare(backend, x, source, target, weight, reduce="sum", form="neither", n=9, **options):
    """The result to the bit, and gradients but for the rounding of a division."""
    grad = values(n, *x.shape[1:], dtype=x.dtype)

    def ours(x, source, target, weight, grad):
        pair = ends(form, source, len(x), target, n)
        return with_gradients(
            lambda x, w: gather_scatter(x, *pair, n, reduce, weight=w, **options), grad, x, weight
        )

    actual = backend(ours, x, source, target, weight, grad)
    wide = [each if each is None else each.double() for each in (grad, x, weight)]
    expected = with_gradients(lambda x, w: stored(x, source, target, n, reduce, w), *wide)
    expected = [each.to(x.dtype) for each in expected]
    assert_equal(actual[0], expected[0])
    tolerance = {"atol": 2e-2, "rtol": 2e-2} if x.itemsize == 2 else {}
    torch.testing.assert_close(actual[1:], expected[1:], **tolerance)


@pytest.mark.sweep
@partly_compiled(2, reduce=REDUCTIONS, form=FORMS, weighted=[False, True])
def test_results_and_gradients(backend, reduce, form, weighted):
    x, source, target, weight = graph(8)
    compare(backend, x, source, target, weight if weighted else None, reduce, form)


@pytest.mark.interpreted
@sampled(
    2,
    reduce=["sum", "max"],
    form=FORMS,
    features=[(), (1,), (7,), (132,), (3, 5), (2, 3, 4), (1, 1)],
)
def test_shapes(backend, reduce, form, features):
    compare(backend, *graph(*features), reduce, form)


@partly_compiled(2, form=FORMS, dtype=[torch.float32, torch.bfloat16])
def test_heads(backend, form, dtype):
    compare(backend, *graph(3, 8, dtype=dtype), "sum", form)


@pytest.mark.interpreted
@sampled(2, reduce=REDUCTIONS, form=FORMS, dtype=FLOATS)
def test_floats(backend, reduce, form, dtype):
    compare(backend, *graph(2, 4, dtype=dtype), reduce, form)


@pytest.mark.interpreted
@pytest.mark.parametrize("form", ["source", "target"])
@pytest.mark.parametrize("reduce", ["mean", "min"])
def test_one_end_sorted(backend, form, reduce):
    compare(backend, *graph(4), reduce, form)


@pytest.mark.interpreted
@sampled(2, reduce=REDUCTIONS, form=FORMS, dtype=[x for x in DTYPES if not x.is_floating_point])
def test_integers(backend, reduce, form, dtype):
    x, source, target, _ = graph(4, dtype=dtype)

    def run(x, source, target):
        return gather_scatter(x, *ends(form, source, 11, target, 9), 9, reduce)

    if (dtype, reduce) == (torch.bool, "mean"):
        backend(sort_index, source, 11)
        with pytest.raises(TypeError, match="x must be numbers for reduce='mean'"):
            backend(run, x, source, target)
    else:
        assert_equal(backend(run, x, source, target), stored(x, source, target, 9, reduce))


@pytest.mark.interpreted
@forms
def test_strides_and_narrow_indices(backend, form):
    x, source, target, weight = graph(3, 4)
    pairs = torch.stack([source, target], 1).int()
    compare(backend, x.mT.contiguous().mT, *pairs.T, weight.T.contiguous().T, "sum", form)
    compare(backend, x[:1].expand_as(x), *pairs.T, weight[:, :1].expand_as(weight), "sum", form)


@pytest.mark.sweep
@forms
def test_offsets_of_64_bits(backend, form):
    x, source, target, weight = graph(4, sources=4, dtype=torch.float16)
    compare(backend, far_apart(x), source, target, weight, "sum", form)


@pytest.mark.interpreted
def test_the_dtypes_of_x_and_weight_are_promoted(backend):
    x, source, target, weight = graph(4)

    def run(x, source, target, weight, grad):
        return with_gradients(
            lambda x, w: gather_scatter(x, source, target, 9, weight=w), grad, x, weight
        )

    grad = values(9, 4)
    expected = with_gradients(lambda x, w: stored(x, source, target, 9, weight=w), grad, x, weight)
    actual = backend(run, x.bfloat16(), source, target, weight, grad)
    assert_equal(actual, (expected[0], expected[1].bfloat16(), expected[2]))


@pytest.mark.interpreted
@forms
def test_half_precision_is_rounded_once(backend, form):
    x, index = torch.tensor([[1.0], [2048.0]]).half(), torch.tensor([1] + [0] * 20)

    def run(x, source):
        return gather_scatter(x, *ends(form, source, 2, source * 0, 1), 1)

    assert backend(run, x, index).item() == 2068


@pytest.mark.parametrize("reduce", ["mean", pytest.param("max", marks=pytest.mark.thorough)])
def test_a_hub_is_split_into_chunks_and_spans(backend, reduce):
    n = 2 * 256 * 256 + 700
    source, target = torch.randint(-1, 50, (n,)), torch.ones(n).long()
    target[:300], target[-5:] = 0, 2
    x = values(50, 4)

    def run(x, source, target):
        return gather_scatter(x, source, sort_index(target, 4), None, reduce, out_of_range="skip")

    expected = stored(x, source[source >= 0], target[source >= 0], 4, reduce)
    assert_equal(backend(run, x, source, target), expected)


@pytest.mark.interpreted
@reductions
@forms
def test_a_skipped_edge_counts_for_nothing(backend, reduce, form):
    x, source, target, weight = graph(4, edges=60, targets=3)
    source[::5], target[1::7], source[2::11], target[3::13] = -1, -1, 11, 2**40
    kept, grad = (source >= 0) & (source < 11) & (target >= 0) & (target < 3), values(3, 4)
    weight[~kept], x[10] = NAN, INF

    def run(x, source, target, weight, grad):
        pair = ends(form, source, 11, target, 3, out_of_range="skip")
        return with_gradients(
            lambda x, w: gather_scatter(x, *pair, 3, reduce, weight=w, out_of_range="skip"),
            *(grad, x, weight),
        )

    expected = with_gradients(
        lambda x, w: stored(x, source[kept], target[kept], 3, reduce, w[kept]), grad, x, weight
    )
    torch.testing.assert_close(backend(run, x, source, target, weight, grad), expected)


@pytest.mark.interpreted
def test_negative_ends_wrap(backend):
    x, source, target, _ = graph(4)
    actual = backend(gather_scatter, x, source - 11, target - 9, 9, out_of_range="wrap")
    assert_equal(actual, stored(x, source, target, 9))


@pytest.mark.interpreted
@pytest.mark.parametrize("bad", [-1, 11])
@pytest.mark.parametrize(
    ("end", "form"), [(0, "neither"), (1, "neither"), (0, "target"), (1, "source"), (0, "both")]
)
@pytest.mark.parametrize("width", [0, 4])
def test_a_bad_end_is_an_error(host, bad, end, form, width):
    x, *pair, _ = graph(width, edges=9, targets=2)
    pair[end][3] = bad
    with pytest.raises(IndexError, match=r"out of range|must lie within"):
        gather_scatter(x, *ends(form, pair[0], 11, pair[1], 2), 2)


def test_a_bad_source_inside_a_chunk_is_an_error(host):
    x, source, target, weight = graph(8, edges=700, targets=2)
    source[300] = 11
    with pytest.raises(IndexError, match=r"out of range|must lie within"):
        gather_scatter(x, source, sort_index(target, 2), weight=weight)


@pytest.mark.interpreted
@reductions
@forms
def test_nan_and_infinities(backend, reduce, form):
    x = torch.tensor([[NAN], [INF], [-INF], [1]])
    source, target = torch.tensor([[0, 3, 1, 3, 2, 1, 2, 1], [0, 0, 1, 1, 2, 3, 3, 4]])
    weight = torch.tensor([1.0] * 7 + [0])

    def run(x, source, target, weight):
        return gather_scatter(x, *ends(form, source, 4, target, 6), 6, reduce, weight=weight)

    expected = stored(x, source, target, 6, reduce, weight)
    assert_equal(backend(run, x, source, target, weight), expected)


@pytest.mark.interpreted
@pytest.mark.may_launch_nothing
@reductions
@forms
@pytest.mark.parametrize(
    ("nodes", "edges", "n", "features"),
    [(3, 0, 2, (4,)), (0, 0, 0, (4,)), (0, 0, 2, (4,)), (3, 5, 2, (0,)), (3, 5, 2, (0, 4))],
    ids=str,
)
def test_empty_input(backend, reduce, form, nodes, edges, n, features):
    index, weight = torch.zeros(edges).long(), values(edges, *features[:-1])
    compare(backend, values(nodes, *features), index, index, weight, reduce, form, n)


@pytest.mark.interpreted
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@forms
def test_second_derivatives(backend, reduce, form):
    x, source, target, weight = graph(2, 3, edges=12, dtype=torch.float64)

    def penalised(fn, x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        first = torch.autograd.grad(fn(x, weight).sin().sum(), (x, weight), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), (x, weight))

    def run(x, source, target, weight):
        pair = ends(form, source, 11, target, 9)
        return penalised(lambda x, w: gather_scatter(x, *pair, 9, reduce, weight=w), x, weight)

    expected = penalised(lambda x, w: stored(x, source, target, 9, reduce, w), x, weight)
    torch.testing.assert_close(backend(run, x, source, target, weight), expected)


@reductions
def test_gradients_against_finite_differences(reduce):
    _, source, target, _ = graph(edges=20)
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((11, 2, 3), (20, 2))]

    def fn(x, weight):
        return gather_scatter(x, source, target, 9, reduce, weight=weight)

    assert torch.autograd.gradcheck(fn, inputs)
    assert torch.autograd.gradgradcheck(fn, inputs)


@pytest.mark.parametrize("features", [(), (3,)], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("out_of_range", ["skip", "wrap"])
def test_second_derivatives_of_a_max_over_edges_out_of_range(features, weighted, out_of_range):
    source, target = torch.tensor([[0, 1, -1, 2, 3, 1], [0, 0, 1, 1, -1, 2]])
    shapes = [(4, *features), (6,)][: 1 + weighted]

    def fn(x, weight=None):
        return gather_scatter(x, source, target, 4, "max", weight=weight, out_of_range=out_of_range)

    assert torch.autograd.gradgradcheck(
        fn, [torch.randn(x).double().requires_grad_() for x in shapes]
    )


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["sorted", "deterministic"])
def test_the_same_bits_on_every_run(kernels, how):
    _, source, target, _ = graph(edges=900, targets=3)
    x, weight = torch.randn(11, 4) * 10 ** torch.randint(8, (11, 1)), torch.randn(900)

    def run(x, source, target, weight):
        pair = ends("both" if how == "sorted" else "neither", source, 11, target, 3)
        options = {"deterministic": how == "deterministic"}
        return with_gradients(
            lambda x, w: gather_scatter(x, *pair, 3, weight=w, **options), x[:3], x, weight
        )

    results = []
    for seed, (rows, cols) in enumerate([(32, 4), (2, 64)]):
        with kernels.using(seed, gather_owner={"ROWS": rows, "COLS": cols, "num_warps": 1}):
            results.append(kernels(run, x, source, target, weight))
    assert_equal(*results)
    assert "accumulate_kernel" not in {launch.name for launch in kernels.launches}


def test_the_cpu_path_works_in_chunks(monkeypatch):
    monkeypatch.setattr("tkernels.ops.graphs.chunks.CHUNK_VALUES", 64)
    for reduce in REDUCTIONS:
        compare(lambda fn, *args: fn(*args), *graph(2, 4), reduce)


def test_dim_size_is_found():
    x, source, target, _ = graph(4)
    assert len(gather_scatter(x, source, target)) == 8
    assert len(gather_scatter(x, source, sort_index(target, 20))) == 20


X, INDEX = torch.ones(3, 2, 4), torch.zeros(5).long()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a"),
        ({"x": torch.ones(())}, ValueError, r"x must have .*\[nodes, ...\]"),
        ({"x": X.long(), "weight": torch.ones(5, 2)}, TypeError, "x must"),
        ({"source": INDEX.float()}, TypeError, "source must"),
        ({"target": INDEX[None]}, ValueError, r"target must have .*\[edges\]"),
        ({"target": INDEX[:4]}, ValueError, r"target must have shape \[5\] like source, got \[4\]"),
        ({"weight": torch.ones(5)}, ValueError, r"weight must have shape \[5, 2\] for x of shape"),
        ({"weight": INDEX}, TypeError, "weight must"),
        ({"weight": torch.ones(5, 2, device="meta")}, ValueError, "weight .*meta"),
        ({"reduce": "mul"}, ValueError, "reduce must"),
        ({"out_of_range": "clip"}, ValueError, "out_of_range must"),
        ({"dim_size": -1}, ValueError, "dim_size must be at least 0"),
        ({"source": sort_index(INDEX, 4)}, ValueError, r"len\(x\) must be 4, as in the Sorted"),
        ({"target": sort_index(INDEX, 4)}, ValueError, "dim_size must be 4, as in the Sorted"),
    ],
)
def test_refusals(change, error, message):
    arguments = {"x": X, "source": INDEX, "target": INDEX, "dim_size": 2, **change}
    with pytest.raises(error, match=f"gather_scatter: .*{message}"):
        tkernels.gather_scatter(**arguments)


@pytest.mark.interpreted
def test_one_feature_under_a_wide_tile_as_the_edges_grow(kernels):
    """The weight of a vector `x` is as wide as its rows, and so shortens the tile."""
    with kernels.using(scatter_tile={"ROWS": 128, "COLS": 16, "num_warps": 4}):
        for edges in (10, 11, 30):
            compare(kernels, *graph(edges=edges), "max")
