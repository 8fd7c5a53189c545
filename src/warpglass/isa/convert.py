"""cvt: between integers and floats, and to and from the Tensor Cores' tf32, FP8, FP6, FP4 and their scales."""

from __future__ import annotations

import math
from functools import partial

from warpglass.codegen import floats
from warpglass.codegen.floats import FORMATS, Format, canonical, flush_rounded, narrow, widen, widen_scale
from warpglass.codegen.ops import absolute, clamp, deinterleave, interleave, intrinsic, is_nan, maximum, minimum, select
from warpglass.codegen.rounded import add_to_odd, rounded
from warpglass.codegen.types import F32, F64, S32, U8, U16, U32, Type
from warpglass.codegen.value import Value
from warpglass.isa.float_operands import ROUNDINGS, element, flushed, is_half, limited, pack, quieted, unpack
from warpglass.isa.integer import limits
from warpglass.isa.machine import Machine
from warpglass.isa.registry import BLACKWELL, RUBIN, Form, Unit, instruction, lanewise
from warpglass.isa.signature import value_type

_INTEGERS = "u8 u16 u32 u64 s8 s16 s32 s64"
_FLOATS = "f16 bf16 f32 f64"
_ROUNDED = "cvt.<rnd>.ftz?.sat?.<result>.<source>"
_TO_INTEGRAL = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_FP8 = "e4m3x2 e5m2x2"


def _operands(f: Form) -> str:
    wider = "" if "bf16" in f else "~"
    return f"d=result{wider}, a:source{wider}"


def _since(f: Form) -> str:
    if "bf16" not in f:
        return ""
    return "sm_80" if f.source == "f32" or (f.result == "f32" and not f.ftz) else "sm_90"


def _is_valid(f: Form) -> bool:
    return not ("bf16" in f and "sat" in f) and ("ftz" not in f or "f32" in f)


_cvt = partial(lanewise, unit=Unit.CONVERT)
_general = partial(_cvt, operands=_operands, since=_since, valid=_is_valid, result=_FLOATS, source=_FLOATS)


def _limits(type: Type) -> tuple[int, int]:
    return limits(type.bits, type.is_signed)


def _may_saturate(f: Form) -> bool:
    (low, high), (least, greatest) = _limits(value_type(f.result)), _limits(value_type(f.source))
    return not f.sat or least < low or greatest > high


@lanewise(
    "cvt.sat?.<result>.<source>", _operands, Unit.INTEGER, valid=_may_saturate, result=_INTEGERS, source=_INTEGERS
)
def integer_to_integer(f: Form, a: Value) -> Value:
    result = value_type(f.result)
    if f.sat:
        (low, high), (least, greatest) = _limits(result), _limits(a.type)
        a = clamp(a, max(low, least), min(high, greatest))
    return a.to(result)


def _store(f: Form, numbers: Value, rounding: str) -> Value:
    """F32 or F64 numbers in the form's result type."""
    if f.result == "f64":
        return limited(f, numbers.to(F64))
    if f.result == "f32":
        single = narrow(numbers, "f32", rounding).view(F32)
        if f.ftz and f.source == "f64":
            single = flush_rounded(single, narrow(numbers + numbers, "f32", rounding).view(F32))
        return limited(f, single)
    return pack(limited(f, numbers), f.result, rounding)


@_general(_ROUNDED, rnd=ROUNDINGS, source=_INTEGERS)
def integer_to_float(f: Form, a: Value) -> Value:
    if a.type.bits < 32:
        return _store(f, a.to(S32).to(F32), f.rnd)
    if f.rnd == "rn" and not is_half(f.result):
        return limited(f, a.to(value_type(f.result)))
    if a.type.bits == 32:
        return _store(f, a.to(F64), f.rnd)
    high, low = (a >> 32).to(a.type.with_bits(32)).to(F64) * 2.0**32, a.to(U32).to(F64)
    return _store(f, rounded("add", f.rnd, high, low) if f.result == "f64" else add_to_odd(high, low), f.rnd)


@_general(_ROUNDED, rnd=" ".join(_TO_INTEGRAL), result=_INTEGERS)
def float_to_integer(f: Form, a: Value) -> Value:
    """It always saturates."""
    number, result = unpack(a, f.source, f.ftz), value_type(f.result)
    low, high = _limits(result)
    whole = maximum(number if f.rnd == "rzi" else intrinsic(_TO_INTEGRAL[f.rnd], number), low)
    integer = minimum(whole, high).to(S32) if result.bits < 32 else select(whole >= high + 1, high, whole.to(result))
    from_nan = 1 << result.bits - 1 if 64 in (number.type.bits, result.bits) else 0
    return select(is_nan(number), from_nan, integer).to(result)


@_general(_ROUNDED, valid=lambda f: _is_valid(f) and f.result == f.source, rnd=" ".join(_TO_INTEGRAL))
def round_to_integral(f: Form, a: Value) -> Value:
    return pack(limited(f, intrinsic(_TO_INTEGRAL[f.rnd], unpack(a, f.source, f.ftz))), f.result)


def _has_fitting_rounding(f: Form) -> bool:
    """A narrowing needs one. Elsewhere ptxas takes one only between bf16 and another type."""
    if FORMATS[f.result].sign < FORMATS[f.source].sign:
        return bool(f.rnd)
    return not f.rnd or ("bf16" in f and f.result != f.source)


def _shortened_nan(nan: Value, half: Format) -> Value:
    """An f64 NaN keeps its sign and the top of its payload."""
    bits = quieted(nan).unsigned
    sign, payload = bits >> F64.bits - U16.bits & half.sign, bits >> FORMATS["f64"].fraction_bits - half.fraction_bits
    return (sign | payload & half.nan).to(U16)


@_general(
    "cvt.<rnd>?.ftz?.sat?.<result>.<source>", valid=lambda f: _is_valid(f) and _has_fitting_rounding(f), rnd=ROUNDINGS
)
def float_to_float(f: Form, a: Value) -> Value:
    ftz = f.ftz and f.source in ("f32", "bf16") and f.result != "f16"  # the converter to f16 has no such mode
    number = unpack(a, f.source, ftz)
    if ftz or (f.source, f.result) == ("f16", "f32"):  # these pass through the f32 adder or multiplier
        number = canonical(number)
    result = _store(f, number, f.rnd or "rn")
    if f.source == "f64" and is_half(f.result) and not f.sat:
        return select(is_nan(number), _shortened_nan(number, FORMATS[f.result]), result)
    return result


def _with_positive_zeros(f: Form, codes: Value, type: str) -> Value:
    """Apply `.pzo` to converted elements."""
    format = FORMATS[element(type)]
    return select(codes == format.sign << format.padding, 0, codes) if "pzo" in f else codes


def _narrowed(f: Form, numbers: Value, type: str) -> Value:
    codes = pack(limited(f, numbers), type, f.get("rnd") or "rn", finite="satfinite" in f)
    return _with_positive_zeros(f, codes, type)


_CLAMPED = "cvt.<rnd>.relu?.satfinite?.pzo?.<result>.f32"


@_cvt(
    _CLAMPED,
    lambda f: "d=result~, a:f32~" if f.result == "f16" else "d=result, a:f32",
    valid=lambda f: f.relu or f.satfinite or f.pzo,
    needs={"relu": "sm_80", "bf16": "sm_80", "pzo": RUBIN},
    rnd="rn rz",
    result="f16 bf16",
)
@_cvt(
    _CLAMPED, "d=result, a:f32", since="sm_90", needs={"satfinite": "sm_100", "pzo": RUBIN}, rnd="rn rz", result="tf32"
)
def single(f: Form, a: Value) -> Value:
    return _narrowed(f, a, f.result)


@lanewise("cvt.rna.satfinite?.tf32.f32", "d=tf32, a:f32", Unit.INTEGER, since="sm_80")
def tf32_ties_away(f: Form, a: Value) -> Value:
    """The GPU does this in integer arithmetic, which cuts a NaN's payload instead of making it canonical."""
    step = 1 << FORMATS["tf32"].padding
    bits = select(absolute(a) < math.inf, a.unsigned + step // 2, a.unsigned) & -step
    return select(absolute(bits.view(a.type)) < math.inf, bits, bits - step) if f.satfinite else bits


@_cvt(_CLAMPED, "d=result~, a:f32, b:f32", since="sm_80", needs={"pzo": RUBIN}, rnd="rn rz", result="f16x2 bf16x2")
@_cvt("cvt.rn.satfinite.relu?.<result>.f32", "d=b16~, a:f32, b:f32", since="sm_89", result=_FP8)
def pair(f: Form, a: Value, b: Value) -> Value:
    high, low = (_narrowed(f, number, element(f.result)) for number in (a, b))
    both = high.type.with_bits(2 * high.type.bits)
    return high.to(both) << high.type.bits | low.to(both)


@_cvt("cvt.rn.satfinite.relu?.<result>.<source>", "d=b16~, a:source~", since="sm_89", result=_FP8, source="f16x2")
@_cvt("cvt.rn.relu?.<result>.<source>", "d=result~, a:b16~", since="sm_89", result="f16x2", source=_FP8)
def pair_to_pair(f: Form, a: Value) -> Value:
    return _narrowed(f, unpack(a, f.source), f.result)


@_cvt("cvt.pack.sat.<field>.s32", "d=u32, a:s32, b:s32", since="sm_72", field="u16 s16")
@_cvt("cvt.pack.sat.<field>.s32.b32", "d=u32, a:s32, b:s32, c:b32", since="sm_72", field="u8 s8")
@_cvt("cvt.pack.sat.<field>.s32.b32", "d=u32, a:s32, b:s32, c:b32", since="sm_75", field="u2 s2 u4 s4")
def pack_integers(f: Form, a: Value, b: Value, c: Value | None = None) -> Value:
    bits = int(f.field[1:])
    high, low = (clamp(integer, *limits(bits, f.field[0] == "s")).to(U32) & (1 << bits) - 1 for integer in (a, b))
    both = high << bits | low
    return both if c is None else c << 2 * bits | both


_BELOW_A_BYTE = "e2m1x2 e2m3x2 e3m2x2"
_NARROW = f"e4m3x2 e5m2x2 {_BELOW_A_BYTE}"
_SCALED = "scaled::n2::ue8m0"
_ONE_SCALE = "scaled::n1::ue8m0"
_SOURCES = f"a:source, b:f32 if f32, scale:b8~ if {_ONE_SCALE}, scales:b16 if {_SCALED}"
_FIXED_ONE = 64  # in s2f6


def _container(type: str) -> str:
    return "b8~" if type == "e2m1x2" else "b16~"


def _numbers(a: Value, b: Value | None, source: str) -> Value:
    """Two to a lane, the low one first."""
    return unpack(a, source) if b is None else interleave([b, a])


def _unscaled(m: Machine, f: Form) -> Value:
    """The sources, divided by any scales. In F64 the quotient is exact."""
    numbers = _numbers(m.get("a"), m.get("b") if m.has("b") else None, f.source)
    if m.has("scales"):
        return numbers.to(F64) / widen_scale(m.get("scales").view(U8)).to(F64)
    if not m.has("scale"):
        return numbers
    scale = widen_scale(m.get("scale")).to(F64)
    return flushed(numbers, f.source, ftz=True).to(F64) / interleave([scale, scale])


def _is_rubins(f: Form) -> bool:
    return f.rnd == "rz" or "pzo" in f or _ONE_SCALE in f


@instruction(
    f"cvt.<rnd>.satfinite.relu?.pzo?.{_ONE_SCALE}?.<result>.<source>",
    lambda f: f"d={_container(f.result)}, {_SOURCES}",
    Unit.CONVERT,
    since=lambda f: RUBIN if _is_rubins(f) else BLACKWELL,
    valid=lambda f: f.source == "bf16x2" or f.result in _BELOW_A_BYTE or _is_rubins(f),
    rnd="rn rz",
    result=_NARROW,
    source="f32 f16x2 bf16x2",
)
def to_narrow_pair(m: Machine, f: Form) -> None:
    numbers = _unscaled(m, f)
    codes = _with_positive_zeros(f, narrow(limited(f, numbers), element(f.result), f.rnd, finite=True), f.result)
    low, high = deinterleave(codes, 2)
    m.set("d", high << 4 | low if f.result == "e2m1x2" else codes.view(U16))


@instruction(
    f"cvt.<rnd>.satfinite?.{_ONE_SCALE}?.<result>.<source>",
    f"d=b16~, {_SOURCES}",
    Unit.CONVERT,
    since=RUBIN,
    valid=lambda f: f.rnd != "rp" or _ONE_SCALE not in f,
    rnd="rn rz rp",
    result="ue5m3x2",
    source="f32 f16x2 bf16x2",
)
def to_wide_scales(m: Machine, f: Form) -> None:
    numbers = _unscaled(m, f)
    if m.has("scale"):
        numbers = floats.redirect(numbers.to(F32), numbers - numbers.to(F32).to(F64), "ro")
    m.set("d", floats.narrow_ue5m3(numbers, f.rnd, finite="satfinite" in f).view(U16))


@instruction(
    f"cvt.<rnd>.satfinite.relu?.{_SCALED}?.<result>.<source>",
    f"d=b16~, {_SOURCES}",
    Unit.CONVERT,
    since=BLACKWELL,
    needs={"rz": RUBIN},
    rnd="rn rz",
    result="s2f6x2",
    source="f32 bf16x2",
)
def to_fixed_pair(m: Machine, f: Form) -> None:
    units = limited(f, _unscaled(m, f)) * _FIXED_ONE
    whole = intrinsic("roundeven" if f.rnd == "rn" else "trunc", clamp(units, -128, 127))
    m.set("d", select(is_nan(units), 127, whole.to(S32)).to(U8).view(U16))


def _widened(a: Value, source: str) -> Value:
    if source == "s2f6x2":
        return a.view(Type("s", 8)).to(F32) / _FIXED_ONE
    if source == "ue5m3x2":
        return floats.widen_ue5m3(a.view(U8))
    return widen(interleave([a, a >> 4]) if source == "e2m1x2" else a.view(U8), element(source))


_widening = partial(
    _cvt,
    operands=lambda f: f"d=result, a:{_container(f.source)}, scales:b16 if {_SCALED}",
    since=BLACKWELL,
    needs={"ue5m3x2": RUBIN},
    valid=lambda f: not (f.relu and f.source == "ue5m3x2"),
)


@_widening("cvt.rn.relu?.<result>.<source>", result="f16x2", source=f"{_BELOW_A_BYTE} ue5m3x2")
@_widening(f"cvt.rn.relu?.satfinite?.{_SCALED}?.<result>.<source>", result="bf16x2", source=f"{_NARROW} s2f6x2 ue5m3x2")
def from_narrow_pair(f: Form, a: Value, scales: Value | None = None) -> Value:
    numbers = _widened(a, f.source)
    if scales is not None:
        numbers *= widen_scale(scales.view(U8))
    return pack(limited(f, numbers), f.result, finite="satfinite" in f)


@_cvt(
    "cvt.<rnd>.satfinite?.<result>.<source>",
    f"d=b16~, {_SOURCES}",
    since=BLACKWELL,
    rnd="rz rp",
    result="ue8m0x2",
    source="f32 bf16x2",
)
def to_scales(f: Form, a: Value, b: Value | None = None) -> Value:
    return floats.narrow_scale(_numbers(a, b, f.source), f.rnd, finite="satfinite" in f).view(U16)


@_cvt("cvt.rn.<result>.<source>", "d=result, a:b16~", since=BLACKWELL, result="bf16x2", source="ue8m0x2")
def from_scales(f: Form, a: Value) -> Value:
    return pack(widen_scale(a.view(U8)), f.result)


_SINGLE = FORMATS["f32"]
_RANDOM_BITS = 16
_stochastic = partial(instruction, unit=Unit.CONVERT, since="sm_100a sm_103a sm_107a")


def _rounded_at_random(f: Form, name: str, number: Value, random: Value) -> Value:
    """cvt.rs adds the 16 `random` bits to what rounding would drop, and a carry rounds away from zero."""
    format, number = FORMATS[name], limited(f, number)
    exponent = maximum((number.view(S32) >> _SINGLE.fraction_bits & 0xFF) - _SINGLE.bias, 1 - format.bias)
    unit = floats.power_of_two(exponent - format.fraction_bits, F64)
    units = absolute(number).to(F64) / unit + random.to(F64) * 2.0**-_RANDOM_BITS
    size = (intrinsic("floor", units) * unit).to(F32)
    return narrow(select(number.signed < 0, -size, size), name, finite="satfinite" in f).to(U32)


@_stochastic("cvt.rs.relu?.satfinite?.<result>.f32", "d=result, a:f32, b:f32, random:b32", result="f16x2 bf16x2")
def to_pair(m: Machine, f: Form) -> None:
    name, random = f.result.removesuffix("x2"), m.get("random")
    unused = _RANDOM_BITS - (_SINGLE.fraction_bits - FORMATS[name].fraction_bits)
    high = _rounded_at_random(f, name, m.get("a"), random >> 16 << unused & 0xFFFF)
    m.set("d", high << 16 | _rounded_at_random(f, name, m.get("b"), random << unused & 0xFFFF))


@_stochastic("cvt.rs.relu?.satfinite.<result>.f32", "d=b16, a:f32*4, random:b32", result="e2m1x4")
@_stochastic("cvt.rs.relu?.satfinite.<result>.f32", "d=b32, a:f32*4, random:b32", result="e4m3x4 e5m2x4 e3m2x4 e2m3x4")
def to_four(m: Machine, f: Form) -> None:
    """Two elements share 16 random bits, and the upper one reads them backwards."""
    name, random = f.result.removesuffix("x4"), m.get("random")
    if name == "e2m1":
        halves, bits = [word >> 8 & 0xFF00 | word & 0xFF for word in (random >> 8, random)], 4
    else:
        halves, bits = [random >> 16, random & 0xFFFF], 8
    shares = [share for half in halves for share in (intrinsic("bitreverse", half) >> 16, half)]
    a, b, c, d = map(partial(_rounded_at_random, f, name), m.get_all("a"), shares)
    codes = ((a << bits | b) << bits | c) << bits | d
    m.set("d", codes.to(U16) if name == "e2m1" else codes)
