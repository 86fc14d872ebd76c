import subprocess
import sys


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
