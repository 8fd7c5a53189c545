"""Runs as much of the grid as is affordable, for each cluster's work and for a sample of its requests to the L2."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np

from warpglass.timing.jit import GOLDEN_RATIO, Array, concatenated
from warpglass.timing.trace.records import LINE_BYTES
from warpglass.timing.trace.tracer import BATCHES, REQUESTS, SPARSEST_SAMPLING, Tracer, Tracing, thinned
from warpglass.timing.trace.undo import UndoLog

# Work counts PTX instructions and words of events. A host's core gets through some 200 million a second.
_WORK = 300_000_000
_FIRST_WORK, _BATCH_WORK = 1_000_000, 3_000_000
_CLUSTERS = 1 << 18
_WORTH_SPARING, _PROBES, _ALIKE = 30_000_000, 24, 0.03
_STEADY_L2S, _STEADY_L2S_IN_A_WAVE = 2, 8
_WRITTEN_BYTES = 1 << 27


@dataclass(frozen=True)
class Survey:
    """The first clusters of the grid. `requests` are those for one line in `lines_per_sample`."""

    tallies: Array
    efforts: Array
    requests: list[Array]  # in pieces, so that a survey grows without copying them
    lines_per_sample: int
    sparse_lines: Array  # one in SPARSEST_SAMPLING of the lines that they touch
    atomics: Array  # their sectors: of integers and of floats, by a hash of the line, and by sector
    work: int

    def without(self, sites: list[int]) -> Survey:
        if not sites:
            return self
        tallies = self.tallies.copy()
        tallies[sites] = 0
        return replace(self, tallies=tallies, requests=[own[~np.isin(own["site"], sites)] for own in self.requests])


def _run(tracer: Tracer) -> Survey:
    buffers, cursor = tracer.run(), tracer.cursor
    efforts, requests = buffers.efforts[: cursor["started"]], buffers.requests[: cursor["requests"]]
    kept, lines = concatenated([requests]), int(cursor["sampling"]) + 1  # The copy frees the room that was not used.
    sparse = np.unique(thinned(requests, SPARSEST_SAMPLING)["item"] >> 4)
    return Survey(buffers.tallies, efforts, [kept], lines, sparse, buffers.atomics, int(cursor["work"]))


def _joined(parts: Sequence[Survey], tracing: Tracing, undo: UndoLog) -> Survey:
    lines = max(each.lines_per_sample for each in parts)
    requests = [own for each in parts for own in each.requests]
    if any(each.lines_per_sample < lines for each in parts):
        requests = tracing.in_parallel(undo, partial(thinned, lines_per_sample=lines), requests)
    while sum(map(len, requests)) > REQUESTS and lines < SPARSEST_SAMPLING:
        lines *= 2
        requests = tracing.in_parallel(undo, partial(thinned, lines_per_sample=lines), requests)
    tallies = np.sum([each.tallies.view(np.int64) for each in parts], 0).view(parts[0].tallies.dtype)
    tallies["address"] = np.max([each.tallies["address"] for each in parts], 0)
    efforts, atomics = concatenated([each.efforts for each in parts]), np.sum([each.atomics for each in parts], 0)
    sparse = np.unique(np.concatenate([each.sparse_lines for each in parts]))
    return Survey(tallies, efforts, requests, lines, sparse, atomics, sum(each.work for each in parts))


def _is_steady(found: Survey, tracing: Tracing, undo: UndoLog, l2_bytes: int) -> bool:
    """Whether the L2 has been filled over again, by clusters that are like some from all over the rest of the grid."""
    launch, done = tracing.launch, len(found.efforts)
    if found.work * (launch.clusters / done - 1) < _WORTH_SPARING:
        return False
    fills = len(found.sparse_lines) * SPARSEST_SAMPLING * LINE_BYTES / l2_bytes
    before_last_wave = fills * (1 - launch.capacity / done)  # That wave stands for the rest of the grid.
    if fills < _STEADY_L2S_IN_A_WAVE and (done <= 2 * launch.capacity or before_last_wave < _STEADY_L2S):
        return False
    count = min(_PROBES, done // 8 + 1, launch.clusters - done)
    probes = done + np.unique((np.arange(1, count + 1) * GOLDEN_RATIO % 1 * (launch.clusters - done)).astype(np.int64))
    later = _run(Tracer(tracing, undo, probes)).efforts
    return all(np.isclose(later[key].mean(), found.efforts[key].mean(), _ALIKE) for key in ("instructions", "sectors"))


def survey(tracing: Tracing, l2_bytes: int, is_partial: bool, progress: Callable[[float], None]) -> Survey:
    """Blocks that cannot steer one another run in batches, whose sizes do not depend on the host."""
    clusters = min(tracing.launch.clusters, _CLUSTERS) if is_partial else tracing.launch.clusters
    budget = _WORK if is_partial else 1 << 62

    def is_enough(started: int, work: int) -> bool:
        progress(min(max(started / clusters, work / budget), 1))
        return started >= clusters or work > budget or (is_partial and undo.saved_bytes > _WRITTEN_BYTES)

    def is_first_over(started: int, work: int) -> bool:
        return is_enough(started, work) or (tracing.is_independent and work > _FIRST_WORK)

    def run_batch(batch: Array) -> Survey:
        tracer = Tracer(tracing, undo, batch, lambda _, work: work > budget / 2)
        tracer.cursor["sampling"] = found.lines_per_sample - 1
        return _run(tracer)

    with UndoLog(tracing.launch.memory) as undo:
        found = _run(Tracer(tracing, undo, None, is_first_over))
        while not is_enough(done := len(found.efforts), found.work) and tracing.is_independent:
            if is_partial and _is_steady(found, tracing, undo, l2_bytes):
                break
            each, left = found.work / done, budget - found.work
            size = max(min(-(-(clusters - done) // BATCHES), int(_BATCH_WORK / each)), 1)
            starts = range(done, clusters, size)[: min(int(left / each / size) + 1, BATCHES)]
            batches = [np.arange(start, min(start + size, clusters)) for start in starts]
            parts = tracing.in_parallel(undo, run_batch, batches)
            whole = list(takewhile(lambda part: len(part.efforts) == size, parts))  # noqa: B023
            found = _joined([found, *parts[: len(whole) + 1]], tracing, undo)
    return found
