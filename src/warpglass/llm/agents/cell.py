"""How a platform is divided into cells, and a task's way through a cell's CPUs, workers and links."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from simpy import Environment, Event, Resource

from warpglass.errors import Error
from warpglass.hardware.platform import CpuSpec, Platform, Unsuited
from warpglass.llm.agents.workload import AgentWorkload, Round
from warpglass.llm.batching import Batcher, HostCache, Job, LruBlocks
from warpglass.llm.deployment import Deployment, DoesNotFit, deploy
from warpglass.llm.layout import DEGREES, layouts
from warpglass.llm.loading import ModelSource, load_model
from warpglass.llm.queueing import MemoryBus, Station
from warpglass.llm.steps import Step

KV_POLICIES = ("keep", "drop", "offload")
MAX_SANDBOXES = 16_384  # For one CPU, when they need so little memory that nothing else bounds them.

_TURNS_A_GPU = 32
_NEARLY = 0.7
_WIDEST = 72


@dataclass
class Partition:
    """A platform as `cells` equal parts that share nothing, each with whole CPUs and whole workers.

    A worker is the GPUs under one batcher. `sockets`, `workers`, `sandboxes` and `offload_room` are those of one cell,
    and `kv_room` is one worker's. Sandboxes get their memory first, as many as the `agents` need, but at most half of
    any that they share with KV caches.
    """

    platform: Platform
    workload: AgentWorkload
    deployment: Deployment | None
    kv_policy: str
    threads_per_core: int
    agents: int | None = None

    def __post_init__(self) -> None:
        platform, served, size = self.platform, self.deployment, self.workload.sandbox_gb * 1e9
        copies = platform.gpus // served.gpus if served else 0
        self.cells = math.gcd(copies, platform.cpus)
        self.sockets = platform.cpus // self.cells
        self.workers = copies // self.cells * served.layout.batchers if served else 0
        self.worker_gpus = served.gpus // served.layout.batchers if served else 0
        self.replica_gpus = served.layout.tensor * served.layout.pipeline if served else 0
        whole_cache = served.memory.kv * self.worker_gpus if served else 0
        memory: float = self.sockets * (platform.memory.bytes - platform.memory.reserved_bytes)
        room = memory / 2 if self.kv_policy == "offload" else memory
        if served and platform.unified:
            memory = whole_cache * self.workers
            room = min(memory / 2, memory - self.task_kv_bytes * self.workers)
        if size > room:
            raise Unsuited(
                f"a sandbox of {self.workload.sandbox_gb:g} GB does not fit on {platform.name}, "
                f"which has {room / 1e9:.1f} GB for sandboxes; lower sandbox_gb"
            )
        self.sandboxes = int(min(room / size if size else math.inf, MAX_SANDBOXES * self.sockets))
        left = memory - size * min(self.sandboxes, math.ceil(self.agents / self.cells) if self.agents else math.inf)
        self.offload_room = left if self.kv_policy == "offload" else 0
        self.kv_room = left / self.workers if served and platform.unified else whole_cache
        self.max_context = (served and served.memory.longest_context(whole_cache / self.kv_room)) or math.inf

    @property
    def task_kv_bytes(self) -> float:
        """Of an average task at its end, over all the GPUs of its replica."""
        assert self.deployment
        return self.deployment.memory.sequence_bytes(self.workload.final_context) * self.replica_gpus


def deploy_on(platform: Platform, model: ModelSource, context: int, settings: Mapping[str, Any]) -> Deployment:
    """For tasks of `context` tokens. A copy of the model takes the GPUs that `settings` say, or else enough."""
    loaded = load_model(model)
    if loaded.trained_context and context > loaded.trained_context:
        raise Error(
            f"a task ends with {context:,} tokens, but {loaded.name}'s context holds {loaded.trained_context:,}; "
            "lower turns, or the tokens of each"
        )
    if name := next((name for name in ("prefill", "decode", "offload_gib") if settings.get(name)), None):
        raise Error(f"agents take no {name}: they run on GPUs that both prefill and decode, and offload by kv_policy")
    deployment = deploy(loaded, platform.gpu, **settings)
    if all(settings.get(name) is None for name in ("gpus", *DEGREES)):
        deployment = _spread(deployment, platform.gpus, context)
    if deployment.gpus > platform.gpus:
        raise Unsuited(f"the model is to take {deployment.gpus} GPUs, but {platform.name} has {platform.gpus}")
    try:
        deployment.require_fit(context)
    except DoesNotFit as error:
        raise Unsuited(f"on {platform.name}, {error}") from None
    return deployment


def _spread(deployment: Deployment, most_gpus: int, context: int) -> Deployment:
    """The fewest GPUs that divide the platform and decode nearly as many tokens a GPU as any number would."""

    def rate(candidate: Deployment) -> float:
        replica_gpus = candidate.gpus // candidate.replicas
        batch = min(_TURNS_A_GPU * replica_gpus, candidate.memory.largest_batch(context), candidate.engine.max_batch)
        return batch / replica_gpus / candidate.step_seconds(Step(batch, context)) if batch else 0

    counts = [count for count in range(1, min(most_gpus, _WIDEST) + 1) if most_gpus % count == 0]
    ways = [way for count in counts for way in layouts(deployment.model, count) if way.batchers == 1]
    rated = [(rate(way), way) for way in map(deployment.laid_out, ways) if not way.refusal]
    if not (best := max(speed for speed, _ in rated)):  # None fits; the nearest says by how much.
        return max((candidate for _, candidate in rated), key=lambda candidate: candidate.memory.kv)
    good = [(speed, candidate) for speed, candidate in rated if speed >= _NEARLY * best]
    return min(good, key=lambda entry: (entry[1].gpus, -entry[0]))[1]


class Cpus(Station):
    """A cell's hardware threads. Work is in seconds of one Grace core that never misses its L3."""

    def __init__(self, env: Environment, bus: MemoryBus, partition: Partition) -> None:
        platform, sockets = partition.platform, partition.sockets
        speeds = core_speeds(platform.cpu, sockets)
        self._cores = len(speeds)
        self._sibling_spread = platform.cpu.sibling_spread
        # Tools fill idle cores first, the fastest of them first, and then become second threads.
        second = [speed * (platform.cpu.pair_throughput - 1) for speed in speeds]
        gains = speeds + second * (partition.threads_per_core - 1)
        rates, traffic = [0.0], [0.0]
        for tools, total_speed in enumerate(itertools.accumulate(gains), 1):
            missed = _missed_bytes(partition.workload, platform.cpu.l3_bytes * sockets / max(tools, sockets))
            rate = 1 / (tools / total_speed + missed / (platform.memory.thread_bandwidth * 1e9))
            rates.append(rate)
            traffic.append(tools * rate * missed)
        super().__init__(env, bus, rates, traffic)

    def call(self, seconds: float, noise: float) -> Event:
        """Run a tool. `noise`, a standard normal, says how much its sibling thread gets in its way, if it has one."""
        tools = min(self.load + 1, self.slots)
        if tools > self._cores and self._sibling_spread:
            spread = self._sibling_spread * 2 * (tools - self._cores) / tools
            seconds *= math.exp(spread * noise - spread**2 / 2)
        return self.serve(seconds)


def core_speeds(cpu: CpuSpec, sockets: int) -> list[float]:
    """The cores that tools may use, fastest first. The engine's loop holds up the GPU, so it gets the fastest."""
    speeds = sorted([cpu.speed] * cpu.cores + [cpu.small_core_speed] * cpu.small_cores, reverse=True)
    return sorted(speeds[cpu.reserved_cores :] * sockets, reverse=True)


def _missed_bytes(work: AgentWorkload, l3_share: float) -> float:
    """What reaches memory in a second of work, when requests fall evenly over the working set."""
    working_set = work.working_set_mb * 1e6
    return work.tool_traffic_gb * 1e9 * (1 - l3_share / working_set) if working_set > l3_share else 0


class Phases(NamedTuple):
    """Where a task's seconds went. They add up to its latency."""

    sandbox_queue: float
    gpu_queue: float
    kv_transfer: float
    gpu_turns: float
    cpu_queue: float
    tool_cpu: float
    tool_wait: float


class Totals(NamedTuple):
    """Running sums since time began. The difference of two, over the time between them, gives rates and means."""

    arrived: float
    finished: float
    truncated: float
    task_seconds: float
    generated_tokens: float
    prefilled_tokens: float
    recomputed_tokens: float
    gpu_seconds: float
    batch_seconds: float
    thread_seconds: float
    link_seconds: float
    memory_bytes: float
    memory_full_seconds: float


class Cell:
    """One of a partition's cells, in a simulation of its own."""

    def __init__(self, partition: Partition) -> None:
        platform, deployment = partition.platform, partition.deployment
        self.env = env = Environment()
        self._partition = partition
        self._bus = MemoryBus(partition.sockets * platform.memory.bandwidth * platform.memory.sustained_ratio * 1e9)
        self.cpus = Cpus(env, self._bus, partition)
        self._sandboxes = Resource(env, partition.sandboxes)
        self._to_host = self._link(platform.gpu.host.to_host_bandwidth)
        self._to_device = self._link(platform.gpu.host.to_device_bandwidth)
        self._host: HostCache | None = None
        self._tasks_on: dict[Batcher, int] = {}
        if deployment:
            gpus, blocks = partition.replica_gpus, LruBlocks(deployment.memory)
            if partition.offload_room:
                store, load = (partial(_move, link, gpus) for link in (self._to_host, self._to_device))
                self._host = HostCache(blocks, partition.offload_room / gpus, store, load, replaces_gpu=True)
            room, bus = partition.kv_room / partition.worker_gpus, self._bus if platform.unified else None
            self._tasks_on = {
                Batcher(env, deployment, None, self._host, room, bus): 0 for _ in range(partition.workers)
            }
        self._names = itertools.count()
        self._arrived = self._finished = self._truncated = self._generated = self._prefilled = self._recomputed = 0
        self._since = self._task_seconds = 0.0

    def totals(self) -> Totals:
        self._count_tasks()
        gpus = [replica.totals() for replica in self._tasks_on]
        return Totals(
            *(self._arrived, self._finished, self._truncated, self._task_seconds),
            *(self._generated, self._prefilled, self._recomputed),
            *(sum(busy for busy, _ in gpus), sum(batch for _, batch in gpus)),
            *(self.cpus.busy_seconds(), max(self._to_host.busy_seconds(), self._to_device.busy_seconds())),
            *self._bus.totals(self.env.now),
        )

    def task(self, rounds: list[Round]) -> Generator[Event, Any, Phases]:
        """Hold a sandbox, and stay with the replica that had the fewest tasks at the start."""
        self._count_tasks()
        self._arrived += 1
        arrival = self.env.now
        sandbox = self._sandboxes.request()
        yield sandbox
        queued = self.env.now - arrival
        replica = min(self._tasks_on, key=self._tasks_on.__getitem__, default=None)
        if replica:
            self._tasks_on[replica] += 1
        spent = yield from self._rounds(self._fitted(rounds), replica)
        if replica:
            self._tasks_on[replica] -= 1
        self._sandboxes.release(sandbox)
        self._count_tasks()
        self._finished += 1
        return Phases(queued, *spent)

    def _rounds(self, rounds: list[Round], replica: Batcher | None) -> Generator[Event, Any, list[float]]:
        env, served, policy, name = self.env, self._partition.deployment, self._partition.kv_policy, next(self._names)
        gpu_queue = kv_transfer = gpu_turns = cpu_queue = tool_cpu = tool_wait = 0.0
        context = 0
        request_seconds = served.engine.request_ms / 1000 + served.lag_seconds if served else 0
        for number, (new, output, cpu_seconds, wait_seconds, noise) in enumerate(rounds, 1):
            stored = None
            if replica:
                # A task's context is one block, which grows from turn to turn.
                blocks, keep = [(name, context + new + output)], number < len(rounds) and policy != "drop"
                yield replica.submit(job := Job(context + new, output, Event(env), blocks, keep=keep))
                gpu_queue += job.queued
                kv_transfer += job.fetching
                gpu_turns += env.now - job.arrived - job.queued - job.fetching
                self._recomputed += context - (job.found or 0)
                self._prefilled += context - (job.found or 0) + new
                self._generated += output
                context, stored = context + new + output, job.stored
                if self._host and not keep:
                    self._host.blocks.take(name)
            if cpu_seconds:
                asked = env.now
                began = yield self.cpus.call(cpu_seconds, noise)
                cpu_queue += began - asked
                tool_cpu += env.now - began
            if wait_seconds or request_seconds:
                yield env.timeout(wait_seconds + request_seconds)
                tool_wait += wait_seconds
                gpu_turns += request_seconds
            if stored and not stored.processed:
                asked = env.now
                yield stored
                kv_transfer += env.now - asked
        return [gpu_queue, kv_transfer, gpu_turns, cpu_queue, tool_cpu, tool_wait]

    def _fitted(self, rounds: list[Round]) -> list[Round]:
        """A task ends at the last round that fits in the context. A first round that is too long is shortened."""
        limit, context = self._partition.max_context, 0
        for index, (new, output, *_) in enumerate(rounds):
            context += new + output
            if context > limit:
                self._truncated += 1
                shorter = min(output, int(limit) // 2)
                return rounds[:index] or [(min(new, int(limit) - shorter), shorter, *rounds[0][2:])]
        return rounds

    def _link(self, gb_per_s: float) -> Station:
        """One transfer at a time for each replica, over the links of all its GPUs."""
        rate = gb_per_s * 1e9 * max(1, self._partition.worker_gpus)
        loads = range(self._partition.workers + 1)
        return Station(self.env, self._bus, [rate for _ in loads], [rate * load for load in loads])

    def _count_tasks(self) -> None:
        now = self.env.now
        self._task_seconds += (now - self._since) * (self._arrived - self._finished)
        self._since = now


def _move(link: Station, gpus: int, size: float) -> Event:
    return link.serve(size * gpus)
