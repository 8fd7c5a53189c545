"""The scheduler of one worker: continuous batching, chunked prefill, a paged KV cache and a prefix cache.

Steps that hold the same requests are one run and one event. An arrival cuts the run at the end of the current step.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from simpy import Environment, Event

from warpglass.llm.deployment import Deployment
from warpglass.llm.estimates import BATCH_LIMIT, KV_CAPACITY
from warpglass.llm.memory import MemoryPlan
from warpglass.llm.queueing import Alarm, MemoryBus
from warpglass.llm.steps import Step
from warpglass.llm.workload import Block


class LruBlocks:
    """Blocks in the order of their last use. Each is kept as a sequence of its length, with any state that it needs."""

    def __init__(self, memory: MemoryPlan) -> None:
        self.tokens: OrderedDict[Hashable, int] = OrderedDict()
        self.bytes = 0.0
        self.size = functools.cache(lambda tokens: memory.sequence_bytes(tokens) if tokens else 0)

    def put(self, key: Hashable, tokens: int) -> None:
        self.take(key)
        self.tokens[key] = tokens
        self.bytes += self.size(tokens)

    def take(self, key: Hashable) -> None:
        self.bytes -= self.size(self.tokens.pop(key, 0))

    def shrink(self, room: float) -> None:
        while self.bytes > room and self.tokens:
            self.bytes -= self.size(self.tokens.popitem(last=False)[1])


@dataclass
class HostCache:
    """`store` and `load` move that many bytes of one GPU's over its link. `room` is counted for one GPU too."""

    blocks: LruBlocks
    room: float
    store: Callable[[float], Event]
    load: Callable[[float], Event]
    replaces_gpu: bool = False
    """Whether blocks leave the GPU once they are here. A full host then refuses them, and drops nothing."""

    def keep(self, blocks: Sequence[Block]) -> Event | None:
        """The write of what is new, if anything is written."""
        kept = self.blocks
        new = sum(kept.size(tokens) - kept.size(kept.tokens.get(key, 0)) for key, tokens in blocks)
        if self.replaces_gpu and kept.bytes + new > self.room:
            for key, _ in blocks:
                kept.take(key)
            return None
        for block in reversed(blocks):
            kept.put(*block)
        kept.shrink(self.room)
        return self.store(new) if new > 0 else None


@dataclass
class PrefixCache:
    """Running requests share the blocks that they have in common. Those of finished ones are `idle`."""

    idle: LruBlocks
    growing_bytes: float
    host: HostCache | None = None
    _users: Counter[Hashable] = field(default_factory=Counter)

    def look_up(self, blocks: Sequence[Block]) -> tuple[int, float]:
        """The leading tokens that need no computing, and the bytes of them that must come from the host."""
        found, fetched = 0, 0.0
        for key, tokens in blocks:
            kept = tokens if key in self._users else self.idle.tokens.get(key, 0)
            if not kept and self.host:
                kept = self.host.blocks.tokens.get(key, 0)
                fetched += self.idle.size(kept)
            found += min(kept, tokens)
            if kept < tokens:
                break
        return found, fetched

    def enter(self, blocks: Sequence[Block]) -> float:
        """Returns the bytes that the request need not hold, since another holds them."""
        shared = 0
        for key, tokens in blocks:
            shared += tokens if key in self._users else 0
            self._users[key] += 1
            self.idle.take(key)
        return shared * self.growing_bytes

    def leave(self, blocks: Sequence[Block], keep: bool) -> tuple[float, Event | None]:
        """Returns the bytes that others still use, and any write to the host that must end before the rest is free."""
        written = self.host.keep(blocks) if self.host and keep else None
        moved, shared = written if self.host and self.host.replaces_gpu else None, 0
        for key, tokens in reversed(blocks):  # so that a prefix outlives what follows it
            self._users[key] -= 1
            if self._users[key]:
                shared += tokens
                continue
            del self._users[key]
            if keep and not moved:
                self.idle.put(key, tokens)
        return shared * self.growing_bytes, moved


@dataclass(eq=False, slots=True)
class Job:
    """A request in a batcher. After an eviction, its `prompt` includes the output so far."""

    prompt: int
    remaining: int
    done: Event
    blocks: Sequence[Block] = ()
    cached: int = 0
    keep: bool = True
    """Whether its blocks are worth keeping afterwards."""
    fetch: Callable[[], Event] | None = None
    """Brings its prompt's cache from the GPUs that made it."""
    # What became of it.
    found: int | None = None
    """The tokens that it did not have to compute."""
    arrived: float = 0
    queued: float = 0
    """Seconds without room in the cache or the batch."""
    fetching: float = 0
    first_token: float | None = None
    stored: Event | None = None
    # The batcher's own.
    held: float = 0
    """Its bytes of the cache that do not grow."""
    joined: float = 0
    ticket: int = 0


@dataclass
class StepLog:
    """The steps of one kind, each with its count."""

    runs: list[tuple[Step, int]] = field(default_factory=list)
    seconds: float = 0

    def mean(self, otherwise: Step) -> Step:
        steps = sum(count for _, count in self.runs)
        columns = range(len(Step._fields))
        return Step(*(sum(step[i] * n for step, n in self.runs) / steps for i in columns)) if steps else otherwise


@dataclass
class Statistics:
    """What some batchers did together. `blocked` is the seconds for which each cause kept a request waiting."""

    decode: StepLog = field(default_factory=StepLog)
    prefill: StepLog = field(default_factory=StepLog)
    blocked: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    evictions: int = 0


class Batcher:
    """Replicas that share their experts step together, so one batcher serves them all and pools their memory.

    Bytes are those of one GPU of each replica. `bus` is given when the GPU reads host memory, as on DGX Spark.
    """

    def __init__(
        self,
        env: Environment,
        deployment: Deployment,
        record: Statistics | None = None,
        host: HostCache | None = None,
        room: float | None = None,
        bus: MemoryBus | None = None,
    ) -> None:
        self._env, self._deployment, self._record, self._bus = env, deployment, record, bus
        self._engine, self._memory, self._ranks = deployment.engine, deployment.memory, deployment.layout.ranks
        self._gain, self._growth = deployment.gain, 0 if self._engine.reserves_output else self._memory.growing_bytes
        # Without room for the others' next step, a request would be let in only to be evicted, again and again.
        self._headroom = self._growth * (self._engine.page_tokens + self._gain)
        self._most_resident = self._ranks * self._engine.most_running
        self.free_bytes = self._ranks * (self._memory.kv if room is None else room)
        self.cache = PrefixCache(LruBlocks(self._memory), self._memory.growing_bytes, host)
        self.backlog = 0
        """The tokens that its requests will have at their ends."""
        self._waiting, self._prefilling, self._fetched = deque[Job](), deque[Job](), list[Job]()
        self._running: dict[Job, None] = {}
        self._finishes: list[tuple[float, int, Job]] = []
        self._tickets, self._alarm = itertools.count(1), Alarm(env, self._end_run)
        self._user = bus.join(self._cut) if bus else 0
        self._traffic = functools.cache(self._coarse_traffic)
        self._poll_steps = 1 if deployment.prefill else max(1, round(self._engine.poll_steps))
        self._resident = self._decoded = self._steps = self._batch = 0
        self._ticks = self._context = self._start = self._pace = self._busy = self._batch_seconds = 0.0
        self._step, self._chunks, self._blocked = Step(), list[tuple[Job, int]](), ""

    def submit(self, job: Job) -> Event:
        job.arrived = self._env.now
        self.backlog += job.prompt + job.remaining
        self._waiting.append(job)
        if not (self._steps and self._blocked):
            self._wake()
        return job.done

    def totals(self) -> tuple[float, float]:
        """The seconds spent in steps so far, and the same with each step counted once for every request in it."""
        under_way = self._env.now - self._start if self._steps else 0
        return self._busy + under_way, self._batch_seconds + under_way * self._batch

    def _wake(self) -> None:
        if self._steps:
            self._cut()
        else:
            self._start_run(math.inf)

    def _cut(self) -> None:
        if self._steps > 1:
            now = self._env.now
            if (begun := math.ceil((now - self._start) / self._pace) or 1) < self._steps:
                self._steps = begun
                self._alarm.set(self._start + begun * self._pace, now)

    def _start_run(self, planned: float) -> None:
        """The scheduler sees the requests that had arrived by the time `planned`."""
        while self._fetched:
            self._start_decoding(self._fetched.pop(0))
        if self._growth:
            self._make_room()
        unpolled = -self._decoded % self._poll_steps if self._running else 0
        if not unpolled:
            self._admit(planned if self._running or self._prefilling else math.inf)
        if self.cache.idle.bytes > self.free_bytes:
            self.cache.idle.shrink(self.free_bytes)
        now = self._env.now
        if self._prefilling:
            self._plan_prefill()
        elif self._running:
            self._plan_decode(unpolled)
        else:
            if self._bus:
                self._bus.ask(self._user, 0, now)
            return
        self._start, self._pace = now, self._deployment.step_seconds(self._step)
        if self._bus:
            traffic = self._traffic(*(_coarse(size) for size in self._step[:3]))
            self._bus.ask(self._user, min(traffic, self._bus.bandwidth), now)
            self._pace /= self._bus.share
        self._alarm.set(now + self._steps * self._pace, now)

    def _make_room(self) -> None:
        """Evict the youngest requests until each of the others can take a step."""
        while self.free_bytes < self._growth * self._gain * len(self._running):
            if self._prefilling:
                job = self._prefilling.pop()
                self._release(job, keep=False)
                lost = job.cached > (job.found or 0)
            elif len(self._running) > 1:
                job, lost = next(reversed(self._running)), True
                made = int(self._ticks - job.joined)
                self._stop(job, keep=False)
                job.prompt, job.remaining = job.prompt + made + 1, job.remaining - made
            else:
                return
            job.cached = 0 if job.blocks or lost else job.cached
            self._waiting.appendleft(job)
            if self._record:
                self._record.evictions += lost

    def _admit(self, planned: float) -> None:
        """First come, first served, while the cache and the batch have room."""
        now, was_blocked, self._blocked = self._env.now, self._blocked, ""
        while self._waiting and (job := self._waiting[0]).arrived <= planned:
            # All that it will take, less what it takes token by token.
            needed = self._memory.sequence_bytes(job.prompt + job.remaining) - self._growth * (job.remaining - 1)
            if self._resident >= self._most_resident:
                self._blocked = BATCH_LIMIT
            elif self._resident and needed + self._headroom * self._resident > self.free_bytes:
                self._blocked = KV_CAPACITY
            if self._blocked:
                return
            self._waiting.popleft()
            found, fetched = self.cache.look_up(job.blocks)
            job.cached, job.held = max(job.cached, min(found, job.prompt - 1)), needed
            self.free_bytes -= needed - self.cache.enter(job.blocks)
            self._resident += 1
            if job.found is None:
                job.found, job.queued = job.cached, now - job.arrived if was_blocked else 0
            if job.fetch:
                coming, job.fetch = job.fetch(), None
            elif fetched and self.cache.host:
                coming = self.cache.host.load(fetched)
            else:
                self._prefilling.append(job)
                continue
            coming.callbacks.append(functools.partial(self._receive, job, now))

    def _receive(self, job: Job, asked: float, _: Event) -> None:
        job.fetching += self._env.now - asked
        self._fetched.append(job)
        self._wake()

    def _plan_prefill(self) -> None:
        """Unlike chunks count as like ones with the same work in attention."""
        decoding = len(self._running) if self._engine.mixes_prefill else 0
        most = int(self._engine.prompt_budget(decoding / self._ranks))
        budget, tokens, squares, cached = self._ranks * most, 0, 0, 0
        for job in self._prefilling:
            size = min(job.prompt - job.cached, most, budget - tokens)
            self._chunks.append((job, size))
            tokens, squares, cached = tokens + size, squares + size * size, cached + size * job.cached
            if tokens == budget:
                break
        step = Step(decoding, self._context / decoding if decoding else 0, tokens, tokens**2 / squares, cached / tokens)
        self._step, self._steps, self._batch = step.per_rank(self._ranks), 1, decoding + len(self._chunks)

    def _plan_decode(self, unpolled: int) -> None:
        """`unpolled` is the steps until it next looks at the waiting requests, or 0 if it just has."""
        batch, gain = len(self._running), self._gain
        context = self._context / batch
        # A step's time is only nearly linear in the context.
        tokens = min(self._finishes[0][0] - self._ticks, context / 4)
        steps = math.ceil(tokens / gain - 1e-9)
        if self._waiting and (unpolled or not self._blocked):
            steps = min(steps, unpolled or 1)
        if self._growth and batch > 1:
            steps = min(steps, int(self.free_bytes // (self._growth * gain * batch)))
        self._steps, self._batch = max(1, steps), batch
        self._step = Step(batch, context + (self._steps - 1) * gain / 2).per_rank(self._ranks)

    def _end_run(self) -> None:
        steps, seconds = self._steps, self._steps * self._pace
        self._busy += seconds
        self._batch_seconds += seconds * self._batch / self._ranks
        if record := self._record:
            log = record.prefill if self._chunks else record.decode
            log.runs.append((self._step, steps))
            log.seconds += seconds
            if self._blocked:
                record.blocked[self._blocked] += seconds
        self._decoded = 0 if self._chunks else self._decoded + steps
        if self._step.decoding:
            made = steps * self._gain
            self._ticks += made
            self._context += made * len(self._running)
            self.free_bytes -= made * len(self._running) * self._growth
        if self._chunks:
            for job, size in self._chunks:
                job.cached += size
                if job.cached == job.prompt:
                    self._prefilling.remove(job)
                    self._start_decoding(job)
            self._chunks.clear()
        while self._finishes:
            tick, ticket, job = self._finishes[0]
            if ticket == job.ticket and tick > self._ticks + 1e-6:
                break
            heapq.heappop(self._finishes)
            if ticket == job.ticket:  # or else it has been evicted since
                self._stop(job, job.keep)
                self._finish(job)
        self._steps = 0
        self._start_run(self._env.now - (self._pace if self._engine.schedules_ahead else 0))

    def _start_decoding(self, job: Job) -> None:
        """The end of a prompt gives a token."""
        if job.cached < job.prompt:
            self._prefilling.append(job)
            return
        if job.first_token is None:
            job.first_token = self._env.now
        job.remaining -= 1
        if not job.remaining:
            self._release(job, job.keep)
            self._finish(job)
            return
        job.joined, job.ticket = self._ticks, next(self._tickets)
        self._running[job] = None
        self._context += job.prompt
        heapq.heappush(self._finishes, (self._ticks + job.remaining, job.ticket, job))

    def _stop(self, job: Job, keep: bool) -> None:
        made = self._ticks - job.joined
        del self._running[job]
        self._context -= job.prompt + made
        job.held, job.ticket = job.held + made * self._growth, 0
        self._release(job, keep)

    def _release(self, job: Job, keep: bool) -> None:
        shared, job.stored = self.cache.leave(job.blocks, keep)
        if job.stored:
            job.stored.callbacks.append(functools.partial(self._free, job.held - shared))
        else:
            self._free(job.held - shared)

    def _free(self, size: float, after: Event | None = None) -> None:
        self.free_bytes += size
        self._resident -= 1
        if after and self._waiting:
            self._wake()

    def _finish(self, job: Job) -> None:
        self.backlog -= job.prompt + job.remaining + 1
        job.done.succeed()

    def _coarse_traffic(self, decoding: int, context: int, prompt_tokens: int) -> float:
        """The bytes a second that the GPU moves in such a step. It changes slowly, so it is kept for coarse sizes."""
        breakdown = self._deployment.breakdown(Step(decoding, context, prompt_tokens))
        return sum(count * operator.bytes for count, operator in breakdown.calls) / breakdown.seconds


def _coarse(count: float) -> int:
    """Its first three bits."""
    dropped = max(int(count).bit_length() - 3, 0)
    return int(count) >> dropped << dropped
