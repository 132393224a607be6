"""What ONNX's schemas say about the standard operators."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import onnx

from .model import numpy_type


@cache
def schema_of(op: str, domain: str | None, opset: int) -> Any:
    return onnx.defs.get_schema(op, opset) if not domain and onnx.defs.has(op, opset) else None


@cache
def dtype_source(op: str, domain: str | None, opset: int, index: int) -> int | np.dtype | None:
    """Return the index of the operand whose type a result shares, or the one type that it can have, or None."""
    if (schema := schema_of(op, domain, opset)) is None:
        return None
    result = schema.outputs[min(index, len(schema.outputs) - 1)]
    if not result.is_homogeneous:  # as of If and Loop
        return None
    constraints = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    name, *others = constraints.get(result.type_str, [result.type_str])
    if not others and name.startswith("tensor("):
        return numpy_type(onnx.TensorProto.DataType.Value(name[7:-1].upper()))
    return next((place for place, given in enumerate(schema.inputs) if given.type_str == result.type_str), None)
