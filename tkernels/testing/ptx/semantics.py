"""The C code for each form of instruction: the body of a function over the lanes of a warp.

A register is 64 bits a lane, and whoever reads it keeps the low bits that its type has. In the
tables, `a` to `d` are a lane's inputs as values of the instruction's type, and `N` is its width.
Every modifier must be consumed, so one that is not understood refuses the instruction.
"""

import enum
import functools
import re
from typing import NamedTuple

from tkernels.testing.ptx.parse import UnsupportedPtx

_TYPE = re.compile(r"[bsu](8|16|32|64)|f64|(f32|bf16|f16|s16|u16)(x2)?|pred")
_ROUNDING = {"rn": None, "rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_TO_WHOLE = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_COMPARISONS = {  # those ending in "u" are also true if an input is NaN
    "eq": "a == b", "ne": "a < b || a > b", "equ": "!(a < b || a > b)", "neu": "a != b",
    "lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b",
    "ltu": "!(a >= b)", "leu": "!(a > b)", "gtu": "!(a <= b)", "geu": "!(a < b)",
    "num": "a == a && b == b", "nan": "a != a || b != b",
}  # fmt: skip
_CLASSES = {
    "finite": "isfinite(a)", "infinite": "isinf(a)", "number": "a == a", "notanumber": "a != a",
}  # fmt: skip
_INTEGER = {
    "add": "(u64)a + b", "sub": "(u64)a - b", "neg": "-(u64)a", "abs": "a < 0 ? -(u64)a : a",
    "mul.lo": "(u64)a * b", "mad.lo": "(u64)a * b + c", "mul.hi": "(WIDE)a * b >> N",
    "mul.wide": "(WIDE)a * b", "mad.wide": "(u64)((WIDE)a * b) + r3[l]",
    # The manual leaves division by zero unspecified.
    "div": "b ? (WIDE)a / b : -1", "rem": "b ? (WIDE)a % b : -1",
    "min": "MIN(a, b)", "min.relu": "MAX(MIN(a, b), 0)",
    "max": "MAX(a, b)", "max.relu": "MAX(MAX(a, b), 0)",
    "and": "a & b", "or": "a | b", "xor": "a ^ b", "not": "~a",
    # A shift's count is 32 bits wide, whatever is shifted.
    "shl": "(u32)r2[l] < N ? (u64)a << (u32)r2[l] : 0",
    "shr": "(u32)r2[l] < N ? a >> (u32)r2[l] : a < 0 ? -1 : 0",
    "shf.l.wrap": "((u64)b << 32 | a) << (c & 31) >> 32",
    "shf.r.wrap": "((u64)b << 32 | a) >> (c & 31)",
    "shf.l.clamp": "((u64)b << 32 | a) << MIN(c, 32) >> 32",
    "shf.r.clamp": "((u64)b << 32 | a) >> MIN(c, 32)",
    "popc": "__builtin_popcountll(a)", "clz": "a ? __builtin_clzll(a) - (64 - N) : N",
    "prmt": "permute_bytes(a, b, c)", "bfe": "extract_bits(a, (u8)b, (u8)c, N, SIGNED)",
    "bfi": "(u8)c >= N ? b : b ^ ((b ^ (u64)a << (u8)c) & ones((u8)d) << (u8)c)",
}  # fmt: skip
_FLOAT = {
    "add": "a + b", "sub": "a - b", "mul": "a * b", "fma": "FMA(a, b, c)", "div": "a / b",
    "rcp": "1 / a", "sqrt": "sqrt(a)", "neg": "-a", "abs": "fabs(a)",
    "min": "FMIN(a, b)", "min.NaN": "a != a || b != b ? NAN : FMIN(a, b)",
    "max": "FMAX(a, b)", "max.NaN": "a != a || b != b ? NAN : FMAX(a, b)",
    # A GPU's approximations are not published, so accurate functions stand in for them.
    "div.full": "a / b", "div.approx": "a / b", "rcp.approx": "1 / a", "sqrt.approx": "sqrt(a)",
    "rsqrt.approx": "1 / sqrt(a)", "ex2.approx": "exp2(a)", "lg2.approx": "log2(a)",
    "sin.approx": "sin(a)", "cos.approx": "cos(a)", "tanh.approx": "tanh(a)",
}  # fmt: skip
_SHUFFLES = {"bfly": "l ^ b", "up": "l - b", "down": "l + b", "idx": "(l & group) | (b & ~group)"}
_VOTES = {"ballot": "x", "any": "x != 0", "all": "x == ALL", "uni": "x == 0 || x == ALL"}


class Scheduling(enum.IntEnum):
    """What the scheduler must know of an instruction."""

    PLAIN = 0
    BRANCH = 1
    EXIT = 2
    BARRIER = 3
    COLLECTIVE = 4  # needs the whole warp
    MASKED_COLLECTIVE = 5  # likewise, and its last operand must name the whole warp
    GIVES_WAY = 6  # an atomic or a volatile load, before which another warp may get a turn
    ASSERT = 7


class Wait(enum.IntEnum):
    """An instruction's part in a chain of dependent loads and barriers."""

    NONE = 0
    ROUND_TRIP = 1  # its result comes from global memory
    FENCE = 2  # what follows it cannot start before what precedes it


class Form(NamedTuple):
    body: str | None  # None for control flow, which is the scheduler's
    n_outputs: int = 0
    kind: Scheduling = Scheduling.PLAIN
    wait: Wait = Wait.NONE


class _Opcode:
    """Such as "ld.global.v4.b32". `shape` has the number of registers in each operand."""

    def __init__(self, text: str, shape: tuple[int, ...]) -> None:
        self.name, *words = text.split(".")
        self.types = [word for word in words if _TYPE.fullmatch(word)]
        self.modifiers = [word for word in words if word not in self.types]
        self.shape = shape

    def take(self, *choices: str) -> str:
        """Consume any of these modifiers, and return the first; "" if there is none."""
        found = [word for word in self.modifiers if word in choices]
        self.modifiers = [word for word in self.modifiers if word not in choices]
        return found[0] if found else ""


@functools.cache
def translate(opcode: str, shape: tuple[int, ...]) -> Form:
    op = _Opcode(opcode, shape)
    try:
        form = _form(op)
    except LookupError:  # from one of the tables, or a missing type
        raise UnsupportedPtx(opcode) from None
    if op.modifiers:
        raise UnsupportedPtx(opcode)
    return form


def _form(op: _Opcode) -> Form:
    match op.name:
        case "bra":
            op.take("uni")
            return Form(None, kind=Scheduling.BRANCH, wait=Wait.FENCE)
        case "ret" | "exit":
            return Form(None, kind=Scheduling.EXIT)
        case "assert" | "trap":
            return Form(None, kind=Scheduling.ASSERT)
        case "bar" | "barrier" if op.take("sync") and op.shape == (1,):
            op.take("cta", "aligned")
            if op.take("warp"):
                return Form("", kind=Scheduling.MASKED_COLLECTIVE, wait=Wait.FENCE)
            return Form(None, kind=Scheduling.BARRIER)
        case "ld" | "st" | "atom" | "red":
            return _memory(op)
        case "shfl" | "vote" | "redux" if op.take("sync"):
            return Form(_collective(op), op.shape[0], Scheduling.MASKED_COLLECTIVE)
        case "ldmatrix" | "stmatrix" if op.take("sync"):
            return _matrix_access(op)
    rounding = _ROUNDING.get(op.take(*_ROUNDING))
    body = f"LANEWISE({_lanewise(op)})"
    if rounding:
        if "f16" in op.types[0]:
            raise KeyError(rounding)
        body = f"fesetround({rounding}); {body} fesetround(FE_TONEAREST);"
    registers = "".join(f"u64 *r{k} = R({k}); " for k in range(sum(op.shape)))
    return Form(registers + body, op.shape[0])


def _width(type_: str) -> int:
    """A type's width in bits. It is that of one element, if the type is a packed pair."""
    return 1 if type_ == "pred" else int(re.findall(r"\d+", type_)[0])


def _c_integer(type_: str) -> str:
    return f"{'s' if type_[0] == 's' else 'u'}{max(_width(type_), 8)}"


def _value(type_: str, bits: str, flush: object = False) -> str:
    if "f" in type_:
        return f"ftz(f32({bits}))" if flush and type_ == "f32" else f"{type_}({bits})"
    return f"({bits} & 1)" if type_ == "pred" else f"({_c_integer(type_)})({bits})"


def _bits(type_: str, value: str, flush: object = False) -> str:
    if "f" in type_:
        return f"to_f32(ftz({value}))" if flush and type_ == "f32" else f"to_{type_}({value})"
    return _value(type_, f"({value})")


def _formula(name: str, type_: str) -> str:
    if "f" in type_:
        return _FLOAT[name].replace("FMA(", "fmaf(" if type_ == "f32" else "fma(")
    signed, width = type_[0] == "s", _width(type_)
    wide = f"{'' if signed else 'unsigned '}{'__int128' if width == 64 else 'long long'}"
    words = {"N": str(width), "WIDE": wide, "SIGNED": str(int(signed))}
    return re.sub(r"\b(N|WIDE|SIGNED)\b", lambda word: words[word[0]], _INTEGER[name])


def _lanewise(op: _Opcode) -> str:
    """What lane `l` does, given the operands' registers r0, r1, ..."""
    type_, flush = op.types[-1].removesuffix("x2"), op.take("ftz")
    width, pairs = _width(type_), op.types[-1].endswith("x2")

    def inputs(half: int = 0) -> str:
        return "".join(
            f"__auto_type {name} = {_value(type_, f'r{k}[l] >> {half * width}', flush)}; "
            for name, k in zip("abcd", range(op.shape[0], sum(op.shape)), strict=False)
        )

    match op.name:
        case "cvta" if op.take("global"):
            op.take("to")
            return "r0[l] = r1[l]"
        case "mov" if not pairs:
            return _move(type_, op.shape)
        case "cvt":
            return _convert(op, flush)
        case "selp":
            return "u64 a = r1[l], b = r2[l]; r0[l] = r3[l] & 1 ? a : b"
        case "copysign":
            return f"r0[l] = (r1[l] & 1ull << {width - 1}) | (r2[l] & ones({width - 1}))"
        case "testp":
            return f"{inputs()} r0[l] = !!({_CLASSES[op.take(*_CLASSES)]})"
        case "setp" if op.shape == (1 + pairs, 1, 1):
            test = _COMPARISONS[op.take(*_COMPARISONS)]
            return " ".join(f"{{ {inputs(k)} r{k}[l] = {test}; }}" for k in range(1 + pairs))

    name, op.modifiers = ".".join([op.name, *op.modifiers]), []
    value = _formula(name, type_)
    if op.name in ("min", "max") and type_ == "f32" and len(op.shape) == 4:  # from sm_100 on
        value = f"(a = ({value}), b = c, {value})"
    n_inputs = len({*re.findall(r"\b[abcd]\b", value.replace("r2", "b").replace("r3", "c"))})
    if op.shape != (1,) * (1 + n_inputs) or len(op.types) > 1:
        raise KeyError(name)
    result = value if name.endswith(".wide") else _bits(type_, value, flush)
    if pairs:
        half = f"({result} & ones({width}))"
        return (
            f"u64 low; {{ {inputs(0)} low = {half}; }} {inputs(1)} r0[l] = low | {half} << {width}"
        )
    if type_ == "f64" and flush:  # these approximations fill only the upper word
        result += " >> 32 << 32"
    return f"{inputs()} r0[l] = {result}"


def _move(type_: str, shape: tuple[int, ...]) -> str:
    """A copy, or a vector packed into one register or unpacked from it, lowest part first."""
    parts = max(shape)
    width = _width(type_) // parts
    if shape[0] > 1:
        unpacked = "; ".join(f"r{k}[l] = x >> {k * width}" for k in range(parts))
        return f"u64 x = r{parts}[l]; {unpacked}"
    packed = " | ".join(f"(r{k + 1}[l] & ones({width})) << {k * width}" for k in range(parts))
    return f"r0[l] = {_value(type_ if type_[0] == 's' else 'u64', packed)}"


def _convert(op: _Opcode, flush: object) -> str:
    to, source = op.types[0], op.types[1]
    x = _value(source, "r1[l]", flush)
    if to.endswith("x2"):  # the first input goes to the upper half
        low, to = _value(source, "r2[l]", flush), to.removesuffix("x2")
        return f"r0[l] = {_bits(to, x)} << 16 | {_bits(to, low)}"
    if whole := op.take(*_TO_WHOLE):
        x = f"{_TO_WHOLE[whole]}({x})"
    if "f" in source and "f" not in to:  # saturates
        width = _width(to)
        magnitude = width - (to[0] == "s")
        lowest = f"-0x1p{magnitude}" if to[0] == "s" else "0"
        nan = f"1ull << {width - 1}" if source == "f64" or width == 64 else "0"
        inside = f"(u64)({_c_integer(to)})MAX(a, {lowest})"
        beyond = f"a >= 0x1p{magnitude} ? ones({magnitude})"
        return f"double a = {x}; r0[l] = a != a ? {nan} : {beyond} : {inside}"
    if "f" in to and op.take("sat"):
        x = f"({x} > 0 ? MIN({x}, 1) : 0)"
    return f"r0[l] = {_bits(to, x, flush)}"


def _memory(op: _Opcode) -> Form:
    spaces = {"global": "global", "shared": "shared", "shared::cta": "shared"}
    space, type_ = spaces[op.take(*spaces)], op.types[0]
    count, element = int((op.take("v2", "v4", "v8") or "v1")[1]), _c_integer(type_)
    if type_.endswith("x2"):
        raise KeyError(type_)
    # Memory is sequentially consistent here, so orderings, scopes and cache hints change nothing.
    is_volatile = op.take("volatile", "relaxed", "acquire", "release", "acq_rel")
    op.take("gpu", "cta", "sys", "nc", "ca", "cg", "cs", "wb", "wt")
    op.take("L1::evict_last", "L1::evict_first", "L2::cache_hint")
    each = f"EACH_LANE for (int k = 0; k < {count}; k++)"
    wait = Wait.ROUND_TRIP if space == "global" else Wait.NONE

    def access(how: str, data: str = "NULL") -> str:
        size = count * _width(type_) // 8
        return f"u8 *p[32]; ptx_{space}_access(w, i, lanes, {how}, {size}, p, {data});"

    if op.name == "ld":
        how, kind = (
            ("VOLATILE_LOAD", Scheduling.GIVES_WAY) if is_volatile else ("LOAD", Scheduling.PLAIN)
        )
        return Form(f"{access(how)} {each} R(k)[l] = (({element} *)p[l])[k];", count, kind, wait)
    if op.name == "st":
        gather = f"Vector data[32]; {each} (({element} *)data[l])[k] = R(1 + k)[l];"
        return Form(f"{gather} {access('STORE', 'data')}")

    n_outputs = count if op.name == "atom" else 0  # `red` returns nothing
    exchanges = {"exch": "b", "cas": f"a == b ? R({n_outputs + 2})[l] : a"}
    name = op.take("add", "min", "max", "and", "or", "xor", *exchanges)
    op.take("noftz")
    flush = space == "global"  # a float32 atomic there flushes subnormals
    body = (
        f"{access('ATOMIC')} {each} {{ {element} *at = ({element} *)p[l] + k, old = *at;"
        f" __auto_type a = {_value(type_, 'old', flush)};"
        f" __auto_type b = {_value(type_, f'R({n_outputs + 1} + k)[l]', flush)};"
        f" *at = {_bits(type_, exchanges.get(name) or _formula(name, type_), flush)};"
        f" {'R(k)[l] = old;' if n_outputs else ''} }}"
    )
    return Form(body, n_outputs, Scheduling.GIVES_WAY, wait)


def _collective(op: _Opcode) -> str:
    first_input, type_ = op.shape[0], op.types[0]
    if op.name == "shfl":  # the third input packs a group mask and the last lane in range
        mode = op.take(*_SHUFFLES)
        return (
            f"u64 x[32]; memcpy(x, R({first_input}), sizeof x); EVERY_LANE {{"
            f" int b = R({first_input + 1})[l] & 31, c = R({first_input + 2})[l];"
            f" int group = c >> 8 & 31, edge = (l & group) | (c & 31 & ~group);"
            f" int from = {_SHUFFLES[mode]}, inside = from {'>=' if mode == 'up' else '<='} edge;"
            f" R(0)[l] = x[inside ? from : l]; {'R(1)[l] = inside;' if first_input == 2 else ''} }}"
        )
    if op.name == "vote":
        result = _VOTES[op.take(*_VOTES)]
        return f"u32 x = 0; EVERY_LANE x |= (R(1)[l] & 1) << l; EVERY_LANE R(0)[l] = {result};"
    name = op.take("add", "min", "max", "and", "or", "xor") + (".NaN" if op.take("NaN") else "")
    return (
        f"__auto_type a = {_value(type_, 'R(1)[0]')}; EVERY_LANE if (l) {{"
        f" __auto_type b = {_value(type_, 'R(1)[l]')}; a = {_formula(name, type_)}; }}"
        f" EVERY_LANE R(0)[l] = {_bits(type_, 'a')};"
    )


def _matrix_access(op: _Opcode) -> Form:
    """8 x 8 matrices of 16-bit elements, which Triton also uses to change a tile's layout.

    Lane 8k + r holds the address of row r of matrix k, and every lane two elements of each matrix.
    """
    op.take("aligned", "shared", "shared::cta")
    counts = {("m8n8", "b16", f"x{n}"): n for n in (1, 2, 4)}
    n = counts[op.take("m8n8"), op.types[0], op.take("x1", "x2", "x4")]
    row, col = ("l % 4 * 2 + h", "l / 4") if op.take("trans") else ("l / 4", "l % 4 * 2 + h")
    each = f"EVERY_LANE for (int k = 0; k < {n}; k++) for (int h = 0; h < 2; h++)"
    access = f"u8 *p[32]; ptx_shared_access(w, i, ones({8 * n}),"
    if op.name == "ldmatrix":
        copy = f"((u16 *)&R(k)[l])[h] = ((u16 *)p[8 * k + {row}])[{col}];"
        return Form(f"{access} LOAD, 16, p, NULL); {each} {copy}", n, Scheduling.COLLECTIVE)
    copy = f"((u16 *)data[8 * k + {row}])[{col}] = R(1 + k)[l] >> 16 * h;"
    return Form(
        f"Vector data[32]; {each} {copy} {access} STORE, 16, p, data);", 0, Scheduling.COLLECTIVE
    )
