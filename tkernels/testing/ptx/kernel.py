"""Assembles PTX into a table of C functions, and launches it on the tensors' own memory."""

import collections
import ctypes
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tkernels.testing.faults import DeviceAssertion, KernelFault, OutOfBounds
from tkernels.testing.ptx import native, semantics
from tkernels.testing.ptx.parse import Module, UnsupportedPtx, parse
from tkernels.testing.ptx.semantics import Form, Scheduling
from tkernels.testing.regions import Region
from tkernels.testing.schedule import RESIDENT

HANG = 10**9
"""A warp that runs more instructions than this is taken never to end."""

_FAULTS = {1: KernelFault, 2: OutOfBounds, 3: DeviceAssertion}  # by machine.h's Outcome
_SHARED_BASE = 1024
_MAX_OPERANDS = 17
_SECTOR_BYTES = 32
_GRID = "%nctaid.x", "%nctaid.y", "%nctaid.z"


class Work(NamedTuple):
    """What a launch did. `tkernels.testing.Run` defines the counts."""

    by_line: collections.Counter[str]
    longest: int
    sectors_read: int
    sectors_written: int
    atomics: int
    hottest: int
    chain: int
    atomic_bytes: int


_COUNTED_IN_C = Work._fields[1:-1]


class _Region(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        *[(x, ctypes.c_uint64) for x in ("base", "itemsize", "size")],
        *[(x, ctypes.c_void_p) for x in ("offsets", "unwritten", "shadow", "spans")],
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        *[(x, ctypes.c_void_p) for x in ("code", "constants", "regions", "issued")],
        *[
            (x, ctypes.c_uint64)
            for x in (
                "n_constants",
                "n_registers",
                "n_regions",
                "programs",
                "grid_x",
                "grid_y",
                "warps",
                "shared_bytes",
                "seed",
                "resident",
                "limit",
                *_COUNTED_IN_C,
                "fault_position",
                "fault_program",
            )
        ],
        ("fault", ctypes.c_char * 256),
        ("escape", ctypes.c_void_p),
    )


class Kernel:
    """Literals and parameters live in the first registers, so every operand is a register."""

    def __init__(self, ptx: str) -> None:
        self._module = module = parse(ptx)
        forms = [semantics.translate(x.opcode, tuple(map(len, x.operands))) for x in module.code]
        operands = [
            [] if form.kind == Scheduling.BRANCH else [*itertools.chain(*instruction.operands)]
            for instruction, form in zip(module.code, forms, strict=True)
        ]
        self._has_atomics = any(x.opcode.startswith(("atom.", "red.")) for x in module.code)
        self._data = {name: np.frombuffer(x, np.uint8) for name, x in module.data.items()}
        # machine.c sets the first five for each program, and `launch` the others that are 0 here.
        special = ["%tid.x", "%laneid", "%ctaid.x", "%ctaid.y", "%ctaid.z", *_GRID, "%ntid.x", "_"]
        self._constants = dict.fromkeys([*special, *module.parameters, *self._data], 0)
        self._constants["global_smem"] = _SHARED_BASE
        for word in itertools.chain(*operands):
            if "@" not in word and word not in self._constants:
                self._constants[word] = _literal(word)

        registers = _allocate(module, forms, operands, [*self._constants])
        self._n_registers = max(registers.values()) + 1
        functions = native.functions(form.body for form in forms if form.body is not None)
        rows = [
            [
                0 if form.body is None else functions[form.body],
                form.kind,
                -1 if x.guard is None else registers[x.guard],
                x.negated,
                module.labels[x.operands[0][0]] if form.kind == Scheduling.BRANCH else 0,
                x.offset,
                not x.opcode.startswith("mov"),  # the cost: ptxas removes nearly every move
                form.wait,
                form.n_outputs,
                len(names),
                *[registers[name] for name in names],
                *[0] * (_MAX_OPERANDS - len(names)),
            ]
            for x, form, names in zip(module.code, forms, operands, strict=True)
        ]
        self._code = np.array(rows, np.int64)

    def launch(
        self,
        grid: Sequence[int],
        warps: int,
        shared_bytes: int,
        parameters: Sequence[int],
        regions: Mapping[int, Region],
        seed: int | None,
        only: Sequence[int] | None = None,
    ) -> Work:
        """`parameters` are bit patterns. Pointers come from `Region.pointer`.

        Given `only`, the programs of these numbers run, and no others.
        """
        regions, values = dict(regions), dict(self._constants)
        for name, array in self._data.items():
            number = max(regions, default=-1) + 1
            regions[number] = Region(number, name, array.ctypes.data, 1, array.size)
            values[name] = regions[number].pointer
        values.update(zip(self._module.parameters, parameters, strict=True))
        order = np.array(np.arange(math.prod(grid)) if only is None else only, np.uint32)
        programs, sizes = len(order), (*grid, 1, 1)[:3]
        values.update(zip([*_GRID, "%ntid.x"], [*sizes, 32 * warps], strict=True))

        machine = native.machine()
        program_bytes, shadow_bytes = (
            ctypes.c_uint64.in_dll(machine, f"ptx_{x}_bytes").value for x in ("program", "shadow")
        )
        table, shadows = (_Region * (max(regions, default=0) + 1))(), []
        spans = {n: _no_spans(r) for n, r in regions.items() if r.writable and self._has_atomics}
        for number, r in regions.items():
            shadows.append(np.zeros(r.size * shadow_bytes, np.uint8) if r.writable else None)
            arrays = map(_address, (r.offsets, r.unwritten, shadows[-1], spans.get(number)))
            table[number] = _Region(r.name.encode(), r.base, r.itemsize, r.size, *arrays)
        constants = np.array([value % 2**64 for value in values.values()], np.uint64)
        issued = np.zeros(len(self._code), np.uint64)
        resident = 1 if seed is None else min(RESIDENT, programs)
        launch = _Launch(
            _address(self._code),
            _address(constants),
            ctypes.addressof(table),
            _address(issued),
            len(constants),
            self._n_registers,
            len(table),
            programs,
            *sizes[:2],
            warps,
            shared_bytes,
            0 if seed is None else seed + 1,
            resident,
            HANG,
        )
        workspace = (
            np.zeros(resident * program_bytes, np.uint8),
            order,
            np.empty((resident, warps, self._n_registers, 32), np.uint64),
            np.empty((resident, warps, self._n_registers), np.uint32),
            np.empty(resident * shared_bytes, np.uint8),
            np.zeros(resident * shared_bytes * shadow_bytes, np.uint8),
        )
        if outcome := machine.ptx_run(ctypes.byref(launch), *[x.ctypes for x in workspace]):
            error = _FAULTS[outcome](launch.fault.decode())
            at = self._module.code[launch.fault_position]
            program = np.unravel_index(launch.fault_program, grid, order="F")
            where = f"in {self._module.name}, program {', '.join(map(str, program))}"
            error.add_note(f"{where}, {at.line}: {at.text}")
            raise error
        by_line: collections.Counter[str] = collections.Counter()
        for position in issued.nonzero()[0].tolist():
            by_line[self._module.code[position].line] += int(issued[position])
        counts = {name: getattr(launch, name) for name in _COUNTED_IN_C}
        return Work(
            by_line, **counts, atomic_bytes=_SECTOR_BYTES * _most_at_once([*spans.values()])
        )


def _no_spans(region: Region) -> np.ndarray:
    """Room for machine.h's Span of each sector. A tensor may start and end within a sector."""
    extent = region.size if region.offsets is None else region.offsets[-1] + 1
    return np.zeros((extent * region.itemsize // _SECTOR_BYTES + 2, 2), np.uint32)


def _most_at_once(spans: Sequence[np.ndarray]) -> int:
    """The most sectors in use at once.

    A sector's span runs from the first program that sends it an atomic to the last.
    """
    if not spans:
        return 0
    first, last = np.sort(np.concatenate([each[each[:, 0] > 0] for each in spans]), axis=0).T
    begun, ended = np.arange(1, len(first) + 1), np.searchsorted(last, first)
    return int((begun - ended).max(initial=0))


def _address(array: np.ndarray | None) -> int | None:
    return None if array is None else array.ctypes.data


def _literal(word: str) -> int:
    """The bits of an integer, or of a float, which PTX writes as 0f or 0d and hex digits."""
    try:
        is_float = word[:2].lower() in ("0f", "0d")
        return int(word[2:], 16) if is_float else int(word.removesuffix("U"), 0)
    except ValueError:
        raise UnsupportedPtx(f"the operand {word}") from None


def _allocate(
    module: Module, forms: Sequence[Form], operands: Sequence[list[str]], constants: Sequence[str]
) -> dict[str, int]:
    """A register for each name. Names that live within one basic block share registers.

    PTX has a name for every value, and a register for each would not fit in the CPU's cache.
    """
    targets = set(module.labels.values())
    uses = [
        names if x.guard is None else [*names, x.guard]
        for x, names in zip(module.code, operands, strict=True)
    ]
    block, home, last_use, long_lived = 0, {}, {}, set(constants)
    for position, names in enumerate(uses):
        block += position in targets
        inputs = names[forms[position].n_outputs :]
        for name in names:
            if name not in home:
                home[name] = block
                if name in inputs or module.code[position].guard is not None:
                    long_lived.add(name)  # it keeps a value from before: from a loop's last turn
            elif home[name] != block:
                long_lived.add(name)
            last_use[name] = position

    registers = {name: number for number, name in enumerate(constants)}
    unused, free = itertools.count(len(registers)), list[int]()
    for position, names in enumerate(uses):
        for name in names:
            if name not in registers:
                registers[name] = free.pop() if free and name not in long_lived else next(unused)
        free += {registers[x] for x in names if last_use[x] == position and x not in long_lived}
    return registers
