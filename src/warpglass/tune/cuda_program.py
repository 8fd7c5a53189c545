"""A whole CUDA program, built and run once for each setting of its macros."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from warpglass.hardware.spec import GpuSpec
from warpglass.programs import profiling, session
from warpglass.programs.checking import ProgramChecker
from warpglass.programs.commands import NOT_BUILT, Command, Outcome
from warpglass.programs.records import Checked
from warpglass.report.profile.runs import Run
from warpglass.runtime.launches import KernelLaunch
from warpglass.runtime.observers import Observer
from warpglass.runtime.options import Options, Settings
from warpglass.runtime.status import CudaError
from warpglass.runtime.tasks import Task
from warpglass.toolchain import recipe
from warpglass.tune import target, trial
from warpglass.tune.cuda_target import CudaTarget, source_files
from warpglass.tune.target import Axes, Question, Size


class CudaProgram(CudaTarget):
    """`arguments` are more sources, nvcc's flags and the program's own, as `warpglass run` takes them.

    `{NAME}` in one takes each size or param. A candidate's time is that of all its launches, or of those whose names
    have one of `kernels`. The program judges its own results, by its exit status.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        arguments: Sequence[Any] = (),
        *,
        macros: Axes | None = None,
        params: Axes | None = None,
        where: Callable[..., Any] | None = None,
        kernels: str | Sequence[str] = (),
    ) -> None:
        super().__init__(path, arguments, kernels, macros, params, where)

    def validate(self, spec: GpuSpec, sizes: Sequence[Size]) -> None:
        Command([self.name, *self.arguments])
        target.require_placeholders(self.arguments, [*sizes, self._params[0]])
        super().validate(spec, sizes)

    def _files(self, spec: GpuSpec) -> list[Path]:
        parsed = recipe.parse([self.name, *self.arguments])[0]
        flags = parsed.compile_flags
        folders = [f"-I{folder}" for flag, folder in itertools.pairwise(flags) if flag in ("-I", "-isystem")]
        forced = [f"-include={name}" for flag, name in itertools.pairwise(flags) if flag == "-include"]
        return [file for source in parsed.sources for file in source_files(source, [*folders, *forced], spec)]

    def can_follow(self, earlier: Question, later: Question) -> bool:
        return False

    def _offer(self, size: Size, settings: dict[str, Any]) -> Any:
        params = [f"{name}={settings[name]}" for name in self._params[0]]
        return target.offer(settings, " ".join([shlex.join(self._flags(settings)), *params]).strip(), settings)

    def _try(self, question: Question) -> Any:
        words = [target.filled(target.filled(word, question.size), question.selector) for word in self.arguments]
        command = Command([self.name, *self._flags(question.selector), *words])
        records, made = list[Any](), trial.Launches(question)
        observers: list[Callable[[], Observer]] = [partial(_Watcher, question)]
        observers += [partial(ProgramChecker, False, None)] * (question.task == "check")
        settings = Settings(question.spec, options=Options(kernels=self.kernels), observers=observers)
        if question.task == "profile":
            runs, outcome = profiling.profile(command, settings, "shown", records.append)
        else:
            runs, outcome = [], command.run(settings, records.append)
        if question.task == "check":
            reports = [each.report for each in records if isinstance(each, Checked) and each.token is None]
            return trial.verdict_of(reports) or _failure(outcome) or {}
        made.digest = [made.digest, *(each.digest for each in records if isinstance(each, _Identified))][-1]
        return _failure(outcome) or (self._timed(runs[0], made) if runs else {"launches": made.digest})

    def _timed(self, run: Run, made: trial.Launches) -> Any:
        launches = run.own_launches
        if unpredicted := [each.problem for each in launches if each.problem]:
            return trial.dropped("refused", f"it cannot be timed: {unpredicted[0]}")
        if (costliest := max(launches, key=lambda each: each.total_us, default=None)) is None or not costliest.profile:
            return trial.dropped("refused", f"it launches no kernel{' of that name' * bool(self.kernels)}")
        return trial.timed(sum(each.total_us for each in launches), costliest.profile, made)


class _Identified(NamedTuple):
    digest: str


class _Watcher(Observer):
    def __init__(self, question: Question) -> None:
        self._launches = trial.Launches(question)

    def execute(self, tasks: Sequence[Task]) -> bool:
        for task in tasks:
            if isinstance(task.work, KernelLaunch):
                self._launches.add(task.work)
                session.send(_Identified(self._launches.digest))
        return False

    def refused(self, call: str, error: CudaError) -> None:
        """A program that ignores a refused launch would look fast."""
        if "Launch" in call:
            session.send(session.Failure(error.reason))
            os._exit(NOT_BUILT)


def _failure(outcome: Outcome) -> dict[str, Any] | None:
    """Why the candidate is dropped, if it is."""
    if outcome.failure is None:
        return None
    if outcome.failure.startswith("it exited"):
        return trial.dropped("faulty", f"the program exits with status {outcome.status}")
    return trial.dropped("refused" if outcome.status == NOT_BUILT else "faulty", outcome.failure)
