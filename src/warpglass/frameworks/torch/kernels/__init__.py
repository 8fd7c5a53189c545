"""Operators for which the CPU has no kernel, or one that computes something else than a GPU's. Each module registers
its own as it is imported."""

from warpglass.frameworks.torch.kernels import attention, native, norms, products, recurrent

__all__ = ["attention", "native", "norms", "products", "recurrent"]
