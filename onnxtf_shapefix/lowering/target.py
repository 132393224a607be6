"""What differs between the runtimes that a graph is built for. Each format says what its own can do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..ir.capabilities import Can
from ..ir.model import is_float
from ..ir.packed import PackedWeight

# Gives the tensor for a large constant, so that its bytes never enter the graph.
WeightBinder = Callable[[str, np.ndarray | PackedWeight], Any]


@dataclass(frozen=True)
class Target:
    capabilities: Can
    bind_weight: WeightBinder | None = None
    handler_options: dict[str, Any] = field(default_factory=dict)  # passed on to onnx2tf's handlers
    is_quantised: bool = False  # a quantiser will measure the range of each tensor
    sees_empty_tensors: bool = False  # the node at hand may have a tensor with no elements
    in_subgraph: bool = False  # the node at hand is in a branch or a loop

    def can(self, capability: Can) -> bool:
        return capability in self.capabilities

    @property
    def pads_empty_tensors(self) -> bool:
        return self.sees_empty_tensors and not self.can(Can.EMPTY_TENSORS)

    def max_rank(self, limit: int = 4) -> int:
        """Most kernels stop at `limit` axes; even TensorFlow's broadcasting stops at five."""
        return max(limit, 5) if self.can(Can.HIGH_RANKS) else limit

    def working_dtype(self, dtype: Any) -> np.dtype:
        """The type to compute in: kernels for narrow types are missing or slow everywhere."""
        dtype = np.dtype(dtype)
        if is_float(dtype):
            return dtype if dtype == np.float64 and self.can(Can.FLOAT64) else np.dtype(np.float32)
        if "int" in dtype.name:
            wide = dtype.itemsize == 8 or dtype == np.uint32
            return np.dtype(np.int64 if wide and self.can(Can.INT64) else np.int32)
        return dtype

    def interface_dtype(self, dtype: Any) -> np.dtype:
        return np.dtype(dtype) if self.can(Can.ANY_INTERFACE_TYPE) else self.working_dtype(dtype)
