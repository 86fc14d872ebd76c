"""Reads compiled code for what running it cannot show."""

import collections
import functools
import math
import re
from typing import NamedTuple

from triton.compiler import CompiledKernel

from tkernels.runtime import cubin, unfused
from tkernels.testing.faults import KernelFault

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)(.*?);")
_LABEL = re.compile(r"\.L_x_\d+")
_PTX_LINE = re.compile(r'//## File "\.nv_debug_ptx_txt[^"]*", line (\d+)')
_ONE_OPERATION = re.compile(r"\b(add|sub|mul)(\.rn)?\.f(32|64)")
_ASSERTION = re.compile(r"tt\.assert %(?!true\b)")  # Triton's library leaves some that always hold
_FENCED_ATOMIC = re.compile(r"tt\.atomic_\w+ .*\b(acq_rel|acquire|release)\b")
_VOLATILE_LOAD = re.compile(r"tt\.load .*isVolatile = true.*: (?:tensor<((?:\d+x)+))?")


class SassInstruction(NamedTuple):
    opcode: str  # with its modifiers: "STG.E.128"
    target: int | None  # for a branch, the position that it goes to


class MachineCode:
    """A kernel as an NVIDIA GPU would get it."""

    def __init__(self, compiled: CompiledKernel) -> None:
        if "cubin" not in compiled.asm:
            arch = compiled.metadata.target.arch
            raise ValueError(f"MachineCode: the kernel must be for an NVIDIA GPU, got {arch}")
        self._cubin = compiled.asm["cubin"]

    @functools.cached_property
    def _resources(self) -> cubin.Resources:
        return cubin.resources(self._cubin)

    @property
    def registers(self) -> int:
        return self._resources.registers

    @property
    def spilled_bytes(self) -> int:
        """The size of the stack frame, or 0 if it is unused: LLVM may leave a variable there that
        nothing touches.
        """
        stack = self._resources.stack_bytes
        return stack if stack and any(op.startswith(("STL", "LDL")) for op in self.opcodes) else 0

    @functools.cached_property
    def sass(self) -> str:
        return cubin.dump(self._cubin, "nvdisasm", "-c")

    @functools.cached_property
    def instructions(self) -> list[SassInstruction]:
        found: list[tuple[str, list[str]]] = []
        labels = {}
        for line in self.sass.splitlines():
            if label := _LABEL.match(line):
                labels[label[0]] = len(found)
            elif (match := _INSTRUCTION.search(line)) and match[1] != "NOP":
                found.append((match[1], _LABEL.findall(match[2])))
        return [
            SassInstruction(
                opcode, labels[names[0]] if opcode.startswith("BRA") and names else None
            )
            for opcode, names in found
        ]

    @functools.cached_property
    def opcodes(self) -> collections.Counter[str]:
        return collections.Counter(instruction.opcode for instruction in self.instructions)

    @functools.cached_property
    def fusions(self) -> list[str]:
        """The PTX adds, subtractions and multiplies that the assembler made into multiply-adds.

        Divisions and library functions have multiply-adds of their own, so each one is traced to
        the line of PTX that it came from. The binary holds that text.
        """
        listing = cubin.dump(self._cubin, "nvdisasm", "--print-line-info-ptx")
        text = re.search(r"^\.nv_debug_ptx_txt.*:\n((?:.*\.byte.*\n)+)", listing, re.MULTILINE)
        if text is None:
            raise ValueError("MachineCode: finding fusions needs TRITON_DISABLE_LINE_INFO unset")
        ptx = bytes.fromhex("".join(re.findall(r"0x(\w\w)", text[1]))).decode().split("\0")
        found, origin = [], ""
        for line in listing.splitlines():
            if number := _PTX_LINE.search(line):
                origin = ptx[int(number[1]) - 1]
            elif line.startswith("$"):  # a routine of the assembler's own, which has no PTX
                origin = ""
            elif re.search(r"\b[FD]FMA", line) and _ONE_OPERATION.search(origin):
                found.append(" ".join(origin.split()))
        return found

    def widest(self, kind: str) -> int:
        """Bits in the widest access of a kind ("LDG", "STG" or "REDG"); 0 if there is none."""
        return max((access_bits(op) for op in self.opcodes if op.startswith(kind)), default=0)


def access_bits(opcode: str) -> int:
    """The width of a memory instruction: `LDG.E.U8` is 8 bits, `REDG.E.ADD.F32x4` is 128."""
    size = re.search(r"\.(?:[USF]|BF)?(8|16|32|64|128)(?:x(\d))?\b", opcode)
    return int(size[1]) * int(size[2] or 1) if size else 32


def audit(compiled: CompiledKernel) -> None:
    """Raise `KernelFault` if a kernel, compiled for an NVIDIA or AMD GPU, breaks a house rule."""
    ttir, warps = compiled.asm["ttir"], compiled.metadata.num_warps
    fused = False
    if "ptx" in compiled.asm:
        code = MachineCode(compiled)
        spills = code.spilled_bytes > 0
        # Disassembling is slow, so it is kept for the GPUs whose assembler has been seen to fuse.
        fused = compiled.metadata.target.arch >= unfused.FIRST_PACKED_ARCH and bool(code.fusions)
        asserts = "__assertfail" in compiled.asm["ptx"]
    else:
        spills = re.search(r"\.vgpr_spill_count:\s+[1-9]", compiled.asm["amdgcn"]) is not None
        asserts = "s_trap" in compiled.asm["amdgcn"]
    threads = compiled.metadata.target.warp_size * warps
    volatile_blocks = [
        math.prod(int(size) for size in re.findall(r"\d+", shape))
        for shape in _VOLATILE_LOAD.findall(ttir)
    ]
    rules = {
        "spills registers": spills,
        "fences an atomic: pass sem='relaxed'": _FENCED_ATOMIC.search(ttir),
        "divides approximately: use tl.div_rn": re.search(r"arith\.divf .*f32\b", ttir),
        "may fuse a multiply and an add": compiled.metadata.enable_fp_fusion,
        "has a multiply and an add that the assembler fused": fused,
        "adds floats in an order of LLVM's choosing: cut the chain of four sums": (
            "vector.reduce.fadd" in compiled.asm["llir"]
        ),
        "has its device assertions turned off": not compiled.metadata.debug,
        "lost its device assertion": _ASSERTION.search(ttir) and not asserts,
        "traps integer overflow": "overflow detected" in ttir,
        "reads changing memory twice, once for each of two layouts": (
            compiled.asm["ttgir"].count("isVolatile = true") != len(volatile_blocks)
        ),
        # Each warp would load its own copy, and they could disagree and branch around a barrier.
        "reads changing memory in a block smaller than the program": any(
            warps > 1 and size < threads for size in volatile_blocks
        ),
    }
    if broken := [rule for rule, applies in rules.items() if applies]:
        raise KernelFault(f"{compiled.name} {'; '.join(broken)}")
