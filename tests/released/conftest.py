import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty tuning cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TKERNELS_CACHE_DIR", str(folder))
    return folder
