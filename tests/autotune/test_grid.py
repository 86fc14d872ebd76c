import collections
import importlib
import pkgutil

import pytest
import torch

import tkernels
from autotune import calls, cases
from autotune.grid import GRIDS
from autotune.inputs import Inputs
from tests.tuning.fixtures import entry
from tkernels.tuning import Space, catalog
from tkernels.tuning.gpus import stand_in
from tkernels.tuning.lookup import served_by
from tkernels.tuning.space import Variants

GPU = stand_in(90)
each_space = pytest.mark.parametrize("name", GRIDS)


def of(name, grid):
    return [case for case in grid if case.space == name]


def test_every_search_space_in_the_package_has_a_grid():
    """A new space needs a recipe in autotune/recipes.py and a row in autotune/grid.py."""
    found = pkgutil.walk_packages(tkernels.ops.__path__, "tkernels.ops.")
    values = [
        value for each in found for value in vars(importlib.import_module(each.name)).values()
    ]
    values += [space for each in values if isinstance(each, Variants) for space in each.values()]
    declared = {value for value in values if isinstance(value, Space)}
    assert declared == set(catalog.spaces().values())
    assert {space.name: space.sizes for space in declared} == {
        name: tuple(grid.axes) for name, grid in GRIDS.items()
    }


@each_space
def test_each_case_is_reached_by_its_recipe(name):
    grids = [points(tiny) for points in (cases.swept, cases.between) for tiny in (False, True)]
    assert all(of(name, grid) for grid in grids)
    for case in of(name, [case for grid in grids for case in grid]):
        assert case.objection() is None
        assert calls.sketch(case).planner(GPU).launches


@each_space
def test_no_size_between_is_out_of_a_tables_reach(name):
    table = [
        entry(space=name, dtype=case.dtype, sizes=case.sizes, config=case.on(GPU).heuristic)
        for case in of(name, cases.swept(tiny=False))
    ]
    between = of(name, cases.between(tiny=False))
    assert [str(case) for case in between if not served_by(table, case.on(GPU)).entry] == []


@each_space
def test_configurations_of_one_form_share_their_compilations(name):
    """A table's share of the 12 compilations is counted in forms."""
    case = of(name, cases.swept(tiny=False))[0]
    space, compiled = case.on(GPU).space, collections.defaultdict(set)
    configs = space.candidates()
    for config, plan in zip(configs, calls.sketch(case).plans(GPU, configs), strict=True):
        kernels = frozenset(launch.signature for launch in plan.launches)
        compiled[space.form(config, **case.sizes)].add(kernels)
    assert {len(each) for each in compiled.values()} == {1}


def test_a_sweep_cut_short_has_some_of_every_space():
    assert {case.space for case in cases.swept(tiny=False)[: len(GRIDS)]} == set(GRIDS)


def test_inputs_are_valid_and_the_same_each_time():
    make, again = (Inputs(torch.device("cpu"), torch.bfloat16) for _ in range(2))
    boxes, offsets, indices = make.boxes(99), make.offsets(999, 9), make.indices(999, 9)
    assert torch.equal(boxes, again.boxes(99))
    assert (boxes[:, 2:] >= boxes[:, :2]).all()
    assert (offsets[0], offsets[-1], len(offsets)) == (0, 999, 10)
    assert (offsets.diff() >= 0).all()
    assert indices.unique().tolist() == list(range(9))
