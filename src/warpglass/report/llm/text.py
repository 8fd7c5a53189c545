"""Serving estimates in words and tables, for the terminal and the page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from warpglass.llm.device import ASSUMPTIONS
from warpglass.llm.memory import gibibytes
from warpglass.report import terminal
from warpglass.report.llm.document import Json
from warpglass.report.profile.words import clipped, counted, duration, figure, percent, printable, scaled

_LEAST_SHARE = 0.005  # of a step, for an operator to be listed

WIDTH = 132


class Sheet(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: range

    def __rich__(self) -> Table:
        table = terminal.table(*self.headers, numeric=self.numeric)
        for row in self.rows:
            table.add_row(*row)
        return table


def title(study: Json) -> str:
    return clipped(printable(study["model"]["name"]), 100)


def subtitle(study: Json) -> str:
    model, target = study["model"], study["target"]
    size = f"{_billions(model['parameters'])} parameters"
    if model["experts"]:
        size += f", {_billions(model['active_parameters'])} of them active"
    return f"{size}; {study['load']['label']}" + (f"; the best within {target['label']}" if target else "")


def _billions(count: int) -> str:
    return scaled(count).replace(" G", "B").replace(" ", "")


def labelled(cases: Sequence[Json]) -> list[tuple[str, Json]]:
    """Each case under its GPUs, and whatever else tells it from the others."""
    varied = [key for key in ("weights", "engine") if len({case[key] for case in cases}) > 1]
    gpus = [f"{case['gpus']} x {printable(case['gpu'])}{'*' * case['projection']}" for case in cases]
    labels = [" ".join((name, *(case[key] for key in varied))) for name, case in zip(gpus, cases, strict=True)]
    clients = [case["serving"] and case["serving"]["concurrency"] for case in cases]
    return [
        (f"{label}, {counted(count, 'client')}" if count and labels.count(label) > 1 else label, case)
        for label, count, case in zip(labels, clients, cases, strict=True)
    ]


def served(cases: Sequence[Json]) -> list[tuple[str, Json]]:
    return [(label, case) for label, case in labelled(cases) if case["serving"]]


def time(milliseconds: float) -> str:
    return duration(1000 * milliseconds)


def _clients(speeds: Json) -> str:
    return f"{speeds['concurrency']:,}" if speeds["concurrency"] else "-"


def speed_sheet(cases: Sequence[Json]) -> Sheet:
    rows: list[Sequence[str]] = []
    for label, case in labelled(cases):
        if serving := case["serving"]:
            times = (time(serving["ttft_ms"]), time(serving["tpot_ms"]))
            rates = (figure(serving["tokens_per_s"]), figure(serving["tokens_per_s_per_gpu"]))
            share = serving["causes"].get(serving["limiter"])
            limiter = serving["limiter"] + (f" ({percent(share)})" if share else "")
            rows.append((label, case["layout"]["label"], _clients(serving), *times, *rates, limiter))
        else:
            rows.append((label, *"------", "see below"))
    headers = ("speed", "layout", "clients", "first token", "a token", "tokens/s", "a GPU", "limited by")
    return Sheet(headers, rows, range(2, 7))


def tail_sheet(cases: Sequence[Json]) -> Sheet:
    rows = [
        (label, *(time(simulated[kind][point]) for kind in ("ttft_ms", "tpot_ms") for point in ("p50", "p90", "p99")))
        for label, case in served(cases)
        if (simulated := case["serving"]["simulated"])
    ]
    return Sheet(("percentiles", "first token, p50", "p90", "p99", "a token, p50", "p90", "p99"), rows, range(1, 7))


def cost_sheet(cases: Sequence[Json]) -> Sheet:
    """Under one load the cheapest costs least an hour, and else least for its tokens."""
    priced = [case for _, case in served(cases) if case["cost"]]
    key = "per_million_tokens" if any(case["serving"]["concurrency"] for case in priced) else "per_hour"
    keeping_up = (case for case in priced if not (case["serving"]["simulated"] or {}).get("overloaded"))
    cheapest = min(keeping_up, key=lambda case: case["cost"][key], default=None) if len(priced) > 1 else None
    rows = []
    for label, case in served(cases):
        cost, power = case["cost"] or {}, case["watts"] and case["gpus"] * case["watts"] / 1000
        values = [power, case["serving"]["kwh_per_million_tokens"]]
        values += [cost.get("per_hour"), cost.get("per_million_tokens")] * bool(priced)
        rows.append((label + " (cheapest)" * (case is cheapest), *("-" if v is None else figure(v) for v in values)))
    headers = ("at the power limit", "kW", "kWh a million tokens", *("cost an hour", "a million tokens") * bool(priced))
    return Sheet(headers, rows, range(1, len(headers)))


def memory_sheet(cases: Sequence[Json]) -> Sheet:
    rows = {}
    for label, case in labelled(cases):
        memory = case["memory"]
        reserve, longest = sum(memory["reserves_bytes"].values()), memory["longest_context"]
        sizes = map(gibibytes, (memory["weights_bytes"], memory["activations_bytes"], reserve, memory["kv_bytes"]))
        room = (f"{memory['largest_batch']:,}", "any" if longest is None else f"{longest:,}")
        rows[label] = (label, f"{case['weights']}, {case['kv']} KV", *sizes, *room)
    plan = ("weights", "activations", "reserve", "KV cache")
    headers = ("memory of a GPU", "formats", *plan, "largest batch", "longest context")
    return Sheet(headers, list(rows.values()), range(2, 8))


def runners_up_sheet(cases: Sequence[Json]) -> Sheet:
    rows = [
        (
            *(label, each["layout"]["label"], f"{each['gpus']}", _clients(each)),
            *(time(each["ttft_ms"]), time(each["tpot_ms"]), figure(each["tokens_per_s_per_gpu"])),
        )
        for label, case in labelled(cases)
        for each in case["runners_up"]
    ]
    headers = ("next best to", "layout", "GPUs", "clients", "first token", "a token", "tokens/s a GPU")
    return Sheet(headers, rows, range(2, 7))


def step_heading(step: Json) -> str:
    work = [f"{step['prompt_tokens']:,.0f} prompt tokens"] if step["prompt_tokens"] else []
    work += [f"{step['decoding']:,.0f} decoding at {step['context']:,.0f} tokens"] if step["decoding"] else []
    fusion = f"fusion {'saves' if step['fused'] else 'would save'} {time(step['fusion_saves_ms'])}"
    return f"{' and '.join(work)}: {time(step['ms'])}; {fusion}"


def operator_sheet(kind: str, step: Json) -> Sheet:
    rows = [
        (
            *(operator["name"], f"{operator['calls']:,}", time(operator["ms"]), percent(operator["ms"] / step["ms"])),
            figure(operator["flops"] / operator["bytes"]) if operator["flops"] else "-",
            operator["bound"],
        )
        for operator in step["operators"]
        if operator["ms"] >= _LEAST_SHARE * step["ms"]
    ]
    return Sheet((kind, "calls", "time", "share", "FLOP/byte", "bound by"), rows, range(1, 5))


def notes(cases: Sequence[Json]) -> list[str]:
    """Problems, warnings and then what the figures rest on, each said once for all the cases that share it."""
    warnings, bases = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for label, case in served(cases):
        for warning in case["serving"]["notes"]:
            warnings[warning].append(label)
        if (name := case["gpu"] + "*" * case["projection"]) not in bases[case["serving"]["basis"]]:
            bases[case["serving"]["basis"]].append(name)
    lines = list(dict.fromkeys(f"{case['problem']}." for case in cases if case["problem"]))
    lines += [f"{', '.join(names)}: {text}." for text, names in (warnings | bases).items()]
    if assumed := {name for case in cases for name in case["assumptions"]}:
        lines.append(f"* It assumes {', '.join(name for name in ASSUMPTIONS if name in assumed)}.")
    return list(map(printable, lines))


def study(document: Json, operators: bool = False) -> RenderableType:
    cases = document["cases"]
    parts: list[RenderableType] = [Text.assemble((title(document), "bold"), f": {subtitle(document)}")]
    for sheet in (speed_sheet, tail_sheet, runners_up_sheet, cost_sheet, memory_sheet):
        if (made := sheet(cases)).rows:
            parts += ["", made]
    for label, case in served(cases) if operators else ():
        for kind, step in case["steps"].items():
            heading = Text.assemble((label, "bold"), f", {step_heading(step)}")
            parts += ["", heading, operator_sheet(kind, step)]
    return Group(*parts, "", *notes(cases))
