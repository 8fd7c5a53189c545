"""What one GPU holds: its shards of the weights, each in its format, and the plan of all its memory."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from warpglass.hardware.spec import GpuSpec
from warpglass.llm.engines import Engine
from warpglass.llm.formats import BF16, FORMATS, Format
from warpglass.llm.layout import Layout
from warpglass.llm.model import Attention, Experts, Matrix, Model, Part, Recurrence, Speculation, ceil_div

GIB = 1 << 30

_HIDDEN_COPIES = 4  # the residual, a norm's output, and attention's input and output
_LOGIT_BYTES = 4
_ENDLESS = 1 << 44


class Shard(NamedTuple):
    """One GPU's part of the matrices that run as one product."""

    name: str
    outputs: int
    inputs: int
    stored: Format
    block_scaled: bool = False

    @property
    def bytes(self) -> float:
        return self.outputs * self.inputs * self.stored.bytes


class PartShards(NamedTuple):
    """One GPU's share of a part that `layers` layers have: its own matrices, and those of one of its experts."""

    part: Part
    layers: int
    own: tuple[Shard, ...]
    expert: tuple[Shard, ...]


@dataclass(frozen=True)
class Weights:
    """A model with the format that was requested. `gguf` is whether its engine reads GGUF files."""

    model: Model
    requested: Format
    gguf: bool
    _sharded: dict[tuple[int, int], list[PartShards]] = field(init=False, default_factory=dict, compare=False)

    @property
    def _wide(self) -> Format:
        return FORMATS["q8_0"] if self.gguf and self.requested.bits < 16 else BF16

    @cached_property
    def fp8_block(self) -> int:
        """The side of a block of FP8 weights with one scale, or 1 for a scale a tensor or a row.

        Without a checkpoint in FP8 to say, it is as they are published: mixtures of experts have blocks.
        """
        own = self.model.quantisation
        return own.block if own.weights == FORMATS["fp8"] or own.block > 1 else 128 if self.model.experts else 1

    @property
    def embeddings(self) -> Format:
        return self.requested if self.requested.is_gguf else self._wide

    @property
    def head(self) -> Format:
        own = self.model.quantisation
        return (own.head if self.requested == own.weights else None) or self.embeddings.of_module("lm_head")

    def of(self, part: Part, matrix: Matrix) -> Format:
        """A checkpoint of as many bits says which modules are spared. Else they are as in published checkpoints."""
        requested, own = self.requested, self.model.quantisation.weights
        if not matrix.modules:
            return BF16
        if requested.is_gguf:
            return requested.of_module(matrix.modules.split()[0].rpartition(".")[2])
        if own and matrix.stored and own.bits == requested.bits:
            return requested if matrix.stored == own else self._wide if matrix.stored == BF16 else matrix.stored
        is_meant_for_experts = requested.name in ("mxfp4", "nvfp4") and self.model.experts
        return self._wide if is_meant_for_experts and isinstance(part, Attention | Recurrence) else requested

    def of_draft(self, speculation: Speculation) -> Weights:
        requested = self.requested if speculation.is_head else speculation.draft.quantisation.weights or BF16
        return replace(self, model=speculation.draft, requested=requested)

    def _shards(self, part: Part, matrices: Iterable[Matrix], tensor: int) -> tuple[Shard, ...]:
        outputs: dict[tuple[str, int, Format], int] = {}
        for matrix in matrices:
            rows, inputs = matrix.sharded(tensor)
            key = (matrix.name, inputs, self.of(part, matrix))
            outputs[key] = outputs.get(key, 0) + rows
        return tuple(
            Shard(name, rows, inputs, stored, stored.name == "fp8" and self.fp8_block > 1)
            for (name, inputs, stored), rows in outputs.items()
        )

    def sharded(self, layout: Layout) -> list[PartShards]:
        tensor, cuts = degrees = layout.tensor, layout.expert_shards
        if degrees not in self._sharded:
            self._sharded[degrees] = [
                PartShards(part, count, self._shards(part, part.matrices, tensor), self._shards(part, routed, cuts))
                for part, count in self.model.parts
                for routed in [part.expert if isinstance(part, Experts) else ()]
            ]
        return self._sharded[degrees]

    def layer_bytes(self, layout: Layout) -> float:
        """Of all layers, on a GPU of a pipeline of one stage."""
        total = 0.0
        for part, count, own, expert in self.sharded(layout):
            size = sum(each.bytes for each in own) + self.model.norms * self.model.hidden * BF16.bytes
            if isinstance(part, Experts):
                size += ceil_div(part.count, layout.expert) * sum(each.bytes for each in expert)
            total += count * size
        return total

    def bytes(self, layout: Layout) -> int:
        """On the fullest GPU."""
        model = self.model
        table = ceil_div(model.vocabulary, layout.tensor) * model.hidden
        tables = table * (self.head.bytes + (0 if model.tied or layout.pipeline > 1 else self.embeddings.bytes))
        idle = model.idle_parameters * BF16.bytes / layout.tensor
        return round(self.layer_bytes(layout) * layout.stage_share(model) + tables + idle)


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes on the fullest GPU. They add up to `total`; `kv` is what remains, and is negative if nothing does.

    A sequence takes `state_bytes` whatever its length. Each of its tokens takes `growing_bytes` for good, and the
    bytes of each of `windows` for as long as it is within that window.
    """

    total: int
    weights: int
    activations: int
    reserves: dict[str, int]
    growing_bytes: float
    windows: dict[int, float]
    state_bytes: float
    page_tokens: int
    trained_context: int | None

    @property
    def kv(self) -> int:
        return self.total - self.weights - self.activations - sum(self.reserves.values())

    def sequence_bytes(self, tokens: float) -> float:
        """In whole pages."""
        paged = -(-tokens // self.page_tokens) * self.page_tokens
        size = self.state_bytes + paged * self.growing_bytes
        for window, windowed_bytes in self.windows.items():
            size += min(paged, window + self.page_tokens - 1) * windowed_bytes
        return size

    def largest_batch(self, tokens: float) -> int:
        """How many sequences of that length one replica holds."""
        return max(0, int(self.kv // max(1, self.sequence_bytes(tokens))))

    def longest_context(self, batch: float = 1) -> int | None:
        """For each of `batch` sequences, within the model's own limit. None if any length fits."""
        lengths = range(1, (self.trained_context or _ENDLESS) + 1)
        longest = bisect.bisect_right(lengths, self.kv / batch, key=self.sequence_bytes)
        return None if longest == _ENDLESS else longest


def plan_memory(
    weights: Weights,
    spec: GpuSpec,
    layout: Layout,
    kv: Format,
    engine: Engine,
    others: dict[str, int],
    speculation: Speculation | None,
) -> MemoryPlan:
    """`others` are further takers of the memory, by name."""
    model, unified = weights.model, spec.unified
    total = max(unified.installed_bytes or 0, spec.memory_bytes)
    reserves = {
        "firmware and kernel": total - spec.memory_bytes,
        "display": unified.display_bytes or 0,
        "operating system": unified.system_bytes or 0,
        **others,
    }
    stored, activations, parts = weights.bytes(layout), _activation_bytes(weights, layout, engine), model.parts
    if speculation:
        draft, parts = weights.of_draft(speculation), parts + speculation.draft.parts
        stored += round(draft.layer_bytes(layout)) if speculation.is_head else draft.bytes(layout)
    available = total - sum(reserves.values())
    if engine.fraction_of_rest:
        left_alone = (available - stored - activations - engine.runtime_bytes) * (1 - engine.memory_fraction)
    else:  # Others first use up what the engine would leave alone anyway.
        left_alone = available - spec.memory_bytes * engine.memory_fraction
    reserves |= {"runtime": engine.runtime_bytes, "left alone": max(0, round(left_alone))}
    growing, state, windows = 0.0, 0.0, defaultdict[int, float](float)
    for part, count in parts:
        layers = count * layout.stage_share(model)
        if isinstance(part, Recurrence):  # A rejected draft needs the state from before it.
            state += layers * part.state(layout.tensor) * (1 + (speculation.tokens if speculation else 0))
        elif isinstance(part, Attention):
            growing += layers * part.growing(layout.tensor) * kv.bytes
            if part.window and part.owns_cache:
                windows[part.window] += layers * part.entry(layout.tensor) * kv.bytes
    return MemoryPlan(
        total=total,
        weights=stored,
        activations=activations,
        reserves={name: size for name, size in reserves.items() if size},
        growing_bytes=growing,
        windows=dict(windows),
        state_bytes=state,
        page_tokens=engine.page_tokens,
        trained_context=model.trained_context,
    )


def _activation_bytes(weights: Weights, layout: Layout, engine: Engine) -> int:
    """Of the widest part in the largest step, and the logits."""
    model, inner = weights.model, 0
    for part, _ in model.parts:
        own = sum(matrix.sharded(layout.tensor)[0] for matrix in part.matrices)
        if isinstance(part, Experts):
            own += part.active * (ceil_div(len(part.expert) * part.width, layout.tensor) + part.expert[0].inputs)
        inner = max(inner, own)
    logits = min(engine.most_running, 1024) * model.vocabulary * _LOGIT_BYTES
    return round(engine.step_tokens * ((_HIDDEN_COPIES + model.streams) * model.hidden + inner) * BF16.bytes + logits)


def gibibytes(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if abs(size) >= GIB else f"{size / (1 << 20):,.0f} MiB"
