"""What a CUDA kernel and a CUDA program share: the space of their settings."""

from __future__ import annotations

import inspect
import os
import re
import reprlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from warpglass.errors import Error
from warpglass.files.cache import digest
from warpglass.hardware import targets
from warpglass.hardware.spec import GpuSpec
from warpglass.ptx import text
from warpglass.toolchain.source import own_headers, read_source
from warpglass.tune import target
from warpglass.tune.processes import Channel, Unfinished
from warpglass.tune.target import MAX_POINTS, Axes, Question, Size, Target, grid_of


def call_with(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    """With those of `values` that it has parameters for."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return function(**{name: value for name, value in values.items() if takes_all or name in parameters})


class CudaTarget(Target):
    """`macros` reach the compiler, and `params` only the launch. `where` keeps some of the combinations."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        arguments: Sequence[Any],
        kernels: str | Sequence[str],
        macros: Axes | None,
        params: Axes | None,
        where: Callable[..., Any] | None,
    ) -> None:
        super().__init__(path, arguments, kernels)
        self._macros, self._params = grid_of(macros or {}, "macros"), grid_of(params or {}, "params")
        if both := self._macros[0].keys() & self._params[0].keys():
            raise Error(f"{min(both)} is both a macro and a param; keep one")
        if len(self._macros) * len(self._params) > MAX_POINTS:
            raise Error(f"the space has over {MAX_POINTS:,} candidates; sweep fewer values")
        if where is not None and not callable(where):
            raise Error(f"where is a function of the settings, not {reprlib.repr(where)}")
        self._where = where

    @abstractmethod
    def _files(self, spec: GpuSpec) -> list[Path]:
        """Its sources and their own headers."""

    @abstractmethod
    def _offer(self, size: Size, settings: dict[str, Any]) -> Any: ...

    @abstractmethod
    def _try(self, question: Question) -> Any: ...

    def serve(self, question: Question, channel: Channel) -> None:
        while True:
            code = digest(self.arguments, self.kernels, target.files_digest(self._files(question.spec)))
            if question.task == "survey":
                name = ", ".join(self.kernels) or os.path.basename(self.name)
                channel.send(target.plan([target.search(name, question.size, code, self._offers(question.size))]))
            elif question.code != code:
                channel.send(Unfinished(f"{self.name} has changed since the survey, or differs on this worker"))
            else:
                channel.send(self._try(question))
            question = channel.receive()

    def _offers(self, size: Size) -> list[Any]:
        everything = (macros | params for macros in self._macros for params in self._params)
        kept = [each for each in everything if not self._where or call_with(self._where, {**size, **each})]
        if not kept:
            raise Error("no combination of the settings meets the condition; loosen it")
        return [self._offer(size, each) for each in kept]

    def _flags(self, settings: Mapping[str, Any]) -> list[str]:
        values = {name: settings[name] for name in self._macros[0]}
        return [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in values.items()]

    def validate(self, spec: GpuSpec, sizes: Sequence[Size]) -> None:
        """A macro that changes nothing would give a ranking of equals, or of launches that do not fit the code."""
        if both := {name for size in sizes for name in size} & {*self._macros[0], *self._params[0]}:
            raise Error(f"{min(both)} is both a size and a setting; rename one")
        files = self._files(spec)
        code = re.sub(r"(?s)//[^\n]*|/\*.*?\*/", " ", "\n".join(map(text.read, files)))
        for name in (name for name in self._macros[0] if len({each[name] for each in self._macros}) > 1):
            if not re.search(rf"\b{name}\b", code):
                raise Error(f"{files[0].name} never uses the macro {name}; if only the launch does, make it a param")
            is_guarded = re.search(rf"#\s*ifn?def\s+{name}\b|defined\W+{name}\b", code)
            if re.search(rf"#\s*define\s+{name}\b", code) and not is_guarded:
                raise Error(f"{files[0].name} defines {name} whatever -D says; put that line under #ifndef {name}")


def source_files(path: str, options: Sequence[str], spec: GpuSpec) -> list[Path]:
    """The file, and the user's own headers."""
    source = read_source(path, targets.Target.best_for(spec), (), options, ())
    return [source.path, *dict.fromkeys(header for _, header in own_headers(source))]
