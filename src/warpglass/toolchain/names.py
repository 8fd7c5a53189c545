"""The readable names of C++ kernels."""

from __future__ import annotations

import ctypes
import functools
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from warpglass.errors import LoadError
from warpglass.toolchain.process import run_tool

_CXX_RUNTIMES = ("libstdc++.so.6", "libc++abi.dylib", "libc++abi.so.1")
_MAX_MANGLED_LENGTH, _MAX_RUNTIME_LENGTH = 1 << 14, 1024
_PROGRAM_SECONDS = 2  # a name that refers to its own parts can grow exponentially
_LENGTH = re.compile(r"[0-9]{1,5}")
_ANONYMOUS = "(anonymous namespace)::"
_BRACKETS = {"(": 1, "<": 1, "[": 1, "{": 1, ")": -1, ">": -1, "]": -1, "}": -1}


@functools.lru_cache(maxsize=4096)
def demangle(mangled: str) -> str:
    """A symbol's C++ declaration, or the symbol itself when it is not a C++ name."""
    if not mangled.startswith("_Z") or len(mangled) > _MAX_MANGLED_LENGTH:
        return mangled
    return _by_runtime(mangled) or _by_program(mangled) or _outline(mangled)


def _by_runtime(mangled: str) -> str | None:
    function = _runtime_demangler()
    if not (function and (address := function(mangled.encode(errors="replace"), None, None, None))):
        return None
    text = ctypes.string_at(address).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return text


@functools.cache
def _runtime_demangler() -> Callable[..., int | None] | None:
    for name in _CXX_RUNTIMES:
        with suppress(OSError):
            function = ctypes.CDLL(name)["__cxa_demangle"]
            function.restype = ctypes.c_void_p
            return function
    return None


def _by_program(mangled: str) -> str | None:
    """GNU's runtime refuses long names, as CUTLASS's kernels have, but c++filt can be told to read them."""
    if len(mangled) > _MAX_RUNTIME_LENGTH and (program := shutil.which("c++filt")):
        with suppress(LoadError, ValueError):
            text = run_tool(Path(program), ["--no-recurse-limit", "--no-verbose", mangled], seconds=_PROGRAM_SECONDS)
            return text if text != mangled else None
    return None


def _outline(mangled: str) -> str:
    """Without a demangler, a template's name still reads."""
    parts, at = [], len("_ZN") if mangled.startswith("_ZN") else len("_Z")
    while length := _LENGTH.match(mangled, at):
        at = length.end() + int(length[0])
        parts.append(mangled[length.end() : at])
    return f"{'::'.join(parts)}<{mangled[at + 1 :]}>" if parts and mangled[at : at + 1] == "I" else mangled


def readable_names(mangled: str) -> list[str]:
    """The spellings by which a user may ask for a kernel, most specific first.

    For example `ns::gemm<float, 16>(float*, int)`, `ns::gemm<float, 16>`, `ns::gemm` and `gemm`.
    """
    forms = _forms(mangled)
    return list(dict.fromkeys([*forms, forms[-1].rpartition("::")[2]]))


def match_kernels(wanted: str, mangled_names: Iterable[str]) -> list[str]:
    """The symbols that `wanted` can mean. White space does not count, and leading namespaces may be left out."""
    symbols = list(mangled_names)
    if wanted in symbols:
        return [wanted]
    key = _comparable(wanted)
    spellings = {symbol: _spellings_by_scope(symbol) for symbol in symbols}
    fully_qualified = [symbol for symbol in symbols if key in spellings[symbol][0]]
    return fully_qualified or [symbol for symbol in symbols if any(key in names for names in spellings[symbol])]


def _forms(mangled: str) -> tuple[str, str, str]:
    """The name with its parameters, with its template arguments alone, and with neither."""
    signature = demangle(mangled).replace(_ANONYMOUS, "").removeprefix("void ")
    instance = _without_trailing(signature, ")")
    return signature, instance, _without_trailing(instance, ">")


def _spellings_by_scope(mangled: str) -> list[set[str]]:
    """A symbol's spellings with all its namespaces, then with one fewer each time."""
    forms = _forms(mangled)
    starts = [0, *(separator.end() for separator in re.finditer("::", forms[-1]))]
    return [{_comparable(form[start:]) for form in forms} for start in starts]


def _comparable(name: str) -> str:
    """One form for the ways to write a name: `16u` is `16`, `const float*` is `float const*`, `(bool)1` is `true`."""
    name = name.replace(_ANONYMOUS, "").strip().removeprefix("void ").lstrip(" &:")
    name = name.replace("(bool)1", "true").replace("(bool)0", "false")
    name = re.sub(r"\b([0-9]+)[uUlL]+\b", r"\1", name)
    name = re.sub(r"\([\w: ]+\)(?=-?[0-9])", "", name)
    name = re.sub(r"\bunsigned\b(?!\s+(?:int|char|short|long)\b)", "unsigned int", name)
    name = re.sub(r"(?<=[<(,])\s*const\s+([\w:]+(?:\s+\w+)*)", r"\1 const", name)
    return re.sub(r"\s|\b__restrict__\b", "", name)


def _without_trailing(name: str, closer: str) -> str:
    """The name less its final parameter or template argument list."""
    if not name.endswith(closer):
        return name
    depth = 0
    for index in reversed(range(len(name))):
        depth += _BRACKETS.get(name[index], 0)
        if depth == 0:
            return name[:index]
    return name
