"""Packed arithmetic whose operands differ in type: Rubin's pairs, and Blackwell's fours of FP8 and narrower."""

from __future__ import annotations

from functools import partial

from warpglass.codegen.floats import narrow, widen, widen_scale
from warpglass.codegen.ops import interleave
from warpglass.codegen.rounded import add_to_odd, rounded
from warpglass.codegen.types import F32, F64, U8, U32, U64
from warpglass.codegen.value import Value
from warpglass.isa.float_operands import ROUNDINGS, flushed, pack, unpack
from warpglass.isa.registry import RUBIN, Form, Unit, lanewise

_PAIRS = "f16x2 bf16x2"
_WIDE = "f32x2"
_FP8 = "e4m3x4 e5m2x4"
_FOURS = f"{_FP8} e3m2x4 e2m3x4 e2m1x4 e2m1p4x4 ue8m0x4"


_on_pairs = partial(lanewise, unit=Unit.FP32, since=RUBIN, rnd=ROUNDINGS, a=_PAIRS, result=_PAIRS, wide=_WIDE)
_on_fours = partial(lanewise, unit=Unit.FP16, since="sm_100a sm_103a", result=_FP8, a=_FOURS, b=_FOURS)


@_on_pairs("add|sub.<rnd>?.f32x2.<a>.<wide>", "d=b64, a:b32, c:b64")
@_on_pairs("fma.<rnd>.f32x2.<a>.<wide>.<last>", "d=b64, a:b32, b:b64, c:b64", last=_WIDE)
def widening(f: Form, a: Value, *wide: Value) -> Value:
    result = rounded(f.mnemonic, f.rnd or "rn", unpack(a, f.a), *(each.view(F32) for each in wide))
    return pack(result, "f32").view(U64)


@_on_pairs("add|sub|mul.rz.ftz.<result>.f32x2.<wide>", "d=b32, a:b64, c:b64", result="f16x2")
@_on_pairs("add|sub|mul.rz.<result>.f32x2.<wide>", "d=b32, a:b64, c:b64", result="bf16x2")
def narrowing(f: Form, a: Value, c: Value) -> Value:
    """Toward zero, so that rounding twice does no harm."""
    numbers = (flushed(each.view(F32), "f32", "ftz" in f) for each in (a, c))
    return pack(flushed(rounded(f.mnemonic, "rz", *numbers), f.result, "ftz" in f), f.result, "rz")


@_on_pairs("mul.<result>.<a>.<c>", "d=b32, a:b32, c:b32", valid=lambda f: f.result == f.a != f.c, c=_PAIRS)
def multiply_unlike_halves(f: Form, a: Value, c: Value) -> Value:
    return pack(unpack(a, f.a) * unpack(pack(unpack(c, f.c), f.result), f.result), f.result)


def _four_numbers(operand: Value, type: str) -> Value:
    """As F64, which holds any product."""
    if type == "ue8m0x4":
        return widen_scale(operand.view(U8)).to(F64)
    codes = interleave([operand >> shift for shift in range(0, 16, 4)]) if type == "e2m1x4" else operand.view(U8)
    return widen(codes, type[:4]).to(F64)


def _four_operands(f: Form) -> str:
    sources = [f"{name}:b{16 if f.get(name) == 'e2m1x4' else 32}" for name in "ab" if f.get(name)]
    return ", ".join(["d=b32", *sources, *["c:b32"] * (f.mnemonic != "mul")])


@_on_fours("add|sub.rn?.satfinite?.<result>.<a>", _four_operands)
@_on_fours("mul|fma.rn?.satfinite?.<result>.<a>.<b>", _four_operands)
def narrow_fours(f: Form, *operands: Value) -> Value:
    name, types = f.mnemonic, [f.a, *[f.get("b")] * bool(f.get("b")), f.result]
    first, *others = map(_four_numbers, operands, types)
    exact = first * others[0] if f.get("b") else first
    if name != "mul":
        exact = add_to_odd(exact, -others[-1] if name == "sub" else others[-1])
    return narrow(exact, f.result[:4], finite=bool(f.satfinite)).view(U32)
