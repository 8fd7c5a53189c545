"""Finds the driver's functions for a program that asks by name, and says which are another function's alias."""

from __future__ import annotations

import ctypes
import re

from warpglass.cuda.abi import EXPORTS, Int, Interface, Pointer, Size
from warpglass.cuda.runtime.devices import VERSION
from warpglass.errors import Error
from warpglass.runtime import pointers
from warpglass.runtime.status import CudaError, Status

DRIVER_NAME = re.compile(r"cu(?!File)[A-Z]\w*")

_PER_THREAD_FLAG = 2
_RUNTIME_TABLE = bytes.fromhex("6bd5fb6c5bf4e74a8987d93912fd9df9")
# The release from which a name means each later form of a function, where the forms' arguments differ.
_LATER_FORMS = {
    "cuCtxCreate": {0: "_v2", 11040: "_v3", 12050: "_v4"},
    "cuCtxGetDevice": {13000: "_v2"},
    "cuCtxSynchronize": {13000: "_v2"},
    "cuGetProcAddress": {12000: "_v2"},
    "cuMemcpyBatchAsync": {13000: "_v2"},
    "cuMemAdvise": {12020: "_v2"},
    "cuMemPrefetchAsync": {12020: "_v2"},
    "cuStreamGetCtx": {12050: "_v2"},
    "cuStreamGetCaptureInfo": {11030: "_v2", 12030: "_v3"},
    "cuStreamUpdateCaptureDependencies": {12030: "_v2"},
    **{
        f"cuGraph{name}": {12030: "_v2"}
        for name in (
            *("AddNode", "GetEdges", "AddDependencies", "RemoveDependencies"),
            *("NodeGetDependencies", "NodeGetDependentNodes"),
        )
    },
}

# These differ only in beginning with cu or with cuda.
_SAME_NAME = """
    DriverGetVersion DeviceGetAttribute DeviceGetPCIBusId DeviceCanAccessPeer ProfilerStart ProfilerStop
    CtxResetPersistingL2Cache DeviceGetDefaultMemPool DeviceGetMemPool DeviceSetMemPool
    MemGetDefaultMemPool MemGetMemPool MemSetMemPool MemPoolSetAccess
    GraphKernelNodeGetAttribute GraphKernelNodeSetAttribute GraphKernelNodeCopyAttributes GraphEventRecordNodeSetEvent
    GraphEventWaitNodeSetEvent GraphExecEventRecordNodeSetEvent GraphExecEventWaitNodeSetEvent
    MemPoolCreate MemPoolDestroy MemPoolTrimTo MemPoolGetAttribute MemPoolSetAttribute StreamAttachMemAsync
    FuncSetAttribute FuncSetCacheConfig FuncSetSharedMemConfig FuncGetName FuncGetParamInfo
    OccupancyMaxActiveBlocksPerMultiprocessor OccupancyMaxActiveBlocksPerMultiprocessorWithFlags
    OccupancyAvailableDynamicSMemPerBlock
    StreamCreateWithPriority StreamGetFlags StreamGetPriority StreamGetDevice StreamGetId StreamSetAttribute
    StreamGetAttribute StreamCopyAttributes StreamSynchronize StreamQuery StreamWaitEvent StreamAddCallback
    LaunchHostFunc LaunchHostFunc_v2 EventRecord EventRecordWithFlags EventSynchronize EventQuery
    StreamBeginCaptureToGraph StreamEndCapture StreamIsCapturing ThreadExchangeStreamCaptureMode
    GraphCreate GraphDestroy GraphClone GraphNodeFindInClone GraphGetNodes GraphGetRootNodes GraphInstantiateWithFlags
    GraphInstantiateWithParams GraphExecGetFlags GraphExecDestroy GraphUpload GraphLaunch GraphNodeGetType
    GraphDestroyNode GraphNodeSetEnabled GraphNodeGetEnabled GraphAddEmptyNode GraphAddHostNode GraphHostNodeGetParams
    GraphHostNodeSetParams GraphExecHostNodeSetParams GraphAddMemsetNode GraphMemsetNodeSetParams
    GraphExecMemsetNodeSetParams GraphAddChildGraphNode GraphChildGraphNodeGetGraph GraphExecChildGraphNodeSetParams
    GraphAddEventRecordNode GraphAddMemAllocNode GraphAddMemFreeNode GraphAddEventWaitNode GraphDebugDotPrint
    GraphEventRecordNodeGetEvent GraphEventWaitNodeGetEvent GraphMemsetNodeGetParams GraphMemAllocNodeGetParams
    GraphMemFreeNodeGetParams DeviceGetGraphMemAttribute DeviceSetGraphMemAttribute DeviceGraphMemTrim
    UserObjectCreate UserObjectRetain UserObjectRelease GraphRetainUserObject GraphReleaseUserObject
    MemRangeGetAttribute MemRangeGetAttributes MemPoolGetAccess DeviceGetByPCIBusId FuncGetParamCount
    DeviceGetP2PAttribute IpcGetMemHandle IpcCloseMemHandle IpcGetEventHandle IpcOpenEventHandle
"""
# So do these, but that the driver's end in _v2.
_SECOND_VERSION = """
    MemcpyBatchAsync IpcOpenMemHandle
    MemGetInfo MemAdvise MemPrefetchAsync StreamDestroy EventDestroy EventElapsedTime StreamBeginCapture
    StreamUpdateCaptureDependencies GraphGetEdges GraphNodeGetDependencies GraphNodeGetDependentNodes
    GraphAddDependencies GraphRemoveDependencies GraphExecUpdate GraphAddKernelNode GraphKernelNodeGetParams
    GraphKernelNodeSetParams GraphExecKernelNodeSetParams
"""

# The driver's name for each of the runtime's functions that it uses.
_ALIASES = {
    **{f"cu{name}": f"cuda{name}" for name in _SAME_NAME.split()},
    **{f"cu{name}_v2": f"cuda{name}" for name in _SECOND_VERSION.split()},
    "cuDeviceGetCount": "cudaGetDeviceCount",
    "cuCtxGetLimit": "cudaDeviceGetLimit",
    "cuCtxSetLimit": "cudaDeviceSetLimit",
    "cuCtxGetCacheConfig": "cudaDeviceGetCacheConfig",
    "cuCtxSetCacheConfig": "cudaDeviceSetCacheConfig",
    "cuCtxGetStreamPriorityRange": "cudaDeviceGetStreamPriorityRange",
    "cuMemAlloc_v2": "cudaMalloc",
    "cuMemAllocPitch_v2": "cudaMallocPitch",
    "cuMemAllocManaged": "cudaMallocManaged",
    "cuMemAllocHost_v2": "cudaMallocHost",
    "cuMemAllocAsync": "cudaMallocAsync",
    "cuMemAllocFromPoolAsync": "cudaMallocFromPoolAsync",
    "cuMemHostAlloc": "cudaHostAlloc",
    "cuMemFree_v2": "cudaFree",
    "cuMemFreeHost": "cudaFreeHost",
    "cuMemFreeAsync": "cudaFreeAsync",
    "cuMemHostRegister_v2": "cudaHostRegister",
    "cuMemHostUnregister": "cudaHostUnregister",
    "cuMemHostGetDevicePointer_v2": "cudaHostGetDevicePointer",
    "cuMemHostGetFlags": "cudaHostGetFlags",
    "cuKernelGetName": "cudaFuncGetName",
    "cuKernelGetParamInfo": "cudaFuncGetParamInfo",
    "cuKernelSetCacheConfig": "cudaFuncSetCacheConfig",
    "cuStreamCreate": "cudaStreamCreateWithFlags",
    "cuStreamGetCaptureInfo_v3": "cudaStreamGetCaptureInfo",
    "cuArrayDestroy": "cudaFreeArray",
    "cuSurfObjectCreate": "cudaCreateSurfaceObject",
    "cuSurfObjectDestroy": "cudaDestroySurfaceObject",
    "cuTexObjectDestroy": "cudaDestroyTextureObject",
    "cuEventCreate": "cudaEventCreateWithFlags",
    # Arguments that a function does not declare are options that it ignores.
    "cudaGetDriverEntryPointByVersion": "cuGetProcAddress_v2",
    "cuModuleLoadFatBinary": "cuModuleLoadData",
    "cuMemcpy2DUnaligned_v2": "cuMemcpy2D_v2",
    "cuFuncSetSharedSize": "cuFuncSetBlockShape",
    "cuKernelGetAttribute": "cuFuncGetAttribute",
    "cuKernelGetLibrary": "cuFuncGetModule",
    "cuLibraryGetManaged": "cuModuleGetGlobal_v2",
    "cuOccupancyMaxPotentialBlockSizeWithFlags": "cuOccupancyMaxPotentialBlockSize",
    **{
        f"{prefix}Library{name}": original
        for prefix in ("cu", "cuda")
        for name, original in {
            "LoadData": "cuModuleLoadData",
            "LoadFromFile": "cuModuleLoad",
            "Unload": "cuModuleUnload",
            "GetKernel": "cuModuleGetFunction",
            "GetKernelCount": "cuModuleGetFunctionCount",
            "EnumerateKernels": "cuModuleEnumerateFunctions",
            "GetGlobal": "cuModuleGetGlobal_v2",
        }.items()
    },
}


def export_aliases() -> None:
    """Once every interface of the runtime and the driver has been imported."""
    EXPORTS.update({alias: EXPORTS[original] for alias, original in _ALIASES.items()})


class EntryPoints(Interface):
    def cuGetProcAddress(self, name: Pointer, out: Pointer, version: Int, flags: Size) -> None:
        self.cuGetProcAddress_v2(name, out, version, flags, 0)

    def cuGetProcAddress_v2(self, name: Pointer, out: Pointer, version: Int, flags: Size, out_status: Pointer) -> None:
        """One that we lack is found too if a header declares it, so that it can say its name when it is called."""
        text, address = pointers.read_text(name), None
        forms = _LATER_FORMS.get(text) or {0: "_v2" * (f"{text}_v2" in EXPORTS)}
        suffix = max((suffix for first, suffix in forms.items() if first <= version), default="")
        if DRIVER_NAME.fullmatch(text):
            found = getattr(pointers.libc, text + suffix + "_ptsz" * (flags == _PER_THREAD_FLAG), 0)
            address = ctypes.cast(found, ctypes.c_void_p).value
        pointers.write_word(out, address or 0)
        if out_status:
            pointers.write_int(out_status, address is None)

    def cudaGetDriverEntryPoint(self, name: Pointer, out: Pointer, flags: Size, out_status: Pointer) -> None:
        self.cuGetProcAddress_v2(name, out, VERSION, flags, out_status)

    def cuGetExportTable(self, out: Pointer, identity: Pointer) -> None:
        """NVRTC asks for an undocumented table too, but does without it."""
        pointers.write_word(out, 0)
        if pointers.read_bytes(identity, len(_RUNTIME_TABLE)) == _RUNTIME_TABLE:
            raise Error(
                f"{pointers.file_at(self.runtime.thread.native.caller) or 'the program'} has NVIDIA's own runtime "
                "in it, which needs the driver's undocumented tables; build it again under `warpglass run`, or link "
                "it with `nvcc -cudart shared`"
            )
        raise CudaError(Status.NOT_SUPPORTED)

    def cuLogsRegisterCallback(self) -> None:
        """There is no log, and callers do without one."""
        raise CudaError(Status.NOT_SUPPORTED)
