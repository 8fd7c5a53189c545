"""Atomics and reductions in memory. Lanes take their turns in order."""

from __future__ import annotations

from functools import partial

from warpglass.codegen import ops
from warpglass.codegen.floats import FORMATS, canonical, flush, narrow, widen
from warpglass.codegen.flow import Variable, each_bit, loop, region, scratch, spill, when
from warpglass.codegen.ops import is_nan, maximum, minimum, select
from warpglass.codegen.types import BOOL, PTR, U16, U64
from warpglass.codegen.value import Value, constant, vector
from warpglass.isa.bits import BITWISE
from warpglass.isa.float_operands import ordered
from warpglass.isa.machine import LANES, Access, Address, Machine
from warpglass.isa.memory import NEEDS, POLICY, SCOPES, SHARED_SPACES, vector_bytes, vector_length
from warpglass.isa.move import is_in_space
from warpglass.isa.registry import Form, Unit, instruction
from warpglass.isa.signature import value_type

_HALVES = ("f16", "bf16", "f16x2", "bf16x2")
_WIDEST = 16  # bytes that the host can compare and swap at once
_BEYOND_SUBNORMALS = 2.0**-100  # no subnormal term changes a sum of this size
TYPES_BY_OPERATION = {
    **dict.fromkeys(["and", "or", "xor"], ("b32", "b64")),
    **dict.fromkeys(["min", "max"], ("u32", "s32", "u64", "s64")),
    **dict.fromkeys(["inc", "dec"], ("u32",)),
    "add": ("u32", "s32", "u64", "f32", "f64", *_HALVES),
    "exch": ("b32", "b64", "b128"),
    "cas": ("b16", "b32", "b64", "b128"),
}


def combine(operation: str, type: str, old: Value, operand: Value, is_global: Value | bool = False) -> Value:
    """What a reduction leaves in memory, for scalars or vectors of `value_type(type)`.

    The adder for global memory flushes f32 subnormals, and passes an f64 NaN on unchanged.
    """
    if type in _HALVES:
        return _combine_halves(operation, type.removesuffix("x2"), old.view(U16), operand.view(U16)).view(old.type)
    in_global = is_global if isinstance(is_global, Value) else constant(is_global, BOOL)
    if type == "f32":
        total = Variable(old + operand)
        with when(~ops.all_lanes(ops.absolute(total.get()) >= _BEYOND_SUBNORMALS), likely=False):
            total.set(canonical(select(in_global, flush(flush(old) + flush(operand)), total.get())))
        return total.get()
    if type == "f64":
        return select(in_global & is_nan(operand), operand, select(in_global & is_nan(old), old, old + operand))
    if operation == "inc":
        return select(old >= operand, 0, old + 1)
    if operation == "dec":
        return select((old == 0) | (old > operand), operand, old - 1)
    if operation == "exch":
        return operand
    return (BITWISE | {"add": Value.__add__, "min": minimum, "max": maximum})[operation](old, operand)


def _combine_halves(operation: str, format: str, old: Value, operand: Value) -> Value:
    a, b = widen(old, format), widen(operand, format)
    if operation == "add":  # f32 has more than twice the bits, so rounding twice does no harm
        return narrow(a + b, format)
    first, second = ordered(old), ordered(operand)
    chosen = select(is_nan(a) | (~is_nan(b) & (second < first if operation == "min" else second > first)), operand, old)
    return select(is_nan(a) & is_nan(b), FORMATS[format].nan, chosen)


def _is_valid(f: Form) -> bool:
    is_half, is_flat = f.type in _HALVES, f.space in ("", "global")
    is_flush_stated = bool(f.noftz) == is_half or f.type == "f32"
    if not is_flush_stated or ("L2::cache_hint" in f and (not is_flat or f.operation == "cas")):
        return False
    if not f.vec:
        return f.type in TYPES_BY_OPERATION[f.operation]
    operations = ("add", "min", "max") if is_half else ("add",) * (f.type == "f32")
    return is_flat and f.operation in operations and vector_bytes(f) <= 16


_atomic = partial(
    instruction,
    unit=Unit.MEMORY,
    since=lambda f: "sm_90" if f.vec or f.type in ("bf16", "bf16x2", "b128") or (f.noftz and f.type == "f32") else "",
    needs=NEEDS | {"f16": "sm_70", "b16": "sm_70", "f16x2": "sm_60", "f64": "sm_60"},
    valid=_is_valid,
    scope=SCOPES,
    space=f"global {SHARED_SPACES}",
    vec="v2 v4 v8",
    type=f"b16 b32 b64 b128 u32 u64 s32 s64 f32 f64 {' '.join(_HALVES)}",
)
_MODIFIERS = "<order>?.<scope>?.<space>?.<operation>.noftz?.L2::cache_hint?.<vec>?.<type>"
_REDUCTIONS = "and or xor add inc dec min max"


@_atomic(
    f"atom.{_MODIFIERS}",
    f"d=type*vec, [a], b:type*vec, c:type if cas, {POLICY}",
    polls="memory",
    order="relaxed acquire release acq_rel",
    operation=f"{_REDUCTIONS} exch cas",
)
@_atomic(f"red.{_MODIFIERS}", f"[a], b:type*vec, {POLICY}", order="relaxed release", operation=_REDUCTIONS)
def atomic(m: Machine, f: Form) -> None:
    update(m, f, Access.of(f.space, f.order or "relaxed", f.scope or "gpu"), m.address("a"))


def update(m: Machine, f: Form, access: Access, address: Address) -> None:
    """Each element of a vector is atomic by itself. The host's atomics are slow, so one serves as many as it can."""
    element, count = value_type(f.type), vector_length(f)
    size, is_flat = element.size * count, access.space in ("global", "generic")
    pointers = m.pointers(access, address, size, write=True)
    operands = [spill(ops.interleave(m.get_all(name))) for name in ("b", "c") if m.has(name)]
    results = scratch(LANES * size)

    def applied(old: Value, lane: Value) -> Value:
        (results + lane * size).store(old)
        operand, *new = ((each + lane * size).load(old.type) for each in operands)
        if f.operation == "cas":
            return select(old == operand, new[0], old)
        is_global: Value | bool = access.space == "global" and "noftz" not in f
        if access.space == "generic" and "noftz" not in f:
            is_global = is_in_space(m, m.lane_address("a", lane), "global")
        return combine(f.operation, f.type, old, operand, is_global)

    def in_turn(old: Value) -> Value:
        value = Variable(old)
        with each_bit(m.mask) as lane:
            value.set(applied(value.get(), lane))
        return value.get()

    with region() as done:
        if is_flat:
            leader, every = pointers.load(U64, ops.trailing_zeros(m.mask)), pointers.load(U64.times(LANES))
            with when(ops.to_mask(every == leader) == m.mask):
                m.atomic(access, leader.to(PTR), element.times(count), in_turn)
                done.leave()
            if size < _WIDEST:
                misfits = every - vector(range(0, LANES * size, size), U64) ^ leader | leader % _WIDEST
                with when(ops.is_zero(misfits)):
                    with loop(LANES, step=_WIDEST // size) as lane:
                        piece = element.times(_WIDEST // element.size)
                        m.atomic(access, pointers.load(PTR, lane), piece, lambda old: applied(old, lane))
                    done.leave()
            for index in range(LANES):  # the host waits for each atomic, but for all of these at once
                ops.prefetch(pointers.load(PTR, index))
        with each_bit(m.mask) as lane:
            m.atomic(access, pointers.load(PTR, lane), element.times(count), lambda old: applied(old, lane))
    if m.has("d"):
        m.set_all("d", ops.deinterleave(results.load(element.times(LANES * count)), count))
