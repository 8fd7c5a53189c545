"""From a Hugging Face `config.json`, wherever it lies, to a `Model`."""

from __future__ import annotations

import functools
import json
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from warpglass.errors import Error, install_hint, located
from warpglass.files.text import read
from warpglass.llm.config import (
    FAMILIES,
    SAME_DECODER,
    SIZE_KEYS,
    UNKNOWN,
    Count,
    Factor,
    Family,
    Heads,
    Keys,
    Table,
    Tokens,
    bearing_on_cost,
    converted,
    normalised,
)
from warpglass.llm.layers import Kind, LayerBuilder
from warpglass.llm.model import Layer, Model, ceil_div
from warpglass.llm.quantisation import quantised

ModelSource = str | os.PathLike[str] | Mapping[str, Any] | Model

_BESIDE = "hf_quant_config.json"
_DECODER_KEYS = ("text_config", "language_config", "llm_config")
_CLASS_SUFFIX = re.compile(r"For(CausalLM|ConditionalGeneration)$")
_BY_LAYER = (
    *("intermediate_size", "moe_intermediate_size", "num_experts", "num_experts_per_tok", "n_shared_experts"),
    *("num_attention_heads", "num_key_value_heads", "sliding_window"),
)

_MOST_BYTES = 16 << 20
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
_WANTED = "a config.json, its folder, or a hub name such as Qwen/Qwen3-8B"
_WEIGHT_FILES = (".gguf", ".safetensors", ".bin", ".pt", ".onnx")


def _plain(name: object) -> str:
    return re.sub(r"[-_\s]", "", str(name).lower()).removesuffix("text")


_KNOWN = {_plain(name): SAME_DECODER.get(name, name) for name in (*FAMILIES, *SAME_DECODER)}


class _Block(msgspec.Struct):
    """The attention or the MLP of one layer, as architecture search left it."""

    no_op: bool = False
    replace_with_linear: bool = False
    n_heads_in_group: Heads | None = None
    window_length: Tokens = 0
    ffn_mult: Factor | None = None


class _Encoder(msgspec.Struct):
    embed_dim: Count = 0
    hidden_size: Count = 0
    num_hidden_layers: Count = 0
    depth: Count = 0
    intermediate_size: Count = 0
    model_type: str = ""
    hidden_act: str = ""


def load_model(source: ModelSource) -> Model:
    """From a `config.json`, its folder, a hub name (`owner/name`, or `owner/name@revision`) or the parsed keys."""
    if isinstance(source, Model):
        return source
    if isinstance(source, Mapping):
        return _model(source, None, {})
    if not isinstance(source, str | os.PathLike):
        raise Error(f"a model is a config.json, its folder or a hub name, not {type(source).__name__}")
    path, name = _locate(os.fspath(source))
    beside = path.with_name(_BESIDE)
    settings = read(beside, _MOST_BYTES, _WANTED) if path.name == "config.json" and beside.is_file() else "{}"
    return _of_files(path, name, read(path, _MOST_BYTES, _WANTED), settings)


@functools.lru_cache(32)
def _of_files(path: Path, name: str, text: str, beside: str) -> Model:
    document, quantisation = _parsed(text, path), _parsed(beside, path.with_name(_BESIDE))
    with located(path):
        return _model(document, name, quantisation)


def _model(document: Mapping[str, Any], name: str | None, beside: Mapping[str, Any]) -> Model:
    nested = next((key for key in _DECODER_KEYS if document.get(key)), None)
    prefix = f"{nested}." if nested else ""
    table = converted(document[nested], Table, prefix=prefix) | dict(document[nested]) if nested else document
    kind = _kind(table, document)
    family = FAMILIES.get(kind, UNKNOWN)
    stated, labels, unknown = normalised(table)
    if family is UNKNOWN and (unknown := bearing_on_cost(unknown)):
        keys_named = ", ".join(repr(prefix + key[:60]) for key in unknown[:4])
        raise Error(f"the architecture {reprlib.repr(kind)} is not known, and neither is what {keys_named} would cost")
    defaults = dict(family.defaults)
    if nested:
        defaults |= dict(zip(SIZE_KEYS, family.sizes, strict=False))
        defaults |= {key: document[key] for key in ("tie_word_embeddings",) if key in document}
    keys, stack = _stack(defaults | stated, table, family, labels, prefix)
    further_tables = keys.vocab_size_per_layer_input * keys.hidden_size_per_layer_input * len(stack)
    further_tables += len(keys.ple_layer_ids) * keys.ngram_vocab_size_base * (keys.ple_embed_dim or keys.hidden_size)
    model = Model(
        name=name or kind,
        family=kind,
        hidden=keys.hidden_size,
        vocabulary=keys.vocab_size,
        stack=stack,
        tied=keys.tie_word_embeddings,
        norms=family.norms,
        streams=keys.hc_mult,
        trained_context=_context(keys, kind),
        multi_token_layers=keys.num_nextn_predict_layers,
        idle_parameters=further_tables + _encoders(document, keys.hidden_size),
    )
    if not model.parts:
        raise Error("none of its layers does anything")
    places = [
        *(each.get(key) for key in ("quantization_config", "compression_config") for each in (document, table)),
        *(beside, document.get("quantization")),
    ]
    return quantised(model, [place for place in places if place], table.get("expert_dtype"))


def _kind(table: Mapping[str, Any], document: Mapping[str, Any]) -> str:
    stated = table.get("model_type") or document.get("model_type")
    classes = table.get("architectures")
    by_class = _CLASS_SUFFIX.sub("", str(classes[0])) if classes and isinstance(classes, list) else None
    if stated is None and by_class is None:
        adapter = "peft_type" in document
        hint = "this is an adapter; pass its base model" if adapter else "is this a model's config.json?"
        raise Error(f"'model_type' is missing; {hint}")
    return _KNOWN.get(_plain(stated)) or _KNOWN.get(_plain(by_class)) or str(stated or by_class)[:80]


def _stack(
    values: Table, table: Mapping[str, Any], family: Family, labels: dict[str, str], prefix: str
) -> tuple[Keys, tuple[Layer, ...]]:
    """Layers that differ in size each get the model's keys with their own laid over them."""
    lists = {key: each for key in _BY_LAYER if isinstance(each := values.get(key), list) and each}
    pattern = values.get("layer_types") or values.get("hybrid_override_pattern")
    if values.get("num_hidden_layers") is None and isinstance(pattern, str | list):
        values["num_hidden_layers"] = len(pattern)
    values |= {key: each[0] for key, each in lists.items()}

    def builder_of(own: Table) -> LayerBuilder:
        return LayerBuilder(converted(values | own, Keys, labels, prefix), family, labels, prefix)

    builder = builder_of({})
    keys, kinds = builder.keys, builder.kinds()
    blocks, by_number = table.get("block_configs") or [], table.get("per_layer_config") or {}
    for key, each in (({"block_configs": blocks} if blocks else {}) | lists).items():
        if not isinstance(each, list) or len(each) < len(kinds):
            raise Error(f"{prefix + labels.get(key, key)!r} must list all of the {len(kinds)} layers")
    by_number = {str(key).lstrip("0") or "0": own for key, own in converted(by_number, Table, prefix=prefix).items()}
    made: dict[tuple[Kind, str], Layer] = {}
    stack = []
    for number, kind in enumerate(kinds):
        own = {key: each[number] for key, each in lists.items()} if lists else {}
        if by_number and str(number) in by_number:
            own |= normalised(converted(by_number[str(number)], Table, prefix="per_layer_config"))[0]
        if blocks:
            kind, own = _searched(converted(blocks[number], Table, prefix="block_configs"), keys, kind, own)
        if (layer := made.get(alike := (kind, repr(own) if own else ""))) is None:
            layer = made[alike] = (builder_of(own) if own else builder).layer(kind)
        stack.append(layer)
    return keys, tuple(stack)


def _searched(block: Table, keys: Keys, kind: Kind, own: Table) -> tuple[Kind, Table]:
    """One of `block_configs`, in which NVIDIA's architecture search states each layer."""
    attention, ffn = (converted(block.get(key, {}), _Block, prefix="block_configs.") for key in ("attention", "ffn"))
    own = own | normalised(block)[0]
    if attention.n_heads_in_group and keys.num_attention_heads:
        own["num_key_value_heads"] = keys.num_attention_heads // attention.n_heads_in_group
    if attention.window_length:
        kind, own["sliding_window"] = kind._replace(mixer="sliding"), attention.window_length
    if ffn.ffn_mult:
        own["intermediate_size"] = 256 * ceil_div(int(2 * ffn.ffn_mult * keys.hidden_size / 3), 256)
    mixer, feed_forward = (
        None if part.no_op else "linear" if part.replace_with_linear else usual
        for part, usual in ((attention, kind.mixer), (ffn, kind.feed_forward))
    )
    return kind._replace(mixer=mixer, feed_forward=feed_forward), own


def _context(keys: Keys, kind: str) -> int | None:
    """As vLLM derives it. Other kinds of scaling, and Gemma's, are counted in the stated length already."""
    rope, length = keys.rope_scaling, keys.max_position_embeddings
    if rope and rope.factor and not kind.startswith("gemma"):
        method = rope.rope_type or rope.type
        if method in ("yarn", "deepseek_yarn"):
            length = round((rope.original_max_position_embeddings or length) * rope.factor)
        elif method in ("linear", "dynamic"):
            length = round(length * rope.factor)
    return length or None


def _encoders(document: Mapping[str, Any], text_hidden: int) -> int:
    """Roughly: the layers of the encoders of images and sound, and one projection each."""
    total = 0
    for key in ("vision_config", "audio_config"):
        table = converted(document.get(key) or {}, Table, prefix=key)
        sizes = converted({str(k).removeprefix("vt_"): v for k, v in table.items()}, _Encoder, prefix=f"{key}.")
        hidden, layers = sizes.embed_dim or sizes.hidden_size, sizes.num_hidden_layers or sizes.depth
        gated = sizes.model_type in ("pixtral", "gemma4_vision") or sizes.hidden_act == "silu"
        mlp = (3 if gated else 2) * (sizes.intermediate_size or 4 * hidden)
        total += layers * hidden * (4 * hidden + mlp) + hidden * text_hidden
    return total


def _locate(source: str) -> tuple[Path, str]:
    """The config file, and a name for its model. What exists on disk wins over a hub name."""
    path = Path(os.path.expanduser(source))
    if source and os.path.isdir(path):
        snapshots = sorted(path.glob("snapshots/*/config.json"), key=os.path.getmtime)
        path = snapshots[-1] if snapshots else path / "config.json"
        if not os.path.isfile(path):
            raise Error(f"the folder {source} holds no config.json; pass {_WANTED}")
    elif source.lower().endswith(_WEIGHT_FILES):
        raise Error(f"{source} holds weights, not a model's description; pass {_WANTED}")
    elif not source or not os.path.exists(path):
        if _HUB_NAME.fullmatch(source) and not source.lower().endswith(".json") and not os.path.isdir(path.parent):
            return _download(source), source
        raise Error(f"{source[:200]!r} does not exist; pass {_WANTED}")
    return path, _name_of(Path(os.path.abspath(path)))


def _parsed(text: str, path: Path) -> dict[str, Any]:
    if text.startswith("version https://git-lfs"):
        raise Error(f"{path} is a Git LFS pointer; run `git lfs pull`")
    if text.lstrip().startswith("<"):
        raise Error(f"{path} is a web page, not JSON; download the raw file")
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at line {error.lineno}, column {error.colno}" if text.strip() else "it is empty"
        raise Error(f"{path} is not valid JSON: {problem}") from None
    except (ValueError, RecursionError):
        raise Error(f"{path} nests too deeply or holds too long a number") from None
    if not isinstance(document, dict):
        raise Error(f"{path} holds no JSON object; pass {_WANTED}")
    return document


def _name_of(path: Path) -> str:
    if path.name.lower() != "config.json":
        return path.stem
    if path.parent.parent.name == "snapshots":
        return path.parents[2].name.removeprefix("models--").replace("--", "/")
    return path.parent.name or path.stem


def _download(name: str) -> Path:
    absent = f"{name} is no file or folder here"
    try:
        import huggingface_hub
    except ImportError:
        raise Error(f"{absent}, and a hub name needs huggingface_hub; {install_hint('hub')}") from None
    repository, _, revision = name.partition("@")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, "config.json", revision=revision or None))
    except Exception as error:  # The hub's client raises the errors of whichever HTTP library it was built on.
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        status = getattr(getattr(error, "response", None), "status_code", status)
        reasons = {
            401: "there is no such model, or it is private or gated (log in with `hf auth login`)",
            403: "access was refused (accept the model's licence, and log in with `hf auth login`)",
            404: "there is no such model or revision, or it has no config.json",
        }
        reason = reasons.get(status or 0, f"the hub cannot be reached ({type(error).__name__})")
        raise Error(f"{absent}, and its config.json cannot be had from the hub: {reason}") from None
