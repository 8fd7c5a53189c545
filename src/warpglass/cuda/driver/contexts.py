"""The driver's contexts. Each thread has a stack of them, and those of one GPU share its memory and streams."""

from __future__ import annotations

import ctypes
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from warpglass.cuda.abi import Device, Int, Interface, Pointer, UInt
from warpglass.cuda.runtime.copies import DEVICE, HOST
from warpglass.cuda.runtime.devices import Devices
from warpglass.cuda.runtime.peers import Peers
from warpglass.cuda.runtime.state import Runtime
from warpglass.runtime import pointers
from warpglass.runtime.memory import Kind, Region
from warpglass.runtime.status import CudaError, Status, require
from warpglass.runtime.tasks import Stream

_API_VERSION = 3020
_READ_WRITE = 3
_SYNC_MEMOPS = 6
_BEFORE_INIT = re.compile(r"cu(Init|DriverGetVersion|GetError|GetExportTable|GetProcAddress|TensorMap|Logs)")
_WITHOUT_CONTEXT = re.compile(
    r"cu(Device|Ctx(Create|Destroy|Push|Pop|[GS]etCurrent|GetApi|\w+_v2)|Library|Kernel|Graph|Event(?!Create)|Mem\w*Pool"
    r"|Pointer|Stream(?!Create)|\w+Async|Launch|MemFree|ModuleGetLoadingMode|ThreadExchange|UserObject"
    r"|Mem(Address|Create|Release|Retain|Map$|Unmap|[GS]etAccess|GetAllocation))"
)
_AFTER_FAULT = re.compile(r"cu(Device|Ctx(Create|Destroy|Push|Pop|[GS]etCurrent|GetDevice))")


@dataclass(eq=False)
class DriverContext:
    flags: int = 0
    device: int = 0
    retains: int = 0

    bad_handle = Status.INVALID_CONTEXT


class Contexts(Interface):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._primaries = [DriverContext(0, device) for device in range(len(runtime.gpus))]
        self._created: list[DriverContext] = []
        self._thread = threading.local()
        self._is_initialized = False

    @property
    def _stack(self) -> list[DriverContext]:
        stack: list[DriverContext] = vars(self._thread).setdefault("stack", [])
        return stack

    @property
    def current_handle(self) -> int:
        return self.handles.of(self._stack[-1]) if self._stack else 0

    @property
    def owner_handle(self) -> int:
        """The context that a stream or an allocation is said to belong to."""
        return self.current_handle or self.handles.of(self._primaries[self.runtime.thread.native.device])

    @property
    def plainly_active(self) -> int:
        """A bit for each GPU whose primary context is active, with no flags."""
        return sum(1 << each.device for each in self._primaries[:31] if each.retains and not each.flags)

    def precondition(self, name: str) -> Callable[[], None] | None:
        needs_context, needs_life = not _WITHOUT_CONTEXT.match(name), not _AFTER_FAULT.match(name)

        def require_ready() -> None:
            require(self._is_initialized, Status.NOT_INITIALIZED)
            if needs_context:
                mend = "no context is current in this thread; call cuCtxSetCurrent or cuCtxCreate first"
                require(self._stack, Status.INVALID_CONTEXT, mend)
                require(self._stack[-1] in (*self._primaries, *self._created), Status.CONTEXT_DESTROYED)
            if needs_life and self.gpu.is_fault_known:
                self.gpu.require_alive()

        return None if _BEFORE_INIT.match(name) else require_ready

    def use_primary(self) -> None:
        """What any call of the runtime API does first."""
        self._is_initialized = True
        stack, device = self._stack, self.runtime.thread.native.device
        if not stack or stack[-1].device != device:
            stack[-1:] = [self._primaries[device]]
            stack[-1].retains += 1

    def _follow(self) -> None:
        """The runtime API's device is that of the current context."""
        if self._stack:
            self.runtime.thread.native.device = self._stack[-1].device

    def cuInit(self, flags: UInt) -> None:
        require(not flags)
        self._is_initialized = True

    def cuDevicePrimaryCtxRetain(self, out: Pointer, device: Device) -> None:
        self.give(out, self._primaries[device])
        self._primaries[device].retains += 1

    def cuDevicePrimaryCtxRelease_v2(self, device: Device) -> None:
        require(self._primaries[device].retains, Status.INVALID_CONTEXT)
        self._primaries[device].retains -= 1
        self._reset_if_unused(device)

    def cuDevicePrimaryCtxReset_v2(self, device: Device) -> None:
        if all(each.device != device for each in self._created):
            with self.runtime.using(device):
                Devices.of(self.runtime).cudaDeviceReset()

    def cuDevicePrimaryCtxSetFlags_v2(self, device: Device, flags: UInt) -> None:
        self._primaries[device].flags = flags

    def cuDevicePrimaryCtxGetState(self, device: Device, flags: Pointer, is_active: Pointer) -> None:
        pointers.write_int(flags, self._primaries[device].flags)
        pointers.write_int(is_active, self._primaries[device].retains > 0)

    def cuCtxCreate_v2(self, out: Pointer, flags: UInt, device: Device) -> None:
        self.give(out, created := DriverContext(flags, device))
        self._created.append(created)
        self._stack.append(created)
        self._follow()

    def cuCtxCreate_v4(self, handle: Pointer, parameters: Pointer, flags: UInt, device: Int) -> None:
        is_plain = not parameters or not any(pointers.read_words(parameters, 3))
        reason = "a context with execution affinity is not supported; pass no parameters"
        require(is_plain, Status.NOT_SUPPORTED, reason)
        self.cuCtxCreate_v2(handle, flags, self.require_device(device))

    def cuCtxDestroy_v2(self, handle: Pointer) -> None:
        require(self._get(handle) in self._created, Status.INVALID_CONTEXT)
        self._created.remove(destroyed := self.handles.drop(handle, DriverContext))
        if self._stack[-1:] == [destroyed]:
            self._stack.pop()
        self._follow()
        self._reset_if_unused(destroyed.device)

    def cuCtxPushCurrent_v2(self, handle: Pointer) -> None:
        self._stack.append(self._get(handle))
        self._follow()

    def cuCtxPopCurrent_v2(self, handle: Pointer) -> None:
        require(self._stack, Status.INVALID_CONTEXT)
        pointers.write_wanted((handle, self.current_handle))
        self._stack.pop()
        self._follow()

    def cuCtxSetCurrent(self, handle: Pointer) -> None:
        self._stack[-1:] = [self._get(handle)] if handle else []
        self._follow()

    def cuCtxGetCurrent(self, handle: Pointer) -> None:
        pointers.write_word(handle, self.current_handle)

    def cuCtxGetDevice(self, device: Pointer) -> None:
        self.cuCtxGetDevice_v2(device, 0)

    def cuCtxGetDevice_v2(self, device: Pointer, handle: Pointer) -> None:
        pointers.write_int(device, self._get(handle or self.current_handle).device)

    def cuCtxGetFlags(self, flags: Pointer) -> None:
        pointers.write_int(flags, self._get(self.current_handle).flags)

    def cuCtxSetFlags(self, flags: UInt) -> None:
        self._get(self.current_handle).flags = flags

    def cuCtxGetId(self, handle: Pointer, identity: Pointer) -> None:
        pointers.write_word(identity, self.handles.of(self._get(handle or self.current_handle)))

    def cuCtxGetApiVersion(self, handle: Pointer, version: Pointer) -> None:
        self._get(handle or self.current_handle)
        pointers.write_int(version, _API_VERSION)

    def cuCtxSynchronize(self) -> None:
        self.cuCtxSynchronize_v2(0)

    def cuCtxSynchronize_v2(self, handle: Pointer) -> None:
        self.runtime.gpus[self._get(handle or self.current_handle).device].synchronize()

    def cuCtxEnablePeerAccess(self, handle: Pointer, flags: UInt) -> None:
        Peers.of(self.runtime).cudaDeviceEnablePeerAccess(self._get(handle).device, flags)

    def cuCtxDisablePeerAccess(self, handle: Pointer) -> None:
        Peers.of(self.runtime).cudaDeviceDisablePeerAccess(self._get(handle).device)

    def cuStreamGetCtx(self, stream: Stream, handle: Pointer) -> None:
        pointers.write_wanted((handle, self.owner_handle))

    def cuStreamGetCtx_v2(self, stream: Stream, handle: Pointer, green_handle: Pointer) -> None:
        pointers.write_wanted((handle, self.owner_handle), (green_handle, 0))

    def _get(self, handle: int) -> DriverContext:
        require(handle, Status.INVALID_CONTEXT)
        return self.get(handle, DriverContext)

    def _reset_if_unused(self, device: int) -> None:
        if not self._primaries[device].retains:
            self.cuDevicePrimaryCtxReset_v2(device)


class PointerQueries(Interface):
    def cuMemGetAddressRange_v2(self, start: Pointer, size: Pointer, address: Pointer) -> None:
        region = self._region(address, Status.NOT_FOUND)
        pointers.write_wanted((start, region.start), (size, region.size))

    def cuPointerGetAttribute(self, value: Pointer, attribute: Int, address: Pointer) -> None:
        pointers.write(value, self._attribute(attribute, address, self._region(address)))

    def cuPointerGetAttributes(self, count: UInt, attributes: Pointer, values: Pointer, address: Pointer) -> None:
        """For a pointer that CUDA does not know, this one gives zeros instead of an error."""
        region = self.memory.find(address)
        wanted = pointers.read_words(attributes, count, ctypes.c_int32)
        for attribute, value in zip(wanted, pointers.read_words(values, count), strict=True):
            found = self._attribute(attribute, address, region or Region(0, 0, Kind.PINNED))
            pointers.write(value, found if region else type(found)(0))

    def cuPointerSetAttribute(self, value: Pointer, attribute: Int, address: Pointer) -> None:
        """The only one that can be set asks for copies to be synchronous, which changes no result here."""
        self._region(address)
        require(attribute == _SYNC_MEMOPS)

    def _region(self, address: int, status: Status = Status.INVALID_VALUE) -> Region:
        if (region := self.memory.find(address)) is None:
            raise CudaError(status)
        return region

    def _attribute(self, attribute: int, address: int, region: Region) -> Any:
        """By the numbers of CUpointer_attribute."""
        word, number, flag = ctypes.c_uint64, ctypes.c_int32, ctypes.c_bool
        require(attribute != 4 or region.kind is not Kind.DEVICE)
        values = {
            1: word(Contexts.of(self.runtime).owner_handle),
            2: number(HOST if region.kind is Kind.PINNED else DEVICE),
            3: word(address),
            4: word(address),
            _SYNC_MEMOPS: flag(False),
            7: word(region.number),
            8: flag(region.kind is Kind.MANAGED),
            9: number(region.device),
            10: flag(False),
            11: word(region.start),
            12: word(region.size),
            13: flag(True),
            14: number(0),
            15: flag(False),
            16: number(_READ_WRITE),
            17: word(0),
        }
        require(attribute in values, reason=f"pointer attribute {attribute} is not supported")
        return values[attribute]
