"""CUDA C++ to PTX through NVRTC, with nvcc for the files that take a host compiler."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from warpglass.errors import LoadError
from warpglass.hardware.targets import Target
from warpglass.ptx import text
from warpglass.ptx.options import with_options
from warpglass.toolchain import locate
from warpglass.toolchain.headers import PRELUDE, standard_headers
from warpglass.toolchain.process import CompileError, run_tool, shortened
from warpglass.toolchain.source import PathLike, Source, line_directive, marked_headers, read_source

# Options that NVRTC refuses and can do without. Its headers need C++17, which also reads older code.
_NVCC_ONLY_OPTION = re.compile(
    r"-O[0-3]|-g|--?ptx|--?(expt-)?(relaxed-constexpr|extended-lambda)|(-Xcompiler|--compiler-options)=.*"
    r"|--?std=c\+\+(03|11|14)"
)
_PTXAS_OPTION = re.compile(r"(?:-Xptxas|--ptxas-options)=(.*)|--?(?:fmad|maxrregcount)=.*")
_UNDECLARED_NAME = re.compile(r"is undefined|has no member")
_HOST_CODE = re.compile(r"JIT mode|cannot open source file|unrecognized option")
_HOST_CODE_HINT = (
    "NVRTC compiles device code only. For a file with host code, install a host C++ compiler (g++) so that nvcc can "
    "compile it, or put that code under #ifndef __CUDACC_RTC__."
)

_NVCC_FLAGS = ("-ptx", "-lineinfo", "--expt-relaxed-constexpr", "--extended-lambda", "-allow-unsupported-compiler")
# nvcc splits its arguments at commas and pastes them into shell commands, so anything else goes around it.
_PLAIN = re.compile(r"[\w./=+:@-]*")
_NAME_HOLDER = "warpglass_name_"
_HELD_NAME = re.compile(rf"^[^\n]*\.u64 {_NAME_HOLDER}([0-9]+) = (?:generic\()?([\w$]+)\)?;\n", re.MULTILINE)


@dataclass(frozen=True)
class CompiledCuda:
    """`lowered_names` maps each name expression to its symbol in the PTX."""

    ptx: str
    lowered_names: Mapping[str, str]


def compile_cuda(
    path: PathLike,
    target: Target,
    *,
    include_dirs: PathLike | Iterable[PathLike] = (),
    options: str | Iterable[str] = (),
    name_expressions: Iterable[str] = (),
) -> CompiledCuda:
    """Compile a .cu file, with line information. An `-arch` among the options replaces `target`.

    A name expression, such as `gemm<float, 16>`, instantiates that template.
    """
    source = read_source(path, target, include_dirs or (), options or (), name_expressions)
    compiled = _compiled(source, path)
    for_ptxas = [match[1] or option for option in source.options if (match := _PTXAS_OPTION.fullmatch(option))]
    return replace(compiled, ptx=with_options(compiled.ptx, for_ptxas))


def _compiled(source: Source, path: PathLike) -> CompiledCuda:
    try:
        return _with_nvrtc(source)
    except CompileError as error:
        log = str(error)
    host_code = _HOST_CODE.search(log)
    if has_nvcc():
        try:
            return _with_nvcc(source)
        except CompileError as error:
            # NVRTC's complaints about valid host code would bury the real mistake.
            log = str(error) if host_code else log
    elif "JIT mode" in log:
        log = f"{_HOST_CODE_HINT}\n{log}"
    raise LoadError(f"{os.fspath(path)} does not compile for {source.target}:\n{shortened(log)}")


def _with_nvrtc(source: Source) -> CompiledCuda:
    try:
        return _attempt(source, {})
    except CompileError as error:
        log = str(error)
    # Both repairs wait for a failure: the search for marks reads every header, and files written for NVRTC declare
    # the prelude's names themselves, in their own way.
    if marked := marked_headers(source):
        try:
            return _attempt(source, marked)
        except CompileError as error:
            log = str(error)
    if not _UNDECLARED_NAME.search(log):
        raise CompileError(log)
    return _attempt(source, marked, f"--pre-include={PRELUDE}")


def _attempt(source: Source, marked: Mapping[str, Path], *extra_flags: str) -> CompiledCuda:
    """Compile once. NVRTC stumbles on a byte order mark, so it gets the `marked` headers as clean text."""
    nvrtc = load_nvrtc()
    folders = [*source.folders, *(path.parent for path in marked.values()), *locate.include_folders(nvrtc.root)]
    flags = [f"-arch={source.target.virtual_name}", "-lineinfo", *(f"-I{folder}" for folder in folders), *extra_flags]
    flags += [option for option in source.options if not _NVCC_ONLY_OPTION.fullmatch(option)]
    headers = {
        name: code
        for name, code in standard_headers(nvrtc.root / "include").items()
        if not (name.endswith(".h") and any(os.path.isfile(folder / name) for folder in source.folders))
    }
    headers |= {name: line_directive(path) + text.read(path) for name, path in marked.items()}
    return nvrtc.compile(source, flags, headers)


class _Nvrtc:
    """One installed NVRTC. `root` is the installation whose headers go with it."""

    def __init__(self, library: Path, root: Path) -> None:
        # NVRTC opens its built-ins by bare name, which the loader finds in a wheel only once they are loaded.
        builtins = [path for path in library.parent.glob("*nvrtc-builtins*") if not re.search(r"alt|static", path.name)]
        self._builtins = [ctypes.CDLL(str(path)) for path in builtins]
        self._library = ctypes.CDLL(str(library))
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        self.root = root

    def compile(self, source: Source, options: Sequence[str], headers: Mapping[str, str]) -> CompiledCuda:
        program, name, text = ctypes.c_void_p(), source.path, source.text.encode(errors="replace")
        contents, names = _strings(headers.values()), _strings(headers)
        self._call("CreateProgram", ctypes.byref(program), text, os.fsencode(name), len(headers), contents, names)
        try:
            for expression in source.expressions:
                self._call("AddNameExpression", program, os.fsencode(expression))
            if status := self._library.nvrtcCompileProgram(program, len(options), _strings(options)):
                raise CompileError(self._output("ProgramLog", program).strip() or self._describe(status))
            lowered = {expression: self._lowered_name(program, expression) for expression in source.expressions}
            if not (ptx := self._output("PTX", program)):
                raise LoadError(f"{name}: NVRTC made no PTX; leave out options such as -dlto that ask for other output")
            return CompiledCuda(ptx, lowered)
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _output(self, what: str, program: ctypes.c_void_p) -> str:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        self._call(f"Get{what}", program, buffer)
        return buffer.value.decode(errors="replace")

    def _lowered_name(self, program: ctypes.c_void_p, expression: str) -> str:
        name = ctypes.c_char_p()
        self._call("GetLoweredName", program, os.fsencode(expression), ctypes.byref(name))
        return (name.value or b"").decode()

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nvrtc{function}")(*arguments):
            raise LoadError(f"nvrtc{function} failed with {self._describe(status)}")

    def _describe(self, status: int) -> str:
        return str(self._library.nvrtcGetErrorString(status).decode())


@functools.cache
def load_nvrtc() -> _Nvrtc:
    """The first NVRTC that loads."""
    problem = "none is installed"
    for library, root in locate.nvrtc_libraries():
        try:
            return _Nvrtc(library, root)
        except OSError as error:
            problem = f"it does not load ({error})"
    raise LoadError(f"compiling CUDA C++ needs NVRTC, and {problem}; {locate.INSTALL_HINT}, or load a .ptx file")


def _strings(texts: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [os.fsencode(text) for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def has_nvcc() -> bool:
    host_compiler = "cl" if sys.platform == "win32" else "g++"
    return bool(locate.programs("nvcc") and shutil.which(host_compiler))


def _with_nvcc(source: Source) -> CompiledCuda:
    """nvcc needs a host compiler, and in return reads host code."""
    with tempfile.TemporaryDirectory(prefix="warpglass-") as folder:
        unit, output = Path(folder, "unit.cu"), Path(folder, "unit.ptx")
        unit.write_text(_translation_unit(source), encoding="utf-8", errors="replace")
        includes = {_plain_path(real, Path(folder, f"{index}.d")): real for index, real in enumerate(source.folders)}
        flags = [*_NVCC_FLAGS, f"-arch={source.target.virtual_name}", *(f"-I{include}" for include in includes)]
        flags += [_plain_option(option) for option in source.options if not _is_awkward_macro(option)]
        nvcc = locate.programs("nvcc")[0]
        flags += [f"-D{locate.MIXED_HEADERS_MACRO}"] * (not locate.has_own_headers(nvcc.parent.parent))
        try:
            run_tool(nvcc, [*flags, str(unit), "-o", str(output)])
        except CompileError as error:
            raise CompileError(_with_real_paths(str(error), includes | {unit: source.path})) from None
        ptx = _with_real_paths(output.read_text(encoding="utf-8", errors="replace"), includes)
    lowered = {source.expressions[int(index)]: symbol for index, symbol in _HELD_NAME.findall(ptx)}
    return CompiledCuda(_HELD_NAME.sub("", ptx), lowered)


def _translation_unit(source: Source) -> str:
    """The source under its own name, then a variable for each name expression, whose initialiser shows its symbol."""
    macros = "".join(
        f"#define {option[2:].replace('=', ' ', 1)}\n" for option in source.options if _is_awkward_macro(option)
    )
    holders = "".join(
        f"__device__ void* {_NAME_HOLDER}{index} = (void*)&{expression.lstrip('& ')};\n"
        for index, expression in enumerate(source.expressions)
    )
    return f"{macros}{line_directive(source.path)}{source.text}\n\n{holders}"


def _is_awkward_macro(option: str) -> bool:
    return option.startswith("-D") and not _PLAIN.fullmatch(option)


def _plain_option(option: str) -> str:
    if not _PLAIN.fullmatch(option.replace(",", "")):
        raise CompileError(f"nvcc would hand the option {option!r} to a shell; write it without special characters")
    return option


def _plain_path(folder: Path, link: Path) -> Path:
    if sys.platform == "win32" or _PLAIN.fullmatch(str(folder)):
        return folder
    link.symlink_to(folder, target_is_directory=True)
    return link


def _with_real_paths(text: str, real_paths: Mapping[Path, Path]) -> str:
    for stand_in, real in real_paths.items():
        text = text.replace(str(stand_in), str(real))
    return text
