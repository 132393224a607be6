"""Passes that make the graph smaller without changing what it computes."""

from ...ir.rewrite import redirect
from .constant_folding import fold_constants
from .redundant_nodes import merge_repeats

__all__ = ["fold_constants", "merge_repeats", "redirect"]
