"""A function's basic blocks, in the order that makes diverged lanes meet again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from warpglass.engine.program.ops import Op, Targets
from warpglass.ptx import flow
from warpglass.ptx.syntax import Instruction, Label

ENDS_BLOCK = ("bra", "brx", "exit", "trap", "ret")


@dataclass(eq=False)
class BasicBlock:
    """After its ops, lanes go to `taken` where the guard of `branch` holds, and else to `next`."""

    ops: list[Op] = field(default_factory=list)
    branch: Op | None = None
    taken: BasicBlock | None = None
    next: BasicBlock | None = None
    indirect: list[BasicBlock] = field(default_factory=list)
    origin: Instruction | None = None  # what a jump out of the block is put down to
    loop: Loop | None = None  # the innermost

    @property
    def successors(self) -> list[BasicBlock]:
        return [block for block in (self.next, self.taken, *self.indirect) if block]

    @property
    def all_ops(self) -> list[Op]:
        return [*self.ops, self.branch] if self.branch else self.ops


@dataclass(eq=False)
class Loop:
    blocks: list[BasicBlock] = field(default_factory=list)


@dataclass
class Body:
    blocks: list[BasicBlock]
    labels: dict[Label, BasicBlock]
    loops: list[Loop]

    def graph(self) -> list[list[int]]:
        indices = {block: index for index, block in enumerate(self.blocks)}
        return [[indices[successor] for successor in block.successors] for block in self.blocks]


def arrange(code: Sequence[Op | Label]) -> Body:
    written = _split(code)
    for block in written.blocks:
        if block.branch:  # so `@p bra a; bra b;` becomes one jump. Return sites stay, since only labels lead to them
            block.next, block.taken = _first_with_work(block.next), _first_with_work(block.taken)
    body = Body([], written.labels, [])
    _place(body, written.blocks, flow.nest(written.graph()), None)
    return body


def _split(code: Sequence[Op | Label]) -> Body:
    blocks, labels = [BasicBlock()], {}

    def begin_block(falls_through: bool) -> None:
        blocks.append(BasicBlock(origin=blocks[-1].origin))
        blocks[-2].next = blocks[-1] if falls_through else None

    for item in code:
        if isinstance(item, Label):
            if blocks[-1].ops:
                begin_block(falls_through=True)
            labels[item] = blocks[-1]
            continue
        blocks[-1].ops.append(item)
        blocks[-1].origin = item.instruction
        if item.mnemonic in ENDS_BLOCK:
            begin_block(falls_through=item.guard is not None)
    for block in blocks:
        last = block.ops[-1] if block.ops else None
        if last and last.mnemonic == "bra" and isinstance(target := last.items[0], Label):
            block.ops.pop()
            if last.guard:
                block.branch, block.taken = last, labels[target]
            else:
                block.next = labels[target]
        elif last and last.mnemonic == "brx" and isinstance(targets := last.items[-1], Targets):
            block.indirect = list(dict.fromkeys(labels[label] for label in targets.labels if label))
    return Body(blocks, labels, [])


def _first_with_work(block: BasicBlock | None) -> BasicBlock | None:
    for _ in range(8):  # an empty loop has no such block
        if block is None or block.ops or block.branch or not block.next:
            break
        block = block.next
    return block


def _place(body: Body, blocks: list[BasicBlock], members: list[int | flow.Loop], loop: Loop | None) -> None:
    for member in members:
        if isinstance(member, flow.Loop):
            inner, start = Loop(), len(body.blocks)
            _place(body, blocks, member.members, inner)
            _give_one_latch(body, start, inner)
            inner.blocks = body.blocks[start:]
            body.loops.append(inner)
        else:
            blocks[member].loop = loop
            body.blocks.append(blocks[member])


def _give_one_latch(body: Body, start: int, loop: Loop) -> None:
    """Lanes that `continue` wait at the loop's end, not a trip ahead of the others."""
    header = body.blocks[start]
    sources = [block for block in body.blocks[start:] if header in (block.next, block.taken)]
    if not sources or (sources == body.blocks[-1:] and sources[0].loop is loop):
        return
    latch = BasicBlock(next=header, origin=sources[-1].origin, loop=loop)
    for block in sources:
        block.next = latch if block.next is header else block.next
        block.taken = latch if block.taken is header else block.taken
    body.blocks.append(latch)
