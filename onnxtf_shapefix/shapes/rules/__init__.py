"""One function per operator. Importing this package puts them into the table of operators."""

from . import control_flow, elementwise, fourier, indexing, layers, layout, reductions, windows

__all__ = ["control_flow", "elementwise", "fourier", "indexing", "layers", "layout", "reductions", "windows"]
