"""A pytest plugin that collects the tests as on a machine with a GPU. They then skip themselves.

Most `cuda` tests are parameters that exist only if torch sees a GPU. Without this, a selection
that is empty by mistake would look like one that is empty for want of a GPU.
`tests/gpu/test_rehearsal.py` rehearses every stage, so a wrong flag or a missing package fails CI.
"""

import sys

import pytest
import torch

_is_available = torch.cuda.is_available


def _is_available_to_tests() -> bool:
    """torch and other libraries hear the truth, or importing them would call the driver."""
    return sys._getframe(1).f_globals["__name__"].startswith("tests.") or _is_available()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    torch.cuda.is_available = _is_available_to_tests


def pytest_collection_finish() -> None:
    torch.cuda.is_available = _is_available
