"""The same sweep as Ray tasks, one GPU each. Every GPU model in the cluster gets every case."""

import collections
import contextlib
import dataclasses
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants

from tkernels.tuning.search import one_line
from tkernels.tuning.worker import Worker

from . import UsageError, sweep
from .bench import Bench
from .cases import Case
from .log import Record
from .order import Event, Finished, Order

_ATTEMPTS = 3
_POLL_SECONDS = 2
_NODE_ID = "ray.io/node-id"
_NO_NODE = "no node with this GPU is left"


@contextlib.contextmanager
def keeping_to_this_machine() -> Iterator[None]:
    """A cluster that is started inside listens on loopback only, and calls no other host.

    Ray's API server asks three cloud metadata addresses where it is running, even with the
    dashboard and usage statistics off. Tasks do not need it, so it is not started.
    """
    environment = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to the cluster at `address`, which is sent this code, or to a new "local" one."""
    with contextlib.ExitStack() as stack:
        # The code is sent as the working folder. Sent as `py_modules`, it would lose to a checkout
        # that a node was started in, whose kernels would then be timed.
        code = stack.enter_context(tempfile.TemporaryDirectory())
        for package in {sys.modules[name] for name in ("tkernels", __name__.partition(".")[0])}:
            bytecode = shutil.ignore_patterns("__pycache__")
            shutil.copytree(package.__path__[0], Path(code, package.__name__), ignore=bytecode)
        options: dict[str, Any] = {"runtime_env": {"working_dir": code}, "logging_level": "warning"}
        if address == "local":
            stack.enter_context(keeping_to_this_machine())
            options |= {"include_dashboard": False, "resources": {"TPU": 0}}
        try:
            ray.init(address, **options)
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"no Ray cluster at {address}: {one_line(error)}") from None
        stack.callback(ray.shutdown)
        yield


@dataclass
class _Task:
    """The cases of one space and dtype, which share their compilations, for one GPU model."""

    gpu: str
    nodes: list[str]
    cases: list[Case]
    attempts: int = 0


def models(bench: Bench, order: Order) -> dict[str, list[str]]:
    """The nodes that have each GPU model. Ray's own names do not tell a PCIe card from an SXM."""
    wanted = "GPU" if bench.gpus else "CPU"
    nodes = [each for each, resources in _alive().items() if resources.get(wanted)]
    if not nodes:
        raise UsageError("the Ray cluster has no GPU; pass --interpret to try it without one")
    identify = ray.remote(num_gpus=bench.gpus, max_calls=0)(_identify)
    asked = [identify.options(**_on([each])).remote(bench, order.timeout) for each in nodes]
    try:
        names = ray.get(asked, timeout=max(order.deadline - time.time(), order.timeout))
    except ray.exceptions.RayError as error:
        raise UsageError(f"a node did not name its GPU: {_cause(error)}") from None
    found = collections.defaultdict(list)
    for each, name in zip(nodes, names, strict=True):
        found[name].append(each)
    return found


def distribute(order: Order, bench: Bench, nodes: dict[str, list[str]]) -> Iterator[Event]:
    """Results are streamed. If a task dies, a new one carries on from its last."""
    known, shares = list(order.known), collections.defaultdict(list)
    for case in order.cases:
        shares[case.space, case.dtype].append(case)
    remote = ray.remote(num_gpus=bench.gpus, max_calls=0, max_retries=0)(_sweep)
    running: dict[Any, _Task] = {}

    def start(task: _Task) -> None:
        task.attempts += 1
        relevant = [record for record in known if record.subject.case in task.cases]
        share = dataclasses.replace(order, cases=list(task.cases), known=relevant)
        running[remote.options(**_on(task.nodes)).remote(share, bench)] = task

    def abandon(task: _Task, cause: str) -> Iterator[Event]:
        return (Finished(case, task.gpu, cause, failed=True) for case in task.cases)

    for gpu in nodes:
        for cases in shares.values():
            start(_Task(gpu, nodes[gpu], list(cases)))
    while running and time.time() < order.deadline + order.timeout:  # tasks stop at the deadline
        ready: list[Any] = ray.wait(list(running), timeout=_POLL_SECONDS)[0]
        if not ready:  # Ray may wait for ever for a lost node to come back
            alive = _alive().keys()
            for stream in [each for each in running if alive.isdisjoint(running[each].nodes)]:
                yield from abandon(running.pop(stream), _NO_NODE)
        for stream in ready:
            task = running[stream]
            try:
                event: Any = ray.get(next(stream))
            except StopIteration:
                del running[stream]
            except ray.exceptions.RayError as error:
                del running[stream]
                if _alive().keys().isdisjoint(task.nodes):
                    yield from abandon(task, _NO_NODE)
                elif task.attempts < _ATTEMPTS:
                    start(task)
                else:
                    yield from abandon(task, f"its task died {_ATTEMPTS} times: {_cause(error)}")
            else:
                if isinstance(event, Record):
                    known.append(event)
                else:
                    task.cases.remove(event.case)
                yield event


def _alive() -> dict[str, dict[str, float]]:
    """The resources of each node."""
    return {each["NodeID"]: each["Resources"] for each in ray.nodes() if each["Alive"]}


def _cause(error: Exception) -> str:
    """The error in one line. Ray wraps a task's exception in its traceback, which is left out."""
    return one_line(error.cause if isinstance(error, ray.exceptions.RayTaskError) else error)


def _on(nodes: list[str]) -> dict[str, Any]:
    return {"label_selector": {_NODE_ID: f"in({','.join(nodes)})"}}


def _identify(bench: Bench, timeout: float) -> str:
    with contextlib.closing(Worker(timeout)) as worker:
        return sweep.identify(worker, bench).name


def _sweep(order: Order, bench: Bench) -> Iterator[Event]:
    """One task's sweep. A node's processors are shared out among its GPUs, for compiling."""
    if order.is_overdue:
        return
    resources = _alive()[ray.get_runtime_context().get_node_id()]
    share = max(int(resources["CPU"] // resources.get("GPU", 1)) - 1, 1)
    yield from sweep.sweep(dataclasses.replace(order, compilers=min(order.compilers, share)), bench)
