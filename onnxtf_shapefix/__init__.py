"""Convert ONNX transformers to TensorFlow, LiteRT and TF.js, right at every sequence length."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .errors import BadInputError, ConversionError, ShapefixError, ValidationError

if TYPE_CHECKING:
    from .api import convert, fix, inspect, validate
    from .results import FixResult, Inspection, Report

__version__ = "0.1.0"
__all__ = [
    "BadInputError", "ConversionError", "FixResult", "Inspection", "Report", "ShapefixError", "ValidationError",
    "convert", "fix", "inspect", "validate",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Loaded on first use, so that `--help` and the pytest plugin start at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(".results" if name[0].isupper() else ".api", __name__), name)
