"""Simulate agents whose GPU turns alternate with tool calls in CPU sandboxes: task latency, GPU idle time,
and the agents that a platform sustains.

examples:
  warpglass agents config.json --platform x86,grace,vera
  warpglass agents config.json --platform x86 --gpu h200 --agents 400 --kv-policy keep,drop,offload
  warpglass agents config.json --platform gb200-nvl72,vera-rubin-nvl72 --rollout --tasks 4096
  warpglass agents --no-model --platform vera --threads-per-core 1,2
  warpglass agents --show vera
"""

from __future__ import annotations

import argparse
import itertools
import statistics
from dataclasses import fields
from typing import Any

from warpglass.cli.llm import SERVING_OPTIONS, add_table, add_what_if_options, given, switches
from warpglass.cli.outputs import Outputs, add_json_option, show_or_write
from warpglass.errors import Error
from warpglass.hardware.catalogue import find_gpu
from warpglass.hardware.platform import Platform, Unsuited, all_platforms, find_platform, override_platform, with_gpu
from warpglass.llm import load_model, simulate_agents
from warpglass.llm.agents.simulation import default_target
from warpglass.llm.agents.workload import AgentWorkload
from warpglass.report import catalogue, terminal
from warpglass.report.llm import agents

_SERVING = {
    "gpus": (int, "N", "GPUs for each copy of the model (default: the fewest that serve it well)"),
    "weights": (str, "FORMAT", "such as fp8 (default: the config's)"),
    "engine": (str, "NAME", "vllm (default), sglang, trtllm, llama.cpp or ideal"),
    **SERVING_OPTIONS,
}
_LOAD = {
    "agents": (int, "N", "agents that each run task after task (default: as many as are sustained)"),
    "arrival_rate": (float, "R", "tasks that arrive a second, at random"),
    "tasks": (int, "N", "tasks to measure, or the size of a --rollout batch (default: enough, or 1024)"),
    "target_seconds": (float, "S", "the p95 latency that sustained agents keep (default: twice that of a task alone)"),
    "seed": (int, "N", "for the random tasks (default: 0)"),
}
_TASKS = {
    item.name: (type(item.default), "N", f"{item.metadata['about']} (default: {item.default:g})")
    for item in fields(AgentWorkload)
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a config.json, its folder, or a hub name")
    add("--no-model", action="store_true", help="simulate the tools alone")
    add("--show", nargs="?", const="all", metavar="PLATFORM", help="print the platforms' figures, or one's sources")
    listed: dict[str, Any] = {"type": lambda text: [part.strip() for part in text.split(",")], "action": "extend"}
    add("--platform", metavar="A,B", help="names, TOML files or all (default: all but the racks)", **listed)
    add("--gpu", metavar="A,B", help="put these GPUs in the platform instead of its own", **listed)
    add("--kv-policy", metavar="A,B", help="while a tool runs: keep (default), drop or offload", **listed)
    add("--threads-per-core", metavar="1,2", help="for tools (default: all that the CPU has)", **listed)
    add_what_if_options(add)
    add_json_option(add)
    add("--html", metavar="FILE", help="write a page that needs no network")
    load = parser.add_argument_group("load")
    load.add_argument("--rollout", action="store_true", help="start one batch at once, and time it to its last task")
    add_table(load.add_argument, _LOAD)
    add_table(parser.add_argument_group("tasks").add_argument, _TASKS)
    add_table(parser.add_argument_group("serving").add_argument, _SERVING)


def run(arguments: argparse.Namespace) -> int:
    if arguments.show:
        shown = _platforms(arguments.show.split(","))
        return show_or_write(arguments, lambda: catalogue.platforms(shown), lambda: catalogue.platforms_document(shown))
    if (arguments.model is None) != arguments.no_model:
        raise Error("agents needs either a model, such as config.json, or --no-model; see `warpglass agents -h`")
    model = None if arguments.no_model else load_model(arguments.model)
    settings = given(arguments, *_LOAD, *_TASKS, *_SERVING, "rollout")
    settings |= {"assume": assumed} if (assumed := switches(arguments)) else {}
    combinations = itertools.product(
        _platforms(arguments.platform or (["x86"] if arguments.gpu else ["dgx-spark", "x86", "grace", "vera"])),
        list(map(find_gpu, arguments.gpu)) if arguments.gpu else [None],
        arguments.kv_policy or ["keep"],
        [int(text) if text in ("1", "2") else text for text in arguments.threads_per_core or []] or [None],
    )
    outputs = Outputs(arguments, "json", "html")
    # A case that cannot be, such as a model that one platform cannot hold, is left out with its reason.
    cases, targets, refusals, results = [], [], list[str](), []
    for platform, gpu, policy, threads in combinations:
        try:
            host = override_platform(with_gpu(platform, gpu or platform.gpu), arguments.set)
            case: dict[str, Any] = {"platform": host, "kv_policy": policy, "threads_per_core": threads}
            if not (arguments.rollout or arguments.target_seconds):
                targets.append(default_target(model, **case, **settings))
            cases.append(case)
        except Unsuited as error:
            refusals.append(str(error))
    settings.setdefault("target_seconds", statistics.median_high(targets) if targets else None)
    for case in cases:
        try:
            results.append(simulate_agents(model, **case, **settings))
        except Unsuited as error:
            refusals.append(str(error))
    refusals = list(dict.fromkeys(refusals))
    if not results:
        raise Error("\n".join(refusals))
    outputs.write(
        None if arguments.json else lambda: terminal.show(agents.comparison(results, refusals)),
        json=lambda: agents.document(results, refusals),
        html=lambda: agents.page(results, refusals),
    )
    return 0


def _platforms(names: list[str]) -> list[Platform]:
    return [each for name in names for each in (all_platforms() if name.lower() == "all" else [find_platform(name)])]
