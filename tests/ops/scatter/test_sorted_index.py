import copy
import io

import pytest
import torch

import tkernels
from tests.ops.graphs.definition import with_gradients
from tests.ops.scatter.serial import REDUCTIONS, values
from tests.support import INF, NAN, assert_equal, meta, meta_indices
from tkernels import SortedIndex, scatter, sort_index
from tkernels.runtime import mode

CALLS = {
    **{name: lambda *a, name=name, **k: scatter(*a, name, **k) for name in REDUCTIONS},
    "arg": lambda *a, **k: tkernels.scatter_max(*a, **k).values,
    "softmax": tkernels.scatter_softmax,
    "log_softmax": tkernels.scatter_log_softmax,
    "logsumexp": tkernels.scatter_logsumexp,
}
calls = pytest.mark.parametrize("name", CALLS)


def test_its_parts(backend):
    index = torch.tensor([2, 7, 0, 2, -1, 0], dtype=torch.int32)
    found = backend(sort_index, index, 4, out_of_range="skip")
    expected = [2, -1, 0, 2, -1, 0], [1, 4, 2, 5, 0, 3], [2, 4, 4, 6, 6]
    assert_equal(tuple(found), tuple(map(torch.tensor, expected)))
    assert found.dim_size == 4
    wrapped = backend(sort_index, index[2:], 4, out_of_range="wrap")
    assert wrapped.index.tolist() == [0, 2, 3, 0]


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize("dim_size", [0, 3])
def test_no_entries(backend, dim_size):
    def run(src, index):
        return scatter(src, sort_index(index, dim_size))

    assert_equal(backend(run, torch.ones(0, 4), torch.ones(0).long()), torch.zeros(dim_size, 4))


def test_a_bad_entry_is_an_error(host):
    with pytest.raises(IndexError, match=r"out of range|must lie within"):
        sort_index(torch.tensor([0, 3]), 3)


@pytest.mark.interpreted
@calls
@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [((30,), 0, torch.float32), ((30, 5), 0, torch.float64), ((2, 30, 4), 1, torch.float32)],
    ids=str,
)
def test_it_stands_for_its_index(backend, name, shape, dim, dtype):
    compare(backend, name, values(*shape, dtype=dtype), torch.randint(-1, 4, (30,)), dim)


@pytest.mark.parametrize("name", ["mean", "arg", "softmax"])
def test_a_slot_of_several_chunks(backend, name):
    index = torch.randint(-1, 4, (700,)).where(torch.rand(700) < 0.2, 1)
    compare(backend, name, values(700, 8), index, 0)


@pytest.mark.parametrize("name", ["softmax", "logsumexp"])
def test_nan_and_infinities_in_any_chunk(backend, name):
    """The maximum is kept as the rows go by, so each of these may come early or late."""
    src = values(600, 8)
    src[:, 0], src[:300, 1], src[300:, 2] = -INF, -INF, -INF
    src[5, 3], src[595, 4], src[5, 5], src[595, 6], src[:, 7] = INF, INF, NAN, NAN, 1e30
    index = torch.zeros(600).long()
    with mode.use(mode.ORDINARY):
        expected = CALLS[name](src, index, 0, 2)
    actual = backend(lambda src, index: CALLS[name](src, sort_index(index, 2), 0, None), src, index)
    torch.testing.assert_close(actual, expected, equal_nan=True)


def compare(backend, name, src, index, dim):
    def plain(src):
        return CALLS[name](src, index, dim, 5, out_of_range="skip")

    def run(src, index, grad):
        ordered = sort_index(index, 5, out_of_range="skip")
        return with_gradients(lambda src: CALLS[name](src, ordered, dim, None), grad, src)

    with mode.use(mode.ORDINARY):
        grad = values(*plain(src).shape, dtype=src.dtype)
        expected = with_gradients(plain, grad, src)
    torch.testing.assert_close(backend(run, src, index, grad), expected)


@pytest.mark.interpreted
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_into(backend, reduce):
    src, index, into = values(9, 4), torch.randint(3, (9,)), values(4, 4)

    def run(src, index, into):
        return scatter(src, sort_index(index, 4), reduce=reduce, into=into.clone())

    with mode.use(mode.ORDINARY):
        expected = scatter(src, index, reduce=reduce, into=into.clone())
    assert_equal(backend(run, src, index, into), expected)


@pytest.mark.kernel
@calls
def test_it_spares_atomics_and_sorts(name):
    src = meta(100_000, 16)
    with tkernels.testing.record(compile=False):
        index = sort_index(meta_indices(100_000), 1000)
    with tkernels.testing.record(compile=False) as launches:
        out = CALLS[name](src.requires_grad_(), index, 0, None)
        out.backward(torch.empty_like(out))
    assert sum(len(plan.steps) for plan in launches.plans) == len(launches)
    assert not {"accumulate_kernel", "slot_kernel"} & {launch.name for launch in launches}


def test_later_changes_to_the_index_do_not_reach_it():
    index = torch.tensor([1, 0])
    ordered = sort_index(index, 2)
    index.zero_()
    assert scatter(torch.tensor([1, 2]), ordered).tolist() == [2, 1]


def test_it_moves_copies_and_loads():
    index, file = sort_index(torch.tensor([1, 0, 1]), 2), io.BytesIO()
    assert all(part.is_meta for part in index.to("meta"))
    torch.save(index, file)
    file.seek(0)
    with torch.serialization.safe_globals([SortedIndex]):
        loaded = torch.load(file)
    for other in (loaded, copy.deepcopy(index), index.to("cpu")):
        assert type(other) is SortedIndex
        assert_equal(other, index)


def test_it_passes_through_compile_and_export():
    class Layer(torch.nn.Module):
        def forward(self, x, source, target):
            attention = tkernels.scatter_softmax(x[source.index, 0], target)
            return tkernels.gather_scatter(x, source, target, weight=attention)

    def inputs(nodes, edges):
        pair = (sort_index(index, nodes) for index in torch.randint(nodes, (2, edges)))
        return torch.randn(nodes, 4, requires_grad=True), *pair

    compiled = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, args in (("default", inputs(7, 30)), ("fail_on_recompile", inputs(12, 51))):
        with torch.compiler.set_stance(stance):
            outs = compiled(*args), Layer()(*args)
        assert_equal(*((out, torch.autograd.grad(out.square().sum(), args[0])) for out in outs))
    assert_equal(torch.export.export(Layer(), args).module()(*args), outs[1])


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("part", "garbage"), [("offsets", [0, 9, 3]), ("offsets", [-2, 1, 3]), ("order", [0, 9, -4])]
)
def test_a_forged_one_reads_nothing_out_of_bounds(part, garbage):
    """The interpreter checks every access."""
    index = sort_index(torch.tensor([0, 1, 1]), 2)._replace(**{part: torch.tensor(garbage)})
    with tkernels.testing.interpret():
        if part == "order":
            assert scatter(torch.ones(3), index).tolist() == [1, 0]
        else:
            with pytest.raises(IndexError, match="a SortedIndex must come from sort_index"):
                scatter(torch.ones(3), index)


INDEX = sort_index(torch.tensor([0, 1, 1]), 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sort_index(torch.zeros(2, 2).long(), 2), ValueError, r"index .*\[entries\]"),
        (lambda: sort_index(torch.zeros(2), 2), TypeError, "index must"),
        (lambda: sort_index(INDEX.index, None), TypeError, "dim_size must be an integer"),
        (lambda: sort_index(INDEX.index, -1), ValueError, "dim_size must be at least 0"),
        (lambda: scatter(torch.ones(4), INDEX), ValueError, r"index must have shape \[4\]"),
        (lambda: scatter(torch.ones(3), INDEX, 0, 5), ValueError, "dim_size must be 2, as in the"),
        (lambda: scatter(torch.ones(3), INDEX, into=torch.ones(5)), ValueError, "dim_size must"),
        (lambda: scatter(meta(3), INDEX), ValueError, "index .*meta"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
