"""What CUDA's functions do in a dry run, in which a library's host code runs but nothing reaches the GPU.

That code still checks its arguments and allocates its results and temporaries, just as it would for a real GPU. It is
stopped where it needs a value from the GPU, or a library that we only stand in for. gate.c answers the calls that
come most often.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from warpglass.cuda import gate
from warpglass.cuda.abi import Int, Pointer
from warpglass.cuda.runtime.state import Runtime
from warpglass.cuda.runtime.structures import FunctionAttributes
from warpglass.runtime import pointers
from warpglass.runtime.status import Status

SKIPPED = re.compile(
    r"(__)?cudaLaunch(Cooperative)?Kernel\w*|cudaMemset\w*|cudaMemcpyToSymbol\w*|cuda(Func|Kernel)SetAttribute\w*"
    r"|cublas(?!Create|Destroy|Get|LtGet|LtMatmulAlgo|.(geqrf|gels|getr))\w+"
)
_STOPPING = re.compile(
    r"cu(Module|Link|Launch|Library|Func)\w+|cuda(Library\w+|GetSymbolAddress)|nvrtc\w+"
    r"|cublas.(geqrf|gels|getr)\w+|cusparse(?!\w*GetError)\w+"
)


def _stop(runtime: Runtime) -> int:
    runtime.thread.native.stopped |= gate.STOPPED_AT_LIBRARY
    return Status.INVALID_VALUE


def _attributes(runtime: Runtime, out: Pointer) -> None:
    spec = runtime.context.spec
    versions = {"ptx_version": spec.capability, "binary_version": spec.capability}
    pointers.write(out, FunctionAttributes(max_threads=spec.block.max_threads, **versions))


def _one_algorithm(
    runtime: Runtime, handle: Pointer, product: Pointer, a: Pointer, b: Pointer, c: Pointer, d: Pointer,
    preference: Pointer, wanted: Int, algorithms: Pointer, out_count: Pointer,
) -> None:  # fmt: skip
    pointers.write_int(out_count, 1)


_ANSWERS: dict[str, Callable[..., Any]] = {
    "cudaFuncGetAttributes": _attributes,
    "cublasLtMatmulAlgoGetHeuristic": _one_algorithm,
}


def answer(name: str, is_served: bool) -> Callable[..., Any] | None:
    """None where the function does what it always does."""
    if name in _ANSWERS:
        return _ANSWERS[name]
    return _stop if not is_served or _STOPPING.fullmatch(name) else None
