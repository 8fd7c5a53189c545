"""An instruction's operands, written as in `"d=type|p=pred?, a:type, [b], #size"`.

    d=T  a:T  d+T    written, read, or both. T is a PTX type, or the name of a modifier slot that holds one
    a:T*4            a list in braces. The count may name a slot, as `vec` does with v2, v4 or nothing
    [a]              an address; `[a;xy:s32*2]` has further operands in its brackets
    #n               an integer constant, known at build time
    @target          a label; `@targets*` is a list of them
    x|y              two destinations
    x if name        an operand that only the forms with this modifier have, or those that fill this slot

Marks after an operand:

    ?    it may be left out; optional operands are filled from the left
    ~    its register may be wider than T, as ld, st and cvt allow
    ^    when it is a constant, build a handler for that constant (`Machine.known`)
    &    it is always in registers, so that a loop can reach it (`Machine.registers`)
    %    it must be written as a register, not as a constant
    .    it may carry a selector or a minus sign (`Machine.decoration`)
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum

from warpglass.codegen.types import F32, F64, Type
from warpglass.ptx.syntax import TYPE_BITS

_CONDITIONAL = re.compile(r"(.+) if ([\w:]+)")
_VALUE = re.compile(r"(\w+)([=:+])(\w+)(?:\*(\w+))?([?~^&.%]*)")


class Role(Enum):
    READ = ":"
    WRITE = "="
    UPDATE = "+"
    ADDRESS = "["
    CONSTANT = "#"
    LABEL = "@"


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    role: Role
    type: str = "u64"
    count: int = 1
    marks: str = ""
    inner: tuple[Parameter, ...] = ()  # inside an address's brackets, or the second of a pair

    @property
    def is_optional(self) -> bool:
        return "?" in self.marks

    @property
    def is_written(self) -> bool:
        return self.role in (Role.WRITE, Role.UPDATE)


def value_type(name: str) -> Type:
    """How a PTX type is held in one lane. Every float but f32 and f64 is held as its bits."""
    if name in ("f32", "f64"):
        return F32 if name == "f32" else F64
    return Type("s" if re.fullmatch(r"s\d+", name) else "u", TYPE_BITS[name])


def parse_signature(text: str, slots: Mapping[str, str]) -> tuple[Parameter, ...]:
    return tuple(_parameters(text.split(","), slots))


def _parameters(parts: list[str], slots: Mapping[str, str]) -> Iterator[Parameter]:
    for part in filter(None, map(str.strip, parts)):
        match = _CONDITIONAL.fullmatch(part)
        if match is None or slots.get(match[2]) or match[2] in slots.values():
            yield _parameter(match[1] if match else part, slots)


def _parameter(text: str, slots: Mapping[str, str]) -> Parameter:
    if text.startswith("["):
        name, *inner = text.strip("[]").split(";")
        return Parameter(name, Role.ADDRESS, inner=tuple(_parameters(inner, slots)))
    if text[0] in "#@":
        name = text[1:].rstrip("?*")
        return Parameter(name, Role(text[0]), marks=text[1 + len(name) :])
    first, _, second = text.partition("|")
    if second:
        return replace(_parameter(first, slots), inner=(_parameter(second, slots),))
    match = _VALUE.fullmatch(text)
    if match is None:
        raise ValueError(f"malformed operand {text!r}")
    name, role, type, count, marks = match.groups("")
    count = slots.get(count, count).lstrip("vx")
    return Parameter(name, Role(role), slots.get(type, type), int(count or 1), marks)
