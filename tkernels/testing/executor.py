"""The launcher of `execute()`: it runs the PTX that a GPU would be given, in the emulator."""

import functools
from typing import Any

import torch

from tkernels.runtime import compiler
from tkernels.runtime.arguments import Const, Number, leaves
from tkernels.runtime.plan import Launch, Operand
from tkernels.testing.launchers import OnCpu
from tkernels.testing.launches import Run
from tkernels.testing.ptx.kernel import Kernel
from tkernels.testing.regions import Region

assemble = functools.lru_cache(maxsize=512)(Kernel)


class Emulator(OnCpu):
    def start(self, launch: Launch, regions: dict[int, Region]) -> None:
        compiled = compiler.compile_launch(launch, self.gpu.arch)
        parameters = [_bits(x, regions) for x in leaves(launch.args) if not isinstance(x, Const)]
        work = assemble(compiled.asm["ptx"]).launch(
            launch.programs,
            launch.num_warps,
            compiled.metadata.shared,
            [*parameters, 0, 0],  # Triton adds two pointers to scratch, which no kernel here has
            regions,
            None if self._rng is None else self._rng.getrandbits(48),
        )
        self.launches.append(Run(launch, self.gpu.arch, *work))


def _bits(leaf: Any, regions: dict[int, Region]) -> int:
    """A kernel argument as it would lie in the launch's parameter buffer."""
    if isinstance(leaf, Operand):
        return regions[leaf.number].pointer
    if not isinstance(leaf, Number) or not leaf.dtype.is_floating_point:
        return int(leaf)
    rounded = torch.tensor([leaf], dtype=torch.float64, device="cpu").to(leaf.dtype)
    return int.from_bytes(rounded.view(torch.uint8).numpy().tobytes(), "little")
