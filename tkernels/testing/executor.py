"""Runs a plan as the PTX that a GPU would be given, in the emulator."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tkernels.runtime import compiler
from tkernels.runtime.arguments import Const, Number, leaves
from tkernels.runtime.plan import Launch, Operand, Plan
from tkernels.testing.ptx.kernel import Kernel, Work
from tkernels.testing.regions import Region, run_checked

assemble = functools.lru_cache(maxsize=512)(Kernel)


def run_plan(
    plan: Plan,
    args: Sequence[Any],
    rng: random.Random | None,
    report: Callable[[Launch, Work], None],
) -> Any:
    def run(launch: Launch, regions: dict[int, Region]) -> None:
        compiled = compiler.compile_launch(launch, plan.gpu.arch)
        passed = [x for x in leaves(launch.args) if not isinstance(x, Const)]
        parameters = [_bits(x, regions) for x in passed]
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


def _bits(leaf: Any, regions: dict[int, Region]) -> int:
    """A kernel argument as it would lie in the launch's parameter buffer."""
    if isinstance(leaf, Operand):
        return regions[leaf.number].pointer
    if not isinstance(leaf, Number) or not leaf.dtype.is_floating_point:
        return int(leaf)
    rounded = torch.tensor([leaf], dtype=torch.float64, device="cpu").to(leaf.dtype)
    return int.from_bytes(rounded.view(torch.uint8).numpy().tobytes(), "little")
