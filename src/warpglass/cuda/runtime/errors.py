"""The names and descriptions of error codes, and each thread's last one."""

from __future__ import annotations

import re

from warpglass.cuda.abi import Int, Interface, Pointer
from warpglass.runtime import pointers
from warpglass.runtime.status import Status, require

_UNKNOWN = "unrecognized error code"
# Each name has the code after the one before it, unless a number stands between. After a slash is the driver's name,
# where that is not the same words in capitals. One side is empty for a code that only the other API has.
_CODES = """
    1 InvalidValue MemoryAllocation/OUT_OF_MEMORY InitializationError/NOT_INITIALIZED CudartUnloading/DEINITIALIZED
    ProfilerDisabled ProfilerNotInitialized ProfilerAlreadyStarted ProfilerAlreadyStopped InvalidConfiguration/
    12 InvalidPitchValue/ InvalidSymbol/ 16 InvalidHostPointer/ InvalidDevicePointer/ InvalidTexture/
    InvalidTextureBinding/ InvalidChannelDescriptor/ InvalidMemcpyDirection/ AddressOfConstant/ TextureFetchFailed/
    TextureNotBound/ SynchronizationError/ InvalidFilterSetting/ InvalidNormSetting/ MixedDeviceExecution/
    31 NotYetImplemented/ MemoryValueTooLarge/ 34 StubLibrary InsufficientDriver/ CallRequiresNewerDriver
    InvalidSurface/ 43 DuplicateVariableName/ DuplicateTextureName/ DuplicateSurfaceName/
    DevicesUnavailable/DEVICE_UNAVAILABLE 49 IncompatibleDriverContext/ 52 MissingConfiguration/ PriorLaunchFailure/
    65 LaunchMaxDepthExceeded/ LaunchFileScopedTex/ LaunchFileScopedSurf/ SyncDepthExceeded/ LaunchPendingCountExceeded/
    98 InvalidDeviceFunction/ 100 NoDevice InvalidDevice DeviceNotLicensed SoftwareValidityNotEstablished/
    127 StartupFailure/ 200 InvalidKernelImage/INVALID_IMAGE DeviceUninitialized/INVALID_CONTEXT
    /CONTEXT_ALREADY_CURRENT 205 MapBufferObjectFailed/MAP_FAILED UnmapBufferObjectFailed/UNMAP_FAILED ArrayIsMapped
    AlreadyMapped NoKernelImageForDevice/NO_BINARY_FOR_GPU AlreadyAcquired NotMapped NotMappedAsArray NotMappedAsPointer
    ECCUncorrectable/ECC_UNCORRECTABLE UnsupportedLimit DeviceAlreadyInUse/CONTEXT_ALREADY_IN_USE PeerAccessUnsupported
    InvalidPtx InvalidGraphicsContext NvlinkUncorrectable JitCompilerNotFound UnsupportedPtxVersion
    JitCompilationDisabled UnsupportedExecAffinity UnsupportedDevSideSync/UNSUPPORTED_DEVSIDE_SYNC Contained
    300 InvalidSource FileNotFound SharedObjectSymbolNotFound SharedObjectInitFailed OperatingSystem
    400 InvalidResourceHandle/INVALID_HANDLE IllegalState LossyQuery 500 SymbolNotFound/NOT_FOUND 600 NotReady
    700 IllegalAddress LaunchOutOfResources LaunchTimeout LaunchIncompatibleTexturing PeerAccessAlreadyEnabled
    PeerAccessNotEnabled 708 SetOnActiveProcess/PRIMARY_CONTEXT_ACTIVE ContextIsDestroyed Assert TooManyPeers
    HostMemoryAlreadyRegistered HostMemoryNotRegistered HardwareStackError IllegalInstruction MisalignedAddress
    InvalidAddressSpace InvalidPc LaunchFailure/LAUNCH_FAILED CooperativeLaunchTooLarge TensorMemoryLeak
    800 NotPermitted NotSupported SystemNotReady SystemDriverMismatch CompatNotSupportedOnDevice MpsConnectionFailed
    MpsRpcFailure MpsServerNotReady MpsMaxClientsReached MpsMaxConnectionsReached MpsClientTerminated CdpNotSupported
    CdpVersionMismatch 900 StreamCaptureUnsupported StreamCaptureInvalidated StreamCaptureMerge StreamCaptureUnmatched
    StreamCaptureUnjoined StreamCaptureIsolation StreamCaptureImplicit CapturedEvent StreamCaptureWrongThread Timeout
    GraphExecUpdateFailure ExternalDevice InvalidClusterSize FunctionNotLoaded InvalidResourceType
    InvalidResourceConfiguration /KEY_ROTATION 999 Unknown 10000 ApiFailureBase/
"""
# Programs compare and print these, so they are the runtime's own words. Any other code is described by its name.
_DESCRIPTIONS = {
    0: "no error",
    1: "invalid argument",
    2: "out of memory",
    4: "driver shutting down",
    9: "invalid configuration argument",
    12: "invalid pitch argument",
    13: "invalid device symbol",
    21: "invalid copy direction for memcpy",
    26: "linear filtering not supported for non-float type",
    27: "read as normalized float not supported for data type",
    35: "CUDA driver version is insufficient for CUDA runtime version",
    52: "__global__ function call is not configured",
    100: "no CUDA-capable device is detected",
    101: "invalid device ordinal",
    200: "device kernel image is invalid",
    201: "invalid device context",
    209: "no kernel image is available for execution on the device",
    215: "limit is not supported on this architecture",
    217: "peer access is not supported between these two devices",
    218: "a PTX JIT compilation failed",
    304: "OS call failed or operation not supported on this OS",
    401: "the operation cannot be performed in the present state",
    500: "named symbol not found",
    600: "device not ready",
    700: "an illegal memory access was encountered",
    701: "too many resources requested for launch",
    702: "the launch timed out and was terminated",
    704: "peer access is already enabled",
    705: "peer access has not been enabled",
    710: "device-side assert triggered",
    712: "part or all of the requested memory range is already mapped",
    713: "pointer does not correspond to a registered memory region",
    715: "an illegal instruction was encountered",
    719: "unspecified launch failure",
    720: "too many blocks in cooperative launch",
    800: "operation not permitted",
    801: "operation not supported",
    900: "operation not permitted when stream is capturing",
    901: "operation failed due to a previous error during capture",
    902: "operation would result in a merge of separate capture sequences",
    903: "capture was not ended in the same stream as it began",
    904: "capturing stream has unjoined work",
    905: "dependency created on uncaptured work in another stream",
    906: "operation would make the legacy stream depend on a capturing blocking stream",
    907: "operation not permitted on an event last recorded in a capturing stream",
    908: "attempt to terminate a thread-local capture sequence from another thread",
    910: "the graph update was not performed because it included changes which violated "
    "constraints specific to instantiated graph update",
    912: "a kernel launch error has occurred due to cluster misconfiguration",
    999: "unknown error",
}


def _spaced(name: str, gap: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", gap, name)


def _names() -> tuple[dict[int, str], dict[int, str]]:
    runtimes, drivers, code = {0: "cudaSuccess"}, {0: "CUDA_SUCCESS"}, 0
    for word in _CODES.split():
        if word.isdigit():
            code = int(word)
            continue
        name, differs, other = word.partition("/")
        if name:
            runtimes[code] = f"cudaError{name}"
        if other or not differs:
            drivers[code] = f"CUDA_ERROR_{other or _spaced(name, '_').upper()}"
        code += 1
    return runtimes, drivers


RUNTIME_NAMES, DRIVER_NAMES = _names()


def _description(code: int) -> str:
    name = RUNTIME_NAMES.get(code) or DRIVER_NAMES[code].removeprefix("CUDA_ERROR_").replace("_", " ")
    return _DESCRIPTIONS.get(code) or _spaced(name.removeprefix("cudaError"), " ").lower()


def for_driver(status: Status) -> Status:
    """The driver has fewer codes for a bad argument."""
    if status in DRIVER_NAMES:
        return status
    return Status.INVALID_HANDLE if status is Status.INVALID_FUNCTION else Status.INVALID_VALUE


class Errors(Interface):
    def cudaGetErrorName(self, code: Int) -> int:
        return self.keep(RUNTIME_NAMES.get(code, _UNKNOWN).encode())

    def cudaGetErrorString(self, code: Int) -> int:
        return self.keep((_description(code) if code in RUNTIME_NAMES else _UNKNOWN).encode())

    def cuGetErrorName(self, code: Int, out: Pointer) -> None:
        pointers.write_word(out, 0)
        require(code in DRIVER_NAMES)
        pointers.write_word(out, self.keep(DRIVER_NAMES[code].encode()))

    def cuGetErrorString(self, code: Int, out: Pointer) -> None:
        self.cuGetErrorName(code, out)
        pointers.write_word(out, self.keep(_description(code).encode()))

    def cudaPeekAtLastError(self) -> int:
        for observer in self.runtime.host.observers:
            observer.asked_for_error()
        return int(self.runtime.thread.native.last_error)

    def cudaGetLastError(self) -> int:
        status, self.runtime.thread.native.last_error = self.cudaPeekAtLastError(), Status.SUCCESS
        return status
