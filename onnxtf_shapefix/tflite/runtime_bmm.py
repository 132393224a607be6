"""LiteRT's composite operator `odml.runtime_bmm`: a matmul with a cache of which only the first part is filled.

The GPU accelerator has a kernel for it. A CPU runs its decomposition, which here cuts the filled part out first.
That gives what a cache with zeros past that part would.

The accelerator takes such a file only if it is told that it will get every operator, as LiteRT-LM does. A branch for
each length would not do: it passes over a decomposition, but not over the subgraphs that it calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from .builder import GraphEditor, editors
from .flatbuffer import LiteModel
from .graph import Operator, Subgraph, Type, record

_NAME = "odml.runtime_bmm"
_RANK = 4
_PARAMETERS = [1, 1, 1, 7]  # the shape of its third operand, which starts with the position, the end and a GPU's bound
# The part that is cut out is a multiple of this, since LiteRT plans its memory again whenever a size changes.
ROUNDING = 32


@dataclass(frozen=True)
class _CacheProduct:
    """left @ transpose(right)."""

    left: tuple[int, ...]
    right: tuple[int, ...]
    sums_over_cache: bool  # it mixes values. If not, it scores keys


class RuntimeBmm:
    """Appends the composites of one file. All those with the same shapes share their decomposition."""

    def __init__(self, lite: LiteModel, cache_length: int) -> None:
        self.lite, self.cache_length = lite, cache_length
        self._decompositions: dict[_CacheProduct, int] = {}

    def parameters(self, editor: GraphEditor, position: int) -> int:
        """The third operand, for a step at an int32[1] `position`.

        A GPU's bound is the whole cache, since it would leave the scores past a lower one unwritten.
        """
        end = editor.elementwise(Operator.ADD, position, editor.constant(1))
        rest = editor.constant([self.cache_length, *[0] * (_PARAMETERS[-1] - 3)])
        return editor.reshape(editor.join(position, end, rest), _PARAMETERS)

    def multiply(self, editor: GraphEditor, operands: Sequence[int], result: int, sums_over_cache: bool) -> int:
        """Append left @ transpose(right). The operands are those two, and the parameters."""
        product = _CacheProduct(tuple(editor.shape(operands[0])), tuple(editor.shape(operands[1])), sums_over_cache)
        if product not in self._decompositions:
            self._decompositions[product] = len(self.lite.model.subgraphs)
            self.lite.model.subgraphs.append(self._decomposition(product))
        editor.op(Operator.STABLEHLO_COMPOSITE, operands, result)
        composite = editor.graph.operators[-1]
        composite.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
        composite.builtinOptions2 = record(
            schema.StableHLOCompositeOptionsT,
            name=_NAME,
            decompositionSubgraphIndex=self._decompositions[product],
            compositeAttributes=list(flexbuffers.Dumps({"is_global": True, "is_src": sums_over_cache})),
        )
        return result

    def _decomposition(self, product: _CacheProduct) -> Subgraph:
        graph = record(Subgraph, tensors=[], operators=[], name=_NAME.encode())
        editor = GraphEditor(self.lite, graph, "filled")
        left, right = editor.tensor(product.left), editor.tensor(product.right)
        result, parameters = (
            editor.tensor([*product.left[:-1], product.right[-2]]),
            editor.tensor(_PARAMETERS, Type.INT32),
        )
        graph.inputs, graph.outputs = [left, right, parameters], [result]
        length, options = self._rounded_end(editor, parameters), record(schema.BatchMatMulOptionsT, adjY=True)
        if product.sums_over_cache:
            operands = [_cut(editor, index, _RANK - 1, length) for index in (left, right)]
            editor.op(Operator.BATCH_MATMUL, operands, result, options)
            return graph
        scores = editor.tensor([*product.left[:-1], -1])
        editor.op(Operator.BATCH_MATMUL, [left, _cut(editor, right, _RANK - 2, length)], scores, options)
        missing = editor.elementwise(Operator.SUB, editor.constant([self.cache_length]), length)
        paddings = editor.reshape(editor.join(editor.constant([0] * (2 * _RANK - 1)), missing), [_RANK, 2])
        editor.op(Operator.PAD, [scores, paddings], result)
        return graph

    def _rounded_end(self, editor: GraphEditor, parameters: int) -> int:
        length = editor.reshape(editor.slice(parameters, [0, 0, 0, 1], [1] * _RANK), [1])
        steps = (Operator.ADD, ROUNDING - 1), (Operator.FLOOR_DIV, ROUNDING), (Operator.MUL, ROUNDING)
        for kind, number in (*steps, (Operator.MINIMUM, self.cache_length)):
            length = editor.elementwise(kind, length, editor.constant(number))
        return length


def _cut(editor: GraphEditor, index: int, axis: int, length: int) -> int:
    """The first `length` places along an axis, which is an int32[1]."""
    shape = editor.shape(index)
    before, after = ([editor.constant(dims)] if dims else [] for dims in (shape[:axis], shape[axis + 1 :]))
    operands = [index, editor.constant([0] * _RANK), editor.join(*before, length, *after)]
    shape[axis] = -1
    return editor.op(Operator.SLICE, operands, editor.tensor(shape))


def replace_composites(lite: LiteModel) -> bool:
    """Put a plain matmul in the place of each composite, and say whether there was one."""
    others = [graph for graph in lite.subgraphs if graph.name != _NAME.encode()]  # the decompositions come last
    if len(others) == len(lite.subgraphs):
        return False
    lite.model.subgraphs = others
    for operator in (operator for graph in lite.subgraphs for operator in graph.operators):
        if operator.kind == Operator.STABLEHLO_COMPOSITE:
            lite.set_kind(operator, Operator.BATCH_MATMUL)
            operator.set_options(record(schema.BatchMatMulOptionsT, adjY=True))
            operator.inputs, operator.builtinOptions2Type, operator.builtinOptions2 = operator.inputs[:2], 0, None
    for editor in editors(lite):
        editor.drop_unused_operators()
    return True
