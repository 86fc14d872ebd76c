"""Nothing of ours needs what Windows lacks. This runs on Linux, with those things taken away."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.kernel

WITHOUT_UNIX = """
import multiprocessing, os, signal, sys
import filelock, torch, triton  # these have their own ways on Windows

for name in ("register_at_fork", "fork", "killpg", "setpgid", "setsid", "sched_getaffinity"):
    delattr(os, name)
del signal.SIGALRM
for name in ("fcntl", "resource", "termios", "pwd"):
    sys.modules[name] = None
multiprocessing.get_all_start_methods = lambda: ["spawn"]
for name in ("fork", "forkserver"):
    del multiprocessing.context._concrete_contexts[name]

import tkernels, tkernels.cli
from tkernels.tuning.pool import Pool, spare_cores

if __name__ == "__main__":
    x = torch.ones(100)
    with tkernels.testing.record() as launches:
        tkernels.add(x, x)
    tkernels.testing.audit(launches[0].compiled)
    with tkernels.testing.interpret(), tkernels.tune():
        assert tkernels.add(x, x).sum() == 200
    assert tkernels.cli.main(["check", "add", "--small"]) == 0
    assert tkernels.cli.main(["info"]) == 0
    with Pool(spare_cores(), timeout=300) as pool:
        assert pool.submit(abs, -3).result() == 3
"""


def test_compiling_tuning_and_the_commands(tmp_path):
    script = tmp_path / "script.py"  # a file, so that the worker loses the same things
    script.write_text(WITHOUT_UNIX)
    folders = {"TKERNELS_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, script],
        env={**os.environ, **folders},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "1 current" in result.stdout
