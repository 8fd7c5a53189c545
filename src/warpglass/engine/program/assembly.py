"""Lays ops out as threaded code: for each, the address of its handler and its fields."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from warpglass.codegen import jit
from warpglass.codegen.routine import Native
from warpglass.codegen.value import Value
from warpglass.engine.memory import aligned_zeros
from warpglass.engine.native.divergence import handler
from warpglass.engine.native.fields import FALL_THROUGH, GUARD, Field, Kind, Variant
from warpglass.engine.native.handler import Handler
from warpglass.engine.native.state import NO_TARGET, UNIFORMS_AT, round_up
from warpglass.engine.program.blocks import BasicBlock, Body, Loop
from warpglass.engine.program.ops import Known, Offset, Op, Targets, Uniform, load_error
from warpglass.errors import LoadError
from warpglass.hardware.targets import Target
from warpglass.isa.registry import Form, Unit, decode
from warpglass.isa.signature import Parameter
from warpglass.ptx.syntax import TYPE_BITS, Instruction, Label, Module, Register

_PlainField = tuple[str, Kind, int, str, str]


@dataclass
class Assembly:
    """Threaded code that lacks only its handlers."""

    words: list[int] = field(default_factory=list)  # 32 bits each
    ops: dict[int, Op] = field(default_factory=dict)  # by their place, in bytes
    omitted: dict[int, list[Op]] = field(default_factory=dict)  # by the place of the op that follows them
    variants: dict[Variant, list[int]] = field(default_factory=dict)  # with the places of their ops
    starts: dict[BasicBlock, int] = field(default_factory=dict)
    uniforms: dict[tuple[str, int], int] = field(default_factory=dict)  # with their places in the Block

    @cached_property
    def variant_at(self) -> dict[int, Variant]:
        return {place: variant for variant, places in self.variants.items() for place in places}

    def handler(self, module: Module, machine: type[Handler], variant: Variant) -> Native:
        return handler(
            f"{variant.key} {machine.__module__}.{machine.__qualname__}",
            partial(_build, machine, variant, module, self.ops[self.variants[variant][0]].instruction),
            machine.__module__,
        )

    def link(self, module: Module, machine: type[Handler], *others: Native) -> tuple[np.ndarray, list[int]]:
        """The finished code, and the addresses of `others`, which are compiled along with the handlers."""
        natives = [self.handler(module, machine.machine_for(variant.form), variant) for variant in self.variants]
        addresses = jit.link([*natives, *others])
        code = aligned_zeros(round_up(4 * len(self.words), 8))
        code.view(np.uint32)[: len(self.words)] = np.array(self.words, np.int64).astype(np.uint32)
        for places, address in zip(self.variants.values(), addresses, strict=False):
            code.view(np.uint64)[np.array(places) // 8] = address
        return code, addresses[len(natives) :]


def _build(machine: type[Handler], variant: Variant, module: Module, example: Instruction, *arguments: Value) -> None:
    try:
        machine(variant, *arguments).build()
    except LoadError as error:
        raise load_error(module, example, error) from None


def _only_exits(block: BasicBlock) -> bool:
    return len(block.ops) == 1 and block.ops[0].mnemonic == "exit" and not block.ops[0].guard


@dataclass
class Assembler:
    target: Target
    capability: int
    exact: bool
    registers: Mapping[Register, int]
    param_bytes: int
    polling: Container[Loop]

    def assemble(self, bodies: Sequence[Body], machine: type[Handler]) -> Assembly:
        self._omitted = machine.omitted(bodies)
        self._jumps_to_joins = machine.jumps_to_joins  # always, so that the jumps alone tell which code has run
        self._result = Assembly()
        self._labels = {label: block for body in bodies for label, block in body.labels.items()}
        self._headers = {loop.blocks[0]: loop for body in bodies for loop in body.loops}
        self._variants: dict[tuple[Form, tuple[_PlainField, ...]], list[int]] = {}
        self._jumps: list[tuple[int, int, BasicBlock]] = []  # the field, its op's place, its target
        self._tables: dict[Targets, list[int]] = {}
        self._uniform_fields: list[tuple[int, tuple[str, int]]] = []
        for body in bodies:
            self._assemble_body(body)
        self._finish()
        return self._result

    def _assemble_body(self, body: Body) -> None:
        # Only a jump looks for lanes to merge with, so a block that a jump leads to is always entered by one.
        jumped_to = set(self._headers) if self._jumps_to_joins else set()
        for block, following in zip(body.blocks, [*body.blocks[1:], None], strict=True):
            self._result.starts[block] = 4 * len(self._result.words)
            for op in block.ops:
                if op in self._omitted:
                    self._result.omitted.setdefault(4 * len(self._result.words), []).append(op)
                else:
                    self._emit(op)
            jumped_to.update(block.indirect)
            if block.branch and block.taken and block.next:
                self._emit(block.branch, block.taken, block.next)
                jumped_to.update((block.taken, block.next))
            elif block.next and (
                block.next is not following
                or (block.next in jumped_to and (self._jumps_to_joins or not _only_exits(block.next)))
            ):
                self._emit(self._plain_jump(block), block.next)
                jumped_to.add(block.next)

    def _plain_jump(self, block: BasicBlock) -> Op:
        (form,) = decode("bra", self.target)
        line, source = (block.origin.line, block.origin.source) if block.origin else (0, None)
        return Op(form, Instruction("bra", (), line, source), None, [Label("")], list(form.parameters))

    def _emit(self, op: Op, taken: BasicBlock | None = None, otherwise: BasicBlock | None = None) -> None:
        words = self._result.words
        place = 4 * len(words)
        self._result.ops[place] = op
        words += (0, 0)
        fields: list[_PlainField] = []
        for index, (item, parameter) in enumerate(zip(op.items, op.parameters, strict=True)):
            name, decoration = parameter.name, op.decorations.get(index, ("", "")) if op.decorations else ("", "")
            if type(item) is Register:
                fields.append((name, Kind.REGISTER, TYPE_BITS[item.type], *decoration))
                words.append(self.registers[item])
            elif type(item) is Uniform:
                fields.append((name, *self._uniform(item, parameter), *decoration))
            elif type(item) is Offset:
                fields.append((name, Kind.NUMBER, 0, "", ""))
                words.append(item.value)
            elif type(item) is Label:
                fields.append(self._jump(name, place, taken or self._labels[item]))
            elif type(item) is Targets:
                fields += [(name, Kind.NUMBER, 0, "", "")] * 2
                self._tables.setdefault(item, []).append(len(words))
                words += (0, len(item.labels))
            elif type(item) is Known:
                fields.append((name, Kind.KNOWN, item.value, "", ""))
            else:
                fields.append((name, Kind.SINK, 0, "", ""))
        if op.guard:
            fields.append((GUARD, Kind.REGISTER, 1, "!" * op.instruction.guard_negated, ""))
            words.append(self.registers[op.guard])
        if otherwise:
            fields.append(self._jump(FALL_THROUGH, place, otherwise))
        if len(words) % 2:
            words.append(0)
        self._variants.setdefault((op.form, tuple(fields)), []).append(place)

    def _uniform(self, item: Uniform, parameter: Parameter) -> tuple[Kind, int]:
        if item.kind == "constant" and "^" in parameter.marks:
            return Kind.KNOWN, item.value % (1 << max(TYPE_BITS[parameter.type], 32 * (parameter.type == "pred")))
        if item.kind != "block":
            self._uniform_fields.append((len(self._result.words), (item.kind, item.value)))
        self._result.words.append(item.value if item.kind == "block" else 0)
        return Kind.UNIFORM, item.bits

    def _jump(self, name: str, place: int, target: BasicBlock) -> _PlainField:
        self._jumps.append((len(self._result.words), place, target))
        self._result.words.append(0)
        if target not in self._result.starts:
            return name, Kind.FORWARD, 0, "", ""
        return name, Kind.POLL if self._headers.get(target) in self.polling else Kind.BACK, 0, "", ""

    def _finish(self) -> None:
        result, words = self._result, self._result.words
        for index, place, target in self._jumps:
            words[index] = result.starts[target] - place
        for table, users in self._tables.items():
            for index in users:
                words[index] = 4 * len(words)
            blocks = [self._labels.get(label) if label else None for label in table.labels]
            words += (result.starts.get(block, NO_TARGET) if block else NO_TARGET for block in blocks)
        # Shared addresses come first, where the scheduler adds each block's rank to them.
        distinct = sorted({uniform for _, uniform in self._uniform_fields}, reverse=True)
        first = UNIFORMS_AT + round_up(self.param_bytes, 8)
        result.uniforms = {uniform: first + 8 * index for index, uniform in enumerate(distinct)}
        for index, uniform in self._uniform_fields:
            words[index] = result.uniforms[uniform]
        for (form, fields), places in self._variants.items():
            by_gpu = (self.capability, self.exact) if form.unit in (Unit.TENSOR, Unit.TMA) else ()
            result.variants[Variant(form, tuple(map(Field._make, fields)), *by_gpu)] = places
