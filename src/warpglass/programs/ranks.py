"""Gives a process its GPUs and its place in a job, and ends it where the ranks disagree or hang."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from warpglass.api.gpu import GPU
from warpglass.check.findings import Finding, Report
from warpglass.errors import print_error
from warpglass.programs import session, standing_in
from warpglass.runtime import pointers
from warpglass.runtime.cluster import Cluster, machine_gpus, visible_gpus
from warpglass.runtime.options import Settings
from warpglass.runtime.work import Site

_STOPPED = 1


def machine(settings: Settings) -> tuple[list[GPU], Cluster]:
    count = machine_gpus(settings.gpus)
    gpus = []
    for number, slot in enumerate(visible_gpus(count)):
        gpus.append(gpu := GPU(settings.spec, settings.threads, settings.numerics))
        gpu.take_place(number, slot, gpus[:-1])
    stride = int(os.environ.get(standing_in.STRIDE, settings.ranks or 1))
    return gpus, Cluster(settings.spec, count, session.folder(), _site, _stop, settings.ranks, stride)


def _site() -> Site | None:
    from warpglass.programs import call_sites

    return call_sites.site_of(call_sites.side(""))


def _stop(cause: Finding | str | None) -> NoReturn:
    """With no cause, another rank has reported it."""
    from warpglass.programs.records import Checked

    pointers.flush_output()
    sys.stdout.flush()
    if isinstance(cause, Finding):
        lines = [f"  {side.file}:{side.line} {side.action}" for side in cause.sides]
        print_error("\n".join([cause.message, *lines, cause.mend]))
        session.send(session.Failure(cause.message))
        if session.settings().options.runs_trials:  # as only a check does
            session.send(Checked(Report("", [cause], [])))
    elif cause:
        print_error(cause)
        session.send(session.Failure(cause, is_consequence=True))
    os._exit(_STOPPED)
