"""Names, signatures, schemas, flags and search spaces. A release may add to them, and no more."""

import inspect
import json
import pkgutil
import re

import pytest
import torch

import tkernels
from tests.released import calls, interface

CORRECTED_DEFAULTS = {
    # The old default let a box that overlaps no anchor make every anchor a positive.
    f"tkernels.compat.torchvision:{name}": {("force_above", "-inf"): "0.0"}
    for name in ("Matcher", "SSDMatcher", "accelerate")
}
"""Defaults that gave a wrong result, by parameter and old value. The changelog has each."""


def released(name):
    return json.loads((interface.DATA / f"{name}.json").read_text())


def each_of(name):
    items = released(name)
    return pytest.mark.parametrize(("name", "before"), items.items(), ids=list(items))


def test_every_name_is_still_public():
    for name in released("signatures"):
        module, _, member = name.partition(":")
        assert member in getattr(pkgutil.resolve_name(module), "__all__", [member]), name


@each_of("signatures")
def test_signature(name, before):
    now = interface.parameters(pkgutil.resolve_name(name))
    if before is None:
        return
    corrected = CORRECTED_DEFAULTS.get(name, {})
    before = [[x, kind, corrected.get((x, default), default)] for x, kind, default in before]
    positional = [each for each in before if each[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    assert [each for each in before if each not in now] == []
    added = [each for each in now if each not in before]
    assert [x for x, kind, default in added if default is None and "VAR_" not in kind] == []


@each_of("classes")
def test_class(name, before):
    cls = pkgutil.resolve_name(name)
    assert {base.__name__ for base in cls.__mro__} >= set(before["bases"])
    assert {*dir(cls), *inspect.get_annotations(cls)} >= set(before["members"])


@each_of("schemas")
def test_schema(name, before):
    """Arguments may be added at the end, with defaults."""
    added = r"(, \S+ \w+=[^,)]+)*\) ->"
    assert re.sub(added, ") ->", interface.schema(name)) == before


@each_of("flags")
def test_flags(name, before, flags):
    for flag, then in before.items():
        now = flags[name][flag]
        assert set(now["choices"] or then["choices"]) >= set(then["choices"]), flag
        assert (now["nargs"], now["required"]) == (then["nargs"], then["required"]), flag
        # A default of None leaves the value to the command, which the parser cannot show.
        assert now["default"] in (then["default"], "None"), flag
    assert [x for x in flags[name].keys() - before.keys() if flags[name][x]["required"]] == []


@pytest.fixture(scope="module")
def flags():
    return interface.flags()


def test_make():
    before = released("make")
    assert set(interface.make_targets()) >= set(before["targets"])
    assert set(interface.make_variables()) >= set(before["variables"])
    assert set(interface.gpu_stages()) >= set(before["stages"])


def test_search_spaces():
    spaces = interface.spaces(calls.reach_every_space)
    for name, before in released("spaces").items():
        now = spaces[name]
        assert now["sizes"] == before["sizes"], name
        assert now["parameters"].keys() == before["parameters"].keys(), name
        for parameter, values in before["parameters"].items():
            assert set(now["parameters"][parameter]) >= set(values), name


def test_what_explain_returns():
    x = torch.empty(2**20, device="meta")
    explanation = tkernels.explain(lambda: tkernels.add(tkernels.add(x, x), x))
    assert isinstance(explanation, tkernels.tuning.Explanation)
    assert (len(explanation.plans), explanation.on_cpu) == (2, False)
    assert tkernels.explain(tkernels.add, torch.ones(2), 1).on_cpu
    (launch, _), (choice, _) = explanation.launches, explanation.choices
    assert isinstance(choice, tkernels.tuning.Choice)
    assert (choice.space.name, choice.sizes) == ("elementwise_flat", {"elements": 2**20})
    assert (choice.dtype, choice.source) == (torch.float32, "heuristic")
    assert (choice.entry, choice.passed_over) == (None, ())
    assert choice.config in choice.space
    assert launch.name in str(explanation)
    assert "from the heuristic" in str(explanation)


@pytest.mark.parametrize("mode", ["record", "interpret"])
def test_what_a_testing_mode_yields(mode):
    config = {"COLS": 512, "num_warps": 2}
    with getattr(tkernels.testing, mode)(configs={"elementwise_flat": config}) as launches:
        result = tkernels.add(torch.ones(1024), 1)
    assert set(result.tolist()) == {0 if mode == "record" else 2}
    assert isinstance(launches, tkernels.testing.Launches)
    (launch,), (plan,) = launches, launches.plans
    assert isinstance(launch, tkernels.testing.RecordedLaunch)
    assert (launch.grid, repr(launches)) == ((2,), f"[{launch.name}[2]]")
    assert "st.global.v4" in launch.compiled.asm["ptx"]
    assert [(each.config, each.source) for each in plan.choices] == [(config, "override")]
    tkernels.testing.audit(launch.compiled)
    assert tkernels.testing.MachineCode(launch.compiled).registers > 0


def test_what_tune_yields():
    with tkernels.testing.interpret(), tkernels.tune() as entries:
        tkernels.add(torch.ones(2), 1)
    (entry,) = entries
    assert (entry.gpu, entry.space, entry.dtype) == ("interpreter", "elementwise_flat", "float32")
    assert (entry.sizes, entry.config.keys()) == ({"elements": 2}, {"COLS", "num_warps"})
    assert 0 < entry.microseconds <= entry.heuristic_microseconds
    assert all([entry.triton, entry.kernels, entry.kernel_hash])
