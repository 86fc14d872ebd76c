"""Every search space of the package, for the tools that list or sweep them."""

import functools
import importlib
from pathlib import Path

from tkernels.tuning.space import Space, Variants

_OPS = Path(__file__).parents[1] / "ops"


@functools.cache
def spaces() -> dict[str, Space]:
    """The spaces by name. Each family declares its own in `configs.py`, which needs no Triton."""
    modules = [
        importlib.import_module(f"tkernels.ops.{path.parent.name}.{path.stem}")
        for path in sorted(_OPS.glob("*/configs.py"))
    ]
    declared = [value for module in modules for value in vars(module).values()]
    declared += [
        each for value in declared if isinstance(value, Variants) for each in value.values()
    ]
    return {space.name: space for space in declared if isinstance(space, Space)}
