"""The warp schedulers of some groups of SMs, cycle by cycle. Cycles in which nothing can issue are skipped."""

from __future__ import annotations

import numpy as np

from warpglass.engine.native.state import BARRIERS
from warpglass.isa.machine import LANES
from warpglass.timing.chip import memory, state, tcgen05
from warpglass.timing.chip.state import CODE_LINE, GMMA_SCOREBOARD, HISTORY, NEVER, TENSOR_UNIT, Machine, note_span
from warpglass.timing.code.opcodes import BANKS, Kind, Pipe
from warpglass.timing.jit import GOLDEN_RATIO, Row, scramble
from warpglass.timing.native.roles import Role
from warpglass.toolchain.sass import SCOREBOARDS

_CLUSTER_BARRIER = ~64
_PREFETCHED_LINES = 4
_SPAN_CYCLES = 32


def _no_sooner(warp: Row, time: float, reason: int) -> None:
    if time > warp.ready:
        warp.ready, warp.reason = time, reason


def _await_phases(machine: Machine, warp: Row, record: Row) -> None:
    for item in machine.items[record.first : record.first + record.items]:
        if item < 0:
            phase = machine.phases[~item]
            if phase.awaited > 0:
                warp.blocked_by = ~item
            _no_sooner(warp, NEVER if phase.awaited > 0 else phase.time, state.AT_MBARRIER)


def _await_code(machine: Machine, warp: Row, instruction: int) -> None:
    """Code comes a line at a time, a few lines ahead of the first warp that needs it, and pushes out the oldest."""
    figures, sm = machine.figures[0], machine.sms[warp.sm]
    code, line = machine.code[warp.sm], instruction // CODE_LINE
    last, oldest = min(line + _PREFETCHED_LINES, len(code) - 1), 0
    if sm.fetches > figures.code_lines:
        luck = 1 + (line // _PREFETCHED_LINES * GOLDEN_RATIO % 1) / 2  # Some lines outlast their turn.
        oldest = max(sm.fetches - int(figures.code_lines * luck), 0)
    if code[last].fetch <= oldest or code[line].fetch <= oldest:
        for ahead in code[line : last + 1]:
            if ahead.fetch <= oldest:
                is_first = ahead.fetch == 0
                latency = figures.fetch_cycles * _PREFETCHED_LINES if is_first else figures.code_refetch_latency
                sm.fetch = max(sm.fetch, warp.stalled_until) + figures.code_refetch_cycles * (not is_first)
                sm.fetches += 1
                ahead.fetch, ahead.arrival = sm.fetches, sm.fetch + latency
    _no_sooner(warp, code[line].arrival, state.NO_INSTRUCTION)


def _prepare(machine: Machine, warp: Row) -> None:
    """Works out `ready` for the warp's next step, and has its scheduler look again by then."""
    step = machine.steps[warp.at]
    instruction = machine.instructions[step.instruction]
    warp.pipe, warp.ready, warp.reason = instruction.pipe, warp.stalled_until, state.FIXED_WAIT
    _no_sooner(warp, warp.held_until, warp.hold_reason)
    _await_code(machine, warp, step.instruction)
    if instruction.awaits:
        for scoreboard in range(SCOREBOARDS):
            if instruction.awaits >> scoreboard & 1:
                _no_sooner(warp, warp.clear[scoreboard], warp.causes[scoreboard])
    if instruction.kind == Kind.DEPBAR:
        last = warp.counts[instruction.scoreboard] - 1 - instruction.operand
        if last >= 0 and instruction.operand < HISTORY:
            time = warp.history[instruction.scoreboard * HISTORY + last % HISTORY]
            _no_sooner(warp, time, warp.causes[instruction.scoreboard])
    elif instruction.kind == Kind.BARRIER:  # It queues behind all but the last of the warp's products.
        _no_sooner(warp, warp.multiplied - machine.figures[0].barrier_lead, state.AT_GMMA)
    elif instruction.kind == Kind.WAIT and step.record >= 0:
        _await_phases(machine, warp, machine.records[warp.records + step.record])
    elif instruction.kind == Kind.CLUSTER_WAIT:
        slot = machine.slots[warp.slot]
        if warp.cluster_arrivals > slot.generation:
            warp.blocked_by = _CLUSTER_BARRIER
        _no_sooner(warp, NEVER if warp.blocked_by else slot.released, state.AT_BARRIER)
    wake = max(warp.ready, machine.schedulers[warp.scheduler].free)
    machine.wakes[warp.scheduler] = min(machine.wakes[warp.scheduler], wake)


def _hold(warp: Row, scoreboard: int, time: float, cause: int) -> None:
    if time >= warp.clear[scoreboard]:
        warp.clear[scoreboard], warp.causes[scoreboard] = time, cause
    warp.history[scoreboard * HISTORY + warp.counts[scoreboard] % HISTORY] = warp.clear[scoreboard]
    warp.counts[scoreboard] += 1


def _release(machine: Machine, first: int, count: int, barrier: int, time: float) -> None:
    """Lets go those of some warps that this barrier or phase blocks."""
    for warp in machine.warps[first : first + count]:
        if warp.blocked_by == barrier and warp.at < warp.end:
            warp.blocked_by = 0
            warp.held_until, warp.hold_reason = time, state.AT_MBARRIER if barrier > 0 else state.AT_BARRIER
            _prepare(machine, warp)


def _settle_barrier(machine: Machine, block_number: int, name: int, time: float) -> bool:
    """Whether a block's barrier is complete, and so opens."""
    figures, block = machine.figures[0], machine.blocks[block_number]
    if block.arrived[name] == 0 or block.arrived[name] < min(block.expected[name] or block.live, block.live):
        return False
    block.arrived[name] = 0
    _release(machine, block_number * figures.warps, figures.warps, ~name, time + figures.barrier_latency)
    return True


def _arrive_at_barrier(machine: Machine, warp: Row, instruction: Row, detail: int, time: float) -> None:
    figures, block, name = machine.figures[0], machine.blocks[warp.block], detail & 15
    block.arrived[name] += 1
    block.expected[name] = (detail >> 8) // LANES
    sm = machine.sms[warp.sm]  # Its barriers take one arrival at a time; their latency counts the first few.
    sm.barrier = max(sm.barrier, time) + figures.barrier_warp_cycles
    time = max(time, sm.barrier - figures.schedulers * figures.barrier_warp_cycles)
    is_open = _settle_barrier(machine, warp.block, name, time)
    if not instruction.flag:
        warp.blocked_by = 0 if is_open else ~name
        warp.held_until, warp.hold_reason = time + figures.barrier_latency if is_open else NEVER, state.AT_BARRIER


def _settle_cluster(machine: Machine, slot_number: int, time: float) -> None:
    figures, slot = machine.figures[0], machine.slots[slot_number]
    if slot.arrived and slot.arrived >= slot.live:
        slot.arrived, slot.generation, slot.released = 0, slot.generation + 1, time + figures.cluster_latency
        count = figures.blocks * figures.warps
        _release(machine, slot_number * count, count, _CLUSTER_BARRIER, slot.released)


def _update_phases(machine: Machine, warp: Row, record: Row, time: float) -> None:
    count = machine.figures[0].blocks * machine.figures[0].warps
    for item in machine.items[record.first : record.first + record.items]:
        if item < 0:
            phase = machine.phases[~item]
            phase.awaited, phase.time = phase.awaited - 1, max(phase.time, time)
            if phase.awaited == 0:
                _release(machine, warp.slot * count, count, ~item, phase.time)


def _force_release(machine: Machine, group: int, time: float) -> bool:
    """A trace that was cut short can lack an arrival. Lets the longest waiter go, and gives whether there was one."""
    oldest, per_group = -1, len(machine.warps) // len(machine.groups)
    for index in range(group * per_group, (group + 1) * per_group):
        warp = machine.warps[index]
        if warp.blocked_by and warp.at < warp.end and (oldest < 0 or warp.issued < machine.warps[oldest].issued):
            oldest = index
    if oldest < 0:
        return False
    warp = machine.warps[oldest]
    if warp.blocked_by > 0:
        machine.phases[warp.blocked_by].awaited = 0
    elif warp.blocked_by == _CLUSTER_BARRIER:
        machine.slots[warp.slot].arrived, machine.slots[warp.slot].generation = 0, warp.cluster_arrivals
    else:
        machine.blocks[warp.block].arrived[~warp.blocked_by] = 0
    count = machine.figures[0].warps * (1 if _CLUSTER_BARRIER < warp.blocked_by < 0 else machine.figures[0].blocks)
    _release(machine, oldest // count * count, count, warp.blocked_by, time)
    return True


def _start_cluster(machine: Machine, slot_number: int, time: float) -> None:
    figures, slot = machine.figures[0], machine.slots[slot_number]
    group = machine.groups[slot_number // figures.slots]
    # An SM that is a little ahead of the others also takes their blocks of the last wave, while it has room.
    lead = figures.sm_lead * (slot.end - machine.clusters[slot.cluster].start)
    if group.next == group.stop or (group.next >= group.spare and time > group.last_own + lead):
        group.idle = min(group.idle, max(time, group.last_start))
        return
    count = figures.blocks * figures.warps
    group.turn = max(group.turn, time - figures.dispatch_burst * figures.block_cycles) + figures.block_cycles
    time = np.ceil(max(time, group.turn))
    slot.merging = figures.later_merging if slot.end else figures.first_merging
    slot.cluster, slot.live, slot.arrived, slot.generation, slot.end = machine.queues[group.next], count, 0, 0, time
    group.next, group.live, group.last_start = group.next + 1, group.live + 1, time
    machine.clusters[slot.cluster].start, slot.polled = time, 0.0
    if group.next <= group.spare:
        group.last_own = time
    else:  # Those that it stands for have no more blocks between them than before.
        group.stands_for *= 1 - 1 / ((group.next - 1) % figures.slots + 1)
    for block in machine.blocks[slot_number * figures.blocks : (slot_number + 1) * figures.blocks]:
        block.live = figures.warps
        block.arrived[:] = 0
    for index in range(count):
        warp = machine.warps[slot_number * count + index]
        warp.cluster, warp.number = slot.cluster, slot.cluster * count + index
        stream = machine.streams[warp.number]
        warp.at, warp.end, warp.records = stream.first, stream.end, stream.records
        warp.issued, warp.stalled_until, warp.held_until = time - 1, time, 0.0
        warp.blocked_by = warp.cluster_arrivals = warp.omitted = 0
        warp.counts[:] = 0
        _prepare(machine, warp)


def _exit(machine: Machine, warp: Row, instruction: int, time: float) -> None:
    slot, totals = machine.slots[warp.slot], machine.totals[0]
    stored = warp.accepted + (warp.stored - warp.accepted) * machine.figures[0].exit_store_share
    end = max(time + 1, stored, warp.accepted, warp.bulk_done, warp.loaded, warp.copied)
    machine.usage[instruction].stalls[state.DRAINING] += end - time - 1
    totals.warp_cycles += end - machine.clusters[slot.cluster].start
    group = machine.groups[warp.group]
    group.omitted = max(group.omitted, warp.omitted, machine.schedulers[warp.scheduler].omitted)
    warp.ready, slot.end = NEVER, max(slot.end, end)
    machine.blocks[warp.block].live -= 1
    slot.live -= 1
    for name in range(BARRIERS):
        _settle_barrier(machine, warp.block, name, time)
    _settle_cluster(machine, warp.slot, time)
    if slot.live == 0:
        machine.clusters[slot.cluster].end, group.end, group.live = slot.end, max(group.end, slot.end), group.live - 1
        totals.end = max(totals.end, slot.end)
        _start_cluster(machine, warp.slot, slot.end + machine.figures[0].block_latency)


def _account(machine: Machine, warp: Row, step: Row, time: float) -> None:
    """Puts down each cycle since the warp's last issue to what it was waiting for."""
    usage, totals = machine.usage[step.instruction], machine.totals[0]
    scheduler, weight = machine.schedulers[warp.scheduler], step.weight
    piped = min(max(warp.ready, scheduler.pipes[warp.pipe]), time)
    usage.issued += weight
    usage.lanes += step.lanes * weight
    usage.stalls[state.SELECTED] += weight
    usage.stalls[state.FIXED_WAIT] += (warp.stalled_until - warp.issued - 1) * weight
    is_held = warp.reason in (state.AT_BARRIER, state.AT_FENCE) and warp.ready == warp.held_until
    blamed = machine.usage[machine.steps[warp.at - 1].instruction] if is_held else usage
    blamed.stalls[warp.reason] += (warp.ready - warp.stalled_until) * weight
    usage.stalls[state.THROTTLES[warp.pipe]] += (piped - warp.ready) * weight
    usage.stalls[state.NOT_SELECTED] += (time - piped) * weight
    warp.omitted += (time - warp.issued) * (weight - 1)
    scheduler.omitted += (time - scheduler.issued) * (weight - 1)
    scheduler.issued = time
    totals.steps += 1
    if warp.sm == 0 and totals.issues < len(machine.issues):
        entry = machine.issues[totals.issues]
        entry.warp, entry.scheduler, entry.instruction = warp.number, warp.scheduler, step.instruction
        entry.reason, entry.since, entry.stalled = warp.reason, warp.issued + 1, warp.stalled_until
        entry.ready, entry.piped, entry.time = warp.ready, piped, time
        totals.issues += 1


def _multiply(machine: Machine, warp: Row, step: Row, time: float) -> None:
    """A warp's part of a wgmma, which reads its operands from shared memory as it goes."""
    instruction, scheduler = machine.instructions[step.instruction], machine.schedulers[warp.scheduler]
    sm, totals = machine.sms[warp.sm], machine.totals[0]
    start = max(scheduler.tensor_free, time)
    sm.banks = max(sm.banks, time) + instruction.bank_cycles
    totals.bank_cycles += instruction.bank_cycles
    scheduler.tensor_free = max(start + instruction.busy, sm.banks)
    scheduler.products[scheduler.multiplied % HISTORY] = scheduler.tensor_free
    scheduler.multiplied += 1
    room = scheduler.products[(scheduler.multiplied - 1 - machine.figures[0].wgmma_queue) % HISTORY]
    warp.held_until, warp.hold_reason = room, state.AT_GMMA
    warp.multiplied = scheduler.tensor_free + machine.figures[0].gmma_latency
    if instruction.flag:
        _hold(warp, GMMA_SCOREBOARD, warp.multiplied, state.AT_GMMA)
    if warp.scheduler == 0:
        note_span(machine, warp.sm, TENSOR_UNIT, step.instruction, start, scheduler.tensor_free)


def _queued(machine: Machine, warp: Row, step: Row, time: float) -> tuple[float, float]:
    """An instruction that goes through a queue. Gives when it leaves it, and when it is complete."""
    figures, sm, instruction = machine.figures[0], machine.sms[warp.sm], machine.instructions[step.instruction]
    if instruction.words:
        return memory.spill(machine, warp, instruction, time)
    record = machine.records[warp.records + max(step.record, 0)]
    if instruction.is_bound if step.record < 0 else not record.lanes:  # It passes through with no lanes, too.
        through = memory.occupy_banks(machine, sm, time, figures.wavefront_cycles)
        return through - figures.wavefront_cycles, through + figures.shared_latency
    if step.record >= 0 and instruction.kind == Kind.MEMORY:
        return memory.access(machine, warp, step, record, time)
    if step.record >= 0 and instruction.kind == Kind.BULK and step.part == 0:
        start, done = memory.bulk(machine, warp, step, record, time)
        _update_phases(machine, warp, record, done)
        return time, start + instruction.latency
    through = memory.occupy_banks(machine, sm, time, instruction.bank_cycles)
    if step.record >= 0 and instruction.kind == Kind.ARRIVE and step.part == 0:
        arrival = through + figures.mbarrier_latency + figures.remote_latency * record.detail
        arrival = max(arrival, warp.multiplied * instruction.awaits_products)
        _update_phases(machine, warp, record, max(arrival, warp.copied * instruction.flag))
    return through - instruction.bank_cycles, through + instruction.latency


def _synchronise(machine: Machine, warp: Row, step: Row, time: float) -> float:
    """Gives when the instruction is complete."""
    figures, instruction = machine.figures[0], machine.instructions[step.instruction]
    if instruction.kind == Kind.BARRIER and step.record >= 0:
        record = machine.records[warp.records + step.record]
        if record.lanes and step.part == 0:
            _arrive_at_barrier(machine, warp, instruction, record.detail, time)
    elif instruction.kind == Kind.CLUSTER_ARRIVE:
        warp.cluster_arrivals += 1
        machine.slots[warp.slot].arrived += 1
        _settle_cluster(machine, warp.slot, time)
    elif instruction.kind == Kind.FENCE:
        sm = machine.sms[warp.sm]
        until = max(time, sm.data) + figures.shared_latency
        if instruction.flag:  # Its answer comes from the L2, behind all that the SM has asked for.
            asked = max(time + figures.fence_cycles, sm.read_port, sm.l2, sm.sent, sm.remote_port)
            until = max(asked + figures.fence_latency, warp.stored)
        warp.held_until, warp.hold_reason = until, state.AT_FENCE
    elif instruction.kind == Kind.GMMA:
        _multiply(machine, warp, step, time)
    elif instruction.kind == Kind.TCGEN05:
        if step.record >= 0 and step.part == 0 and machine.records[warp.records + step.record].lanes:
            tcgen05.multiply(machine, warp, step, time)
    elif instruction.kind == Kind.TENSOR_MEMORY:
        scheduler = machine.schedulers[warp.scheduler]
        scheduler.tensor_memory_free = max(scheduler.tensor_memory_free, time) + instruction.busy
        return float(scheduler.tensor_memory_free + instruction.latency)
    elif instruction.kind == Kind.CONSTANT:
        sm = machine.sms[warp.sm]
        addresses = machine.records[warp.records + step.record].detail if step.record >= 0 else 1
        sm.constants = max(sm.constants, time) + addresses * figures.constant_cycles
        return float(sm.constants + instruction.latency)
    elif instruction.kind == Kind.RETRY and warp.trips:
        warp.trips -= 1
        warp.at -= instruction.operand * (warp.trips > 0)
    elif instruction.kind == Kind.COPY_COMMIT:
        return float(max(warp.copied, time + instruction.latency))
    elif instruction.kind == Kind.BULK_COMMIT:
        return float(max(warp.bulk_done, time + instruction.latency))
    return float(time + instruction.latency)


def _compute(machine: Machine, warp: Row, step: Row, time: float) -> float:
    """Gives when its result is there. Special functions wait in a queue, and wgmma slows all but the quickest pipe."""
    figures, scheduler = machine.figures[0], machine.schedulers[warp.scheduler]
    instruction, start = machine.instructions[step.instruction], time
    busy = instruction.busy + figures.gmma_pipe_cycles * (time < scheduler.tensor_free and instruction.busy > 1)
    if instruction.pipe == Pipe.SFU:
        start = max(scheduler.sfu_free, time)
        scheduler.sfu_free = start + busy
        scheduler.pipes[instruction.pipe] = scheduler.sfu_free - figures.sfu_queue_cycles
    else:
        scheduler.pipes[instruction.pipe] = max(scheduler.pipes[instruction.pipe], time - 0.99) + busy
    if instruction.pipe == Pipe.TENSOR and warp.scheduler == 0:
        note_span(machine, warp.sm, TENSOR_UNIT, step.instruction, time, time + instruction.busy)
    return float(start + instruction.latency)


def _resolving(figures: Row, instruction: Row, step: Row, following: Row) -> float:
    """The cycles, beyond its stall count, until a warp knows its next instruction and lanes."""
    cycles = figures.branch_latency * (following.instruction != step.instruction + 1)
    cycles += figures.divergence_latency * (instruction.branches and following.lanes < step.lanes)
    return float(cycles + figures.reconvergence_latency * instruction.reconverges)


def _issue(machine: Machine, warp: Row, time: float) -> None:
    figures, step, scheduler = machine.figures[0], machine.steps[warp.at], machine.schedulers[warp.scheduler]
    instruction = machine.instructions[step.instruction]
    _account(machine, warp, step, time)
    read, done, cause = time + figures.operand_cycles, time + instruction.latency, instruction.reason
    stall = max(instruction.stall, 1)
    if time < scheduler.tensor_free:  # The fraction of a cycle is rounded now up and now down.
        stall += int(stall * figures.gmma_stall_share + warp.at * GOLDEN_RATIO % 1)
    if instruction.pipe >= Pipe.MIO:
        start, done = _queued(machine, warp, step, time)
        queue = instruction.pipe - Pipe.MIO
        scheduler.queues[queue * HISTORY + scheduler.queued[queue] % figures.memory_queue] = start
        scheduler.queued[queue] += 1
        room = scheduler.queues[queue * HISTORY + scheduler.queued[queue] % figures.memory_queue]
        scheduler.pipes[instruction.pipe], read = max(time + instruction.busy, room), start + figures.operand_cycles
    elif instruction.kind != Kind.ARITHMETIC:
        read = done = _synchronise(machine, warp, step, time)
    elif instruction.pipe:
        done = _compute(machine, warp, step, time)
    if step.record >= 0:
        machine.reached[warp.records + step.record, 0], machine.reached[warp.records + step.record, 1] = time, done
    if instruction.writes < SCOREBOARDS:
        _hold(warp, instruction.writes, done, cause)
    if instruction.reads < SCOREBOARDS:
        is_whole = instruction.kind in (Kind.BULK, Kind.BULK_COMMIT) or instruction.role == Role.BARRIER
        _hold(warp, instruction.reads, done if is_whole else read, cause)
    warp.at, warp.issued, warp.stalled_until = warp.at + 1, time, time + stall
    if warp.at == warp.end:
        _exit(machine, warp, step.instruction, time)
        return
    resolving = _resolving(figures, instruction, step, machine.steps[warp.at])
    if resolving and warp.held_until < warp.stalled_until:
        warp.held_until, warp.hold_reason = warp.stalled_until + resolving, state.BRANCHING
    _prepare(machine, warp)


def _choose_warp(machine: Machine, number: int, time: float) -> int:
    """Greedy, then oldest: a scheduler stays with one warp for as long as it can issue.

    Then warps take turns, but those of an older block have a head start. If none can issue, it sleeps and gives -1.
    """
    scheduler, eligible, count, soonest = machine.schedulers[number], machine.eligible, 0, NEVER
    last = machine.warps[scheduler.last]
    if last.scheduler == number and max(last.ready, scheduler.pipes[last.pipe]) <= time:
        return int(scheduler.last)
    for index in machine.members[number, : scheduler.members]:  # It has no branch, since the host would mispredict it.
        ready = max(machine.warps[index].ready, scheduler.pipes[machine.warps[index].pipe])
        eligible[count], count, soonest = index, count + (ready <= time), min(soonest, ready)
    if not count:
        machine.wakes[number] = np.ceil(soonest)
        return -1
    chosen = eligible[0]
    for index in eligible[1:count]:
        warp, other = machine.warps[index], machine.warps[chosen]
        head_start = machine.figures[0].head_start * ((warp.cluster > other.cluster) - (warp.cluster < other.cluster))
        chosen += (index - chosen) * (warp.issued + head_start < other.issued)
    return int(chosen)


def _take_turn(machine: Machine, number: int, time: float) -> None:
    chosen = _choose_warp(machine, number, time)
    if chosen < 0:
        return
    figures, scheduler, warp = machine.figures[0], machine.schedulers[number], machine.warps[chosen]
    instruction, is_same = machine.instructions[machine.steps[warp.at].instruction], chosen == scheduler.last
    scheduler.owed += figures.wgmma_issue_cycles * (time < scheduler.tensor_free)
    scheduler.owed += figures.load_register_cycles * instruction.result_registers
    lost, read = np.floor(scheduler.owed), time
    scheduler.owed -= lost
    for bank in range(BANKS):  # Each gives one operand a cycle.
        reads = instruction.register_reads[BANKS * is_same + bank]
        scheduler.register_banks[bank] = max(scheduler.register_banks[bank], time) + reads
        read = max(read, scheduler.register_banks[bank])
    # Only a run of FP32 instructions from one warp has its operands buffered.
    slack = figures.operand_slack * (is_same and warp.pipe == Pipe.FP32)
    machine.wakes[number] = scheduler.free = max(time + 1 + lost, read - slack)
    scheduler.last = chosen
    _issue(machine, warp, time)


def _advance(machine: Machine, group: int, until: float) -> tuple[float, int]:
    """Runs a group's schedulers up to a time. Gives when one next has something to look at, and the turns taken."""
    count = machine.figures[0].blocks * machine.figures[0].schedulers
    first, turns = group * count, 0
    while machine.groups[group].live:
        number, wake = first, machine.wakes[first]
        for other in range(first + 1, first + count):
            number, wake = number + (other - number) * (machine.wakes[other] < wake), min(wake, machine.wakes[other])
        if wake < until:
            _take_turn(machine, number, np.ceil(wake))
            turns += 1
        elif wake < NEVER:
            return float(wake), turns
        elif not _force_release(machine, group, machine.totals[0].now):
            break
    return NEVER, turns


def simulate(machine: Machine, turns: int) -> bool:
    """Runs about so many of the schedulers' turns. Gives whether the last cluster has ended.

    The groups take short spans of time in turn, and a different one goes first each time.
    """
    totals, groups = machine.totals[0], len(machine.groups)
    if machine.groups[0].next == 0:
        for slot in range(len(machine.slots)):
            _start_cluster(machine, slot, 0.0)
    while turns > 0 and totals.now < NEVER:
        soonest, first = NEVER, scramble(int(totals.now))
        for group in range(first, first + groups):
            wake, taken = _advance(machine, group % groups, totals.now + _SPAN_CYCLES)
            soonest, turns = min(soonest, wake), turns - taken
        totals.now = soonest
    return bool(totals.now >= NEVER)
