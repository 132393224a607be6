"""Give each output a buffer of its own, which an operator fills."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

import onnx_graphsurgeon as gs

from .builder import GraphEditor
from .flatbuffer import LiteModel
from .graph import Operator, Type
from .xnnpack import DELEGATED


def copy_static_outputs(lite: LiteModel) -> None:
    """Copy each output that is an input, a constant or an earlier output."""
    editor = GraphEditor(lite, main := lite.main)
    for position, index in enumerate(main.outputs):
        if index in (*main.inputs, *main.outputs[:position]) or editor.is_constant(index):
            main.outputs[position] = editor.copy(index)


def copy_inputs(lite: LiteModel, positions: Collection[int]) -> None:
    """Copy these inputs before all else, so that an output may then overwrite them."""
    editor = GraphEditor(lite, main := lite.main)
    operators = editor.take_operators()
    copies = {main.inputs[position]: editor.copy(main.inputs[position]) for position in positions}
    for operator in operators:
        operator.inputs = [copies.get(index, index) for index in operator.inputs]
        editor.keep(operator)


def copy_dynamic_outputs(lite: LiteModel, declared: Sequence[gs.Tensor]) -> None:
    """End each output in a Cast, which is sized before it runs, unless its producer writes in place.

    A Reshape or a Slice of run-time size swaps its output's memory for its own. CompiledModel's caller is then left
    with a buffer of zeros, and no error. The Interpreter fails to read such an output once it has shrunk to nothing.
    """
    editor = GraphEditor(lite, main := lite.main)
    is_dynamic = any(-1 in tensor.dims for tensor in main.tensors)
    producers = main.producers()
    for position, tensor in enumerate(declared):
        index = main.outputs[position]
        is_shared = index in main.inputs or index in main.outputs[:position]
        # Integers may be sizes, which are computed early, and in memory of their own.
        in_place = editor.type(index) == Type.FLOAT32 and index in producers and producers[index].kind in DELEGATED
        if is_shared or _may_become_empty(tensor) or (is_dynamic and not in_place):
            kind = Operator.BITCAST if editor.type(index) == Type.UINT64 else Operator.CAST
            main.outputs[position] = editor.copy(index, kind)


def _may_become_empty(output: gs.Tensor) -> bool:
    """False for a dim of an input, or a sum of such dims, which is empty only if the input is."""
    return not all(dim and re.fullmatch(r"\w+( \+ \w+)*", str(dim)) for dim in output.shape or ())
