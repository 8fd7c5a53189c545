"""How much of a programmatic launch hides behind the launch before it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from warpglass.engine.streams import Entry
from warpglass.errors import Error
from warpglass.hardware.spec import GpuSpec
from warpglass.runtime.launches import KernelLaunch

if TYPE_CHECKING:
    from warpglass.timing.overlap.simulation import Part

# A rehearsal runs the whole grid on one thread. Libraries put triggers into long kernels that nothing depends on.
MOST_REHEARSED_THREADS, _LONGEST_UNASKED_US = 1 << 20, 50


class Dependents:
    """Of one GPU. Tell it of each launch before that runs."""

    def __init__(self, spec: GpuSpec, rehearsing: Callable[[KernelLaunch], AbstractContextManager[object]]) -> None:
        self._spec, self._rehearsing, self._is_asked = spec, rehearsing, False
        self._previous: dict[object, tuple[Part | None, float]] = {}  # each stream's last launch, and its time
        self._solos: dict[Hashable, tuple[Part | None, bytes | None]] = {}
        self._saved_us = functools.lru_cache(1024)(self._simulate)

    def interrupt(self, stream: object) -> None:
        """Something other than a kernel came after the stream's last launch, so the next cannot overlap that."""
        self._previous.pop(stream, None)

    def overlap_us(self, launch: KernelLaunch, stream: object, key: Hashable, time_us: float) -> float:
        """`key` is equal for launches that take equally long, and `time_us` is that time."""
        before, solo = self._previous.get(stream) if launch.is_programmatic else None, None
        self._is_asked |= launch.is_programmatic
        is_worth = self._is_asked or time_us <= _LONGEST_UNASKED_US
        if before or (is_worth and "griddepcontrol.launch_dependents" in launch.kernel.ptx):
            solo = self._solo(launch, key)
        self._previous[stream] = solo, time_us
        return min(self._saved_us(*before, solo), time_us) if before else 0

    def _solo(self, launch: KernelLaunch, key: Hashable) -> Part | None:
        from warpglass.timing.overlap.model import rehearse

        if math.prod(launch.geometry.grid) * launch.geometry.threads > MOST_REHEARSED_THREADS:
            return None
        if any(each.is_pageable for each in launch.allocations):  # which a rehearsal could not put back
            return None
        if key not in self._solos or self._solos[key][1] not in (None, launch.params):
            entry = Entry(launch.prepare, launch.kernel.device, 0, None, False, launch.configuration.carveout)
            try:
                with self._rehearsing(launch):
                    solo = rehearse([entry], self._spec, lambda *_: None)[0]
            except Error:  # the run that follows raises it, if the kernel is at fault
                solo = None
            self._solos[key] = solo, launch.params if solo and solo.signals else None
        return self._solos[key][0]

    def _simulate(self, before: Part | None, before_us: float, after: Part | None) -> float:
        from warpglass.timing.overlap import model

        if before and after:
            return model.saved_us(before, after, self._spec)
        return model.hidden_overhead_us(before_us, self._spec)
