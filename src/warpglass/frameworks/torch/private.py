"""Every private name of torch's that we rest on, other than those of its operators."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

_C = torch._C

# Symbols of its libraries.
ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
REPORT_USAGE = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

BACKWARD_THREAD = r"pt_autograd_\d+"

HAS_BFLOAT16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))

DispatchKey = _C.DispatchKey
registrations = _C._dispatch_get_registrations_for_dispatch_key
has_kernel = _C._dispatch_has_kernel_for_dispatch_key
has_computed_kernel = _C._dispatch_has_computed_kernel_for_dispatch_key
kernel_of = _C._dispatch_get_computed_kernel_for_dispatch_key
open_library = _C._dispatch_library
storage_at = _C._construct_storage_from_data_pointer
set_conj, set_neg = _C._set_conj, _C._set_neg
current_stream = _C._cuda_getCurrentRawStream
memory_format_of = torch._prims_common.suggest_memory_format
uses_cudnn = _C._get_cudnn_enabled
graph_task = _C._current_graph_task_id
precision_of = _C._get_fp32_precision_getter
without_autocast = _C._DisableAutocast
no_torch_function = _C.DisableTorchFunction
with_keys = _C._ForceDispatchKeyGuard
inference_mode = _C._InferenceMode
is_profiling = _C._autograd._profiler_enabled
record_functions = _C._autograd._enable_record_function
RecordFunction = _C._profiler._RecordFunctionFast
after_cuda_starts, observe_shortages = torch.cuda._lazy_call, _C._cuda_attach_out_of_memory_observer
autograd_node = _C._current_autograd_node
MODULE_CALL, MODULE_APPLY = torch.nn.Module._wrapped_call_impl.__code__, torch.nn.Module._apply.__code__
OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
RNN_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # as `_cudnn_rnn` numbers them
TRUNCATED_NORMAL = "_no_grad_trunc_normal_"  # in torch.nn.init
# In torch.autograd.profiler.
PREPARE_PROFILER, ENABLE_PROFILER, DISABLE_PROFILER = "_prepare_profiler", "_enable_profiler", "_disable_profiler"
TOGGLE_PROFILER = "_toggle_collection_dynamic"
NVRTC_LOADER = torch.cuda._utils, "_get_nvrtc_library"
REPEATER = "torch.utils.benchmark", "Timer._timeit"

_keys = _C.DispatchKeySet
# What a thread includes and excludes for a plain operator on the CPU, whatever modes and transforms are active.
PLAIN_KEYS = (
    _keys(DispatchKey.BackendSelect),
    _keys(DispatchKey.AutocastCPU)
    | _keys(DispatchKey.AutocastCUDA)
    | _keys(DispatchKey.AutogradFunctionality)
    | _keys(DispatchKey.AutogradOther)
    | _keys(DispatchKey.AutogradNestedTensor)
    | _keys(DispatchKey.ADInplaceOrView)
    | _keys(DispatchKey.Python)
    | _keys(DispatchKey.PythonTLSSnapshot),
)


def schema(operator: Any) -> Any:
    return operator._schema


def cpu_kernel(name: str) -> Callable[..., Any]:
    return functools.partial(kernel_of(name, DispatchKey.CPU).call_boxed, _keys(DispatchKey.CPU))


class NumbersAsTensors:
    """Within it, a kernel that Python calls takes a number for a tensor, as it does from C++."""

    _python = ctypes.PyDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_python.so"))
    _begin = _python._ZN5torch3jit29ToIValueAllowNumbersAsTensorsC1Eb
    _end = _python._ZN5torch3jit29ToIValueAllowNumbersAsTensorsD1Ev

    def __enter__(self) -> None:
        self._guard = ctypes.byref(ctypes.c_bool())
        self._begin(self._guard, True)

    def __exit__(self, *_: object) -> None:
        self._end(self._guard)


def nested_like(model: Any, values: Any) -> Any:
    layout = model._nested_tensor_size(), model._nested_tensor_strides(), model._nested_tensor_storage_offsets()
    return torch.ops.aten._nested_view_from_buffer(values, *layout)


def hide_from_dynamo(code: CodeType) -> None:
    """Neither that function nor any that it calls is compiled."""
    frames = _C._dynamo.eval_frame
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP))


# Of Inductor: the module, and a path within it.
STATIC_LAUNCHER = "torch._inductor.runtime.triton_heuristics", "StaticTritonCompileResult.can_statically_launch"
BENCHMARKS = (
    ("torch._inductor.runtime.benchmarking", "benchmarker.benchmark_gpu"),
    ("torch._inductor.runtime.benchmarking", "benchmarker.benchmark_gpu_with_cuda_graph"),
    ("torch._inductor.utils", "do_bench_using_profiling"),
)


def owner_of(module: str, path: str) -> tuple[Any, str]:
    owner, (*steps, name) = importlib.import_module(module), path.split(".")
    for step in steps:
        owner = getattr(owner, step)
    getattr(owner, name)
    return owner, name
