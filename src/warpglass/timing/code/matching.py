"""Finds the PTX segments that each block of machine code does the work of.

ptxas hoists, sinks, predicates, unrolls and clones, so one line says little. A block covers a segment when it has most
of the instructions that the segment's home block has.
"""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from warpglass.engine.program.ops import Op
from warpglass.isa.signature import Role as OperandRole
from warpglass.ptx.syntax import TYPE_BITS
from warpglass.timing.code.flow import MachineBlock, machine_blocks, with_lines_of_waits
from warpglass.timing.code.opcodes import Kind, Pipe, access_bytes, opcode_of
from warpglass.timing.native.roles import Role, role_of
from warpglass.timing.trace.sites import Segment, Sites
from warpglass.toolchain.sass import Listing, Sass

_PLACELESS = ("BSSY", "BSYNC", "NOP", "WARPSYNC", "YIELD")
_GLUE = ("BRA", "EXIT", "ISETP", "UISETP", "PLOP3", "MOV", "UMOV", "IMAD.MOV", "LDC", "ULDC", "S2R", "S2UR", "CS2R")
_FLOAT_PIPES = (Pipe.FP32, Pipe.FP64)
_PINNED_WEIGHT, _GLUE_WEIGHT = 8.0, 0.4

Features: TypeAlias = dict[tuple[int, str], float]  # weights, by line and mnemonic


class Binding(NamedTuple):
    """The instruction at `offset` in a block does part `part` of `parts` of a site's work."""

    offset: int
    site: int
    part: int
    parts: int
    may_run_early: bool


@dataclass(eq=False)
class Match:
    """`covers` gives, for each segment, how many of its executions one run of the block stands for."""

    block: MachineBlock
    covers: dict[int, int] = field(default_factory=dict)
    weight: float = 0.0
    bindings: list[Binding] = field(default_factory=list)


def _weight(sass: Sass) -> float:
    opcode = opcode_of(sass)
    if sass.opcode.startswith(_GLUE) or opcode.space == "local":
        return _GLUE_WEIGHT
    return _PINNED_WEIGHT if opcode.kind is not Kind.ARITHMETIC or opcode.pipe is Pipe.TENSOR else 1.0


def _can_stand_for(sass: Sass, op: Op) -> bool:
    opcode, spelling = opcode_of(sass), op.form.opcode
    is_generic = not any(f".{space}" in spelling for space in ("global", "shared", "local"))
    return opcode.role is role_of(op.form) and (is_generic or f".{opcode.space}" in spelling)


def _lane_bytes(op: Op) -> int:
    data = (parameter for parameter in op.parameters if parameter.role in (OperandRole.READ, OperandRole.WRITE))
    first = next(data, None)
    return TYPE_BITS[first.type] // 8 * sum(each.name == first.name for each in op.parameters) if first else 0


def _copies(segment: Segment, found: list[Sass]) -> int:
    """How far a segment has been unrolled in a block, by the median of several counts."""
    if not segment.loops:
        return 1
    repeats = Counter((sass.line, sass.opcode) for sass in found if _weight(sass) >= 1)
    by_line: dict[int, int] = defaultdict(int)
    for (line, _), count in repeats.items():
        by_line[line] = min(count, by_line[line] or count)
    ops_on = Counter(op.instruction.line for op in segment.ops if op.mnemonic != "bra")
    counts = [count / ops_on[line] for line, count in by_line.items() if ops_on[line]]
    ratios = [statistics.median_high(counts)] if counts else []
    atomics = {op.instruction.line for op in segment.ops if role_of(op.form) is Role.ATOMIC}  # may start with a load
    for role, mnemonics in ((Role.LOAD, ("ld", "ldmatrix")), (Role.STORE, ("st", "stmatrix"))):
        accesses = [sass for sass in found if opcode_of(sass).role is role and opcode_of(sass).space != "local"]
        accesses = [sass for sass in accesses if sass.line not in atomics]
        ops = [op for op in segment.ops if op.mnemonic in mnemonics and role_of(op.form) is role]
        asked = sum(_lane_bytes(op) for op in ops if ".local" not in op.form.opcode)
        ratios += [sum(map(access_bytes, accesses)) / asked] if accesses and asked else []
    local = {op.instruction.line for op in segment.ops if op.mnemonic == "ld" and ".local" in op.form.opcode}
    if made := sum(sass.mnemonic == "LDL" and sass.line in local for sass in found):
        ratios.append(made / len(local))
    for role in (Role.BARRIER, Role.COPY, Role.BULK, Role.WAIT):
        made, asked = sum(opcode_of(s).role is role for s in found), sum(role_of(o.form) is role for o in segment.ops)
        ratios += [made / asked] if made and asked else []
    fused = {op.instruction.line for op in segment.ops if op.mnemonic == "fma"}
    if made := sum(sass.line in fused and opcode_of(sass).pipe in _FLOAT_PIPES for sass in found):
        ratios.append(made / len(fused))
    return max(round(statistics.median_high(ratios or [1])), 1)


class Matching:
    """`blocks_of` gives the blocks that cover each segment, and `weights` how much of a segment is left in them."""

    def __init__(self, listing: Listing, sites: Sites, is_literal: bool = False) -> None:
        """A literal listing has one block for each segment."""
        listing = listing if is_literal else with_lines_of_waits(listing)
        self.listing, self.sites, self.is_literal = listing, sites, is_literal
        blocks, self.entry = machine_blocks(listing)
        self.matches = [Match(block) for block in blocks]
        self.blocks_of: list[list[int]] = [[] for _ in sites.segments]
        self.weights = [0.0] * len(sites.segments)
        self.bound: set[int] = set()  # instructions
        if is_literal:
            for number, match in enumerate(self.matches):
                match.covers, self.blocks_of[number] = {number: 1}, [number]
        else:
            for segment, found in self._instructions_by_segment().items():
                self._cover(segment, found)
        self._sites_on: dict[int, list[int]] = defaultdict(list)
        for site, op in enumerate(sites.ops):
            self._sites_on[op.instruction.line].append(site)
        for match in self.matches:
            self._bind(match)
        self.bound_sites = {binding.site for match in self.matches for binding in match.bindings}
        self._pass_through_guarded()

    def removed_loads(self) -> list[int]:
        """Sites of global memory whose loads ptxas found dead or repeated. If it merged any, none are known."""
        code, ops = self.listing.instructions, self.sites.ops
        loads = {site for site, op in enumerate(ops) if op.mnemonic == "ld" and ".global" in op.form.opcode}
        for match in self.matches:
            for offset, site, *_ in match.bindings:
                if site in loads and access_bytes(code[match.block.issued[offset]]) > max(_lane_bytes(ops[site]), 4):
                    return []
        return sorted(loads - self.bound_sites)

    def _pass_through_guarded(self) -> None:
        """ptxas may branch around a guarded access. The walk goes through it, and its record says if it took place."""
        branches = {segment.ops[-1].instruction.line for segment in self.sites.segments if segment.ops[-1].guard}
        for number, (before, piece) in enumerate(pairwise(self.matches), 1):
            is_own_branch = self.listing.instructions[before.block.own[-1]].line in branches
            is_guarded = any(self.sites.ops[binding.site].guard for binding in piece.bindings)
            jumps_back = any(after < number for after in before.block.successors)
            if is_guarded and number in before.block.successors and not (is_own_branch or jumps_back):
                before.block.successors, before.block.exits = [number], False

    def _instructions_by_segment(self) -> dict[int, dict[int, list[Sass]]]:
        segments_on: dict[int, set[int]] = defaultdict(set)
        for number, segment in enumerate(self.sites.segments):
            first = segment.ops[0]
            if first.mnemonic in ("ret", "exit") and not (first.guard or segment.in_callee):
                continue  # ptxas copies it to wherever lanes leave.
            for op in segment.ops:
                if op.mnemonic != "bra" or op.guard:
                    segments_on[op.instruction.line].add(number)
        found: dict[int, dict[int, list[Sass]]] = defaultdict(lambda: defaultdict(list))
        for number in self._reachable():
            for sass in map(self.listing.instructions.__getitem__, self.matches[number].block.own):
                for owner in segments_on[sass.line] if sass.mnemonic not in _PLACELESS else ():
                    found[owner][number].append(sass)
        return found

    def _reachable(self) -> list[int]:
        found, pending = {self.entry}, [self.entry]
        while pending:
            block = self.matches[pending.pop()].block
            pending += set(block.successors) - found
            found.update(block.successors)
        return sorted(found)

    def _home(self, segment: Segment, features: dict[int, Features]) -> Features:
        """What ptxas could not move marks it: accesses, waits and the segment's own branch. Hoisted code does not."""
        ending = {(segment.ops[-1].instruction.line, mnemonic) for mnemonic in ("BRA", "EXIT")}

        def claim(number: int) -> tuple[bool, int, float]:
            own = features[number]
            is_anchored = _PINNED_WEIGHT in own.values() or not ending.isdisjoint(own)
            return is_anchored, min(self.matches[number].block.depth, len(segment.loops)), sum(own.values())

        return features[max(features, key=claim)]

    def _cover(self, segment: int, found: dict[int, list[Sass]]) -> None:
        features = {number: {(s.line, s.mnemonic): _weight(s) for s in code} for number, code in found.items()}
        home = self._home(self.sites.segments[segment], features)
        self.weights[segment] = total = sum(home.values())
        for number, own in features.items():
            shared = sum(weight for feature, weight in home.items() if feature in own)
            # A loop's versions may load in other widths, and so keep other lines.
            is_version = self.sites.segments[segment].loops and shared > total / 3 and sum(own.values()) > total / 2
            if shared > total / 2 or is_version:
                match = self.matches[number]
                match.covers[segment] = _copies(self.sites.segments[segment], found[number])
                match.weight += shared
                self.blocks_of[segment].append(number)

    def _bind(self, match: Match) -> None:
        code, ops, table = self.listing.instructions, self.sites.ops, self.sites.table
        chosen: dict[int, list[int]] = defaultdict(list)  # offsets, by site
        strays = []
        for offset, index in enumerate(match.block.issued):
            if index in match.block.own and opcode_of(sass := code[index]).role is not Role.NONE:
                fitting = [site for site in self._sites_on[sass.line] if _can_stand_for(sass, ops[site])]
                if fitting:
                    chosen[min(fitting, key=lambda site: len(chosen[site]))].append(offset)
                elif opcode_of(sass).space != "local":
                    strays.append(offset)
        self._place_strays(match, chosen, strays)
        for site, offsets in chosen.items():
            parts = -(-len(offsets) // match.covers.get(int(table[site]["segment"]), 1))
            for number, offset in enumerate(offsets):
                sass = code[match.block.issued[offset]]
                may_run_early = not sass.guard and opcode_of(sass).role is Role.LOAD
                # ptxas merges and splits shared accesses. Each is then timed at its own width.
                is_resized = sass.mnemonic in ("LDS", "STS") and ops[site].mnemonic in ("ld", "st")
                match.bindings.append(Binding(offset, site, number % parts, 1 if is_resized else parts, may_run_early))
                self.bound.add(match.block.issued[offset])
                if is_resized:
                    table[site]["width"] = max(table[site]["width"], access_bytes(sass))
        match.bindings.sort()

    def _place_strays(self, match: Match, chosen: dict[int, list[int]], strays: list[int]) -> None:
        """An instruction may carry a neighbour's line. It goes to a site of the block that has too few."""
        code, ops = self.listing.instructions, self.sites.ops
        quota = {site: count for segment, count in match.covers.items() for site in self.sites.segments[segment].sites}
        surplus = [(site, offset) for site, offsets in chosen.items() for offset in offsets[quota.get(site, 1) :]]
        for owner, offset in [*((-1, offset) for offset in strays), *surplus]:
            sass = code[match.block.issued[offset]]
            lacking = [site for site in quota if len(chosen[site]) < quota[site] and _can_stand_for(sass, ops[site])]
            if lacking and (owner < 0 or opcode_of(sass).space not in ("shared", "local")):
                chosen[min(lacking, key=lambda site: abs(ops[site].instruction.line - sass.line))].append(offset)
                if owner >= 0:
                    chosen[owner].remove(offset)
