"""Watches a program's calls to NVRTC and nvJitLink, to learn the PTX behind each cubin that they make."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from warpglass.cuda.abi import Interface, Pointer
from warpglass.cuda.driver import capsules, cubins
from warpglass.errors import LoadError, print_error
from warpglass.hardware.spec import GpuSpec
from warpglass.ptx import text
from warpglass.runtime import pointers
from warpglass.toolchain.fatbin_linking import link
from warpglass.toolchain.locate import CUDA_MAJOR

_LTO_IR = 3  # nvJitLinkInputType
_INTERNAL_ERROR = 6  # a failure to both libraries
_callbacks: list[object] = []


class _Library:
    """Functions of NVRTC or nvJitLink, by their addresses. All that matter here take words and give a status."""

    def __init__(self, addresses: Mapping[str, int]) -> None:
        self._addresses = addresses

    def call(self, name: str, *words: int) -> int:
        return int(ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * len(words))(self._addresses[name])(*words))

    def output(self, name: str, handle: int) -> bytes:
        """What `name` writes, given the room that its twin `nameSize` asks for."""
        size = ctypes.c_uint64()
        if self.call(f"{name}Size", handle, ctypes.addressof(size)):
            return b""
        buffer = ctypes.create_string_buffer(size.value)
        return b"" if not size.value or self.call(name, handle, ctypes.addressof(buffer)) else buffer.raw


class _Binding(_Library):
    """A module of cuda-bindings. Its functions are called as they were before any was watched."""

    def __init__(self, module: ModuleType) -> None:
        super().__init__({name: capsules.address_of(module, name) for name in capsules.names(module)})
        self._module = module

    def watch(self, name: str, types: list[Any], observe: Callable[..., None]) -> None:
        """`observe` gets the arguments of each call that succeeds."""

        def watched(*words: int) -> int:
            try:
                if not (status := self.call(name, *words)):
                    observe(*words)
            except Exception as error:  # it cannot cross the native code that called
                print_error(f"{name}: {error}")
                return _INTERNAL_ERROR
            return status

        _callbacks.append(callback := ctypes.CFUNCTYPE(ctypes.c_int, *types)(watched))
        capsules.redirect(self._module, name, ctypes.cast(callback, ctypes.c_void_p).value)


def _remember_compiled(nvrtc: _Library, program: int) -> None:
    if (cubin := nvrtc.output("nvrtcGetCUBIN", program)) and (ptx := nvrtc.output("nvrtcGetPTX", program)):
        cubins.remember(cubin, functools.partial(text.decode, ptx, "NVRTC's PTX"))


def watch_nvrtc(module: ModuleType) -> None:
    nvrtc = _Binding(module)
    nvrtc.watch("nvrtcGetCUBIN", [ctypes.c_uint64] * 2, lambda program, _: _remember_compiled(nvrtc, program))


class Nvrtc(Interface):
    def nvrtcGetCUBIN(self, program: Pointer, out: Pointer) -> int:
        """For a compiled program: whichever library is loaded first provides a symbol."""
        library = ctypes.CDLL(f"libnvrtc.so.{CUDA_MAJOR}")
        names = [f"nvrtcGet{output}{size}" for output in ("CUBIN", "PTX") for size in ("", "Size")]
        nvrtc = _Library({name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names})
        _remember_compiled(nvrtc, program)
        return nvrtc.call("nvrtcGetCUBIN", program, out)


class _Input(NamedTuple):
    kind: int
    data: bytes
    name: str


@dataclass
class _Link:
    options: list[str]
    inputs: list[_Input] = field(default_factory=list)


class LinkWatcher:
    def __init__(self, module: ModuleType, spec: GpuSpec) -> None:
        self._linker, self._spec = _Binding(module), spec
        self._links: dict[int, _Link] = {}
        word, number = ctypes.c_uint64, ctypes.c_uint32
        self._linker.watch("nvJitLinkCreate", [word, number, word], self._created)
        self._linker.watch("nvJitLinkAddData", [word, number, word, word, word], self._added_data)
        self._linker.watch("nvJitLinkAddFile", [word, number, word], self._added_file)
        self._linker.watch("nvJitLinkGetLinkedCubin", [word, word], self._got_cubin)

    def _created(self, handle: int, count: int, options: int) -> None:
        words = pointers.read_words(options, count)
        self._links[pointers.read_words(handle, 1)[0]] = _Link(list(map(pointers.read_text, words)))

    def _added_data(self, handle: int, kind: int, data: int, size: int, name: int) -> None:
        label = pointers.read_text(name) if name else "an input of nvJitLink"
        self._links[handle].inputs.append(_Input(kind, pointers.read_bytes(data, size), label))

    def _added_file(self, handle: int, kind: int, path: int) -> None:
        name = pointers.read_text(path)
        self._links[handle].inputs.append(_Input(kind, Path(name).read_bytes(), name))

    def _got_cubin(self, handle: int, _: int) -> None:
        cubin = self._linker.output("nvJitLinkGetLinkedCubin", handle)
        cubins.remember(cubin, functools.partial(self._linked_ptx, self._links[handle]))

    def _linked_ptx(self, job: _Link) -> str:
        modules = []
        if optimized := [each for each in job.inputs if each.kind == _LTO_IR]:
            modules.append(self._optimized_ptx(job.options, optimized))
        for each in job.inputs:
            if each.kind != _LTO_IR:
                modules += cubins.ptx_modules(each.data, each.name, self._spec)
        return link(modules)

    def _optimized_ptx(self, options: list[str], inputs: list[_Input]) -> str:
        """nvJitLink gives a cubin or PTX, never both, so it optimizes the same inputs once more."""
        linker, handle = self._linker, ctypes.c_uint64()
        words = (ctypes.c_char_p * (len(options) + 1))(*(option.encode() for option in options), b"-ptx")
        linker.call("nvJitLinkCreate", ctypes.addressof(handle), len(words), ctypes.addressof(words))
        try:
            for each in inputs:
                data = ctypes.create_string_buffer(each.data)
                linker.call("nvJitLinkAddData", handle.value, each.kind, ctypes.addressof(data), len(each.data), 0)
            linker.call("nvJitLinkComplete", handle.value)
            if ptx := linker.output("nvJitLinkGetLinkedPtx", handle.value):
                return text.decode(ptx, "nvJitLink's PTX")
            log = linker.output("nvJitLinkGetErrorLog", handle.value).rstrip(b"\0").decode(errors="replace")
            raise LoadError(f"nvJitLink gives no PTX for {inputs[0].name}; link it without LTO. It says: {log}")
        finally:
            linker.call("nvJitLinkDestroy", ctypes.addressof(handle))
