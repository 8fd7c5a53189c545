"""What an LLM does on each platform: whether it fits, how fast it is, and what limits it.

estimate("config.json", "h200", gpus=4, weights="fp8", concurrency=16).tpot_ms

`simulate`, `search` and simulations of your own start from a deployment:

deployment = deploy("config.json", "h200", gpus=4, weights="fp8", engine="vllm")
deployment.require_fit(tokens=32768)      # or DoesNotFit says by how much, and what would
deployment.kv_bytes_per_token             # on each GPU of a replica
deployment.kv_capacity_tokens             # of one of `deployment.replicas`
deployment.memory.sequence_bytes(4096)    # with pages and sliding windows, out of `deployment.memory.kv`
deployment.step_seconds(Step(decoding=32, context=2000, prompt_tokens=512, prompt_context=1024))
"""

from warpglass.llm.agents.simulation import AgentResult, simulate_agents
from warpglass.llm.deployment import Deployment, DoesNotFit, deploy
from warpglass.llm.engines import ENGINES, Engine
from warpglass.llm.estimates import Estimate, estimate
from warpglass.llm.layout import Layout
from warpglass.llm.loading import load_model
from warpglass.llm.model import Model
from warpglass.llm.planning import Target, frontier, plan, search
from warpglass.llm.simulation import Simulation, simulate
from warpglass.llm.steps import Step
from warpglass.llm.traces import read_trace
from warpglass.llm.workload import Request, Workload, synthetic

__all__ = [
    "ENGINES",
    "AgentResult",
    "Deployment",
    "DoesNotFit",
    "Engine",
    "Estimate",
    "Layout",
    "Model",
    "Request",
    "Simulation",
    "Step",
    "Target",
    "Workload",
    "deploy",
    "estimate",
    "frontier",
    "load_model",
    "plan",
    "read_trace",
    "search",
    "simulate",
    "simulate_agents",
    "synthetic",
]
