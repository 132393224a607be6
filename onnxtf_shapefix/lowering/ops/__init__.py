"""One function for each operator whose onnx2tf handler guesses the layout or needs static dims."""

from . import (
    attention,
    control_flow,
    detection,
    elementwise,
    fourier,
    indexing,
    layout,
    linear,
    normalisation,
    quantisation,
    recurrent,
    reductions,
    resize,
    windows,
)

__all__ = [
    "attention", "control_flow", "detection", "elementwise", "fourier", "indexing", "layout", "linear",
    "normalisation", "quantisation", "recurrent", "reductions", "resize", "windows",
]  # fmt: skip
