"""Convert ONNX transformers to TensorFlow, LiteRT and TF.js, right at every sequence length."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .errors import BadInputError, ConversionError, ShapefixError, ValidationError
from .system.deferred import Deferred

if TYPE_CHECKING:
    from .api import convert, fix, inspect, validate
    from .inference.generator import Generator
    from .inference.stream import Stream
    from .results import FixResult, Inspection, Report

__version__ = "0.1.0"
__all__ = [
    "BadInputError", "ConversionError", "FixResult", "Generator", "Inspection", "Report", "ShapefixError",
    "Stream", "ValidationError", "convert", "fix", "inspect", "validate",
]  # fmt: skip
_HOMES = {
    **dict.fromkeys(["convert", "fix", "inspect", "validate"], "api"),
    **dict.fromkeys(["FixResult", "Inspection", "Report"], "results"),
    "Generator": "inference.generator",
    "Stream": "inference.stream",
}


def __getattr__(name: str) -> Any:
    """Loaded on first use, so that `--help` and the pytest plugin start at once."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return Deferred(f"{_HOMES[name]}:{name}").load()
