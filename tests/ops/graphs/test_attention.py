import pytest
import torch
from torch.nn.functional import leaky_relu

import tkernels
from tests.ops.graphs.definition import ends
from tests.sampling import partly_compiled, sampled
from tests.support import FLOATS, INF, NAN, assert_equal, far_apart
from tkernels import graph_attention, sort_index

SCORES = ["dot", "additive"]
scores = pytest.mark.parametrize("score", SCORES)
SOURCES, TARGETS = 7, 6


def by_definition(source, target, score, query, key, value, edge=None, att=None, keep=None, **more):
    """A target at a time, with torch's own softmax."""
    rows = []
    for node in range(len(query)):
        (edges,) = (target == node).nonzero(as_tuple=True)
        own = 0 if edge is None else edge[edges]
        keys, messages = key[source[edges]] + own, value[source[edges]]
        if score == "dot":
            logits = more.get("scale", query.shape[2] ** -0.5) * (query[node] * keys).sum(-1)
            messages = messages + own
        else:
            activated = leaky_relu(query[node] + keys, more.get("negative_slope", 0.2))
            logits = (activated if att is None else att * activated).sum(-1)
        weights = logits.softmax(0) * (1 if keep is None else keep[edges])
        rows.append((weights[..., None] * messages).sum(0))
    return torch.stack(rows)


def problem(score, heads=2, keys=8, values=None, extras=True, edges=40, dtype=torch.float32):
    """Both ends, and the float arguments by name. The last source and target have no edge."""
    source, target = (torch.randint(n - 1, (edges,)) for n in (SOURCES, TARGETS))
    shapes = {
        "query": (TARGETS, heads, keys),
        "key": (SOURCES, heads, keys),
        "value": (SOURCES, heads, values or keys),
    }
    if extras and (score == "additive" or values is None):
        shapes["edge"] = edges, heads, keys
    if extras and score == "additive":
        shapes["att"] = heads, keys
    floats = {name: torch.randn(shape) for name, shape in shapes.items()}
    if "att" in floats:
        floats["att"] /= keys**0.5
    if extras:
        floats["keep"] = (torch.rand(edges, heads) < 0.75) / 0.75
    return source, target, {name: x.to(dtype) for name, x in floats.items()}


def with_gradients(fn, floats, grad):
    leaves = {name: x.detach().requires_grad_() for name, x in floats.items()}
    out = fn(**leaves)
    gradients = torch.autograd.grad(out, [*leaves.values()], grad.to(out.dtype))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def run(backend, score, source, target, floats, grad, form="neither", **options):
    def ours(source, target, grad, *tensors):
        skips = {"out_of_range": options.get("out_of_range", "error")}
        pair = ends(form, source, len(floats["key"]), target, len(floats["query"]), **skips)
        return with_gradients(
            lambda **x: graph_attention(
                **x, source=pair[0], target=pair[1], score=score, **options
            ),
            dict(zip(floats, tensors, strict=True)),
            grad,
        )

    return backend(ours, source, target, grad, *floats.values())


def assert_near(actual, expected, roundings):
    """Within so many roundings of each tensor's largest value."""
    assert actual.keys() == expected.keys()
    for name, x in actual.items():
        largest = float(expected[name].abs().max()) if x.numel() else 0
        allowed = roundings * torch.finfo(x.dtype).eps * max(largest, 1)
        torch.testing.assert_close(
            x.double(),
            expected[name],
            rtol=0,
            atol=allowed,
            msg=lambda text, x=name: f"{x}: {text}",
        )


def compare(backend, score, source, target, floats, form="neither", **options):
    dtype = floats["query"].dtype
    grad = torch.randn(len(floats["query"]), *floats["value"].shape[1:]).to(dtype)
    actual = run(backend, score, source, target, floats, grad, form, **options)
    expected = with_gradients(
        lambda **x: by_definition(source.long(), target, score, **x, **options),
        {name: x.double() for name, x in floats.items()},
        grad,
    )
    assert {name: actual[name].dtype for name in floats} == {n: x.dtype for n, x in floats.items()}
    assert_near(actual, expected, 2 if dtype.itemsize == 2 else 32)


@pytest.mark.sweep
@partly_compiled(3, score=SCORES, form=["neither", "both"], extras=[False, True])
def test_results_and_gradients(backend, score, form, extras):
    compare(backend, score, *problem(score, extras=extras), form)


@pytest.mark.interpreted
@sampled(
    2,
    score=SCORES,
    sizes=[(1, 1, 1), (3, 1, 12), (3, 5, None), (1, 4, 40), (2, 36, 4), (5, 64, None), (1, 300, 7)],
)
def test_shapes(backend, score, sizes):
    compare(backend, score, *problem(score, *sizes, edges=20))


@pytest.mark.parametrize(
    ("score", "sizes", "dtype"),
    [
        ("additive", (4, 1, 64), torch.bfloat16),  # GAT's
        pytest.param("dot", (3, 20, 7), torch.float32, marks=pytest.mark.thorough),
        pytest.param("dot", (1, 1000, None), torch.float16, marks=pytest.mark.thorough),
    ],
    ids=["one key", "no vectors", "four warps"],
)
def test_other_tiles(backend, score, sizes, dtype):
    compare(backend, score, *problem(score, *sizes, edges=20, dtype=dtype))


@pytest.mark.interpreted
@sampled(2, score=SCORES, dtype=FLOATS)
def test_floats(backend, score, dtype):
    compare(backend, score, *problem(score, dtype=dtype))


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("score", "options"),
    [("dot", {"scale": -0.7}), *[("additive", {"negative_slope": x}) for x in (0, 1.5)]],
    ids=str,
)
def test_the_scale_and_the_slope(backend, score, options):
    compare(backend, score, *problem(score, edges=20), **options)


@pytest.mark.interpreted
def test_dtypes_are_promoted(backend):
    """As under autocast, where the projections are bfloat16 and `att` is not."""
    source, target, floats = problem("additive", dtype=torch.bfloat16)
    floats["att"] = floats["att"].float()
    grad = torch.randn(TARGETS, 2, 8)
    actual = run(backend, "additive", source, target, floats, grad)
    wide = {name: x.double() for name, x in floats.items()}
    expected = with_gradients(
        lambda **x: by_definition(source, target, "additive", **x), wide, grad
    )
    assert (actual["out"].dtype, actual["key"].dtype) == (torch.float32, torch.bfloat16)
    assert_near({"out": actual["out"]}, {"out": expected["out"]}, 32)
    assert_near({"key": actual["key"]}, {"key": expected["key"]}, 1)


@pytest.mark.interpreted
@scores
def test_strides_and_narrow_indices(backend, score):
    source, target, floats = problem(score, edges=20)
    floats = {name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in floats.items()}
    floats["query"] = floats["query"][:, :1].expand_as(floats["query"])
    compare(backend, score, *torch.stack([source, target], 1).int().T, floats)


@pytest.mark.interpreted
@pytest.mark.sweep
def test_offsets_of_64_bits(backend):
    source, target, floats = problem("dot", extras=False, edges=20, dtype=torch.float16)
    compare(backend, "dot", source, target, floats | {"key": far_apart(floats["key"])})


@pytest.mark.interpreted
@pytest.mark.parametrize("name", ["query", "key", "value", "edge", "att", "keep"])
def test_one_gradient_alone(backend, name):
    source, target, floats = problem("additive", edges=12)
    grad = torch.randn(TARGETS, 2, 8)

    def ours(source, target, grad, *tensors):
        given = dict(zip(floats, tensors, strict=True))
        options = {"source": source, "target": target, "score": "additive"}
        return with_gradients(
            lambda **x: graph_attention(**given | x, **options), {name: given[name]}, grad
        )

    expected = with_gradients(
        lambda **x: by_definition(source, target, "additive", **x), floats, grad
    )
    torch.testing.assert_close(
        backend(ours, source, target, grad, *floats.values())[name], expected[name]
    )


@pytest.mark.interpreted
def test_targets_share_the_rows_of_the_gradient_of_att(backend, monkeypatch):
    monkeypatch.setattr("tkernels.ops.graphs.attention.configs.ATT_ROWS", 2)
    compare(backend, "additive", *problem("additive", edges=20))


def test_hubs_are_split(backend):
    """One target has exactly two chunks, one a little more, and the logits rise along the edges."""
    source, _, floats = problem("additive", edges=330)
    target = torch.tensor([0] * 30 + [1] * 128 + [2] * 35 + [4] * 137)[torch.randperm(330)]
    floats["edge"] += torch.linspace(0, 6, 330)[:, None, None] * floats["att"].sign()
    compare(backend, "additive", source, target, floats)


@pytest.mark.thorough
def test_a_hub_is_split_into_spans(backend):
    edges = 64 * 258 + 49
    source, target, floats = problem("dot", heads=1, extras=False, edges=edges)
    target[20:-20] = 2

    def forward(source, target, query, key, value):
        return graph_attention(query, key, value, source, target)

    expected = by_definition(source, target, "dot", **{n: x.double() for n, x in floats.items()})
    actual = backend(forward, source, target, *floats.values())
    # The CPU path adds all of them one after another.
    assert_near({"out": actual}, {"out": expected}, edges**0.5 * 16)


@pytest.mark.interpreted
def test_huge_logits_keep_their_gradients(backend):
    """A sum of the maximum and the logarithm would lose the logarithm, and give each edge 1."""
    source, target = torch.tensor([[0, 1], [0, 0]])
    floats = {
        "query": torch.zeros(1, 1, 1),
        "key": torch.full((2, 1, 1), 1e9),
        "value": torch.rand(2, 1, 1),
    }
    actual = run(backend, "additive", source, target, floats, torch.ones(1, 1, 1))
    assert actual["value"].flatten().tolist() == [0.5, 0.5]


@pytest.mark.interpreted
def test_nan_and_infinite_logits(backend):
    """-inf masks an edge. As in `softmax`, NaN, +inf and a target with only -inf give NaN."""
    key = torch.tensor([0, -INF, INF, NAN]).view(4, 1, 1)
    source, target = torch.tensor([[1, 0, 1, 1, 0, 2, 3, 0], [0, 0, 1, 1, 2, 2, 3, 3]])
    query, value = torch.tensor([1, 1, 1, 1, NAN]).view(5, 1, 1), torch.arange(3.0, 7).view(4, 1, 1)
    actual = backend(graph_attention, query, key, value, source, target)
    assert_equal(actual.flatten(), torch.tensor([3, NAN, NAN, NAN, 0]))


@pytest.mark.interpreted
@sampled(2, score=SCORES, form=["neither", "both"])
def test_a_skipped_edge_counts_for_nothing(backend, score, form):
    source, target, floats = problem(score)
    source[::5], target[1::7], source[2::11], target[3::13] = -1, -1, SOURCES, 2**40
    source[target == 0] = -1
    kept = (source >= 0) & (source < SOURCES) & (target >= 0) & (target < TARGETS)
    floats["edge"][~kept], floats["keep"][~kept] = NAN, INF
    floats["query"][[0, -1]] = NAN  # the one has only skipped edges, and the other has none
    grad = torch.randn(TARGETS, 2, 8)

    def on_the_kept(edge, keep, **x):
        return by_definition(
            source[kept], target[kept], score, **x, edge=edge[kept], keep=keep[kept]
        )

    expected = with_gradients(on_the_kept, {n: x.double() for n, x in floats.items()}, grad)
    assert_near(
        run(backend, score, source, target, floats, grad, form, out_of_range="skip"), expected, 32
    )


@pytest.mark.interpreted
def test_negative_ends_wrap(backend):
    source, target, floats = problem("dot", edges=12)
    grad = torch.randn(TARGETS, 2, 8)
    actual = run(
        backend, "dot", source - SOURCES, target - TARGETS, floats, grad, out_of_range="wrap"
    )
    torch.testing.assert_close(actual, run(backend, "dot", source, target, floats, grad))


@pytest.mark.interpreted
@pytest.mark.parametrize("bad", [-1, SOURCES])
@pytest.mark.parametrize(("end", "form"), [(0, "neither"), (1, "neither"), (0, "target")])
def test_a_bad_end_is_an_error(host, bad, end, form):
    *pair, floats = problem("dot", extras=False, edges=9)
    pair[end][3] = bad
    with pytest.raises(IndexError, match=r"out of range|must lie within"):
        graph_attention(*floats.values(), *ends(form, pair[0], SOURCES, pair[1], TARGETS))


@pytest.mark.interpreted
@pytest.mark.may_launch_nothing
@scores
@pytest.mark.parametrize(
    "sizes",
    [
        (3, 2, 0, 2, 4, 4),
        (0, 0, 0, 2, 4, 4),
        (0, 2, 0, 2, 4, 4),
        (3, 2, 5, 0, 4, 4),
        (3, 2, 5, 2, 4, 0),
    ],
    ids=str,
)
def test_empty_input(backend, score, sizes):
    sources, targets, edges, heads, keys, values = sizes
    shapes = (
        (targets, heads, keys),
        (sources, heads, keys),
        (sources, heads, values),
        (edges, heads),
    )
    floats = dict(zip(("query", "key", "value", "keep"), map(torch.ones, shapes), strict=True))
    index, grad = torch.zeros(edges).long(), torch.ones(targets, heads, values)
    expected = {name: torch.zeros_like(x) for name, x in {"out": grad, **floats}.items()}
    assert_equal(run(backend, score, index, index, floats, grad), expected)


@pytest.mark.interpreted
@scores
def test_second_derivatives(backend, score):
    source, target, floats = problem(score, keys=3, edges=12, dtype=torch.float64)

    def penalised(fn, *tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = fn(**dict(zip(floats, leaves, strict=True)))
        first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    def ours(source, target, *tensors):
        return penalised(
            lambda **x: graph_attention(**x, source=source, target=target, score=score), *tensors
        )

    expected = penalised(lambda **x: by_definition(source, target, score, **x), *floats.values())
    torch.testing.assert_close(backend(ours, source, target, *floats.values()), expected)


@scores
def test_three_derivatives_against_finite_differences(score):
    source, target, floats = problem(score, heads=1, keys=2, edges=8, dtype=torch.float64)
    source[0], target[1], names = -1, TARGETS, ["query", "edge"]

    def fn(*tensors):
        given = floats | dict(zip(names, tensors, strict=True))
        return graph_attention(
            **given, source=source, target=target, score=score, out_of_range="skip"
        )

    def gradients(*tensors):
        return torch.autograd.grad(fn(*tensors).sin().sum(), tensors, create_graph=True)

    leaves = [floats[name].requires_grad_() for name in names]
    assert torch.autograd.gradcheck(fn, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(fn, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(gradients, leaves, fast_mode=True)


@pytest.mark.interpreted
@pytest.mark.parametrize("form", ["neither", "both"])
def test_the_same_bits_on_every_run(kernels, form):
    source, target, floats = problem("additive", edges=60)
    grad, results = torch.randn(TARGETS, 2, 8), []
    for seed in range(2):
        with kernels.using(seed):
            options = {"deterministic": form == "neither"}
            results.append(run(kernels, "additive", source, target, floats, grad, form, **options))
    assert_equal(*results)
    assert "accumulate_kernel" not in {launch.name for launch in kernels.launches}


@scores
def test_the_cpu_path_works_in_chunks(monkeypatch, score):
    monkeypatch.setattr("tkernels.ops.graphs.chunks.CHUNK_VALUES", 64)
    compare(lambda fn, *args: fn(*args), score, *problem(score))


INDEX = torch.zeros(5).long()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": None}, TypeError, "query must be a"),
        ({"key": torch.ones(3, 2, 4).long()}, TypeError, "key must"),
        (
            {"query": torch.ones(2, 8)},
            ValueError,
            r"query must have .*\[targets, heads, features\]",
        ),
        (
            {"key": torch.ones(3, 2, 5)},
            ValueError,
            r"key must have shape \[3, 2, 4\], .* got \[3, 2, 5\]",
        ),
        ({"value": torch.ones(4, 2, 6)}, ValueError, r"value must have shape \[3, 2, 6\]"),
        ({"edge": torch.ones(5, 2, 4)}, ValueError, r"value must have shape \[3, 2, 4\]"),
        (
            {"edge": torch.ones(4, 2, 4), "score": "additive"},
            ValueError,
            r"edge must have shape \[5, 2, 4\]",
        ),
        (
            {"att": torch.ones(1, 2, 4), "score": "additive"},
            ValueError,
            r"att must have .*\[heads, features\]",
        ),
        (
            {"att": torch.ones(1, 4), "score": "additive"},
            ValueError,
            r"att must have shape \[2, 4\]",
        ),
        ({"keep": torch.ones(5, 1)}, ValueError, r"keep must have shape \[5, 2\]"),
        ({"keep": torch.ones(5, 2).bool()}, TypeError, "keep must"),
        ({"keep": torch.ones(5, 2, device="meta")}, ValueError, "keep .*meta"),
        ({"value": torch.ones(3, 2, 4097)}, ValueError, "value must have at most 4096 features"),
        ({"score": "cosine"}, ValueError, "score must"),
        ({"att": torch.ones(2, 4)}, ValueError, "att must be None for score='dot'"),
        (
            {"scale": 1.0, "score": "additive"},
            ValueError,
            "scale must be None for score='additive'",
        ),
        ({"scale": "1"}, TypeError, "scale must"),
        ({"scale": NAN}, ValueError, "scale must be finite"),
        ({"target": INDEX[:4]}, ValueError, r"target must have shape \[5\] like source"),
        ({"source": sort_index(INDEX, 4)}, ValueError, r"len\(key\) must be 4, as in the Sorted"),
        ({"target": sort_index(INDEX, 4)}, ValueError, r"len\(query\) must be 4, as in the Sorted"),
        ({"out_of_range": "clip"}, ValueError, "out_of_range must"),
    ],
)
def test_refusals(change, error, message):
    floats = {
        "query": torch.ones(2, 2, 4),
        "key": torch.ones(3, 2, 4),
        "value": torch.ones(3, 2, 6),
    }
    with pytest.raises(error, match=f"graph_attention: .*{message}"):
        tkernels.graph_attention(**{**floats, "source": INDEX, "target": INDEX, **change})
