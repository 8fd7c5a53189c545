"""Benchmarks and autotuning, on the timeline. A prediction does not vary, so one call serves for many."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from warpglass import operators
from warpglass.cuda.runtime.state import Runtime
from warpglass.frameworks.hooks import Serve, around
from warpglass.hardware.spec import GpuSpec
from warpglass.runtime.context import UnknownTime
from warpglass.runtime.host import host
from warpglass.runtime.options import Settings
from warpglass.runtime.tasks import Event
from warpglass.runtime.work import NodeType, Work

Times = float | list[float]  # in milliseconds: one, or one for each quantile

_UNRANKED_MS = 1e9  # behind every predicted time, and before a configuration that does not fit
_FLUSH_BYTES = 256 << 20


class _CacheFlush(Work):
    """A benchmark clears a large buffer before each call. That empties the L2, and lets the host run ahead."""

    kind, name = NodeType.MEMSET, "benchmark's cache flush"

    def run(self) -> None:
        """No one reads the buffer."""

    def costs(self, spec: GpuSpec, cached_bytes: float) -> Sequence[operators.Cost]:
        return [operators.cost(operators.Memset(_FLUSH_BYTES), spec)]


def _measure_ms(runtime: Runtime, call: Callable[[], Any], is_cold: bool = True) -> float:
    torch, gpu, start, end = sys.modules.get("torch"), runtime.context, Event(), Event()
    handle = torch.cuda.current_stream().cuda_stream if torch and torch.cuda.is_initialized() else 0
    try:
        with host.timing():
            with host.lock:
                stream = runtime.stream(handle)
                gpu.synchronize()
                gpu.scheduler.submit(stream, _CacheFlush())
                if is_cold:
                    gpu.timeline.l2.flush()
                gpu.scheduler.record(start, stream)
            call()
            with host.lock:
                gpu.scheduler.record(end, stream)
                # Rounded, so that where the clock stood cannot break a tie.
                return round(gpu.elapsed_ms(start, end), 7)
    finally:
        host.timers.difference_update((start, end))


@contextlib.contextmanager
def trying(configuration: str) -> Iterator[None]:
    token = host.trial.set(configuration)
    try:
        yield
    finally:
        host.trial.reset(token)


def _trial_ms(runtime: Runtime, autotune: str, call: Callable[[], Any]) -> float:
    if autotune != "fastest":
        call()
        return _UNRANKED_MS
    try:
        return _measure_ms(runtime, call)
    except UnknownTime as error:
        host.notice(f"{error}; that configuration ranks last")
        return _UNRANKED_MS


def time_trial(serve: Serve, autotune: str, call: Callable[[], Any], /, **options: Any) -> Times:
    """An autotuner's benchmark of one configuration."""
    time = _trial_ms(serve().runtime, autotune, call)
    return [time] * len(quantiles) if (quantiles := options.get("quantiles")) else time


def do_bench(serve: Serve, autotune: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Times:
    """As on a GPU, the first call may tune or fill a cache, and is not timed."""
    options, runtime = inspect.signature(original).bind(*args, **kwargs).arguments, serve().runtime

    def call() -> None:
        for tensor in options.get("grad_to_none") or ():
            tensor.grad = None
        options["fn"]()

    if host.trial.get() is None:
        call()
        time = _measure_ms(runtime, call, is_cold="cudagraph" not in original.__name__)
    else:
        time = _trial_ms(runtime, autotune, call)
    if (quantiles := options.get("quantiles")) is None:
        return [time] if options.get("return_mode") == "all" else time
    return time if len(quantiles) == 1 else [time] * len(quantiles)


def adapt_tilelang(serve: Serve, settings: Settings) -> None:
    around(sys.modules["tilelang.profiler.bench"], "do_bench")(partial(do_bench, serve, settings.autotune))
