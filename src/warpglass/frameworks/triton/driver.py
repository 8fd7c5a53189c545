"""The driver that Triton asks about its device, and its benchmarks and autotuning on predicted time."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import triton.testing
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.backends.nvidia.driver import ty_to_cpp
from triton.runtime.autotuner import Autotuner

from warpglass.api.gpu import GPU
from warpglass.cuda.runtime.state import Runtime
from warpglass.errors import Error
from warpglass.frameworks import timers
from warpglass.frameworks.hooks import Serve, around
from warpglass.frameworks.triton import assembly, libraries
from warpglass.frameworks.triton.assembly import Binary, Function
from warpglass.frameworks.triton.launcher import Launcher
from warpglass.hardware.spec import WARP_SIZE
from warpglass.runtime.options import Settings

_QUANTILES = 3  # a tuner asks for these many


class _Utilities:
    """`driver.active.utils`."""

    def __init__(self, serve: Serve) -> None:
        self._serve = serve

    @property
    def _gpu(self) -> GPU:
        return self._serve().runtime.context

    def __getattr__(self, name: str) -> Any:
        raise _Unsupported(f"Triton's driver.utils.{name} is not supported; launch kernels through @triton.jit")

    def load_binary(self, name: str, binary: Binary, shared_bytes: int, device: int) -> tuple[Any, Any, int, int, int]:
        function = Function(self._gpu, name, binary)
        if binary.is_deferred:  # ptxas fits the registers to the block, and `assembly` supplies their count later
            return function, function, 0, 0, self._gpu.spec.block.max_threads
        return function, function, function.n_regs, function.n_spills, function.n_max_threads

    def unload_module(self, module: Function) -> None:
        """The garbage collector does that."""

    def set_printf_fifo_size(self, size: int) -> None:
        """No output is ever dropped."""

    def cuOccupancyMaxActiveClusters(self, function: Function, shared_bytes: int, cluster_blocks: int) -> int:
        """For Triton's usual four warps."""
        return function.resident_blocks(4 * WARP_SIZE, shared_bytes, cluster_blocks) // cluster_blocks

    def get_device_properties(self, device: int) -> dict[str, int]:
        spec = self._gpu.spec
        properties = {
            "max_shared_mem": spec.block.max_shared_bytes,
            "max_num_regs": spec.block.max_registers,
            "multiprocessor_count": spec.sms,
            "warpSize": WARP_SIZE,
        }
        if spec.clock_mhz:
            properties["sm_clock_rate"] = round(spec.clock_mhz * 1000)
        if memory_khz := spec.memory_clock_khz:
            properties |= {"mem_bus_width": spec.memory_bus_bits, "mem_clock_rate": memory_khz}
        return properties


class _Unsupported(Error, AttributeError):
    pass


class _Driver(DriverBase):  # type: ignore[misc]
    _serve: Serve
    _settings: Settings

    @functools.cached_property
    def _runtime(self) -> Runtime:
        return self._serve().runtime

    def launcher_cls(self, source: Any, metadata: Any) -> Launcher:
        return Launcher(self._runtime, self._settings.overrun_bytes, source, metadata)

    @classmethod
    def is_active(cls) -> bool:
        return True

    def map_python_to_cpp_type(self, ty: str) -> str:
        return str(ty_to_cpp(ty))

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._runtime.context.spec.capability, WARP_SIZE)

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return divmod(self._runtime.context.spec.capability, 10)

    def get_current_device(self) -> int:
        return int(self._runtime.thread.native.device)

    def set_current_device(self, device: Any) -> None:
        self.get_device_interface().set_device(device)

    def get_current_stream(self, device: Any = None) -> int:
        if "torch" not in sys.modules:
            return 0
        from warpglass.frameworks.torch import private

        return int(private.current_stream(self.get_current_device() if device is None else device))

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", self.get_current_device())

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda

    def get_benchmarker(self) -> Any:
        return functools.partial(timers.time_trial, self._serve, self._settings.autotune)

    def get_empty_cache_for_benchmark(self) -> Any:
        """Benchmarks flush the L2 on the timeline, without a buffer."""
        import torch

        return torch.empty(0, dtype=torch.int32, device="cuda")

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()


def _try(bench: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
    settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    with timers.trying(", ".join(f"{name}={value}" for name, value in settings.items())):
        return bench(*args, config=config, **kwargs)


def _try_until_one_fits(bench: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """A tuner makes a new `nargs` for each call, so that tells one search from the next."""
    if getattr(tuner, "fitted_nargs", None) is tuner.nargs:
        return [math.inf] * _QUANTILES
    times = _try(bench, tuner, *args, **kwargs)
    if math.isfinite(times[0] if isinstance(times, Sequence) else times):
        tuner.fitted_nargs = tuner.nargs
    return times


def install(serve: Serve, settings: Settings) -> None:
    assembly.install()
    libraries.install()

    class Driver(_Driver):
        def __init__(self) -> None:
            self._serve, self._settings, self.utils = serve, settings, _Utilities(serve)

    # Inductor, like Triton itself, looks for the driver among the back ends.
    backends = triton.backends.backends
    backends["nvidia"] = dataclasses.replace(backends["nvidia"], driver=Driver)
    triton.runtime.driver._default = Driver()
    triton.runtime.driver.reset_active()

    for name in [name for name in vars(triton.testing) if name.startswith("do_bench")]:
        around(triton.testing, name)(functools.partial(timers.do_bench, serve, settings.autotune))
    around(Autotuner, "_bench")(_try_until_one_fits if settings.autotune == "first" else _try)

    # A real GPU that shares Triton's cache must not inherit a pick that no measurement made.
    @around(Autotuner, "check_disk_cache")
    def _(_original: Any, _tuner: Any, _key: Any, _configs: Any, tune: Callable[[], None]) -> bool:
        tune()
        return False
