"""One CUDA kernel, over its macros and its launch shapes."""

from __future__ import annotations

import functools
import os
import reprlib
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from warpglass.api.gpu import GPU
from warpglass.api.kernel import Kernel
from warpglass.errors import Error
from warpglass.hardware.spec import GpuSpec
from warpglass.runtime.launches import Configuration
from warpglass.tune import target
from warpglass.tune.cuda_target import CudaTarget, call_with, source_files
from warpglass.tune.target import Axes, Question, Size
from warpglass.tune.trial import Trial, dropped_for


class CudaKernel(CudaTarget):
    """A kernel of a .cu file. In its name, `{NAME}` takes a setting, as in `gemm<{TILE}>`.

    `launch` and `where` get the sizes, macros and params that they have parameters for. `launch` gives a launch's
    grid, block and args, and optionally its shared_bytes, cluster and carveout, as a tuple or a mapping. `options` are
    the compiler's.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        kernel: str,
        launch: Callable[..., Any],
        *,
        macros: Axes | None = None,
        params: Axes | None = None,
        where: Callable[..., Any] | None = None,
        options: str | Sequence[str] = (),
    ) -> None:
        if not isinstance(kernel, str) or not callable(launch):
            raise Error("a CudaKernel takes a path, the kernel's name, and a function that gives (grid, block, args)")
        flags = shlex.split(options) if isinstance(options, str) else options
        super().__init__(path, flags, kernel, macros, params, where)
        self.kernel, self.launch = kernel, launch

    def can_follow(self, earlier: Question, later: Question) -> bool:
        return True

    def _files(self, spec: GpuSpec) -> list[Path]:
        return source_files(self.name, self.arguments, spec)

    def _try(self, question: Question) -> Any:
        values, trial = {**question.size, **question.selector}, Trial(question)
        try:
            options = (*self.arguments, *self._flags(values))
            kernel = _load(question.spec, self.name, target.filled(self.kernel, values), options)
            trial.launch(kernel, self._configuration(values))
        except Error as error:
            return dropped_for(error)
        return trial.result()

    def _offer(self, size: Size, settings: dict[str, Any]) -> Any:
        try:
            launch = self._configuration({**size, **settings})
        except Exception as error:
            return target.offer(settings, "", settings, dropped_for(error)["problem"])
        name = target.filled(self.kernel, {**size, **settings})
        call = f"{name}<<<{_dim3(launch.grid)}, {_dim3(launch.block)}, {launch.shared_bytes}>>>"
        cluster = "" if launch.cluster is None else f" in clusters of {_dim3(launch.cluster)}"
        return target.offer(settings, f"{shlex.join(self._flags(settings))}\n{call}{cluster}".strip(), settings)

    def _configuration(self, values: Mapping[str, Any]) -> Configuration:
        np.random.seed(0)  # so that every candidate has the same data
        launch = call_with(self.launch, values)
        try:
            return Configuration(**launch) if isinstance(launch, Mapping) else Configuration(*launch)
        except TypeError:
            raise Error(f"launch gave {reprlib.repr(launch)}; it must give (grid, block, args)") from None


@functools.lru_cache(maxsize=4)
def _load(spec: GpuSpec, path: str, name: str, options: tuple[str, ...]) -> Kernel:
    return GPU(spec).load(path, options=options, name_expressions=[name] if "<" in name else [])[name]


def _dim3(shape: Any) -> str:
    sizes = np.ravel(shape).tolist()
    return str(sizes[0]) if len(sizes) == 1 else f"dim3({', '.join(map(str, sizes))})"
