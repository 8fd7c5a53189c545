"""Calls, rewritten as loads, stores and jumps.

Each function has registers of its own and each thread a stack in local memory, so lanes at one instruction can run
together at any depth of calls. A return address is the index of a return site: a kernel that tramples its stack can
fault, but cannot steer the host.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from warpglass.engine.native.state import round_up
from warpglass.engine.program.image import FIRST_FUNCTION, FUNCTION_SPACING, Image
from warpglass.engine.program.ops import load_error
from warpglass.engine.program.places import SLOT_ALIGN, Call, CallGraph, Places, passing_offsets, size_of
from warpglass.ptx import syntax
from warpglass.ptx.syntax import (
    Address,
    Function,
    Group,
    Instruction,
    Integer,
    Label,
    Operand,
    Register,
    Symbol,
    Variable,
)

STACK_POINTER = Register("stack", "u32")

_STACK_MNEMONICS = ("alloca", "stacksave", "stackrestore")

Step = tuple[str, *tuple[Operand, ...]] | Label


def _labels_in(operands: Iterable[Operand]) -> Iterator[Label]:
    for operand in operands:
        if type(operand) is Label:
            yield operand
        elif type(operand) is Group:
            yield from _labels_in(operand.items)


def _store(base: Register, offset: int, value: Operand, size: int) -> Iterator[Step]:
    if isinstance(value, Register) and value.type == "pred":
        flag = Register("flag", "b16")
        yield "selp.b16", flag, Integer(1), Integer(0), value
        value = flag
    yield f"st.local.b{8 * size}", Address(base, offset), value


def _load(register: Operand, base: Register, offset: int, size: int) -> Iterator[Step]:
    is_predicate = isinstance(register, Register) and register.type == "pred"
    loaded = Register("flag", "b16") if is_predicate else register
    yield f"ld.local.b{8 * size}", loaded, Address(base, offset)
    if is_predicate:
        yield "setp.ne.b16", register, loaded, Integer(0)


def _pieces(variable: Variable, size: int) -> Iterator[tuple[int, int, Register]]:
    offset = 0
    while offset < size:
        piece = min(8, variable.align, 1 << (size - offset).bit_length() - 1)
        yield offset, piece, Register("piece", f"b{max(8 * piece, 16)}")
        offset += piece


def _pass(argument: Operand, offset: int, size: int) -> Iterator[Step]:
    if isinstance(argument, Symbol) and isinstance(argument.target, Variable) and argument.target.space == "param":
        for at, piece, register in _pieces(argument.target, min(size, argument.target.size)):
            yield f"ld.param.b{8 * piece}", register, Address(argument.target, at)
            yield from _store(STACK_POINTER, offset + at, register, piece)
    else:
        yield from _store(STACK_POINTER, offset, argument, size)


def _receive(result: Operand, offset: int, size: int) -> Iterator[Step]:
    if isinstance(result, Symbol) and isinstance(result.target, Variable):
        for at, piece, register in _pieces(result.target, min(size, result.target.size)):
            yield from _load(register, STACK_POINTER, offset + at, piece)
            yield f"st.param.b{8 * piece}", Address(result.target, at), register
    elif not isinstance(result, syntax.Sink):
        yield from _load(result, STACK_POINTER, offset, size)


class CallRewriter:
    def __init__(self, image: Image, graph: CallGraph, places: Places) -> None:
        self._image, self._graph, self._places = image, graph, places
        self.entries = {function: Label(function.name) for function in graph.functions}
        self.return_sites = {
            instruction: Label("return")
            for instruction, call in graph.calls.items()
            if call.candidates or isinstance(call.callee, Register)
        }
        self._site_indices = {call: index for index, call in enumerate(self.return_sites)}
        self._all_sites = Group(tuple(self.return_sites.values()))
        self.allocates = False

    def rewrite(self, function: Function, saved: Mapping[Label, Sequence[Register]]) -> list[Instruction | Label]:
        """The body with its labels in place. `saved` has, by return site, the registers that a call may overwrite."""
        body = function.body or []
        labels: dict[int, dict[Label, None]] = defaultdict(dict)
        for label in _labels_in(operand for instruction in body for operand in instruction.operands):
            labels[label.position][label] = None
        opening = Instruction("", (), function.line)
        closing = Instruction("ret", (), body[-1].line if body else function.line)
        result: list[Instruction | Label] = [self.entries[function], *_expanded(opening, self._prologue(function))]
        for position, instruction in enumerate([*body, closing]):
            if position in labels:
                result += labels[position]
            mnemonic = instruction.mnemonic
            if mnemonic == "call":
                result += _expanded(instruction, self._call(function, instruction, saved))
            elif mnemonic == "ret":
                result += self._return(function, instruction)
            elif mnemonic in _STACK_MNEMONICS:
                self.allocates |= mnemonic == "alloca"
                result.append(replace(instruction, operands=(STACK_POINTER, *instruction.operands)))
            else:
                result.append(instruction)
        return result

    def _prologue(self, function: Function) -> Iterator[Step]:
        frame = self._places.frames[function]
        if frame.pointer is None:
            if self._graph.calls or any(i.opcode.startswith(_STACK_MNEMONICS) for i in function.body or ()):
                yield "mov.u32", STACK_POINTER, Integer(frame.size)
            return
        yield "mov.u32", frame.pointer, STACK_POINTER
        yield "add.u32", STACK_POINTER, STACK_POINTER, Integer(frame.size)
        for parameter in function.params:
            if isinstance(parameter, Register):
                yield from _load(parameter, frame.pointer, frame.offsets[parameter], size_of(parameter))

    def _return(self, function: Function, instruction: Instruction) -> list[Instruction | Label]:
        if instruction.operands or instruction.opcode not in ("ret", "ret.uni"):
            raise load_error(self._image.module, instruction, "malformed ret; write `ret;` or `ret.uni;`")
        frame = self._places.frames[function]
        if frame.pointer is None:
            return [replace(instruction, opcode="exit")]
        site, steps = Register("site", "u32"), list[Step]()
        for result in function.returns:
            if isinstance(result, Register):
                steps += _store(frame.pointer, frame.offsets[result], result, size_of(result))
        steps += _load(site, frame.pointer, 0, 4)
        steps += [("mov.u32", STACK_POINTER, frame.pointer), ("ret", site, self._all_sites)]
        return _expanded(instruction, steps)

    def _call(
        self, caller: Function, instruction: Instruction, saved: Mapping[Label, Sequence[Register]]
    ) -> Iterator[Step]:
        call = self._graph.calls[instruction]
        site = self.return_sites.get(instruction)
        kept = saved.get(site, ()) if site and self._graph.may_reenter(caller, call) else ()
        kept_offsets, kept_bytes = {}, 0
        for register in sorted(kept, key=size_of, reverse=True):
            kept_offsets[register] = kept_bytes
            kept_bytes += size_of(register)
        kept_bytes = round_up(kept_bytes, max(SLOT_ALIGN, self._places.frame_align))
        offsets, _ = passing_offsets(call.signature)

        for register, offset in kept_offsets.items():
            yield from _store(STACK_POINTER, offset, register, size_of(register))
        for argument, parameter in zip(call.arguments, call.signature.params, strict=True):
            yield from _pass(argument, kept_bytes + offsets[parameter], size_of(parameter))
        if kept:
            yield "add.u32", STACK_POINTER, STACK_POINTER, Integer(kept_bytes)
        if site:
            yield from _store(STACK_POINTER, 0, Integer(self._site_indices[instruction]), 4)
            yield from self._transfer(instruction.opcode, call)
            yield site
        else:
            yield instruction.opcode, STACK_POINTER, Integer(self._image.functions.index(call.signature))
        if kept:
            yield "sub.u32", STACK_POINTER, STACK_POINTER, Integer(kept_bytes)
        for register, offset in kept_offsets.items():
            yield from _load(register, STACK_POINTER, offset, size_of(register))
        for result, parameter in zip(call.results, call.signature.returns, strict=True):
            yield from _receive(result, kept_bytes + offsets[parameter], size_of(parameter))

    def _transfer(self, opcode: str, call: Call) -> Iterator[Step]:
        if isinstance(call.callee, Function):
            yield opcode, self.entries[call.callee]
            return
        pointer, index = Register("pointer", "u64"), Register("index", "u64")
        yield f"cvt.u64.u{max(syntax.TYPE_BITS[call.callee.type], 8)}", pointer, call.callee
        yield "sub.u64", index, pointer, Integer(FIRST_FUNCTION)
        yield "shr.u64", index, index, Integer(FUNCTION_SPACING.bit_length() - 1)
        candidates = set(call.candidates)
        table = (self.entries[f] if f in candidates else syntax.Sink() for f in self._image.functions)
        yield opcode, index, Group(tuple(table))


def _expanded(original: Instruction, steps: Iterable[Step]) -> list[Instruction | Label]:
    line, source = original.line, original.source
    result = [step if isinstance(step, Label) else Instruction(step[0], step[1:], line, source) for step in steps]
    if original.guard is None:
        return result
    skip = Label("skip")
    return [Instruction("bra", (skip,), line, source, original.guard, not original.guard_negated), *result, skip]
