"""Counts the launches of a run."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from warpglass.engine.geometry import Dim3
from warpglass.programs import session
from warpglass.runtime.launches import KernelLaunch
from warpglass.runtime.observers import Observer
from warpglass.runtime.options import Settings
from warpglass.runtime.tasks import Task

VERSION = 1


class Counted(NamedTuple):
    kernel: str
    gpu: str
    grid: Dim3
    block: Dim3
    cluster: Dim3
    shared_bytes: int


class LaunchCounter(Observer):
    def executed(self, task: Task) -> None:
        if isinstance(launch := task.work, KernelLaunch) and task.trial is None:
            gpu, shape = launch.kernel.device.spec.name, launch.geometry
            session.send(Counted(launch.name, gpu, shape.grid, shape.block, shape.cluster, shape.shared_bytes))


def document(counts: Counter[Counted], settings: Settings, program: str, exit_status: int) -> dict[str, Any]:
    """Equal launches share one entry, so a long run makes a short summary."""
    return {
        "version": VERSION,
        "program": program,
        "gpu": settings.spec.name,
        "numerics": settings.numerics,
        "exit_status": exit_status,
        "launches": [launch._asdict() | {"count": count} for launch, count in counts.items()],
    }
