"""What joins GPUs and processes: peer access, and memory and events that another process opens."""

from __future__ import annotations

import ctypes
import mmap
import os
import uuid
from collections.abc import Sequence
from typing import Any

from warpglass.cuda.abi import Device, Int, Interface, Pointer, UInt
from warpglass.cuda.runtime.state import Runtime
from warpglass.engine.launch import shares_memory
from warpglass.engine.memory import ALLOCATION_ALIGN, address_of
from warpglass.operators import link_domain
from warpglass.runtime import pointers
from warpglass.runtime.memory import Kind
from warpglass.runtime.status import CudaError, Status, require
from warpglass.runtime.tasks import DISABLE_TIMING, INTERPROCESS, Event, Stream

_MAP_FIXED = 0x10
_ACCESS, _NATIVE_ATOMICS = 2, 3
_BY_POINTER = ("cudaFree", "cudaFreeHost", "cudaHostUnregister", "cuMemFree_v2", "cuMemFreeHost")
_BY_EVENT = ("EventSynchronize", "EventQuery", "EventElapsedTime")


class IpcHandle(ctypes.Structure):
    """An event has no file."""

    _fields_ = (("file", ctypes.c_char * 48), ("process", ctypes.c_uint64), ("size", ctypes.c_uint64))


def device_for(runtime: Runtime, name: str, arguments: Sequence[Any]) -> int:
    """A call about another GPU's stream, event or allocation is answered by that GPU."""
    current: int = runtime.thread.native.device
    if name in _BY_POINTER and (region := runtime.context.memory.find(arguments[0])):
        return region.device if region.number else current
    for thing in (runtime.handles.find(each) for each in arguments if isinstance(each, int)):
        if isinstance(thing, Stream):
            reason = f"the stream is GPU {thing.device}'s, but GPU {current} is current"
            require(thing.device == current or "LaunchKernel" not in name, Status.INVALID_HANDLE, reason)
            return thing.device
        if isinstance(thing, Event) and thing.task and any(each in name for each in _BY_EVENT):
            return thing.task.stream.device
    return current


class Peers(Interface):
    def _are_peers(self, device: int, peer: int) -> bool:
        domains = {self.runtime.gpus[each].device.slot // link_domain(self.gpu.spec) for each in (device, peer)}
        return device != peer and len(domains) == 1

    def cudaDeviceCanAccessPeer(self, out: Pointer, device: Device, peer: Device) -> None:
        pointers.write_int(out, self._are_peers(device, peer))

    def cudaDeviceGetP2PAttribute(self, out: Pointer, number: Int, device: Device, peer: Device) -> None:
        are_peers = self._are_peers(device, peer)
        require(device != peer, Status.INVALID_DEVICE)
        has_nvlink = bool(self.gpu.spec.links.nvlink_gb_per_s)
        pointers.write_int(out, {_ACCESS: are_peers, _NATIVE_ATOMICS: are_peers and has_nvlink}.get(number, 0))

    def cudaDeviceEnablePeerAccess(self, peer: Int, flags: UInt) -> None:
        require(not flags)
        require(self._are_peers(self.gpu.device.number, self.require_device(peer)), Status.INVALID_DEVICE)
        require(peer not in self.memory.opened, Status.PEER_ALREADY_ENABLED)
        self.memory.opened.add(peer)

    def cudaDeviceDisablePeerAccess(self, peer: Device) -> None:
        require(peer in self.memory.opened, Status.PEER_NOT_ENABLED)
        self.memory.opened.remove(peer)

    def cudaIpcGetMemHandle(self, out: Pointer, address: Pointer) -> None:
        """The allocation's pages move into a file, at the same address."""
        region = self.memory.find(address)
        if not (region and region.pages is not None and region.kind is Kind.DEVICE):
            raise CudaError(Status.INVALID_VALUE, "pass memory from cudaMalloc")
        shares_memory.set()
        if not region.file:
            region.file = self.runtime.cluster.folder / f"memory-{uuid.uuid4().hex}"
            with region.file.open("w+b") as file:
                file.write(ctypes.string_at(region.start, region.size))
                file.truncate(region.size + ALLOCATION_ALIGN)
                file.flush()
                place = ctypes.c_uint64(region.start), ctypes.c_uint64(region.size)
                access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
                pointers.libc.mmap(*place, access, flags, file.fileno(), ctypes.c_uint64(0))
        pointers.write(out, IpcHandle(region.file.name.encode(), os.getpid(), region.size))

    def cudaIpcOpenMemHandle(self, out: Pointer, handle: IpcHandle) -> None:
        require(handle.process != os.getpid(), Status.INVALID_CONTEXT, "a process cannot open its own memory")
        path = self.runtime.cluster.folder / os.path.basename(os.fsdecode(handle.file))
        require(path.name.startswith("memory-") and path.is_file(), reason="the handle's memory does not exist")
        shares_memory.set()
        with path.open("r+b") as file:
            pages = mmap.mmap(file.fileno(), 0)
        self.memory.register(address := address_of(pages), handle.size, kind=Kind.DEVICE)
        self.handles.place(address, pages)
        pointers.write_word(out, address)

    def cudaIpcCloseMemHandle(self, address: Pointer) -> None:
        self.get(address, mmap.mmap)
        for gpu in self.runtime.gpus:
            gpu.synchronize()
        for gpu in self.runtime.gpus:
            if any(region.start == address for region in gpu.memory.regions):
                gpu.memory.unregister(address)
        self.handles.drop(address, mmap.mmap)

    def cudaIpcGetEventHandle(self, out: Pointer, event: Event) -> None:
        """Recording such an event finishes the work before it, so that another process has nothing to wait for."""
        require(event.flags & INTERPROCESS, reason="make it with cudaEventInterprocess")
        pointers.write(out, IpcHandle(b"", os.getpid()))

    def cudaIpcOpenEventHandle(self, out: Pointer, handle: IpcHandle) -> None:
        self.give(out, Event(INTERPROCESS | DISABLE_TIMING))
