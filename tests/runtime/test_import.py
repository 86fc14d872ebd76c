import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import tkernels


def run(code):
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_import_leaves_cuda_and_other_frameworks_alone():
    run("""
import pkgutil, sys, torch
before = set(sys.modules)
import tkernels
for module in pkgutil.iter_modules(tkernels.compat.__path__):
    getattr(tkernels.compat, module.name)
assert not torch.cuda.is_initialized()
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
assert not loaded & {"triton", "torchvision", "scipy", "matplotlib"}, loaded
""")


def test_the_cpu_path_works_without_triton():
    out = run("""
import sys
sys.modules["triton"] = None
import tkernels, tkernels.cli
assert tkernels.cli.main(["demo", "--images", "2"]) == 0
try:
    tkernels.testing
except ModuleNotFoundError as error:
    print(error)
""")
    assert "the CPU path, since Triton is not installed" in out
    assert "4 of 4 boxes have an anchor" in out
    assert "needs Triton for tkernels.testing" in out


def imported_modules(path):
    """By any import statement, also one in a function or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path.name} has a relative import"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_runtime_has_no_import_circle_and_imports_nothing_above_it():
    root = Path(tkernels.__file__).parents[1]
    graph = {
        ".".join(path.relative_to(root).with_suffix("").parts): {*imported_modules(path)}
        for path in (root / "tkernels/runtime").rglob("*.py")
    }
    assert "tkernels.runtime.launcher" in graph["tkernels.runtime.mode"]  # which is lazy
    graphlib.TopologicalSorter(graph).prepare()
    ours = {name for names in graph.values() for name in names if name.startswith("tkernels")}
    assert all(name.startswith("tkernels.runtime") for name in ours)
