from tests.tuning.fixtures import cache  # noqa: F401
