"""The NVIDIA libraries that Triton wraps, and that its tutorials use beside their kernels."""

from __future__ import annotations

import sys
from typing import Any

from triton._C.libtriton import nvidia

from warpglass.frameworks.hooks import after_import, around
from warpglass.runtime.host import host

_MX_BLOCK, _NV_BLOCK = 32, 16  # elements that share a scale
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class CublasLt:
    """Triton's reference products, computed by torch. `b` is transposed."""

    def __init__(self, workspace: Any) -> None:
        """torch needs no workspace."""

    def matmul(self, a: Any, b: Any, out: Any) -> None:
        is_half = a.dtype == b.dtype == out.dtype and out.element_size() == 2
        out.copy_(a @ b.T if is_half else a.float() @ b.float().T)

    def gemm(self, a: Any, b: Any, c: Any, out: Any, alpha: float, beta: float) -> None:
        out.copy_(c.float().addmm(a.float(), b.float().T, alpha=alpha, beta=beta))

    def block_scaled_matmul_mxfp8(self, a: Any, b: Any, out: Any, a_scales: Any, b_scales: Any) -> None:
        import torch

        a_scales, b_scales = a_scales.view(torch.float8_e8m0fnu), b_scales.view(torch.float8_e8m0fnu)
        self.matmul(_scaled(a.float(), a_scales, _MX_BLOCK), _scaled(b.float(), b_scales, _MX_BLOCK), out)

    def block_scaled_matmul_nvfp4(self, a: Any, b: Any, out: Any, a_scales: Any, b_scales: Any) -> None:
        import torch

        a_scales, b_scales = a_scales.view(torch.float8_e4m3fn), b_scales.view(torch.float8_e4m3fn)
        self.matmul(_scaled(_from_fp4(a), a_scales, _NV_BLOCK), _scaled(_from_fp4(b), b_scales, _NV_BLOCK), out)


def _from_fp4(packed: Any) -> Any:
    """Two elements a byte, the first in the low bits."""
    import torch

    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=packed.device)
    pairs = packed.view(torch.uint8).int()
    return values[torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)]


def _scaled(matrix: Any, scales: Any, block: int) -> Any:
    """cuBLAS keeps scales in whole tiles of 128 rows by 4 blocks, with the rows interleaved in runs of 32."""
    rows, columns = matrix.shape
    tiles = scales.float().reshape(-(-rows // 128), -1, 32, 4, 4)
    by_row = tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)
    return matrix * by_row.repeat_interleave(block, 1)[:rows, :columns]


def _disable_proton() -> None:
    @around(sys.modules["triton.profiler"], "start")
    def _(*_: Any, **__: Any) -> None:
        host.notice("Proton needs a real GPU's counters, so it writes no profile")


def install() -> None:
    nvidia.cublas.CublasLt = CublasLt
    after_import("triton.profiler", _disable_proton)
