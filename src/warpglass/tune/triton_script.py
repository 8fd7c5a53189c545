"""The autotuning spaces of a script that is not modified.

A survey runs the script and lists each search that an autotuner begins. To try candidates, the script runs again, and
waits inside a search for as long as it is asked about that one. It leaves a search with the first that works.
"""

from __future__ import annotations

import math
import os
import random
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

from warpglass.api.kernel import Kernel
from warpglass.errors import Error
from warpglass.files.cache import digest
from warpglass.frameworks.hooks import after_import, around
from warpglass.hardware.spec import GpuSpec
from warpglass.programs import member
from warpglass.programs.commands import Command
from warpglass.runtime.host import host
from warpglass.runtime.launches import Configuration, KernelLaunch
from warpglass.runtime.observers import Observer
from warpglass.runtime.options import Settings, is_chosen
from warpglass.runtime.tasks import Task
from warpglass.tune import arrays, target
from warpglass.tune.processes import Channel, Unfinished
from warpglass.tune.target import Question, Size, Target
from warpglass.tune.trial import Trial, dropped_for

_USUAL_OPTIONS = {"num_ctas": 1}
_QUANTILES = 3
_REPEATABLE = "the script must make the same calls on every run, from the same files on every worker"


class TritonScript(Target):
    """`{NAME}` in an argument takes each size. `kernels` has parts of names, or patterns; by default, all are tuned.

    With a `limit`, the script is stopped after that many searches.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        arguments: Sequence[Any] = (),
        *,
        kernels: str | Sequence[str] = (),
        limit: int | None = None,
    ) -> None:
        super().__init__(path, arguments, kernels)
        if limit is not None and (type(limit) is not int or limit < 1):
            raise Error(f"the limit on searches must be 1 or more, not {limit!r}")
        self.limit = limit

    def validate(self, spec: GpuSpec, sizes: Sequence[Size]) -> None:
        Command([self.name])
        target.require_placeholders(self.arguments, sizes)

    def can_follow(self, earlier: Question, later: Question) -> bool:
        is_same_run = (earlier.spec, earlier.size) == (later.spec, later.size)
        return is_same_run and "survey" not in (earlier.task, later.task) and earlier.search <= later.search

    def serve(self, question: Question, channel: Channel) -> None:
        _Run(self, question, channel).run()


class _Run:
    def __init__(self, script: TritonScript, question: Question, channel: Channel) -> None:
        self._script, self._question, self._channel = script, question, channel
        self._words = [target.filled(word, question.size) for word in script.arguments]
        self._path = os.path.abspath(script.name)
        self._searches: list[Any] = []
        self._passed_over: dict[str, None] = {}

    def run(self) -> None:
        member.enter(Settings(self._question.spec, is_forced=True, autotune="first"))
        tempfile.tempdir = None  # The script keeps the usual folder, where Inductor has its cache.
        # Seeded, so that every worker's run has the same data.
        random.seed(0)
        np.random.seed(0)
        after_import("torch", lambda: sys.modules["torch"].manual_seed(0))
        after_import("triton", self._stand_in_for_autotuning)
        failure = self._run_script()
        if self._question.task != "survey":
            self._channel.send(Unfinished(f"this run never came to the search ({failure or _REPEATABLE})"))
        else:
            self._channel.send(target.plan(self._searches, failure or (None if self._searches else self._why_none())))

    def _run_script(self) -> str | None:
        """Gives why it failed, if it did."""
        sys.argv, sys.path[0] = [self._script.name, *self._words], os.path.dirname(os.path.realpath(self._path))
        try:
            runpy.run_path(self._path, run_name="__main__")
        except SystemExit as stop:
            return f"it exited with status {stop.code}" if stop.code else None
        except Exception as error:
            member.hide_our_frames(error, set())
            return member.explained(error) or "".join(traceback.format_exception(error)).strip()
        return None

    def _why_none(self) -> str:
        if self._passed_over:
            wanted, seen = " or ".join(self._script.kernels), ", ".join(self._passed_over)
            return f"it launches no autotuned kernel{f' named {wanted}' * bool(wanted)}; it has {seen}"
        return "it calls no kernel under @triton.autotune with two or more configurations; give one such a space"

    def _stand_in_for_autotuning(self) -> None:
        from triton.runtime.autotuner import Autotuner

        @around(Autotuner, "prune_configs")
        def _(prune: Any, tuner: Any, keywords: dict[str, Any]) -> Any:
            """Triton asks for this once a search, when it has the call's arguments."""
            call = _Call(tuner, keywords, list(prune(tuner, keywords)))
            if is_chosen(call.kernel, self._script.kernels) and not keywords.get("warmup"):
                self._visit(call)
            else:
                self._passed_over[call.kernel] = None
            return call.first_that_works()

    def _visit(self, call: _Call) -> None:
        number = len(self._searches)
        code = digest(call.identity, target.files_digest([self._path]))
        if self._question.task == "survey":
            self._searches.append(target.search(call.kernel, {**self._question.size, **call.size}, code, call.offers()))
            if len(self._searches) == self._script.limit:
                self._channel.send(target.plan(self._searches))
                self._channel.end()
            return
        self._searches.append(None)
        while (question := self._question).search == number:
            if question.code == code:
                trial = Trial(question)
                error = call.attempt(call.configs[question.selector], trial.launch)
                self._channel.send(_refusal(error) if error else trial.result())
            else:
                self._channel.send(Unfinished(f"this run differs from the survey: {_REPEATABLE}"))
            self._question = self._channel.receive()


class _Call:
    """One call of an autotuned kernel. `configs` are those that the script's own pruning keeps."""

    def __init__(self, tuner: Any, keywords: dict[str, Any], configs: list[Any]) -> None:
        self._tuner, self._keywords, self.configs = tuner, keywords, configs
        self.kernel: str = tuner.base_fn.__name__
        self._named = {name: value for name, value in (tuner.nargs | keywords).items() if name != "grid"}
        self.size = {name: _plain(self._named[name]) for name in tuner.keys if name in self._named}
        if types := {each.dtype: None for each in map(arrays.buffer_of, _leaves(self._named.values())) if each}:
            self.size.setdefault("dtype", "/".join(types))

    @property
    def identity(self) -> Any:
        import triton
        from triton._C.libtriton import get_cache_invalidating_env_vars

        function = self._tuner.fn
        while not hasattr(function, "cache_key"):
            function = function.fn
        arguments = [arrays.layout(leaf) for leaf in _leaves(self._named.values())]
        return triton.__version__, sorted(get_cache_invalidating_env_vars().items()), function.cache_key, arguments

    def offers(self) -> list[Any]:
        kept = {_paste(config): index for index, config in reversed(list(enumerate(self.configs)))}
        everything = {_paste(config): config for config in (*self._tuner.configs, *self.configs)}
        return [
            target.offer(
                {name: _plain(value) for name, value in (config.kwargs | _options(config)).items()},
                paste,
                kept.get(paste),
                None if paste in kept else "the script's prune_configs_by leaves it out",
            )
            for paste, config in everything.items()
        ]

    def attempt(self, config: Any, launch: Callable[[Kernel, Configuration], None]) -> Exception | None:
        """Through Triton's own trial, so that the script's hooks and heuristics apply. Gives what went wrong."""
        errors: list[Exception] = []

        def bench(call: Callable[[], Any], **_: Any) -> list[float]:
            try:
                call()
            except Exception as error:
                errors.append(error)
            return [math.inf] * _QUANTILES

        with mock.patch.object(self._tuner, "do_bench", bench), host.observing(_InPlaceOfLaunches(launch)):
            self._tuner._bench(*self._tuner.nargs.values(), config=config, **self._keywords)
        return errors[0] if errors else None

    def first_that_works(self) -> list[Any]:
        """As the whole space. Older Tritons try even a space of one, so that trial is made free."""
        self._tuner.do_bench = lambda call, **_: [0.0] * _QUANTILES
        working = (config for config in self.configs if self.attempt(config, _run_and_undo) is None)
        return [next(working, self.configs[0])] if self.configs else []


class _InPlaceOfLaunches(Observer):
    def __init__(self, launch: Callable[[Kernel, Configuration], None]) -> None:
        self._launch = launch

    def execute(self, tasks: Sequence[Task]) -> bool:
        if isinstance(work := tasks[0].work, KernelLaunch) and isinstance(work.kernel, Kernel):
            self._launch(work.kernel, work.configuration)
            return True
        return False


def _run_and_undo(kernel: Kernel, configuration: Configuration) -> None:
    with arrays.restored(configuration.args):
        kernel.bind(configuration).run()


def _refusal(error: BaseException) -> Any:
    """Triton's errors quote a screen of source, and wrap one another."""
    if type(error).__name__ == "OutOfResources":
        name, required, limit = (getattr(error, field) for field in ("name", "required", "limit"))
        unit = "bytes of " * (name == "shared memory")
        return dropped_for(Error(f"cannot launch: it needs {required:,} {unit}{name}, and the GPU allows {limit:,}"))
    if not hasattr(error, "error_message"):
        return dropped_for(error)
    while error.__cause__:
        error = error.__cause__
    return dropped_for(Error(f"does not compile: {getattr(error, 'error_message', error) or type(error).__name__}"))


def _leaves(values: Any) -> Iterator[Any]:
    """Tuples spread out, and a descriptor or a reinterpreted tensor as its tensor."""
    for value in values:
        if isinstance(value, tuple | list):
            yield from _leaves(value)
        else:
            yield value if arrays.buffer_of(value) else getattr(value, "base", value)


def _options(config: Any) -> dict[str, Any]:
    options = {name: value for name, value in config.all_kwargs().items() if name not in config.kwargs}
    usual_first = {"num_warps": None, "num_stages": None} | options
    return {name: value for name, value in usual_first.items() if value != _USUAL_OPTIONS.get(name)}


def _source(value: Any) -> str:
    return str(getattr(value, "__name__", None) or repr(value))


def _plain(value: Any) -> Any:
    return value if isinstance(value, int | float | str | None) else _source(value)


def _paste(config: Any) -> str:
    settings = ", ".join(f'"{name}": {_source(value)}' for name, value in config.kwargs.items())
    options = _options(config) | ({"pre_hook": config.pre_hook} if config.pre_hook else {})
    return f"triton.Config({{{settings}}}{''.join(f', {name}={_source(value)}' for name, value in options.items())}),"
