"""How a model is spread over GPUs."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from warpglass.errors import Error
from warpglass.llm.checks import whole
from warpglass.llm.model import Attention, Model, ceil_div

MOST_GPUS = 4096
DEGREES = ("tensor", "pipeline", "data", "expert")


@dataclass(frozen=True)
class Layout:
    """`data` replicas each serve their own requests, in `pipeline` stages of `tensor` GPUs, on each of `workers`.

    The experts are dealt out whole to `expert` groups of GPUs, and sharded within a group. Those GPUs are one
    replica's, or with `attention_data` those of all `data` replicas, which then step together.
    """

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    expert: int = 1
    workers: int = 1
    attention_data: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "attention_data", self.data > 1 and (self.attention_data or self.expert > self.tensor))

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline * self.data * self.workers

    @property
    def ranks(self) -> int:
        """The replicas that step together, under one batcher."""
        return self.data if self.attention_data else 1

    @property
    def batchers(self) -> int:
        return self.data * self.workers // self.ranks

    @property
    def expert_shards(self) -> int:
        return self.tensor * self.ranks // self.expert

    def keeps_to(self, degrees: Mapping[str, int | None]) -> bool:
        return all(degree in (None, getattr(self, name)) for name, degree in degrees.items())

    def times(self, copies: int) -> Layout:
        """That many copies of one worker. Plain replicas are counted in `data`."""
        return self.pooled(copies) if self.attention_data else replace(self, data=copies)

    def pooled(self, workers: int) -> Layout:
        return replace(self, workers=workers)

    def stage_share(self, model: Model) -> float:
        """Of the layers, in the longest pipeline stage."""
        return ceil_div(model.layers, self.pipeline) / model.layers

    def __str__(self) -> str:
        degrees = {"TP": self.tensor, "PP": self.pipeline, "DP": self.data, "EP": self.expert}
        worker = " ".join(f"{label}{degree}" for label, degree in degrees.items() if degree > 1) or "1 GPU"
        return f"{self.workers} x {worker}" if self.workers > 1 else worker


def pool(model: Model, role: str, degrees: object) -> Layout:
    """The workers of one side of split serving. Within a worker, `data` replicas always share their experts."""
    names = ("workers", *DEGREES)
    if not isinstance(degrees, Mapping) or set(degrees) - set(names):
        raise Error(f"{role} is {reprlib.repr(degrees)}; it takes the degrees {', '.join(names)}")
    stated = {name: whole(f"{role}'s {name}", degree, 1, MOST_GPUS) for name, degree in degrees.items()}
    layout = Layout(**stated, attention_data=model.experts is not None)
    whole(f"the number of {role}'s GPUs", layout.gpus, 1, MOST_GPUS)
    if problem := _problem(model, layout):
        raise Error(f"in {role}, {problem}")
    return layout


def lay_out(model: Model, domain: int, gpus: int | None, **stated: int | None) -> Layout:
    """Complete the `stated` degrees. Tensor parallelism takes as many GPUs as the heads and the link `domain` allow.

    What is left over goes to replicas that share their experts, or for a dense model to pipeline stages.
    """
    degrees = {name: whole(name, degree, 1, MOST_GPUS) for name, degree in stated.items() if degree is not None}
    expert = degrees.pop("expert", None)
    taken = math.prod(degrees.values())
    if gpus is None:
        gpus = max(taken, (expert or 1) * degrees.get("pipeline", 1))
    left, remainder = divmod(whole("gpus", gpus, 1, MOST_GPUS), taken)
    if remainder or (left > 1 and len(degrees) == 3):
        product = " x ".join(f"{name} {degree}" for name, degree in degrees.items())
        raise Error(f"{product} does not make up {gpus} GPUs; gpus is tensor x pipeline x data")
    if "tensor" not in degrees:
        if len(degrees) == 2 or (left <= domain and splits(model, left)):
            degrees["tensor"] = left
        elif model.experts and "data" not in degrees:
            degrees["tensor"], expert = 1, expert or left
        else:
            degrees["tensor"] = max(n for n in _divisors(left) if n <= domain and splits(model, n))
        left //= degrees["tensor"]
    elif not expert and "data" not in degrees:
        degrees["data"], left = left, 1
    if left > 1:
        replicas = "pipeline" in degrees or ((expert or 1) > degrees["tensor"] and "data" not in degrees)
        degrees["data" if replicas else "pipeline"] = left
    layout = Layout(degrees["tensor"], degrees.get("pipeline", 1), degrees.get("data", 1), expert or 1)
    if problem := _problem(model, layout):
        raise Error(problem)
    return layout


def layouts(model: Model, gpus: int) -> Iterator[Layout]:
    """Every way to use exactly `gpus` GPUs."""
    for tensor in _divisors(gpus):
        for pipeline in _divisors(gpus // tensor):
            data = gpus // tensor // pipeline
            for expert in sorted({1, tensor, tensor * data}):
                if not _problem(model, layout := Layout(tensor, pipeline, data, expert)):
                    yield layout


def splits(model: Model, tensor: int) -> bool:
    """Whether the heads can be shared out evenly."""
    return all(
        part.heads % tensor == 0
        and not (isinstance(part, Attention) and part.kv_heads % tensor and tensor % part.kv_heads)
        for part, _ in model.mixers
    )


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _problem(model: Model, layout: Layout) -> str | None:
    if not splits(model, layout.tensor):
        heads = min(part.heads for part, _ in model.mixers)
        possible = ", ".join(str(each) for each in _divisors(heads) if splits(model, each))
        return f"tensor is {layout.tensor}, which does not share out {model.name}'s {heads} heads; use {possible}"
    if layout.pipeline > model.layers:
        return f"a pipeline of {layout.pipeline} stages is longer than {model.name}'s {model.layers} layers"
    if layout.expert == 1:
        return None
    if not model.experts:
        return f"expert is {layout.expert}, but {model.name} has no experts"
    if layout.expert > model.experts.count:
        return f"expert is {layout.expert}, but {model.name} has only {model.experts.count} experts"
    if layout.tensor * layout.ranks % layout.expert:
        return f"expert is {layout.expert}; it must divide tensor or tensor x data, and the layout is {layout}"
    return None
