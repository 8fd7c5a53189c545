"""One candidate's launches, profiled or checked."""

from __future__ import annotations

import functools
from dataclasses import asdict
from typing import Any

from warpglass.api.kernel import Kernel
from warpglass.check.findings import Report
from warpglass.errors import Error, KernelFault
from warpglass.files.cache import digest
from warpglass.ptx.steering import Steering, steering
from warpglass.report.profile import words
from warpglass.report.tune import Figures, Status
from warpglass.runtime import repeats
from warpglass.runtime.launches import Configuration, KernelLaunch
from warpglass.timing.result import Profile
from warpglass.tune import arrays
from warpglass.tune.target import Question


def dropped(status: Status, problem: str) -> dict[str, Any]:
    return {"status": status, "problem": problem}


def dropped_for(error: BaseException) -> dict[str, Any]:
    if isinstance(error, KernelFault):
        return dropped("faulty", str(error))
    return dropped("refused", str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}")


def timed(time_us: float, costliest: Profile, launches: Launches) -> dict[str, Any]:
    return {"time_us": time_us, "figures": asdict(Figures.of(costliest)), "launches": launches.digest}


def verdict_of(reports: list[Report]) -> dict[str, Any]:
    if not (findings := [finding for report in reports for finding in report.findings]):
        return {}
    first, more = findings[0], f" And {words.counted(len(findings) - 1, 'more finding')}." * (len(findings) > 1)
    return dropped("faulty", f"{first.kind} at {words.file_name(first.file)}:{first.line}: {first.message}{more}")


class Launches:
    """A digest of all that decides a candidate's result: the code of its launches, their shapes, and their data."""

    def __init__(self, question: Question) -> None:
        self._is_checked, self.digest = question.is_checked, digest("no launch")
        self._steering = functools.cache(steering)

    def add(self, launch: KernelLaunch) -> None:
        """Before the launch runs. Its time depends on the data that steers it, and a check on all the data."""
        kernel, every = launch.kernel, frozenset(range(len(launch.configuration.args)))
        steers = Steering(every, every, True) if self._is_checked else self._steering(kernel.program.entry)
        shape = kernel.name, kernel.ptx, repeats.layout(launch, steers)
        self.digest = digest(self.digest, shape, repeats.digest(launch, steers))


class Trial:
    """`launch` stands in for a launch, and leaves the arguments as they were."""

    def __init__(self, question: Question) -> None:
        self._task, self._launches = question.task, Launches(question)
        self._profiles: list[Profile] = []
        self._reports: list[Report] = []
        self._sketches: dict[str, Any] = {}

    def launch(self, kernel: Kernel, configuration: Configuration) -> None:
        if self._task != "check":
            self._launches.add(kernel.bind(configuration))
            if self._task == "profile":
                self._profiles.append(kernel.profile(*configuration, progress=lambda stage, share: None))
            return
        kernel.prepare(*configuration)  # so that a wrong argument is named as in a launch
        with arrays.restored(configuration.args):
            results = arrays.Results(configuration.args, kernel.argument_names)
            self._reports.append(kernel.check(*configuration))
            self._sketches = results.sketches()

    def result(self) -> dict[str, Any]:
        if self._task == "identify":
            return {"launches": self._launches.digest}
        if self._task == "check":
            return verdict_of(self._reports) or {"sketches": self._sketches}
        if not self._profiles:
            return dropped("refused", "its grid is empty")
        costliest = max(self._profiles, key=lambda profile: profile.time_us)
        return timed(sum(profile.time_us for profile in self._profiles), costliest, self._launches)
