"""LLVM assembly under construction. It is written as text, which is several times quicker than llvmlite.ir."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

RARELY, USUALLY = "!0", "!1"
PURE = "memory(none) nounwind willreturn"  # ends a call whose result depends on its arguments alone
_EFFECTS = ("load", "call", "atomicrmw", "cmpxchg")
_METADATA = '!0 = !{!"branch_weights", i32 1, i32 500}\n!1 = !{!"branch_weights", i32 500, i32 1}\n'


class Callee(Protocol):
    """A function that a unit calls, and so must define or import."""

    @property
    def symbol(self) -> str: ...

    def declaration(self) -> str: ...

    def define(self, unit: Unit) -> None: ...


@dataclass
class Unit:
    """One LLVM module."""

    definitions: list[str] = field(default_factory=list)
    declarations: dict[str, str] = field(default_factory=dict)
    constants: dict[bytes, str] = field(default_factory=dict)
    callees: dict[str, Callee] = field(default_factory=dict)
    is_optimised: bool = False  # for scalar code in many small functions

    def constant_data(self, data: bytes) -> str:
        return self.constants.setdefault(data, f"@data{len(self.constants)}")

    def text(self) -> str:
        constants = [
            f'{name} = private constant [{len(data)} x i8] c"{_escaped(data)}", align 32'
            for data, name in self.constants.items()
        ]
        return "\n".join([*constants, *self.declarations.values(), *self.definitions, _METADATA])


def _escaped(data: bytes) -> str:
    return "\\" + data.hex("\\")


@dataclass
class Block:
    label: str
    lines: list[str] = field(default_factory=list)
    terminator: str | None = None
    values: dict[str, str] = field(default_factory=dict)  # the names of the pure expressions that it has computed


class Builder:
    """The function being written, and the place in it."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self._names = 0
        self._blocks: list[Block] = []
        self._entry = self.block = self.new_block()
        self._allocations: list[str] = []
        self.open_else: tuple[Block, Block] | None = None  # of the last `when`: its empty else, and what follows it

    def new_block(self) -> Block:
        self._blocks.append(Block(f"b{len(self._blocks)}"))
        return self._blocks[-1]

    def _new_name(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def compute(self, expression: str) -> str:
        if expression in self.block.values:
            return self.block.values[expression]
        name = self._new_name()
        self.block.lines.append(f"{name} = {expression}")
        if not expression.startswith(_EFFECTS) or expression.endswith(PURE):
            self.block.values[expression] = name
        return name

    def do(self, statement: str) -> None:
        self.block.lines.append(statement)

    def allocate(self, type_text: str, align: int) -> str:
        name = self._new_name()
        self._allocations.append(f"{name} = alloca {type_text}, align {align}")
        return name

    def end_block(self, terminator: str, then: Block | None = None) -> None:
        """Go on in `then`, or in a block that nothing reaches."""
        self.block.terminator = terminator
        self.block = then or self.new_block()

    def body(self) -> str:
        self._entry.lines[:0] = self._allocations
        return "\n".join(
            "\n ".join([f"{block.label}:", *block.lines, block.terminator or "unreachable"]) for block in self._blocks
        )


_current: ContextVar[Builder] = ContextVar("builder")
current = _current.get


@contextmanager
def building(unit: Unit) -> Iterator[Builder]:
    token = _current.set(Builder(unit))
    try:
        yield current()
    finally:
        _current.reset(token)
