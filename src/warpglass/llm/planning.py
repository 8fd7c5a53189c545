"""Searches over layouts: the best batch for a latency target, and the fewest GPUs that serve a rate or a trace."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from warpglass.errors import Error
from warpglass.llm.checks import real, whole
from warpglass.llm.deployment import Deployment
from warpglass.llm.estimates import Estimate, Load, Worker, solve
from warpglass.llm.layout import MOST_GPUS, Layout, layouts
from warpglass.llm.simulation import Simulation, percentile, simulate
from warpglass.llm.workload import MOST_CLIENTS, Workload
from warpglass.operators import link_domain

_WORTHWHILE_GAIN = 1.01  # A layout of more GPUs or more kinds of parallelism must be this much better.
_LARGEST_SPLIT = 32  # GPUs, where a domain has fewer
_FIRST_BATCH = 16
_LONGEST_PIPELINE = 8
_BEST_OF_A_POOL, _BEST_OF_A_SIZE, _BEST_SPLITS = 6, 2, 4

_STEADY_ROUNDS = 1_000_000
_SLACK = 1.15  # on the time a token, in the closed form that bounds the search from below
_PROGRESS = 0.97  # Doubling the GPUs must bring the times down to this share, or more will not help.
_PREFILL_HEADROOM = 1.3
_FINEST = 64  # Larger numbers of workers are tried in steps of about 2%.

Rung = tuple[Layout, Layout | None]
"""The layout of a deployment, and that of its prefill pool."""


@dataclass(frozen=True)
class Target:
    """The longest times allowed: the means, or those at a `percentile` of the requests. None allows any."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    percentile: float | None = None

    def __post_init__(self) -> None:
        if self.ttft_ms is None and self.tpot_ms is None:
            raise Error("a latency target needs ttft_ms, tpot_ms or both")
        for name, limit in vars(self).items():
            if limit is not None:
                real(name, limit, *((1, 100) if name == "percentile" else (1e-3, 1e9)))

    def times(self, found: Estimate) -> tuple[float, float]:
        """Those that it limits."""
        if self.percentile and isinstance(found, Simulation):
            return percentile(found.ttfts, self.percentile), percentile(found.tpots, self.percentile)
        return found.ttft_ms, found.tpot_ms

    def excess(self, found: Estimate) -> float:
        """At most 1 where the target is met."""
        ttft, tpot = self.times(found)
        return max(ttft / (self.ttft_ms or math.inf), tpot / (self.tpot_ms or math.inf))

    def missed(self, nearest: Estimate, load: str) -> Error:
        ttft, tpot = self.times(nearest)
        return Error(
            f"no layout on {nearest.deployment.gpu.name} meets {self}. The nearest is {nearest.deployment.label} "
            f"{load}: {ttft:,.1f} ms to the first token and {tpot:,.2f} ms a token"
        )

    def __str__(self) -> str:
        limits = ((self.ttft_ms, "to the first token"), (self.tpot_ms, "a token"))
        tail = f" at p{self.percentile:g}" if self.percentile else ""
        return " and ".join(f"{limit:g} ms {what}" for limit, what in limits if limit) + tail


class Pool(NamedTuple):
    """One worker that only prefills or only decodes: the requests that it passes a second, and how long each takes."""

    layout: Layout
    rate: float
    seconds: float


def _most_gpus(gpus: int | None) -> int:
    return MOST_GPUS if gpus is None else whole("gpus", gpus, 1, MOST_GPUS)


def gpu_counts(deployment: Deployment) -> list[int]:
    """Powers of two within one link domain, and the whole domain."""
    domain = link_domain(deployment.gpu)
    return sorted({domain, *(1 << power for power in range(domain.bit_length()))})


def _workers(deployment: Deployment, tokens: int, allowed: Callable[[Layout], bool], most: int) -> list[Deployment]:
    """Every layout of one worker that holds such a request and that the engine accepts.

    A worker spans several domains only if none of one domain will do.
    """
    domain, tried = link_domain(deployment.gpu), list[Deployment]()
    for counts in (gpu_counts(deployment), [2 * domain, 4 * domain] if domain > 1 else []):
        possible = [
            way for count in counts if count <= most for way in layouts(deployment.model, count) if allowed(way)
        ]
        # Stated degrees may leave only long pipelines, or only independent replicas.
        single = [way for way in possible if way.batchers == 1]
        tried += map(deployment.laid_out, list(filter(_is_worker, single)) or single or possible)
        if found := [each for each in tried if each.serves(tokens)]:
            return found
    return _fitting(deployment, tried, tokens)


def _is_worker(layout: Layout) -> bool:
    return layout.batchers == 1 and layout.pipeline <= _LONGEST_PIPELINE


def _fitting(deployment: Deployment, tried: Sequence[Deployment], tokens: int) -> list[Deployment]:
    if not (accepted := [each for each in tried if not each.refusal]):
        raise Error((tried and tried[0].refusal) or f"{deployment.model.name} has no such layout on these GPUs")
    max(accepted, key=lambda each: each.memory.kv - each.memory.sequence_bytes(tokens)).require_fit(tokens)
    return [each for each in accepted if each.fits(tokens)]


def frontier(
    deployment: Deployment, input_tokens: int = 1024, output_tokens: int = 256, prefix_hit_rate: float = 0
) -> list[Estimate]:
    """From one client up to as many as run at once, in steps of about 40%. None is beaten on both speeds."""
    at, most = _by_batch(deployment, Load.of(input_tokens, output_tokens, prefix_hit_rate))
    batches = {most, *(round(2 ** (half / 2)) for half in range(2 * most.bit_length()))}
    found: list[Estimate] = []
    for each in map(at, sorted(batch for batch in batches if batch <= most)):
        if not found or each.tokens_per_s > found[-1].tokens_per_s:
            found = [*(earlier for earlier in found if earlier.tpot_ms < each.tpot_ms), each]
    return found


def search(
    deployment: Deployment,
    target: Target,
    input_tokens: int = 1024,
    output_tokens: int = 256,
    *,
    prefix_hit_rate: float = 0,
    gpus: int | None = None,
    split: bool = True,
    allowed: Callable[[Layout], bool] = lambda layout: True,
) -> list[Estimate]:
    """Each layout at the largest batch that meets the target, best first by tokens a second on each GPU.

    The deployment's own layout does not count. All use exactly `gpus` GPUs, or else are one worker, or with `split`
    two pools of them.
    """
    if target.percentile:
        raise Error("a target at a percentile needs requests that come at their own times: a rate or a trace")
    load, most = Load.of(input_tokens, output_tokens, prefix_hit_rate), _most_gpus(gpus)
    tokens, gpus = load.prompt + load.answer, gpus and most
    if gpus is None:  # Independent replicas only repeat a smaller layout.
        candidates = alone = _workers(deployment, tokens, allowed, most)
    else:
        possible = [deployment.laid_out(layout) for layout in layouts(deployment.model, gpus) if allowed(layout)]
        candidates = _fitting(deployment, possible, tokens)
        smaller = (way for count in gpu_counts(deployment) if count < gpus for way in layouts(deployment.model, count))
        alone = [each for each in map(deployment.laid_out, filter(_is_worker, smaller)) if each.serves(tokens)]
    if split and (gpus or link_domain(deployment.gpu) > 1):
        totals = range(gpus or 2, (gpus or max(_LARGEST_SPLIT, link_domain(deployment.gpu))) + 1)
        splits = _splits(*_pools([each for each in alone if allowed(each.layout)], target, load), target, load, totals)
        candidates = [*candidates, *(deployment.laid_out(decode, prefill) for prefill, decode in splits)]
    tried = [_largest(each, target, load) for each in candidates]
    if met := [each for each in tried if target.excess(each) <= 1]:
        return _ranked(met)
    raise target.missed(min(tried, key=target.excess), "with one request at a time")


def _pools(alone: Iterable[Deployment], target: Target, load: Load) -> tuple[list[Pool], list[Pool]]:
    """The workers that are best for each GPU at prefilling within the target, and those best at decoding."""
    prefills, decodes = [], []
    for deployment in alone:
        if deployment.layout.pipeline > 1:
            continue
        worker, longest = Worker(deployment, load), (target.tpot_ms or math.inf) / 1000 * deployment.gain
        count, fullest = worker.fullest_prompts()
        prefill = Pool(deployment.layout, count / fullest.seconds, fullest.seconds + deployment.lag_seconds)
        prefills += [prefill] * (1000 * prefill.seconds < (target.ttft_ms or math.inf))
        batches = range(worker.ranks, worker.limit()[0] + 1, worker.ranks)
        if within := bisect.bisect(batches, longest, key=lambda batch: worker.decode(batch)[1]):
            seconds = max(1, worker.steps - 1) * worker.decode(batches[within - 1])[1]
            decodes.append(Pool(deployment.layout, batches[within - 1] / seconds, seconds))
    return _best_of_each_size(prefills), _best_of_each_size(decodes)


def _best_of_each_size(found: list[Pool]) -> list[Pool]:
    best = {each.layout.gpus: each for each in sorted(found, key=lambda each: each.rate)}
    return sorted(best.values(), key=lambda each: -each.rate / each.layout.gpus)[:_BEST_OF_A_POOL]


def _splits(
    prefills: list[Pool], decodes: list[Pool], target: Target, load: Load, totals: range
) -> list[tuple[Layout, Layout]]:
    """The best pairs of pools, each with the numbers of workers that best match their rates."""
    best = []
    for prefill, decode in itertools.product(prefills, decodes):
        # The burst at the start must be taken in soon enough for the mean time to first token.
        burst = 2 * load.rounds * ((target.ttft_ms or math.inf) / 1000 - prefill.seconds)
        supply, options = prefill.rate * min(1, burst / (prefill.seconds + decode.seconds)), []
        for p in range(1, totals[-1] // prefill.layout.gpus + 1):
            most = (totals[-1] - p * prefill.layout.gpus) // decode.layout.gpus
            matched = p * supply / decode.rate
            for d in {min(most, math.floor(matched)), min(most, math.ceil(matched)), most} - {0}:
                if (gpus := p * prefill.layout.gpus + d * decode.layout.gpus) in totals:
                    worth = min(p * supply, d * decode.rate) / gpus / _WORTHWHILE_GAIN ** math.log2(gpus)
                    options.append((worth, p, d))
        if options:
            worth, p, d = max(options)
            best.append((worth, prefill.layout.pooled(p), decode.layout.pooled(d)))
    return [(prefill, decode) for _, prefill, decode in sorted(best, key=lambda each: -each[0])[:_BEST_SPLITS]]


def _by_batch(deployment: Deployment, load: Load) -> tuple[Callable[[int], Estimate], int]:
    """An estimate for each batch of a replica, and the largest batch."""
    held = deployment.memory.largest_batch(load.prompt + load.answer)
    most = max(1, min(held, deployment.engine.max_batch, MOST_CLIENTS // deployment.replicas))
    return lambda batch: solve(deployment, load, batch * deployment.replicas), most


def _largest(deployment: Deployment, target: Target | None, load: Load) -> Estimate:
    """At the largest batch that meets the target, or at a batch of one if even that misses it."""
    at, most = _by_batch(deployment, load)
    if target is None:
        return at(most)
    if target.excess(alone := at(1)) > 1:
        return alone
    # Times grow about linearly with the batch, so each trial aims where the line through two others meets the target.
    (low, best), (high, beyond), batch = (1, alone), (most + 1, None), min(most, _FIRST_BATCH)
    while high - low > 1:
        if target.excess(found := at(batch)) <= 1:
            low, best = batch, found
        else:
            high, beyond = batch, found
        far, other = (high, beyond) if beyond else (1, alone)
        slope = (target.excess(other) - target.excess(best)) / (far - low)
        aim = low + (1 - target.excess(best)) / slope if slope > 0 else high
        margin = (high - low) // 8 if beyond else 0
        batch = int(min(max(aim, low + 1 + margin, 0 if beyond else 1.1 * low), high - 1 - margin))
    return best


def _complexity(deployment: Deployment) -> int:
    layout = deployment.layout
    return (layout.pipeline > 1) + (layout.expert > 1) + 2 * bool(deployment.prefill)


def _ranked(found: Iterable[Estimate]) -> list[Estimate]:
    def worth(each: Estimate) -> float:
        burden = math.log2(each.deployment.gpus) + _complexity(each.deployment)
        return float(each.tokens_per_s_per_gpu / _WORTHWHILE_GAIN**burden)

    return sorted(found, key=worth, reverse=True)


def plan(
    deployment: Deployment,
    workload: Workload,
    target: Target | None = None,
    *,
    gpus: int | None = None,
    split: bool = True,
    degrees: Mapping[str, int] | None = None,
) -> list[Simulation]:
    """Deployments that keep up with the workload and meet the target, the one of the fewest GPUs first.

    The deployment's own layout does not count. With `gpus`, all have that many, and the first meets the target best.
    """
    if workload.concurrency or not workload.requests:
        raise Error("a plan is for requests that come at their own times; for clients, use search")
    planner = _Planner(deployment, workload, target, _most_gpus(gpus), degrees or {})
    found: list[Simulation] = []
    for ladder in planner.ladders(split and target is not None, is_full=gpus is not None):
        if found and gpus is None:  # Only fewer GPUs would be better.
            ladder = [rung for rung in ladder if _gpus(rung) < found[-1].deployment.gpus]
        if ladder and (lowest := planner.lowest(ladder, from_top=bool(found))):
            found.append(lowest)
    if found:
        return sorted(found, key=planner.rank)
    if not planner.tried:
        raise Error(f"no layout of up to {gpus or MOST_GPUS:,} x {deployment.gpu.name} keeps up with this load")
    nearest = min(planner.tried, key=planner.excess)
    if target and target.excess(nearest) > 1:
        raise target.missed(nearest, "under this load")
    raise Error(f"{nearest.deployment.gpus:,} x {deployment.gpu.name} do not keep up with this load")


def _gpus(rung: Rung) -> int:
    return sum(layout.gpus for layout in rung if layout)


class _Planner:
    """A ladder has one kind of worker, or one pair of kinds, in rising numbers. The closed form says where it starts,
    and simulations find its lowest rung that will do."""

    def __init__(
        self, deployment: Deployment, workload: Workload, target: Target | None, most: int, degrees: Mapping[str, int]
    ) -> None:
        self._deployment, self._workload, self._target, self._most = deployment, workload, target, most
        self._load = Load.of(*workload.mean_lengths, workload.best_hit_rate, _STEADY_ROUNDS)
        self._degrees = degrees
        self.tried: list[Simulation] = []

    def excess(self, found: Simulation) -> float:
        return self._target.excess(found) if self._target else found.busy_share

    def rank(self, found: Simulation) -> tuple[int, float]:
        return found.deployment.gpus, self.excess(found) * 1.1 ** _complexity(found.deployment)

    def ladders(self, split: bool, is_full: bool) -> list[list[Rung]]:
        """The most promising first. With `is_full`, each has only its rung that takes all the GPUs."""
        own = {name: degree for name, degree in self._degrees.items() if name != "data"}
        alone = _workers(self._deployment, self._workload.longest_request, lambda each: each.keeps_to(own), self._most)
        tpot_ms = self._target and self._target.tpot_ms
        steady = Target(tpot_ms=_SLACK * tpot_ms) if tpot_ms else None
        needs = {each.layout: self._needed(each, steady) for each in alone}
        alone.sort(key=lambda each: (each.gpus, needs[each.layout] * 1.03 ** _complexity(each)))
        ladders: list[list[Rung]] = []
        for size, group in itertools.groupby(alone, key=lambda each: each.gpus):
            for each in itertools.islice(group, None if self._degrees else _BEST_OF_A_SIZE):
                least, most = math.ceil(needs[each.layout]), self._most // size
                counts = _counts(min(least, most) if is_full else least, most)
                ladders.append([(way, None) for n in counts if (way := each.layout.times(n)).keeps_to(self._degrees)])
        if split and self._target:
            slack = replace(self._target, tpot_ms=steady.tpot_ms if steady else None)
            pairs = itertools.product(*_pools(alone, slack, self._load))
            splits = [ladder for pair in pairs if (ladder := list(self._split_ladder(*pair)))]
            splits = [ladder for ladder in splits if not is_full or _gpus(ladder[-1]) == self._most]
            ladders += sorted(splits, key=lambda ladder: _gpus(ladder[0]))[:_BEST_SPLITS]
        ladders.sort(key=lambda ladder: _gpus(ladder[0]) if ladder else 0)
        return [[rung for rung in each if not is_full or _gpus(rung) == self._most] for each in ladders]

    def lowest(self, ladder: Sequence[Rung], from_top: bool) -> Simulation | None:
        """It climbs in doubling strides, or starts at the top, and then bisects."""
        results: dict[int, Simulation] = {}

        def will_do(index: int) -> bool:
            if index not in results:
                results[index] = simulate(self._deployment.laid_out(*ladder[index]), self._workload)
                self.tried.append(results[index])
            return not results[index].overloaded and (not self._target or self.excess(results[index]) <= 1)

        low, high, earlier = 0, len(ladder) - 1 if from_top else 0, None
        while not will_do(high):
            missed = results[high]
            if earlier is None or missed.deployment.gpus >= 2 * earlier.deployment.gpus:
                if earlier and not missed.overloaded and self.excess(missed) > _PROGRESS * self.excess(earlier):
                    return None
                earlier = missed
            if high == len(ladder) - 1:
                return None
            low, high = high + 1, min(2 * high + 1, len(ladder) - 1)
        return results[low + bisect.bisect(range(low, high), False, key=will_do)]

    def _rate(self, seconds: float) -> float:
        """Of requests that must be served, when each takes `seconds`. A trace may end that much later."""
        requests = self._workload.requests
        return self._workload.rate or len(requests) / (requests[-1].arrival_s - requests[0].arrival_s + seconds)

    def _needed(self, worker: Deployment, steady: Target | None) -> float:
        """Such workers, in a steady state at their largest batch."""
        found = _largest(worker, steady, self._load)
        rate = found.tokens_per_s / self._load.answer
        return self._rate((found.concurrency or 1) / rate) / rate

    def _split_ladder(self, prefill: Pool, decode: Pool) -> Iterator[Rung]:
        """Each rung adds to the pool that is nearer its limit. Prompts queue long before theirs is full."""
        rate = self._rate(prefill.seconds + decode.seconds)
        counts = [math.ceil(rate / pool.rate) for pool in (prefill, decode)]
        while _gpus(rung := (decode.layout.pooled(counts[1]), prefill.layout.pooled(counts[0]))) <= self._most:
            yield rung
            fuller = counts[0] * prefill.rate > _PREFILL_HEADROOM * counts[1] * decode.rate
            counts[fuller] += 1 + counts[fuller] // _FINEST


def _counts(count: int, most: int) -> Iterator[int]:
    while count < most:
        yield count
        count += 1 + count // _FINEST
    if count <= most + most // _FINEST:
        yield most
