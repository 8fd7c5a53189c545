"""A decoder as a list of layers made of parts: their weights, and what they keep of a sequence."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from warpglass.llm.formats import Format


def ceil_div(count: int, parts: int) -> int:
    return -(-count // parts)


class Matrix(NamedTuple):
    """A weight matrix. Those of one `name` in a part run as one product, if they have one format."""

    name: str
    modules: str
    """What checkpoints call it, with spaces between the spellings. Empty for one that is never quantised."""
    outputs: int
    inputs: int
    split: Literal["outputs", "inputs"] | None = None
    """The side that tensor parallelism cuts. Without one, every GPU has the whole matrix."""
    heads: int = 0
    """Where there are few, that side is cut only between them."""
    stored: Format | None = None
    """Its format in the checkpoint, if that is quantised."""

    @property
    def size(self) -> int:
        return self.outputs * self.inputs

    def sharded(self, tensor: int) -> tuple[int, int]:
        """The outputs and inputs of the largest shard."""
        if self.split is None or tensor == 1:
            return self.outputs, self.inputs
        side = self.outputs if self.split == "outputs" else self.inputs
        side = side // self.heads * ceil_div(self.heads, tensor) if self.heads else ceil_div(side, tensor)
        return (side, self.inputs) if self.split == "outputs" else (self.outputs, side)


@dataclass(frozen=True)
class Part:
    """It reads the normed residual stream and adds its result to it."""

    modules: str
    """What checkpoints call it, with spaces between the spellings."""
    matrices: tuple[Matrix, ...]

    @property
    def parameters(self) -> int:
        return sum(matrix.size for matrix in self.matrices)

    @property
    def active_parameters(self) -> int:
        return self.parameters


@dataclass(frozen=True)
class Mlp(Part):
    """Two products with an activation between them."""


@dataclass(frozen=True)
class Experts(Part):
    """A token visits `active` of `count` experts like `expert`. `matrices` are the router and any shared expert."""

    count: int
    active: int
    expert: tuple[Matrix, ...]

    @property
    def width(self) -> int:
        return self.expert[-1].inputs

    @property
    def parameters(self) -> int:
        return super().parameters + self.count * sum(matrix.size for matrix in self.expert)

    @property
    def active_parameters(self) -> int:
        return super().parameters + self.active * sum(matrix.size for matrix in self.expert)


class Indexer(NamedTuple):
    """It scores the far entries with `heads` small heads, and keeps a key of `size` values for each `pool` of them."""

    heads: int
    size: int
    pool: int = 1


@dataclass(frozen=True)
class Attention(Part):
    """Softmax attention over the last `window` tokens, and over one far entry for every `stride` tokens.

    Full attention has a stride of 1, a sliding layer none, and a compressed cache a longer one. Sparse attention reads
    only the `selected` far entries that its own `indexer` chose, or that of an earlier layer.
    """

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    latent: bool = False
    """Whether the values are a part of the keys, as in the absorbed form of multi-head latent attention."""
    expanded: tuple[int, int] | None = None
    """The sizes of the keys and values that a latent is expanded to for a prompt."""
    window: int = 0
    stride: int = 1
    selected: float = math.inf
    indexer: Indexer | None = None
    owns_cache: bool = True
    head_norms: bool = False
    norms_span_heads: bool = False
    """Whether those norms take in all heads at once, and so need a sum over the GPUs."""

    def entry(self, tensor: int) -> int:
        """Values of one cached token on one GPU. With more GPUs than KV heads, each head is kept on several."""
        return ceil_div(self.kv_heads, tensor) * (self.key_size + (0 if self.latent else self.value_size))

    def growing(self, tensor: int) -> float:
        """Values that each token adds for good."""
        kept = self.entry(tensor) + (self.indexer.size / self.indexer.pool if self.indexer else 0)
        return kept / self.stride if self.stride and self.owns_cache else 0

    def attended(self, first: float, length: float = 1) -> float:
        """The mean number of entries that `length` queries read, after `first` tokens."""
        near = _mean_span(first, length, self.window) if self.window else 0
        return near + (_mean_span(first, length, self.selected * self.stride) / self.stride if self.stride else 0)


@dataclass(frozen=True)
class Recurrence(Part):
    """A state of fixed size in place of a cache: linear attention, the delta rule, Mamba, or a convolution alone.

    Each of `heads` keeps `key_size` x `value_size` values, behind a convolution of `taps` over `channels`.
    """

    heads: int
    key_size: int
    value_size: int
    channels: int = 0
    taps: int = 1
    state_bytes: int = 4
    """Of one value of the state."""

    def state(self, tensor: int) -> int:
        """Bytes of one sequence on one GPU."""
        held = ceil_div(self.heads, tensor) * self.key_size * self.value_size * self.state_bytes
        return held + 2 * ceil_div(self.channels, tensor) * (self.taps - 1)


def _mean_span(first: float, length: float, span: float) -> float:
    """How far back the `length` tokens after `first` look on average, when none looks further than `span`."""
    within = max(0, min(length, span - first))
    return (within * (first + (within + 1) / 2) + (length - within) * min(span, first + length)) / length


Layer = tuple[Part, ...]


@dataclass(frozen=True)
class Quantisation:
    """What a checkpoint says of itself. Each matrix has its own format, and `weights` is that of most of them."""

    weights: Format | None = None
    kv: Format | None = None
    head: Format | None = None
    block: int = 1
    """A GPU's shard of a quantised matrix must be a multiple of this."""
    unknown: str | None = None
    """A method whose format is not known."""


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    family: str
    hidden: int
    vocabulary: int
    stack: tuple[Layer, ...]
    tied: bool = False
    norms: int = 1
    """Of the hidden state, for each part."""
    streams: int = 1
    """Of the residual. Hyper-connections mix several around each part."""
    trained_context: int | None = None
    multi_token_layers: int = 0
    """Of its multi-token head, which only speculative decoding uses."""
    idle_parameters: int = 0
    """Those that take memory and multiply no text: encoders of images and sound, and further embeddings."""
    quantisation: Quantisation = Quantisation()

    @property
    def layers(self) -> int:
        return len(self.stack)

    @cached_property
    def parts(self) -> tuple[tuple[Part, int], ...]:
        """Each distinct part, with its number. Like layers are one object, which spares hashing them all."""
        layers, counts = {id(layer): layer for layer in self.stack}, Counter[Part]()
        for key, count in Counter(map(id, self.stack)).items():
            for part in layers[key]:
                counts[part] += count
        return tuple(counts.most_common())

    @cached_property
    def mixers(self) -> list[tuple[Attention | Recurrence, int]]:
        """Those of `parts` that mix tokens."""
        return [(part, count) for part, count in self.parts if isinstance(part, Attention | Recurrence)]

    @cached_property
    def experts(self) -> Experts | None:
        """The commonest kind."""
        return next((part for part, _ in self.parts if isinstance(part, Experts)), None)

    @property
    def parameters(self) -> int:
        """Without biases, which are under 0.1%, and without the layers that only speculative decoding uses."""
        tables = self.vocabulary * self.hidden * (1 if self.tied else 2)
        in_layers = sum(count * (part.parameters + self.norms * self.hidden) for part, count in self.parts)
        return in_layers + self.hidden + tables + self.idle_parameters

    @property
    def active_parameters(self) -> int:
        """Those that multiply each token: the output head counts, the embedding table does not."""
        in_layers = sum(count * (part.active_parameters + self.norms * self.hidden) for part, count in self.parts)
        return in_layers + self.hidden + self.vocabulary * self.hidden


@dataclass(frozen=True)
class Speculation:
    """Each of `tokens` drafted ones is accepted with the chance `acceptance`, if all before it were."""

    tokens: int
    acceptance: float
    draft: Model
    is_head: bool
    """Whether the draft is a layer on top of the model, whose tables it uses, or a model of its own."""

    @property
    def gain(self) -> float:
        """The tokens that a sequence gains in a step, on average."""
        return sum(self.acceptance**drafted for drafted in range(self.tokens + 1))
