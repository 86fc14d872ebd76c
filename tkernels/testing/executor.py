"""The launcher of `execute()`: it runs the PTX that a GPU would be given, in the emulator."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from triton.compiler import CompiledKernel

from tkernels.runtime import compiler
from tkernels.runtime.arguments import Const, Number, leaves
from tkernels.runtime.plan import Launch, Operand
from tkernels.testing.launchers import OnCpu
from tkernels.testing.launches import Run
from tkernels.testing.ptx.kernel import Kernel, Work
from tkernels.testing.regions import Region

assemble = functools.lru_cache(maxsize=512)(Kernel)


class Emulator(OnCpu):
    def start(self, launch: Launch, regions: dict[int, Region]) -> None:
        compiled = compiler.compile_launch(launch, self.gpu.arch)
        parameters = [_bits(x, regions) for x in leaves(launch.args) if not isinstance(x, Const)]
        work = self.run_compiled(compiled, (launch.programs,), parameters, regions)
        self.launches.append(Run(launch, self.gpu.arch, *work))

    def run_compiled(
        self,
        compiled: CompiledKernel,
        grid: tuple[int, ...],
        parameters: Sequence[int],
        regions: dict[int, Region],
    ) -> Work:
        return assemble(compiled.asm["ptx"]).launch(
            grid,
            compiled.metadata.num_warps,
            compiled.metadata.shared,
            [*parameters, 0, 0],  # Triton adds two pointers to scratch, for what is not emulated
            regions,
            None if self._rng is None else self._rng.getrandbits(48),
            self.programs_to_run(math.prod(grid)),
        )

    def programs_to_run(self, programs: int) -> Sequence[int] | None:
        """The numbers of the programs to run, or None for all those of the launch."""
        return None


def _bits(leaf: Any, regions: dict[int, Region]) -> int:
    """A kernel argument as it would lie in the launch's parameter buffer."""
    if isinstance(leaf, Operand):
        return regions[leaf.number].pointer
    is_float = isinstance(leaf, Number) and leaf.dtype.is_floating_point
    return float_bits(leaf, leaf.dtype) if is_float else int(leaf)


def float_bits(value: float, dtype: torch.dtype) -> int:
    rounded = torch.tensor([value], dtype=torch.float64, device="cpu").to(dtype)
    return int.from_bytes(rounded.view(torch.uint8).numpy().tobytes(), "little")
