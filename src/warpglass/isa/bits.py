"""Logic, shifts, counting and finding bits, bit fields, and byte permutes."""

from __future__ import annotations

from collections.abc import Sequence

from warpglass.codegen import ops
from warpglass.codegen.flow import Variable, loop
from warpglass.codegen.ops import intrinsic, maximum, minimum, popcount, select
from warpglass.codegen.types import S32, U8, U32, Type
from warpglass.codegen.value import Value, constant
from warpglass.errors import LoadError
from warpglass.isa.integer import INTEGERS, WORDS, operation
from warpglass.isa.machine import LANES, Machine
from warpglass.isa.registry import Form, Unit, instruction, lanewise

BITS = "b16 b32 b64"
BITWISE = {"and": Value.__and__, "or": Value.__or__, "xor": Value.__xor__}


@operation("and|or|xor.<type>", 2, type=BITS)
def bitwise(f: Form, a: Value, b: Value) -> Value:
    return BITWISE[f.mnemonic](a, b)


@instruction("and|or|xor.pred", "d=pred, a:pred, b:pred", Unit.INTEGER)
def bitwise_predicates(m: Machine, f: Form) -> None:
    m.set_mask("d", bitwise(f, m.get_mask("a"), m.get_mask("b")))


@operation("not.<type>", 1, type=BITS)
def not_(f: Form, a: Value) -> Value:
    return ~a


@instruction("not.pred", "d=pred, a:pred", Unit.INTEGER)
def not_predicate(m: Machine, f: Form) -> None:
    m.set_mask("d", ~m.get_mask("a"))


@operation("cnot.<type>", 1, type=BITS)
def cnot(f: Form, a: Value) -> Value:
    return (a == 0).to(a.type)


def _looked_up(table: int, inputs: Sequence[Value]) -> Value:
    """The function with this truth table, split on its first input. LLVM folds the constant halves away."""
    if not inputs:
        return constant(-table, U32)
    size = 1 << len(inputs) - 1
    without, with_first = table % (1 << size), table >> size
    return _looked_up(without, inputs[1:]) ^ inputs[0] & _looked_up(without ^ with_first, inputs[1:])


@instruction("lop3.b32", "d=b32, a:b32, b:b32, c:b32, #table", Unit.INTEGER, since="sm_50")
@instruction(
    "lop3.<op>.b32", "d=b32|p=pred, a:b32, b:b32, c:b32, #table, q:pred", Unit.INTEGER, since="sm_70", op="and or"
)
def lop3(m: Machine, f: Form) -> None:
    table = m.constant("table")
    if not 0 <= table <= 0xFF:
        raise LoadError(f"the look-up table of lop3 is {table}; give a number from 0 to 255")
    result = _looked_up(table, [m.get(name) for name in "abc"])
    if f.get("op"):
        m.set_mask("p", BITWISE[f.op](ops.to_mask(result != 0), m.get_mask("q")))
    m.set("d", result)


def shift_left(a: Value, count: Value) -> Value:
    """By any U32 count, as PTX defines it: one of the width or more gives zero."""
    count = _in_width_of(a, count)
    return select(count < a.type.bits, a << count, 0)


def shift_right(a: Value, count: Value) -> Value:
    count = _in_width_of(a, count)
    return a >> minimum(count, a.type.bits - 1) if a.type.is_signed else select(count < a.type.bits, a >> count, 0)


def _in_width_of(a: Value, count: Value) -> Value:
    return (minimum(count, a.type.bits) if a.type.bits < count.type.bits else count).to(a.type.unsigned)


@lanewise("shl.<type>", "d=type, a:type, b:u32", Unit.INTEGER, type=BITS)
@lanewise("shr.<type>", "d=type, a:type, b:u32", Unit.INTEGER, type=f"{BITS} {INTEGERS}")
def shift(f: Form, a: Value, b: Value) -> Value:
    return shift_left(a, b) if f.mnemonic == "shl" else shift_right(a, b)


@operation("shf.<direction>.<mode>.<type>", 3, since="sm_32", direction="l r", mode="clamp wrap", type="b32")
def shf(f: Form, low: Value, high: Value, count: Value) -> Value:
    wrapped = intrinsic(f"fsh{f.direction}", high, low, count)
    return wrapped if f.mode == "wrap" else select(count < 32, wrapped, low if f.direction == "l" else high)


_LONG_BITS = "b32 b64"
_LONG_INTEGERS = "u32 u64 s32 s64"
_NOT_FOUND = -1

# What each mode of prmt does for the selectors 0 to 3, as selectors of the default mode.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@lanewise("popc.<type>", "d=u32, a:type", Unit.INTEGER, type=_LONG_BITS)
def popc(f: Form, a: Value) -> Value:
    return popcount(a).to(U32)


@lanewise("clz.<type>", "d=u32, a:type", Unit.INTEGER, type=_LONG_BITS)
def clz(f: Form, a: Value) -> Value:
    return ops.leading_zeros(a).to(U32)


@operation("brev.<type>", 1, type=_LONG_BITS)
def brev(f: Form, a: Value) -> Value:
    return intrinsic("bitreverse", a)


@lanewise("bfind.shiftamt?.<type>", "d=u32, a:type", Unit.INTEGER, type=_LONG_INTEGERS)
def bfind(f: Form, a: Value) -> Value:
    zeros = ops.leading_zeros(select(a < 0, ~a, a) if a.type.is_signed else a).to(U32)
    return select(zeros == a.type.bits, _NOT_FOUND, zeros) if f.shiftamt else a.type.bits - 1 - zeros


@lanewise("fns.b32", "d=b32, mask:b32, base:u32, offset:s32", Unit.INTEGER, since="sm_30")
def fns(f: Form, mask: Value, base: Value, offset: Value) -> Value:
    """A search downward is one upward in the reversed mask. It halves the range five times."""
    downward = offset < 0
    ahead = shift_right(select(downward, intrinsic("bitreverse", mask), mask), select(downward, 31 - base, base))
    ahead = select(offset == 0, ahead & 1, ahead)
    wanted, distance = maximum(ops.absolute(offset).unsigned, 1), constant(0, base.type)
    for step in (16, 8, 4, 2, 1):
        distance = select(popcount(ahead & _ones(distance + step, U32)) < wanted, distance + step, distance)
    return select(popcount(ahead) < wanted, _NOT_FOUND, select(downward, base - distance, base + distance))


@operation("clmad.<half>.<type>", 3, since="sm_80", half="lo hi", type="u64")
def clmad(f: Form, a: Value, b: Value, c: Value) -> Value:
    """A product and sum without carries, as of polynomials over GF(2)."""
    total = Variable(c.spread(LANES))
    with loop(constant(a.type.bits, a.type.element)) as bit:
        part = b << bit if f.half == "lo" else b >> 1 >> 63 - bit
        total.set(total.get() ^ part & -(a >> bit & 1))
    return total.get()


def _ones(count: Value, type: Type) -> Value:
    return ~shift_left(constant(-1, type.unsigned.times(count.type.lanes)), count)


def _extended(a: Value, length: Value) -> Value:
    """The low `length` bits of `a`, extended as its type says."""
    if not a.type.is_signed:
        return a & _ones(length, a.type)
    spare = a.type.bits - minimum(length, a.type.bits)
    return shift_right(shift_left(a, spare), spare)


def _field_bound(a: Value, bound: Value) -> Value:
    """The manual takes positions and lengths modulo 256. The hardware does so only for 32-bit operands."""
    return bound & 0xFF if a.type.bits == 32 else bound


@lanewise("bfe.<type>", "d=type, a:type, b:u32, c:u32", Unit.INTEGER, type=_LONG_INTEGERS)
def bfe(f: Form, a: Value, position: Value, length: Value) -> Value:
    return _extended(shift_right(a, _field_bound(a, position)), _field_bound(a, length))


@lanewise("bfi.<type>", "f=type, a:type, b:type, c:u32, d:u32", Unit.INTEGER, type=_LONG_BITS)
def bfi(f: Form, a: Value, b: Value, position: Value, length: Value) -> Value:
    position = _field_bound(a, position)
    replaced = shift_left(_ones(_field_bound(a, length), a.type), position)
    return shift_left(a, position) & replaced | b & ~replaced


def _wrapped(f: Form, count: Value) -> Value:
    return count & 31 if f.mode == "wrap" else count


@lanewise("szext.<mode>.<type>", "d=type, a:type, b:u32", Unit.INTEGER, since="sm_70", mode="clamp wrap", type=WORDS)
def szext(f: Form, a: Value, length: Value) -> Value:
    return _extended(a, _wrapped(f, length))


@operation("bmsk.<mode>.<type>", 2, since="sm_70", mode="clamp wrap", type="b32")
def bmsk(f: Form, position: Value, length: Value) -> Value:
    return shift_left(_ones(_wrapped(f, length), U32), _wrapped(f, position))


def _permute_by_constant(a: Value, b: Value, selector: int) -> Value:
    nibbles = [selector >> 4 * n & 0xF for n in range(4)]
    indices = [(nibble & 4) * LANES + 4 * lane + (nibble & 3) for lane in range(LANES) for nibble in nibbles]
    picked = ops.shuffle(a.view(U8), indices, b.view(U8))
    replicated = sum(0xFF << 8 * n for n, nibble in enumerate(nibbles) if nibble & 8)
    return picked.view(U32) & ~replicated | (picked.signed >> 7).view(U32) & replicated


def _permute(a: Value, b: Value, selector: Value) -> Value:
    result = constant(0, a.type)
    for n in range(4):
        nibble = selector >> 4 * n
        at_top = select(nibble & 4 == 0, a, b) << (~nibble & 3) * 8
        result |= select(nibble & 8 == 0, at_top, at_top.view(S32) >> 31) >> 24 << 8 * n
    return result


@instruction("prmt.b32.<mode>?", "d=b32, a:b32, b:b32, c:b32^", Unit.INTEGER, mode=" ".join(_PERMUTE_MODES))
def prmt(m: Machine, f: Form) -> None:
    a, b, known = m.get("a"), m.get("b"), m.known("c")
    if known is not None:
        m.set("d", _permute_by_constant(a, b, _PERMUTE_MODES[f.mode][known & 3] if f.mode else known))
        return
    selector = m.get("c")
    if f.mode:
        first, *others = _PERMUTE_MODES[f.mode]
        choice, selector = selector & 3, constant(first, selector.type)
        for number, other in enumerate(others, 1):
            selector = select(choice == number, other, selector)
    m.set("d", _permute(a, b, selector))
