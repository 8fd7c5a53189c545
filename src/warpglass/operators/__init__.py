"""The cost of library operators, copies and collectives on a GPU: `cost(work, spec)`."""

from warpglass.operators.collectives import link_domain
from warpglass.operators.costs import Cost, PowerLimit, cost
from warpglass.operators.work import (
    Attention,
    Collective,
    Convolution,
    Copy,
    Indexing,
    Memset,
    Norm,
    Optimiser,
    Pointwise,
    Pooling,
    Product,
    Recurrence,
    Reduction,
    Roofline,
    Scan,
    Softmax,
    Sort,
    Work,
)

__all__ = [
    "Attention",
    "Collective",
    "Convolution",
    "Copy",
    "Cost",
    "Indexing",
    "Memset",
    "Norm",
    "Optimiser",
    "Pointwise",
    "Pooling",
    "PowerLimit",
    "Product",
    "Recurrence",
    "Reduction",
    "Roofline",
    "Scan",
    "Softmax",
    "Sort",
    "Work",
    "cost",
    "link_domain",
]
