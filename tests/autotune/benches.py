"""Simulated GPUs for the sweep's workers, and ways to run a command and read what it saved."""

import contextlib
import json
import os
import threading
import time
from dataclasses import dataclass, field

import torch

from autotune import cli, log
from autotune.bench import Bench
from tests.tuning.simulated import NAME, favouring, simulated

FLAT = ("--spaces", "elementwise_flat")


@dataclass(frozen=True)
class SimulatedBench(Bench):
    """The GPU's own bench but for its device and clock. It asks Ray for no GPU."""

    gpus = 0
    microseconds: object = favouring
    faults: dict = field(default_factory=dict)
    name: str = NAME

    @contextlib.contextmanager
    def device(self):
        if not _entered:  # once for the life of the worker, as a real device would be
            _entered.append(simulated(self.name, self.microseconds, self.faults))
            _entered[0].__enter__()
        yield torch.device("cpu")


_entered = []


class Autotune:
    """`autotune("sweep", ...)` is the command's exit status, and `.out` what it printed."""

    def __init__(self, folder, capsys):
        self.results, self._capsys = folder, capsys

    def __call__(self, command, *options, bench=None, jobs=0):
        arguments = [command, "--results", self.results, *options]
        if command in ("prune", "sweep", "verify", "retune"):
            arguments += ["--jobs", jobs]
        self._capsys.readouterr()
        status = cli.main([str(each) for each in arguments], bench)
        self.out, self.err = self._capsys.readouterr()
        print(self.out, self.err)  # for the report, should the test fail
        return status

    def records(self, stage, name="sweep"):
        return [each for each in log.read(self.results / f"{name}.jsonl") if each.stage == stage]

    def outcomes(self, stage, name="sweep"):
        return [outcome for record in self.records(stage, name) for outcome in record.outcomes]


def hang_and_tell(path):
    path.with_suffix(".new").write_text(str(os.getpid()))
    path.with_suffix(".new").rename(path)
    threading.Event().wait()


def wait_for(condition):
    while not condition():  # the test's own time limit ends this
        time.sleep(0.1)


def shapes_file(path, *elements, space="elementwise_flat", dtype="float32"):
    cases = [{"space": space, "dtype": dtype, "sizes": {"elements": n}} for n in elements]
    path.write_text(json.dumps({"format": 1, "cases": cases}))
    return path
