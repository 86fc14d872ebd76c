"""Every configuration that the tuner may choose gives the CPU path's result.

A GPU runs them all. Elsewhere a sample runs, unless TKERNELS_ALL_CONFIGURATIONS is set.

Each call takes the configuration and its number, and returns a function and its arguments. The
sizes cover several tiles and end in a partial one, and the values tie wherever they can.
"""

import os

import pytest
import torch

import tkernels
from tests.ops.boxes.test_gradients import differentiate
from tests.ops.graphs.definition import graph
from tests.ops.matching.test_assign_boxes import coarse
from tests.ops.matching.test_bipartite import tie_heavy
from tests.ops.matching.test_task_aligned import scene
from tests.ops.scatter.serial import values
from tests.ops.scatter.test_strategies import colliding
from tests.support import assert_equal, boxes
from tkernels.runtime import mode
from tkernels.tuning import catalog

SPACES = {name: space for name, space in catalog.spaces().items() if name == space.family}
FORCES = ("bipartite", "ties", "best")


def beyond(block):
    return block + block // 2 + 3


def iou_rows(config, number):
    """Rows of an odd length, or whole vectors: the two are stored differently."""
    cols = beyond(config["COLS"]) + config["rows_each"].bit_length() % 2
    return tkernels.box_iou, boxes(4 * config["rows_each"] + 3), boxes(cols)


def iou_pairs(config, number):
    return lambda *pair: tkernels.box_iou(*pair, aligned=True), *boxes(2, beyond(config["BLOCK"]))


def iou_pairs_backward(config, number):
    return differentiate, tkernels.box_iou_loss, *boxes(2, beyond(config["BLOCK"]))


def box_bidding(config, number):
    def assign(gt, anchors):
        return tkernels.assign_boxes(gt, anchors, 0.6, 0.3, force="bipartite")

    return assign, coarse(2, beyond(config["ROWS"])), coarse(beyond(config["BLOCK"]))


def box_assign(config, number):
    def assign(gt, anchors):
        return tkernels.assign_boxes(gt, anchors, 0.6, 0.3, force=FORCES[number % 3])

    return assign, coarse(2, 9), coarse(beyond(config["COLS"]))


def task_aligned(config, number):
    def assign(*inputs):
        return tkernels.assign_task_aligned(*inputs).indices

    return assign, *scene(2, 6, beyond(config["BLOCK"]))


def nms(config, number):
    n = beyond(config.get("CHUNK") or config["COLS"])
    scattered = boxes(n) + (torch.rand(n, 2) * 10 * n**0.5).repeat(1, 2)

    def suppress(boxes, scores, labels):
        return tkernels.nms(boxes, scores, 0.3, labels=labels if number % 2 else None)

    return suppress, scattered, torch.randint(n // 2, (n,)).float(), torch.randint(3, (n,))


def bidding(config, number):
    cols = beyond(config["BLOCK"])
    return tkernels.bipartite_match, tie_heavy(2, 12, cols) * (torch.rand(cols) < 16 / cols)


def assign(config, number):
    def match(score):
        return tkernels.argmax_match(score, 4, 3, force=FORCES[number % 3])

    return match, tie_heavy(2, beyond(config["ROWS"]), beyond(config["COLS"]))


def augment(config, number):
    """Without ties, which SciPy settles differently."""
    return tkernels.linear_assignment, torch.rand(2, 20, 300) * 4 + torch.arange(300) // 8


def scatter_tile(config, number):
    """A sum, which combines collisions tile by tile, and in turn each user of the other kernels."""
    index = colliding(config["ROWS"] * 3 // 2, 5)
    src = values(len(index), config["COLS"] + 4 * (config["COLS"] > 1))
    other = [
        lambda src, index: tkernels.scatter_max(src, index, 0, 6),
        lambda src, index: tkernels.scatter_nd(src[:6], index[:, None], src),
        lambda src, index: tkernels.scatter_nd(src[:6], index[:, None], src, "max"),
        lambda src, index: tkernels.scatter_softmax(src, index, 0, 6),
    ][number % 4]

    def both(src, index):
        total = tkernels.scatter(src, index, 0, 5, out_of_range="skip")
        return total, other(src, index.clamp(min=0))

    return both, src, index


def scatter_owner(config, number):
    """Exact sums, with one segment long enough to be split into chunks."""
    lengths = torch.randint(5, (beyond(config["ROWS"]),)).index_fill(0, torch.tensor(1), 700)
    indptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return tkernels.segment_csr, values(int(indptr[-1]), config["COLS"] + 4), indptr


def gather_owner(config, number):
    """Exact sums, with one node that has enough edges to be split into chunks."""
    n = beyond(config["ROWS"])
    x, source, target, weight = graph(config["COLS"] + 4, edges=600, targets=n)

    def run(x, source, target, weight):
        return tkernels.gather_scatter(x, source, tkernels.sort_index(target, n), weight=weight)

    return run, x, source, target.where(torch.rand(600) < 0.1, 1), weight


def elementwise_flat(config, number):
    return tkernels.sub, *(torch.rand(beyond(config["COLS"])) for _ in "ab")


def elementwise_gathered(config, number):
    return tkernels.sub, torch.rand(config["COLS"] // 4, 7), torch.rand(7)


def elementwise_rows(config, number):
    cols = beyond(config["COLS"]) + 1
    return tkernels.sub, torch.rand(beyond(config["ROWS"]), cols), torch.rand(cols)


def elementwise_transposed(config, number):
    rows, cols = (beyond(max(config[side], 16)) + number % 2 for side in ("ROWS", "COLS"))
    return tkernels.sub, torch.rand(rows, cols), torch.rand(cols, rows).T


CALLS = {
    "nms_compare": nms,
    "nms_settle": nms,
    **{name: globals()[name] for name in SPACES if not name.startswith("nms")},
}


def sample_of(space):
    """The numbers of about half of the candidates, among which each parameter has every value."""
    configs = space.candidates()
    # The parity of the bits has no period, so it does not keep step with a parameter's values.
    chosen = {n for n in range(len(configs)) if n % 8 == 0 or n.bit_count() % 2 == 0}
    for number, config in enumerate(configs):
        if not config.items() <= {item for n in chosen for item in configs[n].items()}:
            chosen.add(number)
    return chosen


def candidates():
    """Every eighth is not `thorough`, unless it is slow to interpret."""
    for name, space in SPACES.items():
        for number, config in enumerate(space.candidates()):
            label = f"{name}-{'x'.join(map(str, config.values()))}"
            marks = [pytest.mark.thorough] if number % 8 or config.get("CHUNK", 0) > 512 else []
            yield pytest.param(name, number, config, id=label, marks=marks)


@pytest.mark.sweep
@pytest.mark.parametrize(("space", "number", "config"), list(candidates()))
def test_the_result_is_the_same(kernels, space, number, config):
    runs_all = kernels.name == "cuda" or os.environ.get("TKERNELS_ALL_CONFIGURATIONS")
    if not runs_all and number not in sample_of(SPACES[space]):
        pytest.skip("needs a GPU, or TKERNELS_ALL_CONFIGURATIONS=1")
    fn, *args = CALLS[space](config, number)
    with mode.use(mode.ORDINARY):
        expected = fn(*args)
    with kernels.using(number, **{space: config}):
        actual = kernels(fn, *args)
        explained = kernels(tkernels.explain, fn, *args)
    assert (space, config) in [(choice.space.family, choice.config) for choice in explained.choices]
    if space == "iou_pairs_backward" or (space == "scatter_tile" and number % 4 == 3):
        torch.testing.assert_close(actual, expected)  # gradients and softmax round differently
    else:
        assert_equal(actual, expected)


@pytest.mark.sweep
def test_equal_optima_are_settled_alike(kernels):
    cost, results = tie_heavy(2, 20, 300) + torch.arange(300) // 8, []
    for number, config in enumerate(catalog.spaces()["augment"].candidates()):
        with kernels.using(number, augment=config):
            results.append(kernels(tkernels.linear_assignment, cost))
    assert_equal(results[1:], results[:-1])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("number", "config"),
    [x.values[1:] for x in candidates() if x.values[0] == "scatter_owner"][::3],
)
def test_owners_add_as_a_serial_loop(kernels, number, config):
    src = torch.randn(30, config["COLS"] + 4) * 10 ** torch.randint(8, (30, 1))
    expected = torch.stack([sum(src[:9]), 0 * src[0], sum(src[9:])])
    with kernels.using(number, scatter_owner=config):
        assert_equal(kernels(tkernels.segment_csr, src, torch.tensor([0, 9, 9, 30])), expected)
