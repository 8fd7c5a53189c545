"""Run a CUDA program, a Python script or any command, and predict its time and memory on the GPU.

examples:
  warpglass profile --html attention.html examples/triton_attention.py
  warpglass profile --gpu h100,h200,b200 --kernel attention examples/triton_attention.py
  warpglass profile --shapes-only --gpu h100,b200 examples/train_gpt.py
  warpglass profile --shapes-only --baseline main.json --max-slowdown 5 train.py
  warpglass profile --set dram.bandwidth=4800 --json what-if.json train.py --steps 1
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterable
from dataclasses import replace

from warpglass.cli.program import DEFAULT_GPU, add_program_options, add_shapes_option, command_of, settings_of
from warpglass.errors import Error, print_error
from warpglass.hardware.catalogue import override
from warpglass.programs.commands import Command, Output
from warpglass.programs.profiling import profile
from warpglass.report import terminal
from warpglass.report.profile import document, page, text, trace
from warpglass.report.profile.runs import Run
from warpglass.report.profile.text import WIDTH
from warpglass.report.program import baseline
from warpglass.runtime.options import Settings


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu", metavar="GPU[,GPU...]", help=f"names or TOML files (default: the script's own, else {DEFAULT_GPU})")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="what if a figure of `warpglass gpus` changed")
    add("--kernel", action="append", default=[], metavar="NAME", help="only kernels whose names have this or match it")
    add("--no-sample", action="store_true", help="simulate every block of every grid")
    add("--html", metavar="FILE", help="write a page that needs no network")
    add("--json", metavar="FILE", help="write every figure; with -, to standard output")
    add("--trace", metavar="FILE", help="write a timeline for Perfetto")
    add("--baseline", metavar="OLD.json", help="show what has changed since a profile that --json saved")
    add("--max-slowdown", type=float, metavar="PERCENT", help="exit 1 if it is slower than the baseline by more")
    add_shapes_option(parser)
    add_program_options(parser)


def run(arguments: argparse.Namespace) -> int:
    allowed = arguments.max_slowdown
    if allowed is not None and not (arguments.baseline and allowed >= 0):
        raise Error("--max-slowdown takes a percentage from 0 up, and needs --baseline OLD.json")
    olds = None if arguments.baseline is None else baseline.read(arguments.baseline)
    command, outputs = command_of(arguments, "profile", "json", "html", "trace")
    names = [None] if arguments.gpu is None else [name.strip() for name in arguments.gpu.split(",")]
    each_gpu = {(settings := settings_of(arguments, name)).spec: settings for name in names}
    for spec in each_gpu:
        override(spec, arguments.set)  # so that a wrong setting fails before any work
    runs = _profile(command, each_gpu.values(), arguments)
    figures = document.of_program(command.name, runs) if olds or "json" in outputs.paths else {}
    comparisons = baseline.compare(olds, figures) if olds else []
    for run, each in zip(figures.get("runs", ()), comparisons, strict=False):
        run["slowdown"] = each.slowdown if each.slowdown != math.inf else None
    outputs.write(
        lambda: terminal.show(text.program(runs, comparisons), WIDTH if len(runs) < 4 else None, apart=True),
        json=lambda: figures,
        html=lambda: page.page(runs, command.name, comparisons),
        trace=lambda: trace.trace(runs),
    )
    return runs[0].exit_status or _verdict(comparisons, allowed)


def _verdict(comparisons: list[baseline.Comparison], allowed: float | None) -> int:
    """What cannot be compared fails too."""
    status = 0
    for each in comparisons:
        if allowed is not None and (each.slowdown is None or 100 * each.slowdown > allowed):
            slower = f"{each.title}, it is {each.slowdown or 0:.1%} slower, and --max-slowdown allows {allowed:g}%"
            print_error(f"--max-slowdown fails. {each.note}" if each.slowdown is None else slower)
            status = 1
    return status


def _profile(command: Command, each_gpu: Iterable[Settings], arguments: argparse.Namespace) -> list[Run]:
    """The command runs once for each GPU, and once more for each what-if."""
    runs: list[Run] = []
    for settings in each_gpu:
        bases: list[Run] = []
        options = replace(settings.options, sample=not arguments.no_sample, kernels=arguments.kernel)
        for what_if in dict.fromkeys([(), tuple(arguments.set)]):
            shown: Output = "hidden" if runs else "stderr" if arguments.json == "-" else "shown"
            found, outcome = profile(command, replace(settings, options=replace(options, what_if=what_if)), shown)
            for base, run in zip(bases, found, strict=False):
                run.base = base
            runs += (bases := found)
            if outcome.is_interrupted:
                return runs
    return runs
