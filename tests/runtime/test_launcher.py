import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.kernel
@pytest.mark.skipif(
    shutil.which("cc") is None, reason="needs a C compiler, as Triton's launcher does"
)
def test_what_reaches_the_cuda_driver(tmp_path):
    library = tmp_path / "libcuda.so.1"
    build = [
        "cc",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        library,
        HERE / "stub_cuda.c",
    ]
    subprocess.run(build, check=True)
    (tmp_path / "libcuda.so").symlink_to(library)
    result = subprocess.run(
        [sys.executable, "-m", "tests.runtime.stub_launches", library],
        cwd=HERE.parents[1],
        env={
            **os.environ,
            "TRITON_LIBCUDA_PATH": str(tmp_path),
            "LD_LIBRARY_PATH": str(tmp_path),
            "TRITON_CACHE_DIR": str(tmp_path),
        },
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[-2]) >= 5 * 30
