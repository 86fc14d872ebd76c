import importlib.util
import sys
import time

start = time.monotonic()  # before torch is imported, which on a fresh machine can take long
if importlib.util.find_spec("torch") is None:
    print(f"make gpu: {sys.executable} has no torch; name another with PYTHON=", file=sys.stderr)
    sys.exit(2)

from tools.gpu.cli import main  # noqa: E402

sys.exit(main(start=start))
