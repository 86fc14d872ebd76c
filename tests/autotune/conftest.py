import pytest

from tests.tuning.fixtures import cache  # noqa: F401
from tkernels.runtime import mode

collect_ignore_glob = [] if mode.has_triton() else ["test_*.py"]


@pytest.fixture
def autotune(tmp_path, capsys):
    from tests.autotune.benches import Autotune

    return Autotune(tmp_path / "results", capsys)
