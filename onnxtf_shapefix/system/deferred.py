"""The one way to name a function without importing it, and so without importing TensorFlow or a runtime."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Deferred:
    """Callable, and small enough to send to a worker."""

    reference: str  # "module:name", within this package

    def load(self) -> Any:
        module, name = self.reference.split(":")
        return getattr(importlib.import_module(f"..{module}", __package__), name)

    def __call__(self, *args: Any) -> Any:
        return self.load()(*args)
