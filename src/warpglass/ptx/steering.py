"""Which of a kernel's inputs can change the instructions that it issues or the addresses that they touch.

The analysis ignores the order of instructions, so it may name too many inputs. It takes an address to stay within the
parameter or variable that it was computed from.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from warpglass.ptx import syntax
from warpglass.ptx.syntax import Address, Function, Instruction, Operand, Register, Variable

_ANYWHERE = "memory that no parameter or variable names"
_CARRY = "the carry flag"
_POINTER_BYTES, _TENSOR_MAP_BYTES = 8, 128
_PRINTING = {"vprintf", "__assertfail"}
_ALL_OPERANDS_STEER = ("brx", "bar", "barrier", "mbarrier", "nanosleep", "cp", "tensormap", "alloca")
THROUGH_OBJECTS = ("tex", "tld4", "suld", "sust")
_READ_THROUGH_DESCRIPTORS = ("wgmma", "tcgen05", *THROUGH_OBJECTS)
_WRITE_MEMORY = ("st", "stmatrix", "atom", "red", "cp", "wmma")


@dataclass(frozen=True)
class Steering:
    """Parameters by index: those whose `values` steer, and those that point to `contents` which do.

    With `elsewhere`, any memory may steer.
    """

    values: frozenset[int]
    contents: frozenset[int]
    elsewhere: bool


class _Contents(NamedTuple):
    base: Hashable


def steering(kernel: Function) -> Steering:
    body = kernel.body or []
    if _has_calls(body):
        every = frozenset(range(len(kernel.params)))
        return Steering(every, every, True)
    found = _reached(_sinks(body), _dependences(body))
    bases = {node.base for node in found if isinstance(node, _Contents)}
    elsewhere = any(not isinstance(base, Variable) or base.space in ("global", "const") for base in bases)
    return Steering(_parameters_among(found, kernel), _parameters_among(bases, kernel), elsewhere)


def follows_pointers(kernel: Function) -> bool:
    """Whether it may reach global memory that none of its parameters points into."""
    body = kernel.body or []
    if _has_calls(body) or any(each.mnemonic in THROUGH_OBJECTS for each in body):
        return True
    bases = _bases(body)
    for instruction in body:
        spaces = {word.partition(":")[0] for word in instruction.opcode.split(".")}
        if "global" in spaces or not spaces & {"shared", "local", "const", "tcgen05"}:
            for address in _addresses(instruction):
                roots = bases[address.base] if isinstance(address.base, Register) else None
                if roots is not None and (not roots or _ANYWHERE in roots):
                    return True
                if address.rest and not all(_may_be_tensor_map(root) for root in roots or ()):
                    return True
    return False


def written_parameters(kernel: Function) -> frozenset[int] | None:
    """Those that it may write through, by index. None where that could be any."""
    body = kernel.body or []
    if _has_calls(body) or any(each.mnemonic == "sust" for each in body):
        return None
    bases, roots = _bases(body), set[Hashable]()
    for instruction in body:
        words = instruction.opcode.split(".")
        spaces = [word.partition(":")[0] for word in words if word.startswith(("global", "shared", "local"))]
        if words[0] in _WRITE_MEMORY and spaces[:1] in ([], ["global"]) and "load" not in words:
            roots.update(*(bases[each.base] for each in _addresses(instruction)[:1]))
    return _parameters_among(roots, kernel) or None


def address_origins(kernel: Function) -> dict[Instruction, frozenset[int]]:
    """The parameters that each instruction's addresses are computed from, if it takes no pointer from memory."""
    body = kernel.body or []
    if _has_calls(body):
        return {}
    bases, found = _bases(body, scales_pointers=False), {}
    for instruction in body:
        addresses = _addresses(instruction)
        roots = set[Hashable]().union(*(bases[each.base] for each in addresses))
        if roots and _ANYWHERE not in roots and not any(each.rest for each in addresses):
            found[instruction] = _parameters_among(roots, kernel)
    return found


def _parameters_among(names: set[Hashable], kernel: Function) -> frozenset[int]:
    return frozenset(index for index, parameter in enumerate(kernel.params) if parameter in names)


def _may_be_tensor_map(root: Hashable) -> bool:
    return isinstance(root, Variable) and root.space == "param" and root.size >= _TENSOR_MAP_BYTES


def _has_calls(body: list[Instruction]) -> bool:
    """Other than those that only print."""
    calls = (each for each in body if each.mnemonic == "call")
    return any(not {getattr(name, "name", name) for name in _names(each.operands)} & _PRINTING for each in calls)


def _names(operands: Iterable[Operand | Variable | None]) -> Iterator[Hashable]:
    for operand in operands:
        match operand:
            case Register() | Variable():
                yield operand
            case syntax.Modified(register) | syntax.Displaced(register):
                yield register
            case syntax.Symbol(target):
                yield target
            case Address(base, _, rest):
                yield from _names((base, *rest))
            case syntax.Vector(items) | syntax.Group(items):
                yield from _names(items)
            case syntax.Pair(first, second):
                yield from _names((first, second))


def _addresses(instruction: Instruction) -> list[Address]:
    """Reading a parameter counts as a move from it."""
    is_move = instruction.opcode.startswith("ld.param")
    return [] if is_move else [operand for operand in instruction.operands if isinstance(operand, Address)]


def _results(instruction: Instruction) -> list[Hashable]:
    return list(_names(operand for operand in instruction.operands[:1] if not isinstance(operand, Address)))


def _sinks(body: list[Instruction]) -> Iterator[Hashable]:
    for instruction in body:
        steers = instruction.operands if instruction.mnemonic in _ALL_OPERANDS_STEER else _addresses(instruction)
        yield from _names((instruction.guard, *steers))


def _reached(starts: Iterable[Hashable], edges: Mapping[Hashable, set[Hashable]]) -> set[Hashable]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = edges.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def _bases(body: list[Instruction], scales_pointers: bool = True) -> dict[Hashable, set[Hashable]]:
    """What each register may point into. Without `scales_pointers`, whatever is multiplied is taken for an index."""
    flows = defaultdict[Hashable, set[Hashable]](set)
    roots: set[Hashable] = {_ANYWHERE}
    for instruction in body:
        roots.update(filter(_may_be_base, _names(instruction.operands)))
        results = _results(instruction)
        if not _addresses(instruction):
            is_scaled = not scales_pointers and instruction.mnemonic in ("mul", "mad", "shl")
            for source in _names(instruction.operands[3 if is_scaled else 1 :]):
                flows[source].update(results)
            if instruction.opcode == "mov.b64" and isinstance(instruction.operands[1], syntax.Vector):
                flows[_ANYWHERE].update(results)  # a pointer that was loaded in halves
        elif instruction.opcode.endswith(("b64", "u64", "s64")) and instruction.mnemonic != "mbarrier":
            flows[_ANYWHERE].update(results)
    bases = defaultdict[Hashable, set[Hashable]](set)
    for root in roots:
        for name in _reached([root], flows):
            bases[name].add(root)
    return bases


def _may_be_base(name: Hashable) -> bool:
    return isinstance(name, Variable) and (name.space != "param" or name.size >= _POINTER_BYTES)


def _dependences(body: list[Instruction]) -> dict[Hashable, set[Hashable]]:
    bases, needs = _bases(body), defaultdict[Hashable, set[Hashable]](set)
    for instruction in body:
        mnemonic, results = instruction.mnemonic, _results(instruction)
        sources = set(_names(instruction.operands[1:]))
        touched = [{_Contents(base) for base in bases[each.base] or [_ANYWHERE]} for each in _addresses(instruction)]
        if mnemonic != "mbarrier":
            sources.update(*touched)
        if mnemonic in _READ_THROUGH_DESCRIPTORS:
            sources.add(_Contents(_ANYWHERE))
        if mnemonic in _WRITE_MEMORY and touched:
            results += touched[0]
        if mnemonic in ("addc", "subc", "madc"):
            sources.add(_CARRY)
        for result in [*results, _CARRY] if ".cc" in instruction.opcode else results:
            needs[result] |= sources
    return needs
