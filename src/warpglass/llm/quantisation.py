"""Which format a checkpoint keeps each module in."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from warpglass.errors import Error
from warpglass.llm.config import Size, Table, converted
from warpglass.llm.formats import BF16, FORMATS, Format, cache_format
from warpglass.llm.model import Experts, Layer, Matrix, Model, Part, Quantisation

Group = Annotated[int, msgspec.Meta(ge=-1, le=1 << 24)]

_PREFIX = "quantization_config."
_BY_NAME = {
    **dict.fromkeys(
        ("fp8", "fbgemm_fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "fp8_block_scales"), FORMATS["fp8"]
    ),
    **dict.fromkeys(("w4a16_awq", "w4a8_awq", "int4_awq", "w4afp8"), FORMATS["int4"]),
    **dict.fromkeys(("int8", "w8a8_sq_per_channel", "w8a8_int8"), FORMATS["int8"]),
    **dict.fromkeys(("mxfp4", "w4a8_mxfp4_fp8", "w4a8_mxfp4_mxfp8"), FORMATS["mxfp4"]),
    **dict.fromkeys(("nvfp4", "nvfp4_awq", "modelopt_fp4"), FORMATS["nvfp4"]),
    "w4a16_nvfp4": FORMATS["nvfp4"]._replace(math=None),
}
_OTHER_TOWER = re.compile(r"vis(ion|ual)|audio|projector|mtp")
_ROOT = re.compile(r"^(?:(?:model|language_model|backbone|transformer|thinker)\\?\.)+")
_LATER_EXPERT = re.compile(r"experts\.[1-9]")


class _Scheme(msgspec.Struct):
    num_bits: Size = 8
    type: str = "int"
    group_size: Group | None = None
    block_structure: list[Size] | str | None = None


class _Group(msgspec.Struct):
    weights: _Scheme | None = None
    input_activations: Table | None = None
    targets: tuple[str, ...] = ("Linear",)


class _Settings(msgspec.Struct):
    """Of compressed-tensors, ModelOpt, AWQ, GPTQ, bitsandbytes, MLX and transformers' own FP8."""

    quant_algo: str = ""
    quant_method: str = ""
    bits: Size | None = None
    w_bit: Size | None = None
    group_size: Group | None = None
    weight_block_size: list[Size] | None = None
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_use_double_quant: bool = False
    lm_head: bool = False
    config_groups: dict[str, _Group] | None = None
    quantized_layers: dict[str, Table] | None = None
    dynamic: Table | bool = False
    kv_cache_quant_algo: str = ""
    kv_cache_scheme: _Scheme | str = ""
    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None
    exclude_modules: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    llm_int8_skip_modules: list[str] | None = None


class _Modules:
    """Modules by name, by a glob, or by a regular expression after `re:`. A name stands for all that is under it."""

    def __init__(self, patterns: Iterable[str]) -> None:
        kept = [each for each in patterns if not _LATER_EXPERT.search(each)]
        self.words = set(re.findall(r"\w+", " ".join(each for each in kept if not _OTHER_TOWER.search(each))))
        self._names, expressions = set[str](), []
        for pattern in kept:
            if pattern.startswith("re:"):
                expressions.append(r"(?:model\.)?" + _ROOT.sub("", pattern[3:].removeprefix("^")))
            elif re.search(r"[*?]", name := _ROOT.sub("", pattern)):
                expressions.append(r"(?:model\.(?:.*\.)?)?" + fnmatch.translate(name).replace(r"\Z", r"(?:\.|\Z)"))
            else:
                self._names.add(name.strip("."))
        try:
            self._expression = re.compile("|".join(f"(?:{each})" for each in expressions) or "(?!)")
        except (re.error, RecursionError, OverflowError) as error:
            raise Error(f"a module's pattern in {_PREFIX[:-1]!r} is no regular expression: {error}") from None

    def __contains__(self, name: str) -> bool:
        words = name.split(".")
        runs = (".".join(words[start:end]) for end in range(1, len(words) + 1) for start in range(end))
        return not self._names.isdisjoint(runs) or bool(self._expression.match(f"model.{name}"))


def quantised(model: Model, tables: Sequence[Any], expert_dtype: object) -> Model:
    """`tables` are the places where a checkpoint may state its settings. The first that has a key counts."""
    if not tables:
        return model
    merged: Table = {}
    for table in reversed(tables):
        table = converted(table, Table, prefix=_PREFIX)
        merged |= converted(table.get("quantization") or table, Table, prefix=_PREFIX)
    settings = converted(merged, _Settings, prefix=_PREFIX)
    method, cache = (settings.quant_algo or settings.quant_method).lower(), _cache(settings)
    targeted, general = _formats(settings, method)
    if not (general or targeted) or any(stored is None for _, stored in targeted):
        is_cache_alone = cache and method in ("", "modelopt", "compressed-tensors") and not targeted
        return replace(model, quantisation=Quantisation(kv=cache, unknown=None if is_cache_alone else method or "?"))
    spared = [
        *(settings.ignore or ()),
        *(settings.ignored_layers or ()),
        *(settings.exclude_modules or ()),
        *(settings.modules_to_not_convert or ()),
        *(settings.llm_int8_skip_modules or ()),
        *(
            f"re:{key[2:]}"
            for key in (settings.dynamic if isinstance(settings.dynamic, dict) else ())
            if key[:2] == "-:"
        ),
    ]
    rules = [(_Modules(spared), BF16), *targeted]
    if (expert_dtype or merged.get("expert_dtype")) == "fp4":
        rules.append((_Modules(["experts"]), FORMATS["mxfp4"]))
    stack = _assigned(model.stack, rules, general or BF16)
    model, sizes = replace(model, stack=stack), Counter[Format]()
    for part, count in model.parts:
        for matrix, copies in _matrices(part):
            sizes[matrix.stored or BF16] += count * copies * matrix.size
    del sizes[BF16]
    head = next((stored for modules, stored in rules if "lm_head" in modules), general if settings.lm_head else None)
    blocks = [each.weights.block_structure for each in (settings.config_groups or {}).values() if each.weights]
    block = next((each for each in (settings.weight_block_size, *blocks) if each and isinstance(each, list)), [1])
    main = sizes.most_common(1)[0][0] if sizes else None
    return replace(model, quantisation=Quantisation(main, cache, head, max(block)))


def _matrices(part: Part) -> list[tuple[Matrix, int]]:
    routed = [(matrix, part.count) for matrix in part.expert] if isinstance(part, Experts) else []
    return [(matrix, 1) for matrix in part.matrices] + routed


def _assigned(
    stack: Sequence[Layer], rules: Sequence[tuple[_Modules, Format | None]], general: Format
) -> tuple[Layer, ...]:
    """The first rule that has a matrix gives its format. Each part is spelt as the rules spell it."""
    words = set[str]().union(*(modules.words for modules, _ in rules))
    is_by_layer = any(re.search(r"\d", word) for word in words)

    def assigned(matrices: tuple[Matrix, ...], holder: str) -> tuple[Matrix, ...]:
        made = []
        for matrix in matrices:
            leaves = matrix.modules.split()
            leaves = [leaf for leaf in leaves if leaf in leaves[:1] or words.intersection(leaf.split("."))]
            found = (stored for modules, stored in rules if any(f"{holder}.{leaf}" in modules for leaf in leaves))
            made.append(matrix._replace(stored=next(found, general) if leaves else BF16))
        return tuple(made)

    def of_part(part: Part, number: int) -> Part:
        spellings = part.modules.split()
        holder = f"layers.{number}.{next((each for each in spellings if each in words), spellings[-1])}"
        part = replace(part, matrices=assigned(part.matrices, holder))
        return replace(part, expert=assigned(part.expert, holder)) if isinstance(part, Experts) else part

    made: dict[int, Layer] = {}
    for number, layer in enumerate(stack):
        if (key := number if is_by_layer else id(layer)) not in made:
            made[key] = tuple(of_part(part, number) for part in layer)
    return tuple(made[number if is_by_layer else id(layer)] for number, layer in enumerate(stack))


def _formats(settings: _Settings, method: str) -> tuple[list[tuple[_Modules, Format | None]], Format | None]:
    """The modules that have a format of their own, and the format of all others."""
    targets, general = defaultdict[Format | None, list[str]](list), None
    for name, entry in (settings.quantized_layers or {}).items():
        targets[_BY_NAME.get(str(entry.get("quant_algo")).lower())].append(name)
    for group in () if targets else (settings.config_groups or {}).values():
        if group.weights and "Linear" in group.targets:
            general = general or _of_scheme(group.weights, bool(group.input_activations))
        elif group.weights:
            targets[_of_scheme(group.weights, bool(group.input_activations))] += group.targets
    if not targets:
        general = _BY_NAME.get(method) or general or _of_method(settings, method)
    return [(_Modules(patterns), stored) for stored, patterns in targets.items()], general


def _of_method(settings: _Settings, method: str) -> Format | None:
    if settings.load_in_4bit:
        return FORMATS["int4"]._replace(scale_bits=8 if settings.bnb_4bit_use_double_quant else 32, group=64)
    if settings.load_in_8bit:
        return FORMATS["int8"]
    is_integer = method in ("awq", "gptq", "auto-round", "")
    return _integers(settings.bits or settings.w_bit, settings.group_size) if is_integer else None


def _of_scheme(scheme: _Scheme, quantised_activations: bool) -> Format | None:
    bits, group = scheme.num_bits, scheme.group_size
    if scheme.type != "float":
        return FORMATS["int8"] if bits == 8 and quantised_activations else _integers(bits, group)
    if bits not in (4, 8):
        return None
    found = FORMATS["fp8" if bits == 8 else "mxfp4" if group == 32 else "nvfp4"]
    return found if quantised_activations or found.name == "mxfp4" else found._replace(math=None)


def _integers(bits: int | None, group: int | None) -> Format | None:
    """Weights alone, with a 16-bit scale and a zero point a group. A group of -1 is a whole row."""
    if bits not in (2, 3, 4, 6, 8):
        return None
    return Format(f"int{bits}", bits, None, 16 + bits, 4096 if group == -1 else group or 128)


def _cache(settings: _Settings) -> Format | None:
    scheme = settings.kv_cache_quant_algo or settings.kv_cache_scheme
    name = f"{'fp' if scheme.type == 'float' else 'int'}{scheme.num_bits}" if isinstance(scheme, _Scheme) else scheme
    return cache_format(name) if name.lower() in ("fp8", "int8", "fp4", "nvfp4") else None
