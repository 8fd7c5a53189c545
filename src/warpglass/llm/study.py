"""One question, put to several platforms: everything that `warpglass llm` says of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warpglass.errors import Error
from warpglass.hardware.spec import GpuSpec
from warpglass.llm.deployment import Deployment, deploy
from warpglass.llm.estimates import Estimate, Load, solve
from warpglass.llm.layout import DEGREES
from warpglass.llm.model import Model, ceil_div
from warpglass.llm.planning import Target, frontier, gpu_counts, plan, search
from warpglass.llm.simulation import Simulation, simulate
from warpglass.llm.workload import ROUNDS, Workload, synthetic

_MOST_SIMULATED = 50_000  # requests, for percentiles beside an estimate


@dataclass(frozen=True)
class Question:
    """The load is a `workload` to simulate, or else clients with these lengths. `options` go to `deploy`."""

    model: Model
    input_tokens: int
    output_tokens: int
    workload: Workload | None = None
    target: Target | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    prefix_hit_rate: float = 0
    split: bool = True
    """Whether a search may give prefill and decode GPUs of their own."""

    @property
    def longest_request(self) -> int:
        return self.workload.longest_request if self.workload else self.input_tokens + self.output_tokens


class Variant(NamedTuple):
    """Without `gpus`, the fewest that hold the load are taken. A target chooses the concurrency itself."""

    gpu: GpuSpec
    gpus: int | None
    weights: str | None
    engine: str
    concurrency: int | None


@dataclass(frozen=True)
class Answer:
    """`served` is None if `problem` stood in the way. `simulated` has its percentiles, and may be the same object."""

    deployment: Deployment
    served: Estimate | None = None
    simulated: Simulation | None = None
    frontier: list[Estimate] = field(default_factory=list)
    runners_up: list[Estimate] = field(default_factory=list)
    problem: str | None = None


def answer(question: Question, variant: Variant) -> Answer:
    deployment, lengths = deployed(question, variant), (question.input_tokens, question.output_tokens)
    try:
        served, *others = _served(question, variant, deployment)
    except Error as error:
        return Answer(deployment, problem=str(error))
    hit_rate = served.prefix_hit_rate if isinstance(served, Simulation) else question.prefix_hit_rate
    simulated = _simulated(served, *lengths, hit_rate)
    return Answer(served.deployment, served, simulated, frontier(served.deployment, *lengths, hit_rate), others)


def _served(question: Question, variant: Variant, deployment: Deployment) -> Sequence[Estimate]:
    """The answer, and any that came next in a search."""
    workload, target, hit_rate = question.workload, question.target, question.prefix_hit_rate
    degrees = {name: degree for name in DEGREES if (degree := question.options.get(name))}
    choices: dict[str, Any] = {"gpus": variant.gpus, "split": question.split and not degrees}
    if workload:
        is_laid_out = deployment.prefill or (not target and (variant.gpus or degrees))
        if workload.concurrency or is_laid_out:
            return [simulate(deployment, workload)]
        return plan(deployment, workload, target, **choices, degrees=degrees)
    prompt, answer = question.input_tokens, question.output_tokens
    if target:
        choices["allowed"] = lambda layout: layout.keeps_to(degrees)
        return search(deployment, target, prompt, answer, prefix_hit_rate=hit_rate, **choices)
    return [solve(deployment, Load.of(prompt, answer, hit_rate), variant.concurrency or 1)]


def deployed(question: Question, variant: Variant) -> Deployment:
    def on(gpus: int | None) -> Deployment:
        formats = {"weights": variant.weights, "engine": variant.engine, **question.options}
        return deploy(question.model, variant.gpu, gpus, **formats)

    if variant.gpus is not None or any(name in question.options for name in (*DEGREES, "prefill", "decode")):
        return on(variant.gpus)
    fewest, tokens = on(1), question.longest_request
    fitting: list[Deployment] = []
    for count in gpu_counts(fewest):
        try:
            largest = on(count)
        except Error:  # No layout has that many GPUs.
            continue
        fitting += [largest] if largest.serves(tokens) else []
    clients = variant.concurrency or 1
    roomy = (each for each in fitting if each.memory.largest_batch(tokens) >= ceil_div(clients, each.replicas))
    return next(roomy, fitting[0] if fitting else largest)


def _simulated(served: Estimate, prompt: int, answer: int, hit_rate: float) -> Simulation | None:
    if isinstance(served, Simulation):
        return served
    assert served.concurrency
    if served.concurrency * ROUNDS > _MOST_SIMULATED:
        return None
    workload = synthetic(prompt, answer, concurrency=served.concurrency, prefix_hit_rate=hit_rate)
    if not served.deployment.fits(workload.longest_request):
        workload = synthetic(prompt, answer, concurrency=served.concurrency, prefix_hit_rate=hit_rate, spread=0)
    return simulate(served.deployment, workload)
