"""Which operators of a file LiteRT's GPU delegate would leave to the CPU.

The facts are from LiteRT at commit f674577: NewOperationParser in ml_drift_delegate/tflite/model_builder.cc, which is
the delegate behind CompiledModel and LiteRT.js, and tflite/tools/versioning/gpu_compatibility.cc. The delegate has
finer conditions too, on strides and operator versions, so an empty report is no promise.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from ...tflite.builder import Type
from ...tflite.flatbuffer import LiteModel, Operator, declared_shape

_NAMES = {code: name for name, code in vars(Operator).items() if isinstance(code, int)}
_PARSED = frozenset(
    """ABS ADD ADD_N ARG_MAX ATAN2 AVERAGE_POOL_2D BATCH_MATMUL BITCAST BITWISE_XOR CAST CEIL CONCATENATION CONV_2D COS
    CUMSUM DEPTH_TO_SPACE DEPTHWISE_CONV_2D DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP FLOOR
    FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GELU GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LSTM MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL
    ONE_HOT PACK PAD PADV2 POW PRELU QUANTIZE REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6
    RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 RIGHT_SHIFT ROUND RSQRT SELECT
    SELECT_V2 SIGN SIN SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM
    TANH TILE TOPK_V2 TRANSPOSE TRANSPOSE_CONV UNPACK""".split()
)
_MOST_AXES = 4


def gpu_notes(lite: LiteModel, in_detail: bool) -> list[str]:
    """`in_detail` gives a line to each kind of operator, with the reason."""
    refused = Counter(
        (_NAMES[lite.kind(operator)], reason)
        for graph in lite.model.subgraphs
        for operator in graph.operators
        if (reason := _refusal(lite, graph, operator))
    )
    total = sum(len(graph.operators) for graph in lite.model.subgraphs)
    if not refused:
        return [f"the GPU delegate's source refuses none of its {total} operators"]
    summary = f"the GPU delegate would not take {refused.total()} of its {total} operators"
    if not in_detail:
        return [f"{summary}: {', '.join(sorted({name for name, _ in refused}))}. -cgdc says why"]
    return [
        summary,
        *(f"GPU delegate: {count} x {name}: {reason}" for (name, reason), count in sorted(refused.items())),
    ]


def _refusal(lite: LiteModel, graph: Any, operator: Any) -> str | None:
    name = _NAMES[lite.kind(operator)]
    inputs, outputs = ([graph.tensors[i] for i in side if i >= 0] for side in (operator.inputs, operator.outputs))
    if name not in _PARSED:
        return "it has no such kernel"
    if any(len(declared_shape(tensor)) > _MOST_AXES for tensor in (*inputs, *outputs)):
        return f"a tensor has more than {_MOST_AXES} axes"
    if any(tensor.type == Type.INT64 and not lite.is_constant(tensor) for tensor in (*inputs, *outputs)):
        return "a tensor is int64"
    if name == "GATHER" and len(declared_shape(inputs[1])) != 1:
        return "its indices are not a vector, which -ofgd makes them"
    if name in ("SELECT", "SELECT_V2"):
        if any(declared_shape(tensor) not in ([], [1], declared_shape(outputs[0])) for tensor in inputs[1:]):
            return "it broadcasts a choice, which -ofgd expands"
    if name == "SLICE" and (lite.is_constant(inputs[0]) or not all(map(lite.is_constant, inputs[1:]))):
        return "it cuts a constant, or at a place that is known only at run time"
    return None
