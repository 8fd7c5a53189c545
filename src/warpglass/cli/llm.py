"""Say whether a model fits, how fast it is served, and what limits it. Lists make a sweep.

examples:
  warpglass llm Qwen/Qwen3-32B --weights fp8 --concurrency 32 --html qwen.html
  warpglass llm config.json --gpu h200,b200 --ttft-ms 500 --tpot-ms 20
  warpglass llm config.json --gpu h100,b200 --rate 40 --ttft-ms 500 --percentile 99 --gpu-hour-price h100=2.5,b200=5
  warpglass llm config.json --gpu h100 --gpus 4 --trace requests.csv
  warpglass llm config.json --gpu gb300 --prefill workers=2,tensor=4 --decode data=16,expert=16 --concurrency 512
  warpglass llm config.json --gpus 2,4,8 --engine vllm,trtllm --concurrency 8,64 --save sweep.jsonl
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from warpglass.cli.outputs import Outputs, add_json_option, destination
from warpglass.errors import Error
from warpglass.files.cache import digest
from warpglass.hardware.catalogue import find_gpu, override
from warpglass.hardware.platform import find_platform
from warpglass.hardware.spec import GpuSpec
from warpglass.llm import Target, Workload, load_model, read_trace, synthetic
from warpglass.llm.checks import real
from warpglass.llm.estimates import Load
from warpglass.llm.layout import DEGREES
from warpglass.llm.study import Question, Variant, deployed
from warpglass.llm.workload import clients
from warpglass.report import terminal
from warpglass.report.llm import document, page, text
from warpglass.report.profile import progress
from warpglass.tune import sweep

_GPUS = ["h100", "h200", "b200", "gb200", "rubin", "gb10"]
_INPUT_TOKENS, _OUTPUT_TOKENS = 1024, 256
_MOST_CASES = 10_000
# The keywords of `deploy` that `warpglass agents` takes too: the type, its name in the help, and the help.
SERVING_OPTIONS = {
    "kv": (str, "FORMAT", "of the KV cache (default: the config's or the engine's)"),
    **{kind: (int, "N", f"degree of {kind} parallelism") for kind in DEGREES},
    "speculate": (int, "N", "tokens to draft in each step"),
    "acceptance": (float, "F", "the chance that a drafted token is accepted (default: 0.7)"),
    "max_batch": (int, "N", "the most requests that a replica runs at once"),
    "step_tokens": (int, "N", "the most tokens in a step"),
    "memory_fraction": (float, "F", "of a GPU's memory, for the engine"),
}
# An option, and those that make no sense beside it.
_EXCLUDES = {
    "trace": ("rate", "input_tokens", "output_tokens", "requests", "spread", "seed"),
    "rate": ("concurrency",),
    **dict.fromkeys(("ttft_ms", "tpot_ms"), ("concurrency", "prefill", "decode")),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [OPTIONS]"
    parser.add_argument("model", metavar="MODEL", help="a config.json, its folder, or a hub name")
    names, numbers = _list_of(str), _list_of(int)
    add = parser.add_argument_group("the deployment").add_argument
    add("--gpu", type=names, metavar="A,B", help=f"GPUs, platforms or TOML files (default: {','.join(_GPUS)})")
    add("--gpus", type=numbers, metavar="N,M", help="how many (default: the fewest that hold the load)")
    add("--weights", type=names, metavar="A,B", help="such as bf16, fp8, nvfp4 or q4_k_m (default: the config's)")
    add("--engine", type=names, metavar="A,B", help="vllm (default), sglang, trtllm, llama.cpp or ideal")
    add_table(add, SERVING_OPTIONS)
    for kind in ("prefill", "decode"):
        add(f"--{kind}", type=_pairs_of(int), metavar="workers=N,tensor=N,...", help=f"GPUs that only {kind}")
    add("--no-split", action="store_true", help="search no layouts with prefill and decode apart")
    add("--draft", metavar="MODEL", help="the model that drafts them (default: a multi-token head)")
    add("--offload-gib", type=float, metavar="GIB", help="host memory for cached prefixes, for each GPU")
    add("--other-gib", type=float, metavar="GIB", help="memory that other processes hold")
    add("--page-cache-gib", type=float, metavar="GIB", help="page cache that is not dropped, on DGX Spark")
    add_what_if_options(add)
    add = parser.add_argument_group("the load").add_argument
    add("--input-tokens", type=int, metavar="N", help=f"of a request (default: {_INPUT_TOKENS})")
    add("--output-tokens", type=int, metavar="N", help=f"of a request (default: {_OUTPUT_TOKENS})")
    add("--concurrency", type=numbers, metavar="N,M", help="clients that each wait for their answer (default: 1)")
    add("--rate", type=float, metavar="R", help="requests a second, at random")
    add("--requests", type=int, metavar="N", help="how many to simulate")
    add("--spread", type=float, metavar="F", help="how far lengths vary either way (default: 0.1)")
    add("--seed", type=int, metavar="N", help="of lengths and arrivals")
    add("--trace", metavar="FILE", help="requests from CSV or JSON Lines")
    add("--time-unit", choices=("s", "ms", "us", "ns", "days"), help="of the trace's times")
    add("--prefix-hit-rate", type=float, metavar="F", help="the share of each prompt that is cached already")
    add("--ttft-ms", type=float, metavar="MS", help="find the best layout and batch within this time to first token")
    add("--tpot-ms", type=float, metavar="MS", help="and within this time a token")
    add("--percentile", type=float, metavar="P", help="of the requests, that keep to those (default: their mean does)")
    add = parser.add_argument_group("the output").add_argument
    add("--gpu-hour-price", type=_pairs_of(float, ""), metavar="P|A=P,B=Q", help="of one GPU, for the cost of tokens")
    add("--kwh-price", type=float, metavar="P", help="of the GPUs' energy")
    add("--operators", action="store_true", help="list each step's operators")
    add_json_option(add)
    add("--html", metavar="FILE", help="write a page that needs no network")
    add = parser.add_argument_group("running a sweep").add_argument
    add("--workers", type=int, metavar="N", help="local processes (default: this one)")
    add("--scheduler", metavar="ADDRESS", help="a Dask cluster, in their place")
    add("--save", metavar="FILE", help="a .jsonl file where results go as they arrive, to resume from")
    add("--fresh", action="store_true", help="use no saved result")


def add_table(add: Callable[..., object], options: Mapping[str, tuple[type, str, str]]) -> None:
    for name, (kind, metavar, about) in options.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=about)


def given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def add_what_if_options(add: Callable[..., object]) -> None:
    add("--assume", type=_list_of(str), default=[], metavar="A,B", help="switch on assumptions about Rubin")
    add("--without", type=_list_of(str), default=[], metavar="A,B", help="switch them off")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="what if a figure of `warpglass gpus` changed")


def switches(arguments: argparse.Namespace) -> dict[str, bool]:
    return dict.fromkeys(arguments.assume, True) | dict.fromkeys(arguments.without, False)


def _pairs_of(kind: type, unnamed: str = "?") -> Callable[[str], dict[str, Any]]:
    def pairs(listed: str) -> dict[str, Any]:
        words = (word.rpartition("=") for word in listed.replace(",", " ").split())
        return {name or unnamed: kind(value) for name, _, value in words}

    pairs.__name__ = f"name={kind.__name__}"
    return pairs


def _list_of(kind: type) -> Callable[[str], list[Any]]:
    def comma_separated(listed: str) -> list[Any]:
        return list(dict.fromkeys(kind(word.strip()) for word in listed.split(",")))

    comma_separated.__name__ = f"comma-separated {kind.__name__}"  # argparse names the type in its message.
    return comma_separated


def run(arguments: argparse.Namespace) -> int:
    _require_one_load(arguments)
    question = _question(arguments)
    specs = [override(_gpu_of(name), arguments.set) for name in arguments.gpu or _GPUS]
    prices = _prices(arguments, specs)
    outputs = Outputs(arguments, "json", "html")
    study = document.of_study(question, _swept(arguments, question, specs), *prices)
    if all(case["problem"] for case in study["cases"]):
        raise Error("\n".join(dict.fromkeys(case["problem"] for case in study["cases"])))
    outputs.write(
        lambda: terminal.show(text.study(study, arguments.operators), text.WIDTH),
        json=lambda: study,
        html=lambda: page.page(study),
    )
    return 0


def _require_one_load(arguments: argparse.Namespace) -> None:
    stated = set(given(arguments, *vars(arguments)))
    for name, excluded in _EXCLUDES.items():
        if name in stated and (other := next(filter(stated.__contains__, excluded), None)):
            raise Error(f"--{name} leaves no room for --{other}; drop one".replace("_", "-"))
    is_open, has_target = stated & {"rate", "trace"}, stated & {"ttft_ms", "tpot_ms"}
    if "percentile" in stated and not (is_open and has_target):
        raise Error("--percentile is for --ttft-ms or --tpot-ms, with a --rate or a --trace")
    if has_target and not is_open and stated & {"requests", "spread", "seed"}:
        raise Error("a search among clients simulates nothing; drop --requests, --spread and --seed, or give a --rate")
    if arguments.time_unit and not arguments.trace:
        raise Error("--time-unit is for the times of a --trace")
    if len(arguments.concurrency or ()) > 1 and stated & {"trace", "requests", "spread", "seed"}:
        raise Error("--trace, --requests, --spread and --seed take one --concurrency, not a list")


def _prices(arguments: argparse.Namespace, specs: list[GpuSpec]) -> tuple[dict[str, float], float]:
    """Of each GPU's hour, by its name, and of a kWh."""
    stated = {name: real("--gpu-hour-price", price, 0, 1e9) for name, price in (arguments.gpu_hour_price or {}).items()}
    hourly = {spec.name: stated[""] for spec in specs if "" in stated}
    names = {spec.name for spec in specs}
    hourly |= {name if name in names else _gpu_of(name).name: price for name, price in stated.items() if name}
    return hourly, real("--kwh-price", arguments.kwh_price or 0, 0, 1e9)


def _swept(arguments: argparse.Namespace, question: Question, gpus: list[GpuSpec]) -> list[Any]:
    if arguments.save is not None:
        destination(arguments, "save")
    specs = {digest(repr(spec)): spec for spec in gpus}
    axes = (arguments.gpus or [None], arguments.weights or [None], arguments.engine or ["vllm"])
    points = list(itertools.islice(itertools.product(specs, *axes, arguments.concurrency or [None]), _MOST_CASES + 1))
    if len(points) > _MOST_CASES:
        raise Error(f"these lists make over {_MOST_CASES:,} cases; shorten one")
    for key, count, weights, engine, concurrency in points:  # so that a wrong name or layout fails before any work
        clients(1 if concurrency is None else concurrency)
        deployed(question, Variant(specs[key], count, weights, engine, concurrency))
    with progress.shown("serving", "starting") as update:
        outcomes = sweep(
            lambda point: document.of_case(question, Variant(specs[point[0]], *point[1:])),
            points,
            context=["llm", digest(repr(question))],
            progress=lambda done, total: update(f"{done} of {total} cases", done / total),
            workers=0 if arguments.workers is None and arguments.scheduler is None else arguments.workers,
            **{name: getattr(arguments, name) for name in ("save", "fresh", "scheduler")},
        )
    if failed := next((outcome.error for outcome in outcomes if outcome.error), None):
        raise Error(failed)
    return [outcome.value for outcome in outcomes]


def _gpu_of(name: str) -> GpuSpec:
    try:
        return find_gpu(name)
    except Error as not_a_gpu:
        try:
            return find_platform(name).gpu
        except Error:
            raise not_a_gpu from None


def _question(arguments: argparse.Namespace) -> Question:
    model, concurrency = load_model(arguments.model), (arguments.concurrency or [None])[0]
    options = given(arguments, *SERVING_OPTIONS, "prefill", "decode", "offload_gib", "other_gib", "page_cache_gib")
    options["assume"] = switches(arguments)
    options |= {"draft": load_model(arguments.draft)} if arguments.draft else {}
    cached, random = given(arguments, "prefix_hit_rate"), given(arguments, "rate", "requests", "spread", "seed")
    workload: Workload | None
    if arguments.trace is not None:
        workload = read_trace(arguments.trace, concurrency=concurrency, time_unit=arguments.time_unit, **cached)
        tokens = workload.mean_lengths
    else:
        defaults = {"input_tokens": _INPUT_TOKENS, "output_tokens": _OUTPUT_TOKENS}
        tokens = Load.of(**defaults | given(arguments, *defaults), **cached)[:2]
        workload = synthetic(tokens[0], tokens[1], concurrency=concurrency, **random, **cached) if random else None
    limits = given(arguments, "ttft_ms", "tpot_ms", "percentile")
    target = Target(**limits) if limits else None
    return Question(model, *tokens, workload, target, options, **cached, split=not arguments.no_split)
