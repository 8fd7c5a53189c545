"""Adapts torch and its tools as they are imported. The runtime starts with the first use of the GPU."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib
import itertools
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from warpglass.frameworks.hooks import Serve, after_import, around
from warpglass.frameworks.torch import allocator, private
from warpglass.runtime.options import Settings

if TYPE_CHECKING:
    from warpglass.cuda.server import Server

# These only allocate, view or call the runtime, so torch's own code stays.
_KEPT = {
    *("empty", "empty_strided", "resize_", "_resize_output_", "set_", "_efficientzerotensor", "record_stream"),
    *("is_set_to", "is_pinned", "_local_scalar_dense", "_fused_sdp_choice", "_use_miopen_ctc_loss"),
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "_nested_view_from_buffer"),
}
# Composite operators that reach a kernel or a closed library without going through the dispatcher.
_ALSO = (
    *("aten::copy_", "aten::convolution", "aten::_convolution", "aten::ldexp.Tensor", "aten::ldexp_"),
    *("aten::ldexp.out", "aten::kaiser_window", "aten::kaiser_window.periodic", "aten::kaiser_window.beta"),
    "aten::_is_all_true",  # by which torch validates arguments
)
_COMPOUND_KEYS = ("SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA", "QuantizedCUDA")
_MAKING_COMPOUNDS = ("_to_sparse", "_nested_", "quantize_per", "_make_per", "_empty_affine", "_empty_per_channel")
_ASKING_CUDNN = ("_cudnn_rnn_flatten_weight", "_use_cudnn_ctc_loss")
_libraries: list[Any] = []
_FEW = 4  # calls, from which the time of a benchmark's many is extrapolated


def install(serve: Serve, settings: Settings) -> None:
    allocator.install(settings.overrun_bytes)
    serve.when_started(_connect)
    _adapt_kineto(serve)
    around(*private.NVRTC_LOADER)(_watched_nvrtc)
    if settings.is_profiled:
        from warpglass.frameworks.torch import origins

        origins.install()
    with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that is overridden
        library = _replace(serve, "aten", _aten_kernels())
        if settings.options.shapes_only:
            from warpglass.frameworks.torch import skipping

            skipping.skip_initialisers(library)


def adapt_torchvision(serve: Serve, settings: Settings) -> None:
    """Its wheel has operators such as `nms` and `roi_align` as machine code for most GPUs."""
    names = [name for name in private.registrations("CUDA") if name.startswith("torchvision::")]
    with warnings.catch_warnings(action="ignore"):
        _replace(serve, "torchvision", [("CUDA", name, "operators") for name in names])


def _replace(serve: Serve, namespace: str, kernels: Iterable[tuple[str, str, str]]) -> Any:
    """Takes each dispatch key and operator with the module that has its `replacement`. Gives torch's library."""
    _libraries.append(library := private.open_library("IMPL", namespace, ""))
    for key, name, module in kernels:
        original = private.kernel_of(name, getattr(private.DispatchKey, key))
        library.impl(name, key, kernel := _kernel(serve, name, original, module), True)
        private.hide_from_dynamo(kernel.__code__)
    return library


def _aten_kernels() -> Iterator[tuple[str, str, str]]:
    for key in ("CUDA", *_COMPOUND_KEYS):
        for name in dict.fromkeys([*private.registrations(key), *_ALSO * (key == "CUDA")]):
            family = name.removeprefix("aten::").partition(".")[0]
            if name.startswith("aten::") and family not in _KEPT:
                module = "compound" if key != "CUDA" or family.startswith(_MAKING_COMPOUNDS) else "operators"
                yield key, name, "kernels.recurrent" if family in _ASKING_CUDNN else module
    for key, name, form in itertools.product(("AutogradCUDA", "CUDA"), private.RNN_MODES, ("input", "data")):
        yield key, f"aten::{name}.{form}", "kernels.recurrent"


def _kernel(serve: Serve, name: str, original: Any, module: str) -> Callable[..., Any]:
    operator: Callable[..., Any] | None = None

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal operator
        if operator is None:
            replacement = importlib.import_module(f"{__package__}.{module}").replacement
            operator = replacement(serve().runtime, name, original.call_boxed).__call__
        return operator(keys, args, kwargs)

    return kernel


def _watched_nvrtc(load: Callable[[], Any]) -> Any:
    """A library's own handle passes by our function of the same name, which keeps each cubin's PTX."""
    library = load()
    library.nvrtcGetCUBIN = ctypes.CDLL(None).nvrtcGetCUBIN
    return library


def _connect(server: Server) -> None:
    server.runtime.careful_callers.append(os.path.join(os.path.realpath(os.path.dirname(torch.__file__)), "lib", ""))
    allocator.connect(server.runtime)
    private.hide_from_dynamo(type(server).guarded.__code__)
    atexit.register(_await_sleep, private.BACKWARD_THREAD)


def _await_sleep(thread_name: str) -> None:
    """The threads of a backward pass drop Python objects after it has returned, and abort the process if Python is
    ending by then. Beside a real GPU, the wait for its work leaves them the time."""
    for status in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):
            for _ in range(1000):
                if not re.search(rf"\({thread_name}\) [RD]".encode(), status.read_bytes()):
                    break
                threading.Event().wait(0.001)  # `time.sleep` would be on the timeline


def _adapt_kineto(serve: Serve) -> None:
    """Kineto, torch's profiler, is never asked for the GPU's activity, which it would want from CUPTI."""
    module, recordings = torch.autograd.profiler, list[Any]()
    on_host, on_gpu = torch.autograd.ProfilerActivity.CPU, torch.autograd.ProfilerActivity.CUDA

    @around(module, private.PREPARE_PROFILER)
    def prepare(original: Callable[..., None], config: Any, activities: set[Any], **_: Any) -> None:
        original(config, {on_host})

    @around(module, private.ENABLE_PROFILER)
    def enable(original: Callable[..., None], config: Any, activities: set[Any]) -> None:
        from warpglass.frameworks.torch.profiler import Recording

        if on_gpu in activities:
            serve()
        original(config, {on_host})
        recordings[:] = [Recording(activities)] if on_gpu in activities else []

    @around(module, private.DISABLE_PROFILER)
    def disable(original: Callable[[], Any]) -> Any:
        return recordings.pop().stop(original) if recordings else original()

    @around(module, private.TOGGLE_PROFILER)
    def toggle(original: Callable[..., None], is_on: bool, activities: set[Any]) -> None:
        if recordings and on_gpu in activities:
            recordings[0].shows_gpu = is_on
        original(is_on, activities - {on_gpu})

    @around(module.profile, "export_chrome_trace")
    def export(original: Callable[..., None], profile: Any, path: str, *_: Any, **__: Any) -> None:
        original(profile, path)


def adapt_inductor(serve: Serve, settings: Settings) -> None:
    """It launches its kernels through Triton, so that they keep their lines, and tunes them by predicted time."""

    def benchmark(_original: Any, call: Callable[[], Any], *_: Any, **options: Any) -> float | list[float]:
        from warpglass.frameworks import timers

        with timers.trying("one of Inductor's candidates"):
            return timers.time_trial(serve, settings.autotune, call, **options)

    def replace(module: str, path: str) -> None:
        around(*private.owner_of(module, path))(benchmark)

    def launch_through_triton() -> None:
        """Inductor's own setting would hold for only one thread."""
        setattr(*private.owner_of(*private.STATIC_LAUNCHER), staticmethod(lambda *_, **__: None))

    after_import(private.STATIC_LAUNCHER[0], launch_through_triton)
    for module, path in private.BENCHMARKS:
        after_import(module, partial(replace, module, path))


def adapt_timer(serve: Serve, settings: Settings) -> None:
    """torch.utils.benchmark repeats a statement for a second or so. A prediction does not vary, so a few calls do."""
    from warpglass.runtime.host import host

    def repeat(original: Callable[[Any, int], float], timer: Any, number: int) -> float:
        if number <= 3 * _FEW:
            return original(timer, number)
        issues, few = host.issues.total(), original(timer, _FEW)
        if host.issues.total() == issues:
            return original(timer, number)
        few, more = original(timer, _FEW), original(timer, 2 * _FEW)  # the first calls may have tuned or filled caches
        return more + max(more - few, 0) * (number - 2 * _FEW) / _FEW

    if settings.options.keeps_time:
        around(*private.owner_of(*private.REPEATER))(repeat)
