"""Patterns among a kernel's memory ops that change how the checker treats them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from warpglass.check.dataflow import addresses, inputs_of, items_of, operands, parameter_loads, registers_in
from warpglass.check.native.forms import STATEFUL
from warpglass.check.native.state import SCOPE_AT, Scope, Trait
from warpglass.engine.program.blocks import BasicBlock
from warpglass.engine.program.ops import Item, Offset, Op
from warpglass.engine.program.program import Program
from warpglass.isa.signature import value_type
from warpglass.ptx.syntax import Register

_STRONG_ORDERS = ("volatile", "relaxed", "acquire")
_SYNCHRONISING = ("bar", "barrier", "mbarrier", "atom", "red", "fence", "membar", "call")
_Offsets: TypeAlias = dict[BasicBlock | None, int]


class Update(NamedTuple):
    """A load and a store of one address, if the parameters at each of these pairs of offsets are equal."""

    load: Op
    store: Op
    pointers: list[tuple[int, int]]


def _is_plain(op: Op, mnemonic: str, space: str = "") -> bool:
    is_weak = op.mnemonic == mnemonic and op.form.order in ("", "weak")
    return is_weak and space in ("", op.form.space.removesuffix("::cta"))


def offset_of(op: Op) -> int:
    return next(item.value for item in op.items if isinstance(item, Offset))


def traits_of(ops: Sequence[Op], read: Container[Item], grants_guesses: bool) -> Iterator[tuple[Op, int]]:
    """What the use of an access's value says of it. `read` has the registers that any op reads."""
    accesses = [op for op in ops if op.mnemonic in ("ld", "st", "atom")]
    is_volatile = any(op.form.get("order") == "volatile" for op in accesses)
    deciding = inputs_of([op.guard for op in ops if op.guard], ops) if is_volatile else set()
    guesses = [register for op in accesses if "cas" in op.form for register in registers_in(operands(op, "b"))]
    guessed = inputs_of(guesses, ops) if guesses and grants_guesses else set()
    for op in accesses:
        order, results = op.form.get("order"), set(op.writes())
        is_strong = op.mnemonic == "atom" or (op.mnemonic == "ld" and order in _STRONG_ORDERS)
        traits = int(Trait.OBSERVES) * (is_strong and any(result in read for result in results))
        traits |= int(Trait.VOLATILE_DATA) * (order == "volatile" and results.isdisjoint(deciding))
        traits |= int(Trait.READ_ONLY) * bool(op.form.get("nc"))
        # A compare-and-swap tests the value that a plain load guessed.
        is_guess = op.mnemonic == "ld" and not is_strong and not results.isdisjoint(guessed)
        yield op, traits | (Scope.GPU << SCOPE_AT) * is_guess


def used_bytes_of(load: Op, read: Container[Item]) -> int:
    """The offset of the last element that anything reads."""
    last = max((index for index, item in enumerate(operands(load, "d")) if item in read), default=0)
    return last * value_type(load.form.type).size


def _parameters(program: Program, ops: Sequence[Op]) -> dict[Item, _Offsets]:
    """The registers that only ever hold a parameter, with its offset for each block that loads one."""
    blocks = {op: block for body in program.bodies for block in body.blocks for op in block.ops}
    found, writes = defaultdict[Item, _Offsets](dict), Counter[Item]()
    for op in (*program.dropped, *ops):
        writes.update(op.writes())
        for register, offset in () if op.guard else parameter_loads([op], program.places.params):
            found[register][blocks.get(op)] = offset
    return {register: offsets for register, offsets in found.items() if len(offsets) == writes[register]}


class _Site(NamedTuple):
    """An address as its parameter, if it has one, and the rest: its other terms, its offset and the access's width."""

    parameter: Item
    rest: tuple[object, ...]


def _site_of(op: Op, sums: Mapping[Item, Sequence[Any]], parameters: Container[Item]) -> _Site:
    base, offset = operands(op, "a")
    terms = sums.get(base, [base])
    pointer = next((term for term in terms if term in parameters), None)
    return _Site(pointer, (*(term for term in terms if term is not pointer), offset, op.form.vec, op.form.type[1:]))


def _paired(read: _Offsets, written: _Offsets) -> list[tuple[int, int]]:
    """The offsets of the parameters that two registers hold at the same time."""
    if len(read) == len(written) == 1:
        return list(zip(read.values(), written.values(), strict=True))
    return [(read[block], written[block]) for block in read] if read.keys() == written.keys() else []


def _overwritten_loads(program: Program, ops: Sequence[Op]) -> Iterator[Update]:
    """Loads of global memory, each with a guarded store that follows with no synchronisation. Their addresses differ at
    most in one parameter, since Inductor passes an array that it updates twice."""
    sums = {items_of(op)[0]: (op.form, *items_of(op)[1:]) for op in ops if op.mnemonic in ("add", "mad")}
    parameters, entering = _parameters(program, ops), defaultdict[BasicBlock, dict[Op, _Site]](dict)

    def overwritten_by(store: Op, loads: dict[Op, _Site]) -> Iterator[Update]:
        written, rest = _site_of(store, sums, parameters)
        for load, read in [(load, site.parameter) for load, site in loads.items() if site.rest == rest]:
            if read is written:
                del loads[load]
                yield Update(load, store, [])
            elif read and written and (pointers := _paired(parameters[read], parameters[written])):
                yield Update(load, store, pointers)

    for block in (block for body in program.bodies for block in body.blocks):
        loads = entering.pop(block, {})
        for op in block.ops:
            if op.mnemonic in _SYNCHRONISING:
                loads.clear()
            elif _is_plain(op, "ld", "global"):
                loads[op] = _site_of(op, sums, parameters)
            elif _is_plain(op, "st", "global") and op.guard:
                yield from overwritten_by(op, loads)
        for successor in block.successors:
            entering[successor] |= loads


def updates_in_place(program: Program, ops: Sequence[Op]) -> list[Update]:
    """Each load whose value only goes to guarded stores, with the one of those that overwrites what it read.

    Triton has every warp load a small block, and only the first store it. What the others read is never used, so the
    store stands for both accesses.
    """
    has_guarded_store = any(op.guard and op.mnemonic == "st" for op in ops)
    updates = list(_overwritten_loads(program, ops)) if has_guarded_store else []
    if not updates:
        return []
    effects = [op for op in ops if op.form.unit in STATEFUL and op.mnemonic != "shfl"]
    stored = {op: operands(op, "b") for op in effects if op.guard and _is_plain(op, "st", "global")}
    others = [register for op in effects for register in op.reads() if register not in stored.get(op, ())]
    used = inputs_of(others, ops)
    return [update for update in updates if used.isdisjoint(update.load.writes())]


def unawaited_tensor_loads(blocks: Iterable[BasicBlock]) -> Iterator[Register]:
    """The results of each tcgen05.ld, unless only arithmetic and other such loads lie between it and its wait."""
    for block in blocks:
        pending: list[Register] = []
        for op in block.ops:
            if op.form.opcode.startswith("tcgen05.ld"):
                pending += op.writes()
            elif op.form.unit in STATEFUL:
                yield from () if "wait::ld" in op.form else pending
                pending = []
        yield from pending


def read_groups(block: BasicBlock, limit: int) -> Iterator[list[Op]]:
    """Like loads of shared memory from one base register, with only arithmetic and other loads between them.

    At most `limit` groups are open at once, and they come in the order of their first loads.
    """
    started: list[list[Op]] = []
    by_base: dict[Item, dict[str, list[Op]]] = defaultdict(dict)
    for op in block.ops:
        is_barrier = op.form.unit in STATEFUL and not _is_plain(op, "ld")
        if is_barrier or len(started) == limit:
            yield from started
            started = []
            by_base.clear()
        if _is_plain(op, "ld", "shared") and not op.guard and isinstance(base := addresses(op)[0][1], Register):
            if op.form.opcode not in by_base[base]:
                started.append(by_base[base].setdefault(op.form.opcode, []))
            by_base[base][op.form.opcode].append(op)
        for register in op.writes() if by_base else ():
            by_base.pop(register, None)
    yield from started
