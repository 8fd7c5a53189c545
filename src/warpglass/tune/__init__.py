"""Sweeps, on local processes or a Dask cluster, and kernel tuning on top of them."""

import importlib
from typing import TYPE_CHECKING

from warpglass.tune.sweeps import Outcome, sweep

__all__ = ["CudaKernel", "CudaProgram", "Outcome", "TritonScript", "sweep", "tune"]

# Every worker imports this package, so the engine loads only on first use.
_HOMES = {"CudaKernel": "cuda_kernel", "CudaProgram": "cuda_program", "TritonScript": "triton_script", "tune": "tuner"}

if TYPE_CHECKING:
    from warpglass.tune.cuda_kernel import CudaKernel
    from warpglass.tune.cuda_program import CudaProgram
    from warpglass.tune.triton_script import TritonScript
    from warpglass.tune.tuner import tune
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
