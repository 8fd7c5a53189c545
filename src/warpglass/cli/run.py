"""Run a CUDA program, a Python script or any command, with a software GPU as its CUDA device.

examples:
  warpglass run examples/triton_attention.py
  warpglass run app.cu kernels.cu -Iinclude -O3 -- 4096
  warpglass run --gpu a100 --json launches.json train.py --epochs 1
  warpglass run make test
"""

from __future__ import annotations

import argparse
from collections import Counter
from dataclasses import replace

from warpglass.cli.program import DEFAULT_GPU, add_program_options, add_shapes_option, command_of, settings_of


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu", default=DEFAULT_GPU, help="a catalogue name or a TOML file (default: %(default)s)")
    add("--json", metavar="FILE", help="write a summary of the launches")
    add("--autotune", choices=("fastest", "first"), default="fastest", help="first: compile only until one fits")
    add("--allow-overrun", type=int, default=0, metavar="BYTES", help="let kernels touch this much behind an array")
    add_shapes_option(parser)
    add_program_options(parser)


def run(arguments: argparse.Namespace) -> int:
    command, outputs = command_of(arguments, "run", "json")
    settings = replace(settings_of(arguments, arguments.gpu), is_forced=False, autotune=arguments.autotune)
    options = replace(settings.options, overrun_option="--allow-overrun")
    settings = replace(settings, overrun_bytes=arguments.allow_overrun, options=options)
    if not outputs.paths:
        return command.run(settings, lambda _: None).status
    from warpglass.programs import summary

    counts = Counter[summary.Counted]()
    counting = replace(settings, observers=[summary.LaunchCounter])
    status = command.run(counting, lambda launch: counts.update([launch])).status
    outputs.write(json=lambda: summary.document(counts, settings, command.name, status))
    return status
