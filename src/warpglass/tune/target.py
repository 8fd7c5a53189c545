"""What can be tuned, the questions that it answers, and how a sweep's worker puts them.

A target answers in a process of its own, since torch and Triton take one GPU for a process's life, and since a
candidate may crash or never end. A worker keeps that process for as long as it can answer.
"""

from __future__ import annotations

import itertools
import math
import os
import re
import reprlib
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from warpglass.errors import Error
from warpglass.files import cache
from warpglass.hardware.spec import GpuSpec
from warpglass.tune.processes import Channel, Child, Died, Unfinished

Size = Mapping[str, Any]
Axes = Mapping[str, Any]

MAX_POINTS = 100_000

_thread = threading.local()  # its `process`, and the `job` and `question` that it had last


class Question(NamedTuple):
    """A survey gives a `plan`. The other tasks try one of its offers, which the fields after `size` name.

    To `identify` a candidate is to give only the digest of its launches, which a profile gives too.
    """

    task: Literal["survey", "profile", "check", "identify"]
    spec: GpuSpec
    size: Size
    search: int = 0
    selector: Any = None
    code: str = ""
    is_checked: bool = False


def offer(settings: Mapping[str, Any], paste: str, selector: Any, refusal: str | None = None) -> Any:
    """A candidate in a plan. `selector` finds it again."""
    return {"settings": dict(settings), "paste": paste, "selector": selector, "refusal": refusal}


def search(kernel: str, size: Size, code: str, offers: Sequence[Any]) -> Any:
    """One choice to make. `code` is a digest of the sources, which every worker must agree on."""
    return {"kernel": kernel, "size": dict(size), "code": code, "offers": list(offers)}


def plan(searches: Sequence[Any], failure: str | None = None) -> Any:
    return {"searches": list(searches), "failure": failure}


class Target(ABC):
    def __init__(self, path: str | os.PathLike[str], arguments: Sequence[Any], kernels: str | Sequence[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"what is tuned is given by its path, not by a {type(path).__name__}")
        if isinstance(arguments, str):
            raise Error(f"a program's arguments are a list, as in {arguments.split()!r}")
        self.name, self.folder, self.arguments = os.fspath(path), os.getcwd(), [str(word) for word in arguments]
        self.kernels = [kernels] if isinstance(kernels, str) else list(kernels)

    @abstractmethod
    def validate(self, spec: GpuSpec, sizes: Sequence[Size]) -> None:
        """Raise for a mistake that shows without running anything."""

    @abstractmethod
    def serve(self, question: Question, channel: Channel) -> None:
        """Answer this question, and those that follow it. An answer may be an `Error`."""

    @abstractmethod
    def can_follow(self, earlier: Question, later: Question) -> bool:
        """Whether the process that answered one can answer the other."""


def grid_of(axes: Axes, what: str) -> list[dict[str, Any]]:
    """Every combination. An axis is a list of values, or one value."""
    if not isinstance(axes, Mapping):
        raise Error(f"{what} are a mapping such as {{'N': [64, 128]}}, not {reprlib.repr(axes)}")
    columns = {name: _values(name, values) for name, values in axes.items()}
    if (count := math.prod(map(len, columns.values()))) > MAX_POINTS:
        raise Error(f"the {what} have {count:,} combinations, and the most is {MAX_POINTS:,}; sweep fewer values")
    return [dict(zip(columns, point, strict=True)) for point in itertools.product(*columns.values())]


def _values(name: object, values: Any) -> list[Any]:
    if not (isinstance(name, str) and name.isidentifier()):
        raise Error(f"{reprlib.repr(name)} cannot name a setting; use letters, digits and underscores")
    is_many = isinstance(values, Iterable) and not isinstance(values, str)
    listed = list(itertools.islice(values, MAX_POINTS + 1)) if is_many else [values]
    listed = [value.item() if isinstance(value, np.generic) else value for value in listed]
    if not listed or not all(isinstance(value, int | float | str) and value != "" for value in listed):
        raise Error(f"{name} needs one or more numbers or words, not {reprlib.repr(values)}")
    return list(dict.fromkeys(listed))


def filled(word: str, values: Size) -> str:
    """With each `{NAME}` replaced. Other braces stay."""
    return re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), word)


def require_placeholders(words: Sequence[str], sizes: Sequence[Size]) -> None:
    for name in (name for size in sizes for name in size):
        if not any(f"{{{name}}}" in word for word in words):
            raise Error(f"the size {name} reaches nothing; write {{{name}}} among the program's arguments")


def files_digest(paths: Iterable[str | os.PathLike[str]]) -> str:
    """Of those that are files."""
    return cache.digest(*filter(None, map(cache.file_digest, sorted(map(str, paths)))))


def _serve(target: Target, channel: Channel) -> None:
    try:
        os.chdir(target.folder)
        target.serve(channel.receive(), channel)
    except Exception as error:
        channel.send(Unfinished(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"))


@dataclass(frozen=True)
class Job:
    """Its methods are the functions that are swept."""

    target: Target
    specs: Mapping[str, GpuSpec]
    timeout: float | None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def survey(self, point: Mapping[str, Any]) -> Any:
        plan = self._ask(Question("survey", self.specs[point["gpu"]], point["size"]), None)
        if plan["failure"] and plan["failure"].startswith("it exited"):
            plan["failure"] += _thread.process.log_tail()
        return plan

    def trial(self, point: Mapping[str, Any]) -> Any:
        result = self._about(point, "profile")
        if point["check"] and "problem" not in result:
            result |= self._about(point, "check")
        return result

    def confirm(self, point: Mapping[str, Any], saved: Any) -> bool:
        """A result stands if the candidate still makes the same launches. A failure is always tried again."""
        known = None if "problem" in saved else saved.get("launches")
        return bool(known) and self._about(point, "identify").get("launches") == known

    def _about(self, point: Mapping[str, Any], task: Any) -> Any:
        place = point["size"], point["search"], point["selector"], point["code"], point["check"]
        return self._ask(Question(task, self.specs[point["gpu"]], *place), self.timeout)

    def _ask(self, question: Question, seconds: float | None, may_retry: bool = True) -> Any:
        process: Child | None = getattr(_thread, "process", None)
        follows = process and _thread.job == self.token and self.target.can_follow(_thread.question, question)
        if not (process and follows and process.is_alive):
            release()
            process = _thread.process = Child(partial(_serve, self.target))
        _thread.job, _thread.question = self.token, question
        try:
            answer = process.ask(question, seconds)
        except Died as death:
            if may_retry:
                return self._ask(question, seconds, may_retry=False)
            raise Unfinished(f"{death}, twice{process.log_tail()}") from None
        if isinstance(answer, Error):
            release()
            raise answer
        return answer


def release() -> None:
    """End this thread's process."""
    if process := vars(_thread).pop("process", None):
        process.close()
