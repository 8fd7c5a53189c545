"""What the commands that run a user's program share."""

from __future__ import annotations

import argparse

from warpglass.cli.outputs import Outputs
from warpglass.errors import Error
from warpglass.files import output
from warpglass.hardware.catalogue import find_gpu
from warpglass.programs.commands import Command
from warpglass.runtime.options import NUMERICS, Options, Settings, checked_threads
from warpglass.toolchain.dependencies import named_paths

DEFAULT_GPU = "h100"

_PROGRAM_HELP = "a Python script, CUDA sources with nvcc's flags, or any command; then its own arguments"


def add_program_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] COMMAND [ARGS ...]"
    add = parser.add_argument
    add("--numerics", choices=NUMERICS, default="exact", help="fast: Tensor Cores add in FP32, not as a GPU does")
    add("--gpus", type=int, metavar="N", help="GPUs in the machine (default: 1, or one for each of torchrun's ranks)")
    add("--threads", type=int, metavar="N", help="host threads for kernels (default: every core)")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND [ARGS ...]", help=_PROGRAM_HELP)


def add_shapes_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes-only", action="store_true", help="times and memory, without the large arithmetic")
    parser.add_argument("--ranks", type=int, metavar="N", help="with --shapes-only: stand for a job of N ranks")


def command_of(arguments: argparse.Namespace, verb: str, *options: str) -> tuple[Command, Outputs]:
    """With the files that `options` name, none of which may replace a file among the command's words."""
    words: list[str] = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    output.protect(*named_paths(words))
    outputs = Outputs(arguments, *options)
    if not words:
        raise Error(f"{verb} needs a script, as in `warpglass {verb} script.py`; see `warpglass {verb} -h`")
    return Command(words), outputs


def settings_of(arguments: argparse.Namespace, gpu: str | None) -> Settings:
    checked_threads(arguments.threads)
    spec = find_gpu(DEFAULT_GPU if gpu is None else gpu)
    skips = getattr(arguments, "shapes_only", False)
    options = Options(keeps_time=skips, shapes_only=skips)
    counts = {"gpus": arguments.gpus, "ranks": getattr(arguments, "ranks", None)}
    return Settings(spec, arguments.numerics, arguments.threads, gpu is not None, options=options, **counts)
