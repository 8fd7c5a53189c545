"""The L2, as all blocks use it together: which requests reach DRAM.

It holds a sample of the lines in a cache that is smaller in proportion, and gives rates for each site, each part of
the grid and each stage of a block's life. The SM's model draws its own misses at those rates.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warpglass.hardware.spec import GpuSpec
from warpglass.timing.chip.dispatch import Assignment, Dispatch
from warpglass.timing.jit import (
    Array,
    Row,
    compiled,
    concatenated,
    count_bits,
    each,
    f8,
    i8,
    layout,
    one_row,
    prefetch,
    scramble,
)
from warpglass.timing.native.roles import Role
from warpglass.timing.trace.records import LINE_BYTES, SECTOR_BYTES
from warpglass.timing.trace.survey import Survey

PARTS, STAGES = 16, 8
_WAYS = 16
_NEARLY_COVERED = 0.75  # what is left is taken to be the ends of a run, which the next warps write
_REGION_LINES, _ROW_LINES = 256, 32
_MASK_BITS = 62
_BUSY = 16  # requests of a site that the sample would hold, if they were for different lines
_AHEAD = 4  # requests, for which the host prefetches
_LONG_AGO = -1 << 40

# `unwritten` bytes of a way's `partial` sectors must come from DRAM before those can go back. `gpcs` has a bit for each
# that has just asked for it, and `row_factor` is what its bytes cost DRAM, against those of a long run.
_WAY = layout(
    **each(i8, "line used"),
    **each(np.int8, "valid dirty partial held is_merged"),
    last_sm=np.int16,
    **each(i8, "filled asked gpcs"),
    **each(f8, "unwritten lone_cost row_factor"),
)
_VISIT = layout(key=i8, lines=i8)  # of one block to one region of memory, at one time
# Summed over requests. `slow` sectors wait for DRAM. Of those that are `sent`, and so not held by the SM's own L1,
# the `merged` share a neighbouring SM's request.
COUNTS = layout(**each(f8, "sectors sent missed slow merged crossed read written cost"))
# For each sector. A write has `covered` that share of its bytes.
RATE = layout(**each(f8, "slow slow_if_sent merged crossed cost covered"))


class _Replay(NamedTuple):
    setup: Array
    requests: Array
    order: Array
    starts: Array  # This and the next two are by cluster.
    groups: Array
    parts: Array
    sites: Array
    covered: Array  # by site
    sets: Array
    visits: Array
    cells: Array  # the counts, by site, part and stage


@dataclass(frozen=True)
class L2Behaviour:
    rates: Array  # by site, part and stage
    parts: Array  # of the surveyed clusters
    read_bytes: float  # of DRAM, for the whole grid
    written_bytes: float
    missed_sectors: float
    hot_atomic_cycles: float  # that the busiest queue of atomics takes, for each sector of all the kernel's
    longest_warp: int

    def part_of(self, clusters: Array) -> Array:
        return self.parts[np.minimum(clusters, len(self.parts) - 1)]


def _set_of(setup: Row, partition: int, line: int) -> int:
    """A run of lines fills the sets evenly."""
    index = line >> setup.sampled_bits
    return int(partition * setup.sets + (index + scramble(index // setup.sets)) % setup.sets)


def _write_back(way: Row, setup: Row, counts: Row) -> None:
    written = SECTOR_BYTES * count_bits(way.dirty)
    counts.written += written
    if way.partial:
        counts.read += SECTOR_BYTES * count_bits(way.partial)
        counts.cost += 2 * max(written, way.lone_cost)
    else:
        counts.cost += max(written * way.row_factor, setup.scatter_cost * (written > 0) * (count_bits(way.valid) <= 2))
    way.dirty, way.partial, way.unwritten = 0, 0, 0.0


def _clean(ways: Array, setup: Row, counts: Row, is_partial: bool) -> None:
    """Only some of a set's ways stay dirty, and fewer still with sectors that are written in part."""
    oldest, dirty = ways[0], 0
    for way in ways:
        if way.partial if is_partial else way.dirty:
            oldest, dirty = way if not dirty or way.used < oldest.used else oldest, dirty + 1
    if dirty > (setup.partial_ways if is_partial else setup.dirty_ways):
        _write_back(oldest, setup, counts)


def _way_for(sets: Array, setup: Row, partition: int, line: int, counts: Row) -> Row:
    ways = sets[_set_of(setup, partition, line)]
    oldest = ways[0]
    for way in ways:
        if way.line == line:
            return way
        if way.used < oldest.used:
            oldest = way
    _write_back(oldest, setup, counts)
    oldest.line, oldest.valid, oldest.filled, oldest.asked = line, 0, _LONG_AGO, _LONG_AGO
    return oldest


def _fill(home: Row, setup: Row, lone_cost: float, row_factor: float, sectors: int, time: int, counts: Row) -> None:
    """DRAM gives pairs of sectors, and one that is alone in its page costs nearly what a line does."""
    missing = sectors & ~home.valid
    pairs = (missing | missing >> 1) & 5
    fetched = (pairs | pairs << 1) & ~home.valid
    is_lone = pairs != 5 and home.valid == 0
    counts.missed += count_bits(missing)
    counts.read += SECTOR_BYTES * count_bits(fetched)
    if missing:
        rest = LINE_BYTES - lone_cost if time - home.filled <= 64 * setup.together else lone_cost
        counts.cost += LINE_BYTES * row_factor if pairs == 5 else lone_cost if is_lone else rest
        home.valid, home.filled = home.valid | fetched, time


def _write(way: Row, sectors: int, covered: float, lone_cost: float) -> None:
    new = sectors & ~way.valid
    way.unwritten += SECTOR_BYTES * (count_bits(new) - count_bits(sectors & (new | way.partial)) * covered)
    way.partial = way.partial | new if way.unwritten >= 1 else 0
    way.dirty, way.valid, way.lone_cost = way.dirty | sectors, way.valid | sectors, lone_cost
    way.unwritten *= way.partial != 0


def _row_factor(replay: _Replay, line: int, block: int, time: int) -> float:
    """The first lines that a block takes from a region pay for opening DRAM's rows."""
    setup = replay.setup[0]
    key = scramble(line // _REGION_LINES) + (block << 31) + (time // setup.together << 52)
    visit = replay.visits[scramble(key) % len(replay.visits)]
    visit.lines = (visit.lines + (1 << setup.sampled_bits)) * (visit.key == key)
    visit.key = key
    return float(1 + setup.row_cost * (visit.lines < _ROW_LINES))


def _send(replay: _Replay, near: Row, request: Row, sm: int, time: int, waiting: float, counts: Row) -> None:
    """An SM's L1 keeps what it has just asked for. A GPC's reads of a line become one, while the first is under way."""
    setup, site = replay.setup[0], replay.sites[request.site]
    gpc = 1 << sm // setup.gpc_sms % _MASK_BITS
    if time - near.asked > setup.together:
        near.asked, near.gpcs = time, 0
    if near.last_sm != sm or not near.gpcs or site.role != Role.LOAD:
        near.held, near.is_merged = 0, near.gpcs & gpc != 0 and not site.writes and replay.covered[request.site] == 1
    sectors = count_bits(request.item & 15 & ~near.held)
    counts.sent += sectors
    counts.merged += sectors * near.is_merged
    counts.slow += sectors * (site.reads and time - near.filled <= setup.together) * waiting
    near.last_sm, near.gpcs, near.held = sm, near.gpcs | gpc, near.held | request.item & 15


def _sm_of(replay: _Replay, block: int) -> int:
    """SMs are numbered as they get blocks: one GPC's after another's."""
    size = replay.setup[0].cluster_blocks
    return int(replay.groups[block // size] * size + block % size)


def _prefetch(replay: _Replay, turn: int) -> None:
    """The replay's time goes to the host's own cache misses."""
    setup, last = replay.setup[0], len(replay.order) - 1
    prefetch(replay.requests[replay.order[min(turn + 4 * _AHEAD, last)]])
    first = _set_of(setup, 0, replay.requests[replay.order[min(turn + _AHEAD, last)]].item >> 4)
    for partition in range(setup.partitions):
        for way in range(_WAYS):
            prefetch(replay.sets[first + partition * setup.sets, way])


def _replay(replay: _Replay, first_turn: int) -> None:
    """A line lives in the partition that its address names, and an SM of another partition keeps a copy in its own."""
    setup, sets = replay.setup[0], replay.sets
    for turn in range(len(replay.order)):
        _prefetch(replay, turn)
        request, used = replay.requests[replay.order[turn]], first_turn + turn - _LONG_AGO
        cluster, sm = request.block // setup.cluster_blocks, _sm_of(replay, request.block)
        time = replay.starts[cluster] + request.progress
        site, line, sectors = replay.sites[request.site], request.item >> 4, request.item & 15
        used += _LONG_AGO // 2 * site.evicts_first
        stage = min(request.progress * STAGES // setup.longest, STAGES - 1)
        counts = replay.cells[request.site, replay.parts[cluster], stage]
        own, other = sm // setup.gpc_sms % setup.partitions, scramble(line + (1 << 60)) % setup.partitions
        counts.sectors, read = counts.sectors + count_bits(sectors), counts.read
        near = _way_for(sets, setup, other if site.writes else own, line, counts)
        near.used, lone_cost = used, setup.sparse_cost if request.has_neighbour else setup.scatter_cost
        row_factor = _row_factor(replay, line, request.block, time) if sectors & ~near.valid else 1.0
        if site.reads and (own == other or site.writes):
            _fill(near, setup, lone_cost, row_factor, sectors, time, counts)
        elif site.reads and sectors & ~near.valid:
            home = _way_for(sets, setup, other, line, counts)
            home.used = used
            _fill(home, setup, lone_cost, row_factor, sectors, time, counts)
            counts.crossed += count_bits(sectors & ~near.valid)
            near.filled = home.filled
        if site.writes:
            near.row_factor = row_factor
            _write(near, sectors, replay.covered[request.site], lone_cost)
            _clean(sets[_set_of(setup, other, line)], setup, counts, near.partial != 0)
        near.valid |= sectors
        _send(replay, near, request, sm, time, 1 if counts.read > read else setup.waiting_share, counts)


def _parts(dispatch: Dispatch, surveyed: int) -> Array:
    """Clusters beyond the survey behave as its last whole wave does."""
    waves = max(surveyed // dispatch.wave, 1) if surveyed < dispatch.clusters else dispatch.waves
    parts: Array = np.minimum(np.arange(surveyed) // dispatch.wave, waves - 1) * min(waves, PARTS) // waves
    return parts


def _order(times: Array, sms: Array, batch: int) -> Array:
    """By time. A warp issues the requests of a few instructions together, so those of one SM stay together."""
    bits = len(times).bit_length()
    keys = (times // batch * (sms.max(initial=0) + 1) + sms) << bits | np.arange(len(times))
    keys.sort()
    order: Array = keys & (1 << bits) - 1
    return order


def _rates(cells: Array, covered: Array, is_table: Array) -> Array:
    """A cell with few requests leans on its site's mean, and a site with few on the kernel's."""
    rates = np.zeros(cells.shape, RATE)
    rates["covered"] = covered[:, None, None]
    for rate in ("slow", "slow_if_sent", "merged", "crossed", "cost"):
        counts = cells[rate.removesuffix("_if_sent")]
        sectors = cells["sent" if rate in ("slow_if_sent", "merged") else "sectors"]
        overall = counts.sum() / max(sectors.sum(), 1)
        by_site = (counts.sum((1, 2), keepdims=True) + 0.01 * overall) / (sectors.sum((1, 2), keepdims=True) + 0.01)
        rates[rate] = (counts + 0.01 * by_site) / (sectors + 0.01)
    rates["cost"][is_table] = 0
    return rates


def _hot_atomic_cycles(spec: GpuSpec, atomics: Array) -> float:
    """Neighbouring lines take turns between two queues. Floats also wait for the last sum in their own sector."""
    fitted, lines = spec.fitted, atomics.sum((0, 2))
    if not (total := lines.sum()):
        return 0.0
    numbers = np.arange(len(lines))
    queues = np.bincount(numbers * LINE_BYTES // (2 * fitted.atomic_slice_bytes) * 2 + numbers % 2, lines)
    return float(max(queues.max() * fitted.atomic_sector_cycles, atomics[1].max() * fitted.float_atomic_cycles) / total)


def passes(
    spec: GpuSpec, survey: Survey, sites: Array, dispatch: Dispatch, assignment: Assignment
) -> Iterator[L2Behaviour]:
    """The L2 starts empty, and each pass of the launch finds what the one before it left."""
    assert spec.l2_bytes
    fitted, requests = spec.fitted, concatenated(survey.requests)
    room = spec.l2_bytes * min(len(survey.efforts) / dispatch.wave, 1)  # Part of a wave has its part of the L2.
    sets = max(round(room / (LINE_BYTES * _WAYS * spec.l2.partitions * survey.lines_per_sample)), 1)
    scatter_cost = LINE_BYTES / 2 / fitted.dram_scattered_efficiency * spec.dram.read_efficiency
    setup = one_row(
        sets=sets,
        partitions=spec.l2.partitions,
        sampled_bits=survey.lines_per_sample.bit_length() - 1,
        cluster_blocks=dispatch.cluster_blocks,
        longest=max(int(survey.efforts["longest_warp"].max()), 1),
        together=fitted.together_instructions,
        gpc_sms=fitted.merging_sms,
        dirty_ways=round(fitted.l2_dirty_share * _WAYS),
        partial_ways=round(fitted.l2_partial_share * _WAYS),
        scatter_cost=float(min(scatter_cost, LINE_BYTES)),
        sparse_cost=LINE_BYTES / 2 / fitted.dram_sparse_efficiency,
        waiting_share=float(fitted.l2_waiting_share),
        row_cost=float(fitted.dram_row_cost),
    )
    cluster, rank = np.divmod(requests["block"], dispatch.cluster_blocks)
    times = assignment.starts[cluster] + requests["progress"]
    sms = assignment.groups[cluster] * dispatch.cluster_blocks + rank
    covered = survey.tallies["ideal_sectors"] / survey.tallies["sectors"].clip(1)
    replay = _Replay(
        setup=setup,
        requests=requests,
        order=_order(times, sms, fitted.together_instructions),
        starts=assignment.starts,
        groups=assignment.groups,
        parts=_parts(dispatch, len(survey.efforts)),
        sites=sites,
        covered=np.where(covered > _NEARLY_COVERED, 1, covered),
        sets=np.zeros((spec.l2.partitions * sets, _WAYS), _WAY),
        visits=np.zeros(1 << 12, _VISIT),
        cells=np.zeros((len(sites), PARTS, STAGES), COUNTS),
    )
    cells, parts, hot = replay.cells, replay.parts, _hot_atomic_cycles(spec, survey.atomics)
    shares, unsurveyed = np.ones(PARTS), dispatch.clusters - len(parts)
    shares[parts[-1]] += unsurveyed / np.count_nonzero(parts == parts[-1])
    for first_turn in itertools.count(0, len(requests)):
        compiled(_replay, replay)(first_turn)
        # A busy site that the sample missed keeps to a few lines, which stay in the L2.
        is_table = (cells["sectors"].sum((1, 2)) == 0) & (survey.tallies["requests"] > survey.lines_per_sample * _BUSY)
        read, written, missed = (
            float(cells[key].sum((0, 2)) @ shares * survey.lines_per_sample) for key in ("read", "written", "missed")
        )
        rates = _rates(cells, replay.covered, is_table)
        yield L2Behaviour(rates, parts, read, written, missed, hot, int(setup["longest"][0]))
        cells[:], replay.sets["filled"], replay.sets["asked"] = 0, _LONG_AGO, _LONG_AGO
        if unsurveyed and read + written > spec.l2_bytes / 2:  # The rest of the grid pushes it all out.
            replay.sets["line"] = 0
