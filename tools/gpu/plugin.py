"""A pytest plugin for a run that may be killed at any moment, on a device that may fault.

Each result goes to a journal at once, and the tests that it has settled are not run again.
An xdist worker that can no longer use the GPU ends itself, and xdist starts another.
"""

import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from tools.gpu import journal

_SETTLED = pytest.StashKey[list[str]]()
_FAULTED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, required=True, help="where results are kept")


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        config.stash[_SETTLED] = config.workerinput["settled"]
        return
    path = config.getoption("journal")
    config.stash[_SETTLED] = list(journal.read(path).tests("passed", "skipped", "failed"))
    config.pluginmanager.register(_Recorder(path, config))


def pytest_configure_node(node: Any) -> None:
    """All workers must collect the same tests, so a late one may not read the journal itself."""
    node.workerinput["settled"] = node.config.stash[_SETTLED]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    settled = set(config.stash[_SETTLED])
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in settled])
    items[:] = [item for item in items if item.nodeid not in settled]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    """Launches are asynchronous, so a test can pass and leave its fault for the next to find."""
    try:
        return (yield)
    finally:
        try:
            _use_the_gpu()
        except RuntimeError:
            item.stash[_FAULTED] = True
            raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """End a worker whose GPU has faulted.

    Left alive, it would fail each test at once, and so take and fail all the other workers' tests.
    """
    result = yield
    if item.stash.get(_FAULTED, False) and hasattr(item.config, "workerinput"):
        os._exit(1)  # xdist blames this test, whose reports have been sent
    return result


def _use_the_gpu() -> None:
    """Raise if the GPU is no longer usable.

    After an illegal access every CUDA call fails, and after a failed graph capture `rand` may.
    """
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.rand(1, device="cuda")


class _Recorder:
    """Runs in the controlling process, which hears from every worker."""

    def __init__(self, path: Path, config: pytest.Config) -> None:
        self._path, self._config = path, config
        self._is_listed = False
        self._skips: dict[str, str] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if not self._is_listed:
            journal.append(self._path, "waiting", ids)
        self._is_listed = True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._fail(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        journal.append(self._path, "started", [nodeid])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = report.nodeid
        if report.failed:
            self._fail(report)
        elif report.skipped:
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            self._skips[test] = why.removeprefix("Skipped: ")
        if report.when == "teardown" and report.passed:  # until now, it could still have failed
            state: journal.State = "skipped" if test in self._skips else "passed"
            journal.append(self._path, state, [test], self._skips.get(test, ""))

    def _fail(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        """Print and note a failure now.

        pytest keeps tracebacks for the end, which a stopped run never reaches.
        """
        terminal = self._config.get_terminal_writer()
        terminal.line(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr}")
        terminal.flush()
        journal.append(self._path, "failed", [report.nodeid], report.longreprtext)
