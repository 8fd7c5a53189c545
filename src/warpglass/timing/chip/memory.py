"""An SM's way to its data: shared memory, the L1, the TMA, and its share of the L2 and DRAM.

Each request costs the L2 and DRAM as much as one from every SM that this one stands for.
"""

from __future__ import annotations

import math

from warpglass.timing.chip import state
from warpglass.timing.chip.l2 import STAGES
from warpglass.timing.chip.state import BUCKETS, L1_WAYS, NEVER, Machine, note_span
from warpglass.timing.jit import GOLDEN_RATIO, Row, count_bits, scramble
from warpglass.timing.native.roles import Role
from warpglass.timing.trace.records import HOP, LINE_BYTES, LOCAL_LINE, SECTOR_BYTES
from warpglass.toolchain.sass import SCOREBOARDS

_LOAD_WINDOW = 2000.0  # cycles over which DRAM's load is averaged
_FULL_LOAD = 0.9
_MOST_OWED = 256.0  # sectors
_NEARLY_ALL = 0.9
_TILE_INSTRUCTIONS = 256  # a block's copies within so many are taken for one tile
_WORD_BYTES = 4
_LONG_BACKLOG = 8  # cycles, more than the fills of one load leave


def _book(machine: Machine, resource: int, arrival: float, cycles: float) -> float:
    """Takes cycles of the L2 or DRAM from the first buckets that have any left. Gives when the last is over."""
    totals, width = machine.totals[0], machine.figures[0].burst_cycles
    first_open = max(totals.first_open[resource], int(totals.now / width))
    number = max(first_open, int(arrival / width))
    while True:
        bucket = machine.calendars[resource, number % BUCKETS]
        if bucket.number != number:
            bucket.number, bucket.taken = number, 0.0
        taken = min(cycles, width - bucket.taken)
        bucket.taken, cycles = bucket.taken + taken, cycles - taken
        if cycles <= 0:
            totals.first_open[resource] = first_open
            return float(max(arrival, number * width + bucket.taken))
        first_open += number == first_open
        number += 1


def _pay_dram(machine: Machine, sm: Row, stands_for: float, time: float) -> None:
    totals, cycles = machine.totals[0], sm.dram_owed * stands_for * machine.figures[0].dram
    if not cycles:
        return
    sm.dram, sm.dram_owed = max(sm.dram, _book(machine, state.DRAM, time, cycles)), 0.0
    if time > totals.dram_seen:
        totals.dram_load *= math.exp((totals.dram_seen - time) / _LOAD_WINDOW)
        totals.dram_seen = time
    totals.dram_load += cycles / _LOAD_WINDOW


def _dram_arrival(machine: Machine, sm: Row, line: int, time: float) -> float:
    """Latencies scatter about their mean, by partition, bank and refresh, and a warp waits for the slowest.

    Lines that lie together fare alike.
    """
    figures = machine.figures[0]
    draw, load = scramble(line // figures.alike_lines), min(machine.totals[0].dram_load, _FULL_LOAD)
    tail = -math.log(((draw >> 1) + 1) / (1 << 30))
    side = (figures.far_latency - figures.l2_latency) * ((draw & 1) - 0.5)
    queued = max(sm.dram, time + figures.queueing * load / (1 - load) * tail)
    return float(queued + figures.dram_latency + side + figures.dram_spread * (tail - 1))


def _read_l2(machine: Machine, warp: Row, line: int, sectors: int, rate: Row, draw: float, time: float) -> float:
    """When the sectors of one line arrive.

    The lines of a tile are mostly all in the L2 or all missing, so a copy brings one `draw` from 0 to 1 for them all.
    Other loads, whose draw is negative, miss whenever the L2's rates have asked for enough.
    """
    figures, sm, totals = machine.figures[0], machine.sms[warp.sm], machine.totals[0]
    stands_for, size = machine.groups[warp.group].stands_for, sectors * SECTOR_BYTES
    merged = rate.merged * machine.slots[warp.slot].merging
    merged *= 1 if size == LINE_BYTES else figures.merging_partial_share
    totals.l2_read += size
    totals.l2_merged += size * merged
    requests = 1 - merged + rate.crossed * figures.l2_crossing_cost
    cost = max(size * (1 - merged), requests * figures.l2_read_request_bytes) * figures.l2_read
    cost += sm.dram_owed * figures.l2_fill
    sm.read_port = max(sm.read_port, time) + max(size, figures.sm_read_request_bytes) * figures.read_port
    sm.l2 = max(sm.l2, _book(machine, state.L2_READS, time, cost * stands_for))
    _pay_dram(machine, sm, stands_for, time)
    if draw >= 0:
        is_far, is_slow = draw < 2 * rate.crossed and scramble(line) & 1 == 1, draw < rate.slow_if_sent
    else:
        sm.far_owed += rate.crossed
        is_far, is_slow = sm.far_owed >= 0.5, sm.slow_owed >= sectors / 2 or rate.slow_if_sent > _NEARLY_ALL
        sm.far_owed, sm.slow_owed = sm.far_owed - is_far, max(sm.slow_owed - sectors * is_slow, -_MOST_OWED)
    arrival = max(sm.read_port, sm.l2) + (figures.far_latency if is_far else figures.l2_latency)
    return float(max(arrival, _dram_arrival(machine, sm, line, time)) if is_slow else arrival)


def _send(machine: Machine, warp: Row, size: float, header: float, time: float) -> float:
    """When the L2 has taken some bytes. Their header takes time on the way, but none from reads."""
    figures, sm, stands_for = machine.figures[0], machine.sms[warp.sm], machine.groups[warp.group].stands_for
    cycles = (size + header) * stands_for * figures.l2_write
    sm.write_port = max(sm.write_port, time) + (size + header) * figures.write_port
    tags = figures.l2_read_request_bytes * (1 + figures.l2_crossing_cost / 2) * figures.l2_read
    _book(machine, state.L2_READS, time, max(size * figures.l2_write * figures.l2_write_share, tags) * stands_for)
    sm.sent = max(sm.sent, sm.write_port, _book(machine, state.L2_WRITES, time, cycles))
    return float(sm.sent)


def _write_l2(machine: Machine, warp: Row, sectors: int, is_covered: bool, time: float) -> float:
    """When the SM is rid of the sectors of one line. A mask goes first, unless the whole line is covered."""
    figures, sm, totals = machine.figures[0], machine.sms[warp.sm], machine.totals[0]
    size, owes = sectors * SECTOR_BYTES, sm.dram_owed > 0
    totals.l2_written += size
    header = (figures.l2_sector_request_bytes if is_covered else figures.l2_write_request_bytes) - SECTOR_BYTES
    taken = _send(machine, warp, size, header * (size < LINE_BYTES or not is_covered), time)
    _pay_dram(machine, sm, machine.groups[warp.group].stands_for, time)
    warp.stored = max(warp.stored, taken + figures.l2_latency)
    totals.end = max(totals.end, taken)
    return float(max(taken, sm.dram * owes) - figures.write_queue_cycles)


def _l1_way(machine: Machine, warp: Row, line: int, time: float) -> Row:
    first = scramble(line) % machine.figures[0].l1_sets * L1_WAYS
    ways = machine.l1[warp.sm, first : first + L1_WAYS]
    chosen = ways[0]
    for way in ways:
        if way.line == line:
            chosen = way
            break
        if way.used < chosen.used:
            chosen = way
    if chosen.line != line:
        chosen.line, chosen.valid, chosen.filled = line, 0, 0.0
    chosen.used = time + 1
    return chosen


def _miss(machine: Machine, warp: Row, line: int, sectors: int, rate: Row) -> float:
    """The tag stage waits until there is room for the sectors among those in flight."""
    sm, ring = machine.sms[warp.sm], machine.in_flight[warp.sm]
    sm.tags = max(sm.tags, ring[(sm.missed + sectors - 1) % len(ring)])
    arrival = _read_l2(machine, warp, line, sectors, rate, sm.draw, sm.tags)
    for _ in range(sectors):
        ring[sm.missed % len(ring)] = arrival
        sm.missed += 1
    return arrival


def _owe(figures: Row, sm: Row, item: int, rate: Row, reads: bool) -> None:
    sectors = count_bits(item & 15)
    if item >> 4 < LOCAL_LINE:
        sm.slow_owed = min(sm.slow_owed + sectors * rate.slow * (reads and sm.draw < 0), _MOST_OWED)
        sm.dram_owed += sectors * rate.cost
    elif not reads:
        sm.dram_owed += sectors * SECTOR_BYTES * figures.local_miss_share


def _line(machine: Machine, warp: Row, instruction: Row, item: int, rate: Row, passes: float) -> float:
    """One line through the tag stage. Gives when its data is there."""
    figures, sm, totals = machine.figures[0], machine.sms[warp.sm], machine.totals[0]
    line, mask, role = item >> 4, item & 15, instruction.role
    sectors = count_bits(mask)
    _owe(figures, sm, item, rate, role != Role.STORE)
    if line >= LOCAL_LINE:
        line += (warp.slot * figures.warps + warp.number % figures.warps) << 24
    sm.tags += sm.line_cycles
    totals.l1_sectors += sectors
    if role == Role.ATOMIC:
        stands_for, operations = machine.groups[warp.group].stands_for, max(sectors, passes)
        each = max(figures.atomic_cycles, figures.hot_atomic_cycles) * stands_for
        totals.l2_atomic = max(totals.l2_atomic, totals.now) + each * operations
        sm.contended += (each * operations - figures.atomic_cycles * stands_for * sectors) * len(machine.sms)
        size = ((operations - 1) * SECTOR_BYTES + figures.l2_write_request_bytes) * figures.atomic_write_share
        done = max(totals.l2_atomic, _send(machine, warp, size, 0, sm.tags))
        arrival = max(_miss(machine, warp, line, sectors, rate), done + figures.atomic_latency)
        warp.stored, totals.end = max(warp.stored, arrival), max(totals.end, done)
        return float(arrival)
    if role == Role.STORE:
        way = _l1_way(machine, warp, line, sm.tags)
        totals.l1_hits += count_bits(mask & way.valid)
        totals.l1_written += sectors * SECTOR_BYTES
        totals.local_written += sectors * SECTOR_BYTES * (line >= LOCAL_LINE)
        way.valid |= mask
        is_covered = rate.covered == 1 if line < LOCAL_LINE else instruction.words > 0
        sm.tags = warp.accepted = max(sm.tags, _write_l2(machine, warp, sectors, is_covered, sm.tags))
        return float(sm.tags)
    totals.l1_read += sectors * SECTOR_BYTES
    if instruction.flag and role == Role.COPY:
        # Its data goes to shared memory, and needs no place in the L1.
        sm.tags = max(sm.tags, max(sm.read_port, sm.l2) - figures.copy_queue_cycles)
        return _read_l2(machine, warp, line, sectors, rate, sm.draw, sm.tags)
    if instruction.flag:
        return _miss(machine, warp, line, sectors, rate)
    way = _l1_way(machine, warp, line, sm.tags)
    missing = count_bits(mask & ~way.valid)
    totals.l1_hits += sectors - missing
    if missing:
        way.filled, way.valid = max(way.filled, _miss(machine, warp, line, missing, rate)), way.valid | mask
        sm.banks += figures.wavefront_cycles
    return float(max(sm.tags + figures.l1_latency - sm.line_cycles, way.filled))


def occupy_banks(machine: Machine, sm: Row, time: float, cycles: float) -> float:
    """Shared memory and the L1 are one array. Gives when these wavefronts are through."""
    sm.banks, sm.data = max(sm.banks, time) + cycles, max(sm.data, time) + cycles
    machine.totals[0].bank_cycles += cycles
    return float(sm.data)


def _rate(machine: Machine, warp: Row, record: Row) -> Row:
    stage = min(record.progress * STAGES // machine.figures[0].longest_warp, STAGES - 1)
    return machine.rates[record.site, machine.clusters[machine.slots[warp.slot].cluster].part, stage]


def _draw(machine: Machine, warp: Row, record: Row) -> float:
    """Spread evenly from 0 to 1 over a block's tiles."""
    first = scramble(machine.slots[warp.slot].cluster) / (1 << 31)
    return float((first + record.progress // _TILE_INSTRUCTIONS * GOLDEN_RATIO) % 1)


def _shared(machine: Machine, warp: Row, step: Row, record: Row, time: float) -> tuple[float, float]:
    figures, sm, totals = machine.figures[0], machine.sms[warp.sm], machine.totals[0]
    instruction, usage = machine.instructions[step.instruction], machine.usage[step.instruction]
    wavefronts, weight = record.wavefronts / step.parts, step.weight
    if not (record.remote_bytes and instruction.role == Role.LOAD):
        usage.wavefronts += wavefronts * weight
        usage.contested_wavefronts += wavefronts * weight * (sm.banks > max(sm.data, time) + _LONG_BACKLOG)
        usage.ideal_wavefronts += record.ideal_wavefronts / step.parts * weight
    cycles = wavefronts * figures.wavefront_cycles
    if instruction.role != Role.COPY and time < machine.schedulers[warp.scheduler].tensor_free:
        cycles *= figures.gmma_shared_cost
    if instruction.retries:  # One lane a bank succeeds on each trip, so they grow fewer.
        trips = max(record.wavefronts + record.detail - 1, 1)  # An empty record gives none.
        warp.trips = warp.trips or trips
        cycles = 2 * wavefronts * warp.trips / trips * figures.shared_atomic_cycles
        usage.contention_cycles += cycles * (warp.trips < record.detail) * weight
    elif instruction.role == Role.ATOMIC:
        repeats = 0 if instruction.flag else record.detail - 1
        cycles = wavefronts * figures.shared_atomic_cycles + repeats * figures.same_address_cycles
        usage.contention_cycles += repeats * figures.same_address_cycles * weight
    totals.shared_read += record.shared_bytes / step.parts * (instruction.role == Role.LOAD)
    totals.shared_written += record.shared_bytes / step.parts * (instruction.role != Role.LOAD)
    through = occupy_banks(machine, sm, time, cycles)
    if not record.remote_bytes:  # Each pair of schedulers has half of the bandwidth.
        scheduler = machine.schedulers[warp.scheduler & ~1]
        scheduler.wavefronts = max(scheduler.wavefronts, through - cycles) + wavefronts * figures.wavefront_gap
        last = max(through - figures.wavefront_cycles, scheduler.wavefronts - figures.wavefront_gap)
        return through - cycles, last + figures.shared_latency + max(instruction.result_registers - 1, 0)
    start = max(sm.remote_port, through)
    cost = figures.remote_atomic_cost if instruction.role == Role.ATOMIC else 1
    sm.remote_port = start + record.remote_bytes / step.parts * figures.remote_port * cost
    arrival = sm.remote_port + figures.remote_latency
    if instruction.role != Role.LOAD:
        warp.stored = max(warp.stored, arrival)
    return start, arrival


def _land(machine: Machine, warp: Row, record: Row, arrival: float, time: float) -> float:
    """Lines of cp.async enter shared memory in the order of asking, by turns with a wgmma that is reading it."""
    figures, sm = machine.figures[0], machine.sms[warp.sm]
    cycles = record.wavefronts / record.items * figures.wavefront_cycles
    sm.landed = max(sm.landed, arrival) + cycles * (figures.copy_landing_cost if warp.multiplied > time else 1)
    return float(sm.landed + figures.shared_latency)


def _chain(machine: Machine, warp: Row, record: Row, time: float, done: float) -> float:
    """A poll ends no sooner than the chain of clusters before it can have passed their signals on."""
    slot, totals = machine.slots[warp.slot], machine.totals[0]
    if record.hops > 0:
        chain = record.hops / HOP * machine.figures[0].hop_cycles
        totals.first_poll = max(totals.first_poll or time, time - chain)  # One that is late holds up all after it.
        slot.polled = done = max(done, totals.first_poll + chain)
    elif 0 < slot.polled < time:
        totals.relay = min(totals.relay or NEVER, time - slot.polled)
    return done


def access(machine: Machine, warp: Row, step: Row, record: Row, time: float) -> tuple[float, float]:
    """A load, store, atomic or cp.async. Gives when it leaves its queue, and when it is complete."""
    figures, sm, instruction = machine.figures[0], machine.sms[warp.sm], machine.instructions[step.instruction]
    start, done = time, time
    if record.wavefronts:
        start, done = _shared(machine, warp, step, record, time)
    if instruction.role == Role.ATOMIC:
        machine.usage[step.instruction].atomics += count_bits(record.lanes) / step.parts * step.weight
    first, end = record.items * step.part // step.parts, record.items * (step.part + 1) // step.parts
    if first < end:
        rate = _rate(machine, warp, record)
        start = sm.tags = max(sm.tags, sm.data, time)
        sm.draw = _draw(machine, warp, record) if instruction.role == Role.COPY and instruction.flag else -1.0
        passes, sm.line_cycles = 0.0 if instruction.flag else record.detail / record.items, figures.line_cycles
        if instruction.role == Role.LOAD and record.detail:  # Lines pass together, unless their banks conflict.
            sm.line_cycles = max(min(record.detail / record.items, figures.line_cycles), figures.hit_cycles)
        for item in machine.items[record.first + first : record.first + end]:
            arrival = _line(machine, warp, instruction, item, rate, passes)
            done = max(done, _land(machine, warp, record, arrival, time) if instruction.role == Role.COPY else arrival)
        machine.totals[0].l1_cycles += (end - first) * sm.line_cycles
        machine.usage[step.instruction].contention_cycles += sm.contended * step.weight
        sm.contended = 0
        if instruction.role != Role.COPY:
            lookup = max((end - first) * figures.hit_cycles + figures.l1_lookup_cycles, figures.l1_request_cycles)
            cycles = max(instruction.bank_cycles, (end - first) * sm.line_cycles, lookup)
            done = max(done, occupy_banks(machine, sm, time, cycles))
        if instruction.retries and instruction.role == Role.ATOMIC:  # Lanes that share a word take turns.
            words = max(record.detail, 1) * SECTOR_BYTES // _WORD_BYTES
            warp.trips = warp.trips or -(-count_bits(record.lanes) // words)
        if record.hops:
            done = _chain(machine, warp, record, time, done)
        if instruction.role == Role.ATOMIC and instruction.writes >= SCOREBOARDS:  # No load waits behind a reduction.
            warp.accepted = max(warp.accepted, done)
        elif instruction.role not in (Role.STORE, Role.COPY):
            done = warp.loaded = max(done, warp.loaded)
    if instruction.role == Role.COPY:
        warp.copied = max(warp.copied, done)
        note_span(machine, warp.sm, state.COPY_UNIT, step.instruction, time, done)
    return start, done


def spill(machine: Machine, warp: Row, instruction: Row, time: float) -> tuple[float, float]:
    """An access to local memory that the PTX does not have."""
    sm, rate, done = machine.sms[warp.sm], machine.rates[0, 0, 0], time
    start = sm.tags = max(sm.tags, sm.data, time)
    sm.line_cycles, sm.draw = machine.figures[0].line_cycles, -1.0
    for word in range(instruction.operand, instruction.operand + instruction.words):
        done = max(done, _line(machine, warp, instruction, (LOCAL_LINE | word) << 4 | 15, rate, 0.0))
    machine.totals[0].l1_cycles += instruction.words * machine.figures[0].line_cycles
    return start, max(done, occupy_banks(machine, sm, time, instruction.bank_cycles))


def bulk(machine: Machine, warp: Row, step: Row, record: Row, time: float) -> tuple[float, float]:
    """A copy by the TMA, which works through one at a time. Gives when it starts, and when its bytes have landed."""
    figures, sm, totals = machine.figures[0], machine.sms[warp.sm], machine.totals[0]
    stores, rate = machine.instructions[step.instruction].flag != 0, _rate(machine, warp, record)
    start = done = sm.tma = max(sm.tma, time)
    sm.draw = _draw(machine, warp, record)
    for item in machine.items[record.first : record.first + record.items]:
        if item >= 0:
            sectors = count_bits(item & 15)
            _owe(figures, sm, item, rate, not stores)
            sm.tma += max(figures.tma_line_cycles, sectors * SECTOR_BYTES * figures.tma)
            if stores:
                done = sm.tma = max(sm.tma, _write_l2(machine, warp, sectors, True, sm.tma))
            else:
                done = max(done, _read_l2(machine, warp, item >> 4, sectors, rate, sm.draw, sm.tma))
    if done == start:
        sm.remote_port = max(sm.remote_port, start) + record.remote_bytes * figures.remote_port
        done = sm.remote_port + figures.remote_latency
    else:
        done += figures.tma_latency
    cycles = record.shared_bytes / LINE_BYTES * figures.wavefront_cycles * (1 if stores else figures.tma_write_share)
    sm.banks = max(sm.banks, time) + cycles
    totals.bank_cycles += cycles
    totals.shared_read += record.shared_bytes * stores
    totals.shared_written += record.shared_bytes * (not stores)
    warp.bulk_done = max(warp.bulk_done, done * stores)
    note_span(machine, warp.sm, state.TMA_UNIT, step.instruction, start, done)
    return start, done
