"""Rank the configurations of autotuned Triton kernels, or of CUDA code, by predicted time.

examples:
  warpglass tune --gpu h100,b200 --size N=1024,2048 examples/tune_matmul.py {N} {N} {N}
  warpglass tune --check -D TILE=16,32,64 -D ROWS=4,8,16 -D PAD=0,1 examples/transpose.cu 1024
  warpglass tune --kernel transpose -D TILE=16,32 -D ROWS=4,8 --size N=1024 --grid N/TILE,N/TILE --block TILE,ROWS \\
      --arg 'f32[N*N]' --arg 'f32[N*N]' --arg N examples/transpose.cu
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from warpglass.cli.outputs import Outputs, destination
from warpglass.errors import Error
from warpglass.files import cache, output
from warpglass.report import terminal
from warpglass.report import tune as report
from warpglass.report.profile import progress
from warpglass.toolchain.dependencies import named_paths
from warpglass.toolchain.recipe import SOURCE_SUFFIXES
from warpglass.tune import CudaKernel, CudaProgram, TritonScript, tune
from warpglass.tune.expressions import Argument, Expression, WrittenLaunch
from warpglass.tune.sweeps import Journal
from warpglass.tune.target import Target, filled, grid_of

_TROUBLE = 1
_LAUNCH = {"grid": "grid", "block": "block", "shared": "shared_bytes", "cluster": "cluster"}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] PROGRAM [ARGS ...]"
    _add_own_options(parser)
    about = "a script, or CUDA sources with nvcc's flags; then its arguments, where {NAME} takes each size"
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="PROGRAM [ARGS ...]", help=about)


def _add_own_options(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"action": "append", "default": []}
    add = parser.add_argument
    add("--gpu", default="h100", metavar="GPU[,GPU...]", help="names or TOML files (default: %(default)s)")
    add("--size", **many, metavar="NAME=V[,V...]", help="problem sizes, each tuned apart")
    add("--kernel", **many, metavar="NAME", help="only kernels whose names have this; with --grid, the one to launch")
    add("--limit", type=int, metavar="N", help="stop a script after its first N searches")
    add("--check", action="store_true", help="also run each candidate under the checker, and compare their results")
    add("--top", type=int, default=10, metavar="N", help="candidates to list (default: %(default)s)")
    add("--json", metavar="FILE", help="write every candidate; with -, to standard output")
    add = parser.add_argument_group("a CUDA space").add_argument
    add("-D", "--define", **many, metavar="NAME=V[,V...]", help="a macro's values")
    add("--param", **many, metavar="NAME=V[,V...]", help="the values of a name that only the launch uses")
    add("--where", **many, metavar="EXPR", help="only candidates for which this holds")
    add = parser.add_argument_group("one CUDA kernel, without its program").add_argument
    add("--grid", metavar="EXPR[,EXPR...]", help="as in 'cdiv(N, TILE), cdiv(M, TILE)'")
    add("--block", metavar="EXPR[,EXPR...]")
    add("--shared", metavar="EXPR", help="bytes of dynamic shared memory")
    add("--cluster", metavar="EXPR[,EXPR...]")
    add("--arg", **many, metavar="ARG", help="one for each parameter: an EXPR, f16(EXPR), f32[EXPR] or i32[EXPR]<EXPR")
    add = parser.add_argument_group("running the sweep").add_argument
    add("--workers", type=int, metavar="N", help="local processes (default: one a core)")
    add("--scheduler", metavar="ADDRESS", help="a Dask cluster, in their place")
    add("--save", metavar="FILE", help="where results go as they arrive, to resume from (default: in the cache)")
    add("--fresh", action="store_true", help="use no saved result")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for each candidate (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    path, *words = _command(arguments)
    if arguments.top < 1:
        raise Error(f"--top must be 1 or more, not {arguments.top}")
    sizes = _sizes(arguments.size)
    every_size = [size for axes in [*sizes, _axes(arguments.param, "--param")] for size in grid_of(axes, "sizes")]
    output.protect(path, *named_paths({filled(word, size): None for word in words for size in every_size}))
    outputs = Outputs(arguments, "json")
    target = _target(arguments, path, words, sizes[0])
    with progress.shown(os.path.basename(path), "finding candidates") as update:
        tuning = tune(
            target,
            gpus=[name.strip() for name in arguments.gpu.split(",")],
            sizes=sizes,
            save=_saved_file(arguments, path),
            progress=lambda done, total: update(f"{done} of {total} candidates", done / max(total, 1)),
            **{name: getattr(arguments, name) for name in ("check", "timeout", "fresh", "workers", "scheduler")},
        )

    def show() -> None:
        terminal.show(report.rankings(tuning, arguments.top), report.WIDTH)
        print(report.to_paste(tuning))

    outputs.write(show, json=tuning.to_dict)
    return 0 if tuning.is_clean else _TROUBLE


def _command(arguments: argparse.Namespace) -> list[str]:
    """Our options may also follow a CUDA source, up to `--`, as a compiler's do."""
    command: list[str] = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise Error("tune needs a script or a .cu file, as in `warpglass tune matmul.py`; see `warpglass tune -h`")
    if not command[0].endswith(SOURCE_SUFFIXES):
        return command
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    _add_own_options(parser)
    end = command.index("--") if "--" in command else len(command)
    try:
        return [*parser.parse_known_args(command[:end], arguments)[1], *command[end:]]
    except argparse.ArgumentError as error:
        raise Error(f"{error}; put the program's own arguments after --") from None


def _saved_file(arguments: argparse.Namespace, program: str) -> str:
    if arguments.save is not None:
        destination(arguments, "save")
        return str(arguments.save)
    path = cache.location("sweep", cache.digest(os.path.abspath(program)))
    try:
        Journal(path)
    except Error:  # Damage to the cache only costs time.
        with contextlib.suppress(OSError):
            path.unlink()
    cache.mark_used(path)
    return str(path)


def _target(arguments: argparse.Namespace, path: str, words: list[str], sizes: Collection[str]) -> Target:
    if not path.endswith(SOURCE_SUFFIXES):
        _refuse(arguments, ["define", "param", "where", "arg", *_LAUNCH], "a script's space is its @triton.autotune")
        if path.lower().endswith((".ptx", ".cuh")):
            raise Error(f"{path} has no settings to sweep by itself; pass a .cu file or a Triton script")
        return TritonScript(path, words, kernels=arguments.kernel, limit=arguments.limit)
    _refuse(arguments, ["limit"], "CUDA code has one search for each size")
    macros = _axes([each if "=" in each else f"{each}=1" for each in arguments.define], "-D")
    params = _axes(arguments.param, "--param")
    if not macros and not params:
        raise Error(f"there is nothing to sweep in {path}; give a macro's values, as in -D TILE=16,32")
    names = [*sizes, *macros, *params]
    conditions = [Expression(each, names, "--where") for each in arguments.where]
    space: dict[str, Any] = {"macros": macros, "params": params}
    space["where"] = lambda **values: all(condition(**values) for condition in conditions)
    shape = {key: Expression(text, names, f"--{n}") for n, key in _LAUNCH.items() if (text := getattr(arguments, n))}
    if not shape and not arguments.arg:
        return CudaProgram(path, words, kernels=arguments.kernel, **space)
    if len(arguments.kernel) != 1 or not {"grid", "block"} <= shape.keys():
        raise Error("launching a kernel by itself takes one --kernel, --grid, --block, and an --arg for each parameter")
    launch = WrittenLaunch(shape, [Argument(text, names, position) for position, text in enumerate(arguments.arg)])
    return CudaKernel(path, arguments.kernel[0], launch, options=[word for word in words if word != "--"], **space)


def _refuse(arguments: argparse.Namespace, options: Sequence[str], reason: str) -> None:
    if given := [name for name in options if getattr(arguments, name) not in (None, [])]:
        raise Error(f"--{given[0]} does not apply, since {reason}; leave it out")


def _sizes(options: Sequence[str]) -> list[dict[str, list[Any]]]:
    """Options that give the same names are alternatives, and those that give other names combine with them."""
    groups: dict[frozenset[str], list[dict[str, list[Any]]]] = {}
    for axes in (_axes([option], "--size") for option in options):
        if clash := next((names for names in groups if names != axes.keys() and names & axes.keys()), None):
            raise Error(f"one --size gives {', '.join(sorted(clash))} and another {', '.join(axes)}; make them agree")
        groups.setdefault(frozenset(axes), []).append(axes)
    sizes: list[dict[str, list[Any]]] = [{}]
    for alternatives in groups.values():
        sizes = [size | axes for size in sizes for axes in alternatives]
    return sizes


def _axes(options: Sequence[str], option: str) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for name, value in (pair for text in options for pair in _pairs(text, option)):
        axes.setdefault(name, []).append(value)
    return axes


def _pairs(text: str, option: str) -> Iterator[tuple[str, Any]]:
    """Of `M=1,2 N=3`, or `M=1,2,N=3`."""
    name = ""
    for item in re.split(r"\s*,\s*|\s+(?=\w+=)", re.sub(r"\s*=\s*", "=", text.strip())):
        before, equals, after = item.partition("=")
        name, value = (before, after) if equals else (name, item)
        if not name.isidentifier() or not value:
            raise Error(f"cannot read {option} {text!r}; write a name and its values, as in {option} N=64,128")
        yield name, _number_or_word(value)


def _number_or_word(text: str) -> Any:
    """What would not be spelled the same again, as 010 or 1e3, stays a word."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            if str(number := kind(text)) == text and text not in ("nan", "inf", "-inf"):
                return number
    return text
