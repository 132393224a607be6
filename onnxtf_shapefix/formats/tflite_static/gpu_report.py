"""Estimate which operators of a file LiteRT's GPU accelerator leaves to the CPU, where it cannot be asked.

The facts are from LiteRT at commit f674577: NewOperationParser in ml_drift_delegate/tflite/model_builder.cc, and
tflite/tools/versioning/gpu_compatibility.cc. The accelerator has finer conditions too, so an empty list is no promise.
"""

from __future__ import annotations

from collections import Counter

from ...tflite.builder import GraphEditor, editors
from ...tflite.flatbuffer import LiteModel
from ...tflite.gpu_ranks import MOST_AXES
from ...tflite.graph import OPERATOR_NAMES, LiteOp, Operator, Type, operators_named

_PARSED = operators_named(
    """ABS ADD ADD_N ARG_MAX ATAN2 AVERAGE_POOL_2D BATCH_MATMUL BITCAST BITWISE_XOR CAST CEIL CONCATENATION CONV_2D COS
    CUMSUM DEPTH_TO_SPACE DEPTHWISE_CONV_2D DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP FLOOR
    FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GELU GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LSTM MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL
    ONE_HOT PACK PAD PADV2 POW PRELU QUANTIZE REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6
    RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 RIGHT_SHIFT ROUND RSQRT SELECT
    SELECT_V2 SIGN SIN SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM
    TANH TILE TOPK_V2 TRANSPOSE TRANSPOSE_CONV UNPACK"""
)


def gpu_notes(lite: LiteModel, in_detail: bool) -> list[str]:
    """Name the refused operators. `in_detail` gives a line to each kind, with the reason."""
    refused = Counter(
        (OPERATOR_NAMES[operator.kind], reason)
        for editor in editors(lite)
        for operator in editor.graph.operators
        if (reason := _refusal(editor, operator))
    )
    if not refused:
        return ["it has no operator that the GPU accelerator is known to refuse"] if in_detail else []
    names = ", ".join(sorted({name for name, _ in refused}))
    summary = f"the GPU accelerator refuses {names}, and runs only the largest part of the graph between those"
    if not in_detail:
        return [f"{summary}. -cgdc says why"]
    return [summary, *(f"GPU: {count} x {name}: {reason}" for (name, reason), count in sorted(refused.items()))]


def _refusal(editor: GraphEditor, operator: LiteOp) -> str | None:
    tensors = [index for index in (*operator.inputs, *operator.outputs) if index >= 0]
    if operator.kind not in _PARSED:
        return "it has no such kernel"
    if any(len(editor.shape(index)) > MOST_AXES for index in tensors):
        return f"a tensor has more than {MOST_AXES} axes"
    if any(editor.type(index) == Type.INT64 and not editor.is_constant(index) for index in tensors):
        return "a tensor is int64"
    if operator.kind == Operator.SLICE:
        source, *place = map(editor.is_constant, operator.inputs)
        if source or not all(place):
            return "it cuts a constant, or at a place that is known only at run time"
    return None
