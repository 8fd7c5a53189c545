"""What a config.json says: the keys that bear on cost under all their spellings, and each `model_type`'s defaults."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

import msgspec

from warpglass.errors import Error

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
Heads = Annotated[int, msgspec.Meta(ge=1, le=1 << 14)]
Tokens = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
Factor = Annotated[float, msgspec.Meta(gt=0, le=1 << 20)]
Table = dict[str, Any]


class Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None
    factor: Factor | None = None
    original_max_position_embeddings: Tokens | None = None


class Keys(msgspec.Struct, kw_only=True):
    """Each has its other spellings beside it. A null is an absent key, and 0 a feature that is off."""

    hidden_size: Annotated[Size, "d_model n_embd"]
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096), "n_layer n_layers num_layers"]
    vocab_size: Annotated[Size, "padded_vocab_size"]
    tie_word_embeddings: Annotated[bool, "tie_embedding"] = False
    max_position_embeddings: Annotated[Tokens, "model_max_length n_positions max_seq_len seq_length"] = 0
    rope_scaling: Annotated[Rope | None, "rope_parameters"] = None
    num_nextn_predict_layers: Annotated[Count, "num_mtp_layers mtp_num_hidden_layers mtp_transformer_layers"] = 0
    hc_mult: Annotated[Size, "hc_count"] = 1
    hc_lowrank: Count = 0
    ple_layer_ids: list[Count] = []
    ple_embed_dim: Count = 0
    ngram_vocab_size_base: Tokens = 0
    hidden_size_per_layer_input: Count = 0
    vocab_size_per_layer_input: Count = 0
    # Which layer is of which kind. The first of these that is there decides.
    layer_types: Annotated[list[str] | None, "layers_block_type"] = None
    hybrid_override_pattern: str | None = None
    hybrid_layer_pattern: list[bool] | None = None
    compress_ratios: list[Count] | None = None
    kda_layers: Annotated[list[Size] | None, "linear_attn_config.kda_layers"] = None
    attn_layer_indices: Annotated[list[Count] | None, "full_attn_idxs"] = None
    attn_layer_period: Count = 0
    attn_layer_offset: Count = 0
    full_attention_interval: Annotated[Count, "layer_group_size"] = 0
    sparse_attention_freq: Annotated[list[bool] | None, "sparse_attention_config.sparse_attention_freq"] = None
    no_rope_layers: list[bool] | None = None
    use_sliding_window: bool = True
    sliding_window_pattern: Annotated[
        Count | str, "global_attn_every_n_layers no_rope_layer_interval _sliding_window_pattern"
    ] = 0
    max_window_layers: Count = 0
    # Attention
    num_attention_heads: Annotated[Heads | None, "num_attention_heads_per_layer n_head n_heads"] = None
    num_key_value_heads: Annotated[Heads | None, "num_attention_groups num_kv_heads multi_query_group_num"] = None
    head_dim: Annotated[Count, "attention_head_dim"] = 0
    v_head_dim: Count = 0
    sliding_window: Annotated[Tokens, "sliding_window_size attention_chunk_size"] = 0
    swa_num_attention_heads: Annotated[
        Heads | None, "num_sliding_attention_heads attention_other_setting.num_attention_heads"
    ] = None
    swa_num_key_value_heads: Annotated[Heads | None, "attention_other_setting.num_attention_groups"] = None
    swa_head_dim: Annotated[Count, "attention_other_setting.head_dim"] = 0
    swa_v_head_dim: Count = 0
    global_head_dim: Count = 0
    num_global_key_value_heads: Heads | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    attn_output_gate: Annotated[bool, "attention_output_gate mla_use_output_gate"] = False
    use_head_wise_attn_gate: bool = False
    use_qk_norm: Annotated[bool, "qk_norm qk_layernorm"] = False
    qk_norm_type: str = "per_head"
    kv_lora_rank: Count = 0
    q_lora_rank: Count = 0
    qk_nope_head_dim: Count = 0
    qk_rope_head_dim: Count = 0
    o_groups: Size = 1
    o_lora_rank: Count = 0
    compress_rates: dict[str, Size] | None = None
    index_n_heads: Annotated[Count, "indexer_n_heads sparse_attention_config.sparse_num_index_heads"] = 0
    index_head_dim: Annotated[Count, "indexer_head_dim sparse_attention_config.sparse_index_dim"] = 0
    index_topk: Annotated[Count, "indexer_budget"] = 0
    index_kpool: Annotated[Size, "indexer_compress_ratio"] = 1
    index_topk_blocks: Annotated[Count, "sparse_attention_config.sparse_topk_blocks"] = 0
    index_block_size: Annotated[Size, "sparse_attention_config.sparse_block_size"] = 128
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: Count = 2
    # Recurrences
    linear_num_key_heads: Count = 0
    linear_num_value_heads: Count = 0
    linear_key_head_dim: Count = 0
    linear_value_head_dim: Count = 0
    linear_num_heads: Annotated[Count, "linear_attn_config.num_heads"] = 0
    linear_head_dim: Annotated[Count, "linear_attn_config.head_dim"] = 0
    use_full_rank_gate: Annotated[bool, "linear_attn_config.use_full_rank_gate"] = False
    conv_kernel: Annotated[
        Size,
        "linear_conv_kernel_dim mamba_d_conv conv_L_cache linear_attn_config.short_conv_kernel_size",
    ] = 4
    ssm_state_size: Annotated[Count, "mamba_d_state state_size"] = 0
    mamba_num_heads: Annotated[Count, "mamba_n_heads"] = 0
    mamba_head_dim: Annotated[Count | Literal["auto"], "mamba_d_head"] = 0
    mamba_d_ssm: Count = 0
    mamba_dt_rank: Annotated[Size | Literal["auto"], "time_step_rank"] = "auto"
    n_groups: Annotated[Size, "mamba_n_groups"] = 1
    expand: Annotated[Size, "mamba_expand"] = 2
    mamba_ssm_dtype: Annotated[str, "mamba_ssm_cache_dtype"] = "float32"
    # MLPs and experts
    hidden_act: Annotated[str, "mlp_hidden_act hidden_activation activation_function"] = "silu"
    intermediate_size: Annotated[Count, "ffn_hidden_size n_inner ffn_dim"] = 0
    dense_intermediate_size: Annotated[Count, "intermediate_size_mlp prefix_dense_intermediate_size"] = 0
    use_double_wide_mlp: bool = False
    num_experts: Annotated[Count, "num_local_experts n_routed_experts moe_num_experts"] = 0
    num_experts_per_tok: Annotated[
        Count, "num_experts_per_token experts_per_token top_k_experts moe_top_k moe_topk moe_k"
    ] = 0
    moe_intermediate_size: Annotated[Count, "expert_intermediate_size"] = 0
    moe_latent_size: Annotated[Count, "routed_expert_hidden_size"] = 0
    n_shared_experts: Annotated[Count, "num_shared_experts num_shared_expert moe_num_shared_experts"] = 0
    shared_intermediate_size: Annotated[
        Count, "shared_expert_intermediate_size moe_shared_expert_intermediate_size share_expert_dim share_expert_dims"
    ] = 0
    enable_moe_block: bool | None = None
    """Where it is true, the experts stand beside a dense MLP."""
    mlp_layer_types: list[Literal["dense", "sparse", "moe", "hash_moe"]] | None = None
    moe_layers: Annotated[list[Count] | str | None, "moe_layers_enum"] = None
    moe_layer_freq: Size | list[bool] = 1
    moe_layer_end_index: int = -1
    first_k_dense_replace: Annotated[Count, "num_dense_layers moe_layer_start_index expert_layer_offset"] = 0
    decoder_sparse_step: Annotated[Size, "interleave_moe_layer_step moe_layer_interval expert_layer_period"] = 1
    mlp_only_layers: list[Count] = []


_NAMES = {
    spelling: name
    for name, kind in get_type_hints(Keys, include_extras=True).items()
    for others in ["", *getattr(kind, "__metadata__", ())]
    if isinstance(others, str)
    for spelling in (name, *others.split())
}
_TABLES = {spelling.partition(".")[0] for spelling in _NAMES if "." in spelling}

# Keys that change values, training or generation, and neither the memory nor the time of a step.
_HARMLESS = re.compile(
    r"^_|^(architectures|auto_map|model_type|(torch_)?dtype|prefix|temperature|top_[kp]|typical_p|do_sample|ep_size)$"
    r"|^(is_decoder|id2label|label2id|n_group|num_expert_group|topk_\w+|qk_head_dim|num_hash_layers|chunk_size)$"
    r"|^(use_cache|use_moe|use_mtp|use_grouped_topk|use_mamba_kernels|use_flash_attn|use_parallel_residual|moe_impl)$"
    r"|^(output|return|num_beam|num_return|tokenizer|pretraining|chunk_size|mtp|time_step|mamba_dt|linear_dt|linear_a_log|original_max|dim_model_base|block_configs)"
    r"|_(token_ids?|token_index|lower_bound|strategy|version|eps|epsilon|penalty|interleaved?|theta|implementation|func|fn|chunk_size)$"
    r"|(^|_)(m?rope|rotary|bias|dropout|pdrop|init|initializer|norm|layernorm|renormalize|loss|jitter|mup)(_|$)"
    r"|(^|_)(scale|scalar|scaling|softcapping|multipliers?|clip|swiglu|situ|sinkhorn|logits|fp32|sink)(_|$)"
    r"|^(max|min)_length$|^(per_layer_config|(quantization|compression)(_config)?|expert_dtype|mamba_hidden_act)$"
    r"|^(image|video)_|^vision_(?!lora)|^audio_config$"
    r"|^(use_bidirectional_attention|mla_use_nope|tie_encoder_decoder|rescale_prenorm_residual)$"
    r"|^(attn_temperature_tuning|position_embedding_type|num_mtp_modules|use_associative_scan)$"
    r"|\.(full_attn_layers|gate_lower_bound|use_sparse_attention|sparse_(score_type|local_block|disable_index_value))$"
)
_OFF_MATTERS = re.compile(r"gate|glu|tie|share|cache|causal")


def converted(table: object, kind: type[T], spellings: Mapping[str, str] | None = None, prefix: str = "") -> T:
    """Nulls are left out, and numbers may be written as text. An error names the key as the file spells it."""
    stated = {key: value for key, value in table.items() if value is not None} if isinstance(table, dict) else table
    try:
        return msgspec.convert(stated, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        if not isinstance(stated, dict):
            raise Error(f"{prefix.rstrip('.')!r} is {reprlib.repr(table)}; it must be an object") from None
        key = re.split(r"[.\[`]", path)[0] if path else problem.split("`")[1]
        label = repr(prefix + (spellings or {}).get(key, key))
        if key not in stated:
            raise Error(f"{label} is missing, and this architecture needs it") from None
        raise Error(f"{label} is {reprlib.repr(stated[key])}: {problem[0].lower()}{problem[1:]}") from None


def normalised(table: Mapping[str, Any]) -> tuple[Table, dict[str, str], list[str]]:
    """The values under the names of `Keys`, how the file spells each, and the other keys that may bear on cost."""
    flat = dict(table)
    for name in _TABLES & set(flat):
        if isinstance(flat[name], dict):
            flat |= {f"{name}.{key}": value for key, value in flat.pop(name).items()}
    values, spellings, unknown = Table(), dict[str, str](), []
    for key, value in flat.items():
        if (known := _NAMES.get(key)) is None:
            is_off = not value and not (value is False and _OFF_MATTERS.search(str(key)))
            unknown += [] if is_off else [str(key)]
        elif values.get(known) is None or isinstance(value, list):  # A list has one value for each layer.
            values[known], spellings[known] = value, key
    return values, spellings, unknown


def bearing_on_cost(unknown: list[str]) -> list[str]:
    return [key for key in unknown if not _HARMLESS.search(key)]


SIZE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")


@dataclass(frozen=True)
class Family:
    """`sizes` are the defaults of `SIZE_KEYS`. They apply only in a nested config, which leaves out what equals them.

    At the top of a file transformers always writes them, so that one missing there is a mistake.
    """

    sizes: tuple[int, ...]
    defaults: dict[str, Any]
    gated: bool | None = True
    """Whether its MLPs have a gate. None leaves that to the activation."""
    norms: int = 1
    windows: Literal["never", "pattern", "upper", "alternate lower"] = "pattern"
    """Which layers slide where no key lists them: by `sliding_window_pattern`, or relative to `max_window_layers`."""
    every_layer: str | None = None
    """The kind of all its layers, where no key says."""


def _family(*sizes: int, **settings: Any) -> Family:
    traits = {name: settings.pop(name) for name in ("gated", "norms", "windows", "every_layer") if name in settings}
    return Family(sizes, {_SHORT.get(key, key): value for key, value in settings.items()}, **traits)


_SHORT = {
    "kv": "num_key_value_heads",
    "window": "sliding_window",
    "period": "sliding_window_pattern",
    "tied": "tie_word_embeddings",
    "experts": "num_experts",
    "active": "num_experts_per_tok",
    "width": "moe_intermediate_size",
    "shared": "n_shared_experts",
    "dense": "first_k_dense_replace",
}
_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_GLM_LATENT = _LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256}
_V3 = {"experts": 256, "active": 8, "width": 2048, "shared": 1, "dense": 3}
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_QWEN = {"window": 4096, "use_sliding_window": False, "max_window_layers": 28}
_QWEN_NEXT = {"head_dim": 256, "attn_output_gate": True, "use_qk_norm": True, "full_attention_interval": 4}
_QWEN_NEXT |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_QWEN_NEXT |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN_NEXT_MOE = _QWEN_NEXT | {"kv": 2, "width": 512, "shared_intermediate_size": 512}
_QWEN4 = {"hc_mult": 4, "hc_lowrank": 320, "ngram_vocab_size_base": 20_000_000}
_GEMMA = {"kv": 4, "head_dim": 256, "tied": True, "norms": 2}
_GEMMA4 = _GEMMA | {"period": 6, "use_qk_norm": True, "global_head_dim": 512}
_KIMI_DELTA = {"linear_num_heads": 32, "linear_head_dim": 128}
_MAMBA2 = {"mamba_num_heads": 128, "ssm_state_size": 256}
_LLAMA4 = {"experts": 16, "active": 1, "shared": 1, "dense_intermediate_size": 16384}
_QWEN2_MOE = {"experts": 60, "active": 4, "width": 1408, "shared_intermediate_size": 5632}
_MISTRAL = (4096, 32, 32, 14336, 32000)

UNKNOWN = _family(gated=None)
FAMILIES = {
    "llama": _family(4096, 32, 32, 11008, 32000, windows="never"),
    "llama4_text": _family(5120, 48, 40, 8192, 202048, kv=8, head_dim=128, window=8192, period=4, **_LLAMA4),
    "mistral": _family(*_MISTRAL, kv=8, window=4096),
    "ministral3": _family(4096, 34, 32, 14336, 131072, kv=8, head_dim=128),
    "mixtral": _family(*_MISTRAL, kv=8, experts=8, active=2),
    "qwen2": _family(4096, 32, 32, 22016, 151936, kv=32, windows="upper", **_QWEN),
    "qwen2_moe": _family(2048, 24, 16, 5632, 151936, kv=16, windows="alternate lower", **_QWEN, **_QWEN2_MOE),
    "qwen3": _family(4096, 32, 32, 22016, 151936, kv=32, head_dim=128, use_qk_norm=True, windows="upper", **_QWEN),
    "qwen3_moe": _family(2048, 24, 32, 6144, 151936, kv=4, experts=128, active=8, width=768, use_qk_norm=True, **_QWEN),
    "qwen3_next": _family(2048, 48, 16, 5632, 151936, experts=512, active=10, **_QWEN_NEXT_MOE),
    "qwen3_5": _family(4096, 32, 16, 12288, 248320, kv=4, **_QWEN_NEXT),
    "qwen3_5_moe": _family(2048, 40, 16, 0, 248320, experts=256, active=8, **_QWEN_NEXT_MOE),
    "qwen4": _family(**_QWEN_NEXT, **_QWEN4),
    "qwen4_moe": _family(**_QWEN_NEXT_MOE, **_QWEN4),
    "gemma": _family(3072, 28, 16, 24576, 256000, kv=16, head_dim=256, tied=True, windows="never"),
    "gemma2": _family(2304, 26, 8, 9216, 256000, window=4096, period=2, **_GEMMA),
    "gemma3": _family(
        *(2304, 26, 8, 9216, 262208),
        **_GEMMA | {"window": 4096, "period": 6, "use_qk_norm": True, "num_attention_heads": 8, "vocab_size": 262208},
    ),
    "gemma4": _family(2304, 30, 8, 9216, 262144, window=512, **_GEMMA4),
    "gemma4_unified": _family(2304, 30, 8, 9216, 262144, window=1024, **_GEMMA4),
    "phi": _family(2048, 24, 32, 8192, 51200, gated=False),
    "phi3": _family(3072, 32, 32, 8192, 32064),
    "phimoe": _family(4096, 32, 32, 6400, 32064, kv=8, experts=16, active=2),
    "gpt_oss": _family(2880, 36, 64, 2880, 201088, kv=8, head_dim=64, window=128, period=2, experts=128, active=4),
    "deepseek": _family(4096, 30, 32, 11008, 102400),
    "deepseek_v2": _family(4096, 32, 32, 11008, 102400, experts=64, width=1407, shared=2, **_LATENT),
    "deepseek_v3": _family(7168, 61, 128, 18432, 129280, **_V3, **_LATENT),
    "deepseek_v32": _family(7168, 61, 128, 18432, 129280, **_V3, **_LATENT, **_INDEXER),
    "deepseek_v4": _family(hc_mult=4, shared=1, window=128, o_groups=8, o_lora_rank=1024, **_INDEXER),
    "glm4_moe": _family(4096, 46, 96, 10944, 151552, kv=8, experts=128, active=8, width=1408, shared=1, dense=1),
    "glm4_moe_lite": _family(
        *(2048, 47, 20, 10240, 154880),
        **_GLM_LATENT | {"q_lora_rank": 768, "experts": 64, "active": 4, "width": 1536, "shared": 1, "dense": 1},
    ),
    "glm_moe_dsa": _family(**_V3, **_GLM_LATENT | {"q_lora_rank": 2048}, **_INDEXER | {"index_n_heads": 32}),
    "glm5_next": _family(hc_mult=4, shared=1, dense=3, full_attention_interval=4, **_KIMI_DELTA),
    "kimi_linear": _family(shared=1, dense=1, **_KIMI_DELTA),
    "minimax_m2": _family(3072, 62, 48, 1536, 200064, kv=8, head_dim=128, experts=256, active=8, use_qk_norm=True),
    "minimax_m3": _family(use_qk_norm=True, index_n_heads=4, index_head_dim=128, index_topk_blocks=16),
    "mimo_v2_flash": _family(),
    "step3p5": _family(use_qk_norm=True, dense=3, use_head_wise_attn_gate=True),
    "nemotron": _family(gated=False),
    "nemotron_h": _family(gated=False, head_dim=128, ssm_state_size=128, n_groups=8),
    "nemotron-nas": _family(),
    "jamba": _family(ssm_state_size=16, attn_layer_period=8, attn_layer_offset=4),
    "bamba": _family(every_layer="mamba", **_MAMBA2),
    "granitemoehybrid": _family(every_layer="mamba", shared_intermediate_size=1024, **_MAMBA2),
    "falcon_h1": _family(every_layer="hybrid", **_MAMBA2),
    "lfm2_moe": _family(tied=True, use_qk_norm=True, conv_kernel=3),
    "cohere": _family(tied=True),
    "cohere2": _family(tied=True, window=4096, period=4),
    "ernie4_5": _family(tied=True, head_dim=128),
    "ernie4_5_moe": _family(tied=True, dense=1),
    "exaone4": _family(use_qk_norm=True, period=4),
    "olmo3": _family(use_qk_norm=True, window=4096, period=4),
    "smollm3": _family(tied=True, use_sliding_window=False),
    "starcoder2": _family(gated=False, tied=True),
    "bitnet": _family(),
    "minicpm5_moe": _family(attn_output_gate=True),
    "axk2": _family(attn_output_gate=True),
    "olmo_hybrid": _family(),
    "gpt_neox": _family(gated=False),
    "afmoe": _family(attn_output_gate=True, use_qk_norm=True, head_dim=128, norms=2),
    "laguna": _family(use_head_wise_attn_gate=True, use_qk_norm=True, head_dim=128, dense=1),
    "muse_glimmer": _family(attn_output_gate=True, use_qk_norm=True, head_dim=128, norms=2),
    "hunyuan_v1_moe": _family(use_qk_norm=True, shared=1),
}

SAME_DECODER = {
    "kimi_k2": "deepseek_v3",
    "llama4": "llama4_text",
    "decilm": "nemotron-nas",
    "nemotron_h_puzzle": "nemotron_h",
    "minimax_m3_vl": "minimax_m3",
    "mimo_v2": "mimo_v2_flash",
    "step3p7": "step3p5",
    "qwen4_exp": "qwen4_moe",
    "glm4v_moe": "glm4_moe",
    **dict.fromkeys(("mistral3", "ministral"), "mistral"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), "qwen2"),
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
"""Other values of `model_type`, whose text decoder is one of `FAMILIES`. A final `_text` does not count."""
