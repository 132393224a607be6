"""LiteRT's composite operator `odml.runtime_bmm`: a matmul with a cache of which only the first part is filled.

The GPU accelerator, which takes no branch, has a kernel for it. A CPU runs its decomposition, which here is a tree of
IFs with a matmul of fixed shapes for each bucket. That gives what a cache with zeros past the bucket would.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from .builder import GraphEditor
from .flatbuffer import LiteModel
from .graph import Operator, Subgraph, Type, record

_NAME = "odml.runtime_bmm"
_RANK = 4
_PARAMETERS = [1, 1, 1, 7]  # the shape of its third operand, which starts with the position, the end and a GPU's bound


@dataclass(frozen=True)
class _Product:
    """left @ transpose(right)."""

    left: tuple[int, ...]
    right: tuple[int, ...]
    sums_over_cache: bool  # it mixes values. If not, it scores keys

    @property
    def result(self) -> list[int]:
        return [*self.left[:-1], self.right[-2]]


class RuntimeBmm:
    """Appends the composites of one file. All those with the same shapes share their decomposition."""

    def __init__(self, lite: LiteModel, buckets: Sequence[int], cache_length: int) -> None:
        self.lite, self.lengths = lite, [*buckets, cache_length]
        self._decompositions: dict[_Product, int] = {}

    def parameters(self, editor: GraphEditor, position: int, tokens: int) -> int:
        """The third operand, for this many new tokens at an int32[1] `position`.

        A GPU's bound is the whole cache, since it would leave the scores past a lower one unwritten.
        """
        end = editor.elementwise(Operator.ADD, position, editor.constant(tokens))
        rest = editor.constant([self.lengths[-1], *[0] * (_PARAMETERS[-1] - 3)])
        return editor.reshape(editor.join(position, end, rest), _PARAMETERS)

    def multiply(self, editor: GraphEditor, operands: Sequence[int], result: int, sums_over_cache: bool) -> int:
        """Append left @ transpose(right). The operands are those two, and the parameters."""
        product = _Product(tuple(editor.shape(operands[0])), tuple(editor.shape(operands[1])), sums_over_cache)
        if product not in self._decompositions:
            self._decompositions[product] = self._subgraph(product, self.lengths)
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

    def _subgraph(self, product: _Product, lengths: Sequence[int]) -> int:
        """Add a subgraph that multiplies at the shortest of these lengths that holds the filled part."""
        graph = record(Subgraph, tensors=[], operators=[], name=f"{_NAME} up to {lengths[-1]}".encode())
        index, editor = len(self.lite.model.subgraphs), GraphEditor(self.lite, graph, "buckets")
        self.lite.model.subgraphs.append(graph)
        graph.inputs = [*map(editor.tensor, (product.left, product.right)), editor.tensor(_PARAMETERS, Type.INT32)]
        graph.outputs = [editor.tensor(product.result)]
        if len(lengths) == 1:
            _multiply_bucket(editor, product, lengths[0])
            return index
        shorter, longer = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
        end = editor.slice(graph.inputs[2], [0, 0, 0, 1], [1] * _RANK)
        fits = editor.tensor([1] * _RANK, Type.BOOL)
        editor.op(Operator.LESS_EQUAL, [end, editor.constant(shorter[-1])], fits)
        branches = record(
            schema.IfOptionsT,
            thenSubgraphIndex=self._subgraph(product, shorter),
            elseSubgraphIndex=self._subgraph(product, longer),
        )
        editor.op(Operator.IF, [fits, *graph.inputs], graph.outputs[0], branches)
        return index


def _multiply_bucket(editor: GraphEditor, product: _Product, length: int) -> None:
    (left, right, _), [result] = editor.graph.inputs, editor.graph.outputs
    options = record(schema.BatchMatMulOptionsT, adjY=True)

    def cut(index: int, axis: int) -> int:
        shape = editor.shape(index)
        shape[axis] = length
        return editor.slice(index, [0] * _RANK, shape)

    if product.sums_over_cache:
        editor.op(Operator.BATCH_MATMUL, [cut(left, -1), cut(right, -1)], result, options)
    elif missing := product.result[-1] - length:
        scores = editor.tensor([*product.result[:-1], length])
        editor.op(Operator.BATCH_MATMUL, [left, cut(right, -2)], scores, options)
        editor.op(Operator.PAD, [scores, editor.constant([*[[0, 0]] * (_RANK - 1), [0, missing]])], result)
    else:
        editor.op(Operator.BATCH_MATMUL, [left, right], result, options)
