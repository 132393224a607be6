"""Our own two operators, which only the fixed-shape passes make."""

from __future__ import annotations

from ..context import NodeContext, Result, rule, with_dim
from ..info import Info

OWN_DOMAIN = "onnxtf_shapefix"


@rule("WriteSlice", domain=OWN_DOMAIN)
def write_slice(context: NodeContext) -> Result:
    """WriteSlice(buffer, block, corner): the buffer with the block written at that corner."""
    return Info(context.info().dtype, context.shape())


@rule("Lookup", domain=OWN_DOMAIN)
def lookup(context: NodeContext) -> Result:
    """Lookup(table, indices): a Gather of rows whose indices are a vector, and never negative."""
    return Info(context.info().dtype, with_dim(context.shape(), 0, *context.shape(1)))
