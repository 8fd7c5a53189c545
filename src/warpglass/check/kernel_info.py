"""The tables through which native code knows each op of a kernel."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from ctypes import sizeof
from functools import cached_property
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from warpglass.check.dataflow import (
    Provenance,
    Root,
    addresses,
    closure,
    items_of,
    operands,
    parameter_loads,
    registers_in,
)
from warpglass.check.findings import Side
from warpglass.check.idioms import (
    offset_of,
    read_groups,
    traits_of,
    unawaited_tensor_loads,
    updates_in_place,
    used_bytes_of,
)
from warpglass.check.native.instrumentation import Instrumentation
from warpglass.check.native.state import (
    GROUP_AT,
    LEADS,
    PROPAGATES,
    READ_GROUPS,
    Exemption,
    OpInfo,
    RegisterShadow,
    Roles,
    Rule,
    Trait,
)
from warpglass.engine.program.binding import LANE_REGISTERS
from warpglass.engine.program.blocks import BasicBlock
from warpglass.engine.program.calls import STACK_POINTER
from warpglass.engine.program.ops import Item, Known, Op
from warpglass.engine.program.program import Program
from warpglass.isa.machine import ALL_LANES
from warpglass.isa.registry import Form, Unit
from warpglass.isa.signature import Role
from warpglass.isa.tma.layout import MAP_BYTES
from warpglass.ptx.steering import THROUGH_OBJECTS
from warpglass.ptx.syntax import Register, Variable

_CONSTANT, _SINK = 0, 1  # the shadows of what is no register
TENSOR = 2  # stands for an operand: the memory that a tensor map describes
_PACKS = ("mov", "cvt", "prmt", "bfi", "shf", "lop3", "slct")
_WHOLE_WARP = ("vote", "match", "elect", "movmatrix")
_HINTS = ("prefetch", "prefetchu", "applypriority", "discard", "createpolicy", "ldmatrix", "nanosleep")
_ORDER_DEPENDENT = ("%clock", "%globaltimer", "sust", "sured", "multimem", "fabric")
_OP_INFO, _SHADOW = np.dtype(OpInfo), np.dtype(RegisterShadow)

_instrumentations = WeakKeyDictionary[Program, Instrumentation]()


class Reference(NamedTuple):
    """An op's address operand."""

    number: int
    operand: int
    space: str  # as the opcode names it; empty if it is generic
    writes: bool


def _is_wgmma(op: Op) -> bool:
    return op.form.opcode.startswith("wgmma.mma_async")


def _is_global_atomic(form: Form) -> bool:
    return "cp.reduce" in form.opcode or (form.definition.mnemonic in ("atom", "red") and "shared" not in form.opcode)


def _may_acquire(form: Form) -> bool:
    return "fence" in form.opcode.removeprefix("wgmma.fence") or form.get("order") in ("acquire", "acq_rel")


def _read_items(op: Op) -> list[Item]:
    return [item for item, parameter in zip(items_of(op), op.parameters, strict=True) if parameter.role is Role.READ]


def _rule(op: Op) -> tuple[Rule, Sequence[Item]]:
    """With the sources that it applies to. Any other register that a memory or control op reads must be defined."""
    mnemonic, read = op.mnemonic, _read_items(op)
    if _is_wgmma(op):
        return Rule.WGMMA, operands(op, "a")
    if mnemonic == "shfl":
        return Rule.SHUFFLE, operands(op, "a")
    if mnemonic == "mma" and ".m16n8" in op.form.opcode and op.form.c == op.form.d in ("f16", "f32"):
        return Rule.FRAGMENTS, operands(op, "a", "b", "c")
    if op.form.unit is Unit.TENSOR:
        return (Rule.DEFINED, operands(op, "r")) if mnemonic == "tcgen05" else (Rule.MATRIX, operands(op, "c"))
    if mnemonic in _WHOLE_WARP or mnemonic in _HINTS:
        return Rule.DEFINED, list(op.reads())
    if op.form.unit in (Unit.MEMORY, Unit.TMA, Unit.CONTROL):
        return Rule.DEFINED, operands(op, "b", "c", "r") if addresses(op) else []
    if mnemonic in ("selp", "and") or op.form.opcode == "or.pred":
        return Rule.SELECT if mnemonic == "selp" else Rule.LOGIC, read
    if mnemonic == "or" and len(registers_in(read)) == len(read):
        return Rule.OVERLAY, read
    if mnemonic == "mov" and registers_in(read) and len(read) <= len(operands(op, "d")):
        return Rule.COPY, read
    return Rule.ALL if mnemonic in _PACKS and len(read) > 1 else Rule.ANY, registers_in(read)


def _references(number: int, op: Op) -> list[tuple[Reference, Register | Variable | None]]:
    if op.mnemonic == "tcgen05":  # its addresses are of Tensor Memory or of other blocks, and the engine bounds them
        return []
    form, found = op.form, []
    is_copy = any(name in ("to", "source") for name, _ in addresses(op))
    spaces = [part.partition(":")[0] for part in form.opcode.split(".")]
    space = next((part for part in spaces if part in ("global", "shared", "local", "const", "param")), "")
    space = "global" if space == "const" else space  # constant memory is checked at its generic addresses
    for name, base in addresses(op):
        writes = name == "to" or op.mnemonic in ("st", "atom", "red", "stmatrix", "tensormap") or "store" in spaces
        if name == "map" and op.mnemonic == "cp":
            found.append((Reference(number, TENSOR, "global", bool(operands(op, "source"))), base))
        elif name != "bar" and op.mnemonic != "fence":
            own_space = "" if is_copy and name == "source" else space
            found.append((Reference(number, int(name == "source"), own_space, writes and name != "source"), base))
    return found


def _tracked_from_the_start(program: Program, ops: Sequence[Op]) -> tuple[list[Register], list[Register]]:
    """The registers that may be read before they are written, and those that asynchronous work takes, with copies."""
    given = {*LANE_REGISTERS.values(), STACK_POINTER}
    asynchronous = [op for op in ops if op.form.unit is Unit.TENSOR or op.mnemonic == "tcgen05"]
    taken = [register for op in asynchronous if _is_wgmma(op) for register in registers_in(operands(op, "a", "d"))]
    taken += unawaited_tensor_loads(block for body in program.bodies for block in body.blocks if asynchronous)
    copies: dict[Register, list[Register]] = defaultdict(list)
    for op in ops if taken else ():
        for register in op.reads() if op.mnemonic == "mov" else ():
            copies[register] += op.writes()
    return [register for register in program.unset if register not in given], list(closure(taken, copies.__getitem__))


def _operand_lists(op: Op, rule: Rule, sources: Sequence[Item]) -> list[Sequence[Item]]:
    """The guard, what must be defined, the sources and the results."""
    results = [item for item, parameter in zip(op.items, op.parameters, strict=True) if parameter.is_written]
    used: list[Item] = []
    if rule in (Rule.WGMMA, Rule.DEFINED):
        others = {*sources, op.guard, *(results if rule is Rule.WGMMA else ())}
        used += [base for _, base in addresses(op) if isinstance(base, Register) and op.mnemonic not in _HINTS]
        used += [register for register in op.reads() if register not in others and register not in used]
    return [[op.guard] if op.guard else [], used, sources, results]


class KernelInfo:
    """All that does not depend on a launch's arguments. It keeps no reference to the program.

    Arithmetic runs on the plain handlers, until one of its registers is tracked.
    """

    def __init__(self, program: Program, exemptions: Exemption) -> None:
        self.exemptions = exemptions
        self._assembly, self._functions, self._stored = program.assembly, program.image.functions, program.registers
        if program not in _instrumentations:  # a strict check runs the same code
            _instrumentations[program] = Instrumentation(program)
        self.instrumentation = _instrumentations[program]
        self.ops, self._dropped = list(self._assembly.ops.values()), program.dropped
        self.forms = list({variant.form.opcode: variant.form for variant in self._assembly.variants}.values())
        self._opcodes = "".join(f" {form.opcode}" for form in self.forms)
        self._places = {op: place for place, op in self._assembly.ops.items()}
        self._indices = {op: index for index, op in enumerate(self.ops)}
        self.table = np.zeros(len(self.ops), _OP_INFO)
        self.op_flags = np.zeros(len(self._assembly.words) // 2 + 1, np.uint8)  # for the op at each eight bytes of code
        self.numbers = np.zeros(len(self.op_flags), np.uint32)
        self.numbers[np.array(list(self._assembly.ops)) >> 3] = np.arange(len(self.ops))
        self.sides: dict[tuple[int, str], Side] = {}  # by an op's place and its action
        self._roots: dict[frozenset[int], dict[frozenset[Root], list[Reference]]] = {}
        params, blocks = program.places.params, [block for body in program.bodies for block in body.blocks]
        self.pointer_offsets = {offset for _, offset in parameter_loads([*self._dropped, *self.ops], params)}
        self.pointer_offsets |= {offset for parameter, offset in params.items() if parameter.size == MAP_BYTES}
        self._describe_accesses()
        updates = updates_in_place(program, self.ops) if Exemption.UNUSED_LOAD in exemptions else []
        self.updates = [(self._indices[load], self._indices[store], pointers) for load, store, pointers in updates]
        self._list_words(blocks)
        self._begin_tracking(program)
        self.global_atomics = [form for form in self.forms if _is_global_atomic(form)]
        self.guesses_unwritten = True  # that an array which is read first is never written, until that has been wrong
        self.needs_one_thread = program.polls_memory or any(map(self._depends_on_order, self._observed))

    def uses(self, *opcodes: str) -> bool:
        return any(f" {opcode}" in self._opcodes for opcode in opcodes)

    def references(self, program: Program, pointers: frozenset[int]) -> dict[frozenset[Root], list[Reference]]:
        """Address operands by what they derive from, when the parameters at these offsets are pointers."""
        if pointers not in self._roots:
            provenance = Provenance([*self._dropped, *self.ops], program.places.params, pointers)
            grouped = self._roots[pointers] = defaultdict(list)
            for number, op in enumerate(self.ops):
                is_pointer = addresses(op) and op.mnemonic not in THROUGH_OBJECTS
                for reference, base in _references(number, op) if is_pointer else ():
                    grouped[provenance.roots(base)].append(reference)
        return self._roots[pointers]

    def _depends_on_order(self, op: Op) -> bool:
        """Whether an op can tell which clusters ran before its own, or does what could not be undone."""
        if op.mnemonic == "call":
            services = [self._functions[item.value].name for item in op.items if isinstance(item, Known)]
            return any(name != "__assertfail" for name in services)
        observes = self.table["traits"][self._indices[op]] & Trait.OBSERVES and not op.form.space.startswith("shared")
        return bool(observes) or op.form.opcode.startswith(_ORDER_DEPENDENT)

    def _describe_accesses(self) -> None:
        table, sites, read = self.table, dict[object, int](), {register for op in self.ops for register in op.reads()}
        self._observed = [self._assembly.ops[place] for place in self.instrumentation.observed]
        table["site"] = [sites.setdefault(op.instruction.source or op.instruction.line, len(sites)) for op in self.ops]
        traits, used_bytes = table["traits"], table["used_bytes"]
        for op, found in traits_of(self.ops, read, Exemption.GUESSED_COMPARAND in self.exemptions):
            traits[self._indices[op]] = found
            used_bytes[self._indices[op]] = used_bytes_of(op, read) if op.mnemonic == "ld" else 0
        acquires = self.uses("membar") or any(map(_may_acquire, self.forms))
        self.publishes = acquires and bool((traits & Trait.OBSERVES).any())

    def _list_words(self, blocks: Sequence[BasicBlock]) -> None:
        """The members of each group of reads, and then room for each op's Roles."""
        words: list[int] = []
        for block in blocks if self.uses("ld.shared") else ():
            for index, group in enumerate(read_groups(block, READ_GROUPS)):
                if len(group) > 1:
                    info = self.table[self._indices[group[0]]]
                    steps = [offset_of(op) - offset_of(group[0]) for op in group]
                    info["members"], info["member_count"] = len(words), len(group)
                    info["lowest_step"], info["highest_step"] = min(steps), max(steps)
                    for op, step in zip(group, steps, strict=True):
                        words += self._places[op], step % (1 << 32)
                        self.op_flags[self._places[op] >> 3] = 1 + index % READ_GROUPS << GROUP_AT
                    self.op_flags[self._places[group[0]] >> 3] |= LEADS
        ends = np.cumsum([len(words), *(sizeof(Roles) // 4 + 2 * len(op.items) + 2 for op in self.ops)])
        self.table["operands"], self.operands = ends[:-1], np.zeros(ends[-1], np.uint32)
        self.operands[: len(words)] = words

    def _begin_tracking(self, program: Program) -> None:
        self._shadows: dict[Register, int] = {}
        self._lock, self.tracked = threading.Lock(), np.zeros(_SINK + 1 + len(self._stored), np.uint8)
        unset, taken = _tracked_from_the_start(program, self.ops)
        numbers = [self._shadow(register) for register in (*unset, *taken)]
        self.initial_shadows = np.zeros(max(numbers, default=-1) + 1, _SHADOW)
        self.initial_shadows["undefined"][numbers[: len(unset)]] = ALL_LANES
        for op in self._observed:
            if any(op.writes()):  # a load may be where the first undefined value comes from
                self._describe_registers(op)
        self._propagate_through(op for register in (*unset, *taken) for op in self._users[register])
        self.tracked[[_CONSTANT, _SINK, *numbers]] = 1

    def track(self, number: int) -> None:
        """A register, by its shadow's number, has got an undefined value."""
        with self._lock:
            self._propagate_through(self._users[next(islice(self._shadows, number - _SINK - 1, None))])
            self.tracked[number] = 1

    @cached_property
    def _users(self) -> dict[Register, list[Op]]:
        users = defaultdict(list)
        for op in self.ops:
            for register in registers_in([op.guard, *op.items]):
                users[register].append(op)
        return users

    def _propagate_through(self, ops: Iterable[Op]) -> None:
        """Other threads may be running the code."""
        places = [place for place in {self._places[op] for op in ops} if not self.op_flags[place >> 3] & PROPAGATES]
        for place in places:
            self._describe_registers(self._assembly.ops[place])
            self.op_flags[place >> 3] |= PROPAGATES
        self.instrumentation.attach_stubs(places)

    def _shadow(self, item: Item, otherwise: int = _CONSTANT) -> int:
        if not isinstance(item, Register) or item not in self._stored:
            return otherwise
        return self._shadows.setdefault(item, _SINK + 1 + len(self._shadows))

    def _describe_registers(self, op: Op) -> None:
        rule, sources = _rule(op)
        *reads, results = lists = _operand_lists(op, rule, sources)
        words = [rule, len(operands(op, "a")) if op.mnemonic == "mma" else 0, *map(len, lists)]
        words += [self._shadow(item) for items in reads for item in items] + [self._shadow(r, _SINK) for r in results]
        start = self.table["operands"][self._indices[op]]
        self.operands[start : start + len(words)] = words
