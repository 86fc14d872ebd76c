"""Writes data/ from the tkernels in the working directory. README.md has the commands."""

import gzip
import inspect
import io
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import tkernels

from . import calls, interface
from .interface import DATA


def _operators():
    names = (each.name for each in torch._C._jit_get_all_schemas())
    return sorted(name.partition("::")[2] for name in names if name.startswith("tkernels::"))


def describe():
    values = {name: pkgutil.resolve_name(name) for name in interface.public_names()}
    sections = {
        "signatures": {name: interface.parameters(value) for name, value in values.items()},
        "classes": {name: _members(x) for name, x in values.items() if inspect.isclass(x)},
        "schemas": {name: interface.schema(name) for name in _operators()},
        "flags": interface.flags(),
        "make": {
            "targets": interface.make_targets(),
            "variables": interface.make_variables(),
            "stages": interface.gpu_stages(),
        },
        "spaces": interface.spaces(calls.reach_every_space),
    }
    assert (
        sections["spaces"].keys() == pkgutil.resolve_name("tkernels.tuning.catalog:spaces")().keys()
    )
    for name, section in sections.items():
        lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in section.items())
        (DATA / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def _members(cls):
    names = [name for name in vars(cls) if not name.startswith("_") or name == "__call__"]
    return {"bases": [base.__name__ for base in cls.__mro__[1:-1]], "members": names}


class _Recorder(TorchDispatchMode):
    """Keeps the first call of each operator with each set of options and optional arguments."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = _copy(args)
        result = op(*args, **kwargs or {})
        if op.namespace == "tkernels":
            name = op._schema.name.partition("::")[2]
            key = name, *(x if isinstance(x, str | bool) else x is None for x in args)
            written = args[0] if result is None else result
            self.calls.setdefault(key, (name, before, _copy(written)))
        return result


def _copy(tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone(), tree)


def _save(value, name):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    (DATA / name).write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


def replays():
    """The cases of `tkernels check`, forward and backward."""
    cases = pkgutil.resolve_name("tkernels.testing.check.cases:CASES")
    verdict = pkgutil.resolve_name("tkernels.testing.check.verdict")
    with _Recorder() as recorder:
        for case in cases:
            # The gradient of logsumexp has a term that only half precision uses.
            halves = [torch.float16] if case.operator == "scatter_logsumexp" else []
            for dtype in (case.dtypes[0], *halves):
                inputs = case.inputs(6, dtype)
                if case.operator == "box_iou":
                    inputs = tuple(x[..., :6, :] for x in inputs)
                verdict.outputs(case.run, verdict.differentiable_inputs(case, inputs))
                case.run(*inputs)  # in place, if it needs no gradient
    recorded = list(recorder.calls.values())
    options = {x for _, args, _ in recorded for x in args if isinstance(x, str)}
    assert options >= pkgutil.resolve_name("tkernels.ops.scatter.formulas:FORMULAS").keys()
    assert {name for name, _, _ in recorded} == set(_operators())
    _save(recorded, "calls.pt.gz")


def export():
    module = calls.EveryOperator()
    inputs = module.inputs()
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds absolute paths
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    (DATA / "program.pt2.gz").write_bytes(gzip.compress(buffer.getvalue(), mtime=0))
    _save((inputs, tree_leaves(module(*inputs))), "program-results.pt.gz")


def _run(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(interface.ROOT)}
    subprocess.run([sys.executable, "-m", *arguments], cwd=folder, env=environment, check=True)


def files():
    with tempfile.TemporaryDirectory() as folder:
        _run(folder, "autotune", "record", calls.__file__)
        options = "--device cpu --no-compile --rounds 5 -w add/transposed@65536:float32"
        _run(folder, "perf", "run", *options.split(), "--out", "benchmark.json")
        for name in ("shapes.json", "benchmark.json"):
            shutil.copy(Path(folder, name), DATA)


def tune():
    """Adds this Triton's entries to the cache, and its records to the sweep log."""
    os.environ["TKERNELS_CACHE_DIR"] = str(DATA)
    with tkernels.testing.interpret(), tkernels.tune():
        calls.reach_every_space()
    options = "--interpret --jobs 1 --shapes shapes.json --spaces elementwise_flat --results ."
    _run(DATA, "autotune", "sweep", *options.split())
    for lock in DATA.glob(".*.lock"):
        lock.unlink()


if __name__ == "__main__":
    steps = {step.__name__: step for step in (describe, replays, export, files, tune)}
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        steps[name]()
