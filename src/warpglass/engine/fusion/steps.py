"""Ops as fusion sees them: with their fields filled in, and registers known by their places in the warp."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from warpglass.engine.native.fields import GUARD, Field, Kind, Variant
from warpglass.engine.native.operands import Placed
from warpglass.isa import memory
from warpglass.isa.machine import Access
from warpglass.isa.registry import Form, Unit
from warpglass.isa.signature import Role
from warpglass.ptx.syntax import TYPE_BITS

_ARITHMETIC = (Unit.INTEGER, Unit.FP16, Unit.FP32, Unit.FP64, Unit.SPECIAL, Unit.CONVERT)
_SMALL = 1 << 32


def is_access(form: Form) -> bool:
    return form.definition.emit in (memory.load, memory.store)


def is_collective(form: Form) -> bool:
    return any(parameter.name == "members" for parameter in form.parameters)


def ends_stretch(form: Form) -> bool:
    return form.definition.mnemonic in ("bra", "exit")


@cache
def can_fuse(form: Form) -> bool:
    """Whether the form faults only by its address, and never waits in a whole warp."""
    if is_access(form):
        return not form.get("order") and form.space not in ("local", "shared::cluster")
    return form.unit in _ARITHMETIC or is_collective(form)


@dataclass(frozen=True)
class Step:
    variant: Variant
    numbers: tuple[int, ...]  # one for each field
    op_bytes: int
    kept: tuple[int, ...] = ()  # the registers that it must write back

    @cached_property
    def fields(self) -> list[Placed]:
        return list(zip(self.variant.fields, self.numbers, strict=True))

    @property
    def mnemonic(self) -> str:
        return self.variant.form.definition.mnemonic

    @cached_property
    def guard(self) -> Placed | None:
        return next((placed for placed in self.fields if placed[0].name == GUARD), None)

    @cached_property
    def _roles(self) -> dict[str, Role]:
        return {p.name: p.role for outer in self.variant.form.parameters for p in (outer, *outer.inner)}

    @cached_property
    def sources(self) -> list[Placed]:
        return [placed for placed in self.fields if self._roles.get(placed[0].name) in (Role.READ, Role.UPDATE)]

    @cached_property
    def results(self) -> list[Placed]:
        written = (placed for placed in self.fields if self._roles.get(placed[0].name) in (Role.WRITE, Role.UPDATE))
        return [placed for placed in written if placed[0].kind is Kind.REGISTER]

    @cached_property
    def reads(self) -> list[int]:
        """The places of the registers that it needs, with those that a guard may leave as they are."""
        needed = (p for p in self.fields if self.guard or self._roles.get(p[0].name) is not Role.WRITE)
        return [place for field, place in needed if field.kind is Kind.REGISTER]

    @property
    def uses_carry(self) -> bool:
        return "cc" in self.variant.form or self.mnemonic in ("addc", "subc", "madc")

    @cached_property
    def address(self) -> tuple[Placed, int]:
        """An access's base and offset."""
        base, (_, offset) = (placed for placed in self.fields if self._roles.get(placed[0].name) is Role.ADDRESS)
        return base, offset

    def target(self, kind: Kind, distance: int) -> str:
        """Of a branch: the name of its target at this distance, if it has one."""
        return next((field.name for field, number in self.fields if (field.kind, number) == (kind, distance)), "")

    @property
    def space(self) -> str:
        return Access.of(self.variant.form.space).space

    @property
    def may_go_by_lane(self) -> bool:
        """A guarded access to shared memory is often a reduction's, where few lanes pass."""
        return self.guard is not None and self.space == "shared"

    @property
    def access_bytes(self) -> int:
        data = next(parameter for parameter in self.variant.form.parameters if parameter.role is not Role.ADDRESS)
        return TYPE_BITS[data.type] // 8 * data.count

    @property
    def stores(self) -> bool:
        return self.mnemonic == "st"


def fill_in(variant: Variant, words: Iterator[int], constants: dict[int, int]) -> Step:
    """Constants become part of the code, unless they may be host addresses, which would defeat the cache."""
    addresses = {parameter.name for parameter in variant.form.parameters if parameter.role is Role.ADDRESS}
    fields, numbers = list[Field](), list[int]()
    for field in variant.fields:
        number = next(words) if field.is_stored else 0
        value = constants.get(number) if field.kind is Kind.UNIFORM and field.name not in addresses else None
        if value is not None and min(value, (1 << 64) - value) < _SMALL:
            field, number = field._replace(kind=Kind.KNOWN, size=value), 0
        fields.append(field)
        numbers.append(number)
    return Step(variant._replace(fields=tuple(fields)), tuple(numbers), variant.op_bytes)
