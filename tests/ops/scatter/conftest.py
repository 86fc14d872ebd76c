import zlib

import pytest

from tests.backends import Backend

SAMPLE = 6


@pytest.fixture(params=["reference", pytest.param("interpret", marks=pytest.mark.kernel)])
def host(request):
    """The backends that survive a bad index: a failed assertion on a GPU spoils its context."""
    with Backend(request.param).using():
        yield


@pytest.fixture
def sampled(backend):
    """`backend` for the sweeps with hundreds of variants: all run, and one in SAMPLE is audited."""
    audit = backend.audit

    def audit_sample():
        from tkernels.runtime.compiler import specialisation

        backend.launches = [
            each
            for each in backend.launches
            if zlib.crc32(repr(specialisation(each.launch)).encode()) % SAMPLE == 0
        ]
        audit()

    backend.audit = audit_sample
    return backend
