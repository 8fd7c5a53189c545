"""A model on GPUs, under an engine: what fits, and how long a step takes."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from warpglass.errors import Error
from warpglass.hardware.catalogue import find_gpu
from warpglass.hardware.spec import GpuSpec
from warpglass.llm.checks import real, whole
from warpglass.llm.device import RUBIN, Device, assumptions_for, device_for
from warpglass.llm.engines import Engine, find_engine
from warpglass.llm.formats import BF16, FORMATS, Format, cache_format, weight_format
from warpglass.llm.layout import Layout, lay_out, layouts, pool
from warpglass.llm.loading import ModelSource, load_model
from warpglass.llm.memory import GIB, MemoryPlan, Weights, gibibytes, plan_memory
from warpglass.llm.model import Attention, Experts, Layer, Mlp, Model, Speculation
from warpglass.llm.steps import Breakdown, Step, StepModel
from warpglass.operators import link_domain

_ACCEPTANCE = 0.7
_HIGHEST_FRACTION = 0.97
_KERNELS_OF_A_PART = 6
_MOST_REMEDY_GPUS = 256
_DECISIVE_FIGURES = {"sms": "SMs", "clock_mhz": "clock", "memory_bytes": "memory", "dram.bandwidth": "memory bandwidth"}
_DECISIVE_FIGURES |= {f"tensor_cores.{kind}_tflops": f"{kind.upper()} rate" for kind in ("bf16", "fp8", "fp4")}
_DECISIVE_FIGURES |= {"l2_bytes": "L2 size", "links.nvlink_gb_per_s": "NVLink", "board_watts": "power"}


class DoesNotFit(Error):
    """`short_bytes` is what each GPU lacks; `remedies` are changes that would each be enough."""

    def __init__(self, message: str, short_bytes: float = 0, remedies: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.short_bytes, self.remedies = short_bytes, remedies


@dataclass(frozen=True)
class Deployment:
    """Made by `deploy`. Capacities and steps are those of one of the `replicas`.

    With a `prefill` layout, prompts have GPUs of their own, and all else here describes those that decode.
    """

    model: Model
    gpu: GpuSpec
    layout: Layout
    weights: Format
    kv: Format
    engine: Engine
    assumed: frozenset[str] = frozenset()
    other_bytes: dict[str, int] = field(default_factory=dict, hash=False)
    prefill: Layout | None = None
    speculation: Speculation | None = None
    offload_bytes: int = 0
    """Host memory for cached prefixes, for each GPU."""

    @property
    def gpus(self) -> int:
        return self.layout.gpus + (self.prefill.gpus if self.prefill else 0)

    @property
    def replicas(self) -> int:
        return self.layout.data * self.layout.workers

    @property
    def label(self) -> str:
        return f"prefill {self.prefill}, decode {self.layout}" if self.prefill else str(self.layout)

    @property
    def gain(self) -> float:
        """The tokens that a decoding sequence gains in a step."""
        return self.speculation.gain if self.speculation else 1

    @cached_property
    def prefiller(self) -> Deployment:
        """The GPUs that take in prompts."""
        return self.laid_out(self.prefill) if self.prefill else self

    def laid_out(self, layout: Layout, prefill: Layout | None = None) -> Deployment:
        """Deployments made this way share the step times of like workers."""
        made = replace(self, layout=layout, prefill=prefill)
        made.__dict__.update(_step_models=self._step_models, device=self.device, formats=self.formats)
        return made

    @property
    def is_projection(self) -> bool:
        return self.gpu.basis == "announced" or self.gpu.capability == RUBIN

    @cached_property
    def formats(self) -> Weights:
        return Weights(self.model, self.weights, self.engine.gguf)

    @cached_property
    def memory(self) -> MemoryPlan:
        return plan_memory(
            self.formats, self.gpu, self.layout, self.kv, self.engine, self.other_bytes, self.speculation
        )

    @property
    def kv_bytes_per_token(self) -> float:
        """On each GPU of the replica, while no window is full. `memory.sequence_bytes` knows windows and pages."""
        return self.memory.growing_bytes + sum(self.memory.windows.values())

    @property
    def kv_capacity_tokens(self) -> int:
        return int(max(0, self.memory.kv) / max(1, self.kv_bytes_per_token))

    @cached_property
    def device(self) -> Device:
        return device_for(self.gpu, self.engine, self.assumed)

    @cached_property
    def _step_models(self) -> dict[Layout, StepModel]:
        return {}

    @cached_property
    def _steps(self) -> StepModel:
        worker = replace(self.layout, data=self.layout.ranks, workers=1)
        if worker not in self._step_models:
            self._step_models[worker] = StepModel(self.formats, self.device, worker, self.kv, self.speculation)
        return self._step_models[worker]

    def step_seconds(self, step: Step) -> float:
        """Quick enough for a simulation's inner loop."""
        return self._steps.seconds(step)

    def breakdown(self, step: Step) -> Breakdown:
        return self._steps.breakdown(step)

    def transfer_seconds(self, tokens: int) -> float:
        """To move a prompt's cache from the GPUs that made it to those that decode. Each has a link of its own."""
        size = max(each.memory.sequence_bytes(tokens) for each in (self, self.prefiller))
        near = 2 if self.gpus <= link_domain(self.gpu) else 1
        return self.device.collective("KV transfer", "send", size, 2, near).seconds

    @property
    def refusal(self) -> str | None:
        """Why the engine would not start with this layout, if it would not."""
        layout, formats = self.layout, self.formats
        if self.engine.gguf and (layout.tensor > 1 or layout.expert > 1):
            return f"{self.engine.name} has no tensor or expert parallelism"
        for part, _ in self.model.parts:
            routed = [(each, layout.expert_shards) for each in part.expert] if isinstance(part, Experts) else []
            for matrix, shards in [(each, layout.tensor) for each in part.matrices] + routed:
                if shards > 1 and matrix.split == "inputs":
                    if matrix.inputs % shards:
                        return f"engines refuse {layout}, which cuts {matrix.name} unevenly"
                    stored, width = formats.of(part, matrix), matrix.sharded(shards)[1]
                    block = formats.fp8_block if stored.name == "fp8" else 1
                    if width % (block := stored.group if stored.is_grouped else block):
                        return f"engines refuse {layout}, which cuts the blocks of {block} in {matrix.name}"
        return self.prefiller.refusal if self.prefill else None

    @property
    def notes(self) -> list[str]:
        model, weights, notes = self.model, self.weights, []
        if weights.math and not self.device.math_for(weights):
            notes.append(f"no Tensor Cores take {weights.name}, so the weights are widened to BF16")
        if refusal := self.refusal:
            notes.append(refusal)
        if guess := self.speculation:
            if guess.is_head and not model.multi_token_layers:
                notes.append("the model has no multi-token head, so one of its own layer's size is assumed")
            notes.append(f"at an acceptance of {guess.acceptance:g}, a step gains {guess.gain:.2f} tokens a sequence")
        borrowed, origins = defaultdict[str, list[str]](list), self.device.spec.provenance
        for key, name in _DECISIVE_FIGURES.items():
            if key in origins and (lender := origins[key].borrowed_from):
                borrowed[lender].append(name)
        notes += [f"these figures are borrowed from the {gpu}: {', '.join(names)}" for gpu, names in borrowed.items()]
        return notes

    @cached_property
    def lag_seconds(self) -> float:
        """What one prompt takes of the host, beside the steps."""
        return sum(count for _, count in self.model.parts) * _KERNELS_OF_A_PART * self.engine.lag_us / 1e6

    def fits(self, tokens: int = 1) -> bool:
        """Whether the weights leave room for one sequence of that length."""
        return all(each.memory.sequence_bytes(tokens) <= each.memory.kv for each in (self, self.prefiller))

    def serves(self, tokens: int = 1) -> bool:
        """Whether it fits, and the engine would start."""
        return self.fits(tokens) and not self.refusal

    def or_workable(self, degrees: Mapping[str, int | None]) -> Deployment:
        """Where the engine refuses this layout or it does not fit, the nearest with those degrees that will do."""
        if self.gpus == 1 or self.serves():
            return self
        allowed = (each for each in layouts(self.model, self.gpus) if each.keeps_to(degrees))
        ranked = sorted(allowed, key=lambda each: (each.batchers, each.pipeline, -each.tensor))
        accepted = [each for each in (self, *map(self.laid_out, ranked)) if not each.refusal]
        return next((each for each in accepted if each.fits()), accepted[0] if accepted else self)

    def require_fit(self, tokens: int = 1) -> None:
        if self.fits(tokens):
            return
        if self.prefill:
            self.prefiller.require_fit(tokens)
            self.laid_out(self.layout).require_fit(tokens)
        memory = self.memory
        needed = memory.sequence_bytes(tokens)
        short, remedies = needed - memory.kv, tuple(self._remedies(tokens))
        cache = f" and the KV cache of {tokens:,} tokens {gibibytes(needed)}" if tokens > 1 else ""
        raise DoesNotFit(
            f"{self.model.name} in {self.weights.name} does not fit on {self._worker_gpus} x {self.gpu.name}: each "
            f"GPU is {gibibytes(short)} short. Its weights take {gibibytes(memory.weights)}{cache}, and "
            f"{gibibytes(max(0, memory.kv + memory.weights))} of {gibibytes(memory.total)} is free for them. "
            + (f"It would fit with {', or '.join(remedies)}" if remedies else "No single change would be enough"),
            short,
            remedies,
        )

    @property
    def _worker_gpus(self) -> int:
        return self.layout.gpus // self.layout.workers

    def _remedies(self, tokens: int) -> Iterator[str]:
        for gpus in (1 << power for power in range(self._worker_gpus.bit_length(), _MOST_REMEDY_GPUS.bit_length())):
            try:
                layout = lay_out(self.model, link_domain(self.gpu), gpus)
            except Error:
                break
            if self.laid_out(layout).or_workable({}).fits(tokens):
                yield f"{gpus} GPUs"
                break
        narrow = ("q8_0", "q4_k_m") if self.engine.gguf else ("fp8", "nvfp4" if "fp4" in self.device.peaks else "int4")
        if name := next((name for name in narrow if replace(self, weights=FORMATS[name]).fits(tokens)), None):
            yield f"{name} weights"
        if replace(self, kv=cache_format(narrow[0])).fits(tokens):
            yield f"a KV cache in {narrow[0]}"
        if replace(self, engine=replace(self.engine, memory_fraction=_HIGHEST_FRACTION)).fits(tokens):
            yield f"a memory fraction of {_HIGHEST_FRACTION}"
        if replace(self, other_bytes=self.other_bytes | {"page cache": 0}).fits(tokens):
            yield "the page cache dropped"
        if longest := self.memory.longest_context():
            yield f"at most {longest:,} tokens a request"


def deploy(
    model: ModelSource,
    gpu: str | os.PathLike[str] | GpuSpec = "h100",
    gpus: int | None = None,
    *,
    weights: str | Format | None = None,
    kv: str | Format | None = None,
    engine: str | Engine = "vllm",
    tensor: int | None = None,
    pipeline: int | None = None,
    data: int | None = None,
    expert: int | None = None,
    prefill: Mapping[str, int] | None = None,
    decode: Mapping[str, int] | None = None,
    speculate: int | None = None,
    acceptance: float | None = None,
    draft: ModelSource | None = None,
    offload_gib: float = 0,
    max_batch: int | None = None,
    step_tokens: int | None = None,
    memory_fraction: float | None = None,
    other_gib: float = 0,
    page_cache_gib: float = 0,
    assume: Mapping[str, bool] | None = None,
) -> Deployment:
    """Check and complete a deployment. It may not fit: ask `fits`, or `require_fit` for the reason.

    `weights` defaults to the checkpoint's own format, and `kv` to the checkpoint's or the engine's. `other_gib` is
    the memory of other processes; `page_cache_gib` counts only where the CPU shares the memory. `prefill` and `decode`
    each give the `workers` of a pool and their degrees, in the place of all other degrees.
    """
    loaded, spec, served_by = load_model(model), find_gpu(gpu), find_engine(engine)
    if max_batch is not None:
        served_by = replace(served_by, max_batch=whole("max_batch", max_batch, 1, 1 << 16))
    if step_tokens is not None:
        served_by = replace(served_by, step_tokens=whole("step_tokens", step_tokens, 16, 1 << 20))
    if memory_fraction is not None:
        served_by = replace(served_by, memory_fraction=real("memory_fraction", memory_fraction, 0.01, 1))
    degrees = {"tensor": tensor, "pipeline": pipeline, "data": data, "expert": expert}
    if prefill is None and decode is None:
        layout, prompts = lay_out(loaded, link_domain(spec), gpus, **degrees), None
    elif prefill is None or decode is None or any(degree is not None for degree in degrees.values()):
        raise Error("split serving takes both prefill and decode, and they hold all of its degrees")
    else:
        layout, prompts = pool(loaded, "decode", decode), pool(loaded, "prefill", prefill)
        if gpus not in (None, layout.gpus + prompts.gpus):
            raise Error(f"gpus is {gpus}, but prefill and decode have {layout.gpus + prompts.gpus} between them")
    if (offload := round(real("offload_gib", offload_gib, 0, 1e5) * GIB)) and spec.is_unified:
        raise Error(f"the {spec.title} has one memory, so there is nowhere to offload a KV cache")
    others = {"other processes": round(real("other_gib", other_gib, 0, 1e5) * GIB)}
    if real("page_cache_gib", page_cache_gib, 0, 1e5) and spec.unified.installed_bytes:
        others["page cache"] = round(page_cache_gib * GIB)
    stored = _checkpoint_format(loaded) if weights in (None, "auto") else weight_format(weights or "")
    cache = _default_cache(loaded, spec, stored, served_by) if kv in (None, "auto") else cache_format(kv or "")
    settings = (assumptions_for(spec, assume), others, prompts, _speculation(loaded, speculate, acceptance, draft))
    made = Deployment(loaded, spec, layout, stored, cache, served_by, *settings, offload)
    return made if prompts else made.or_workable(degrees)


def _checkpoint_format(model: Model) -> Format:
    if method := model.quantisation.unknown:
        raise Error(f"{model.name} is quantised by {method!r}, whose format is not known; state the weights' format")
    return model.quantisation.weights or BF16


def _default_cache(model: Model, spec: GpuSpec, weights: Format, engine: Engine) -> Format:
    if model.quantisation.kv:
        return model.quantisation.kv
    narrow = device_for(spec, engine, frozenset()).math_for(weights) in ("fp8", "fp4")
    return cache_format("fp8") if narrow and spec.capability >= (engine.fp8_cache_from or 1000) else BF16


def _speculation(
    model: Model, tokens: int | None, acceptance: float | None, draft: ModelSource | None
) -> Speculation | None:
    """Without a `draft`, it is a multi-token head, which like EAGLE's repeats the model's last layer."""
    if not tokens:
        if acceptance is not None or draft is not None:
            raise Error("acceptance and draft are for speculative decoding; say how many tokens to speculate")
        return None
    chance = real("acceptance", _ACCEPTANCE if acceptance is None else acceptance, 0, 1)
    drafter = replace(model, stack=(_last_layer(model),)) if draft is None else load_model(draft)
    return Speculation(whole("speculate", tokens, 1, 64), chance, drafter, is_head=draft is None)


def _last_layer(model: Model) -> Layer:
    """The last attention and the last MLP or experts."""
    parts = [part for layer in reversed(model.stack) for part in layer]
    found = (next((part for part in parts if isinstance(part, kind)), None) for kind in (Attention, Experts | Mlp))
    return tuple(part for part in found if part)
