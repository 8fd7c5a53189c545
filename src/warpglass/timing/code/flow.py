"""The basic blocks of machine code."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from itertools import pairwise

from warpglass.ptx.flow import Loop, nest
from warpglass.toolchain.sass import Listing, Sass

_JUMPS = ("BRA", "BRX", "BRXU", "JMP", "JMX", "CALL", "RET", "EXIT")
_LABEL = re.compile(r"[.$\w]+")
_LONGEST_HELPER = 400


@dataclass(eq=False)
class MachineBlock:
    """`issued` are the indices of its `own` instructions, and of those of the arithmetic helpers that it calls."""

    own: range
    issued: list[int]
    successors: list[int] = field(default_factory=list)
    exits: bool = False
    depth: int = 0  # of loops around it


def _is_indirect(sass: Sass) -> bool:
    """Whether it goes by a register to places that the listing does not name."""
    return sass.mnemonic in _JUMPS and bool(re.match(r"U?R\d", sass.operands)) and "TARGETS" not in sass.operands


def _targets(listing: Listing, sass: Sass) -> list[int]:
    names = _LABEL.findall(sass.operands) if not _is_indirect(sass) else []
    return [listing.labels[name] for name in names if listing.labels.get(name, 1 << 62) < len(listing.instructions)]


def _is_conditional(sass: Sass) -> bool:
    return bool(sass.guard) or bool(re.match(r"!?U?P\d", sass.operands))


def _calls_helper(sass: Sass) -> bool:
    return sass.mnemonic == "CALL" and "$__internal" in sass.operands


def retry_loop(listing: Listing, index: int) -> range:
    """The loop that ends here, if it does one atomic that the hardware lacks by compare-and-swap."""
    code, last = listing.instructions, listing.instructions[index]
    if last.opcode != "BRA":
        return range(0)
    loop = range(min(_targets(listing, last), default=index + 1), index + 1)
    is_one_line = all(code[at].line == last.line for at in loop)
    return loop if is_one_line and any(".CAS" in code[at].opcode for at in loop) else range(0)


def with_lines_of_waits(listing: Listing) -> Listing:
    """ptxas tries an mbarrier once before its loop, and some releases give that try the line of what comes before."""
    code, tried = list(listing.instructions), None
    for index, sass in enumerate(listing.instructions):
        if "PHASECHK" in sass.opcode:
            tried = index
        elif sass.mnemonic in _JUMPS and tried is not None:
            loop = min(_targets(listing, sass), default=0)
            retries = index < loop < len(code) - 1 and code[loop].opcode == code[tried].opcode
            if retries and loop in _targets(listing, code[loop + 1]):
                code[tried] = replace(code[tried], line=code[loop].line)
                code[index] = replace(sass, line=code[loop + 1].line)
            tried = None
    return replace(listing, instructions=tuple(code))


def _is_never_taken(listing: Listing, index: int) -> bool:
    """ptxas adds paths for a warp that is not converged, and for a cluster barrier outside a cluster.

    The trips of a retry loop are timed with its atomic.
    """
    sass = listing.instructions[index]
    if sass.opcode.startswith("BRA.DIV") or retry_loop(listing, index):
        return True
    following = listing.instructions[index + 1 : index + 7]
    return bool(sass.guard) and any(other.line == sass.line and "UCGABAR" in other.opcode for other in following)


def _helper_path(listing: Listing, call: Sass) -> list[int]:
    """Its usual way through: special cases branch off."""
    path: list[int] = []
    at = next(iter(_targets(listing, call)), len(listing.instructions))
    while at < len(listing.instructions) and len(path) < _LONGEST_HELPER:
        sass = listing.instructions[at]
        path.append(at)
        if sass.mnemonic == "RET" and not _is_conditional(sass):
            break
        jumps = sass.opcode == "BRA" and not _is_conditional(sass)
        at = max([at + 1, *_targets(listing, sass)]) if jumps else at + 1
    return path


def machine_blocks(listing: Listing) -> tuple[list[MachineBlock], int]:
    """The blocks, and the number of the kernel's first."""
    code = listing.instructions
    jumps = {
        index: _targets(listing, sass)
        for index, sass in enumerate(code)
        if sass.mnemonic in _JUMPS and not _calls_helper(sass) and not _is_never_taken(listing, index)
    }
    starts = {0, listing.entry, len(code), *(index + 1 for index in jumps), *(t for ts in jumps.values() for t in ts)}
    numbers = {start: number for number, start in enumerate(sorted(starts)[:-1])}
    return_sites = [index + 1 for index in jumps if code[index].mnemonic == "CALL"]
    blocks = []
    for start, end in pairwise(sorted(starts)):
        last, block = code[end - 1], MachineBlock(range(start, end), [])
        for index in block.own:
            is_called = _calls_helper(code[index]) and not code[index].guard
            block.issued += [index, *(_helper_path(listing, code[index]) if is_called else ())]
        after = return_sites if last.mnemonic == "RET" else jumps.get(end - 1, [])
        if end - 1 not in jumps or _is_conditional(last) or (last.mnemonic == "CALL" and not after):
            after = [*after, end]
        block.successors = [numbers[index] for index in after if index in numbers]
        block.exits = last.mnemonic == "EXIT"
        blocks.append(block)
    entered = {numbers[listing.entry], *(after for block in blocks for after in block.successors)}
    unentered = [number for number in range(len(blocks)) if number not in entered]
    for block in blocks:
        if _is_indirect(last := code[block.own[-1]]) and last.mnemonic != "RET":
            block.successors += unentered
    root = [numbers[listing.entry]]
    _mark_depths(blocks, nest([[number + 1 for number in after] for after in (root, *(b.successors for b in blocks))]))
    return blocks, numbers[listing.entry]


def _mark_depths(blocks: list[MachineBlock], members: list[int | Loop], depth: int = 0) -> None:
    for member in members:
        if isinstance(member, Loop):
            _mark_depths(blocks, member.members, depth + 1)
        elif member:
            blocks[member - 1].depth = depth
