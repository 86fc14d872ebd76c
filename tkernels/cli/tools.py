"""The commands that `perf` and `autotune` serve.

Those two lie beside tkernels in a checkout, and are installed inside it.
"""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import tkernels

SUMMARIES = {
    "perf": "Time tkernels beside its rivals, and make a dashboard of the results.",
    "autotune": "Record a script's calls, sweep their configurations, and care for the cache.",
    "warm": "Compile what a recorded script needs, so that its first step does not.",
}
_PACKAGE = Path(tkernels.__file__).parent


def run(argv: Sequence[str]) -> int:
    command, *arguments = argv
    module = "perf.commands" if command == "perf" else "autotune.cli"
    if (_PACKAGE / "perf").is_dir():
        module = f"tkernels.{module}"
    else:
        sys.path.insert(0, str(_PACKAGE.parent))
    try:
        main = importlib.import_module(module).main
    except ModuleNotFoundError as error:  # Triton, away from Linux
        print(f"tkernels {command}: needs {error.name}, which is not installed", file=sys.stderr)
        return 2
    if command == "warm":
        return main(argv, prog="tkernels")
    return main(arguments, prog=f"tkernels {command}")
