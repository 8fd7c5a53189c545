"""From a config's keys to the parts of each layer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from warpglass.errors import Error
from warpglass.llm.config import Family, Keys
from warpglass.llm.model import Attention, Experts, Indexer, Layer, Matrix, Mlp, Part, Recurrence, ceil_div

T = TypeVar("T")

_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "*"), "full"),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), "sliding"),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse"), "indexed"),
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), "compressed"),
    **dict.fromkeys(("linear_attention", "mamba", "M"), "recurrent"),
    "conv": "conv",
    "hybrid": "hybrid",
    "moe": "moe",
    "E": "moe",
    "mlp": "mlp",
    "-": "mlp",
}
_GATED = {"silu": True, "swish": True, "swiglu": True, "swigluoai": True, "geglu": True, "situ": True}
_GATED |= {"relu2": False, "relu": False, "xielu": False}
# The first spelling that a checkpoint mentions counts, or else the last.
_ATTENTION, _MLP = "self_attn attn mixer self_attn", "ffn feed_forward mixer shared_mlp mlp"
_EXPERTS, _SHARED = "block_sparse_moe moe ffn feed_forward mixer mlp", "shared_experts shared_expert share_expert"
_RECURRENT_KEYS = ("linear_num_value_heads", "linear_num_heads", "ssm_state_size", "mamba_num_heads")
# A compressed layer that keeps an entry for so few tokens overlaps their groups, and has an indexer.
_INDEXED_STRIDE = 4


class Kind(NamedTuple):
    """What tells one layer from another, where both have the same keys."""

    mixer: str | None
    """How it mixes tokens: a value of `_KINDS`, or `linear` for a plain matrix in the place of attention."""
    feed_forward: str | None
    """`mlp`, `moe` or `linear`."""
    stride: int = 0
    owns_cache: bool = True
    owns_indexer: bool = True


class LayerBuilder:
    """`labels` has the keys as the file spells them, for messages."""

    def __init__(self, keys: Keys, family: Family, labels: Mapping[str, str], prefix: str) -> None:
        self.keys, self._family, self._labels, self._prefix = keys, family, labels, prefix
        self._hidden, self._layers = keys.hidden_size, range(keys.num_hidden_layers)

    def kinds(self) -> list[Kind]:
        keys, mixers, sparse = self.keys, self._mixers(), self._sparse()
        mixers = ["indexed" if mixer == "full" and keys.index_topk else mixer for mixer in mixers]
        is_single = keys.hybrid_override_pattern or {"moe", "mlp"} & set(mixers)
        if keys.compress_ratios:
            strides = self._each("compress_ratios", keys.compress_ratios)
        else:
            rates = keys.compress_rates or {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
            strides = [rates.get(name, 0) for name in keys.layer_types or [""] * len(mixers)]
        first_shared = len(mixers) - keys.num_kv_shared_layers
        return [
            Kind(None, mixer)
            if mixer in ("moe", "mlp")
            else Kind(mixer, None if is_single else "moe" if routed else "mlp", stride, layer < first_shared, indexes)
            for layer, mixer, routed, stride, indexes in zip(
                self._layers, mixers, sparse, strides, self._indexing(), strict=False
            )
        ]

    def layer(self, kind: Kind) -> Layer:
        if (streams := self.keys.hc_mult) == 1:
            return tuple(self._parts(kind))
        outputs = 2 * self.keys.hc_lowrank + streams if self.keys.hc_lowrank else streams * (2 + streams)
        mixing = Matrix("hyper-connections", "", outputs, streams * self._hidden)
        return tuple(replace(p, matrices=(p.matrices[0], mixing, *p.matrices[1:])) for p in self._parts(kind))

    def _label(self, key: str) -> str:
        return repr(self._prefix + self._labels.get(key, key))

    def _need(self, key: str) -> int:
        if not (value := getattr(self.keys, key)):
            raise Error(f"{self._label(key)} is missing or 0, and this architecture needs it")
        return int(value)

    def _each(self, key: str, listed: Sequence[T]) -> Sequence[T]:
        """A list may go on for the layers of the multi-token head."""
        if len(listed) < len(self._layers):
            raise Error(f"{self._label(key)} lists {len(listed)} layers, but the model has {len(self._layers)}")
        return listed[: len(self._layers)]

    def _mixers(self) -> list[str]:
        keys, layers = self.keys, self._layers
        for key in ("layer_types", "hybrid_override_pattern"):
            if named := getattr(keys, key):
                if (unknown := next((name for name in named if name not in _KINDS), None)) is not None:
                    raise Error(f"{self._label(key)} has {unknown[:40]!r}, a kind of layer that is not known")
                return [_KINDS[name] for name in self._each(key, named)]
        for key, kinds in (
            ("hybrid_layer_pattern", ("full", "sliding")),
            ("compress_ratios", ("compressed", "compressed")),
            ("sparse_attention_freq", ("full", "indexed")),
        ):
            if flags := getattr(keys, key):
                return [kinds[bool(flag)] for flag in self._each(key, flags)]
        attending: Sequence[int]
        if keys.kda_layers:  # They count from 1.
            attending = [layer for layer in layers if layer + 1 not in keys.kda_layers]
        elif keys.attn_layer_indices is not None:
            attending = keys.attn_layer_indices
        elif period := keys.attn_layer_period or keys.full_attention_interval:
            attending = layers[keys.attn_layer_offset if keys.attn_layer_period else period - 1 :: period]
        elif self._family.every_layer:
            return [_KINDS[self._family.every_layer] for _ in layers]
        elif stray := next((key for key in _RECURRENT_KEYS if getattr(keys, key)), None):
            raise Error(f"{self._label(stray)} is set, but no key such as 'layer_types' says in which layers")
        else:
            return ["sliding" if self._slides(layer) else "full" for layer in layers]
        return ["full" if layer in attending else "recurrent" for layer in layers]

    def _slides(self, layer: int) -> bool:
        keys, rule, pattern = self.keys, self._family.windows, self.keys.sliding_window_pattern
        if rule == "never" or not (keys.sliding_window and keys.use_sliding_window):
            return False
        if keys.no_rope_layers:
            return self._each("no_rope_layers", keys.no_rope_layers)[layer]
        if rule == "alternate lower":
            return layer % 2 == 0 and layer < keys.max_window_layers
        if rule == "upper" or (keys.max_window_layers and self._family.gated is None):
            return layer >= keys.max_window_layers
        if isinstance(pattern, str) and pattern and not pattern.isdecimal():
            return pattern[layer % len(pattern)] == "L"
        return not int(pattern or 0) or (layer + 1) % int(pattern) > 0

    def _sparse(self) -> Sequence[bool]:
        keys, layers, often = self.keys, self._layers, self.keys.moe_layer_freq
        if keys.num_experts <= 1 or keys.enable_moe_block is False:
            return [False for _ in layers]
        if keys.mlp_layer_types:
            return [name != "dense" for name in self._each("mlp_layer_types", keys.mlp_layer_types)]
        if isinstance(often, list):
            return self._each("moe_layer_freq", often)
        if (listed := keys.moe_layers) is not None:
            numbers = listed.replace(" ", "").split(",") if isinstance(listed, str) else list(map(str, listed))
            return [str(layer) in numbers for layer in layers]
        routed = range(keys.first_k_dense_replace, keys.moe_layer_end_index % len(layers) + 1)
        dense, step = keys.mlp_only_layers, keys.decoder_sparse_step
        return [i in routed and i not in dense and i % often == 0 and (i + 1) % step == 0 for i in layers]

    def _indexing(self) -> list[bool]:
        """Whether each layer runs an indexer of its own, or takes the choice of the last that did."""
        keys = self.keys
        if listed := keys.indexer_types or keys.index_topk_pattern:
            return [name in ("full", "F") for name in self._each("indexer_types", listed)]
        period = keys.index_topk_freq or 1
        return [max(layer - keys.index_skip_topk_offset + 1, 0) % period == 0 for layer in self._layers]

    def _parts(self, kind: Kind) -> Iterator[Part]:
        keys, hidden = self.keys, self._hidden
        stand_in = (Matrix("linear", "linear_attn linear_mlp", hidden, hidden, "inputs"),)
        if kind.mixer in ("recurrent", "hybrid", "conv"):
            yield self._recurrence(kind.mixer)
        if kind.mixer in ("full", "sliding", "indexed", "compressed", "hybrid"):
            build = self._compressed if keys.o_lora_rank else self._latent if keys.kv_lora_rank else self._grouped
            yield build(kind)
        if kind.mixer == "linear":
            yield Mlp(modules=_ATTENTION, matrices=stand_in)
        if kind.feed_forward == "linear":
            yield Mlp(modules=_MLP, matrices=stand_in)
        if kind.feed_forward == "mlp" or (kind.feed_forward == "moe" and keys.enable_moe_block):
            # A hybrid of Granite's that has no experts keeps only its shared one.
            alone = 0 if keys.num_experts or not self._family.every_layer else keys.shared_intermediate_size
            width = keys.dense_intermediate_size or alone or self._need("intermediate_size")
            matrices = self._mlp("MLP", "", hidden, width * (1 + (keys.use_double_wide_mlp and not kind.owns_cache)))
            if extra := keys.hidden_size_per_layer_input:
                matrices += (Matrix("layer input", "", extra, 2 * hidden), Matrix("layer output", "", hidden, extra))
            yield Mlp(modules=_MLP, matrices=matrices)
        if kind.feed_forward == "moe":
            yield self._experts()

    def _mlp(self, name: str, holders: str, hidden: int, width: int) -> tuple[Matrix, ...]:
        def modules(*leaves: str) -> str:
            return " ".join(holder + leaf for holder in holders.split() or [""] for leaf in leaves)

        gated = self._family.gated
        if gated is None and (gated := _GATED.get(self.keys.hidden_act)) is None:
            act = self.keys.hidden_act[:40]
            raise Error(f"{self._label('hidden_act')} is {act!r}, which does not tell whether the MLP has a gate")
        gate = Matrix(f"{name} up", modules("gate_proj", "gate_up_proj", "w1"), width, hidden, "outputs")
        up = gate._replace(modules=modules("up_proj", "gate_up_proj", "w3", "fc1"))
        return *[gate] * gated, up, Matrix(f"{name} down", modules("down_proj", "w2", "fc2"), hidden, width, "inputs")

    def _experts(self) -> Experts:
        keys, hidden, latent = self.keys, self._hidden, self.keys.moe_latent_size
        count, active = self._need("num_experts"), self._need("num_experts_per_tok")
        if active > count:
            raise Error(f"{self._label('num_experts_per_tok')} is {active}, but there are only {count} experts")
        width = keys.moe_intermediate_size or self._need("intermediate_size")
        matrices: tuple[Matrix, ...] = (Matrix("router", "", count, hidden),)
        if shared := keys.shared_intermediate_size or keys.n_shared_experts * width:
            matrices += self._mlp("shared expert", _SHARED.replace(" ", ". ") + ".", hidden, shared)
        if latent:
            matrices += (Matrix("to latent", "fc1_latent_proj routed_expert_down_proj", latent, hidden),)
            matrices += (Matrix("from latent", "fc2_latent_proj routed_expert_up_proj", hidden, latent),)
        expert = self._mlp("experts", "experts.0. experts.", latent or hidden, width)
        modules = "moe" if keys.enable_moe_block else _EXPERTS
        return Experts(modules=modules, matrices=matrices, count=count, active=active, expert=expert)

    def _around(self, heads: int, value_size: int) -> tuple[Matrix, ...]:
        """The output's gate and projection."""
        keys, values = self.keys, heads * value_size
        output = Matrix("attention output", "o_proj out_proj dense", self._hidden, values, "inputs")
        if keys.attn_output_gate:
            return Matrix("QKV", "g_proj q_proj qkv_proj", values, self._hidden, "outputs"), output
        return *[Matrix("head gate", "", heads, self._hidden, "outputs")] * keys.use_head_wise_attn_gate, output

    def _reach(self, kind: Kind) -> dict[str, Any]:
        slides = kind.mixer == "sliding" and self.keys.sliding_window
        return {"window": self.keys.sliding_window, "stride": 0} if slides else {}

    def _sparsity(self, kind: Kind, query_inputs: int) -> tuple[tuple[Matrix, ...], dict[str, Any]]:
        """An indexer's matrices, and the fields that make attention sparse."""
        keys = self.keys
        selected = keys.index_topk or self._need("index_topk_blocks") * keys.index_block_size
        if not kind.owns_indexer:
            return (), {"selected": selected}
        indexer = Indexer(self._need("index_n_heads"), self._need("index_head_dim"), keys.index_kpool)
        queries = Matrix("indexer query", "indexer.wq_b indexer.q_proj", indexer.heads * indexer.size, query_inputs)
        key = Matrix("indexer key", "indexer.wk", indexer.size * max(1, kind.stride) + indexer.heads, self._hidden)
        return (queries, key), {"selected": selected, "indexer": indexer}

    def _grouped(self, kind: Kind) -> Attention:
        keys, hidden, slides = self.keys, self._hidden, kind.mixer == "sliding"
        heads = (slides and keys.swa_num_attention_heads) or self._need("num_attention_heads")
        one_matrix = keys.attention_k_eq_v and not slides
        own_heads = keys.swa_num_key_value_heads if slides else one_matrix and keys.num_global_key_value_heads
        kv_heads = own_heads or keys.num_key_value_heads or heads
        if heads % kv_heads:
            raise Error(f"{self._label('num_key_value_heads')} is {kv_heads}, which does not divide the {heads} heads")
        size = (keys.swa_head_dim if slides else keys.global_head_dim) or keys.head_dim
        if not size and hidden % heads:
            raise Error(f"{self._label('head_dim')} is missing, and {heads} heads do not divide a size of {hidden}")
        size = size or hidden // heads
        value_size = (slides and keys.swa_v_head_dim) or keys.v_head_dim or size
        key = Matrix("QKV", "k_proj qkv_proj", kv_heads * size, hidden, "outputs", kv_heads)
        value = key._replace(modules="v_proj qkv_proj", outputs=kv_heads * value_size)
        matrices: tuple[Matrix, ...] = (Matrix("QKV", "q_proj qkv_proj", heads * size, hidden, "outputs"),)
        matrices += () if not kind.owns_cache else (key,) if one_matrix else (key, value)
        indexing, traits = self._sparsity(kind, hidden) if kind.mixer == "indexed" else ((), {})
        spans = keys.use_qk_norm and keys.qk_norm_type == "per_layer"
        traits |= {"owns_cache": kind.owns_cache, "head_norms": keys.use_qk_norm, "norms_span_heads": spans}
        matrices += (*indexing, *self._around(heads, value_size))
        return Attention(_ATTENTION, matrices, heads, kv_heads, size, value_size, **traits, **self._reach(kind))

    def _latent(self, kind: Kind) -> Attention:
        keys, hidden, rank, rotary = self.keys, self._hidden, self.keys.kv_lora_rank, self.keys.qk_rope_head_dim
        heads, plain, value = map(self._need, ("num_attention_heads", "qk_nope_head_dim", "v_head_dim"))
        query_inputs = keys.q_lora_rank or hidden
        indexing, traits = self._sparsity(kind, query_inputs) if kind.mixer == "indexed" else ((), {})
        matrices = (
            *[Matrix("latent down", "q_a_proj fused_qkv_a_proj", keys.q_lora_rank, hidden)] * bool(keys.q_lora_rank),
            Matrix("latent down", "kv_a_proj_with_mqa fused_qkv_a_proj", rank + rotary, hidden),
            Matrix("query up", "q_b_proj q_proj", heads * (plain + rotary), query_inputs, "outputs"),
            Matrix("key up", "kv_b_proj", heads * plain, rank, "outputs"),
            Matrix("value up", "kv_b_proj", heads * value, rank, "outputs"),
        )
        traits |= self._reach(kind) | {"latent": True, "expanded": (plain + rotary, value), "head_norms": True}
        whole = (*matrices, *indexing, *self._around(heads, value))
        return Attention(_ATTENTION, whole, heads, 1, rank + rotary, rank, **traits)

    def _compressed(self, kind: Kind) -> Attention:
        """One shared head over a short window and over entries that each sum up `stride` tokens."""
        keys, hidden, is_indexed = self.keys, self._hidden, 0 < kind.stride <= _INDEXED_STRIDE
        heads, size, rank, window = map(
            self._need, ("num_attention_heads", "head_dim", "q_lora_rank", "sliding_window")
        )
        indexing, traits = self._sparsity(kind, rank) if is_indexed else ((), {})
        compressor = Matrix("compressor", "", 2 * size * (1 + is_indexed), hidden)
        inner = keys.o_groups * keys.o_lora_rank
        matrices = (
            Matrix("latent down", "wq_a wkv q_a_proj", rank + size, hidden),
            Matrix("query up", "wq_b q_b_proj", heads * size, rank, "outputs"),
            *[compressor] * bool(kind.stride),
            Matrix("output down", "wo_a o_a_proj", inner, ceil_div(heads * size, keys.o_groups), "outputs"),
            Matrix("attention output", "wo_b o_b_proj", hidden, inner, "inputs"),
        )
        traits |= {"latent": True, "window": window, "stride": kind.stride, "head_norms": True}
        return Attention(_ATTENTION, (*matrices, *indexing), heads, 1, size, size, **traits)

    def _recurrence(self, mixer: str) -> Recurrence:
        keys, hidden = self.keys, self._hidden

        def projected(modules: str, outputs: int, name: str = "state input") -> Matrix:
            return Matrix(name, modules, outputs, hidden, "outputs")

        matrices: tuple[Matrix, ...]
        if mixer == "conv":
            modules, heads, key_size, value_size, channels = "conv", hidden, 0, 1, hidden
            matrices = (projected("in_proj", 3 * hidden),)
        elif keys.linear_num_value_heads:  # the gated delta rule
            modules, heads = "linear_attn", keys.linear_num_value_heads
            key_size, value_size = self._need("linear_key_head_dim"), self._need("linear_value_head_dim")
            channels = 2 * self._need("linear_num_key_heads") * key_size + heads * value_size
            inputs = projected("in_proj_qkvz in_proj_qkv in_proj_z", channels + heads * value_size)
            matrices = (inputs, projected("", 2 * heads, "state gates"))
        elif keys.linear_num_heads:  # the delta rule with a decay for each channel
            modules, heads, key_size = "self_attn", keys.linear_num_heads, self._need("linear_head_dim")
            value_size, channels, low_rank = key_size, 3 * heads * key_size, 2 - keys.use_full_rank_gate
            inputs = projected("q_proj qkv_proj", channels + keys.use_full_rank_gate * heads * key_size)
            decays = Matrix("state decays", "", low_rank * heads * key_size, key_size, "outputs")
            matrices = (inputs, Matrix("state gates", "", low_rank * key_size + heads, hidden), decays)
        elif not keys.ssm_state_size:
            raise Error(f"{self._label('layer_types')} has linear_attention layers, but no key gives their sizes")
        elif keys.mamba_num_heads:  # Mamba-2
            modules, heads, key_size = "mixer mamba", keys.mamba_num_heads, keys.ssm_state_size
            stated = keys.mamba_head_dim if isinstance(keys.mamba_head_dim, int) else 0
            value_size = stated or (keys.mamba_d_ssm or keys.expand * hidden) // heads
            channels = heads * value_size + 2 * keys.n_groups * key_size
            matrices = (projected("in_proj", channels + heads * value_size + heads),)
        else:  # Mamba, whose every channel is a head
            modules, heads, key_size, value_size = "mixer mamba", keys.expand * hidden, keys.ssm_state_size, 1
            channels, rank = heads, math.ceil(hidden / 16) if keys.mamba_dt_rank == "auto" else keys.mamba_dt_rank
            selection = Matrix("state gates", "x_proj", rank + 2 * key_size, heads, "inputs")
            matrices = (projected("in_proj", 2 * heads), selection, Matrix("state decays", "", heads, rank, "outputs"))
        output = Matrix("state output", "out_proj o_proj", hidden, heads * value_size, "inputs")
        state_bytes = 2 if "16" in keys.mamba_ssm_dtype else 4
        matrices += (output,)
        return Recurrence(modules, matrices, heads, key_size, value_size, channels, keys.conv_kernel, state_bytes)
