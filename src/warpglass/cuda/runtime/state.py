"""What CUDA keeps for a process beside its GPUs: handles, the program's modules, and each thread's settings."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import site
import struct
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from warpglass.api.gpu import GPU
from warpglass.api.module import Module, load_linked
from warpglass.cuda import gate
from warpglass.cuda.functions import Function
from warpglass.cuda.libraries import STAND_IN
from warpglass.errors import Error
from warpglass.runtime import pointers
from warpglass.runtime.cluster import Cluster
from warpglass.runtime.host import Host
from warpglass.runtime.status import CudaError, Status
from warpglass.runtime.tasks import Event, Stream
from warpglass.toolchain import fatbin
from warpglass.toolchain.fatbin import read_units
from warpglass.toolchain.linkage import mentions
from warpglass.toolchain.names import demangle

_Object = TypeVar("_Object")
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_DEVICE_LINKED = 2  # a version of the wrapper
_FIRST_HANDLE = 0x5747_0000_0000_0000  # no host maps this, so a handle is never mistaken for a pointer


class Handles:
    """The opaque pointers that a program holds. None is given out twice."""

    def __init__(self) -> None:
        self._numbers = itertools.count(_FIRST_HANDLE, 16)
        self._objects: dict[int, object] = {}
        self._handles: dict[int, int] = {}

    def of(self, thing: object) -> int:
        if id(thing) not in self._handles:
            self._handles[id(thing)] = handle = next(self._numbers)
            self._objects[handle] = thing
        return self._handles[id(thing)]

    def place(self, address: int, thing: object) -> None:
        """For something that the program keeps in its own memory, whose address then serves as its handle."""
        self._handles.pop(id(self._objects.get(address)), None)
        self._objects[address], self._handles[id(thing)] = thing, address

    def array(self, things: Sequence[object]) -> bytes:
        return struct.pack(f"{len(things)}Q", *map(self.of, things))

    def all(self) -> list[object]:
        return list(self._objects.values())

    def find(self, handle: int) -> object:
        return self._objects.get(handle)

    def get(self, handle: int, kind: type[_Object]) -> _Object:
        """A class may name the status for a `bad_handle`."""
        if isinstance(thing := self.find(handle), kind):
            return thing
        usual = Status.INVALID_HANDLE if kind in (Stream, Event, Function, object) else Status.INVALID_VALUE
        raise CudaError(getattr(kind, "bad_handle", usual), f"{handle:#x} is not a live {kind.__name__.lower()}")

    def drop(self, handle: int, kind: type[_Object]) -> _Object:
        thing = self.get(handle, kind)
        del self._objects[handle], self._handles[id(thing)]
        return thing


@dataclass(eq=False)
class FatBinary:
    """One source file's device code. It is loaded when it is first used."""

    gpu: GPU
    name: str
    address: int

    @cached_property
    def module(self) -> Module:
        size = fatbin.fatbin_size(pointers.read_bytes(self.address, fatbin.HEADER_BYTES))
        data = pointers.read_bytes(self.address, size)
        self._require_image(fatbin.read_images(data))
        return self.gpu.load_fatbin(data, self.name)

    def _require_image(self, images: Sequence[fatbin.Image]) -> None:
        """Where a real GPU has none either, the program gets the error and goes on."""
        if not any(image.runs_on(self.gpu.spec) for image in images):
            raise CudaError(Status.NO_KERNEL_IMAGE, f"{self.name}: {fatbin.why_no_ptx(images, self.gpu.spec)}")


@dataclass(eq=False)
class LinkedBinary(FatBinary):
    """The relocatable code, from `nvcc -rdc`, of all sources in the file that is mapped at `address`."""

    @cached_property
    def module(self) -> Module:
        units = [unit for unit in read_units(pointers.file_at(self.address)) if unit.relocatable]
        for unit in units:
            self._require_image(unit.images)
        return load_linked(self.gpu, units, self.name)


@dataclass(eq=False)
class Symbol:
    binary: FatBinary
    name: str
    function: Function | None = None


class ThreadState(gate.Threads):
    def __init__(self) -> None:
        super().__init__()
        self.streams: dict[int, Stream] = {}  # each GPU's per-thread default stream
        self.has_own_default_stream = False  # in this call
        self.capture_mode = 0
        self.is_in_host_function = False
        self.refusals: list[Error] | None = None
        self.is_watchdog = pointers.thread_name().startswith(b"pt_nccl_")  # torch's, which polls every collective
        # Python forgets a thread that C started, and its locals, after each callback, unless one entry is left open.
        ctypes.pythonapi.PyGILState_Ensure()

    @contextlib.contextmanager
    def expecting_refusals(self) -> Iterator[list[Error]]:
        """Those that a careful caller is given are gathered, and not shown."""
        outer, self.refusals = self.refusals, []
        try:
            yield self.refusals
        finally:
            self.native.last_error *= not self.refusals
            self.refusals = outer


@dataclass
class Runtime:
    """`careful_callers` are the folders of libraries that raise an exception for every error that they get."""

    gpus: Sequence[GPU]
    cluster: Cluster
    overrun_bytes: int = 0  # that kernels may touch behind an allocation
    program: str | None = None  # what to call it, in place of the file that holds its code
    careful_callers: list[str] = field(default_factory=list)
    handles: Handles = field(default_factory=Handles)
    symbols: dict[tuple[int, int], Symbol] = field(default_factory=dict)  # by GPU and registration
    managed_variables: dict[int, Symbol] = field(default_factory=dict)  # by address
    binaries: dict[tuple[int, int | str], FatBinary] = field(default_factory=dict)  # linked ones by their file
    thread: ThreadState = field(default_factory=ThreadState)
    interfaces: dict[type, Any] = field(default_factory=dict)

    @property
    def host(self) -> Host:
        return self.gpus[0].host

    @property
    def context(self) -> GPU:
        """The calling thread's current GPU."""
        gpu: GPU = self.gpus[self.thread.native.device]
        return gpu

    @cached_property
    def reads_times(self) -> bool:
        """Predicting time is slow, and most programs have events only for their order."""
        pythons = sysconfig.get_path("stdlib"), *site.getsitepackages()
        files = (path for path in pointers.mapped_files() if not (path.startswith(pythons) or path.endswith(STAND_IN)))
        return self.host.is_python or any(mentions(path, b"EventElapsedTime", b"cuGetProcAddress") for path in files)

    def stream(self, handle: int, device: int | None = None) -> Stream:
        """A default stream is that of `device`, or else of the current one."""
        device = self.thread.native.device if device is None else device
        if handle == _PER_THREAD_STREAM or (not handle and self.thread.has_own_default_stream):
            streams = self.thread.streams
            return streams.get(device) or streams.setdefault(device, self.gpus[device].scheduler.create_stream())
        return self.gpus[device].scheduler.legacy if handle in (0, _LEGACY_STREAM) else self.handles.get(handle, Stream)

    @contextlib.contextmanager
    def using(self, device: int) -> Iterator[None]:
        outer, self.thread.native.device = self.thread.native.device, device
        try:
            yield
        finally:
            self.thread.native.device = outer

    def symbol(self, address: int) -> Symbol | None:
        """By the address of the host's stub or shadow variable."""
        if not (found := gate.library().warpglass_symbol(address)):
            return self.managed_variables.get(address)
        if (key := (self.thread.native.device, found)) not in self.symbols:
            registered = gate.Symbol.from_address(found)
            self.symbols[key] = Symbol(self.binary(registered.binary), pointers.read_text(registered.name))
        return self.symbols[key]

    def binary(self, handle: int) -> FatBinary:
        wrapper, is_relocatable = pointers.read_words(handle, 2)
        _, version, low, high = pointers.read_words(wrapper, 4, ctypes.c_uint32)
        file, device = pointers.file_at(wrapper), self.thread.native.device
        name = f"{self.program or os.path.basename(file)}'s PTX"
        if is_relocatable or version == _DEVICE_LINKED:
            return self.binaries.setdefault((device, file), LinkedBinary(self.context, name, wrapper))
        return self.binaries.setdefault((device, handle), FatBinary(self.context, name, high << 32 | low))

    def function(self, address: int) -> Function:
        if isinstance(loaded := self.handles.find(address), Function):
            return loaded
        if (symbol := self.symbol(address)) is None:
            raise CudaError(Status.INVALID_FUNCTION, f"{address:#x} is not a __global__ function")
        if symbol.function is None:
            if (file := pointers.file_at(address)).startswith(tuple(self.careful_callers)):
                raise Error(f"{demangle(symbol.name)[:200]} is in {os.path.basename(file)} only as machine code")
            symbol.function = Function(symbol.binary.module[symbol.name])
        return symbol.function

    def variable(self, address: int) -> tuple[int, int]:
        """Its address on the device, and its size."""
        if (symbol := self.symbol(address)) is None:
            raise CudaError(Status.INVALID_SYMBOL, "pass a __device__ or __constant__ variable, without & or quotes")
        storage = symbol.binary.module.variable(symbol.name)
        return storage.ctypes.data, storage.nbytes
