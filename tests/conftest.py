import logging.handlers
import zlib

import hypothesis
import pytest
import torch

from tests import datasets
from tests.backends import Backend
from tkernels.runtime import mode

torch.set_num_threads(1)  # the tests run in parallel instead

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

_EMULATED = [pytest.param(name, marks=pytest.mark.kernel) for name in ("execute", "interpret")]
_CUDA = [pytest.param("cuda", marks=pytest.mark.cuda)] if torch.cuda.is_available() else []


def pytest_addoption(parser):
    parser.addoption(
        "--compile-all",
        action="store_true",
        help="compile and execute the sweeps too, and run the tests marked thorough",
    )


def pytest_collection_modifyitems(config, items):
    """A test's kernels are executed, or interpreted if compiling them would take too long."""

    def is_wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        interpreted = "interpreted" in marks or ("sweep" in marks and not config.option.compile_all)
        params = item.callspec.params if hasattr(item, "callspec") else {}
        backends = {params.get(fixture) for fixture in ("backend", "kernels", "host")}
        return ("execute" if interpreted else "interpret") not in backends

    items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("kernel") and not mode.has_triton():
        pytest.skip("needs Triton")
    on_gpu = item.get_closest_marker("cuda")
    if item.get_closest_marker("thorough") and not (on_gpu or item.config.getoption("compile_all")):
        pytest.skip("needs --compile-all")


@pytest.fixture(autouse=True)
def _seed(request):
    """The same inputs on every backend and every run."""
    torch.manual_seed(zlib.crc32(request.node.originalname.encode()))


@pytest.fixture(autouse=True)
def failed_templates():
    """A call gets by without a template that cannot be made, and only logs it. A test may not."""
    log, noted = (
        logging.getLogger("tkernels.runtime.dense"),
        logging.handlers.BufferingHandler(1000),
    )
    log.addHandler(noted)
    yield noted.buffer
    log.removeHandler(noted)
    assert not [record.getMessage() for record in noted.buffer]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Only a test that has neither failed nor skipped gets past the `yield`."""
    result = yield
    for backend in item.funcargs.values():
        if isinstance(backend, Backend) and backend.name != "reference":
            if not item.get_closest_marker("may_launch_nothing"):
                assert backend.launches, "no kernel ran"
            if backend.name != "interpret":
                backend.audit()
    return result


def _run_on(request):
    backend = Backend(request.param)
    with backend.using():
        yield backend


@pytest.fixture(params=["reference", *_EMULATED, *_CUDA])
def backend(request):
    """The CPU path, the kernels without a GPU, and the kernels on a GPU if there is one."""
    yield from _run_on(request)


@pytest.fixture(params=[*_EMULATED, *_CUDA])
def kernels(request):
    """`backend` without the CPU path."""
    yield from _run_on(request)


@pytest.fixture(params=["reference", *_EMULATED])
def host(request):
    """The backends that survive a bad index: a failed assertion on a GPU spoils its context."""
    with Backend(request.param).using():
        yield


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    return datasets.generate(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session", params=["generated", "real"])
def data(request, generated):
    """The folder of COCO boxes and detections, a tracking sequence and a citation graph."""
    if request.param == "generated":
        return generated
    if not datasets.REAL.is_dir():
        pytest.skip("needs the real data in ../shared/data")
    return datasets.REAL


@pytest.fixture
def any_size(monkeypatch):
    """On the CPU the PyG adapter leaves small calls to PyG, and most tests' graphs are small."""
    from tkernels.compat.pyg import functions

    monkeypatch.setattr(functions, "FEWEST_CPU_VALUES", 0)
    monkeypatch.setattr(functions, "NARROWEST_CPU_ROW", 0)
