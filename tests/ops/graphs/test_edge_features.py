"""`gather_scatter` with `edge`, `activation` and a weight for each feature."""

import pytest
import torch

import tkernels
from tests.ops.graphs.definition import REDUCTIONS, ends, graph, with_gradients
from tests.ops.scatter.serial import values
from tests.sampling import partly_compiled, sampled
from tests.support import FLOATS, INF, NAN, assert_equal
from tkernels import gather_scatter

FORMS = ["neither", "both"]
MESSAGES = {  # the weight's kind, whether there is `edge`, and the activation
    "GINE": (None, True, "relu"),
    "CFConv": ("feature", False, None),
    "sum": ("head", True, None),
    "gated": ("feature", True, "relu"),
    "weighted": ("head", True, "relu"),
    "rectified": ("feature", False, "relu"),
}


def by_definition(x, weight, edge, source, target, reduce, activation, n=9):
    """A target at a time. torch's `amax` shares the gradient among ties."""
    messages = x[source] if edge is None else x[source] + edge
    messages = messages.relu() if activation else messages
    if weight is not None:
        messages = (weight if weight.ndim == x.ndim else weight[..., None]) * messages
    fn = getattr(torch, {"max": "amax", "min": "amin"}.get(reduce, reduce))
    groups = [messages[target == node] for node in range(n)]
    return torch.stack([fn(rows, 0) if len(rows) else rows.sum(0) for rows in groups])


def problem(message, *features, edges=60, dtype=torch.float32):
    kind, has_edge, activation = MESSAGES[message]
    x, source, target, by_head = graph(*features, edges=edges, dtype=dtype)
    weight = {None: None, "head": by_head, "feature": values(edges, *features, dtype=dtype)}[kind]
    edge = values(edges, *features, dtype=dtype) if has_edge else None
    return (x, weight, edge), source, target, activation


def ours(backend, floats, source, target, activation, grad, reduce, form, **options):
    def run(source, target, grad, *floats):
        pair = ends(form, source, 11, target, 9, **options)
        return with_gradients(
            lambda x, w, e: gather_scatter(
                x, *pair, 9, reduce, weight=w, edge=e, activation=activation, **options
            ),
            grad,
            *floats,
        )

    return backend(run, source, target, grad, *floats)


def compare(backend, floats, source, target, activation, reduce="sum", form="neither"):
    dtype = floats[0].dtype
    grad = values(9, *floats[0].shape[1:], dtype=dtype)
    actual = ours(backend, floats, source, target, activation, grad, reduce, form)
    expected = with_gradients(
        lambda *floats: by_definition(*floats, source, target, reduce, activation),
        *[x if x is None else x.double() for x in (grad, *floats)],
    )
    expected = [x.to(dtype) for x in expected]
    assert_equal(actual[0] + 0.0, expected[0] + 0.0)  # the zeros tie, whatever their signs
    tolerance = {"atol": 2e-2, "rtol": 2e-2} if dtype.itemsize == 2 else {}
    torch.testing.assert_close(actual[1:], expected[1:], **tolerance)


@pytest.mark.sweep
@partly_compiled(5, message=[*MESSAGES], reduce=REDUCTIONS, form=FORMS)
def test_results_and_gradients(backend, message, reduce, form):
    compare(backend, *problem(message, 8, edges=30), reduce, form)


@pytest.mark.interpreted
@sampled(
    3,
    message=["CFConv", "weighted", "gated"],
    form=FORMS,
    features=[(), (1,), (7,), (68,), (3, 4), (2, 1)],
)
def test_shapes(backend, message, form, features):
    compare(backend, *problem(message, *features, edges=20), "sum", form)


@pytest.mark.interpreted
@sampled(2, dtype=FLOATS, reduce=["mean", "max"])
def test_floats(backend, dtype, reduce):
    compare(backend, *problem("GINE", 2, 4, dtype=dtype), reduce)


@pytest.mark.interpreted
def test_half_precision_is_rounded_once(backend):
    """2,048 + 1 is no float16."""
    x, edge, index = (
        torch.full((1, 1), 2048.0).half(),
        torch.ones(2, 1).half(),
        torch.zeros(2).long(),
    )

    def run(x, edge, weight, index):
        return gather_scatter(x, index, index, 1, weight=weight, edge=edge)

    edge[1], weight = 0, torch.tensor([1.0, -1.0]).half()
    assert backend(run, x, edge, weight, index).item() == 1


@pytest.mark.interpreted
def test_dtypes_are_promoted_and_views_read_in_place(backend):
    (x, weight, edge), source, target, _ = problem("gated", 4)
    floats, grad = (x.bfloat16(), weight[:1].expand_as(weight), edge.T.contiguous().T), values(9, 4)
    actual = ours(backend, floats, source, target, "relu", grad, "sum", "neither")
    expected = with_gradients(
        lambda *x: by_definition(*x, source, target, "sum", "relu"), grad, x, *floats[1:]
    )
    assert_equal(actual, (expected[0], expected[1].bfloat16(), *expected[2:]))


@pytest.mark.interpreted
@pytest.mark.parametrize("form", FORMS)
def test_the_activation_keeps_nan_and_stops_minus_infinity(backend, form):
    def run(x, edge, index):
        return gather_scatter(x, *ends(form, index, 3, index, 3), 3, edge=edge, activation="relu")

    actual = backend(run, torch.ones(3), torch.tensor([NAN, -INF, INF]), torch.arange(3))
    assert_equal(actual, torch.tensor([NAN, 0, INF]))


@pytest.mark.interpreted
@sampled(2, reduce=REDUCTIONS, form=FORMS)
def test_a_skipped_edge_counts_for_nothing(backend, reduce, form):
    (x, weight, edge), source, target, _ = problem("gated", 4)
    source[::5], target[1::7], source[2::11], target[3::13] = -1, -1, 11, 2**40
    kept, grad = (source >= 0) & (source < 11) & (target >= 0) & (target < 9), values(9, 4)
    weight[~kept], edge[~kept] = NAN, INF
    expected = with_gradients(
        lambda x, w, e: by_definition(
            x, w[kept], e[kept], source[kept], target[kept], reduce, "relu"
        ),
        *(grad, x, weight, edge),
    )
    actual = ours(
        backend, (x, weight, edge), source, target, "relu", grad, reduce, form, out_of_range="skip"
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.interpreted
@pytest.mark.may_launch_nothing
@sampled(2, reduce=["mean", "max"], form=FORMS, sizes=[(0, 4), (5, 0)])
def test_empty_input(backend, reduce, form, sizes):
    compare(backend, *problem("weighted", sizes[1], edges=sizes[0]), reduce, form)


@sampled(2, message=[*MESSAGES], reduce=REDUCTIONS)
def test_three_derivatives_against_finite_differences(message, reduce):
    floats, source, target, activation = problem(message, 2, 3, edges=14)
    source[0], target[1] = -1, 9
    leaves = [torch.randn(x.shape).double().requires_grad_() for x in floats if x is not None]

    def fn(*leaves):
        rest = iter(leaves)
        x, weight, edge = (x if x is None else next(rest) for x in floats)
        options = {"weight": weight, "edge": edge, "activation": activation, "out_of_range": "skip"}
        return gather_scatter(x, source, target, 9, reduce, **options)

    def gradients(*leaves):
        return torch.autograd.grad(fn(*leaves).sin().sum(), leaves, create_graph=True)

    assert torch.autograd.gradcheck(fn, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(fn, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(gradients, leaves, fast_mode=True)


def test_the_cpu_path_works_in_chunks(monkeypatch):
    monkeypatch.setattr("tkernels.ops.graphs.chunks.CHUNK_VALUES", 64)
    for reduce in REDUCTIONS:
        compare(lambda fn, *args: fn(*args), *problem("gated", 2, 4), reduce)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"edge": torch.ones(5, 8)},
            ValueError,
            r"edge must have shape \[5, 2, 4\] .* got \[5, 8\]",
        ),
        ({"edge": torch.ones(5, 2, 4).long()}, TypeError, "edge must"),
        ({"edge": torch.ones(5, 2, 4, device="meta")}, ValueError, "edge .*meta"),
        (
            {"weight": torch.ones(5, 1, 4)},
            ValueError,
            r"weight must have shape \[5, 2\] .* or \[5, 2, 4\]",
        ),
        ({"activation": "gelu"}, ValueError, "activation must"),
        ({"activation": "relu", "x": torch.ones(3, 2, 4).long()}, TypeError, "x must"),
    ],
)
def test_refusals(change, error, message):
    index = torch.zeros(5).long()
    arguments = {"x": torch.ones(3, 2, 4), "source": index, "target": index, "dim_size": 2}
    with pytest.raises(error, match=f"gather_scatter: .*{message}"):
        tkernels.gather_scatter(**arguments | change)
