"""Follows the blocks of torch's caching allocator, so that a kernel's bounds are its tensors' and not a segment's, and
says what held the memory when it runs out."""

from __future__ import annotations

import atexit
import ctypes
import functools
import gc
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from warpglass.errors import Error
from warpglass.frameworks.hooks import shortages
from warpglass.frameworks.torch import private
from warpglass.toolchain.process import shared_library

if TYPE_CHECKING:
    from warpglass.cuda.runtime.state import Runtime

_LOG_ENTRIES = 4096
_LOCKS = ("pthread_mutex_lock", "pthread_rwlock_rdlock", "pthread_rwlock_wrlock")
_CALLING_CUDA = ("libc10_cuda.so", "libtorch_cuda.so")
_SHARING_LOCKS = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")
_callbacks: list[object] = []
_LARGEST = 3
_ACTIVATIONS, _OTHERS = "activations and workspaces", "other tensors"


class _Log(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_long) for name in ("count", "is_eager", "slack")), ("drain", ctypes.c_void_p))


@functools.cache
def _native() -> ctypes.PyDLL:
    files = {"native.c": Path(__file__).with_name("native.c").read_text()}
    options = ["-O2", "-fexceptions", *files, "-l:libstdc++.so.6"]
    return ctypes.PyDLL(str(shared_library("libwarpglass_torch.so", files, options)))


def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", name))


def _redirect(library: str, name: str, replacement: str) -> bool:
    handle = ctypes.c_void_p(_library(library)._handle)
    return bool(_native().warpglass_redirect(handle, name.encode(), _native()[f"warpglass_{replacement}"]))


def install(slack: int) -> None:
    """Each tensor gets `slack` more bytes."""
    allocator = ctypes.c_void_p.in_dll(_library("libc10_cuda.so"), private.ALLOCATOR)
    _Log.in_dll(_native(), "warpglass_blocks").slack = slack
    _native().warpglass_watch_allocator(ctypes.byref(allocator), _library("libc10.so")[private.REPORT_USAGE])
    if not _redirect("libc10_cuda.so", private.REPORT_USAGE, "report_usage"):
        raise Error(f"this build of torch {torch.__version__} hides its allocator's blocks; install PyPI's wheel")
    _redirect("libtorch_cpu.so", "dlsym", "dlsym")
    for library in (*_CALLING_CUDA, *_SHARING_LOCKS):
        for name in (*_LOCKS, "__cxa_guard_acquire") if library in _CALLING_CUDA else _LOCKS:
            _redirect(library, name, name)
    private.after_cuda_starts(_observe_shortages)


def connect(runtime: Runtime) -> None:
    log, entries = _Log.in_dll(_native(), "warpglass_blocks"), (ctypes.c_long * (2 * _LOG_ENTRIES))()
    memories, take = [gpu.memory for gpu in runtime.gpus], _native().warpglass_take_blocks

    def drain() -> None:
        if not log.count:
            return
        with runtime.host.lock:
            words = entries[: 2 * take(entries)]
            for start, size in zip(words[::2], words[1::2], strict=True):
                for memory in memories:
                    if memory.cut(start, None if size < 0 else size):
                        break

    private.hide_from_dynamo(drain.__code__)
    _callbacks.append(callback := ctypes.CFUNCTYPE(None)(drain))
    log.drain = ctypes.cast(callback, ctypes.c_void_p)
    log.is_eager = any(observer.follows_blocks for observer in runtime.host.observers)
    atexit.register(setattr, log, "drain", None)
    for memory in memories:
        memory.refresh = drain


def _observe_shortages() -> None:
    if torch.cuda.get_allocator_backend() == "native":  # no other takes an observer
        private.observe_shortages(_note_shortage)


def _tensors() -> Iterator[tuple[str, object]]:
    """A tensor is of the first kind that has it."""
    objects = gc.get_objects()
    tensors = [each for each in objects if type(each) in (Tensor, torch.nn.Parameter)]
    parameters = [each for each in tensors if isinstance(each, torch.nn.Parameter)]
    yield from (("parameters", each) for each in parameters)
    yield from (("gradients", each.grad) for each in parameters)
    for optimizer in (each for each in objects if issubclass(type(each), torch.optim.Optimizer)):
        states = (each for each in vars(optimizer).get("state", {}).values() if isinstance(each, dict))
        yield from (("optimizer state", each) for state in states for each in state.values())
    yield from ((_ACTIVATIONS, each) for each in tensors if each.requires_grad)
    yield from ((_OTHERS, each) for each in tensors)


def _note_shortage(number: int, *_: int) -> None:
    """At once, since the exception frees tensors on its way up. It is shown only if nothing catches that."""
    from warpglass.report.terminal import size

    device = torch.device("cuda", number)
    kinds, others, seen = Counter[str](), Counter[str](), set[int]()
    for kind, tensor in _tensors():
        if isinstance(tensor, Tensor) and type(tensor) in (Tensor, torch.nn.Parameter) and tensor.device == device:
            storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
            if storage is not None and storage.data_ptr() not in seen:
                seen.add(storage.data_ptr())
                kinds[kind] += storage.nbytes()
                shape = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
                others[shape] += storage.nbytes() * (kind in (_ACTIVATIONS, _OTHERS))
    used = torch.cuda.memory_allocated(device)
    kinds[_ACTIVATIONS] += used - kinds.total()
    kinds["reserved by torch's allocator, but unused"] = torch.cuda.memory_reserved(device) - used
    rows = [f"{size(held):>12}  {kind}" for kind, held in kinds.most_common() if held > 0]
    if largest := [f"{size(held)} of {shape}" for shape, held in others.most_common(_LARGEST) if held]:
        rows.append(f"  By shape, most is in {', '.join(largest)}.")
    rows.append("  `warpglass profile` names the lines.")
    shortages[:] = ["\n".join(["the GPU ran out of memory, which these held:", *rows])]
