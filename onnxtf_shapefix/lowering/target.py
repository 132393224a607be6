"""What differs between the runtimes that a graph is built for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..ir.model import is_float

Runtime = Literal["saved_model", "tflite", "tfjs"]
# Gives the tensor for a large constant, so that its bytes never enter the graph.
WeightBinder = Callable[[str, np.ndarray], Any]


@dataclass(frozen=True)
class Target:
    runtime: Runtime
    bind_weight: WeightBinder | None = None
    handler_options: dict[str, Any] = field(default_factory=dict)  # passed on to onnx2tf's handlers

    @property
    def is_full_tensorflow(self) -> bool:
        return self.runtime == "saved_model"

    @property
    def is_quantised(self) -> bool:
        """Only LiteRT's quantiser is given the weights themselves."""
        return self.runtime == "tflite" and self.bind_weight is None

    @property
    def is_tfjs(self) -> bool:
        return self.runtime == "tfjs"

    def max_rank(self, limit: int = 4) -> int:
        """LiteRT's and TF.js's kernels stop at `limit` axes; TensorFlow's broadcasting stops at five."""
        return max(limit, 5) if self.is_full_tensorflow else limit

    def working_dtype(self, dtype: Any) -> np.dtype:
        """The type to compute in: kernels for narrow types are missing or slow everywhere."""
        dtype = np.dtype(dtype)
        if is_float(dtype):
            return dtype if dtype == np.float64 and self.is_full_tensorflow else np.dtype(np.float32)
        if "int" in dtype.name:
            wide = dtype.itemsize == 8 or dtype == np.uint32
            return np.dtype(np.int64 if wide and not self.is_tfjs else np.int32)
        return dtype

    def interface_dtype(self, dtype: Any) -> np.dtype:
        return self.working_dtype(dtype) if self.is_tfjs else np.dtype(dtype)
