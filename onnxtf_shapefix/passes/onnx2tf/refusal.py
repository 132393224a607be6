"""The error for a node that cannot be rewritten for onnx2tf."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ...errors import ConversionError
from ...ir.model import describe


def refusal(node: gs.Node, reason: str) -> ConversionError:
    return ConversionError(f"onnx2tf cannot convert {describe(node)}: {reason}.")
