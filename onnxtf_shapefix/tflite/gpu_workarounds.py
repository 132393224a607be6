"""Edits to a converted signature that keep LiteRT's GPU delegate right."""

from __future__ import annotations

from .builder import GraphEditor
from .flatbuffer import LiteModel, Operator

_BROADCASTING = {
    getattr(Operator, name)
    for name in """ADD DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR
    MAXIMUM MINIMUM MUL NOT_EQUAL POW SELECT_V2 SQUARED_DIFFERENCE SUB BATCH_MATMUL""".split()
}


def equalise_ranks(lite: LiteModel) -> None:
    """The delegate takes [8, 32] for a batch of 8, and silently adds only its first row to [1, 8, 32].

    TensorFlow's converter makes such pairs by dropping reshapes, so they are put back here, after it.
    """
    for graph in lite.model.subgraphs:
        editor = GraphEditor(lite, graph)
        for operator in editor.take_operators():
            for position, index in enumerate(operator.inputs if lite.kind(operator) in _BROADCASTING else ()):
                tensor, shape = graph.tensors[index], editor.shape(index)
                missing = len(editor.shape(operator.outputs[0])) - len(shape)
                if missing <= 0 or not shape:
                    continue
                if not lite.is_constant(tensor):
                    operator.inputs[position] = editor.reshape(index, [*[1] * missing, *shape])
                elif len(shape) > 1 and lite.kind(operator) != Operator.BATCH_MATMUL:
                    operator.inputs[position] = editor.tensor([*[1] * missing, *shape], tensor.type, tensor.buffer)
            graph.operators.append(operator)
