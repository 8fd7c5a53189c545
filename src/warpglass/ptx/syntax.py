"""The syntax tree of a PTX module.

Names are resolved: each declared register, variable, label and function is one object, compared by identity, so
scopes leave no trace. Types, state spaces and directives are spelled without their leading dot.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from msgspec import Struct

TYPE_BITS = {f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)} | {"pred": 1, "b128": 128}
TYPE_BITS |= {"f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "tf32": 32, "f32": 32, "f64": 64}
OPAQUE_TYPES = ("texref", "samplerref", "surfref")


class SourceLine(NamedTuple):
    """A `.loc`: a place in the user's source, and the call that it was inlined at."""

    file: str
    line: int
    inlined_at: SourceLine | None = None


@dataclass(eq=False, slots=True)
class Register:
    """A scalar register. A `.v2` or `.v4` register is parsed into one of these for each element."""

    name: str
    type: str


@dataclass(eq=False, slots=True)
class Label:
    name: str
    position: int = -1  # index in the body of the instruction that follows; the body's length at its very end


class Relocation(Struct, frozen=True):
    """An address in an initialiser: `size` bytes of it, from byte `shift` up, belong at `offset`."""

    offset: int
    size: int
    target: Variable | Function
    addend: int = 0
    generic: bool = False
    shift: int = 0


@dataclass(eq=False, slots=True)
class Variable:
    """Memory in the space `global`, `const`, `shared`, `local` or `param`; or an opaque `texref` and its like."""

    name: str
    space: str
    type: str
    size: int  # bytes; 0 for `name[]`
    align: int
    line: int
    is_array: bool = False
    is_extern: bool = False
    initial: bytes = b""  # the first bytes; the rest are zero
    relocations: tuple[Relocation, ...] = ()


@dataclass(eq=False, slots=True)
class Function:
    """An `.entry`, a `.func` or a `.callprototype`. A declaration and its later definition are one object."""

    name: str
    line: int
    is_entry: bool = False
    params: list[Variable | Register] = field(default_factory=list)
    returns: list[Variable | Register] = field(default_factory=list)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)  # maxntid, reqnctapercluster, ...
    variables: list[Variable] = field(default_factory=list)  # declared in the body, at any depth
    body: list[Instruction] | None = None  # None when only declared


class Integer(Struct, frozen=True):
    value: int  # from -2**63 to 2**64 - 1


class Real(Struct, frozen=True):
    """A floating-point constant as its bits: 32 of them when written `0f...`, else 64."""

    bits: int
    width: int


class Special(Struct, frozen=True):
    name: str  # with its component: "%tid.x", "%laneid"


class Symbol(Struct, frozen=True):
    """The address of a variable or a function: `name`, `name+8`, `name[2]` or `generic(name)`."""

    target: Variable | Function
    offset: int = 0  # bytes
    generic: bool = False


class Modified(Struct, frozen=True):
    """A register with `!` or `-` before it, or with a video instruction's selector such as `b0` or `h10` after it."""

    register: Register
    prefix: str = ""
    selector: str = ""


class Displaced(Struct, frozen=True):
    """`register+4` outside brackets."""

    register: Register
    offset: int


class Address(Struct, frozen=True):
    """`[base+offset]`, or `[base+offset, rest...]` as tensor copies and textures write it."""

    base: Register | Variable | None
    offset: int = 0
    rest: tuple[Operand, ...] = ()


class Vector(Struct, frozen=True):
    """`{a, b, c}`"""

    items: tuple[Operand, ...]


class Group(Struct, frozen=True):
    """`(a, b, c)` in a call, and what a `.branchtargets` or `.calltargets` label stands for."""

    items: tuple[Operand, ...]


class Pair(Struct, frozen=True):
    """`d|p`"""

    first: Operand
    second: Operand


class Sink(Struct, frozen=True):
    """`_`"""


Operand: TypeAlias = (
    Register | Label | Integer | Real | Special | Symbol | Modified | Displaced | Address | Vector | Group | Pair | Sink
)


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str  # with every modifier: "ld.global.v4.f32"
    operands: tuple[Operand, ...]
    line: int  # in the PTX
    source: SourceLine | None = None
    guard: Register | None = None
    guard_negated: bool = False

    @property
    def mnemonic(self) -> str:
        return self.opcode.partition(".")[0]


@dataclass(eq=False, slots=True)
class Module:
    name: str  # what messages call the PTX: its path, as a rule
    text: str
    version: tuple[int, int]
    target: str  # "sm_90a"
    functions: dict[str, Function]  # an `.alias` maps to the function that it stands for
    variables: dict[str, Variable]
    options: dict[str, str] = field(default_factory=dict)  # of ptxas, by their long names
