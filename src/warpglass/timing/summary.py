"""Gathers a simulation into a profile: its counts by line of PTX and of source, and the first SM's timeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from warpglass.engine.faults import users_line
from warpglass.engine.memory import Allocation
from warpglass.hardware.spec import GpuSpec
from warpglass.timing import result
from warpglass.timing.chip import state
from warpglass.timing.code.opcodes import Kind, Pipe, access_bytes, opcode_of
from warpglass.timing.counters import Counters
from warpglass.timing.jit import Array
from warpglass.timing.native.roles import Role
from warpglass.timing.outcome import Outcome
from warpglass.timing.result import LINE_COUNTS, STALL_REASONS, Interval, LineCounts, PtxLine, SourceLine, WarpTrack

_FLOAT_PIPES = Pipe.FP32, Pipe.FP16, Pipe.FP64, Pipe.SFU, Pipe.TENSOR
_POINTER_BYTES = 8
_UNITS = ("tensor", "tma", "copy")
_UNUSED_TABLES = ("tensor_cores.", "links.", "accuracy.")


def _arrays(outcome: Outcome) -> dict[int, tuple[int, Allocation]]:
    """For each site that touches global memory, one of its addresses and the allocation that holds it."""
    return {
        site: (address, allocation)
        for site, address in enumerate(outcome.survey.tallies["address"].tolist())
        if address
        for allocation in reversed(outcome.launch.memory.allocations)  # Of several, the first stays.
        if allocation.own_range[0] <= address < allocation.own_range[1]
    }


def _argument_by_line(outcome: Outcome, arrays: dict[int, tuple[int, Allocation]]) -> dict[int, int]:
    """For a line of PTX, the pointer into the same allocation that lies nearest below its access."""
    launch, found = outcome.launch, {}
    pointers = {
        number: int.from_bytes(launch.params[offset : offset + _POINTER_BYTES], "little")
        for number, (parameter, offset) in enumerate(launch.program.places.params.items())
        if parameter.size == _POINTER_BYTES
    }
    for site, (address, allocation) in arrays.items():
        if below := [number for number, at in pointers.items() if allocation.start <= at <= address]:
            found[outcome.matching.sites.ops[site].instruction.line] = max(below, key=pointers.__getitem__)
    return found


def _stalls_by_reason(cycles: Array) -> dict[str, float]:
    return {reason: count for reason, count in zip(STALL_REASONS, cycles.tolist(), strict=True) if count > 0}


def _counts(row: Array) -> LineCounts:
    numbers = dict(zip(LINE_COUNTS, row.tolist(), strict=False))
    return LineCounts(stall_cycles=_stalls_by_reason(row[len(LINE_COUNTS) :]), **numbers)


def _rows(outcome: Outcome) -> Iterable[tuple[int, Array]]:
    """For each instruction and each site, its line and its counts: the numbers, and then the stalls."""
    usage, tallies, sites = outcome.usage, outcome.tallies, outcome.matching.sites
    is_branch = (sites.table["role"] == Role.CONTROL) & [op.guard is not None for op in sites.ops]
    code, table = outcome.matching.listing.instructions, outcome.chip.instructions
    spaces, sizes = np.array([opcode_of(sass).space for sass in code]), np.array(list(map(access_bytes, code)))
    is_spill, is_shared_load = table["words"] > 0, (spaces == "shared") & (table["role"] == Role.LOAD)
    is_global = (table["pipe"] == Pipe.LG) & ~table["is_local"] & (table["role"] != Role.ATOMIC)
    of_code = {name: usage[name] for name in ("wavefronts", "ideal_wavefronts", "atomics", "contention_cycles")} | {
        "instructions": usage["issued"],
        "thread_instructions": usage["lanes"],
        "spill_instructions": usage["issued"] * is_spill,
        "local_instructions": usage["issued"] * (table["is_local"] & ~is_spill),
        "global_accesses": usage["lanes"] * is_global,
        "global_bytes": usage["lanes"] * is_global * sizes,
        "shared_loads": usage["lanes"] * is_shared_load,
        "shared_load_bytes": usage["lanes"] * is_shared_load * sizes,
        "float_instructions": usage["issued"] * (np.isin(table["pipe"], _FLOAT_PIPES) | (table["kind"] == Kind.GMMA)),
    }
    of_sites = {
        "sectors": tallies["sectors"],
        "ideal_sectors": np.minimum(tallies["ideal_sectors"], tallies["sectors"]),
        "branches": tallies["executions"] * is_branch,
        "divergent_branches": tallies["divergent"] * is_branch,
    }
    for lines, columns, stalls in (
        ([sass.line for sass in code], of_code, usage["stalls"]),
        ([op.instruction.line for op in sites.ops], of_sites, np.zeros((len(sites.ops), len(STALL_REASONS)))),
    ):
        rows = np.column_stack([*(columns.get(name, np.zeros(len(lines))) for name in LINE_COUNTS), stalls])
        yield from ((lines[index], rows[index]) for index in np.flatnonzero(rows.any(1)))


def _by_line(outcome: Outcome, arguments: dict[int, int]) -> tuple[tuple[PtxLine, ...], tuple[SourceLine, ...]]:
    ops = [op for segment in outcome.matching.sites.segments for op in segment.ops]
    sources = {op.instruction.line: users_line(op.instruction.source) for op in ops if op.instruction.source}
    origins = {line: source[:2] for line, source in sources.items() if source and source.line}
    code = defaultdict[int, list[str]](list)
    for sass, issued in zip(outcome.matching.listing.instructions, outcome.usage["issued"], strict=True):
        if issued and outcome.problem is None:
            code[sass.line].append(str(sass))
    in_ptx: dict[int, Array] = {}
    in_source: dict[tuple[str, int], Array] = {}
    for line, row in _rows(outcome):
        in_ptx[line] = in_ptx.get(line, 0) + row
        if line in origins:
            in_source[origins[line]] = in_source.get(origins[line], 0) + row
    ptx_lines = tuple(
        PtxLine(line, origins.get(line), _counts(in_ptx[line]), tuple(code[line]), arguments.get(line))
        for line in sorted(in_ptx)
    )
    return ptx_lines, tuple(SourceLine(*place, _counts(in_source[place])) for place in sorted(in_source))


def _extend(track: list[Interval], start: float, end: float, what: str, line: int) -> None:
    """Intervals of a track do not overlap, and those that touch and are alike become one."""
    first, last = max(round(start), track[-1].end if track else 0), round(end)
    if first < last and track and (track[-1].end, track[-1].state) == (first, what):
        track[-1] = Interval(track[-1].start, last, what, track[-1].ptx_line)
    elif first < last:
        track.append(Interval(first, last, what, line))


def _warp_tracks(log: Array, outcome: Outcome) -> Iterator[WarpTrack]:
    """Each issue ends up to five intervals, and those that are alike become one."""
    log = log.take(np.argsort(log["warp"], kind="stable"))
    edges = np.column_stack([*(log[name] for name in ("since", "stalled", "ready", "piped", "time")), log["time"] + 1])
    edges = np.maximum.accumulate(edges.round().astype(np.int64), 1)
    throttles = np.array(state.THROTTLES)[outcome.chip.instructions["pipe"][log["instruction"]]]
    reasons = np.broadcast_arrays(state.FIXED_WAIT, log["reason"], throttles, state.NOT_SELECTED, state.SELECTED)
    rows, columns = np.nonzero(np.diff(edges))
    why, warps = np.array(reasons)[columns, rows], log["warp"][rows]
    firsts = np.flatnonzero(np.diff(warps * len(STALL_REASONS) + why, prepend=-1))
    starts, ends = edges[rows, columns][firsts], edges[rows, columns + 1][[*firsts[1:] - 1, -1]]
    owners, lines = log.take(rows[firsts]), np.array([sass.line for sass in outcome.matching.listing.instructions])
    fields = starts, ends, np.array(list(STALL_REASONS), object)[why[firsts]], lines[owners["instruction"]]
    per_cluster = outcome.chip.dispatch.cluster_blocks * outcome.chip.occupancy.demand.warps
    for first, end in pairwise([*np.flatnonzero(np.diff(owners["warp"], prepend=-1)), len(owners)]):
        turn, warp = divmod(int(owners["warp"][first]), per_cluster)
        block = _block_index(outcome, int(outcome.slowest.sample.clusters[turn]))
        yield WarpTrack(
            block, warp, int(owners["scheduler"][first]), tuple(each[first:end].tolist() for each in fields)
        )


def _block_index(outcome: Outcome, cluster: int) -> int:
    """Of a cluster's first block."""
    geometry, index, stride = outcome.launch.geometry, 0, 1
    for clusters, size in zip(geometry.cluster_grid, geometry.cluster, strict=True):
        cluster, place = divmod(cluster, clusters)
        index, stride = index + place * size * stride, stride * clusters * size
    return index


def _timeline(outcome: Outcome) -> result.Timeline:
    machine, sample, code = outcome.slowest.machine, outcome.slowest.sample, outcome.matching.listing.instructions
    totals = machine.totals[0]
    log, is_full = machine.issues[: totals["issues"]], bool(totals["issues"] == len(machine.issues))
    cycles = round(log["time"].max() + 1 if is_full else machine.groups[0]["end"])
    units = defaultdict[str, list[Interval]](list)
    for unit, instruction, start, end in machine.spans[: totals["spans"]].tolist():
        track, sass = units[_UNITS[unit]], code[instruction]
        if _UNITS[unit] != "tma":
            _extend(track, start, min(end, cycles), sass.opcode, sass.line)
        elif round(start) < min(round(end), cycles):  # Copies in flight together show a pipeline's depth.
            track.append(Interval(round(start), min(round(end), cycles), sass.opcode, sass.line))
    is_truncated = is_full or bool(sample.queues[0].omitted_cost) or sample.streams.kept_share < 1
    used = {name: tuple(track) for name, track in units.items() if track}
    return result.Timeline(cycles, is_truncated, tuple(_warp_tracks(log, outcome)), used)


def _basis(outcome: Outcome, spec: GpuSpec) -> result.Basis:
    assumed = {
        key: ", ".join(filter(None, (origin.source, origin.note)))
        for key, origin in spec.provenance.items()
        if origin.mark == "assumed" and not key.startswith(_UNUSED_TABLES)
    }
    notes = []
    if outcome.problem:
        notes.append(f"The figures are rougher, from PTX and not from machine code: {outcome.problem}")
    if (kept := outcome.slowest.sample.streams.kept_share) < 1:
        notes.append(
            f"Long loops were timed from their first trips, which are {kept:.2%} of the simulated blocks' work."
        )
    if any(segment.spins for segment in outcome.matching.sites.segments) and outcome.launch.program.polls_memory:
        notes.append("Threads that poll memory wait only for the shortest chain of signals, and may take longer.")
    return result.Basis(spec.basis, "ptx" if outcome.problem else "sass", assumed, tuple(notes))


def _sampling(outcome: Outcome) -> result.Sampling:
    dispatch = outcome.chip.dispatch
    simulated = sum(int(timing.ran.sum()) for timing in outcome.timings)
    groups = sum(len(timing.sample.queues) for timing in outcome.timings)
    counts = dispatch.clusters, len(outcome.survey.efforts), simulated, groups
    return result.Sampling(*(count * dispatch.cluster_blocks for count in counts))


def summarise(outcome: Outcome) -> result.Profile:
    geometry, program, spec = outcome.launch.geometry, outcome.launch.program, outcome.chip.occupancy.spec
    overhead_us = spec.launch.overhead_us + spec.fitted.cold_start_us
    counters, resources = Counters(outcome, overhead_us), outcome.matching.listing.resources
    arrays, warm = _arrays(outcome), outcome.warm
    ptx_lines, source_lines = _by_line(outcome, _argument_by_line(outcome, arrays))
    read_ranges = {each.own_range for site, (_, each) in arrays.items() if outcome.chip.sites["reads"][site]}
    return result.Profile(
        kernel=program.entry.name,
        grid=geometry.grid,
        block=geometry.block,
        cluster=geometry.cluster if geometry.has_clusters else None,
        shared_bytes=geometry.shared_bytes,
        spec=spec,
        time_us=counters.time_us,
        warm_time_us=warm.time_us + spec.launch.overhead_us if warm else None,
        remedied_us={kind: timing.time_us + overhead_us for kind, timing in outcome.remedied.items()},
        cycles=counters.cycles,
        launch_overhead_us=overhead_us,
        metrics=counters.metrics(),
        occupancy=outcome.chip.occupancy,
        achieved_occupancy=counters.achieved_occupancy,
        spill_bytes=resources.spill_store_bytes + resources.spill_load_bytes,
        basis=_basis(outcome, spec),
        sampling=_sampling(outcome),
        throughput=counters.throughput,
        flops=counters.flops,
        stalls=_stalls_by_reason(outcome.usage["stalls"].sum(0)),
        memory=counters.memory,
        distinct_read_bytes=min(sum(end - start for start, end in read_ranges), counters.memory["dram"].read_bytes),
        parameters=len(program.entry.params),
        ptx=program.image.module.text,
        ptx_name=program.image.module.name,
        ptx_lines=ptx_lines,
        source_lines=source_lines,
        timeline=_timeline(outcome),
    )
