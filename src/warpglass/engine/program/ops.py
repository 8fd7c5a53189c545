"""An instruction bound to its definition, with each operand flattened to items that the engine can store."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from warpglass.errors import LoadError
from warpglass.isa.registry import Form
from warpglass.isa.signature import Parameter, Role
from warpglass.ptx.syntax import Instruction, Label, Module, Register


class Uniform(NamedTuple):
    """One value for a whole block: a constant, a shared address less the block's rank, or a place in the Block."""

    kind: Literal["constant", "shared", "block"]
    value: int
    bits: int = 64


class Known(NamedTuple):
    """A `#` operand."""

    value: int


class Offset(NamedTuple):
    """What an address adds to its base."""

    value: int


@dataclass(frozen=True, eq=False)
class Targets:
    """Where an indirect jump may go, by index."""

    labels: list[Label | None]


Item: TypeAlias = Register | Uniform | Known | Offset | Label | Targets | None


@dataclass(eq=False, slots=True)
class Op:
    form: Form
    instruction: Instruction
    guard: Register | None
    items: list[Item] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)  # one an item
    decorations: dict[int, tuple[str, str]] | None = None  # prefix and selector, by item
    named: list[Item] | None = None  # its items as the PTX has them, if aliases have replaced some

    @property
    def mnemonic(self) -> str:
        return self.form.mnemonic

    def reads(self) -> Iterator[Register]:
        if self.guard:
            yield self.guard
        for item, parameter in zip(self.items, self.parameters, strict=True):
            if type(item) is Register and parameter.role is not Role.WRITE:
                yield item

    def writes(self) -> Iterator[Register]:
        for item, parameter in zip(self.items, self.parameters, strict=True):
            if type(item) is Register and parameter.is_written:
                yield item


def load_error(module: Module, instruction: Instruction, problem: object) -> LoadError:
    source = instruction.source
    origin = f" (from {source.file}:{source.line})" if source else ""
    return LoadError(f"{module.name}:{instruction.line}: {problem}{origin}")
