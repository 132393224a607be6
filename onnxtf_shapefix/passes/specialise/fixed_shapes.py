"""Give a model fixed shapes, and an interface that every static runtime can hold.

before   ids int64[batch, seq], keep bool[batch, seq] -> Shape -> ... -> Reshape
after    ids int64[1, 32], keep int32[1, 32] -> Cast;  every size is a constant
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analysis, analyse
from ...analysis.shapes.facts import Constraint
from ...errors import ConversionError
from ...ir.builder import Builder
from ...ir.model import Model, all_nodes, describe, onnx_type
from ...ir.rewrite import redirect
from ..shape_fix import fix_model
from .attention import share_keys_between_heads
from .gelu import fuse_gelu
from .identity_elimination import eliminate_identities

ADVICE = "Use --to tflite or --to tfjs, which keep dynamic shapes."


def refusal(reason: str) -> ConversionError:
    return ConversionError(f"this model cannot be given fixed shapes: {reason}. {ADVICE}")


def resolved(analysis: Analysis, name: str, dependent: Mapping[str, ex.Dim]) -> list[ex.Dim]:
    """An input's shape in the free dims alone."""
    return [ex.substitute(dim, dependent) for dim in analysis.dims.shapes[name]]


def rules_in_free_dims(rules: Sequence[Constraint], dependent: dict[str, ex.Dim]) -> list[Constraint]:
    excesses = [(ex.substitute(rule.excess, dependent), rule.equality) for rule in rules]
    return list(dict.fromkeys(Constraint(e, equality) for e, equality in excesses if isinstance(e, ex.Expr)))


def declare_inputs(model: Model, shapes: Mapping[str, Sequence[ex.Dim]]) -> None:
    for tensor in model.graph.inputs:
        tensor.shape = [dim if isinstance(dim, int) else str(dim) for dim in shapes[tensor.name]]


def drop_unread_inputs(model: Model, but: Sequence[str] = ()) -> None:
    graph = model.graph
    read = {tensor.name for node in all_nodes(graph) for tensor in node.inputs} | {t.name for t in graph.outputs}
    graph.inputs = [tensor for tensor in graph.inputs if tensor.name in read or tensor.name in but]


def freeze(model: Model) -> None:
    """Fold every size of a model whose inputs have been declared with fixed shapes, in place."""
    fix_model(model, unroll_loops=True)
    analysis = analyse(model)
    if analysis.contradictions:
        raise refusal(f"at these sizes no input can get through {analysis.contradictions[0]}")
    for node in model.graph.nodes:
        for tensor in node.outputs:
            shape = analysis.info(tensor).static_shape
            if tensor.name and shape is not None and None in shape and node.op not in ("If", "Loop"):
                raise refusal(f"the size of the result of {describe(node)} depends on the data")
    share_keys_between_heads(analysis)
    eliminate_identities(analysis)
    fuse_gelu(analysis)
    _carry_booleans_as_integers(analysis)


def _carry_booleans_as_integers(analysis: Analysis) -> None:
    """Make boolean inputs and outputs int32, as LiteRT.js has no boolean tensor."""
    model = analysis.model
    graph, before, after = model.graph, Builder(model, "interface"), Builder(model, "interface")
    for position, tensor in enumerate(graph.outputs):
        if tensor.dtype == np.bool_ and tensor.inputs:
            name, tensor.name = tensor.name, model.tensor_names.claim(tensor.name)
            result = graph.outputs[position] = after.op("Cast", tensor, to=onnx_type(np.int32))
            result.name, result.dtype, result.shape = name, np.dtype(np.int32), tensor.shape
    graph.nodes = [*graph.nodes, *after.nodes]
    flags = [tensor for tensor in graph.inputs if tensor.dtype == np.bool_]
    redirect(model, {tensor.name: before.op("Cast", tensor, to=onnx_type(bool)) for tensor in flags})
    for tensor in flags:
        tensor.dtype = np.dtype(np.int32)
    graph.nodes = [*before.nodes, *graph.nodes]
