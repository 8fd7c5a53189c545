"""NVTX's ranges. Each copy of its headers loads the library that NVTX_INJECTION64_PATH names, and lets that fill in
its tables of functions."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable

from warpglass.cuda.abi import Interface, Pointer
from warpglass.cuda.libraries import NVTX
from warpglass.cuda.runtime.state import Runtime
from warpglass.runtime import pointers
from warpglass.runtime.timeline import Range

_CALLBACKS = 1  # of NvtxExportTableID
_MESSAGE_TYPE, _MESSAGE = 32, 40  # offsets in nvtxEventAttributes_t
_ASCII, _UNICODE, _REGISTERED = 1, 2, 3
# By NvtxCallbackModule, and then by callback id. What is left out does nothing.
_TABLES = {
    1: {4: "StartEx", 5: "StartA", 6: "StartW", 7: "End", 8: "PushEx", 9: "PushA", 10: "PushW", 11: "Pop"},
    5: {2: "DomainStart", 3: "DomainEnd", 4: "DomainPush", 5: "DomainPop"}
    | {10: "RegisterA", 11: "RegisterW", 12: "CreateA", 13: "CreateW"},
}
_GetExportTable = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint32)
_GetFunctionTable = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


def _ascii(text: int) -> str:
    return ctypes.string_at(text).decode(errors="backslashreplace") if text else ""


def _wide(text: int) -> str:
    return ctypes.wstring_at(text) if text else ""


def _message(attributes: int) -> str:
    if not attributes:
        return ""
    kind = ctypes.c_int32.from_address(attributes + _MESSAGE_TYPE)
    text = ctypes.c_uint64.from_address(attributes + _MESSAGE)
    return _wide(text.value) if kind.value == _UNICODE else _ascii(text.value * (kind.value in (_ASCII, _REGISTERED)))


class Nvtx(Interface):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._numbers = itertools.count(1)
        self._stacks = defaultdict[tuple[int, int], list[int]](list)  # by thread and domain

    def InitializeInjectionNvtx2(self, get_export_table: Pointer) -> int:
        _, get_table = pointers.read_words(_GetExportTable(get_export_table)(_CALLBACKS), 2)
        library, table, size = ctypes.CDLL(NVTX), ctypes.c_uint64(), ctypes.c_uint32()
        for module, names in _TABLES.items():
            if _GetFunctionTable(get_table)(module, ctypes.byref(table), ctypes.byref(size)):
                slots = pointers.read_words(table.value, max(names) + 1)
                for index, name in names.items():
                    function = ctypes.cast(library[f"injected{name}"], ctypes.c_void_p)
                    pointers.write(slots[index], function)
        return 1

    def _start(self, domain: int, name: str, thread: int | None = None) -> int:
        """A domain's handle is its name, as is a registered string's. A dry run issues no work, so it has no ranges."""
        handle, name = next(self._numbers), ": ".join(filter(None, [_ascii(domain), name])) or "unnamed"
        if not self.runtime.thread.native.is_dry:
            self.runtime.host.ranges[handle] = Range(name, self.runtime.host.clock.now_us, thread)
        return handle

    def _push(self, domain: int, name: str) -> int:
        stack = self._stacks[thread := threading.get_ident(), domain]
        stack.append(self._start(domain, name, thread))
        return len(stack) - 1

    def injectedEnd(self, handle: Pointer) -> None:
        if ended := self.runtime.host.ranges.pop(handle, None):
            for observer in self.runtime.host.observers:
                observer.left(ended)

    def injectedDomainEnd(self, domain: Pointer, handle: Pointer) -> None:
        self.injectedEnd(handle)

    def injectedDomainPop(self, domain: Pointer) -> int:
        if not (stack := self._stacks[threading.get_ident(), domain]):
            return -1
        self.injectedEnd(stack.pop())
        return len(stack)

    def injectedPop(self) -> int:
        return self.injectedDomainPop(0)

    def injectedDomainStart(self, domain: Pointer, attributes: Pointer) -> int:
        return self._start(domain, _message(attributes))

    def injectedDomainPush(self, domain: Pointer, attributes: Pointer) -> int:
        return self._push(domain, _message(attributes))


def _export_forms(suffix: str, read: Callable[[int], str]) -> None:
    def create(self: Nvtx, name: Pointer) -> int:
        return self.keep(read(name).encode(errors="backslashreplace"))

    Nvtx.export(f"injectedStart{suffix}", lambda self, name: self._start(0, read(name)), [Pointer])
    Nvtx.export(f"injectedPush{suffix}", lambda self, name: self._push(0, read(name)), [Pointer])
    Nvtx.export(f"injectedCreate{suffix}", create)
    Nvtx.export(f"injectedRegister{suffix}", lambda self, domain, name: create(self, name), [Pointer, Pointer])


for _suffix, _read in {"Ex": _message, "A": _ascii, "W": _wide}.items():
    _export_forms(_suffix, _read)
