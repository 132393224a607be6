"""Compute the operators on constants alone that TensorFlow's converter left. LiteRT's GPU accelerator takes none."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from .builder import GraphEditor
from .graph import LiteOp, Operator, Type

_ON_INTEGERS: Mapping[int, Callable[..., np.ndarray]] = {
    Operator.NEG: np.negative,
    Operator.ADD: np.add,
    Operator.SUB: np.subtract,
    Operator.MUL: np.multiply,
    Operator.MAXIMUM: np.maximum,
    Operator.MINIMUM: np.minimum,
}


def fold(editor: GraphEditor, operator: LiteOp) -> bool:
    """Make the operator's result a constant, if it can be one. The operator is then not needed."""
    is_inner = operator.outputs[0] not in editor.graph.outputs
    return is_inner and (_fold_reshape(editor, operator) or _fold_integers(editor, operator))


def _fold_reshape(editor: GraphEditor, operator: LiteOp) -> bool:
    if operator.kind != Operator.RESHAPE or not editor.is_constant(operator.inputs[0]):
        return False
    editor.graph.tensors[operator.outputs[0]].buffer = editor.graph.tensors[operator.inputs[0]].buffer
    return True


def _fold_integers(editor: GraphEditor, operator: LiteOp) -> bool:
    """Compute what TensorFlow's converter left of arithmetic on large constants, such as T5's table of distances."""
    are_constant = all(editor.is_constant(index) and editor.type(index) == Type.INT32 for index in operator.inputs)
    is_plain = operator.kind in _ON_INTEGERS and not operator.has_activation
    if not (is_plain and are_constant):
        return False
    tensors = editor.graph.tensors
    operands = [
        editor.lite.contents(tensors[index], np.int32).reshape(editor.shape(index)) for index in operator.inputs
    ]
    values = np.asarray(_ON_INTEGERS[operator.kind](*operands))
    tensors[operator.outputs[0]].buffer = editor.lite.add_array(values)
    return True


def drop_unread_constants(editor: GraphEditor) -> None:
    """Empty the integer constants that were only steps in a folding, so that their bytes are not written."""
    read = {*editor.graph.outputs, *editor.graph.consumers()}
    for index, tensor in enumerate(editor.graph.tensors):
        if index not in read and tensor.type == Type.INT32 and editor.is_constant(index):
            tensor.buffer, tensor.shape = 0, [0]
