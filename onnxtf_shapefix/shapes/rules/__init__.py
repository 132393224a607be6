"""One function per operator. Importing this package fills `context.RULES`."""

from . import elementwise, indexing, layers, layout, reductions, windows

__all__ = ["elementwise", "indexing", "layers", "layout", "reductions", "windows"]
