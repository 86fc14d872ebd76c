"""Takes the timings in this folder again: `python -m tests.perf.recorded`.

The first and second runs are of the same code. In the third, every call of tkernels is followed by
a busy wait of a fifth of its own duration. Each run is a process of its own.
"""

import dataclasses
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from perf import workloads
from perf.commands import main

KEYS = (
    "box_iou/ssd300-rows@4:float32",
    "bipartite_match/uniform@16:float32",
    "scatter/gcn-edges@2000:float32",
    "add/transposed@65536:float32",
)


def slowed(function):
    def run(*inputs):
        start = time.perf_counter()
        result = function(*inputs)
        end = start + 1.2 * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return result

    return run


def record(name):
    declared = workloads.declared()
    if name == "slowed":
        declared = [dataclasses.replace(each, run=slowed(each.run)) for each in declared]
    out = f"tests/perf/recorded/{name}.json"
    options = ["--device", "cpu", "--no-compile", "--rounds", "80", "--out", out]
    with mock.patch.object(workloads, "declared", return_value=declared):
        return main(["run", *options, "-w", *KEYS])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        sys.exit(record(sys.argv[1]))
    for name in ("first", "second", "slowed"):
        subprocess.run(
            [sys.executable, "-m", __package__, name], cwd=Path(__file__).parents[3], check=True
        )
