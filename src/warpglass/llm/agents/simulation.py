"""`wg.llm.simulate_agents` and its result."""

from __future__ import annotations

import inspect
import os
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from warpglass.errors import Error, suggestion
from warpglass.hardware.platform import Platform, Unsuited, find_platform, with_gpu
from warpglass.hardware.spec import GpuSpec
from warpglass.llm.agents.cell import KV_POLICIES, Partition, deploy_on
from warpglass.llm.agents.experiment import DEFAULT_SLOWDOWN, Batch, Capacity, Experiment, Latency, Metrics, limiter
from warpglass.llm.agents.workload import AgentWorkload
from warpglass.llm.checks import chosen, real, whole
from warpglass.llm.deployment import Deployment, deploy
from warpglass.llm.loading import ModelSource

DEFAULT_ROLLOUTS = 1024

_WORKLOAD_SETTINGS = [item.name for item in fields(AgentWorkload)]
_SERVING_SETTINGS = [name for name in inspect.signature(deploy).parameters if name not in ("model", "gpu")]
_POLICY_ALIASES = {"recompute": "drop"}
_MOST = 10**7
_LONG_TAIL = 1.5
_SHORTEST_TASK = 1e-6


@dataclass(frozen=True, kw_only=True)
class AgentResult(Metrics):
    """`agents` is None under an arrival rate, and `batch` is None but for rollouts."""

    platform: Platform = field(repr=False)
    deployment: Deployment | None = field(repr=False)
    replicas: int
    workload: AgentWorkload = field(repr=False)
    kv_policy: str
    threads_per_core: int
    seed: int
    agents: int | None
    arrival_rate: float | None
    batch: Batch | None
    latency_alone: Latency
    limiter: str
    is_projection: bool
    _experiment: Experiment = field(repr=False, compare=False)
    _target_seconds: float | None = field(repr=False)

    @cached_property
    def capacity(self) -> Capacity:
        """It takes several more simulations, which run on first use."""
        return self._experiment.capacity(self._target_seconds)

    @property
    def sustained_agents(self) -> int:
        return self.capacity.agents


def simulate_agents(
    model: ModelSource | None,
    platform: str | os.PathLike[str] | Platform = "x86",
    *,
    gpu: str | os.PathLike[str] | GpuSpec | None = None,
    agents: int | None = None,
    arrival_rate: float | None = None,
    rollout: bool = False,
    tasks: int | None = None,
    kv_policy: str = "keep",
    threads_per_core: int | None = None,
    target_seconds: float | None = None,
    seed: int = 0,
    **settings: Any,
) -> AgentResult:
    """Simulate `agents` that each run one task after another, tasks at an `arrival_rate` a second, or one `rollout`
    batch of `tasks`. With none of these, simulate as many agents as the platform sustains.

    `settings` are the fields of `AgentWorkload` and the keywords of `deploy`. With no `model`, only the tools run.
    """
    agents = None if agents is None else whole("agents", agents, 1, _MOST)
    tasks = None if tasks is None else whole("tasks", tasks, 1, _MOST)
    arrival_rate = None if arrival_rate is None else real("arrival_rate", arrival_rate, 1e-4, 1e9)
    if arrival_rate and (agents or rollout):
        raise Error(f"arrival_rate and {'agents' if agents else 'rollout'} each set the load; pass one of them")
    target_seconds = None if target_seconds is None else real("target_seconds", target_seconds, 1e-6, 1e9)
    host = find_platform(platform) if gpu is None else with_gpu(find_platform(platform), gpu)
    experiment = _experiment(model, host, kv_policy, threads_per_core, seed, settings)
    batch = None
    if arrival_rate:
        metrics = experiment.arriving(arrival_rate, tasks)
    elif rollout:
        tasks = tasks or DEFAULT_ROLLOUTS
        agents = min(agents or tasks, tasks)
        metrics, batch = experiment.rollout(agents, tasks)
    else:
        agents = agents or experiment.capacity(target_seconds).agents or 1
        metrics = experiment.looping(agents, tasks)
    partition, deployment = experiment.partition(agents), experiment.whole.deployment
    stragglers = batch and batch.seconds > _LONG_TAIL * batch.p90_seconds
    return AgentResult(
        **vars(metrics),
        platform=host,
        deployment=deployment,
        replicas=partition.workers * partition.cells * (deployment.layout.ranks if deployment else 0),
        workload=experiment.workload,
        kv_policy=partition.kv_policy,
        threads_per_core=partition.threads_per_core,
        seed=experiment.seed,
        agents=agents,
        arrival_rate=arrival_rate,
        batch=batch,
        latency_alone=experiment.alone.latency,
        limiter="stragglers" if stragglers else limiter(partition, metrics, experiment.alone),
        is_projection=host.is_projection or bool(deployment and deployment.is_projection),
        _experiment=experiment,
        _target_seconds=target_seconds,
    )


def default_target(model: ModelSource | None, platform: Platform, **options: Any) -> float:
    """The seconds that `simulate_agents` would hold that platform to by itself."""
    options |= {"agents": 1, "arrival_rate": None, "tasks": None}
    return DEFAULT_SLOWDOWN * simulate_agents(model, platform, **options).latency_alone.p95


def _experiment(
    model: ModelSource | None,
    platform: Platform,
    kv_policy: str,
    threads_per_core: int | None,
    seed: int,
    settings: dict[str, Any],
) -> Experiment:
    known = [*_WORKLOAD_SETTINGS, *_SERVING_SETTINGS]
    if name := next((name for name in settings if name not in known), None):
        raise Error(f"unknown setting {name!r}{suggestion(name, known)}")
    workload = AgentWorkload(**{name: settings[name] for name in _WORKLOAD_SETTINGS if name in settings})
    serving = {name: settings[name] for name in _SERVING_SETTINGS if name in settings}
    policy = chosen("KV policy", kv_policy, {name: name for name in KV_POLICIES}, _POLICY_ALIASES)
    most_threads = platform.cpu.threads_per_core
    threads = most_threads if threads_per_core is None else whole("threads_per_core", threads_per_core, 1, 2)
    if threads > most_threads:
        raise Unsuited(f"{platform.name} has one thread a core, so threads_per_core cannot be {threads}")
    if policy == "offload" and platform.unified:
        raise Unsuited(f"{platform.name} has one memory, so there is nowhere to offload a KV cache; use keep or drop")
    if model is None and (serving or policy != "keep"):
        raise Error(f"{next(iter(serving), 'kv_policy')} is a setting of the model, but there is no model")
    if model is None and workload.tool_seconds + workload.tool_wait_seconds < _SHORTEST_TASK:
        raise Error("with no model and no tool time, a task has nothing to do; raise tool_seconds")
    deployment = None if model is None else deploy_on(platform, model, workload.final_context, serving)
    return Experiment(Partition(platform, workload, deployment, policy, threads), whole("seed", seed, 0, 1 << 32))
