"""What a kernel's registers may hold and where their values go, whatever the order of its instructions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias, TypeVar

from warpglass.engine.program.ops import Item, Op, Uniform
from warpglass.engine.program.program import Program
from warpglass.isa.registry import Form
from warpglass.isa.signature import Role
from warpglass.ptx.syntax import Address, Register, Symbol, Variable


class LocalArray(NamedTuple):
    """The compiler puts a function's arrays in one variable, and takes the address of each from the register %SPL."""

    depot: Variable
    start: int
    end: int = 0


Root: TypeAlias = Variable | LocalArray | int  # the last is the offset of a pointer among the kernel's parameters

Node = TypeVar("Node")

_NUMBER, _UNKNOWN = 1, 2  # the bits after these stand for roots
_CHOOSES = ("mov", "selp", "min", "max", "cvt", "cvta", "mapa", "shfl")
_DISPLACES = ("add", "sub", "mad", "and", "or", "xor")
_SMALL_MASK = 1 << 16
_POINTER_BYTES = 8


def items_of(op: Op) -> list[Item]:
    """With the registers that the PTX names, and not their aliases."""
    return op.named or op.items


def operands(op: Op, *names: str) -> list[Item]:
    return [item for item, parameter in zip(items_of(op), op.parameters, strict=True) if parameter.name in names]


def registers_in(items: Iterable[Item]) -> list[Register]:
    return [item for item in items if isinstance(item, Register)]


@cache
def _address_names(form: Form) -> list[str]:
    return [parameter.name for parameter in form.parameters if parameter.role is Role.ADDRESS]


def addresses(op: Op) -> list[tuple[str, Register | Variable | None]]:
    """The name and the base of each address operand."""
    if not (names := _address_names(op.form)):
        return []
    return list(zip(names, (each.base for each in op.instruction.operands if isinstance(each, Address)), strict=False))


def parameter_loads(ops: Iterable[Op], offsets: Mapping[Variable, int]) -> Iterator[tuple[Register, int]]:
    """The registers that get eight bytes of the kernel's parameters, with the offset of those."""
    for op in ops:
        if op.mnemonic == "ld" and op.form.type.endswith("64"):
            address = op.instruction.operands[1]
            if isinstance(address, Address) and isinstance(address.base, Variable) and address.base in offsets:
                for index, item in enumerate(operands(op, "d")):
                    if isinstance(item, Register):
                        yield item, offsets[address.base] + address.offset + index * _POINTER_BYTES


def closure(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(start)
    pending = list(found)
    while pending:
        added = set(step(pending.pop())) - found
        found |= added
        pending += added
    return found


def inputs_of(results: Iterable[Register], ops: Iterable[Op]) -> set[Register]:
    """The registers that these are computed from, back to where they were loaded."""
    sources: dict[Register, list[Register]] = defaultdict(list)
    for op in ops:
        if not addresses(op):
            for register in op.writes():
                sources[register] += op.reads()
    return closure(results, sources.__getitem__)


class Provenance:
    """Which variable or pointer argument each address is derived from. An address must stay within that one."""

    def __init__(self, ops: Sequence[Op], offsets: Mapping[Variable, int], pointers: Collection[int]) -> None:
        self._bits: dict[Root, int] = {}
        self._held: dict[Item, int] = defaultdict(int)
        self._depots: dict[Item, Variable] = {}
        derived = []
        for op in ops:
            if op.mnemonic in _CHOOSES or op.mnemonic in _DISPLACES or op.mnemonic in ("neg", "not"):
                derived.append((op, list(op.writes()), self._sources(op)))
                continue
            loaded = {register: at for register, at in parameter_loads([op], offsets) if at in pointers}
            for register in op.writes():
                self._held[register] |= self._bit(loaded[register]) if register in loaded else _NUMBER
        written = {register for op in ops for register in op.writes()}
        self._held.update({register: _NUMBER for op in ops for register in op.reads() if register not in written})
        while sum(self._derive(*step) for step in derived):
            pass

    def _bit(self, root: Root) -> int:
        return self._bits.setdefault(root, _UNKNOWN << 1 + len(self._bits))

    def _sources(self, op: Op) -> list[Register | int]:
        """Constants are given as what they hold."""
        target = next((each.target for each in op.instruction.operands if isinstance(each, Symbol)), None)
        if target is not None:
            if op.mnemonic not in ("mov", "cvta") or not isinstance(target, Variable):
                return [_UNKNOWN]
            self._depots |= {register: target for register in op.writes() if register.name == "%SPL"}
            return [self._bit(target)]
        depot = self._depots.get(items_of(op)[1]) if op.mnemonic == "add" else None
        if depot and type(at := items_of(op)[2]) is Uniform:
            return [self._bit(LocalArray(depot, at.value))]
        names = "abc" if op.mnemonic == "mad" else "a" if op.mnemonic == "shfl" else "ab"
        items = operands(op, *names)
        is_low_bits = op.mnemonic == "and" and any(type(i) is Uniform and i.value < _SMALL_MASK for i in items)
        return [_NUMBER] if is_low_bits else [item if isinstance(item, Register) else _NUMBER for item in items]

    def _derive(self, op: Op, results: list[Register], sources: list[Register | int]) -> bool:
        values = [self._held[source] if isinstance(source, Register) else source for source in sources]
        result = 0
        for value in values:
            result |= value
        if op.mnemonic not in _CHOOSES:
            subtracted = {"sub": values[1:], "mad": values[:2], "neg": values, "not": values}.get(op.mnemonic, ())
            result = result & ~_NUMBER | all(value & _NUMBER for value in values)
            result |= _UNKNOWN * any(value & ~_NUMBER for value in subtracted)
        changed = [register for register in results if result & ~self._held[register]]
        for register in changed:
            self._held[register] |= result
        return bool(changed)

    def _completed(self, root: Root) -> Root:
        if not isinstance(root, LocalArray):
            return root
        starts = [each.start for each in self._bits if isinstance(each, LocalArray) and each.depot is root.depot]
        return root._replace(end=min((start for start in starts if start > root.start), default=root.depot.size))

    def roots(self, base: Register | Variable | None) -> frozenset[Root]:
        """None at all if the address may come from anywhere else."""
        if isinstance(base, Variable):
            return frozenset([base])
        held = self._held[base]
        is_bounded = not held & (_NUMBER | _UNKNOWN)
        return frozenset(self._completed(root) for root, bit in self._bits.items() if is_bounded and held & bit)


def updates_argument(program: Program, pointers: Collection[int]) -> bool:
    """Whether a kernel may both read and write what one of the parameters at these offsets points to."""
    ops = [*program.dropped, *program.assembly.ops.values()]
    provenance, read, written = Provenance(ops, program.places.params, pointers), set[Root](), set[Root]()
    for op in ops:
        for _, base in addresses(op) if "global" in op.form else ():
            roots = provenance.roots(base)
            read |= roots if op.mnemonic != "st" else set()
            written |= roots if op.mnemonic in ("st", "atom", "red") else set()
    return not read.isdisjoint(written)
