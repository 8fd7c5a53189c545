"""Matches an instruction's operands to its signature, and resolves names to registers and uniforms."""

from __future__ import annotations

import heapq
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from warpglass.engine.native.state import BLOCK_SPECIALS, LANE_SPECIALS, LAUNCH_SPECIALS, UNIFORMS_AT, Block
from warpglass.engine.program.calls import STACK_POINTER
from warpglass.engine.program.image import Image
from warpglass.engine.program.ops import Item, Known, Offset, Op, Targets, Uniform, load_error
from warpglass.engine.program.places import RESERVED_SHARED_BYTES, Frame, Places
from warpglass.errors import LoadError
from warpglass.hardware.targets import Target
from warpglass.isa.control import TIMERS
from warpglass.isa.registry import decode
from warpglass.isa.signature import Parameter, Role
from warpglass.ptx import syntax
from warpglass.ptx.constants import as_float
from warpglass.ptx.syntax import TYPE_BITS, Instruction, Integer, Label, Operand, Register, Variable

LANE_REGISTERS = {name: Register(name, "u32") for name in LANE_SPECIALS}

_RESERVED_SHARED = {"begin": 0, "0": 0, "1": 64, "end": RESERVED_SHARED_BYTES, "cap": RESERVED_SHARED_BYTES}
_ZERO_SPECIAL = re.compile(r"%(envreg\d+|pm\d(_64)?|current_graph_exec)")
_CLUSTER_SPECIAL = re.compile(r"%(n?clusterid|cluster_|is_explicit_cluster|aggr_smem_size)")
_PARAM_SPACE = re.compile(r"\.param(::\w+)?(?=\.|$)")
_SET_OF_F32 = re.compile(r"^(set\.[\w.]+)\.f32(\.[bsuf](?:16|32|64))$(?<!f16)")
_NAMED_SPACE = re.compile(r"\.(global|shared|local|const|param)\b")

_FIXED_REGISTERS = frozenset(LANE_REGISTERS.values())
_COPIES = ("cvta.to.global.u64", "cvta.global.u64")


class _Mismatch(LoadError):
    """The operands are not those of this form; they may be those of another."""


class Binder:
    """Binds one function's instructions. An operand that takes computing gets ops of its own, before its user."""

    def __init__(self, image: Image, target: Target, places: Places, frame: Frame) -> None:
        self._image, self._target, self._places, self._frame = image, target, places, frame
        self._output: list[Op | Label] = []
        self._tables: dict[int, Targets] = {}
        self.specials: set[str] = set()

    def bind_all(self, body: Sequence[Instruction | Label]) -> list[Op | Label]:
        self._output = []
        for item in body:
            if type(item) is Label:
                self._output.append(item)
            elif isinstance(item, Instruction):
                try:
                    for instruction in _as_assembled(item) if item.guard else (item,):
                        self._bind(instruction)
                except LoadError as error:
                    raise load_error(self._image.module, item, error) from None
        return self._output

    def _bind(self, instruction: Instruction) -> None:
        opcode = self._opcode_in_frame(instruction) if ".param" in instruction.opcode else instruction.opcode
        if instruction.guard and instruction.guard.type != "pred":
            raise LoadError(f"the guard {instruction.guard.name} is not a .pred register")
        problems = []
        for form in decode(opcode, self._target):
            op, start = Op(form, instruction, instruction.guard), len(self._output)
            try:
                for parameter, operand in _matched(form.parameters, instruction.operands):
                    self._operand(op, parameter, operand)
            except _Mismatch as problem:
                problems.append(str(problem))
                del self._output[start:]
            else:
                self._output.append(op)
                return
        raise LoadError(f"{instruction.opcode}: {min(problems, key=lambda problem: problem.startswith('takes'))}")

    def _opcode_in_frame(self, instruction: Instruction) -> str:
        """The parameters of a call live in local memory; only a kernel's own are in the parameter space."""
        opcode = instruction.opcode
        base = next((operand.base for operand in instruction.operands if isinstance(operand, syntax.Address)), None)
        if not opcode.startswith(("ld.", "st.")):
            return opcode
        if isinstance(base, Variable):
            is_local = base in self._frame.offsets
        else:
            is_local = "::func" in opcode or (self._frame.pointer is not None and "::entry" not in opcode)
        if not is_local and opcode.startswith("st."):
            raise LoadError("a kernel's parameters are read-only; copy this one to a .local variable")
        return _PARAM_SPACE.sub(".local", opcode) if is_local else opcode

    def _computed(self, op: Op, opcode: str, type: str, *sources: Operand) -> Register:
        result = Register("temporary", type)
        self._bind(Instruction(opcode, (result, *sources), op.instruction.line, op.instruction.source))
        return result

    def _operand(self, op: Op, parameter: Parameter, operand: Operand) -> None:
        role = parameter.role
        if role is Role.ADDRESS:
            self._address(op, parameter, operand)
        elif role is Role.CONSTANT:
            if not isinstance(operand, Integer):
                raise _Mismatch(f"operand {parameter.name} must be an integer constant")
            _add(op, parameter, Known(operand.value))
        elif role is Role.LABEL:
            _add(op, parameter, self._label(parameter, operand))
        elif parameter.inner:
            (second,) = parameter.inner
            if not isinstance(operand, syntax.Pair) and not second.is_optional:
                raise _Mismatch(f"the destination must be written as {parameter.name}|{second.name}")
            self._values(op, parameter, operand.first if isinstance(operand, syntax.Pair) else operand)
            if isinstance(operand, syntax.Pair):
                self._values(op, second, operand.second)
        else:
            self._values(op, parameter, operand)

    def _label(self, parameter: Parameter, operand: Operand) -> Label | Targets:
        if "*" not in parameter.marks and isinstance(operand, Label):
            return operand
        if "*" in parameter.marks and isinstance(operand, syntax.Group):
            if id(operand) not in self._tables:
                self._tables[id(operand)] = Targets([i if isinstance(i, Label) else None for i in operand.items])
            return self._tables[id(operand)]
        raise _Mismatch(f"operand {parameter.name} must be a {'list of labels' if parameter.marks else 'label'}")

    def _values(self, op: Op, parameter: Parameter, operand: Operand) -> None:
        operands = operand.items if type(operand) is syntax.Vector else (operand,)
        if len(operands) != parameter.count and not (type(operand) is syntax.Sink and parameter.role is Role.WRITE):
            raise _Mismatch(f"operand {parameter.name} must hold {parameter.count} values, not {len(operands)}")
        bits = TYPE_BITS[parameter.type]
        for one in operands * (parameter.count // len(operands)):
            if type(one) is Register and TYPE_BITS[one.type] == bits:
                _add(op, parameter, one)
                continue
            item = self._value(op, parameter, one)
            if type(item) is Uniform and "&" in parameter.marks:
                item = self._computed(op, f"mov.b{bits}" if bits > 1 else "mov.pred", parameter.type, one)
            _add(op, parameter, item)

    def _value(self, op: Op, parameter: Parameter, operand: Operand) -> Item:
        bits = TYPE_BITS[parameter.type]
        if isinstance(operand, Register):
            held = TYPE_BITS[operand.type]
            if held != bits and not ("~" in parameter.marks and held > bits > 1):
                raise _Mismatch(f"{operand.name} is .{operand.type}, but operand {parameter.name} is .{parameter.type}")
            return operand
        if isinstance(operand, syntax.Modified):
            is_negation = (operand.prefix, operand.selector, bits, parameter.role) == ("!", "", 1, Role.READ)
            if not is_negation and ("." not in parameter.marks or operand.prefix == "!"):
                raise _Mismatch(f"operand {parameter.name} takes no prefix or selector")
            op.decorations = (op.decorations or {}) | {len(op.items): (operand.prefix, operand.selector)}
            return self._value(op, parameter, operand.register)
        if isinstance(operand, syntax.Sink) and parameter.role is Role.WRITE:
            return None
        if parameter.is_written or bits > 64 or "%" in parameter.marks:
            raise _Mismatch(f"operand {parameter.name} must be a register")
        if isinstance(operand, Integer | syntax.Real):
            return Uniform("constant", _constant_bits(operand, parameter), bits)
        if isinstance(operand, syntax.Special):
            return self._special(op, operand.name, bits)
        if isinstance(operand, syntax.Symbol) and bits >= 16:
            return self._symbol_value(op, operand, bits)
        if isinstance(operand, syntax.Displaced) and bits >= 16:
            return self._computed(op, f"add.u{bits}", f"u{bits}", operand.register, Integer(operand.offset))
        raise _Mismatch(f"operand {parameter.name} must be a .{parameter.type} register or constant")

    def _special(self, op: Op, name: str, bits: int) -> Register | Uniform:
        self.specials.add(name)
        if _CLUSTER_SPECIAL.match(name) and not self._target.has("sm_90"):
            raise LoadError(f"{name} needs sm_90 or later, but the target is {self._target}")
        if (bits == 1) != (name == "%is_explicit_cluster"):
            raise _Mismatch(f"{name} is not of this operand's type")
        if name in LAUNCH_SPECIALS or name in BLOCK_SPECIALS:
            return Uniform("block", getattr(Block, name).offset, bits)
        if name.startswith("%reserved_smem_offset_"):
            return Uniform("shared", _RESERVED_SHARED[name.rpartition("_")[2]], bits)
        if _ZERO_SPECIAL.fullmatch(name):
            return Uniform("constant", 0, bits)
        if name not in LANE_REGISTERS and name not in TIMERS:
            raise LoadError(f"the special register {name} is not supported")
        register = LANE_REGISTERS.get(name) or self._computed(op, name, TIMERS[name])
        if bits > TYPE_BITS[register.type]:
            raise _Mismatch(f"{name} has only {TYPE_BITS[register.type]} bits")
        return register

    def _location(self, target: Variable | syntax.Function) -> tuple[Register | Uniform, int]:
        """A base and an offset, in the target's own state space."""
        if isinstance(target, Variable):
            if target in self._frame.offsets:
                return self._frame.pointer or Uniform("constant", 0), self._frame.offsets[target]
            if target in self._places.params:
                return Uniform("constant", 0), self._places.params[target]
            if target in self._places.shared:
                return Uniform("shared", 0), self._places.shared[target]
        return Uniform("constant", self._image.address_of(target)), 0

    def _space_of(self, variable: Variable) -> str:
        return "local" if variable in self._frame.offsets else variable.space

    def _symbol_value(self, op: Op, symbol: syntax.Symbol, bits: int) -> Register | Uniform:
        if symbol.generic and isinstance(symbol.target, Variable):
            plain = syntax.Symbol(symbol.target, symbol.offset)
            return self._computed(op, f"cvta.{self._space_of(symbol.target)}.u{bits}", f"u{bits}", plain)
        base, offset = self._location(symbol.target)
        if isinstance(base, Uniform):
            return Uniform(base.kind, (base.value + offset + symbol.offset) % (1 << 64), bits)
        address = self._computed(op, "add.u32", "u32", base, Integer(offset + symbol.offset))
        return address if bits == 32 else self._computed(op, f"cvt.u{bits}.u32", f"u{bits}", address)

    def _address(self, op: Op, parameter: Parameter, operand: Operand) -> None:
        if not isinstance(operand, syntax.Address):
            raise _Mismatch(f"operand {parameter.name} must be an address in brackets")
        base: Register | Uniform
        offset = operand.offset
        if operand.base is None:
            base, offset = Uniform("constant", offset % (1 << 64)), 0
        elif isinstance(operand.base, Register):
            base = operand.base
            if not 16 <= TYPE_BITS[base.type] <= 64:
                raise _Mismatch(f"{base.name} is .{base.type}, which cannot hold an address")
        elif self._is_in_named_space(op, operand.base):
            base, start = self._location(operand.base)
            offset += start
        else:
            base = self._symbol_value(op, syntax.Symbol(operand.base, generic=True), 64)
        if not -(1 << 31) <= offset < 1 << 32:
            raise LoadError(f"the offset {offset} does not fit 32 bits; add it to the register first")
        _add(op, parameter, base)
        _add(op, parameter, Offset((offset + (1 << 31)) % (1 << 32) - (1 << 31)))
        for inner, extra in _matched(parameter.inner, operand.rest):
            self._operand(op, inner, extra)

    def _is_in_named_space(self, op: Op, variable: Variable) -> bool:
        """Otherwise the instruction takes a generic address."""
        space, named = self._space_of(variable), _NAMED_SPACE.findall(op.form.opcode)
        if named and space not in named and op.mnemonic in ("ld", "st", "atom", "red"):
            problem = f"{op.form.opcode} is for another space"
            raise LoadError(f"{variable.name} is a .{variable.space} variable, but {problem}")
        return space in named or space == "global"


def _as_assembled(guarded: Instruction) -> list[Instruction]:
    """ptxas loses the guard of testp, and that of the two steps by which set makes a float of its mask."""
    unguarded = replace(guarded, guard=None, guard_negated=False)
    if guarded.opcode.startswith("testp."):
        return [unguarded]
    as_mask, count = _SET_OF_F32.subn(r"\1.s32\2", guarded.opcode)
    if not count or not guarded.operands:
        return [guarded]
    result, mask = guarded.operands[0], Register("mask", "s32")
    return [
        replace(unguarded, opcode="mov.b32", operands=(mask, result)),
        replace(guarded, opcode=as_mask, operands=(mask, *guarded.operands[1:])),
        replace(unguarded, opcode="abs.s32", operands=(mask, mask)),
        replace(unguarded, opcode="cvt.rn.f32.s32", operands=(result, mask)),
    ]


def _add(op: Op, parameter: Parameter, item: Item) -> None:
    op.items.append(item)
    op.parameters.append(parameter)


def _matched(parameters: Sequence[Parameter], operands: Sequence[Operand]) -> zip[tuple[Parameter, Operand]]:
    if len(parameters) != len(operands):
        optional = [parameter for parameter in parameters if parameter.is_optional]
        spare = len(operands) - (len(parameters) - len(optional))
        if not 0 <= spare <= len(optional):
            counts = f"{len(parameters) - len(optional)} to {len(parameters)}" if optional else len(parameters)
            raise _Mismatch(f"takes {counts} operands, not {len(operands)}")
        parameters = [parameter for parameter in parameters if parameter not in optional[spare:]]
    return zip(parameters, operands, strict=True)


def _constant_bits(operand: Integer | syntax.Real, parameter: Parameter) -> int:
    type, bits = parameter.type, TYPE_BITS[parameter.type]
    if isinstance(operand, Integer):
        if type in ("f32", "f64"):
            raise _Mismatch(f"operand {parameter.name} is .{type}; write {operand.value}.0, not {operand.value}")
        return (0xFFFF_FFFF if operand.value else 0) if bits == 1 else operand.value % (1 << bits)
    if operand.width == bits or type == "f64":  # ptxas does not convert `0f...` for an f64 operand
        return operand.bits
    if type not in ("f32", "f64"):
        raise _Mismatch(f"operand {parameter.name} is .{type}, which takes no {operand.width}-bit floating constant")
    with np.errstate(all="ignore"):
        return int.from_bytes(np.array(as_float(operand), f"f{bits // 8}").tobytes(), "little")


def _unskipped(body: Sequence[Op | Label]) -> Iterator[Op]:
    """The ops, but for those that a jump passes on its way to a use of their first operand, which a check reports."""
    labels = {label: at for at, label in enumerate(body) if type(label) is Label}
    last_uses = {r: at for at, op in enumerate(body) if type(op) is Op for r in op.items if type(r) is Register}
    landings = [len(body)]
    for at, op in enumerate(body):
        while landings[0] <= at:
            heapq.heappop(landings)
        if type(op) is Op and op.items:
            if type(first := op.items[0]) is Register and last_uses[first] < landings[0]:
                yield op
            elif type(first) is Label and first in labels:
                heapq.heappush(landings, labels[first])


def without_aliases(body: Sequence[Op | Label], param_bytes: int) -> tuple[list[Op | Label], list[Op]]:
    """Drops the ops that only name a constant, a parameter or a special register, and gives those too.

    A register that is written once, with such a value, holds it wherever it is read.
    """
    ops = [op for op in body if type(op) is Op]
    writers = Counter(register for op in ops for register in op.writes())
    in_place = {item for op in ops for item, p in zip(op.items, op.parameters, strict=True) if "&" in p.marks}
    guards = {op.guard for op in ops}
    aliases: dict[Item, Register | Uniform] = {}
    dropped: dict[Op, None] = {}
    for op in _unskipped(body):
        register = op.items[0] if 2 <= len(op.items) <= 3 else None
        if type(register) is Register and writers[register] == 1 and not op.guard and not op.decorations:
            value = _fixed_value(op, TYPE_BITS[register.type], aliases, param_bytes)
            if value and register not in in_place and register not in guards and register is not STACK_POINTER:
                aliases[register] = value
                dropped[op] = None
    for op in ops:
        items = [aliases.get(item, item) if type(item) is Register else item for item in op.items]
        if items != op.items and op not in dropped:
            op.items, op.named = items, op.items
    return [op for op in body if op not in dropped], list(dropped)


def _fixed_value(
    op: Op, bits: int, aliases: dict[Item, Register | Uniform], param_bytes: int
) -> Register | Uniform | None:
    source = aliases.get(op.items[1], op.items[1])
    if bits != TYPE_BITS[op.parameters[0].type] or bits > 64:
        return None
    if len(op.items) == 2 and (op.mnemonic == "mov" or op.form.opcode in _COPIES):
        if type(source) is Uniform:
            return source
        return source if type(source) is Register and source in _FIXED_REGISTERS and bits == 32 else None
    offset = op.items[-1]
    if op.mnemonic == "ld" and op.form.space.startswith("param") and type(offset) is Offset:
        place = source.value + offset.value if type(source) is Uniform and source.kind == "constant" else -1
        if 0 <= place <= param_bytes - bits // 8 and place % (bits // 8) == 0:
            return Uniform("block", UNIFORMS_AT + place, bits)  # each block has a copy of the parameters there
    return None
