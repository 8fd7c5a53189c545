"""Turns the engine's events into tallies, requests for the L2, and records for the SM."""

from __future__ import annotations

from typing import NamedTuple

from warpglass.engine.native.journal import HEADER_WORDS, SPACE_AT
from warpglass.engine.native.state import LOCAL_WINDOW, SHARED_WINDOW, SPACES
from warpglass.isa.events import Event
from warpglass.isa.machine import LANES, OFFSET_MASK, RANK_SHIFT
from warpglass.timing.jit import Array, Row, count_bits, i4, i8, layout, scramble
from warpglass.timing.native.roles import Role
from warpglass.timing.trace import banks
from warpglass.timing.trace.records import HOP, LINE_BYTES, LOCAL_LINE, SECTOR_BYTES, WINDOW_HOP

_GENERIC, _GLOBAL, _SHARED, _CLUSTER, _LOCAL = map(
    SPACES.index, ("generic", "global", "shared", "shared::cluster", "local")
)
_CHUNK = 16
_PAGE_LINES = 8
_CHUNK_BANKS = LINE_BYTES // _CHUNK
ATOMIC_LINES = 1 << 12
ROOM = 1 << 15  # the items and requests that one event can add, at most

CURSOR = layout(
    warps=i8,  # in a block
    blocks=i8,  # in a cluster
    shared_words=i8,
    sampling=i8,  # requests are kept for one line in so many and one; negative to keep none
    warp_records=i8,  # the most that a warp keeps
    records=i8,
    items=i8,
    requests=i8,
    phases=i8,
    started=i8,  # clusters
    work=i8,
    span=i8,
    op=i8,  # the warp and place of the open record
    range_banks=(i8, _CHUNK_BANKS),
    banks=(i8, LANES),
    sources=(i8, LANES),  # of the open cp.async, or 0
)
# Its index in the grid, its place among those that keep records or -1, and the longest chain that it has waited for.
RESIDENT = layout(cluster=i8, kept=i8, hops=i8, turn=i8)
FLAG = layout(address=i8, hops=i8)  # of its last writer
# `last` is the site that ended its last segment, and `folded` the loop whose further trips it keeps no records of.
WARP = layout(progress=i8, records=i8, last=i8, folded=i8)
MBARRIER = layout(current=i4, completed=i4)  # phases, numbered from 1


class Buffers(NamedTuple):
    """Everything that the digest reads and writes. The record at `cursor.records` is the open one."""

    cursor: Array
    sites: Array
    at_place: Array
    spans: Array
    kept: Array  # the clusters that keep records, in order of index
    tallies: Array
    efforts: Array
    requests: Array
    records: Array
    items: Array
    flags: Array
    atomics: Array
    loops: Array
    instructions: Array  # that each detailed warp ran in each loop, with records or without
    events: Array  # These and the rest are one resident's.
    resident: Array
    warps: Array
    trips: Array  # by warp and loop
    mbarriers: Array


def _canonical(cursor: Row, spans: Array, address: int) -> int:
    span = spans[cursor.span]
    if not span.start <= address < span.end:
        low, high = 0, len(spans)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if spans[middle].start <= address else (low, middle)
        cursor.span, span = low, spans[low]
    return int(address + span.shift)


def _is_sampled(line: int, sampling: int) -> bool:
    """Exactly one line is, of each `sampling` + 1 that lie together."""
    bit = 1
    while bit <= sampling and not (line ^ scramble(line | 2 * bit - 1)) & bit:
        bit *= 2
    return bit > sampling


def _add_sectors(record: Row, items: Array, line: int, sectors: int, search: int) -> None:
    """Merges with any of the record's last `search` items."""
    end = record.first + record.items
    for index in range(end - 1, max(end - search, record.first) - 1, -1):
        if items[index] >> 4 == line:
            items[index] |= sectors
            return
    items[end] = line << 4 | sectors
    record.items += 1


def _space_of(detail: int, address: int) -> int:
    space = detail >> SPACE_AT & 15
    if space == _GENERIC:
        window = address >> 32
        return _SHARED if window == SHARED_WINDOW >> 32 else _LOCAL if window == LOCAL_WINDOW >> 32 else _GLOBAL
    return _SHARED if space == _CLUSTER else space


def _copy(buffers: Buffers, record: Row, addresses: Array, lanes: int, detail: int) -> None:
    """cp.async's sources come first. A request serves one line of global memory and one of shared."""
    cursor, items = buffers.cursor[0], buffers.items
    if detail >> SPACE_AT & 15 == _GLOBAL:
        for lane in range(LANES):
            cursor.sources[lane] = _canonical(cursor, buffers.spans, addresses[lane]) if lanes >> lane & 1 else 0
        return
    own, destinations, count = items[record.first :], cursor.banks, 0
    for lane in range(LANES):
        source, destination, index = cursor.sources[lane], addresses[lane] >> 7, count - 1
        if source:
            while index >= 0 and (own[index] >> 4 != source >> 7 or destinations[index] != destination):
                index -= 1
            if index < 0:
                index, count = count, count + 1
                own[index], destinations[index] = source >> 7 << 4, destination
            own[index] |= 1 << (source >> 5 & 3)
    record.items = count


def _add_bytes(record: Row, items: Array, start: int, size: int, search: int) -> None:
    first, last = start >> 5, min(start + size - 1 >> 5, (start >> 5) + ROOM)
    for line in range(first >> 2, (last >> 2) + 1):
        low, high = max(first - 4 * line, 0), min(last - 4 * line, 3)
        _add_sectors(record, items, line, (2 << high) - (1 << low), search)


def _global_lanes(buffers: Buffers, record: Row, addresses: Array, lanes: int, detail: int) -> int:
    """Takes a run of neighbouring addresses at a time. Gives their bytes."""
    tally, size, follows, highest, total = buffers.tallies[record.site], detail & 255, 0, 0, 0
    for lane in range(LANES - 1, 0, -1):
        follows = follows + (addresses[lane] - addresses[lane - 1] & ~size == 0) << 1
    follows &= lanes & lanes << 1
    starts, ends = lanes & ~follows, lanes & ~(follows >> 1)
    while starts:
        first, last = addresses[count_bits(starts - 1 & ~starts)], addresses[count_bits(ends - 1 & ~ends)]
        starts, ends = starts & starts - 1, ends & ends - 1
        if _space_of(detail, first) == _GLOBAL:
            start, length = _canonical(buffers.cursor[0], buffers.spans, first), last + size - first
            _add_bytes(record, buffers.items, start, length, LANES * (start >> 7 <= highest))
            tally.address, total, highest = first, total + length, max(highest, start + length >> 7)
    tally.ideal_sectors += -(-total // SECTOR_BYTES)
    return total


def _access(buffers: Buffers, record: Row, addresses: Array, lanes: int, detail: int, rank: int, keeps: bool) -> None:
    cursor, site, items, size = buffers.cursor[0], buffers.sites[record.site], buffers.items, detail & 255
    is_flat = detail >> SPACE_AT & 15 in (_GENERIC, _GLOBAL)
    global_bytes = is_flat and _global_lanes(buffers, record, addresses, lanes, detail)
    if not keeps:
        return
    if site.role == Role.COPY:
        _copy(buffers, record, addresses, lanes, detail)
    if site.role == Role.CONSTANT:
        record.detail = banks.distinct_addresses(addresses, lanes)
        return
    shared = 0
    for lane in range(LANES * (detail >> SPACE_AT & 15 != _GLOBAL)):
        address = addresses[lane]
        if lanes >> lane & 1 and _space_of(detail, address) == _SHARED:
            shared |= 1 << lane
            is_apart = lane > 0 and not 0 <= address - addresses[lane - 1] <= size  # and so a packet of its own
            record.remote_bytes += (SECTOR_BYTES if is_apart else size) * (address >> RANK_SHIFT & 255 != rank)
        elif lanes >> lane & 1 and _space_of(detail, address) == _LOCAL:
            for word in range((size + 3) // 4):
                _add_sectors(record, items, LOCAL_LINE | ((address & OFFSET_MASK) >> 2) + word, 1 << lane // 8, 128)
    if shared:
        may_pair = site.role == Role.LOAD and not site.is_matrix
        taken, ideal = banks.wavefronts(addresses, shared, (site.width or size), may_pair, cursor.banks)
        record.wavefronts += taken
        record.ideal_wavefronts += ideal
        record.shared_bytes += count_bits(shared) * (site.width or size)
    if site.role == Role.LOAD and global_bytes and not shared:
        record.detail += banks.wavefronts(addresses, lanes, size, True, cursor.banks)[0]
    if site.role == Role.ATOMIC:
        record.detail = (
            banks.most_on_one_address(addresses, lanes) if shared else banks.atomic_sectors(addresses, lanes)
        )


def _follow_chain(buffers: Buffers, record: Row, resident: Row, addresses: Array, lanes: int) -> None:
    """A poll is a hop further than the cluster that wrote its flag.

    Lanes that poll several flags look back over a window, and meet what comes the other way before a whole hop.
    """
    least, hop, last = -1, HOP, 0
    for lane in range(LANES):
        if lanes >> lane & 1:
            address = _canonical(buffers.cursor[0], buffers.spans, addresses[lane])
            flag = buffers.flags[scramble(address) % len(buffers.flags)]
            if buffers.sites[record.site].signals:
                flag.address, flag.hops, record.hops = address, resident.hops, -1
            elif flag.address == address:
                least = flag.hops if least < 0 else min(least, flag.hops)
                hop = WINDOW_HOP if last and last != address else hop
                last = address
    if least >= 0:
        record.hops = resident.hops = max(resident.hops, least + hop)


def _range(buffers: Buffers, record: Row, address: int, size: int, detail: int, rank: int) -> None:
    cursor, space = buffers.cursor[0], _space_of(detail, address)
    if space == _GLOBAL and size > 0:
        start = _canonical(cursor, buffers.spans, address)
        piece = buffers.sites[record.site].piece
        if piece:
            for at in range(start, start + size, piece):
                _add_sectors(record, buffers.items, at >> 7, 1 << (at >> 5 & 3), 0)
        else:
            _add_bytes(record, buffers.items, start, size, 0)
        buffers.tallies[record.site].ideal_sectors += -(-size // SECTOR_BYTES)
    elif space == _SHARED:
        record.shared_bytes += size
        record.remote_bytes += size * (address >> RANK_SHIFT & 255 != rank)
        if buffers.sites[record.site].is_matrix:
            for chunk in range(address // _CHUNK, (address + size + _CHUNK - 1) // _CHUNK):
                cursor.range_banks[chunk % _CHUNK_BANKS] += 1
                record.wavefronts = max(record.wavefronts, cursor.range_banks[chunk % _CHUNK_BANKS])
            record.ideal_wavefronts = -(-record.shared_bytes // LINE_BYTES)


def _mbarrier(buffers: Buffers, record: Row, event: int, payload: Array, rank: int) -> None:
    cursor, mbarriers, owner = buffers.cursor[0], buffers.mbarriers, payload[0] >> RANK_SHIFT & 255
    mbarrier = mbarriers[(owner * cursor.shared_words + ((payload[0] & OFFSET_MASK) >> 3)) % len(mbarriers)]
    phase = mbarrier.completed if event == Event.MBARRIER_PASS else mbarrier.current
    if event == Event.MBARRIER_INIT:
        phase = mbarrier.current = 0
    if event == Event.MBARRIER_INIT or (event == Event.MBARRIER_UPDATE and payload[3]):
        cursor.phases += 1
        mbarrier.completed, mbarrier.current = mbarrier.current, cursor.phases
    end = record.first + record.items
    if phase and not (record.items and buffers.items[end - 1] == ~phase):
        buffers.items[end] = ~phase
        record.items += 1
        record.detail |= owner != rank


def _count_trip(buffers: Buffers, record: Row, warp: Row) -> None:
    site, trips = buffers.sites[record.site], buffers.trips[record.warp]
    loop = buffers.loops[site.loop]
    trips[site.loop] = 1 + trips[site.loop] * (loop.first <= warp.last <= loop.last)
    buffers.tallies[record.site].trips += trips[site.loop]
    if trips[site.loop] == loop.kept_trips and not warp.folded:
        warp.folded = site.loop


def _is_folded(buffers: Buffers, site: int, warp: Row) -> bool:
    """A warp is in its loop, or in a function that the loop calls, until it comes elsewhere in the loop's own."""
    loop, body = buffers.loops[warp.folded], buffers.sites[site].body
    if not loop.first <= site <= loop.last and body in (0, buffers.sites[loop.first].body):
        warp.folded = 0
    return bool(warp.folded)


def _close(buffers: Buffers, record: Row, resident: Row, warp: Row, lanes: int, entered: int, keeps: bool) -> None:
    cursor, site, tally = buffers.cursor[0], buffers.sites[record.site], buffers.tallies[record.site]
    effort = buffers.efforts[resident.turn if cursor.sampling >= 0 else resident.kept % len(buffers.efforts)]
    record.lanes, record.progress, sectors = lanes, warp.progress + site.offset, 0
    number = resident.kept * cursor.blocks * cursor.warps + record.warp
    if site.role == Role.CONTROL:
        if site.is_head:
            _count_trip(buffers, record, warp)
        record.lanes, record.detail, warp.progress, warp.last = entered, lanes, record.progress, record.site
        tally.divergent += lanes != 0 and lanes != entered
        effort.instructions += site.offset
        effort.longest_warp = max(effort.longest_warp, warp.progress)
        if resident.kept >= 0:
            buffers.instructions[number, site.loop] += site.offset
        cursor.work += site.work * (not site.spin)
    for index in range(record.items):
        item = buffers.items[record.first + index]
        if 0 <= item < LOCAL_LINE << 4:
            sectors += count_bits(item & 15)
            if site.role == Role.ATOMIC:
                line = ((item >> 4) + scramble((item >> 4) // ATOMIC_LINES) * _PAGE_LINES) % ATOMIC_LINES
                for sector in range(LINE_BYTES // SECTOR_BYTES):
                    buffers.atomics[site.adds_floats, line, sector] += item >> sector & 1
            if cursor.sampling >= 0 and _is_sampled(item >> 4, cursor.sampling):
                request = buffers.requests[cursor.requests]
                request.item, request.progress, request.site = item, record.progress, record.site
                other = buffers.items[record.first + (index ^ 1) % record.items]
                request.has_neighbour = 0 < abs((item >> 4) - (other >> 4)) < _PAGE_LINES
                request.block = resident.cluster * cursor.blocks + record.warp // cursor.warps
                cursor.requests += 1
    tally.executions += 1
    tally.requests += sectors > 0
    tally.sectors += sectors
    effort.hops = resident.hops
    effort.sectors += sectors * (cursor.sampling >= 0)
    if keeps:
        record.warp = number
        warp.records += (not site.spin) * (1 + record.items // 8 + site.offset * (site.role == Role.CONTROL) // 4)
        cursor.records += 1
        cursor.items += record.items
    cursor.op = -1


def _start_cluster(buffers: Buffers, resident: Row, index: int) -> None:
    low, high = 0, len(buffers.kept)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if buffers.kept[middle] < index else (low, middle)
    resident.cluster, resident.kept = index, low if low < len(buffers.kept) and buffers.kept[low] == index else -1
    resident.turn = buffers.cursor[0].started
    buffers.cursor[0].started += 1
    resident.hops = 0
    buffers.warps[:] = 0
    buffers.trips[:] = 0


def digest(buffers: Buffers, at: int, end: int) -> int:
    """Takes events from the word `at` on, until they end or an array needs more room. Gives how far it came."""
    cursor, resident, events = buffers.cursor[0], buffers.resident[0], buffers.events
    while at < end:
        record = buffers.records[cursor.records]
        open_items = record.items if cursor.op >= 0 else 0
        if cursor.records + 2 > len(buffers.records) or cursor.items + open_items + ROOM > len(buffers.items):
            break
        is_full = cursor.requests + open_items > len(buffers.requests) or cursor.started == len(buffers.efforts)
        if cursor.sampling >= 0 and is_full:
            break
        header, lanes, detail = events[at], events[at + 1] & 0xFFFF_FFFF, events[at + 1] >> 32 & 0xFFFF_FFFF
        event, warp, length = header & 255, header >> 16 & 0xFFFF, header >> 8 & 255
        payload = events[at + HEADER_WORDS : at + HEADER_WORDS + length]
        at += HEADER_WORDS + length
        cursor.work += HEADER_WORDS + length // 2
        if event == Event.CLUSTER_START:
            _start_cluster(buffers, resident, payload[0])
            continue
        if header >> 16 != cursor.op:
            cursor.op, record.site, record.warp = header >> 16, buffers.at_place[header >> 35], warp
            record.first, record.items, record.detail, record.hops = cursor.items, 0, 0, 0
            record.wavefronts = record.ideal_wavefronts = record.shared_bytes = record.remote_bytes = 0
            cursor.range_banks[:] = 0
        rank, own = warp // cursor.warps if cursor.blocks > 1 else 0, buffers.warps[warp]
        keeps = resident.kept >= 0 and not _is_folded(buffers, record.site, own) and own.records < cursor.warp_records
        if event == Event.EXECUTE:
            _close(buffers, record, resident, own, lanes, detail, keeps)
        elif event == Event.ACCESS:
            _access(buffers, record, payload, lanes, detail, rank, keeps)
            if record.items and (buffers.sites[record.site].spin or buffers.sites[record.site].signals):
                _follow_chain(buffers, record, resident, payload, lanes)
        elif event == Event.RANGE:
            _range(buffers, record, payload[0], payload[1], detail, rank)
            cursor.work += payload[1] >> 6
        elif event == Event.PRODUCT:
            record.detail = (record.detail + 2 * payload[0]) | payload[1]
            record.shared_bytes += payload[2]
            cursor.work += payload[0] >> 8
        elif event == Event.BARRIER_PASS:
            record.detail = payload[0] << 8 | detail
        elif resident.kept >= 0 and Event.MBARRIER_INIT <= event <= Event.MBARRIER_PASS:
            _mbarrier(buffers, record, event, payload, rank)
    return at


class Thinning(NamedTuple):
    requests: Array


def thin(arrays: Thinning, sampling: int) -> int:
    """Moves the requests for one line in `sampling` + 1 to the front. Gives their number."""
    requests, kept = arrays.requests, 0
    for request in requests:
        if _is_sampled(request.item >> 4, sampling):
            requests[kept] = request
            kept += 1
    return kept
