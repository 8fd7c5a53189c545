"""The state of the simulated SMs. Times are cycles from the first block's start.

An SM's resource is a time at which it is next free: work queues behind it, so an access knows its end when it is
issued. The L2 and DRAM, which the SMs ask in no strict order of time, each have a calendar of what is taken.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from warpglass.engine.native.state import BARRIERS
from warpglass.timing.code.opcodes import BANKS, Pipe
from warpglass.timing.jit import Array, each, f8, i4, i8, layout
from warpglass.timing.result import STALL_REASONS
from warpglass.toolchain.sass import SCOREBOARDS

NEVER = 1e30
GMMA_SCOREBOARD = SCOREBOARDS
HISTORY = 16  # operations that a scoreboard or a queue remembers
L1_WAYS = 8
CODE_LINE = 8  # instructions
BUCKETS = 1 << 12  # of a calendar

(
    SELECTED,
    NOT_SELECTED,
    FIXED_WAIT,
    MATH_THROTTLE,
    SHORT_SCOREBOARD,
    LONG_SCOREBOARD,
    MIO_THROTTLE,
    LG_THROTTLE,
    AT_BARRIER,
    AT_MBARRIER,
    AT_GMMA,
    AT_FENCE,
    BRANCHING,
    NO_INSTRUCTION,
    DRAINING,
) = range(len(STALL_REASONS))
THROTTLES = tuple({Pipe.MIO: MIO_THROTTLE, Pipe.LG: LG_THROTTLE}.get(pipe, MATH_THROTTLE) for pipe in Pipe)
TENSOR_UNIT, TMA_UNIT, COPY_UNIT = range(3)
CALENDARS = L2_READS, L2_WRITES, DRAM = range(3)

INSTRUCTION = layout(
    **each(i4, "kind pipe role stall writes reads awaits is_bound"),
    **each(np.bool_, "is_product is_local"),  # an mma or a wgmma; an access of local memory
    reason=i4,  # for waiting on its scoreboards
    scoreboard=i4,  # that a DEPBAR watches
    operand=i4,  # a DEPBAR's count, a spill's first word, or a retry loop's length
    words=i4,  # of a spill
    # By kind: an access bypasses the L1, or counts equal addresses as one if it is atomic; a barrier only arrives; a
    # product ends a group; a fence reaches beyond the SM.
    flag=i4,
    awaits_products=i4,  # a tcgen05.commit
    rate=f8,  # a tcgen05.mma's multiply-adds a cycle; its flag says that it is for a pair of SMs
    busy=f8,  # its pipe
    latency=f8,
    bank_cycles=f8,
    result_registers=i4,  # that a load writes
    retries=i4,  # an atomic is in a retry loop
    **each(i4, "branches reconverges"),
    register_reads=(i4, 2 * BANKS),  # by bank; then the same, straight after the instruction before it
)
# What all executions of one instruction came to.
USAGE = layout(
    **each(f8, "issued lanes wavefronts ideal_wavefronts atomics contention_cycles"),
    contested_wavefronts=f8,  # while asynchronous work had the banks
    multiply_adds=f8,  # this and the next are of a tcgen05.mma; its cycles count for each scheduler
    tensor_cycles=f8,
    stalls=(f8, len(STALL_REASONS)),
)

WARP = layout(
    ready=f8,  # These come first, so that its scheduler finds them in one line of the host's cache.
    issued=f8,
    **each(i8, "pipe cluster at end records group slot block sm scheduler reason hold_reason cluster_arrivals"),
    number=i8,  # among all that are simulated; older warps have lower ones
    blocked_by=i8,  # a phase, or the complement of a barrier
    trips=i8,  # that a retry loop still takes
    omitted=f8,  # the cycles that its omitted trips of loops would have taken
    **each(f8, "stalled_until held_until"),
    **each(f8, "loaded stored accepted copied bulk_done multiplied"),  # the last of each kind; the L2 accepts stores
    clear=(f8, SCOREBOARDS + 1),
    **each((i8, SCOREBOARDS + 1), "causes counts"),
    history=(f8, (SCOREBOARDS + 1) * HISTORY),
)
SCHEDULER = layout(
    **each(i8, "last members multiplied"),
    **each(f8, "free tensor_free tensor_memory_free sfu_free wavefronts issued omitted"),
    products=(f8, HISTORY),  # when each of the last ones leaves the Tensor Core
    owed=f8,  # cycles in which wgmma has the registers
    register_banks=(f8, BANKS),
    pipes=(f8, len(Pipe)),
    queued=(i8, 2),
    queues=(f8, 2 * HISTORY),
)
BLOCK = layout(live=i8, arrived=(i8, BARRIERS), expected=(i8, BARRIERS))
# Room for one cluster.
SLOT = layout(cluster=i8, live=i8, arrived=i8, generation=i8, released=f8, polled=f8, merging=f8, end=f8)
CLUSTER = layout(part=i8, start=f8, end=f8)
# `next`, `spare` and `stop` are places in the machine's `queues`. It is `idle` once it has room and nothing to start.
GROUP = layout(**each(i8, "next spare stop live"), **each(f8, "stands_for turn last_start last_own idle end omitted"))
# The cycles of a resource that are taken in one span of time.
BUCKET = layout(number=i8, taken=f8)
CODE = layout(arrival=f8, fetch=i8)  # a line of code; fetches are numbered from 1
SM = layout(
    **each(f8, "banks data tags read_port write_port remote_port tma l2 sent dram barrier constants fetch"),
    **each(f8, "slow_owed far_owed dram_owed"),  # what the L2's rates have asked for, and no miss has yet paid
    **each(f8, "contended line_cycles landed draw"),
    **each(i8, "missed fetches"),
)
L1_WAY = layout(line=i8, valid=i8, used=f8, filled=f8)
PHASE = layout(awaited=i8, time=f8)
TOTALS = layout(
    **each(f8, "l1_sectors l1_hits l1_read l1_written l2_read l2_written l2_merged local_written"),
    **each(f8, "shared_read shared_written bank_cycles l1_cycles warp_cycles end"),
    **each(f8, "now l2_atomic dram_load dram_seen first_poll"),
    relay=f8,  # the shortest time from the end of a poll to the next signal of its cluster
    **each(i8, "steps issues spans"),
    first_open=(i8, len(CALENDARS)),  # bucket of each calendar
)
ISSUE = layout(warp=i4, scheduler=i4, instruction=i4, reason=i4, since=f8, stalled=f8, ready=f8, piped=f8, time=f8)
SPAN = layout(unit=i4, instruction=i4, start=f8, end=f8)


class Machine(NamedTuple):
    """Some groups of SMs, and the clusters that they run. `figures` and `totals` have one row."""

    figures: Array
    instructions: Array
    streams: Array
    steps: Array
    records: Array
    reached: Array  # when each record was issued, and when it was complete
    items: Array
    rates: Array
    clusters: Array
    queues: Array  # the clusters of one group after those of another
    groups: Array
    calendars: Array
    phases: Array
    warps: Array
    schedulers: Array
    wakes: Array  # when each scheduler next has something to look at
    members: Array  # each scheduler's warps
    eligible: Array  # room for those of one scheduler that can issue
    blocks: Array
    slots: Array
    sms: Array
    l1: Array
    in_flight: Array  # when each of an SM's last missed sectors arrives
    code: Array
    usage: Array
    totals: Array
    issues: Array
    spans: Array


def note_span(machine: Machine, sm: int, unit: int, instruction: int, start: float, end: float) -> None:
    totals = machine.totals[0]
    if sm == 0 and totals.spans < len(machine.spans) and totals.issues < len(machine.issues):
        span = machine.spans[totals.spans]
        span.unit, span.instruction, span.start, span.end = unit, instruction, start, end
        totals.spans += 1
