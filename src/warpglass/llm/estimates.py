"""Mean latencies at a fixed concurrency, in closed form.

It gives the means of what the batcher does, at a cost that does not grow with the clients: a search needs hundreds.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warpglass.errors import Error
from warpglass.hardware.spec import BASES, GpuSpec
from warpglass.llm.checks import real, whole
from warpglass.llm.deployment import Deployment, deploy
from warpglass.llm.engines import HOST_SHARERS
from warpglass.llm.loading import ModelSource
from warpglass.llm.model import ceil_div
from warpglass.llm.steps import Step
from warpglass.llm.workload import ROUNDS, cached_tokens, clients, lengths

KV_CAPACITY, BATCH_LIMIT = "KV cache capacity", "batch limit"
PREFILL_POOL, KV_TRANSFER = "prefill GPUs", "KV transfer"

# These follow the simulation, not measurements. Clients that started together still finish in clumps, so that an
# arrival meets this many times the mean rate of arrivals.
_CLUMPING = 1.5
_QUEUEING = 0.6
_EVICTED_SHARE = 0.75
_SETTLED = 0.99


def cost_per_gpu_hour(watts: float | None, gpu_hour_price: float, kwh_price: float) -> float:
    if real("kwh_price", kwh_price, 0, 1e9) and not watts:
        raise Error("this GPU's power is not known, so its energy has no price; set its board_watts")
    return real("gpu_hour_price", gpu_hour_price, 0, 1e9) + kwh_price * (watts or 0) / 1000


@dataclass(frozen=True)
class Estimate:
    """Means over the requests. `tokens_per_s` counts the output of all GPUs."""

    deployment: Deployment = field(repr=False)
    ttft_ms: float
    tpot_ms: float
    tokens_per_s: float
    concurrency: int | None
    """None where requests come at their own times."""
    batch: float
    """Sequences that one replica runs at a time."""
    held_back_by: str | None
    """What makes requests queue, if anything does: `KV_CAPACITY`, `BATCH_LIMIT`, `PREFILL_POOL` or `KV_TRANSFER`."""
    decode: Step = field(repr=False)
    prefill: Step = field(repr=False)
    prefill_share: float = field(repr=False)
    """Of the busy time, in steps like `prefill`. The rest is in steps like `decode`."""
    longest_request: int = field(repr=False)

    @property
    def tokens_per_s_per_gpu(self) -> float:
        return self.tokens_per_s / self.deployment.gpus

    @property
    def kwh_per_million_tokens(self) -> float | None:
        """Of the GPUs alone, at their power limit, for output tokens. None where that limit is not known."""
        watts = self.deployment.gpu.board_watts
        return watts and watts / 1000 * self._gpu_hours_per_million_tokens

    def cost_per_million_tokens(self, gpu_hour_price: float = 0, kwh_price: float = 0) -> float:
        """Of output tokens, in the currency of the prices."""
        hourly = cost_per_gpu_hour(self.deployment.gpu.board_watts, gpu_hour_price, kwh_price)
        return hourly * self._gpu_hours_per_million_tokens

    @property
    def _gpu_hours_per_million_tokens(self) -> float:
        return 1e6 / 3600 / self.tokens_per_s_per_gpu

    @property
    def causes(self) -> dict[str, float]:
        """Shares of the busy time, largest first."""
        shares: dict[str, float] = {}
        for breakdown, weight in (
            (self.deployment.breakdown(self.decode), 1 - self.prefill_share),
            (self.deployment.prefiller.breakdown(self.prefill), self.prefill_share),
        ):
            for cause, seconds in breakdown.causes.items():
                shares[cause] = shares.get(cause, 0) + weight * seconds / breakdown.seconds
        return dict(sorted((item for item in shares.items() if item[1] > 0), key=lambda item: -item[1]))

    @property
    def limiter(self) -> str:
        return self.held_back_by or next(iter(self.causes))

    @property
    def basis(self) -> str:
        """What the figures rest on."""
        deployment = self.deployment
        hardware = f"the GPU's figures rest on {BASES[deployment.gpu.basis]}"
        if deployment.is_projection:
            return f"a projection: {hardware}"
        if deployment.engine.is_ideal:
            return f"a bound that no engine reaches; {hardware}"
        return f"a model fitted to published serving runs; {hardware}"

    @property
    def notes(self) -> list[str]:
        model, notes = self.deployment.model, []
        if model.trained_context and self.longest_request > model.trained_context:
            notes.append(f"{self.longest_request:,} tokens exceed the {model.trained_context:,} that the config allows")
        return notes + self.deployment.notes


class Load(NamedTuple):
    """Each client sends `rounds` requests of these lengths. The first `cached` tokens of a prompt need no work."""

    prompt: int
    answer: int
    cached: int = 0
    rounds: int = ROUNDS

    @classmethod
    def of(cls, input_tokens: int, output_tokens: int, prefix_hit_rate: float = 0, rounds: int = ROUNDS) -> Load:
        prompt, answer = lengths(input_tokens, output_tokens)
        cached = cached_tokens(prompt, real("prefix_hit_rate", prefix_hit_rate, 0, 1))
        return cls(prompt, answer, cached, whole("rounds", rounds))


class _Prompts(NamedTuple):
    """Some prompts, taken in together over `chunks` steps like `step`."""

    step: Step
    chunks: int
    pace: float

    @property
    def seconds(self) -> float:
        return self.chunks * self.pace


def estimate(
    model: ModelSource | Deployment,
    gpu: str | os.PathLike[str] | GpuSpec | None = None,
    gpus: int | None = None,
    *,
    concurrency: int = 1,
    input_tokens: int = 1024,
    output_tokens: int = 256,
    prefix_hit_rate: float = 0,
    rounds: int = ROUNDS,
    **options: Any,
) -> Estimate:
    """`concurrency` clients start together, and each sends `rounds` requests, one after another.

    `model`, `gpu`, `gpus` and `options` go to `deploy`, unless `model` is a deployment already.
    """
    if not isinstance(model, Deployment):
        model = deploy(model, "h100" if gpu is None else gpu, gpus, **options)
    elif options or gpu is not None or gpus is not None:
        raise Error("a deployment has its GPUs and options already; pass only the load")
    return solve(model, Load.of(input_tokens, output_tokens, prefix_hit_rate, rounds), clients(concurrency))


def solve(deployment: Deployment, load: Load, concurrency: int) -> Estimate:
    deployment.require_fit(load.prompt + load.answer)
    return (_disaggregated if deployment.prefill else _aggregated)(Worker(deployment, load), concurrency)


class Worker:
    """What one batcher does with a load, on average."""

    def __init__(self, deployment: Deployment, load: Load) -> None:
        self.deployment, self.load = deployment, load
        self.engine, self.ranks = deployment.engine, deployment.layout.ranks
        self.context, self.new = load.prompt + load.answer / 2, load.prompt - load.cached
        self.steps = 1 + (load.answer - 1) / deployment.gain
        """That a request takes part in, from the last of its prompt on."""

    def limit(self, tokens: float | None = None) -> tuple[int, str]:
        """The most requests that it holds, and why."""
        held = tokens or (self.load.prompt + self.load.answer if self.engine.reserves_output else self.context)
        limits = {KV_CAPACITY: self.deployment.memory.largest_batch(held), BATCH_LIMIT: self.engine.max_batch}
        tightest = min(limits, key=limits.__getitem__)
        return self.ranks * limits[tightest], tightest

    def decode(self, running: float) -> tuple[Step, float]:
        step = Step(running, self.context).per_rank(self.ranks)
        return step, self.deployment.step_seconds(step)

    def room(self, decoding: float) -> float:
        """The prompts that it takes in together."""
        return self.ranks * max(1, self.engine.prompt_budget(decoding / self.ranks) / self.new)

    def prompts(self, count: float, decoding: float) -> _Prompts:
        decoding = decoding if self.engine.mixes_prefill else 0
        lanes = min(self.ranks, count)
        chunks = math.ceil(count * self.new / lanes / self.engine.prompt_budget(decoding / self.ranks) - 1e-9)
        tokens = count * self.new / chunks
        cached = self.load.cached + max(0, self.new - tokens / lanes) / 2
        step = Step(decoding, self.context, tokens, max(lanes, count / chunks), cached).per_rank(self.ranks)
        return _Prompts(step, chunks, self.deployment.step_seconds(step))

    def fullest_prompts(self) -> tuple[float, _Prompts]:
        """As many as it takes in together when it does nothing else."""
        count = min(self.room(0), self.limit(self.load.prompt)[0])
        return count, self.prompts(count, 0)

    def on_host(self, present: float, served: float) -> float:
        """The host's share of the time to first token. `served` is the rest of a request's time."""
        lag, rounds, most = self.deployment.lag_seconds, self.load.rounds, min(present, HOST_SHARERS)
        first = most - most * (most - 1) / (2 * present)
        later = 1 / max(1 / most, 1 - _CLUMPING * (present - 1) * lag / (served + lag))
        return self.engine.request_ms / 1000 + lag * (first + (rounds - 1) * later) / rounds

    def estimate(self, concurrency: int, ttft: float, pace: float, running: float, **others: Any) -> Estimate:
        prompt, answer, *_ = self.load
        return Estimate(
            deployment=self.deployment,
            ttft_ms=1000 * ttft,
            tpot_ms=1000 * pace / self.deployment.gain,
            tokens_per_s=concurrency * answer / (ttft + (self.steps - 1) * pace),
            concurrency=concurrency,
            batch=max(1, running / self.ranks),
            longest_request=prompt + answer,
            **others,
        )


def _aggregated(worker: Worker, concurrency: int) -> Estimate:
    engine, ranks, steps, rounds = worker.engine, worker.ranks, worker.steps, worker.load.rounds
    present = ceil_div(concurrency, worker.deployment.layout.batchers)
    limit, cause = worker.limit()
    batch, held_back_by = (limit, cause) if limit < present else (present, None)
    # A step has room for only so much of a prompt, which bounds how many requests are past theirs.
    most = ranks * engine.step_tokens * steps / (worker.new + steps) if engine.mixes_prefill else batch
    running = max(1, min(batch, most))
    decode, pace = worker.decode(running)

    arrivals = (_CLUMPING + engine.poll_steps - 1) * (running - 1) / steps  # of others, between the same two looks
    together = max(1, min(1 + arrivals, running, worker.room(running)))
    steady = worker.prompts(together, running - together)
    stall = steady.seconds - (steady.chunks * pace if engine.mixes_prefill and running > together else 0)
    stall = max(0, stall) / together
    # Each other client's prompt stalls a request once, though only half of them do in the last round.
    stalls = (running - together) * stall * (1 - 0.5 / rounds)
    slowed = pace + stalls / max(1, steps - 1)
    if engine.mixes_prefill or steps == 1:
        slowed = min(slowed, max(pace, steady.pace) if steps > 1 else pace)

    wave = min(batch, worker.room(0))  # The burst at the start is taken in so many prompts at a time.
    first = worker.prompts(wave, 0).seconds * (batch / wave + 1) / 2
    busy = min(1, _CLUMPING * (running - together) * stall / (steps * slowed))
    # A new request waits out the step that runs and the one that is planned, and then the prompts before its own.
    ahead = ((1 + engine.poll_steps) / 2 + engine.schedules_ahead) * pace
    ahead += _QUEUEING * busy * (engine.schedules_ahead * steady.pace + busy * steady.seconds)
    later = min(steady.seconds + (ahead if present > 1 else 0), first + (1 + engine.poll_steps) * pace)
    ttft = (first + (rounds - 1) * later) / rounds
    # By Little's law, whoever is not running queues. The more a request grows, the more are let in only to be evicted.
    service, evicted = steady.seconds + (steps - 1) * slowed, 0.0
    if held_back_by == KV_CAPACITY and not engine.reserves_output:
        evicted = _EVICTED_SHARE * (min(present, batch * math.sqrt(worker.context / worker.load.prompt)) - batch)
    ttft = max(ttft, steady.seconds + ((present - evicted) / running - 1) * service * (1 - 0.5 / rounds))
    slowed += evicted / running * service / max(1, steps - 1)
    ttft += worker.on_host(ceil_div(present, ranks), ttft + (steps - 1) * slowed)
    kinds = {"decode": decode, "prefill": steady.step}
    prefill_share = min(1, running / together * steady.seconds / service)
    return worker.estimate(
        concurrency, ttft, slowed, running, held_back_by=held_back_by, **kinds, prefill_share=prefill_share
    )


def _disaggregated(worker: Worker, concurrency: int) -> Estimate:
    """Requests circle through the two pools. Those that neither prefill nor decode queue before the slower one."""
    deployment, load, rounds = worker.deployment, worker.load, worker.load.rounds
    prefiller, transfer = Worker(deployment.prefiller, load), deployment.transfer_seconds(load.prompt)
    decoders, prefillers = deployment.layout.batchers, prefiller.deployment.layout.batchers
    count, fullest = prefiller.fullest_prompts()
    links = min(deployment.replicas, prefiller.deployment.replicas)
    rates = {PREFILL_POOL: prefillers * count / fullest.seconds, KV_TRANSFER: links / transfer}
    supply, (limit, cause) = min(rates.values()), worker.limit()
    # The more of the burst at the start a prefill worker has, the fuller its steps stay.
    together = max(1, min(count, concurrency / prefillers / 2))
    steady = prefiller.prompts(together, 0)
    running, held_back_by = float(min(concurrency, limit * decoders)), None
    while True:
        decode, pace = worker.decode(max(1, running / decoders))
        decoding = max(1, worker.steps - 1) * pace
        before = steady.seconds + transfer + (pace if concurrency > 1 else 0)
        before += prefiller.on_host(ceil_div(concurrency, prefiller.deployment.replicas), before + decoding)
        settled = min(concurrency / (before + decoding), supply) * decoding
        if settled >= _SETTLED * running or running <= decoders:
            break
        running = settled
    rate = min(concurrency / (before + decoding), supply, limit * decoders / decoding)
    if rate < concurrency / (before + decoding):
        held_back_by = min(rates, key=rates.__getitem__) if rate == supply else cause
    burst = max(0, concurrency - prefillers * together) / (2 * supply)
    queueing = max(0, concurrency / rate - decoding - before)
    ttft = before + (max(burst, queueing / 2) + (rounds - 1) * queueing) / rounds
    prefill_share = rate / rates[PREFILL_POOL] * prefiller.deployment.gpus / deployment.gpus
    kinds = {"decode": decode, "prefill": steady.step}
    return worker.estimate(
        concurrency, ttft, pace, running / decoders, held_back_by=held_back_by, **kinds, prefill_share=prefill_share
    )
