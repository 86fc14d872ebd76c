"""Whole training steps, on models and batches small enough for a CPU."""

import dataclasses

import pytest
import torch

from perf import workloads
from perf.report import pages
from perf.results import OURS, TRAINING
from perf.timing import contest
from perf.workloads import training
from tests.perf.samples import BriefBench, measurement, run, timing

TINY = training.Graph("tiny", nodes=40, edges=200, features=8, classes=3)


def measured(model, dtype=torch.float32):
    pytest.importorskip(model.needs)
    return contest.measure(training.step(model, dtype), BriefBench(), rounds=1, compiled=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model", [training.gcn(TINY), training.gat(TINY)], ids=lambda x: x.name)
@pytest.mark.usefixtures("any_size")
def test_a_graph_network_trains_as_the_stock_one_does(model, dtype):
    found = measured(model, dtype)
    assert [each.status for each in found.timings] == ["ok", "ok", "skipped"]
    assert found.rate(found.ours) is None  # the bytes that a network moves are not known


@pytest.mark.thorough
@pytest.mark.parametrize("detector", [training.retinanet, training.detr])
def test_a_detectors_first_step_is_the_stock_ones(detector):
    pytest.importorskip((model := detector(images=2, side=64)).needs)
    step = training.step(model, torch.float32)
    batches = step.build("cpu")
    ours, stock = (each.run(*each.prepare(*batches)) for each in (step.ours, *step.rivals))
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=0)
    assert len({sum(len(x["boxes"]) for x in targets) for _, targets in batches}) == len(batches)


def test_a_step_with_other_gradients_is_wrong():
    def spoiled(module):
        for parameter in module.parameters():
            parameter.register_hook(lambda grad: grad * 1.01)
        return module

    assert measured(training.gcn(TINY)._replace(accelerate=spoiled)).ours.status == "wrong"


def test_a_model_whose_library_is_missing_is_no_failure():
    step = training.step(training.gcn(TINY)._replace(needs="no_such_library"), torch.float32)
    found = contest.measure(step, BriefBench(), rounds=1)
    assert {each.status for each in found.timings} == {"missing"}
    assert not found.is_broken


def test_the_page_gives_time_and_memory():
    timings = timing(OURS, 0.02, peak_bytes=10**9), timing("stock", 0.05, peak_bytes=4 * 10**9)
    found = dataclasses.replace(measurement(*timings, name="training/gat-arxiv"), family=TRAINING)
    row = "| gat-arxiv | float32 | 50.0 ms | - | 20.0 ms | 2.50x | 4.00 GB | 1.00 GB |"
    assert row in pages.performance([run(found)], workloads.declared())
