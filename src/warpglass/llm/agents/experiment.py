"""One workload on one platform: the ways to load its cells, what they measure, and the most agents sustained."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from simpy import Event

from warpglass.errors import Error
from warpglass.llm.agents.cell import MAX_SANDBOXES, Cell, Partition, Phases, Totals, core_speeds
from warpglass.llm.agents.workload import Round

_WARM_UP = 2
"""Tasks that end before measuring starts, for each one in flight."""

_Process = Generator[Event, Any, None]

_SLIGHT_GROWTH = 0.1
_MOSTLY = 0.5
_SATURATED = 0.9
_MUCH_RECOMPUTED = 0.25

MAX_ROUNDS = 20_000_000
DEFAULT_SLOWDOWN = 2

_ENOUGH_TASKS, _ENOUGH_ROUNDS = 600, 2400
_CLOSE_ENOUGH = 1.05


@dataclass(frozen=True)
class Run:
    """What a cell did in `seconds`: its totals, and for each task that ended, a row of `Phases` and the time."""

    seconds: float
    totals: Totals
    phases: np.ndarray
    ends: list[float]
    threads: int


class _Meter:
    """A cell, measured from the end of the warm-up's last task to the end of `tasks` more."""

    def __init__(self, partition: Partition, warm_up: int, tasks: int) -> None:
        self.cell, self._to_skip, self._tasks = Cell(partition), warm_up, tasks
        self.env, self._ended = self.cell.env, Event(self.cell.env)
        self._start, self._before = 0.0, self.cell.totals()
        self._phases, self._ends = list[Phases](), list[float]()

    def agent(self, tasks: Iterable[list[Round]], unmeasured: list[Round] | None = None) -> _Process:
        if unmeasured:
            yield from self.cell.task(unmeasured)
        for rounds in tasks:
            self._record((yield from self.cell.task(rounds)))

    def _record(self, phases: Phases) -> None:
        if self._to_skip:
            self._to_skip -= 1
            if not self._to_skip:
                self._start, self._before = self.env.now, self.cell.totals()
        elif not self._ended.triggered:
            self._phases.append(phases)
            self._ends.append(self.env.now)
            # Equal tasks that start together end together, and a window has to last.
            if len(self._phases) >= self._tasks and self.env.now > self._start:
                self._ended.succeed(self.cell.totals())

    def run(self) -> Run:
        after: Any = self.env.run(self._ended)
        totals = Totals(*(late - early for late, early in zip(after, self._before, strict=True)))
        return Run(self.env.now - self._start, totals, np.array(self._phases), self._ends, self.cell.cpus.slots)


class Latency(NamedTuple):
    """Seconds from a task's arrival to its end."""

    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Rates are the whole platform's. `gpu_idle`, `recomputed`, `truncated` and each `_busy` are shares of 1."""

    tasks: int
    latency: Latency
    phases: Phases
    tasks_per_second: float
    tokens_per_second: float
    tasks_in_flight: float
    gpu_idle: float
    mean_batch: float
    recomputed: float
    cpu_busy: float
    memory_busy: float
    memory_saturated: float
    link_busy: float
    truncated: float
    overloaded: bool


def _measure(partition: Partition, runs: Sequence[tuple[int, Run]], overloaded: bool = False) -> Metrics:
    """Each run stands for that many cells. Cells that none stands for are idle, as are GPUs in no replica."""
    platform = partition.platform
    rates = Totals(*map(float, sum(copies * np.array(run.totals) / run.seconds for copies, run in runs)))  # type: ignore[arg-type]
    phases = np.concatenate([run.phases for _, run in runs])
    weights = np.concatenate([np.full(len(run.phases), copies / run.seconds) for copies, run in runs])
    bandwidth = platform.cpus * platform.memory.bandwidth * platform.memory.sustained_ratio * 1e9
    used_cells = sum(copies for copies, _ in runs)
    return Metrics(
        tasks=len(phases),
        latency=_latency(phases.sum(axis=1), weights),
        phases=Phases(*np.average(phases, axis=0, weights=weights).tolist()),
        tasks_per_second=rates.finished,
        tokens_per_second=rates.generated_tokens,
        tasks_in_flight=rates.task_seconds,
        gpu_idle=max(0, 1 - rates.gpu_seconds * partition.worker_gpus / platform.gpus),
        mean_batch=_ratio(rates.batch_seconds, rates.gpu_seconds),
        recomputed=_ratio(rates.recomputed_tokens, rates.prefilled_tokens),
        cpu_busy=rates.thread_seconds / (runs[0][1].threads * partition.cells),
        memory_busy=rates.memory_bytes / bandwidth,
        memory_saturated=rates.memory_full_seconds / used_cells,
        link_busy=_ratio(rates.link_seconds, partition.workers * partition.cells),
        truncated=min(1, _ratio(rates.truncated, rates.finished)),
        overloaded=overloaded,
    )


def limiter(partition: Partition, loaded: Metrics, alone: Metrics) -> str:
    """What adds most to the latency that a task has alone; "none" if the load adds under a tenth."""
    growth = Phases(*(late - early for late, early in zip(loaded.phases, alone.phases, strict=True)))
    gpu, cpu = growth.gpu_queue + growth.gpu_turns + growth.kv_transfer, growth.cpu_queue + growth.tool_cpu
    # A queue for sandboxes also forms behind any other full resource, which is then the cause.
    if growth.sandbox_queue > _SLIGHT_GROWTH * alone.latency.mean and gpu + cpu < _MOSTLY * alone.latency.mean:
        return "sandbox memory"
    if gpu + cpu < _SLIGHT_GROWTH * alone.latency.mean:
        return "none"
    starved = loaded.memory_saturated > _MOSTLY
    if cpu > gpu or not partition.deployment:
        return "memory bandwidth" if starved else "CPU cores"
    if loaded.link_busy > _SATURATED or growth.kv_transfer > gpu / 2:
        return "memory bandwidth" if starved else "host link"
    evicting = partition.kv_policy != "drop" and loaded.recomputed > _MUCH_RECOMPUTED
    engine = partition.deployment.engine
    waiting_for_room = growth.gpu_queue > gpu / 2 and loaded.mean_batch < _SATURATED * engine.most_running
    return "KV cache" if evicting or waiting_for_room else "GPU"


def _latency(seconds: np.ndarray, weights: np.ndarray) -> Latency:
    order = seconds.argsort()
    reached = weights[order].cumsum()
    ranks = reached.searchsorted(np.array([0.5, 0.9, 0.95, 0.99, 1]) * reached[-1] * (1 - 1e-12))
    return Latency(float(np.average(seconds, weights=weights)), *seconds[order[ranks]].tolist())


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0


class Capacity(NamedTuple):
    """The most agents whose tasks' 95th percentile stays within `target_seconds`, and what stops more."""

    agents: int
    target_seconds: float
    limiter: str


class Batch(NamedTuple):
    """When nine tenths of a batch of rollouts had ended, and when all had."""

    p90_seconds: float
    seconds: float


class Experiment:
    """`whole` is the platform with as many sandboxes as fit."""

    def __init__(self, whole: Partition, seed: int) -> None:
        self.whole, self.workload, self.seed = whole, whole.workload, seed
        self._looped: dict[tuple[int, int | None], Metrics] = {}

    def partition(self, agents: int | None) -> Partition:
        return replace(self.whole, agents=agents)

    @property
    def alone(self) -> Metrics:
        return self.looping(1)

    @property
    def _enough_tasks(self) -> int:
        return max(_ENOUGH_TASKS, _ENOUGH_ROUNDS // self.workload.turns)

    def looping(self, agents: int, tasks: int | None = None) -> Metrics:
        """Each agent starts a task as its last one ends. One run stands for all cells that have as many agents."""
        if (agents, tasks) not in self._looped:
            partition = self.partition(agents)
            shares, runs = Counter(_dealt(agents, partition.cells)), []
            for share, copies in shares.items():
                measured = math.ceil(tasks / len(shares)) if tasks else max(self._enough_tasks, share)
                self._require_bounded(_WARM_UP * share + measured)
                meter = _Meter(partition, max((_WARM_UP - 1) * share, min(measured // 4, 4 * share)), measured)
                drawn = self._tasks(0)
                # First tasks are cut short, to put the agents out of step.
                for number, first in enumerate(itertools.islice(self._tasks(1), share), 1):
                    meter.env.process(meter.agent(drawn, first[: math.ceil(number / share * len(first))]))
                runs.append((copies, meter.run()))
            self._looped[agents, tasks] = _measure(partition, runs)
        return self._looped[agents, tasks]

    def arriving(self, rate: float, tasks: int | None) -> Metrics:
        """Poisson arrivals. They are bounded, since those of an overloaded cell would pile up without end."""
        partition = self.whole
        rate /= partition.cells
        in_flight = math.ceil(min(rate * self.alone.latency.mean, partition.sandboxes))
        tasks = tasks or 3 * max(self._enough_tasks, in_flight)
        self._require_bounded(_WARM_UP * in_flight + tasks)
        warm_up = _WARM_UP * in_flight + tasks // 10
        meter, drawn = _Meter(partition, warm_up, tasks), self._tasks(0)
        gaps = np.random.default_rng([self.seed, 1]).exponential(1 / rate, 2 * (warm_up + tasks) + 100).tolist()

        def arrivals() -> _Process:
            for gap in gaps:
                yield meter.env.timeout(gap)
                meter.env.process(meter.agent(itertools.islice(drawn, 1)))

        source, run = meter.env.process(arrivals()), meter.run()
        backlog = run.totals.arrived - run.totals.finished
        overloaded = not source.is_alive or backlog > max(tasks / 20, 20) + 3 * math.sqrt(2 * in_flight)
        return _measure(partition, [(partition.cells, run)], overloaded)

    def rollout(self, agents: int, tasks: int) -> tuple[Metrics, Batch]:
        """The slowest cell decides, so every cell is simulated."""
        self._require_bounded(tasks)
        partition = self.partition(agents)
        shares, runs = _dealt(agents, partition.cells), []
        for index, (share, count) in enumerate(zip(shares, _dealt(tasks, len(shares)), strict=True)):
            meter, drawn = _Meter(partition, 0, count), itertools.islice(self._tasks(2 * index), count)
            for _ in range(share):
                meter.env.process(meter.agent(drawn))
            runs.append(meter.run())
        ends = sorted(end for run in runs for end in run.ends)
        batch = Batch(ends[math.ceil(0.9 * len(ends)) - 1], ends[-1])
        return _measure(partition, [(1, replace(run, seconds=batch.seconds)) for run in runs]), batch

    def capacity(self, target: float | None) -> Capacity:
        """Narrow down the agents of one cell to 5%, by the secant of log latency over log agents."""
        partition, target = self.whole, target or DEFAULT_SLOWDOWN * self.alone.latency.p95
        if self.alone.latency.p95 > target:
            return Capacity(0, target, "one task alone is slower than the target")
        tails, low, high, trial = {1: self.alone.latency.p95}, 1, 0, self._first_guess(partition)
        while low < partition.sandboxes and (not high or high > max(low + 1, low * _CLOSE_ENOUGH)):
            trial = max(low + 1, min(trial, high - 1 if high else partition.sandboxes))
            tails[trial] = self.looping(trial * partition.cells).latency.p95
            low, high = (trial, high) if tails[trial] <= target else (low, trial)
            if not high:
                trial = math.ceil(low * max(target / tails[low], _CLOSE_ENOUGH) * _CLOSE_ENOUGH)
            elif low == 1:
                trial = int(high * max(target / tails[high], 0.3) / _CLOSE_ENOUGH)
            else:
                way = math.log(target / tails[low]) / math.log(tails[high] / tails[low])
                trial = round(low * (high / low) ** min(max(way, 0.25), 0.75))
        if high:
            cause = limiter(partition, self.looping(high * partition.cells), self.alone)
        else:
            cause = "sandbox memory" if low < MAX_SANDBOXES * partition.sockets else "the end of the search"
        return Capacity(low * partition.cells, target, cause)

    def _tasks(self, stream: int) -> Iterator[list[Round]]:
        return self.workload.tasks(np.random.default_rng([self.seed, stream]))

    def _first_guess(self, partition: Partition) -> int:
        """The agents that would fill the cores, or the KV cache, if none slowed another."""
        alone, guess = self.alone, float(partition.sandboxes)
        if alone.phases.tool_cpu:
            cores = len(core_speeds(partition.platform.cpu, partition.sockets))
            guess = min(guess, DEFAULT_SLOWDOWN * cores * alone.latency.mean / alone.phases.tool_cpu)
        if partition.deployment:
            guess = min(guess, partition.workers * partition.kv_room / partition.task_kv_bytes)
        return int(guess)

    def _require_bounded(self, tasks: int) -> None:
        if (rounds := tasks * self.workload.turns) > MAX_ROUNDS:
            raise Error(f"that is {rounds:,} turns to simulate, over {MAX_ROUNDS:,}; lower tasks, agents or turns")


def _dealt(count: int, parts: int) -> list[int]:
    """Even shares, less those that are empty."""
    return [count // parts + (index < count % parts) for index in range(min(parts, count))]
