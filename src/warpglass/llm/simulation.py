"""Serving a workload request by request, for percentiles, arrival rates and traces."""

from __future__ import annotations

import functools
import math
import statistics
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from simpy import Environment, Event

from warpglass.errors import Error
from warpglass.llm.batching import Batcher, HostCache, Job, LruBlocks, Statistics
from warpglass.llm.deployment import Deployment
from warpglass.llm.engines import HOST_SHARERS
from warpglass.llm.estimates import PREFILL_POOL, Estimate
from warpglass.llm.queueing import MemoryBus, Station
from warpglass.llm.steps import Step
from warpglass.llm.workload import Block, Request, Workload, cached_tokens

_LEAST_BLOCKED_SHARE = 0.1  # of the busy time, for a full cache or batch to count as the limiter
_SATURATED, _MOSTLY = 0.9, 0.8  # A prefill pool is busy for the first share of the time, with steps about that full.
_OVERLOAD_GROWTH = 2

_Process = Generator[Event, Any, None]


def percentile(ordered: Sequence[float], percent: float) -> float:
    below, part = divmod(percent / 100 * (len(ordered) - 1), 1)
    return ordered[int(below)] * (1 - part) + ordered[min(int(below) + 1, len(ordered) - 1)] * part


class Percentiles(NamedTuple):
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, ordered: Sequence[float]) -> Percentiles:
        return cls(*(percentile(ordered, percent) for percent in (50, 90, 99)))


@dataclass(frozen=True)
class Simulation(Estimate):
    """`ttft` and `tpot` are in ms. `busy_share` is of the time in which a replica had work."""

    ttfts: Sequence[float] = field(repr=False)
    """Of every request, in rising order."""
    tpots: Sequence[float] = field(repr=False)
    prefix_hit_rate: float
    """The share of the prompts' tokens that were found in a cache."""
    requests: int
    duration_s: float
    busy_share: float
    evictions: int
    overloaded: bool
    """Whether requests came faster than they were served, so that waits grow with the length of the run."""

    @property
    def ttft(self) -> Percentiles:
        return Percentiles.of(self.ttfts)

    @property
    def tpot(self) -> Percentiles:
        return Percentiles.of(self.tpots)

    @property
    def requests_per_s(self) -> float:
        return self.requests / self.duration_s

    @property
    def notes(self) -> list[str]:
        return super().notes + self.run_notes

    @property
    def run_notes(self) -> list[str]:
        notes = []
        if self.overloaded:
            notes.append(f"requests come faster than the {self.requests_per_s:.3g} a second served, so the queue grows")
        if self.prefix_hit_rate:
            notes.append(f"{self.prefix_hit_rate:.0%} of the prompts' tokens were cached")
        if self.evictions:
            notes.append(f"the KV cache ran out {self.evictions:,} times, and a request was evicted and recomputed")
        return notes


class _Served(NamedTuple):
    sent: float
    first_token: float
    finished: float
    found: int
    request: Request


def simulate(deployment: Deployment, workload: Workload) -> Simulation:
    if not workload.requests:
        raise Error("the workload has no requests")
    deployment.require_fit(workload.longest_request)
    return _Cluster(deployment, workload).run()


class _Cluster:
    """Requests, or clients, are dealt to the workers in turn, unless a router has more to go on.

    Given hashes, it takes the worker with the least backlog and prompt left to compute. Split pools go by backlog.
    """

    def __init__(self, deployment: Deployment, workload: Workload) -> None:
        self._env, self._deployment, self._workload = Environment(), deployment, workload
        self._record, self._served = Statistics(), list[_Served]()
        self._transfer_seconds = functools.cache(deployment.transfer_seconds)
        self._prefillers = self._pool(deployment.prefiller)
        self._decoders = self._pool(deployment) if deployment.prefill else []
        self._on_host = {batcher: deque[float]() for batcher in self._prefillers}
        self._links = self._link(1, min(deployment.replicas, deployment.prefiller.replicas))

    def run(self) -> Simulation:
        count, clients = len(self._workload.requests), self._workload.concurrency
        if clients:
            workers = min(len(self._prefillers), clients)
            queues = [deque[int]() for _ in range(workers)]
            for number in range(count):
                queues[number % clients % workers].append(number)
            for client in range(min(clients, count)):
                self._env.process(self._client(queues[client % workers], client))
        else:
            self._env.process(self._arrivals())
        self._env.run()
        return self._summary()

    def _pool(self, deployment: Deployment) -> list[Batcher]:
        def host() -> HostCache | None:
            if not deployment.offload_bytes:
                return None
            figures, ranks = deployment.gpu.host, deployment.layout.ranks
            out, back = (
                self._link(1e9 * each, ranks) for each in (figures.to_host_bandwidth, figures.to_device_bandwidth)
            )
            return HostCache(LruBlocks(deployment.memory), ranks * deployment.offload_bytes, out.serve, back.serve)

        used = min(deployment.layout.batchers, len(self._workload.requests))
        return [Batcher(self._env, deployment, self._record, host()) for _ in range(used)]

    def _link(self, rate: float, lanes: int) -> Station:
        return Station(self._env, MemoryBus(math.inf), [rate] * (lanes + 1), [0] * (lanes + 1))

    def _client(self, numbers: deque[int], client: int) -> _Process:
        while numbers:
            yield from self._request(numbers.popleft(), client)

    def _arrivals(self) -> _Process:
        for number, request in enumerate(self._workload.requests):
            yield self._env.timeout(max(0, request.arrival_s - self._env.now))
            self._env.process(self._request(number, number))

    def _request(self, number: int, turn: int) -> _Process:
        env, workload, deployment = self._env, self._workload, self._deployment
        prompt, answer, _ = request = workload.requests[number]
        blocks = workload.blocks[number] if workload.blocks else ()
        sent, way = env.now, deployment.engine.request_ms / 2000
        batcher = self._route(blocks, turn)
        batcher.backlog += prompt  # The router knows of it while it is on its way.
        yield env.timeout(self._host_seconds(batcher) + way)
        batcher.backlog -= prompt
        cached = 0 if blocks else cached_tokens(prompt, workload.prefix_hit_rate)
        job = first = Job(prompt, 1 if self._decoders else answer, Event(env), blocks, cached)
        yield batcher.submit(job)
        if self._decoders and answer > 1:
            fetch = functools.partial(self._links.serve, self._transfer_seconds(prompt))
            job = Job(prompt, answer, Event(env), cached=prompt, fetch=fetch)
            yield min(self._decoders, key=lambda each: each.backlog).submit(job)
        yield env.timeout(way)
        self._served.append(_Served(sent, (job.first_token or 0) + way, env.now, first.found or 0, request))

    def _route(self, blocks: Sequence[Block], turn: int) -> Batcher:
        if len(self._prefillers) > 1 and (blocks or self._decoders):
            return min(self._prefillers, key=lambda each: each.backlog - each.cache.look_up(blocks)[0])
        return self._prefillers[turn % len(self._prefillers)]

    def _host_seconds(self, batcher: Batcher) -> float:
        now, on_host = self._env.now, self._on_host[batcher]
        while on_host and on_host[0] <= now:
            on_host.popleft()
        sharers = min(HOST_SHARERS, 1 + len(on_host) // self._deployment.prefiller.layout.ranks)
        on_host.append(max(now + self._deployment.lag_seconds * sharers, on_host[-1] if on_host else 0))
        return on_host[-1] - now

    def _summary(self) -> Simulation:
        deployment, workload, record, served = self._deployment, self._workload, self._record, sorted(self._served)
        ttft = [1000 * (each.first_token - each.sent) for each in served]
        prompts = sum(each.request.input_tokens for each in served)
        decode = record.decode.mean(Step(1, prompts / len(served)))
        tpot = [
            1000 * (each.finished - each.first_token) / (each.request.output_tokens - 1)
            for each in served
            if each.request.output_tokens > 1
        ] or [1000 * deployment.step_seconds(decode) / deployment.gain]
        duration = max(each.finished for each in served) - served[0].sent
        busy = record.decode.seconds + record.prefill.seconds
        blocker = max(record.blocked, key=record.blocked.__getitem__, default=None)
        held_back_by = blocker if blocker and record.blocked[blocker] > _LEAST_BLOCKED_SHARE * busy else None
        prefill, ranks = record.prefill.mean(Step()), deployment.prefiller.layout.ranks
        filled = prefill.prompt_tokens / deployment.engine.step_tokens * (prefill.peers / ranks if prefill.peers else 1)
        if (
            self._decoders
            and min(filled / _MOSTLY, record.prefill.seconds / len(self._prefillers) / duration) > _SATURATED
        ):
            held_back_by = PREFILL_POOL
        runs = record.decode.runs or record.prefill.runs if self._decoders else record.decode.runs + record.prefill.runs
        sequences = sum(count * (step.decoding + (step.prompt_tokens and step.prompts)) for step, count in runs)
        return Simulation(
            deployment=deployment,
            ttft_ms=statistics.fmean(ttft),
            tpot_ms=statistics.fmean(tpot),
            tokens_per_s=sum(each.request.output_tokens for each in served) / duration,
            concurrency=workload.concurrency,
            batch=sequences / sum(count for _, count in runs),
            held_back_by=held_back_by,
            decode=decode,
            prefill=prefill,
            prefill_share=record.prefill.seconds / busy,
            longest_request=workload.longest_request,
            ttfts=sorted(ttft),
            tpots=sorted(tpot),
            prefix_hit_rate=sum(each.found for each in served) / prompts,
            requests=len(served),
            duration_s=duration,
            busy_share=busy / sum(each.totals()[0] > 0 for each in self._prefillers + self._decoders) / duration,
            evictions=record.evictions,
            overloaded=not workload.concurrency and _waits_grow(ttft, 1000 * (served[-1].sent - served[0].sent)),
        )


def _waits_grow(ttft: list[float], arrivals_ms: float) -> bool:
    """Whether the last quarter of the requests waited far longer than the first, and for a good part of the run."""
    if not (quarter := len(ttft) // 4) or not arrivals_ms:
        return False
    early, late = statistics.median(ttft[:quarter]), statistics.median(ttft[-quarter:])
    return late > _OVERLOAD_GROWTH * early and late - early > 0.05 * arrivals_ms
