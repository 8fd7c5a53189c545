"""NVML: what the GPUs are, and how much of their memory this process holds."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any
from uuid import UUID

from warpglass.api.gpu import GPU
from warpglass.cuda.abi import Interface, Pointer, UInt
from warpglass.cuda.runtime import devices
from warpglass.runtime import pointers

DRIVER_VERSION = "580.00"  # the first release that has CUDA 13

_INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND, _TOO_SMALL = 2, 3, 6, 7
_MEMORY_CLOCK = 2
_ERRORS = {
    0: "Success",
    _INVALID_ARGUMENT: "Invalid Argument",
    _NOT_SUPPORTED: "Not Supported",
    _NOT_FOUND: "Not Found",
}


def _write_text(out: int, room: int, text: str) -> int:
    if len(content := text.encode()) >= room:
        return _TOO_SMALL
    pointers.write(out, content + b"\0")
    return 0


class Nvml(Interface):
    def nvmlInit(self) -> None:
        """There is nothing to set up."""

    def nvmlErrorString(self, code: UInt) -> int:
        return self.keep(_ERRORS.get(code, "Unknown Error").encode())

    def nvmlSystemGetDriverVersion(self, out: Pointer, room: UInt) -> int:
        return _write_text(out, room, DRIVER_VERSION)

    def nvmlSystemGetCudaDriverVersion(self, out: Pointer) -> None:
        pointers.write_int(out, devices.VERSION)

    def nvmlDeviceGetCount(self, out: Pointer) -> None:
        pointers.write_int(out, self.runtime.cluster.gpus)

    def nvmlDeviceGetHandleByIndex(self, index: UInt, out: Pointer) -> int:
        """NVML also lists the GPUs that CUDA_VISIBLE_DEVICES hides."""
        if index >= self.runtime.cluster.gpus:
            return _INVALID_ARGUMENT
        known = (each for each in (*self.runtime.gpus, *self.handles.all()) if isinstance(each, GPU))
        gpu = next((each for each in known if each.device.slot == index), None) or GPU(self.gpu.spec)
        gpu.device.slot = index
        self.give(out, gpu)
        return 0

    def nvmlDeviceGetHandleByPciBusId(self, text: Pointer, out: Pointer) -> int:
        """A GPU's bus is its number."""
        return self.nvmlDeviceGetHandleByIndex(int(pointers.read_text(text).split(":")[-2], 16), out)

    def nvmlDeviceGetTemperature(self) -> int:
        """NVML's own answer for a GPU that lacks the sensor."""
        return _NOT_SUPPORTED

    nvmlInit_v2 = nvmlInitWithFlags = nvmlShutdown = nvmlInit
    nvmlSystemGetCudaDriverVersion_v2 = nvmlSystemGetCudaDriverVersion
    nvmlDeviceGetCount_v2 = nvmlDeviceGetCount
    nvmlDeviceGetHandleByIndex_v2 = nvmlDeviceGetHandleByIndex
    nvmlDeviceGetHandleByPciBusId_v2 = nvmlDeviceGetHandleByPciBusId
    nvmlDeviceGetPowerUsage = nvmlDeviceGetUtilizationRates = nvmlDeviceGetTemperature
    nvmlDeviceGetNvLinkRemoteDeviceType = nvmlDeviceGetNvLinkRemotePciInfo_v2 = nvmlDeviceGetTemperature


class DeviceQueries(Interface):
    """Each takes a GPU's handle first."""

    def call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments) if isinstance(self.handles.find(arguments[0]), GPU) else _INVALID_ARGUMENT

    def nvmlDeviceGetIndex(self, gpu: GPU, out: Pointer) -> None:
        pointers.write_int(out, gpu.device.slot)

    def nvmlDeviceGetName(self, gpu: GPU, out: Pointer, room: UInt) -> int:
        return _write_text(out, room, devices.name_of(gpu.spec).decode())

    def nvmlDeviceGetUUID(self, gpu: GPU, out: Pointer, room: UInt) -> int:
        return _write_text(out, room, f"GPU-{UUID(bytes=devices.uuid_of(gpu.spec, gpu.device.slot))}")

    def nvmlDeviceGetCudaComputeCapability(self, gpu: GPU, out_major: Pointer, out_minor: Pointer) -> None:
        for out, value in zip((out_major, out_minor), divmod(gpu.spec.capability, 10), strict=True):
            pointers.write_int(out, value)

    def nvmlDeviceGetMemoryInfo(self, gpu: GPU, out: Pointer) -> None:
        total, free = gpu.spec.memory_bytes, gpu.memory.free_bytes
        pointers.write(out, struct.pack("3Q", total, free, total - free))

    def nvmlDeviceGetMemoryInfo_v2(self, gpu: GPU, out: Pointer) -> None:
        """After the version. Nothing is reserved."""
        total, free = gpu.spec.memory_bytes, gpu.memory.free_bytes
        pointers.write(out + 8, struct.pack("4Q", total, 0, free, total - free))

    def nvmlDeviceGetClockInfo(self, gpu: GPU, kind: UInt, out: Pointer) -> int:
        mhz = gpu.spec.memory_clock_khz / 1000 if kind == _MEMORY_CLOCK else gpu.spec.clock_mhz
        pointers.write_int(out, round(mhz or 0))
        return 0 if mhz else _NOT_SUPPORTED

    def nvmlDeviceGetComputeRunningProcesses(self, gpu: GPU, out_count: Pointer) -> None:
        """None is listed, as inside a container."""
        pointers.write_int(out_count, 0)

    def nvmlDeviceGetGpuFabricInfoV(self, gpu: GPU, out: Pointer) -> None:
        """After the version: no cluster, no clique, and the state of a GPU that is on no fabric."""
        pointers.write(out + 4, bytes(25))

    nvmlDeviceGetMaxClockInfo = nvmlDeviceGetClockInfo
    nvmlDeviceGetComputeRunningProcesses_v2 = nvmlDeviceGetComputeRunningProcesses
    nvmlDeviceGetComputeRunningProcesses_v3 = nvmlDeviceGetComputeRunningProcesses
