"""Made-up runs and workloads. No figure here is a measurement."""

import torch

from perf import documents
from perf.results import OURS, Environment, Measurement, Run, Timing
from perf.timing.benches import Bench
from perf.workload import Contender, Workload


def timing(name, seconds, timer="graph", wall=None, **rest):
    samples = [seconds * (1 + step / 1000) for step in range(-7, 8)]
    walls = [wall] * len(samples) if wall else samples
    return Timing(name, timer=timer, device=samples, wall=walls, host=walls, **rest)


def noisy(name, seconds):
    """A third of its rounds were interrupted, for a spread of 1,489%."""
    samples = [seconds * (15.89 if step % 3 == 0 else 1) for step in range(15)]
    return Timing(name, timer="graph", device=samples, wall=samples, host=samples)


def measurement(*timings, name="op/case", size=None, family="boxes", dtype="float32", nbytes=1000):
    timings = timings or (timing(OURS, 1e-3), timing("torch", 2e-3))
    return Measurement(family, name, dtype, size, "4x4", nbytes, "copy", list(timings))


def run(*measurements, gpu="Made-up H100", commit="abc1234", day=1, ceiling=1e7):
    date = f"2026-01-{day:02}T00:00:00+00:00"
    environment = Environment(gpu, "1.0", "Made-up CPU", 1, {"torch": "2"}, commit, date, "run")
    return Run(environment, {"copy": ceiling, "fill": ceiling}, [], list(measurements))


def saved(path, value):
    documents.save(path, value)
    return str(path)


def workload(run=torch.neg, *rivals, **rest):
    return Workload(
        **{"family": "boxes", "name": "op/case", "inputs": lambda: (torch.rand(64),), **rest},
        run=run,
        rivals=rivals or (Contender("torch", torch.neg),),
    )


class BriefBench(Bench):
    ceiling_bytes, burst_calls = 2**16, 2
