"""The instructions that a thread issues on a kernel's main path, read from its SASS.

The main path is the one with the fewest instructions for each of the kernel's widest writes. So it
is a whole tile's, and leaves out masked edges, slow paths of division and the combining of rows.
At any other branch the shorter side counts, which understates `atan2`.
"""

import re
from typing import NamedTuple

from tkernels.testing.audit import MachineCode, access_bits

_JUMP = re.compile(r"\*/\s+(@!?U?P\w+\s+)?(?:BRA|EXIT)(\S*)([^;`]*)")
_WRITES = ("STG", "REDG", "ATOMG")


class Path(NamedTuple):
    instructions: int
    written_bits: int


class Flow:
    """A kernel's control flow. Positions count instructions."""

    def __init__(self, code: MachineCode) -> None:
        self._code = code.instructions
        self._widest = max(map(code.widest, _WRITES))
        jumps = (
            at for at, each in enumerate(self._code) if each.opcode.startswith(("BRA", "EXIT"))
        )
        self._always = {
            at
            for at, (guard, suffix, operands) in zip(jumps, _JUMP.findall(code.sass), strict=True)
            if not guard and "," not in operands and "DIV" not in suffix
        }

    def whole(self) -> Path | None:
        """From entry to exit, going round each loop once."""
        return self._best(0, None)

    def writing_loop(self) -> Path | None:
        """One trip of the loop that does the writing."""
        trips = [
            self._best(each.target, at)
            for at, each in enumerate(self._code)
            if each.target is not None and each.target < at
        ]
        return max((trip for trip in trips if trip and trip.written_bits), key=_rank, default=None)

    def _best(self, first: int, last: int | None) -> Path | None:
        """Forward jumps make a graph without cycles, solved from its end. None ends at an EXIT."""
        onward: dict[int | None, dict[int, int]] = {}  # the fewest instructions, by bits written
        for at in range(len(self._code) - 1 if last is None else last, first - 1, -1):
            opcode, target = self._code[at]
            following = [target if target and target > at else None]
            following += [] if at in self._always or opcode.startswith("RET") else [at + 1]
            rests = [rest for each in following for rest in onward.get(each, {}).items()]
            if at == last or (last is None and opcode == "EXIT"):
                rests.append((0, 0))
            is_widest = opcode.startswith(_WRITES) and access_bits(opcode) == self._widest
            written = self._widest if is_widest else 0
            onward[at] = {bits + written: count + 1 for bits, count in sorted(rests, reverse=True)}
        paths = (Path(count, bits) for bits, count in onward[first].items())
        return max(paths, key=_rank, default=None)

    @property
    def has_loop(self) -> bool:
        return any(
            each.target is not None and each.target < at for at, each in enumerate(self._code)
        )


def _rank(path: Path) -> tuple[float, int]:
    return path.written_bits / path.instructions, -path.instructions
