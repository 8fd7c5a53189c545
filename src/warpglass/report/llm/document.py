"""Serving estimates as JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from warpglass.llm.deployment import Deployment
from warpglass.llm.device import LAUNCHES
from warpglass.llm.estimates import Estimate, cost_per_gpu_hour
from warpglass.llm.simulation import Simulation
from warpglass.llm.steps import Step
from warpglass.llm.study import Question, Variant, answer

FORMAT = 1

Json = dict[str, Any]

_MOST_RUNNERS_UP = 4


def of_study(question: Question, cases: Sequence[Json], hourly: Mapping[str, float], kwh_price: float) -> Json:
    """Prices join only here, so that a saved sweep serves for any."""
    model = question.model
    lengths = f"{question.input_tokens:,} tokens in and {question.output_tokens:,} out"
    return {
        "format": FORMAT,
        "model": {
            "name": model.name,
            "family": model.family,
            "parameters": model.parameters,
            "active_parameters": model.active_parameters,
            "layers": model.layers,
            "experts": model.experts.count if model.experts else 0,
            "trained_context": model.trained_context,
        },
        "load": {
            "label": question.workload.label if question.workload else lengths,
            "input_tokens": question.input_tokens,
            "output_tokens": question.output_tokens,
        },
        "target": question.target and {**asdict(question.target), "label": str(question.target)},
        "cases": [case | {"cost": _cost(case, hourly, kwh_price)} for case in cases],
    }


def _cost(case: Json, hourly: Mapping[str, float], kwh_price: float) -> Json | None:
    """None unless every part that has a price for some case is known for this one."""
    serving, price = case["serving"], hourly.get(case["gpu"], None if hourly else 0)
    if not serving or price is None or not (hourly or kwh_price) or (kwh_price and not case["watts"]):
        return None
    per_hour = case["gpus"] * cost_per_gpu_hour(case["watts"], price, kwh_price)
    return {"per_hour": per_hour, "per_million_tokens": per_hour / 3600 / serving["tokens_per_s"] * 1e6}


def of_case(question: Question, variant: Variant) -> Json:
    found = answer(question, variant)
    deployment, served, device = found.deployment, found.served, found.deployment.device
    peaks = {kind: device.peaks[kind] for kind in ("bf16", device.math_for(deployment.weights)) if kind}
    return {
        "gpu": deployment.gpu.name,
        **_layout(deployment),
        "weights": deployment.weights.name,
        "kv": deployment.kv.name,
        "engine": deployment.engine.name,
        "watts": deployment.gpu.board_watts,
        "projection": deployment.is_projection,
        "assumptions": sorted(deployment.assumed),
        "problem": found.problem,
        "memory": _memory(deployment, question.input_tokens + question.output_tokens),
        "serving": served and _serving(served, found.simulated),
        "steps": served
        and {"decode": _step(deployment, served.decode), "prefill": _step(deployment.prefiller, served.prefill)},
        "roofline": {"bytes_per_s": device.peak_bandwidth, "flops_per_s": peaks},
        "frontier": [_speeds(each) for each in found.frontier],
        "runners_up": [_layout(each.deployment) | _speeds(each) for each in found.runners_up[:_MOST_RUNNERS_UP]],
    }


def _layout(deployment: Deployment) -> Json:
    prefill = deployment.prefill and asdict(deployment.prefill)
    return {
        "gpus": deployment.gpus,
        "layout": {**asdict(deployment.layout), "prefill": prefill, "label": deployment.label},
    }


def _memory(deployment: Deployment, tokens: int) -> Json:
    memory = deployment.memory
    return {
        "total_bytes": memory.total,
        "weights_bytes": memory.weights,
        "activations_bytes": memory.activations,
        "reserves_bytes": memory.reserves,
        "kv_bytes": memory.kv,
        "kv_bytes_per_token": deployment.kv_bytes_per_token,
        "state_bytes_per_sequence": memory.state_bytes,
        "largest_batch": memory.largest_batch(tokens) * deployment.replicas,
        "longest_context": memory.longest_context(),
    }


def _speeds(served: Estimate) -> Json:
    names = ("concurrency", "ttft_ms", "tpot_ms", "tokens_per_s", "tokens_per_s_per_gpu")
    return {name: getattr(served, name) for name in names}


def _serving(served: Estimate, simulated: Simulation | None) -> Json:
    return {
        **_speeds(served),
        "batch": served.batch,
        "kwh_per_million_tokens": served.kwh_per_million_tokens,
        "limiter": served.limiter,
        "causes": served.causes,
        "basis": served.basis,
        "notes": list(dict.fromkeys(served.notes + (simulated.run_notes if simulated else []))),
        "simulated": simulated
        and {
            "ttft_ms": {"mean": simulated.ttft_ms, **simulated.ttft._asdict()},
            "tpot_ms": {"mean": simulated.tpot_ms, **simulated.tpot._asdict()},
            **{name: getattr(simulated, name) for name in ("requests", "duration_s", "busy_share", "evictions")},
            "overloaded": simulated.overloaded,
            "prefix_hit_rate": simulated.prefix_hit_rate,
        },
    }


def _step(deployment: Deployment, step: Step) -> Json:
    """Operators of one name and bound, such as attention in layers with and without a window, count as one."""
    breakdown, operators = deployment.breakdown(step), dict[tuple[str, str], Json]()
    for count, operator in breakdown.calls:
        sums = {"calls": 1, "ms": 1000 * operator.seconds, "flops": operator.flops, "bytes": operator.bytes}
        bound = LAUNCHES if operator.fixed > operator.busy else operator.bound
        entry = operators.setdefault((operator.name, bound), {"name": operator.name, "bound": bound})
        entry |= {key: entry.get(key, 0) + count * value for key, value in sums.items()}
    fused, unfused = (
        replace(deployment, engine=replace(deployment.engine, fuses=fuses)).step_seconds(step)
        for fuses in (True, False)
    )
    return {
        **step._asdict(),
        "ms": 1000 * breakdown.seconds,
        "fusion_saves_ms": 1000 * (unfused - fused),
        "fused": deployment.engine.fuses,
        "operators": sorted(operators.values(), key=lambda entry: -entry["ms"]),
    }
