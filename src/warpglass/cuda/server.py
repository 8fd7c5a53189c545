"""Answers the calls that reach the stand-in libraries, in C's way: a failure is a code."""

from __future__ import annotations

import _thread
import ctypes
import functools
import importlib
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from warpglass.cuda import dry_runs, gate, nvml, nvtx
from warpglass.cuda.abi import EXPORTS, Int, Interface, Pointer, UnsupportedCall, callback, parameters_of
from warpglass.cuda.driver import compilers, modules, tensor_maps, virtual_memory
from warpglass.cuda.driver.contexts import Contexts
from warpglass.cuda.driver.library import DRIVER_NAME, export_aliases
from warpglass.cuda.runtime import graphs, managed, peers
from warpglass.cuda.runtime.devices import VERSION
from warpglass.cuda.runtime.errors import DRIVER_NAMES, RUNTIME_NAMES, for_driver
from warpglass.cuda.runtime.state import Runtime
from warpglass.errors import Error, print_error
from warpglass.runtime import pointers
from warpglass.runtime.status import CudaError, Status
from warpglass.toolchain.programs import closed_library
from warpglass.toolchain.recipe import CLOSED_LIBRARIES

# These, and what they import, export.
INTERFACES = graphs, managed, peers, compilers, modules, tensor_maps, virtual_memory, nvml, nvtx
export_aliases()

# These are imported when a function of theirs is first called.
_LATE = {
    "math.cublas": "cublas",
    "math.cublas_lt": "cublasLt",
    "math.blas": "cublas",
    "math.curand": "curand",
    "math.cusparse": "cusparse",
    "nccl": "nccl",
}

_STOPPED = 1
_RETURN_SECONDS = 0.05
_CUDNN_VERSION = 99900  # torch wants one that is at least as new as its own
_PER_THREAD = re.compile(r"_pt[sd][zs]$")
_UNIT_SUFFIX = re.compile(r"(?<=RegisterLinkedBinary)\w+")
_RUNTIME_NAME = re.compile(r"(__)?cuda[A-Z]\w*")
# These of the runtime's functions go on working after a kernel's fault.
_WITHOUT_CONTEXT = re.compile(
    r"__cuda(Register(LinkedBinary|ManagedVar)|PopCallConfiguration)|cuda((Init|Choose|[GS]et)Device|SetValidDevices"
    r"|GetDevice(Count|Properties)|Device(GetAttribute|Get(By)?PCIBusId|GraphMemTrim|Reset)|(Runtime|Driver)GetVersion"
    r"|GetError(Name|String)|GetKernel)"
)
_GIVES_TEXT = re.compile(r"^(?!cupti|cu[A-Z])\w+(Error|Status)(String|Name)$")  # a code would be taken for an address
_LOADING_FAILURES = (Status.NO_KERNEL_IMAGE, Status.INVALID_PTX, Status.INVALID_IMAGE)
_MENDS = {
    r"Mipmap|Sparse|TexRef|SurfRef": "use a plain CUDA array, with a texture or surface object",
    r"Peer": "a plain copy reaches any GPU's memory",
    r"Graphics|External|EGL|GL|VDPAU": "Warpglass shares no memory with graphics or other APIs",
}


def _import_late(name: str | None = None) -> None:
    for module, prefix in _LATE.items():
        if name is None or (name.startswith(prefix) and name not in EXPORTS):
            importlib.import_module(f"{__package__}.{module}")


def exported_names() -> set[str]:
    _import_late()
    return set(EXPORTS)


class ClosedLibraries(Interface):
    """What a program may ask of them without their computing anything."""

    def cudnnGetVersion(self) -> int:
        return _CUDNN_VERSION

    def cudnnGetProperty(self, part: Int, out: Pointer) -> None:
        parts = _CUDNN_VERSION // 10000, _CUDNN_VERSION // 100 % 100, _CUDNN_VERSION % 100
        pointers.write_int(out, parts[part])

    def cudnnGetCudartVersion(self) -> int:
        return VERSION

    def cudnnGetErrorString(self) -> int:
        return self.keep(b"Warpglass cannot run NVIDIA's closed libraries")

    cusparseLtGetErrorString = cudnnGetErrorString


class Server:
    """`failed` gets the message with which a call stops the program."""

    def __init__(self, runtime: Runtime, failed: Callable[[str], None]) -> None:
        self.runtime, self._failed = runtime, failed
        self._contexts = Contexts.of(runtime)
        self._resolve = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_char_p, ctypes.c_int)(self._callback)
        self._finish = ctypes.CFUNCTYPE(None)(self._finished)

    def open(self) -> None:
        """From now on, this answers every call."""
        self.runtime.host.serves_cuda = True
        gate.process().finish = ctypes.cast(self._finish, ctypes.c_void_p)
        gate.process().resolve = ctypes.cast(self._resolve, ctypes.c_void_p)
        gate.library().warpglass_finish_at_exit()

    def _finished(self) -> None:
        self.runtime.host.end()
        sys.stdout.flush()

    def _callback(self, symbol: bytes, is_dry: int) -> int:
        plain = _PER_THREAD.sub("", name := symbol.decode())
        if is_dry and dry_runs.SKIPPED.fullmatch(plain):
            return gate.SKIPPED
        _import_late(name)
        export = EXPORTS.get(_UNIT_SUFFIX.sub("", plain))
        if is_dry and (instead := dry_runs.answer(plain, export is not None)):
            return callback(functools.partial(self.guarded, name, instead, self.runtime), parameters_of(instead))
        if export is None and _GIVES_TEXT.search(name):
            export = EXPORTS["cudnnGetErrorString"]
        function, parameters = export.bind(self.runtime, plain) if export else (functools.partial(_refuse, name), ())
        answer = self._answer(plain, function, has_own_default_stream=plain != name)
        return callback(functools.partial(self.guarded, name, answer), parameters)

    def guarded(self, name: str, call: Callable[..., Any], *arguments: Any) -> int:
        """No exception can pass through C. One of ours stops the program, and is raised where that is Python's."""
        try:
            return int(call(*arguments) or Status.SUCCESS)
        except KeyboardInterrupt:
            threading.Timer(_RETURN_SECONDS, _thread.interrupt_main).start()
            return Status.LAUNCH_FAILED
        except BrokenPipeError:
            os._exit(128 + signal.SIGPIPE)
        except Error as error:
            runtime, thread = self.runtime, self.runtime.thread.native
            if pointers.file_at(thread.caller).startswith(tuple(runtime.careful_callers)):
                if runtime.thread.refusals is not None:
                    runtime.thread.refusals.append(error)
                elif not name.startswith("cupti"):
                    print_error(str(error))
                if _RUNTIME_NAME.fullmatch(name):
                    thread.last_error = Status.NOT_SUPPORTED
            elif runtime.host.is_python and sys._getframe().f_back:
                thread.raise_later(error)
            else:
                self._stop(str(error))
            return Status.NOT_SUPPORTED
        except Exception:
            return self._stop(traceback.format_exc())

    def _stop(self, message: str) -> NoReturn:
        pointers.flush_output()
        sys.stdout.flush()
        self._failed(message)
        os._exit(_STOPPED)

    def _answer(self, name: str, function: Callable[..., Any], has_own_default_stream: bool) -> Callable[..., Any]:
        """A fault stays unseen until a call has waited for the GPU, as it does on one."""
        runtime, shared, host = self.runtime, gate.process(), self.runtime.host
        is_runtimes, is_drivers = bool(_RUNTIME_NAME.fullmatch(name)), bool(DRIVER_NAME.fullmatch(name))
        require_ready = self._contexts.precondition(name) if is_drivers else None
        needs_context = is_runtimes and not _WITHOUT_CONTEXT.fullmatch(name)
        has_peers = len(runtime.gpus) > 1 and (is_runtimes or is_drivers)

        def answer(*arguments: Any) -> Any:
            with host.lock:
                runtime.thread.has_own_default_stream = has_own_default_stream
                try:
                    if runtime.thread.is_in_host_function and (needs_context or require_ready):
                        raise CudaError(Status.NOT_PERMITTED, "a host function must not call CUDA")
                    if require_ready:
                        require_ready()
                    elif is_runtimes:
                        if name != "cudaSetDevice":
                            self._contexts.use_primary()
                        if needs_context and runtime.context.is_fault_known:
                            runtime.context.require_alive()
                    device = peers.device_for(runtime, name, arguments) if has_peers else None
                    if device is not None and device != runtime.thread.native.device:
                        with runtime.using(device):
                            return function(*arguments)
                    return function(*arguments)
                except CudaError as error:
                    error.status = for_driver(error.status) if is_drivers else error.status
                    self._explain(name, error, is_drivers)
                    if is_runtimes:
                        runtime.thread.native.last_error = error.status
                    return error.status
                finally:
                    if name == "cudaSetDevice":
                        self._contexts.use_primary()
                    shared.is_active = self._contexts.plainly_active
                    shared.is_faulted = any(gpu.is_fault_known for gpu in runtime.gpus)
                    shared.captures = any(gpu.scheduler.captures.streams for gpu in runtime.gpus)

        return answer

    def _explain(self, name: str, error: CudaError, is_drivers: bool) -> None:
        host = self.runtime.host
        for observer in host.observers:
            observer.refused(name, error)
        if error.reason and name != "cuCtxGetDevice":  # which is how libraries ask if there is a context
            pointers.flush_output()
            code = (DRIVER_NAMES if is_drivers else RUNTIME_NAMES)[error.status]
            say = print_error if error.status in _LOADING_FAILURES else host.notice
            say(f"{name.lstrip('_').partition('_')[0]} gives {code}: {error.reason}")


def _refuse(name: str) -> NoReturn:
    if name.startswith(("cublas", "curand", "cusparse")):
        raise UnsupportedCall(name, "the manual's page on the math libraries lists what their stand-ins have")
    if name.startswith("nccl"):
        raise UnsupportedCall(name, "the manual's page on several GPUs lists what the stand-in for NCCL has")
    if name.startswith(CLOSED_LIBRARIES):
        raise closed_library(name)
    raise UnsupportedCall(name, *[mend for pattern, mend in _MENDS.items() if re.search(pattern, name)][:1])
