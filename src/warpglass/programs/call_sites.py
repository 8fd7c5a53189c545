"""The host's lines. In compiled code a call stack is cheap to take, and is turned into a line only for a finding."""

from __future__ import annotations

import ctypes
import functools
import linecache
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType

from warpglass.check.findings import Finding, Side
from warpglass.cuda import gate
from warpglass.runtime.host import host, main_frame
from warpglass.runtime.pointers import file_at, libc
from warpglass.runtime.work import Site

_STACK = "a call stack"  # in place of a file. The line is then the number of a call stack
_MOST_FRAMES = 64
_OURS = re.compile(
    r"/(lib)?python[\d.]*(\.so[^/]*)?$|/(_ctypes|libffi|libwarpglass|libc\.so|libstdc\+\+)[^/]*$|/torch/lib/|/triton/"
    r"|/lib-dynload/"
)
_NOT_USERS = re.compile(
    r"^\?\?|\.cudafe1\.|\.stub\.c|(/usr|bin/+\.\.)/+include/|/include/(crt/|cccl/|cuda[_/]|thrust/|cub/|c\+\+/|ATen/|c10/)"
)
_LAUNCH_STUB = "__device_stub_"
_NO_LINES = "<built without -g>"

_stacks: list[tuple[int, ...]] = []
_numbers: dict[tuple[int, ...], int] = {}


class _SharedObject(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), *((name, ctypes.c_uint64) for name in ("base", "symbol", "address")))


def is_in_runtime(frame: FrameType | None) -> bool:
    """Whether the Python code that was interrupted runs for Warpglass, as an operator on the CPU does."""
    frame = frame or main_frame()
    while frame and str(frame.f_globals.get("__name__")).startswith(("torch.", "numpy.")):
        frame = frame.f_back
    return host.is_python and bool(frame and str(frame.f_globals.get("__name__")).startswith("warpglass."))


def is_in_allocator() -> bool:
    """Whether torch makes the present call of CUDA for its own bookkeeping, and not for the user's query()."""
    site = host.site()
    return _is_torch(gate.Threads().native.caller) and not (site and "query" in linecache.getline(*site))


@functools.cache
def _is_torch(address: int) -> bool:
    return file_at(address).endswith(("/libc10_cuda.so", "/libtorch_cuda.so"))


def python_sides(action: str) -> list[Side]:
    site = (host.site() or host.site(main_frame())) if host.is_python else None
    return [Side(action, *site)] if site else []


def native_side(action: str) -> Side:
    """Of the calling thread. Its file and line mean nothing until it is `resolved`."""
    frames = (ctypes.c_uint64 * _MOST_FRAMES)()
    stack = tuple(frames[: libc.backtrace(frames, _MOST_FRAMES)])
    if stack not in _numbers:
        _numbers[stack] = len(_stacks)
        _stacks.append(stack)
    return Side(action, _STACK, _numbers[stack])


def side(action: str) -> Side:
    """The user's line that is running, in the program's own language."""
    return next(iter(python_sides(action)), None) or native_side(action)


@functools.cache
def _lines_at(address: int) -> list[tuple[str, str, int]]:
    """The function, file and line of the code at an address, and of those that it is inlined in."""
    found, binary, tool = _SharedObject(), file_at(address), shutil.which("addr2line")
    is_users = binary.startswith("/") and not _OURS.search(binary)
    if not (tool and is_users and libc.dladdr(ctypes.c_void_p(address), ctypes.byref(found))):
        return []
    is_relocated = ctypes.c_uint16.from_address(found.base + 16).value == 3  # ET_DYN
    command = [tool, "-f", "-i", "-e", binary, hex(address - found.base * is_relocated)]
    words = os.fsdecode(subprocess.run(command, capture_output=True, check=False).stdout).splitlines()
    places = (re.match(r"(.*):(\d*)", place) for place in words[1::2])
    return [(name, each[1], int(each[2] or 0)) for name, each in zip(words[::2], places, strict=False) if each]


def _frames(number: int) -> Iterator[tuple[str, str, int]]:
    stack = _stacks[number]
    for callee, address in zip((0, *stack), stack, strict=False):
        yield from _lines_at(address - (callee != _signal_return()))


@functools.cache
def _site(number: int) -> Site | None:
    """The innermost line that is the user's. nvcc puts the host's stub of a kernel down to the kernel's own line."""
    stub = ""
    for function, file, line in _frames(number):
        if _LAUNCH_STUB in function:
            stub += function
        elif line and not _NOT_USERS.search(file) and not (stub and _is_in_stub(function, stub)):
            return Site(file, line)
    return None


def is_launch_stub(native: Side) -> bool:
    """Whether the call comes from `<<<>>>`, which discards its result."""
    return native.action.endswith("__cudaLaunchKernel") or any(_LAUNCH_STUB in each[0] for each in _frames(native.line))


def _is_in_stub(function: str, stub: str) -> bool:
    return f"{_LAUNCH_STUB}{function}" in stub or f"{_LAUNCH_STUB}_Z{len(function)}{function}" in stub


@functools.cache
def _signal_return() -> int:
    """The frame after this address is an instruction that faulted. Any other is the one behind a call."""
    action = (ctypes.c_uint64 * 19)()
    libc.sigaction(11, None, action)
    return int(action[18])


def site_of(side: Side) -> Site | None:
    return _site(side.line) if side.file == _STACK else Site(side.file, side.line)


def resolved(finding: Finding) -> Finding:
    """Compiled code that has no line information is left out, unless nothing else places the finding."""

    def placed(side: Side | None) -> Side | None:
        return replace(side, **site._asdict()) if side and (site := site_of(side)) else None

    sides = [*filter(None, map(placed, finding.sides))]
    sides = sides or [replace(each, file=_NO_LINES, line=0) for each in finding.sides[:1]]
    finding = replace(finding, sides=tuple(sides), allocation=placed(finding.allocation))
    return replace(finding, file=sides[0].file, line=sides[0].line) if sides else finding
