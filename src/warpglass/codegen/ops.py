"""Operations beyond Python's operators. They work on scalars and on vectors alike."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

from warpglass.codegen.builder import PURE, current
from warpglass.codegen.host import host
from warpglass.codegen.types import BOOL, S16, S32, U8, U32, U64, Type
from warpglass.codegen.value import Operand, Value, as_value, compute, constant, data, unify, vector

_FALSE = Value(BOOL, "false")


def _declared_call(name: str, returns: str, arguments: Sequence[Value]) -> str:
    types = ", ".join(argument.type.ir for argument in arguments)
    current().unit.declarations[name] = f"declare {returns} @{name}({types})"
    return f"call {returns} @{name}({', '.join(map(str, arguments))})"


def external(name: str, returns: Type, *arguments: Value) -> Value:
    """Call an LLVM intrinsic by its whole name."""
    return compute(returns, _declared_call(name, returns.ir, arguments))


def perform(name: str, *arguments: Value) -> None:
    """Call an LLVM intrinsic that returns nothing."""
    current().do(_declared_call(name, "void", arguments))


def intrinsic(name: str, *operands: Operand) -> Value:
    """An intrinsic whose operands and result share one type: `sqrt`, `floor`, `fshl`, `sadd.sat`..."""
    values = unify(*operands)
    type = values[0].type
    return compute(type, f"{_declared_call(f'llvm.{name}.{type.suffix}', type.ir, values)} {PURE}")


def select(condition: Value, chosen: Operand, other: Operand) -> Value:
    """At least one of the two choices must be a Value, to give the type."""
    a, b = unify(chosen, other)
    lanes = max(a.type.lanes, condition.type.lanes)
    return compute(a.type.times(lanes), f"select {condition}, {a.spread(lanes)}, {b.spread(lanes)}")


def minimum(a: Value, b: Operand) -> Value:
    """For floats, `b` when either is NaN."""
    return select(a < b, a, b) if a.type.is_float else intrinsic(f"{a.type.kind}min", a, b)


def maximum(a: Value, b: Operand) -> Value:
    """For floats, `b` when either is NaN."""
    return select(a > b, a, b) if a.type.is_float else intrinsic(f"{a.type.kind}max", a, b)


def clamp(value: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def absolute(value: Value) -> Value:
    if value.type.is_float:
        return intrinsic("fabs", value)
    return external(f"llvm.abs.{value.type.suffix}", value.type, value, _FALSE)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return intrinsic("fma", a, b, c)


def is_nan(value: Value) -> Value:
    return value.compare(value, "uno")


def popcount(value: Value) -> Value:
    if not _are_avx2_words(value):
        return intrinsic("ctpop", value)
    ones, pairs = constant(1, U8.times(32)), S16.times(16)  # LLVM adds up the bytes' counts in five steps, not two
    counts = [intrinsic("ctpop", part.view(U8)) for part in host_vectors(value)]
    halves = concatenate([external("llvm.x86.avx2.pmadd.ub.sw", pairs, own, ones) for own in counts])
    return dot_of_halves(halves.view(S32), constant(0x1_0001, S32)).view(value.type)


def leading_zeros(value: Value) -> Value:
    return external(f"llvm.ctlz.{value.type.suffix}", value.type, value, _FALSE)


def trailing_zeros(value: Value) -> Value:
    return external(f"llvm.cttz.{value.type.suffix}", value.type, value, _FALSE)


def reduce(operation: str, value: Value) -> Value:
    """All lanes of an integer vector combined by `add`, `and`, `or`, `xor`, `min` or `max`."""
    if value.type.lanes == 1:
        return value
    name = value.type.kind + operation if operation in ("min", "max") else operation
    return external(f"llvm.vector.reduce.{name}.{value.type.suffix}", value.type.element, value)


def any_lane(flags: Value) -> Value:
    return reduce("or", flags)


def all_lanes(flags: Value) -> Value:
    return reduce("and", flags)


def folded(value: Value) -> Value:
    """The bitwise or of the host's vectors that make it up, which a single instruction can test."""
    return functools.reduce(Value.__or__, host_vectors(value))


def is_zero(value: Value) -> Value:
    """In every lane."""
    return value == 0 if value.type.lanes == 1 else all_lanes(folded(value) == 0)


class _Mask(Value):
    """Remembers its flags, since AVX2 is slow both to pack and to unpack them."""

    __slots__ = ("flags",)

    def __init__(self, flags: Value) -> None:
        bits = flags.view(Type("u", flags.type.lanes))
        super().__init__(bits.type, bits.ref)
        self.flags = flags


def to_mask(flags: Value) -> Value:
    """A vector of BOOL as an integer with one bit a lane."""
    return _Mask(flags)


def merge_bits(mask: Value, new: Value, old: Value) -> Value:
    return old ^ ((old ^ new) & mask)


def from_mask(mask: Value) -> Value:
    """The bits of an integer as a vector of BOOL. On AVX2 this compiles far better than a bitcast."""
    if isinstance(mask, _Mask):
        return mask.flags
    bits = vector([1 << lane for lane in range(mask.type.bits)], mask.type)
    return (mask & bits) == bits


class _Joined(Value):
    """Remembers its halves. LLVM's time grows steeply with the depth of shuffles, on aarch64 most of all."""

    __slots__ = ("halves",)

    def __init__(self, low: Value, high: Value) -> None:
        whole = shuffle(low, range(2 * low.type.lanes), high)
        super().__init__(whole.type, whole.ref)
        self.halves = low, high


def shuffle(source: Value, indices: Sequence[int], second: Value | None = None) -> Value:
    """The lanes at constant `indices`; those of `second` are numbered after those of `source`."""
    lanes = source.type.lanes
    if second is not None and (max(indices) < lanes or min(indices) >= lanes):
        return shuffle(source if max(indices) < lanes else second, [index % lanes for index in indices])
    if second is None and list(indices) == list(range(lanes)):
        return source
    if second is None and isinstance(source, _Joined):
        return shuffle(source.halves[0], indices, source.halves[1])
    if lanes == 1:
        return concatenate([source if second is None or index == 0 else second for index in indices])
    if len(indices) == 1:
        return source.lane(indices[0])
    other = f"{source.type.ir} poison" if second is None else second
    return compute(source.type.times(len(indices)), f"shufflevector {source}, {other}, {vector(indices, U32)}")


def concatenate(parts: Sequence[Value]) -> Value:
    """Scalars, or a power of two of vectors of one type, as one vector."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].type.lanes == 1:
        result = Value(parts[0].type.times(len(parts)), "poison")
        for index, part in enumerate(parts):
            result = result.with_lane(index, part)
        return result
    return _Joined(concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :]))


def split(value: Value, lanes: int) -> list[Value]:
    """A vector in pieces of so many lanes."""
    return [shuffle(value, range(first, first + lanes)) for first in range(0, value.type.lanes, lanes)]


def host_vectors(value: Value, at_least: int = 1) -> list[Value]:
    return split(value, min(max(host().vector_bytes * 8 // value.type.bits, 1), value.type.lanes // at_least))


def _are_avx2_words(value: Value) -> bool:
    return host().has("avx2") and not host().has("avx512f") and value.type.bits == 32 and value.type.lanes % 8 == 0


def _zip_quads(first: Value, second: Value, unit_bits: int) -> list[Value]:
    """Interleave the low halves, and the high halves, of each 16 bytes: one instruction each on every host."""
    a, b, count = first.view(Type("u", unit_bits)), second.view(Type("u", unit_bits)), 128 // unit_bits
    lanes = a.type.lanes
    order = [row + index // 2 + index % 2 * lanes for row in range(0, lanes, count) for index in range(count)]
    return [shuffle(a, [index + half for index in order], b).view(first.type) for half in (0, count // 2)]


def transposed(rows: Sequence[Value], unit_bits: int) -> list[Value]:
    """Of the square that the rows have in each 16 bytes."""
    if len(rows) == 1:
        return list(rows)
    halves = zip(*(_zip_quads(a, b, unit_bits) for a, b in zip(rows[::2], rows[1::2], strict=True)), strict=True)
    return [row for half in halves for row in transposed(half, 2 * unit_bits)]


def interleave(parts: Sequence[Value]) -> Value:
    """Lane 0 of each part, then lane 1 of each, and so on. LLVM does best with two of the host's vectors at a time."""
    if len(parts) == 1 or parts[0].type.lanes == 1:
        return concatenate(parts)
    if len(parts) == 4 and _are_avx2_words(parts[0]):  # AVX2 is slow to move lanes between a vector's halves
        squares = [transposed(own, 32) for own in zip(*map(host_vectors, parts), strict=True)]
        return concatenate([split(row, 4)[half] for rows in squares for half in range(2) for row in rows])
    pairs, zipped = zip(*(host_vectors(interleave(parts[odd::2])) for odd in (0, 1)), strict=True), []
    for a, b in pairs:
        lanes = a.type.lanes
        order = [lane + side for lane in range(lanes) for side in (0, lanes)]
        zipped += [a, b] if lanes == 1 else [shuffle(a, order[:lanes], b), shuffle(a, order[lanes:], b)]
    return concatenate(zipped)


def deinterleave(value: Value, count: int) -> list[Value]:
    if count == 1:
        return [value]
    if count == 4 and _are_avx2_words(value) and value.type.lanes >= 32:
        quads = [split(square, 4) for square in split(value, 32)]
        squares = [transposed([concatenate(own[row::4]) for row in range(4)], 32) for own in quads]
        return [concatenate(part) for part in zip(*squares, strict=True)]
    vectors = host_vectors(value, at_least=2)
    pairs, lanes = list(zip(vectors[::2], vectors[1::2], strict=True)), vectors[0].type.lanes
    halves = (concatenate([shuffle(a, range(odd, 2 * lanes, 2), b) for a, b in pairs]) for odd in (0, 1))
    return [part for pair in zip(*(deinterleave(half, count // 2) for half in halves), strict=True) for part in pair]


def permute(table: Value, index: Value) -> Value:
    """In each lane, the lane of `table` that the low bits of `index` number. Both have 32-bit lanes."""
    lanes = host().vector_bytes // S32.size
    if not host().has("avx2") or index.type.lanes % lanes or table.type.lanes % (2 * lanes):
        return concatenate([table.lane(index.lane(n) & table.type.lanes - 1) for n in range(index.type.lanes)])

    def pick(parts: list[Value], own: Value) -> Value:
        if len(parts) == 1:
            return external("llvm.x86.avx2.permd", own.type, parts[0], own)
        if len(parts) == 2 and host().has("avx512f"):
            return external("llvm.x86.avx512.vpermi2var.d.512", own.type, parts[0], own, parts[1])
        half = len(parts) // 2
        return select(own & half * lanes == 0, pick(parts[:half], own), pick(parts[half:], own))

    return concatenate([pick(split(table.signed, lanes), own) for own in split(index.signed, lanes)]).view(table.type)


def _look_up_bytes(table: bytes, index: Value) -> Value:
    """A byte of 32 lanes at a time, among 16 rows at a time. AVX2's own gather takes several times as long.

    A shuffle gives zero for a negative index, so each 16 rows hold their difference from those before them.
    """
    a, b, c, d = host_vectors(index)
    halves = [external("llvm.x86.avx2.packusdw", S16.times(16), *pair) for pair in ((a, b), (c, d))]
    rows, planes = external("llvm.x86.avx2.packuswb", U8.times(32), *halves), []
    for plane in (table[byte :: S32.size] for byte in range(S32.size)):
        steps = [code ^ earlier for code, earlier in zip(plane, bytes(16) + plane, strict=False)]
        found = [
            external("llvm.x86.avx2.pshuf.b", rows.type, vector(steps[first : first + 16] * 2, U8), rows - first)
            for first in range(0, len(plane), 16)
        ]
        planes.append(functools.reduce(Value.__xor__, found))
    return concatenate([words.view(S32) for words in transposed(planes, 8)])


def lookup(table: Sequence[int], index: Value) -> Value:
    """A row of a small constant table in each lane, as S32. Any index is safe, since only its low bits count."""
    rows = max(1 << (len(table) - 1).bit_length(), 32)
    content = struct.pack(f"{len(table)}i", *table).ljust(rows * S32.size, b"\0")
    if _are_avx2_words(index) and index.type.lanes % 32 == 0:
        return concatenate([_look_up_bytes(content, part & rows - 1) for part in split(index, 32)])
    start = data(content)
    if host().has("avx512f") and index.type.lanes % 16 == 0:
        return permute(start.load(S32.times(rows)), index)
    result, pointers = S32.times(index.type.lanes), start + (index & rows - 1) * S32.size
    gather = f"llvm.masked.gather.{result.suffix}.{pointers.type.suffix}"
    return external(gather, result, pointers, constant(S32.size, U32), constant(1, BOOL.times(result.lanes)), index & 0)


def dot_of_halves(a: Value, b: Value) -> Value:
    """In each 32-bit lane, the product of the low halves plus that of the high halves, all signed."""
    a, b = unify(a.signed, b.signed)
    name, lanes = ("avx512.pmaddw.d.512", 16) if host().has("avx512bw") else ("avx2.pmadd.wd", 8)
    if not host().has("avx2") or a.type.lanes % lanes:
        return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)
    pairs = zip(split(a, lanes), split(b, lanes), strict=True)
    return concatenate([external(f"llvm.x86.{name}", x.type, x.view(S16), y.view(S16)) for x, y in pairs])


def copy_bytes(destination: Value, source: Value, size: Value | int) -> None:
    """The two ranges may overlap."""
    perform("llvm.memmove.p0.p0.i64", destination, source, as_value(size, U64).to(U64), _FALSE)


def zero_bytes(destination: Value, size: Value | int) -> None:
    perform("llvm.memset.p0.i64", destination, constant(0, U8), as_value(size, U64).to(U64), _FALSE)


def prefetch(pointer: Value) -> None:
    """Any address will do."""
    perform("llvm.prefetch.p0", pointer, *(constant(number, U32) for number in (0, 3, 1)))


def fence(order: str) -> None:
    """Order this host thread's accesses: `acquire`, `release`, `acq_rel` or `seq_cst`."""
    current().do(f"fence {order}")


def fetch_add(pointer: Value, amount: Value) -> Value:
    return compute(amount.type, f"atomicrmw add {pointer}, {amount} monotonic, align {amount.type.size}")


def compare_exchange(pointer: Value, expected: Value, desired: Value) -> Value:
    """What memory held; it now holds `desired` if that was `expected`."""
    pair = current().compute(f"cmpxchg {pointer}, {expected}, {desired} acq_rel acquire, align {expected.type.size}")
    return compute(expected.type, f"extractvalue {{{expected.type.ir}, i1}} {pair}, 0")
