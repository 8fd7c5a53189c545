"""The findings for accesses by two work items, or by one and the host, that nothing orders."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from warpglass.check.allocations import Buffer
from warpglass.check.findings import Finding, Side, finding_at
from warpglass.check.footprints import Access, verb_of
from warpglass.check.happens_before import Conflict, HappensBefore, Item, Record
from warpglass.check.native.state import Mode

ALLOCATES, FREES = "the allocation", "the free"  # the names of the items of stream-ordered allocation

_WAIT = "Put griddepcontrol.wait, cudaGridDependencySynchronize() or gdc_wait() before the first use of that memory."


def _is_python(side: Side | None) -> bool:
    return side is not None and side.file.endswith((".py", ">"))


def sides_of(record: Record) -> list[Side]:
    """A kernel's own line, and the host's line that issued the item."""
    issue, name = record.item.issue, record.item.name
    if issue is None:
        return [record.side] if record.side else []
    if record.side:
        return [record.side, replace(issue, action=f"launches {name}"), *record.item.callers]
    return [replace(issue, action=f"issues {_action(record)} it"), *record.item.callers]


def _action(record: Record) -> str:
    name = record.item.name
    return f"{name} of" if name in (ALLOCATES, FREES) else f"{name}, which {verb_of(record.mode)}"


def _clause(record: Record) -> str:
    item = record.item
    verb = {ALLOCATES: "makes", FREES: "gives up"}.get(item.name) or verb_of(record.mode)
    return f"{item.name}{f' on {item.issue.stream}' if item.issue else ''} {verb}"


def _mend(conflict: Conflict, reused: Buffer | None) -> str:
    issue = conflict.later.item.issue
    if reused:
        return "Call record_stream() on the tensor for each other stream that uses it, or wait for that before freeing."
    if conflict.later.item.name == FREES:
        return "Have the stream that frees it wait for an event that is recorded after its last use."
    if _is_python(issue):
        return "Have the second stream wait for the first, with wait_stream() or wait_event(), or use separate tensors."
    return "Record an event after the first, and have the second stream wait for it with cudaStreamWaitEvent."


def conflict_finding(conflict: Conflict, buffer: Buffer | None) -> Finding:
    """`buffer` is what holds the address now."""
    later, earlier, address = conflict
    where = f"offset {address - buffer.start} of {buffer.name}" if buffer else "bytes of global memory"
    sides = [*sides_of(later), *sides_of(earlier)]
    old = next((each for each in earlier.item.buffers if each.start <= address < each.end), None)
    reused = old if old and old.is_block and old.freed and old is not buffer else None
    if earlier.item.is_in(later.item.before):
        kind, mend = "missing-wait", _WAIT
        message = f"{_clause(later)} {where} as a dependent launch, while {earlier.item.name} before it may still run."
    else:
        kind, mend = "race", _mend(conflict, reused)
        message = f"{_clause(later)} {where}, and {_clause(earlier)} it, with nothing to order them."
    if reused:
        message += " The tensor that was there has been freed, and the allocator has handed its memory out again."
        told = {"frees the old tensor": reused.freed, "allocates the old tensor": reused.made}
        sides += [replace(side, action=action) for action, side in told.items() if side]
    return finding_at(kind, message, mend, sides, buffer, address)


def host_finding(host: Side, verb: str, record: Record, buffer: Buffer | None, address: int) -> Finding:
    where = f"offset {address - buffer.start} of {buffer.name}" if buffer else "memory"
    doing = "writing" if record.mode & Mode.WRITES else "reading"
    stream = f" on {record.item.issue.stream}" if record.item.issue else ""
    message = f"The host {verb} {where} while {record.item.name}{stream} may still be {doing} it."
    calls = "its event's or its stream's synchronize()" if _is_python(host) else "cudaEventSynchronize or its like"
    return finding_at("race", message, f"Wait first, with {calls}.", [host, *sides_of(record)], buffer, address)


def freed_finding(user: str, sides: Sequence[Side | None], buffer: Buffer, address: int) -> Finding:
    message = f"{user} uses offset {address - buffer.start} of {buffer.name}, which has been freed."
    mend = "Keep the memory until its last use. A graph holds the addresses that it captured, so capture it again."
    return finding_at("use-after-free", message, mend, [*sides, buffer.freed], buffer, address)


def stale_finding(item: Item, footprint: Sequence[Access], buffer: Buffer) -> Finding | None:
    """If the item touches this buffer, which has been freed."""
    for access in footprint:
        if span := access.span_in(buffer.start, buffer.end):
            user = f"The graph's {item.name}" if item.is_replay else item.name
            return freed_finding(user, sides_of(Record(item, access.mode, access.side)), buffer, span[0])
    return None


def escape_finding(item: Item, buffer: Buffer) -> Finding:
    message = f"{item.name} goes to the default stream while another is being captured, and uses the graph's memory. "
    message += "It runs once now, and every replay leaves it out."
    mend = "Launch it on the stream that is being captured, which in torch is at::cuda::getCurrentCUDAStream()."
    sides = [item.issue and replace(item.issue, action=f"launches {item.name}"), *item.callers]
    return finding_at("capture", message, mend, sides, buffer, buffer.start)


def dependent_findings(
    name: str, footprint: Sequence[Access], primary: str, earlier: Sequence[Access]
) -> list[Finding]:
    """Of a programmatic dependent launch that is checked by itself."""
    order, first = HappensBefore(), Item({}, name=primary, is_kernel=True)
    order.run({first: earlier})
    second = Item({}, [first], name, overlaps=first, is_kernel=True)
    return [conflict_finding(each, None) for each in order.run({second: footprint})]
