"""What was decided about a model's precision before lowering, from its activations. The writers follow it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..ir.packed import PackedWeight
from .outliers import InputTransform
from .precision import Fingerprint, Storage, fingerprint

WeightKey = tuple[Fingerprint, int]


def weight_key(values: Any, rows: int) -> WeightKey:
    """Identify a weight after lowering, which keeps its values and loses its name."""
    numbers = values.scales if isinstance(values, PackedWeight) else values
    return fingerprint(numbers.astype(np.float32, copy=False)), rows


@dataclass(frozen=True)
class WeightPlan:
    key: WeightKey | None = None
    transform: InputTransform | None = None  # of the input of each matmul with it
    widened_to: Storage | None = None  # where integers would lose too much


@dataclass(frozen=True)
class IntegerPlan:
    weights: Mapping[str, WeightPlan] = field(default_factory=dict)  # by the weight's name in the ONNX model
    widened_to: Storage | None = None  # set if any weight was widened
    problem: str = ""  # why there is no plan

    @cached_property
    def _by_key(self) -> dict[WeightKey | None, WeightPlan]:
        return {entry.key: entry for entry in self.weights.values()}

    def find(self, values: Any, rows: int) -> WeightPlan:
        """Return a weight's plan. One that TensorFlow's converter has changed may be a widened one, so it is too."""
        found = self._by_key.get(weight_key(values, rows)) if self.weights else None
        return found or WeightPlan(widened_to=self.widened_to)


@dataclass(frozen=True)
class Plan:
    integers: Mapping[str, IntegerPlan] = field(default_factory=dict)  # by precision: "int8" or "int4"
    # By name: the weights that stay float32 in a float16 file.
    harmed_by_float16: Mapping[str, Fingerprint] = field(default_factory=dict)
