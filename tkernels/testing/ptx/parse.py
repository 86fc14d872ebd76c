"""From PTX text to a flat list of instructions. Calls are inlined; parameters become registers."""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import PurePath

_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"')
_BYTES = re.compile(r"\.global[^;\n]*\.b8 ([\w$]+)\[(\d+)\](?: = \{([^}]*)\})?")
_FUNCTION = re.compile(
    r"\.(entry|func)\s+(?:\(([^)]*)\)\s*)?([\w$]+)\s*\(([^)]*)\)[^{;]*\{(.*?)\n\}\s*(?=\n\s*\.|\Z)",
    re.DOTALL,
)
_STATEMENT = re.compile(r"\s*(?:(\.loc\b[^\n]*)|([{}])|([\w$]+):(?!:)|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+) )?(\S+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|\([^)]*\)|[^,\s]+")
_WORD = re.compile(r"[^\s,|{}()]+")
_DECLARED = re.compile(r"(?<![.\w])([%a-zA-Z_$][\w$]*)(?:<(\d+)>)?")


class UnsupportedPtx(NotImplementedError):
    """An instruction, modifier or operand that the emulator does not know. None is ever skipped."""


@dataclass(slots=True)
class Instruction:
    opcode: str  # with its modifiers: "ld.global.v4.b32"
    operands: list[list[str]]  # a vector has several names; a declared name contains "@"
    guard: str | None = None  # the predicate in `@p` or `@!p`
    negated: bool = False
    offset: int = 0  # the constant in an address, `[base+offset]`
    line: str = ""  # of the Python source: "kernels.py:41"
    text: str = ""


@dataclass
class Module:
    name: str = ""
    parameters: list[str] = field(default_factory=list)
    data: dict[str, bytes] = field(default_factory=dict)  # constant arrays and strings
    code: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # positions in `code`


def parse(ptx: str) -> Module:
    files = {number: PurePath(path).name for number, path in _FILE.findall(ptx)}
    ptx = re.sub(r"//[^\n]*", "", ptx.partition("\t.section")[0])  # debug sections come last
    module, functions = Module(), {}
    for name, size, items in _BYTES.findall(ptx):
        module.data[name] = bytes(map(int, items.replace(",", " ").split())).ljust(int(size), b"\0")
    for kind, result, name, parameters, body in _FUNCTION.findall(ptx):
        names = [each.split()[-1] for each in f"{result},{parameters}".split(",") if each.strip()]
        functions[name] = names, body
        if kind == "entry":
            module.name, module.parameters = name, names
    _Inliner(module, functions, files).expand(functions[module.name][1], {}, None, "")
    module.code.append(Instruction("ret", []))
    return module


class _Inliner:
    """Appends function bodies to a module, with registers and labels renamed to be unique."""

    def __init__(
        self, module: Module, functions: dict[str, tuple[list[str], str]], files: dict[str, str]
    ) -> None:
        self._module, self._functions, self._files = module, functions, files
        self._serial = itertools.count()

    def expand(self, body: str, bound: dict[str, str], end: str | None, line: str) -> None:
        """`bound` maps the function's parameters to the caller's names; `ret` goes to `end`."""
        scopes, instance = [bound], next(self._serial)

        def rename(word: str) -> str:
            for scope in reversed(scopes):
                if word in scope:
                    return scope[word]
            return f"{word}@{instance}" if word.startswith("$L") else word

        for location, brace, label, text in _STATEMENT.findall(body):
            if location:
                _, file, number, *_ = location.split()
                line = f"{self._files[file]}:{number}"
            elif brace == "{":
                scopes.append({})
            elif brace == "}":
                scopes.pop()
            elif label:
                self._module.labels[rename(label)] = len(self._module.code)
            elif text.startswith((".reg", ".param")):
                scopes[-1].update(self._declare(text))
            elif not text.startswith((".pragma", ".local")):  # any use of local memory is refused
                text = " ".join(text.split())
                negated, guard, opcode, rest = _INSTRUCTION.findall(text)[0]
                guard = rename(guard) if guard else None
                instruction = Instruction(opcode, [], guard, bool(negated), 0, line, text)
                for operand in _OPERAND.findall(rest):
                    if operand.startswith("["):
                        operand, _, offset = operand[1:-1].partition("+")
                        instruction.offset = int(offset.strip() or "0", 0)
                    instruction.operands.append([*map(rename, _WORD.findall(operand))])
                self._add(instruction, end)

    def _declare(self, declaration: str) -> dict[str, str]:
        """`%r<3>` declares %r0, %r1 and %r2."""
        serial = next(self._serial)
        return {
            f"{name}{suffix}": f"{name}{suffix}@{serial}"
            for name, count in _DECLARED.findall(declaration)
            for suffix in (range(int(count)) if count else [""])
        }

    def _add(self, instruction: Instruction, end: str | None) -> None:
        if instruction.opcode.startswith("call"):
            *results, (callee,), arguments = instruction.operands
            if callee == "__assertfail":
                instruction.opcode, instruction.operands = "assert", [arguments[:1]]
            elif callee in self._functions and instruction.guard is None:
                (parameters, body), after = self._functions[callee], f"end@{next(self._serial)}"
                passed = itertools.chain(*results, arguments)
                self.expand(
                    body, dict(zip(parameters, passed, strict=True)), after, instruction.line
                )
                self._module.labels[after] = len(self._module.code)
                return
        elif instruction.opcode == "ret" and end is not None:
            instruction.opcode, instruction.operands = "bra", [[end]]
        elif instruction.opcode.startswith("createpolicy"):  # a cache hint, and there is no cache
            instruction.opcode, instruction.operands = "mov.b64", [instruction.operands[0], ["0"]]
        elif instruction.opcode.startswith(("ld.param", "st.param")):
            if instruction.offset or ".v" in instruction.opcode:  # part of a structure
                raise UnsupportedPtx(instruction.text)
            instruction.opcode = "mov." + instruction.opcode.rpartition(".")[2]
        self._module.code.append(instruction)
