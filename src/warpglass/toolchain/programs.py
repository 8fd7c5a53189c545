"""Builds a whole CUDA program as a shared object, whose calls into CUDA are left for us to answer."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from warpglass.errors import LoadError, install_hint
from warpglass.files import cache
from warpglass.hardware.spec import GpuSpec
from warpglass.toolchain import locate, ptxas
from warpglass.toolchain.dependencies import Dependencies, prerequisites
from warpglass.toolchain.fatbin import best_image, read_units
from warpglass.toolchain.fatbin_linking import link
from warpglass.toolchain.locate import CUDA_MAJOR
from warpglass.toolchain.process import CompileError, run_tool, shortened
from warpglass.toolchain.recipe import CLOSED_LIBRARIES, Recipe

_PROGRAM = "program.so"
_COMPILE_FLAGS = "-c -lineinfo -Xcompiler=-fPIC,-g1 -allow-unsupported-compiler -Wno-deprecated-gpu-targets"
# The program's own names come first, as in an executable.
_LINK_FLAGS = ("-shared", "-pthread", "-Wl,-Bsymbolic")
_ENVIRONMENT = (
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "INCLUDES", "CPATH", "C_INCLUDE_PATH"),
    *("CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH", "LIBRARY_PATH", "LD_RUN_PATH"),
)
_MISSING_LIBRARY = re.compile(rf"fatal error: ((?:{'|'.join(CLOSED_LIBRARIES)})\w*\.h): No such file")
_COARSEST_TICK_NS = 10_000_000  # of the clock that stamps files


def closed_library(name: str) -> LoadError:
    return LoadError(
        f"{name} belongs to one of NVIDIA's closed libraries, which Warpglass cannot run; "
        "use a kernel of your own, CUTLASS, Thrust or a loop on the host in its place"
    )


def build(recipe: Recipe, spec: GpuSpec) -> Path:
    """Only what changed is compiled again."""
    nvcc, linker = locate.find_nvcc(), shutil.which(recipe.host_compiler)
    if nvcc is None:
        raise LoadError(f"building a CUDA program needs nvcc {CUDA_MAJOR}; {locate.INSTALL_HINT}")
    if linker is None:
        raise LoadError(f"nvcc needs {recipe.host_compiler}; install it, as with: apt install g++")
    virtual = recipe.target_for(spec).virtual_name
    flags = [*_COMPILE_FLAGS.split(), f"-gencode=arch={virtual},code={virtual}", *recipe.compile_flags]
    flags += [f"-D{locate.MIXED_HEADERS_MACRO}"] * (not locate.has_own_headers(nvcc.parent.parent))
    # The headers of NVRTC and of the libraries may come from another installation than nvcc does.
    others = [root / "include" for root in locate.cuda_roots() if root != nvcc.parent.parent]
    flags += [f"-Xcompiler=-idirafter,{folder}" for folder in others + locate.nccl_headers() if folder.is_dir()]
    objects = [_compiled(nvcc, linker, flags, source) for source in recipe.sources]
    return _linked(linker, objects, [*map(os.path.abspath, recipe.objects), *_link_flags(recipe)])


def resource_report(program: Path, spec: GpuSpec) -> str:
    """What `ptxas -v` says of every kernel."""
    images = [(unit, best_image(unit.images, spec, "ptx")) for unit in read_units(program)]
    modules = [(unit.relocatable, image.ptx(str(image))) for unit, image in images if image]
    linked = [ptx for is_relocatable, ptx in modules if is_relocatable]
    whole = [ptx for is_relocatable, ptx in modules if not is_relocatable] + ([link(linked)] if linked else [])
    return "\n".join(ptxas.report(ptx, spec) for ptx in whole)


def _link_flags(recipe: Recipe) -> list[str]:
    """PyPI's NVRTC has no name that -l would find."""
    nvrtc = [[str(path), "-Xlinker", f"-rpath={path.parent}"] for path, _ in locate.nvrtc_libraries()[:1]]
    return [word for flag in recipe.link_flags for word in (nvrtc[0] if flag == "-lnvrtc" and nvrtc else [flag])]


def _tools(*programs: str | Path | None) -> list[object]:
    """Which programs these are, and the environment that steers them."""
    states = [(os.path.realpath(each), os.stat(each)) for each in programs if each and os.path.exists(each)]
    return [(path, state.st_size, state.st_mtime_ns) for path, state in states] + list(map(os.getenv, _ENVIRONMENT))


def _compiled(nvcc: Path, host_compiler: str, flags: Sequence[str], source: str) -> bytes:
    """An object file."""
    if unsafe := next((word for word in (*flags, source) if re.search(r"[$`\n]", word)), None):
        raise LoadError(f"nvcc would hand {unsafe!r} to a shell; write it without $ or `")
    if re.search(r'["\\]', source):
        raise LoadError(f"nvcc would hand {source!r} to a shell; rename the file")
    tools = _tools(nvcc, nvcc.parent.parent / "nvvm/bin/cicc", host_compiler, shutil.which("gcc"))
    key = cache.digest(tools, os.getcwd(), flags, source)
    if stored := cache.read("unit", key):
        manifest, _, unit = stored.partition(b"\n")
        if Dependencies(**json.loads(manifest)).are_unchanged():
            return unit
    started_ns = time.time_ns() - _COARSEST_TICK_NS
    with tempfile.TemporaryDirectory(prefix="warpglass-") as folder:
        made, rule = Path(folder, "unit.o"), Path(folder, "unit.d")
        _run_nvcc(nvcc, [*flags, "-MD", "-MF", str(rule), "-o", str(made), source])
        unit, read = made.read_bytes(), prerequisites(os.fsdecode(rule.read_bytes()))
    options = [*flags, *filter(None, map(os.getenv, _ENVIRONMENT))]
    if dependencies := Dependencies.of(read, options, started_ns):
        cache.write("unit", key, json.dumps(vars(dependencies)).encode() + b"\n" + unit)
    return unit


def _run_nvcc(nvcc: Path, arguments: Sequence[str]) -> None:
    try:
        run_tool(nvcc, arguments, seconds=None)  # one file of CUTLASS can take a quarter of an hour
    except CompileError as error:
        missing = _MISSING_LIBRARY.search(str(error))
        if missing and missing[1].startswith(("cublas", "curand", "cusparse")):
            raise LoadError(f"{missing[1]} is not installed; {install_hint('libraries')}") from None
        if missing:
            raise closed_library(missing[1]) from None
        raise CompileError(f"nvcc cannot compile {arguments[-1]}:\n{shortened(str(error))}") from None


def _linked(linker: str, units: Sequence[bytes], flags: Sequence[str]) -> Path:
    """Flags can make a linker read any file, and linking is quick. So with flags it is always done again."""

    def link(folder: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="warpglass-") as scratch:
            objects = [Path(scratch, f"unit{number}.o") for number in range(len(units))]
            for path, unit in zip(objects, units, strict=True):
                path.write_bytes(unit)
            try:
                run_tool(Path(linker), [*_LINK_FLAGS, "-o", str(folder / _PROGRAM), *map(str, objects), *flags])
            except CompileError as error:
                raise CompileError(f"the program does not link:\n{shortened(str(error))}") from None

    if not flags:
        return cache.folder("program", cache.digest(_tools(linker), _LINK_FLAGS, *units), link) / _PROGRAM
    with tempfile.TemporaryDirectory(prefix="warpglass-") as folder:
        link(Path(folder))
        made = Path(folder, _PROGRAM)
        return cache.folder("program", cache.digest(made.read_bytes()), partial(shutil.copy, made)) / _PROGRAM
