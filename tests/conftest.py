import zlib

import hypothesis
import pytest
import torch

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

_INTERPRET = pytest.param("interpret", marks=pytest.mark.kernel)
_CUDA = [pytest.param("cuda", marks=pytest.mark.cuda)] if torch.cuda.is_available() else []


def pytest_addoption(parser):
    parser.addoption(
        "--compile-all",
        action="store_true",
        help="compile the sweeps' launches too, and run the tests marked thorough",
    )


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


def _run_on(request):
    backend = Backend(request.param)
    with backend.using():
        yield backend
    if backend.name == "reference":
        return
    if not request.node.get_closest_marker("may_launch_nothing"):
        assert backend.launches, "no kernel ran"
    if request.node.get_closest_marker("compiled_elsewhere"):
        return
    if request.config.getoption("compile_all") or not request.node.get_closest_marker("sweep"):
        backend.audit()


@pytest.fixture(params=["reference", _INTERPRET, *_CUDA])
def backend(request):
    """The CPU path, the kernels interpreted (then compiled and audited), and a GPU if any."""
    yield from _run_on(request)


@pytest.fixture(params=[_INTERPRET, *_CUDA])
def kernels(request):
    """`backend` without the CPU path."""
    yield from _run_on(request)
