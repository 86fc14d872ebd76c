"""Runs a plan as the PTX that a GPU would be given, in the emulator."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tkernels.runtime import compiler
from tkernels.runtime.plan import Const, Launch, Multiple, Number, Operand, Plan, Scalar, leaves
from tkernels.testing.ptx.kernel import Kernel, Work
from tkernels.testing.regions import Region, run_checked

assemble = functools.lru_cache(maxsize=512)(Kernel)


def run_plan(
    plan: Plan,
    args: Sequence[Any],
    rng: random.Random | None,
    report: Callable[[Launch, Work], None],
) -> Any:
    def run(launch: Launch, slots: Sequence[Any], regions: dict[int, Region]) -> None:
        compiled = compiler.compile_launch(launch, plan.gpu.arch)
        passed = [x for x in leaves(launch.args) if x is not None and not isinstance(x, Const)]
        parameters = [_bits(x, slots, regions) for x in passed]
        work = assemble(compiled.asm["ptx"]).launch(
            launch.programs,
            launch.num_warps,
            compiled.metadata.shared,
            [*parameters, 0, 0],  # Triton adds two pointers to scratch, which no kernel here has
            regions,
            None if rng is None else rng.getrandbits(48),
        )
        report(launch, work)

    return run_checked(plan, args, run)


def _bits(leaf: Any, slots: Sequence[Any], regions: dict[int, Region]) -> int:
    """A kernel argument as it would lie in the launch's parameter buffer."""
    if isinstance(leaf, Operand):
        return regions[leaf.slot].pointer
    if not isinstance(leaf, Scalar | Number):
        return leaf.value if isinstance(leaf, Multiple) else leaf
    value = slots[leaf.slot] if isinstance(leaf, Scalar) else leaf.value
    if not leaf.dtype.is_floating_point:
        return int(value)
    rounded = torch.tensor([float(value)], dtype=torch.float64, device="cpu").to(leaf.dtype)
    return int.from_bytes(rounded.view(torch.uint8).numpy().tobytes(), "little")
