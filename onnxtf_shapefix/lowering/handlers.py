"""Call onnx2tf's handler for one node.

`onnx2tf.convert` is not used here: it would guess the layout between nodes, build both branches of an If,
and copy every weight. Its handlers are called as its own loop calls them, and nothing of it is patched.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon
import tensorflow as tf

from ..ir.capabilities import Can
from ..ir.operators import Trait, has
from ..ir.signature import to_channels_last
from . import portable
from .op import Op, UnsupportedError
from .scope import LazyTensor, inverse
from .target import Target

_DEFAULTS: dict[str, Any] = {
    "input_onnx_file_path": None, "onnx_graph": None, "op_counta": 1, "total_op_count": 1, "batch_size": None,
    # Grouped convolutions are split: TF.js has none, and the Keras layer for them would own variables.
    "disable_group_convolution": True, "enable_rnn_unroll": False, "disable_strict_mode": True,
    "disable_suppression_flextranspose": False, "number_of_dimensions_after_flextranspose_compression": 6,
    "disable_suppression_flexstridedslice": False, "number_of_dimensions_after_flexstridedslice_compression": 5,
    "optimization_for_gpu_delegate": False, "fused_argmax_scale_ratio": 0.5, "mvn_epsilon": 1e-10,
    "replace_argmax_to_reducemax_and_indices_is_int64": False,
    "replace_argmax_to_reducemax_and_indices_is_float32": False,
    "replace_argmax_to_fused_argmax_and_indices_is_int64": False,
    "replace_argmax_to_fused_argmax_and_indices_is_float32": False,
    "replace_to_pseudo_operators": [], "replacement_parameters": None, "output_signaturedefs": False,
    "output_nms_with_dynamic_tensor": True, "output_nms_with_argmax": False, "switch_nms_version": "v4",
    "output_integer_quantized_tflite": False, "use_cuda": False, "suppress_log": True,
    "gelu_replace_op_names": {}, "space_to_depth_replace_op_names": {}, "relu_relu6_merge_op_names": {},
    "mul_div_replace_op_names": {}, "tf_input_cache": None, "onnx_tensor_infos_for_validation": None,
    "test_data_nhwc": None, "custom_input_op_name_np_data_path": None,
}  # fmt: skip
# These handlers expect their first operand, and give their first result, with the channels last.
_CHANNELS_LAST = {"GridSample", "RoiAlign", "FusedConv", "MaxRoiPool", "DeformConv"}


def lower_with_handler(op: Op) -> list[Any]:
    """The path of every operator that has no lowering."""
    operands: list[Any] = []
    for index in range(len(op.node.inputs)):
        constant, dtype = op.context.info(index).constant if op.has(index) else None, op.context.info(index).dtype
        if not op.has(index):
            operands.append(None)
        elif index == 0 and op.node.op in _CHANNELS_LAST:
            operands.append(op.scope.tensor(op.value().transposed(to_channels_last(op.rank()))))
        elif constant is not None and index:
            operands.append(constant.astype(_handler_dtype(op.target, dtype)))
        else:
            operands.append(
                op.input(index) if dtype is None else portable.cast(op.input(index), _handler_dtype(op.target, dtype))
            )
    if has(op.node, Trait.UNARY):
        return call_handler(op, op.node.op, operands, dict(op.node.attrs))
    results = _through_keras(op, operands)
    if op.node.op in _CHANNELS_LAST:
        return [LazyTensor(results[0], inverse(to_channels_last(results[0].shape.rank))), *results[1:]]
    return results


def _through_keras(op: Op, operands: list[Any]) -> list[Any]:
    """Many handlers compute on constants eagerly and test for Keras tensors, so give them just that."""
    import tf_keras

    tensors = {index: operand for index, operand in enumerate(operands) if tf.is_tensor(operand)}
    with tf.init_scope():
        symbolic = {index: tf_keras.Input(type_spec=tf.TensorSpec(x.shape, x.dtype)) for index, x in tensors.items()}
        given = [symbolic.get(index, operand) for index, operand in enumerate(operands)]
        results = call_handler(op, op.node.op, given, dict(op.node.attrs), describe=True)
        varying = [result for result in results if isinstance(result, type(next(iter(symbolic.values()), None)))]
        layer = tf_keras.Model(list(symbolic.values()), varying) if varying else None
    computed = iter(tf.nest.flatten(layer(list(tensors.values()))) if layer else ())
    return [
        next(computed) if any(result is v for v in varying) else tf.constant(np.asarray(result)) for result in results
    ]


def _handler_dtype(target: Target, dtype: Any) -> np.dtype:
    """Quantised and bitwise handlers read the width of an integer from its type."""
    narrow = dtype.kind in "iu" and dtype.itemsize == 1 and target.can(Can.BYTE_ARITHMETIC)
    return np.dtype(dtype) if narrow else target.working_dtype(dtype)


def call_handler(
    op: Op, kind: str, operands: Sequence[Any], attrs: dict[str, Any], describe: bool = False
) -> list[Any]:
    """Unless `describe` is set the handler is told no ONNX shapes, which leaves it nothing to guess from."""
    ir = importlib.import_module("onnx2tf.gs") if importlib.util.find_spec("onnx2tf.gs") else onnx_graphsurgeon
    layers: dict[str, dict[str, Any]] = {}

    def declared(tensor: Any) -> list[int | str] | None:
        shape = op.scope.analysis.info(tensor).shape
        return [dim if isinstance(dim, int) else str(dim) for dim in shape] if describe and shape is not None else None

    inputs = []
    for index, operand in enumerate(operands):
        # -prf addresses operands by their names in the file.
        original = op.node.inputs[index] if index < len(op.node.inputs) else None
        name = original.name if original is not None and original.name not in layers else f"operand_{index}"
        if operand is None:
            inputs.append(ir.Variable(""))
            continue
        layers[name] = {"tf_node": operand, "optype": "Input", "before_op_output_shape_trans": False, "nhwc": False}
        if isinstance(operand, np.ndarray):
            inputs.append(ir.Constant(name, operand))
        else:
            inputs.append(
                ir.Variable(name, np.dtype(operand.dtype.as_numpy_dtype), declared(original) if describe else None)
            )
    outputs: list[Any] = []
    for tensor in op.node.outputs if describe else op.node.outputs[:1]:
        dtype = op.scope.analysis.info(tensor).dtype
        dtype = None if dtype is None else _handler_dtype(op.target, dtype)
        outputs.append(ir.Variable(tensor.name or f"unused_{len(outputs)}", dtype, declared(tensor)))
    options = _DEFAULTS | {"opset": op.context.opset} | op.target.handler_options
    # TensorFlow accepts few characters in a name, and handlers name their operations after the node.
    entries = [entry | {"op_name": kind} for entry in replacements_for(op)]
    node = ir.Node(op=kind, name=kind, attrs=attrs, inputs=inputs, outputs=outputs)
    # Handlers look at their neighbours, for things to fuse with.
    for tensor in inputs:
        if isinstance(tensor, ir.Variable) and tensor.name:
            ir.Node(op="Identity", inputs=[ir.Variable("before")], outputs=[tensor])
    for tensor in outputs:
        ir.Node(op="Identity", inputs=[tensor], outputs=[ir.Variable("after")])
    try:
        handler = importlib.import_module(f"onnx2tf.ops.{kind}")
        handler.make_node(
            graph_node=node, tf_layers_dict=layers, **options | {"replacement_parameters": entries or None}
        )
    except SystemExit:
        raise UnsupportedError("onnx2tf's handler gave up on it") from None
    return [layers[tensor.name]["tf_node"] for tensor in outputs]


def replacements_for(op: Op) -> list[dict[str, Any]]:
    """The entries of a -prf file that name this node."""
    entries = op.target.handler_options.get("replacement_parameters") or []
    return [entry for entry in entries if entry.get("op_name") == op.node.name]
