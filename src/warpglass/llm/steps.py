"""One step of the engine, operator by operator."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from warpglass import operators
from warpglass.llm.device import HOST, LAUNCHES, Device, Operator
from warpglass.llm.formats import Format
from warpglass.llm.layout import Layout
from warpglass.llm.memory import Shard, Weights
from warpglass.llm.model import Attention, Experts, Part, Recurrence, Speculation, ceil_div
from warpglass.operators import link_domain

Calls = tuple[int, Operator]

_WIDE = 2  # bytes of an activation
_LOGIT_PASSES = 3
_SCAN_KERNELS = 6  # the decays, the products within chunks, their inverse, new values, the states, and the output
_SCAN_PASSES, _CHUNK_TOKENS = 4, 64
_SPARSE_ROWS = 64  # A query's heads are all that share its entries, and a Tensor Core tile has this many rows.
_SCORE_BYTES = 4
# Tokens travel to their experts in the type in which they are multiplied.
_SENT: dict[str | None, float] = {"fp8": 1, "int8": 1, "fp4": 0.5625}


class Step(NamedTuple):
    """The work of one replica in one step. Fractions are allowed, for averages.

    Each of `decoding` sequences, of `context` tokens on average, gains a token, or more under speculation. `prompts`
    sequences take in `prompt_tokens` between them, each on top of `prompt_context` tokens that are cached already.
    Replicas that share their experts bring `peers` times this one's tokens in all; 0 says that all are as busy.
    """

    decoding: float = 0
    context: float = 0
    prompt_tokens: float = 0
    prompts: float = 1
    prompt_context: float = 0
    peers: float = 0

    def per_rank(self, ranks: int) -> Step:
        """The step of the fullest of `ranks` replicas that have this work between them, and wait for one another."""
        if ranks == 1:
            return self
        decoding, lanes = self.decoding and max(1, self.decoding / ranks), min(ranks, max(1, self.prompts))
        tokens = self.prompt_tokens / lanes
        peers = (self.decoding + self.prompt_tokens) / (decoding + tokens)
        return Step(decoding, self.context, tokens, self.prompts / lanes, self.prompt_context, peers)


@dataclass(frozen=True)
class Breakdown:
    """A step's operators, each with its number of calls. The host's own time is one of them."""

    calls: tuple[Calls, ...]

    @property
    def seconds(self) -> float:
        return sum(count * operator.seconds for count, operator in self.calls)

    @property
    def causes(self) -> dict[str, float]:
        """Seconds by what they are spent on."""
        causes: dict[str, float] = defaultdict(float)
        for count, operator in self.calls:
            causes[operator.bound] += count * operator.busy
            causes[LAUNCHES] += count * operator.fixed
        return dict(causes)


class _Piece(NamedTuple):
    """The operators that depend on a few of a step's figures, and their sums."""

    calls: tuple[Calls, ...]
    seconds: float
    kernels: int

    @classmethod
    def of(cls, calls: Iterable[Calls]) -> _Piece:
        kept = tuple(calls)
        seconds, kernels = 0.0, 0
        for count, operator in kept:
            seconds += count * (operator.busy + operator.fixed)
            kernels += count * operator.kernels
        return cls(kept, seconds, kernels)


def experts_touched(experts: Experts, tokens: float, evenness: float) -> float:
    """The expected number that `tokens` tokens visit, when their popularity has a gamma distribution of that shape."""
    chance = experts.active / experts.count
    if chance == 1 or tokens <= 1:
        return experts.active
    missed = (1 - (tokens - 1) * math.log1p(-chance) / evenness) ** -evenness
    return float(experts.count * (1 - (1 - chance) * missed))


class StepModel:
    """Sizes are rounded to within about 1%, so that the pieces of a step can be kept."""

    def __init__(
        self, weights: Weights, device: Device, layout: Layout, kv: Format, speculation: Speculation | None = None
    ) -> None:
        self._model, self._device, self._layout, self._weights = weights.model, device, layout, weights
        self._engine, self._queries = device.engine, 1 + (speculation.tokens if speculation else 0)
        self._draft = speculation and StepModel(weights.of_draft(speculation), device, layout, kv)
        self._parts = weights.sharded(layout)
        self._imbalance = layout.stage_share(weights.model) * layout.pipeline - 1
        self._mixers = weights.model.mixers
        self._tensor, self._kv = layout.tensor, kv
        self._dtype = "fp8" if kv.bits == 8 and kv.math == "fp8" and "fp8" in device.peaks else "bf16"
        self._layers = functools.cache(lambda *sizes: _Piece.of(self._layer_calls(*sizes)))
        self._head = functools.cache(lambda sequences: _Piece.of(self._head_calls(sequences)))
        self._decode = functools.cache(lambda *sizes: _Piece.of(self._decode_calls(*sizes)))
        self._prefill = functools.cache(lambda *sizes: _Piece.of(self._prefill_calls(*sizes)))

    def seconds(self, step: Step) -> float:
        """The total of `breakdown`."""
        part = self._micro_batch(step)
        busy, kernels = 0.0, 0
        for _, seconds, launched in self._pieces(part):
            busy += seconds
            kernels += launched
        return busy + sum(self._waits(part, busy, kernels))

    def breakdown(self, step: Step) -> Breakdown:
        part = self._micro_batch(step)
        calls, busy, kernels = _Piece.of(call for piece in self._pieces(part) for call in piece.calls)
        uneven, issuing, host = self._waits(part, busy, kernels)
        calls += (
            (1, Operator("uneven stages", LAUNCHES, uneven, 0, kernels=0)),
            (1, Operator("waiting for launches", LAUNCHES, issuing, 0, kernels=0)),
            (1, Operator("scheduling", HOST, host, 0, kernels=0)),
        )
        return Breakdown(tuple((count, operator) for count, operator in calls if count and operator.seconds))

    def _micro_batch(self, step: Step) -> Step:
        """The part whose way through all stages takes as long as the step.

        Decoding keeps a pipeline full with one micro-batch a stage. A prompt's chunks must fill and drain it.
        """
        if (stages := self._layout.pipeline) == 1:
            return step
        decoding, filled = step.decoding and max(1, step.decoding / stages), (2 * stages - 1) / stages**2
        return step._replace(
            decoding=decoding, prompt_tokens=step.prompt_tokens * filled, prompts=step.prompts * filled
        )

    def _pieces(self, step: Step) -> list[_Piece]:
        decoding, context, prompt_tokens, prompts, prompt_context, peers = step
        verified, ranks = decoding * self._queries, self._layout.ranks
        tokens = _rounded(verified + prompt_tokens)
        routed = tokens if ranks == 1 else _rounded(tokens * min(peers or ranks, ranks))
        pieces = [self._layers(tokens, routed), self._head(_rounded(verified + (prompts if prompt_tokens else 0)))]
        if decoding:
            pieces.append(self._decode(_rounded(decoding), _rounded(context), self._queries))
        if prompt_tokens:
            sizes = _rounded(prompt_tokens / prompts, 5), prompt_context and _rounded(prompt_context, 5)
            pieces.append(self._prefill(_rounded(16 * prompts, 5) / 16, *sizes))
        if self._draft:  # It takes in the prompts once, and then drafts token by token.
            again = self._draft._pieces(step._replace(prompt_tokens=0)) if decoding else []
            pieces += self._draft._pieces(step) + again * (self._queries - 2)
        return pieces

    def _waits(self, step: Step, busy: float, kernels: int) -> tuple[float, float, float]:
        issuing = kernels * self._engine.eager_us * 1e-6 / self._layout.pipeline if step.prompt_tokens else 0
        return busy * self._imbalance, max(0, issuing - busy), step.decoding * self._engine.sequence_us * 1e-6

    def _layer_calls(self, tokens: int, routed: int) -> Iterator[Calls]:
        """What depends on the number of tokens alone: this replica's, and those of all that share its experts."""
        model, device, layout = self._model, self._device, self._layout
        state, parts = tokens * model.hidden * _WIDE, sum(each.layers for each in self._parts)
        if self._engine.fuses:
            yield parts, device.stream("residual and norm", 4 * state)
        else:
            yield parts, device.stream("residual", 3 * state)
            yield parts, device.stream("norm", 2 * state)
        if model.norms > 1:
            yield (model.norms - 1) * parts, device.stream("further norms", 2 * state)
        if model.streams > 1:  # They are mixed into one, and the result is spread over them again.
            yield parts, device.stream("mix residual streams", 3 * model.streams * state, kernels=2)
        for part, count, shards, expert in self._parts:
            own = [*self._products(count, shards, tokens), *self._between_products(part, count, shards, tokens)]
            if isinstance(part, Experts):
                if self._engine.fuses:  # The shared expert runs on a second stream, beside the routed experts.
                    own[1:] = [(calls, operator._replace(fixed=0)) for calls, operator in own[1:]]
                own += self._experts(part, expert, count, tokens, routed)
            yield from own
        if layout.tensor > 1:
            yield parts, device.collective("all-reduce", "all_reduce", state, layout.tensor)
        if layout.pipeline > 1:
            crossing = min(layout.pipeline, ceil_div(layout.tensor * layout.pipeline, link_domain(device.spec))) - 1
            for count, near in ((layout.pipeline - 1 - crossing, 2), (crossing, 1)):
                yield count, device.collective("pipeline hand-over", "send", state / layout.tensor, 2, near)

    def _products(
        self, count: int, shards: Iterable[Shard], rows: float, groups: float | None = None
    ) -> Iterator[Calls]:
        device = self._device
        for each in shards:
            # Scales for each block of a row do not ride on the kernel before.
            if device.math_for(each.stored) not in (None, "bf16") and (each.block_scaled or not self._engine.fuses):
                yield count, device.stream("scale activations", rows * each.inputs * (_WIDE + 1))
            yield count, device.product(each, rows, groups)

    def _between_products(self, part: Part, count: int, shards: tuple[Shard, ...], tokens: int) -> Iterator[Calls]:
        stream, projected = self._device.stream, 2 * tokens * shards[0].outputs * _WIDE
        if isinstance(part, Attention):
            if part.head_norms:
                yield count, stream("query and key norms", projected)
            if part.norms_span_heads and self._tensor > 1:
                yield count, stream("query and key norms", projected)
                yield count, self._device.collective("all-reduce", "all_reduce", 8 * tokens, self._tensor)
            yield count, stream("rotate and cache", projected + tokens * part.entry(self._tensor))
        elif isinstance(part, Recurrence):
            yield count, stream("split and convolve", 2 * projected, kernels=2)
            yield count, stream("decays, gate and norm", 3 * tokens * shards[-1].inputs * _WIDE, kernels=2)
        elif inner := sum(each.outputs for each in shards if each.name.endswith(" up")):
            yield count, stream("activation", 1.5 * tokens * inner * _WIDE)

    def _experts(
        self, experts: Experts, shards: tuple[Shard, ...], layers: int, tokens: int, routed: int
    ) -> Iterator[Calls]:
        device, layout, engine, hidden = self._device, self._layout, self._engine, experts.expert[0].inputs
        touched = experts_touched(experts, routed, engine.routing_evenness)
        busiest = _busiest(touched, layout.expert, 1 - touched / experts.count)
        groups = min(ceil_div(experts.count, layout.expert), busiest)
        rows = groups * routed * experts.active / touched
        route = device.stream("route", 2 * tokens * experts.count * _WIDE, kernels=2)
        yield layers, route._replace(fixed=route.fixed + (0 if device.spec.tcgen05 else engine.routing_us * 1e-6))
        if device.spec.capability >= 90 and "inline_descriptors" not in device.assumed:
            yield layers, device.stream("rewrite descriptors", 0)
        yield from self._products(layers, shards, rows, groups)
        if not engine.fuses:  # A fused grouped product applies it as it stores.
            yield layers, device.stream("activation", 1.5 * rows * shards[0].outputs * _WIDE)
        yield layers, device.stream("gather and combine rows", (3 * rows + tokens) * hidden * _WIDE)
        if layout.ranks == 1:
            return
        gpus, sent = layout.tensor * layout.ranks, _SENT.get(device.math_for(shards[0].stored), _WIDE)
        if layout.expert_shards == 1:  # A token goes once to each GPU that has any of its experts.
            values = tokens / layout.tensor * gpus * (1 - (1 - 1 / gpus) ** experts.active) * hidden
            yield layers, device.collective("dispatch", "all_to_all", values * sent, gpus)
            yield layers, device.collective("combine", "all_to_all", values * _WIDE, gpus)
        else:
            yield layers, device.collective("gather tokens", "all_gather", routed * hidden * sent, gpus)
            yield layers, device.collective("scatter sums", "reduce_scatter", routed * hidden * _WIDE, gpus)

    def _decode_calls(self, sequences: int, context: int, queries: int) -> Iterator[Calls]:
        """Each sequence has several `queries` where drafted tokens are verified."""
        for part, count in self._mixers:
            if isinstance(part, Recurrence):  # It reads one state, and writes one for each query.
                size = sequences * part.state(self._tensor) * (1 + queries) / 2
                yield count, self._device.state("update state", size)
                continue
            work = self._attention(part, sequences, queries, part.attended(context))
            work = replace(work, causal=True) if queries > 1 else work
            if context > part.selected * part.stride > 0:  # Each query has chosen entries of its own.
                work = replace(work, batch=sequences * queries, queries=1)
            yield count, self._device.attention("decode attention", work)
            yield from ((count, each) for each in self._indexing(part, sequences, queries, context))

    def _prefill_calls(self, prompts: float, length: int, first: int) -> Iterator[Calls]:
        """Each of `prompts` takes in `length` tokens after `first` cached ones."""
        for part, count in self._mixers:
            if isinstance(part, Recurrence):
                values = prompts * length * ceil_div(part.heads * part.value_size + part.channels, self._tensor)
                size = 2 * values * _SCAN_PASSES + 2 * prompts * part.state(self._tensor)
                scan = self._device.stream("scan", size, _SCAN_KERNELS)
                serial = 1e-6 * self._device.engine.chunk_us * ceil_div(length, _CHUNK_TOKENS)
                yield count * bool(part.key_size), scan._replace(fixed=scan.fixed + serial)
                continue
            work = self._attention(part, prompts, length, first + length)
            if part.stride > 1 or first + length > part.selected or (part.window and part.stride):
                heads = max(work.heads, _SPARSE_ROWS) if part.latent else work.heads
                work = replace(work, heads=heads, keys=part.attended(first, length))
            elif part.expanded:
                work = replace(work, head_dim=part.expanded[0], value_dim=part.expanded[1], kv_heads=work.heads)
                work = replace(work, shared_kv=False, causal=True, window=part.window or None)
            else:
                work = replace(work, causal=True, window=part.window or None)
            yield count, self._device.attention("prefill attention", work, is_paged=work.causal)
            yield from ((count, each) for each in self._indexing(part, prompts, length, first + length / 2))

    def _attention(self, part: Attention, batch: float, queries: int, keys: float) -> operators.Attention:
        shape = (batch, ceil_div(part.heads, self._tensor), ceil_div(part.kv_heads, self._tensor), queries, keys)
        return operators.Attention(*shape, part.key_size, part.value_size, self._dtype, self._kv.bytes, part.latent)

    def _indexing(self, part: Attention, batch: float, queries: int, context: float) -> Iterator[Operator]:
        """Every GPU of a replica scores every entry. That is attention with no values."""
        device = self._device
        if part.stride > 1:
            yield device.stream("compress", 8 * batch * queries * part.key_size)
        if part.indexer:
            heads, size, pool = part.indexer
            entries = max(1, context / part.stride / pool)
            dtype = "fp8" if "fp8" in device.peaks else "bf16"
            scoring = operators.Attention(batch, heads, 1, queries, entries, size, 1, dtype, self._kv.bytes, True)
            yield device.stream("rotate and cache for the indexer", 4 * batch * queries * heads * size, kernels=3)
            yield device.attention("indexer", scoring, is_paged=False)
            yield device.stream("select entries", 2 * batch * queries * entries * _SCORE_BYTES)

    def _head_calls(self, sequences: int) -> Iterator[Calls]:
        model, tensor, device = self._model, self._tensor, self._device
        head = Shard("output head", ceil_div(model.vocabulary, tensor), model.hidden, self._weights.head)
        logits = sequences * model.vocabulary * _WIDE
        yield 1, device.product(head, sequences)
        if tensor > 1:
            yield 1, device.collective("gather logits", "all_gather", logits, tensor)
        yield 1, device.stream("sample", _LOGIT_PASSES * logits)


def _rounded(count: float, bits: int = 6) -> int:
    """To that many significant bits."""
    dropped = int(count).bit_length() - bits
    return round(count / (1 << dropped)) << dropped if dropped > 0 else round(count) or 1


def _busiest(count: float, gpus: int, free: float) -> float:
    """The most of `count` touched experts that one GPU has, as expected. `free` is the share that is untouched."""
    mean = count / gpus
    return min(count, max(1, mean + math.sqrt(2 * math.log(gpus) * mean * free * (1 - 1 / gpus))))
