"""Comparison and selection, of integers and of floats."""

from __future__ import annotations

from functools import partial

from warpglass.codegen.ops import deinterleave, interleave, select, to_mask
from warpglass.codegen.types import U16
from warpglass.codegen.value import Value, constant
from warpglass.isa.bits import BITWISE
from warpglass.isa.float_operands import BF16, FLOATS, FP16, HALVES, format_for, has_ftz, is_pair, pipe, unpack
from warpglass.isa.machine import Machine
from warpglass.isa.registry import RUBIN, Form, Unit, from_sources, instruction, lanewise
from warpglass.isa.signature import value_type

SCALARS = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64"
_PACKED = "u8x4 s8x4 u16x2 s16x2"

# LLVM's predicate for each comparison that a kind of type has.
_ORDERINGS = ("lt", "le", "gt", "ge")
_EQUALITY = {"eq": "eq", "ne": "ne"}
_PREDICATES = {
    "b": _EQUALITY,
    "s": _EQUALITY | {name: f"s{name}" for name in _ORDERINGS},
    "u": _EQUALITY | {name: f"u{name}" for name in _ORDERINGS} | {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge"},
    "f": {name: f"o{name}" for name in (*_EQUALITY, *_ORDERINGS)}
    | {f"{name}u": f"u{name}" for name in (*_EQUALITY, *_ORDERINGS)}
    | {"num": "ord", "nan": "uno"},
}
_HALF_TARGETS = dict.fromkeys(FP16.split(), "sm_53") | dict.fromkeys(BF16.split(), "sm_90")


def _kind(type: str) -> str:
    return "f" if type in FLOATS.split() else type[0]


def _unit(f: Form) -> Unit:
    return pipe(f) if _kind(f.type) == "f" else Unit.INTEGER


def _is_valid(f: Form) -> bool:
    return f.cmp in _PREDICATES[_kind(f.type)] and ("ftz" not in f or has_ftz(f.type))


def _compare(f: Form, a: Value, b: Value) -> Value:
    if _kind(f.type) == "f":
        a, b = (unpack(operand, f.type, "ftz" in f) for operand in (a, b))
    return a.compare(b, _PREDICATES[_kind(f.type)][f.cmp])


_COMPARISONS = " ".join(_PREDICATES["u"] | _PREDICATES["f"])
_SOURCES = "a:type, b:type, c:pred if bool"
_test = partial(instruction, unit=_unit, valid=_is_valid, needs=_HALF_TARGETS, cmp=_COMPARISONS, bool="and or xor")
_set = partial(_test, operands=f"d=result, {_SOURCES}", emit=from_sources)


@_test(
    "setp.<cmp>.<bool>?.ftz?.<type>",
    lambda f: f"p=pred, {_SOURCES}" if f.type in ("f16", "bf16") else f"p=pred|q=pred?, {_SOURCES}",
    type=f"{SCALARS} {HALVES}",
)
def setp(m: Machine, f: Form) -> None:
    holds = _compare(f, m.get("a"), m.get("b"))
    masks = [to_mask(half) for half in deinterleave(holds, 2)] if is_pair(f.type) else [to_mask(holds), ~to_mask(holds)]
    if f.bool:
        masks = [BITWISE[f.bool](mask, m.get_mask("c")) for mask in masks]
    m.set_mask("p", masks[0])
    if f.parameters[0].inner and m.has("q"):
        m.set_mask("q", masks[1])


@_set("set.<cmp>.<bool>?.<result>.<type>", result="bf16x2", type="bf16x2")
@_set("set.<cmp>.<bool>?.ftz?.<result>.<type>", result="f16x2", type="f16x2")
@_set("set.<cmp>.<bool>?.ftz?.<result>.<type>", result="u32 s32", type=HALVES)
@_set("set.<cmp>.<bool>?.ftz?.<result>.<type>", result="u16 s16", type="f16 bf16")
@_set("set.<cmp>.<bool>?.<result>.<type>", result="bf16", type=f"{SCALARS} f16 bf16")
@_set("set.<cmp>.<bool>?.ftz?.<result>.<type>", result="f16", type=f"{SCALARS} f16")
@_set("set.<cmp>.<bool>?.ftz?.<result>.<type>", result="u32 s32 f32", type=SCALARS)
def set_(f: Form, a: Value, b: Value, c: Value | None = None) -> Value:
    holds = _compare(f, a, b)
    if c is not None:
        holds = BITWISE[f.bool](holds, interleave([c, c]) if is_pair(f.type) else c)
    result = value_type(f.result)
    true = format_for(f.result).one if _kind(f.result) == "f" else -1
    return select(holds, constant(true, U16 if is_pair(f.type) else result.unsigned), 0).view(result)


@_set("set.<cmp>.<type>", operands="d=b32, a:b32, b:b32", since=RUBIN, cmp=" ".join(_PREDICATES["u"]), type=_PACKED)
def set_packed(f: Form, a: Value, b: Value) -> Value:
    part = value_type(f.type.partition("x")[0])
    return select(_compare(f, a.view(part), b.view(part)), constant(-1, part), 0).view(a.type.element)


@lanewise("selp.<type>", "d=type, a:type, b:type, c:pred", Unit.INTEGER, type=SCALARS)
def selp(f: Form, a: Value, b: Value, c: Value) -> Value:
    return select(c, a, b)


@lanewise("slct.<type>.<tested>", "d=type, a:type, b:type, c:tested", Unit.INTEGER, type=SCALARS, tested="s32")
@lanewise("slct.ftz?.<type>.<tested>", "d=type, a:type, b:type, c:tested", Unit.INTEGER, type=SCALARS, tested="f32")
def slct(f: Form, a: Value, b: Value, c: Value) -> Value:
    return select((unpack(c, "f32", ftz=True) if "ftz" in f else c) >= 0, a, b)
