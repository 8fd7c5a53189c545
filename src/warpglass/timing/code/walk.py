"""Follows each warp's PTX trace through the machine code, giving the instructions that it issues."""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from warpglass.isa.machine import ALL_LANES
from warpglass.timing.code.matching import Matching
from warpglass.timing.jit import Array, concatenated, i4, i8, layout
from warpglass.timing.native.roles import Role
from warpglass.timing.trace.tracer import Detail

NO_RECORD = -1  # the instruction is predicated off, or stands for no PTX access
# One instruction of a warp. `record` counts from the warp's first. It stands for `weight` executions.
STEP = layout(instruction=i4, record=i4, part=np.int16, parts=np.int16, lanes=i4, weight=np.float32)
STREAM = layout(first=i8, end=i8, records=i8)  # a warp's steps, and its first record

_LOOKAHEAD = 256
_LANDMARK_WEIGHT = 2
_SEARCHED_BLOCKS = 200
_NO_WAY = 60.0


class Route(NamedTuple):
    """`penalty` weighs the work in the blocks between the ends, which the trace gave no reason to run."""

    penalty: float
    length: int
    blocks: tuple[int, ...]  # after the start, up to the end


class Routes:
    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        self._pinned = {int(matching.sites.table[site]["segment"]) for site in matching.bound_sites}
        self._from: dict[int, dict[int, Route]] = {}
        self._choices: dict[tuple[int, int, int, int], tuple[int, ...]] = {}

    def _search(self, start: int) -> dict[int, Route]:
        if start not in self._from:
            matches, found = self._matching.matches, self._from.setdefault(start, {})
            frontier = sorted(Route(0.0, 0, (after,)) for after in matches[start].block.successors)
            while frontier and len(found) < _SEARCHED_BLOCKS:
                route = heapq.heappop(frontier)
                if (end := route.blocks[-1]) not in found:
                    found[end], match = route, matches[end]
                    penalty, length = route.penalty + match.weight, route.length + len(match.block.issued)
                    for after in match.block.successors:
                        heapq.heappush(frontier, Route(penalty, length, (*route.blocks, after)))
        return self._from[start]

    def _between(self, start: int, end: int) -> Route:
        return self._search(start).get(end) or Route(_NO_WAY, 0, (end,))

    def _onward(self, start: int, segment: int) -> float:
        if segment < 0 or segment in self._matching.matches[start].covers:
            return 0.0
        penalty = min(self._between(start, end).penalty for end in self._matching.blocks_of[segment])
        return penalty if segment in self._pinned else min(penalty, 4 * self._matching.weights[segment])

    def to_segment(self, start: int, segment: int, following: int, trips: int) -> tuple[int, ...]:
        """The blocks to run for a segment that its loop will run `trips` times, before the segment `following`.

        There are none when the machine code has evidently done its work elsewhere.
        """
        if self._matching.is_literal:
            return (segment,)
        key = start, segment, following, trips
        if key not in self._choices:
            self._choices[key] = self._choose(*key)
        return self._choices[key]

    def _choose(self, start: int, segment: int, following: int, trips: int) -> tuple[int, ...]:
        matching = self._matching

        def cost(end: int) -> float:
            return self._between(start, end).penalty + self._onward(end, following)

        def preference(end: int) -> tuple[bool, bool, int, float, int]:
            copies, route = matching.matches[end].covers[segment], self._between(start, end)
            is_far = route.penalty > nearest + matching.weights[segment] / 2
            return is_far, copies > trips, copies if copies > trips else -copies, cost(end), route.length

        ends = [end for end in matching.blocks_of[segment] if end != start or self._repeats_for(end, segment)]
        if not ends:
            return ()
        nearest = min(self._between(start, end).penalty for end in ends)
        best = min(ends, key=preference)
        without = matching.weights[segment] * trips + self._onward(start, following)
        is_done_elsewhere = segment not in self._pinned and without < min(map(cost, ends))
        return () if is_done_elsewhere else self._between(start, best).blocks

    def _repeats_for(self, block: int, segment: int) -> bool:
        """A block that holds a whole inner loop runs again only for the outer one, or else never."""
        segments = self._matching.sites.segments
        match, loops = self._matching.matches[block], segments[segment].loops
        outer = [other for other in match.covers if segments[other].loops[:1] and segments[other].loops[0] in loops[1:]]
        last_line = self._matching.listing.instructions[match.block.own[-1]].line
        closes_outer = any(segments[other].ops[-1].instruction.line == last_line for other in outer)
        is_callee = segments[segment].in_callee
        return (
            not segments[segment].spins
            and ((bool(loops) and match.block.depth > 0) or is_callee)
            and not (closes_outer and block in match.block.successors)
        )

    def to_exit(self, start: int) -> tuple[int, ...]:
        matches = self._matching.matches
        if matches[start].block.exits or self._matching.is_literal:
            return ()
        route = min((route for end, route in self._search(start).items() if matches[end].block.exits), default=None)
        return route.blocks if route and route.penalty < _NO_WAY else ()


@dataclass(frozen=True)
class Streams:
    """Warps that take the same path share their steps."""

    warps: Array
    steps: Array
    records: Array
    kept_share: float  # of their instructions


class _Run(NamedTuple):
    """One execution of a segment, whose records start at `start`."""

    segment: int
    lanes: int
    start: int
    weight: float


class _Visit(NamedTuple):
    """One execution of a block. From the record `limit` on, the trace belongs to later ones."""

    block: int
    lanes: int
    limit: int
    weight: float


class _Place(NamedTuple):
    """Where some lanes are, and the executions of each segment that this run of the block still stands for."""

    lanes: int
    block: int
    credit: dict[int, int]


class Walker:
    def __init__(self, matching: Matching) -> None:
        self._matching, self._routes = matching, Routes(matching)
        self._issued = [np.array(match.block.issued, np.int32) for match in matching.matches]
        self._most_copies = [
            max((matching.matches[block].covers[segment] for block in blocks), default=0)
            for segment, blocks in enumerate(matching.blocks_of)
        ]

    def streams(self, detail: Detail) -> Streams:
        table, warps = self._matching.sites.table, len(detail.instructions)
        records = _without_spins(detail.records, table)
        bounds = np.searchsorted(records["warp"], np.arange(warps + 1)).tolist()
        sites = np.ascontiguousarray(records["site"])
        is_control = table["role"][sites] == Role.CONTROL
        lanes = np.where(is_control, records["lanes"], 0).astype(np.uint32)
        weights, share = _weigh(records, table["offset"][sites] * is_control, table["loop"][sites], detail)
        paths = np.column_stack([sites, lanes.view(np.int32), weights.view(np.int32)])
        known: dict[bytes, tuple[int, int]] = {}
        streams, parts, total = [], list[Array](), 0
        for first, end in pairwise(bounds):
            if (key := paths[first:end].tobytes()) not in known:
                parts.append(self._steps(sites[first:end], lanes[first:end], weights[first:end]))
                known[key] = total, total + len(parts[-1])
                total += len(parts[-1])
            streams.append((*known[key], first))
        return Streams(np.array(streams, STREAM), concatenated(parts), records, share)

    def _steps(self, sites: Array, lanes: Array, weights: Array) -> Array:
        ends = np.flatnonzero(lanes)
        segments = self._matching.sites.table["segment"][sites[ends]]
        every = map(_Run, segments.tolist(), lanes[ends].tolist(), [0, *(ends + 1).tolist()], weights[ends].tolist())
        visits = self._visits([run for run in every if self._most_copies[run.segment]], len(sites))
        blocks = [self._issued[visit.block] for visit in visits]
        steps, lengths = np.zeros(sum(map(len, blocks)), STEP), list(map(len, blocks))
        steps["instruction"], steps["record"] = np.concatenate(blocks), NO_RECORD
        steps["lanes"] = np.repeat([visit.lanes.bit_count() for visit in visits], lengths)
        steps["weight"] = np.repeat([visit.weight for visit in visits], lengths)
        if bound := self._bound(visits, sites):
            at, *fields = np.array(bound).T
            steps["record"][at], steps["part"][at], steps["parts"][at] = fields
        return steps

    def _visits(self, runs: list[_Run], records: int) -> list[_Visit]:
        matches, entry = self._matching.matches, self._matching.entry
        lanes, weight, before = runs[0].lanes if runs else ALL_LANES, 1.0, 1.0
        places, visits = [_Place(ALL_LANES, entry, dict(matches[entry].covers))], []
        pending: tuple[int, ...] = (entry,)
        for number, run in enumerate(runs):
            place = next(place for place in reversed(places) if place.lanes & run.lanes)
            if place.credit.get(run.segment, 0) > 0:
                place.credit[run.segment] -= 1
            elif route := self._routes.to_segment(place.block, run.segment, *self._ahead(runs, number)):
                visits += [_Visit(block, lanes, run.start, min(weight, before)) for block in pending[:-1]]
                visits.append(_Visit(pending[-1], lanes, run.start, weight))
                weight, before = run.weight, weight
                pending, lanes, credit = route, run.lanes, self._credit(place, route, run.segment)
                credit[run.segment] -= 1
                places = [each._replace(lanes=each.lanes & ~lanes) for each in places if each.lanes & ~lanes]
                places.append(_Place(lanes, route[-1], credit))
        visits += [_Visit(block, lanes, records, weight) for block in pending]
        return visits + [_Visit(block, lanes, records, 1) for block in self._routes.to_exit(pending[-1])]

    def _credit(self, place: _Place, route: tuple[int, ...], segment: int) -> dict[int, int]:
        """ptxas may have moved the work of a later segment into a block that has run already, or is on the way."""
        matches, credit = self._matching.matches, dict(place.credit) if route[0] > place.block else {}
        for block in route[:-1]:
            credit |= matches[block].covers
        return {later: count for later, count in credit.items() if later > segment} | matches[route[-1]].covers

    def _ahead(self, runs: list[_Run], number: int) -> tuple[int, int]:
        """The next other segment of these lanes, and how often this one runs in its loop, as far as that matters."""
        segments, run = self._matching.sites.segments, runs[number]
        loops, enough = segments[run.segment].loops, self._most_copies[run.segment]
        following, trips = -1, 1
        for later in range(number + 1, min(number + _LOOKAHEAD, len(runs))):
            segment, lanes = runs[later][:2]
            if segment == run.segment:
                trips += 1
            elif following < 0 and lanes & run.lanes and self._matching.weights[segment] >= _LANDMARK_WEIGHT:
                following = segment
            has_left = not loops or loops[0] not in segments[segment].loops
            if (trips >= enough and (following >= 0 or segment == run.segment)) or (has_left and following >= 0):
                break
        return following, min(trips, enough)

    def _bound(self, visits: list[_Visit], sites: Array) -> list[tuple[int, int, int, int]]:
        """Steps that have a record: each site's go in order to the instructions that stand for it."""
        waiting: dict[int, deque[int]] = defaultdict(deque)
        for record, site in enumerate(sites.tolist()):
            waiting[site].append(record)
        bound, current, first = [], {}, 0
        segments = self._matching.sites.table["segment"].tolist()
        for (block, _, limit, _), following in pairwise([*visits, visits[-1]]):
            match = self._matching.matches[block]
            for offset, site, part, parts, may_run_early in match.bindings:
                if not part:  # A block may also have the start of the next segment, if ptxas has split that.
                    queue, end = waiting[site], limit if segments[site] in match.covers else following.limit
                    current[site] = queue.popleft() if queue and (may_run_early or queue[0] < end) else NO_RECORD
                bound.append((first + offset, current.get(site, NO_RECORD), part, parts))
            first += len(match.block.issued)
        return bound


def _weigh(records: Array, lengths: Array, loops: Array, detail: Detail) -> tuple[Array, float]:
    """The executions that each record stands for, and the share that was kept. Progress is stretched to match."""
    whole, warps = detail.instructions, records["warp"]
    if lengths.sum() == whole.sum():
        return np.ones(len(records), np.float32), 1.0
    cells = warps.astype(np.int64) * whole.shape[1] + loops
    kept = np.bincount(cells, lengths, whole.size).reshape(whole.shape)
    unseen = whole.sum(1) / (whole * (kept > 0)).sum(1).clip(1)  # for loops that only the omitted trips came to
    weights = (whole / kept.clip(1) * unseen[:, None]).clip(1).reshape(-1)[cells]
    added = np.cumsum(lengths * weights) - lengths * weights
    records["progress"] = added - added[np.searchsorted(warps, warps)]
    return weights.astype(np.float32), float(lengths.sum() / whole.sum())


def _without_spins(records: Array, table: Array) -> Array:
    """Of the trips of a loop that only waits, the last stays."""
    spin = table["spin"][records["site"]]
    inside = np.flatnonzero(spin)
    if not inside.size:
        return records
    last = np.maximum.accumulate(np.where(spin, np.arange(len(spin)), 0))
    around = np.where(records["lanes"] & records["lanes"][last], spin, spin[last])  # Other lanes may run meanwhile.
    stays = np.cumsum(np.diff(around, prepend=0).astype(bool) | np.diff(records["warp"], prepend=-1).astype(bool))
    keys = stays[inside] * len(table) + records["site"][inside]
    keep = spin == 0
    keep[inside[::-1][np.unique(keys[::-1], return_index=True)[1]]] = True
    kept: Array = records[keep]
    return kept
