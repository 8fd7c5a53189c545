"""One definition an instruction: its syntax, its targets, its execution unit and its meaning."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

from warpglass.codegen.value import Value
from warpglass.errors import LoadError
from warpglass.hardware.targets import Target
from warpglass.isa.machine import Machine
from warpglass.isa.signature import Parameter, Role, parse_signature

Emit: TypeAlias = Callable[[Machine, "Form"], None]
Body = TypeVar("Body", bound=Callable[..., Any])
T = TypeVar("T")
ByForm: TypeAlias = T | Callable[["Form"], T]

RUBIN = "sm_107f"
DATACENTER_BLACKWELL = "sm_100f sm_110f"
BLACKWELL = f"{DATACENTER_BLACKWELL} sm_120f"

_TYPE = re.compile(r"((b|s|u|f|bf|tf)\d+|u?e\dm\d)(x\d)?")


class Unit(Enum):
    """The part of the SM that does an instruction's work."""

    INTEGER = "integer"
    FP16 = "fp16"
    FP32 = "fp32"
    FP64 = "fp64"
    SPECIAL = "special function"
    CONVERT = "conversion"
    MEMORY = "load/store"
    TMA = "TMA"
    TENSOR = "Tensor Core"
    CONTROL = "control"


class Slot(NamedTuple):
    """One place for a modifier."""

    name: str
    choices: tuple[str, ...]
    is_optional: bool


@dataclass(frozen=True, eq=False)
class Definition:
    mnemonic: str
    slots: tuple[Slot, ...]
    operands: ByForm[str]
    emit: Emit
    unit: ByForm[Unit]
    since: ByForm[str]
    needs: Mapping[str, str]
    valid: Callable[[Form], object] | None
    polls: ByForm[str]
    family: str
    ordinal: int  # among the family's definitions


class Form:
    """An opcode matched to its definition. Each slot is an attribute: its modifier, or "" when it was left out."""

    def __init__(self, definition: Definition, opcode: str, modifiers: Mapping[str, str]) -> None:
        self.definition, self.mnemonic, self.opcode = definition, definition.mnemonic, opcode
        self._modifiers = modifiers

    def __getattr__(self, slot: str) -> str:
        try:
            return self._modifiers[slot]
        except KeyError:
            raise AttributeError(f"{self.opcode} has no slot {slot!r}") from None

    def __contains__(self, modifier: str) -> bool:
        return modifier in self._modifiers.values()

    def get(self, slot: str) -> str:
        """For a slot that not every syntax of an instruction has."""
        return self._modifiers.get(slot, "")

    def with_slots(self, **modifiers: str) -> Form:
        """For an instruction whose meaning is that of another form."""
        return Form(self.definition, self.opcode, {**self._modifiers, **modifiers})

    def _own(self, value: ByForm[T]) -> T:
        return value(self) if callable(value) else value

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return parse_signature(self._own(self.definition.operands), self._modifiers)

    @cached_property
    def unit(self) -> Unit:
        return self._own(self.definition.unit)

    @cached_property
    def polls(self) -> str:
        return self._own(self.definition.polls)

    def requirements(self) -> list[str]:
        found = [self._own(self.definition.since), *map(self.definition.needs.get, self._modifiers.values())]
        return [requirement for requirement in found if requirement]


class Refusal(NamedTuple):
    reason: str
    since: str


_definitions: dict[str, list[Definition]] = defaultdict(list)
_family_sizes: dict[str, int] = defaultdict(int)
_refusals: dict[str, Refusal] = {}


def _slots(syntax: str, choices: Mapping[str, str]) -> tuple[Slot, ...]:
    slots = []
    for part in syntax.split(".")[1:]:
        name = part.strip("<>?")
        slots.append(Slot(name, tuple(choices[name].split()) if part[0] == "<" else (name,), part.endswith("?")))
    return tuple(slots)


def instruction(
    syntax: str,
    operands: ByForm[str],
    unit: ByForm[Unit],
    *,
    since: ByForm[str] = "",
    needs: Mapping[str, str] | None = None,
    valid: Callable[[Form], object] | None = None,
    polls: ByForm[str] = "",
    emit: Callable[[Any], Emit] | None = None,
    **choices: str,
) -> Callable[[Body], Body]:
    """Define an instruction by a function of a Machine and a Form. Stack it to give one meaning several syntaxes.

    In `syntax`, as in `"add|sub.<rnd>?.sat?.<type>"`, `|` lists mnemonics, `<slot>` is one of the words of the keyword
    of that name and `?` marks what may be left out. Like ptxas, we take modifiers in any order; slots that share words
    fill left to right. `operands` follows `signature`. `since` is the targets that have the instruction, as
    `Target.has` reads them, and `needs` those that have a modifier. `valid` rules out combinations. `polls` is what a
    loop can wait for through this instruction, "memory" or "mbarrier", so that it yields. `emit` adapts a function of
    another kind.
    """

    def define(body: Body) -> Body:
        family = body.__module__.removeprefix(f"{__package__}.")
        meaning, slots = emit(body) if emit else body, _slots(syntax, choices)
        for name in syntax.partition(".")[0].split("|"):
            ordinal = _family_sizes[family] = _family_sizes[family] + 1
            new = Definition(name, slots, operands, meaning, unit, since, needs or {}, valid, polls, family, ordinal)
            _definitions[name].append(new)
        return body

    return define


def from_sources(body: Callable[..., Value]) -> Emit:
    """Adapts a function from the Form and the sources' values to the first operand's value."""

    def emit(m: Machine, f: Form) -> None:
        sources = [m.get(p.name) for p in f.parameters if p.role is Role.READ and m.has(p.name)]
        m.set(f.parameters[0].name, body(f, *sources))

    return emit


def lanewise(syntax: str, operands: ByForm[str], unit: ByForm[Unit], **details: Any) -> Callable[[Body], Body]:
    """An instruction that computes one result `from_sources`."""
    return instruction(syntax, operands, unit, emit=from_sources, **details)


def refuse(opcodes: str, reason: str, since: str = "") -> None:
    """Name real instructions that are not implemented: each as `mnemonic`, `.modifier` or `mnemonic.one.two`."""
    _refusals.update(dict.fromkeys(opcodes.split(), Refusal(reason, since)))


@cache
def _import_families() -> None:
    package = importlib.import_module(str(__package__))
    for module in pkgutil.walk_packages(package.__path__, f"{__package__}."):
        importlib.import_module(module.name)


def definitions() -> list[Definition]:
    _import_families()
    return [definition for group in _definitions.values() for definition in group]


def refusals() -> Mapping[str, Refusal]:
    _import_families()
    return _refusals


def _assign(slots: Sequence[Slot], modifiers: Sequence[str]) -> dict[str, str] | None:
    if not modifiers:
        return {slot.name: "" for slot in slots} if all(slot.is_optional for slot in slots) else None
    for index, slot in enumerate(slots):
        if modifiers[0] in slot.choices:
            rest = _assign([*slots[:index], *slots[index + 1 :]], modifiers[1:])
            if rest is not None:
                return rest | {slot.name: modifiers[0]}
        if not slot.is_optional and _TYPE.fullmatch(modifiers[0]) and _TYPE.fullmatch(slot.choices[0]):
            break  # types keep their order: cvt.rn.s32.f32 is not cvt.rn.f32.s32
    return None


def _lacking(opcode: str, requirement: str, target: Target) -> LoadError:
    names = requirement.split()
    wanted = " or ".join(names) + (" or later" if names[-1][-1].isdigit() else "")
    suffixed = Target(target.capability, "a")
    mend = f"use {suffixed}" if target.capability >= 90 and suffixed.has(requirement) else "build for a GPU that has it"
    if target.capability >= 120 and opcode.startswith(("wgmma", "tcgen05")):
        mend = "this Blackwell is no B200: it has neither Tensor Memory nor warpgroup products, so use mma.sync"
    return LoadError(f"{opcode} needs {wanted}, but the target is {target}; {mend}")


def _unsupported(opcode: str, target: Target) -> LoadError:
    mnemonic, *modifiers = opcode.split(".")
    for name, refusal in _refusals.items():
        refused, *required = name.split(".")
        if refused in ("", mnemonic) and set(required) <= set(modifiers):
            if refusal.since and not target.has(refusal.since):
                return _lacking(opcode, refusal.since, target)
            return LoadError(f"{opcode} is not supported: {refusal.reason}")
    candidates = _definitions.get(mnemonic)
    if not candidates:
        return LoadError(f"unknown instruction {opcode}; check its spelling against the PTX manual")
    known = {choice for definition in candidates for slot in definition.slots for choice in slot.choices}
    unknown = [modifier for modifier in modifiers if modifier not in known]
    cause = f"{mnemonic} has no modifier .{unknown[0]}" if unknown else "a modifier is missing, or these do not combine"
    return LoadError(f"unsupported instruction {opcode}: {cause}; see the instruction coverage table for its forms")


@cache
def decode(opcode: str, target: Target) -> tuple[Form, ...]:
    """The forms that an opcode may be. Where there are several, the operands decide."""
    _import_families()
    mnemonic, *modifiers = opcode.split(".")
    forms = []
    for definition in _definitions.get(mnemonic, ()):
        assigned = _assign(definition.slots, modifiers) if len(modifiers) <= len(definition.slots) else None
        if assigned is not None:
            form = Form(definition, opcode, assigned)
            if definition.valid is None or definition.valid(form):
                forms.append(form)
    if not forms:
        raise _unsupported(opcode, target)
    available = tuple(form for form in forms if all(map(target.has, form.requirements())))
    if not available:
        raise _lacking(opcode, next(r for r in forms[0].requirements() if not target.has(r)), target)
    return available
