"""Let a decoder's step read only the filled part of its cache on a CPU.

before   BATCH_MATMUL(x, DYNAMIC_UPDATE_SLICE(cache, new))
after    runtime_bmm(x, DYNAMIC_UPDATE_SLICE(cache, new))

runtime_bmm transposes its second operand, so a cache of values is stored transposed. A chunk keeps a plain matmul:
results whose sizes vary never share their memory, so each layer would keep its own scores.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from ai_edge_litert import schema_py_generated as schema

from .builder import GraphEditor
from .flatbuffer import LiteModel
from .graph import LiteOp, Operator, Type, record, swap_last_two
from .runtime_bmm import ROUNDING, RuntimeBmm

_RANK, _LENGTH_AXIS = 4, 2  # a cache is [batch, heads, length, head size]
_SHORTEST_CACHE = 4 * ROUNDING  # a shorter one is read sooner than it is cut


@dataclass(frozen=True)
class _CacheUse:
    """What one signature does with one cache."""

    name: str
    write: LiteOp
    matmuls: list[LiteOp]


def attend_to_filled_part(lite: LiteModel, caches: Mapping[str, str], cache_length: int) -> list[str]:
    """Rewrite the attention over these caches, which are given as each input's name with its output's.

    Returns the caches whose last two axes are now swapped.
    """
    if cache_length < _SHORTEST_CACHE:
        return []
    graphs = [lite.subgraphs[signature.subgraphIndex] for signature in lite.model.signatureDefs]
    editors = [GraphEditor(lite, graph, "filled") for graph in graphs]
    found = [_find_uses(editor, caches, cache_length) for editor in editors]
    holds_keys: dict[str, bool] = {}  # of each cache that every signature uses in one way
    for name in caches:
        uses = [own[name] for own in found if name in own]
        ways = {bool(matmul.builtinOptions.adjY) for use in uses if use for matmul in use.matmuls}
        if all(uses) and len(ways) == 1:
            holds_keys[name] = ways.pop()
    transposed = [name for name, is_keys in holds_keys.items() if not is_keys]
    bmm = RuntimeBmm(lite, cache_length)
    for editor, own in zip(editors, found, strict=True):
        chosen = [use for use in own.values() if use and use.name in holds_keys]
        _AttentionRewriter(editor, bmm, transposed).rewrite(chosen)
    return transposed


def _find_uses(editor: GraphEditor, caches: Mapping[str, str], cache_length: int) -> dict[str, _CacheUse | None]:
    """Match each cache that a signature writes once, returns, and else only multiplies by. Others get None."""
    graph, consumers = editor.graph, editor.graph.consumers()
    names = {index: (graph.tensors[index].name or b"").decode() for index in (*graph.inputs, *graph.outputs)}

    def is_attention(matmul: LiteOp, cache: int) -> bool:
        if matmul.kind != Operator.BATCH_MATMUL or matmul.inputs.index(cache) != 1 or matmul.builtinOptions.adjX:
            return False
        left = matmul.inputs[0]
        return editor.shape(left)[:-2] == editor.shape(cache)[:-2] and not editor.is_constant(left)

    def use_of(cache: int) -> _CacheUse | None:
        name, shape, readers = names[cache], editor.shape(cache), consumers[cache]
        if len(readers) != 1 or readers[0].kind != Operator.DYNAMIC_UPDATE_SLICE or readers[0].inputs[0] != cache:
            return None
        write = readers[0]
        (_, new, start), [written] = write.inputs, write.outputs
        differing = [axis for axis, size in enumerate(editor.shape(new)) if size != shape[axis]]
        is_usual = len(shape) == _RANK and differing == [_LENGTH_AXIS] and shape[_LENGTH_AXIS] == cache_length
        has_types = (editor.type(cache), editor.type(start)) == (Type.FLOAT32, Type.INT32)
        if not (is_usual and has_types) or editor.is_constant(new) or names.get(written) != caches[name]:
            return None
        is_read = all(is_attention(matmul, written) for matmul in consumers[written])
        return _CacheUse(name, write, consumers[written]) if is_read else None

    return {names[index]: use_of(index) for index in graph.inputs if names[index] in caches}


class _AttentionRewriter:
    def __init__(self, editor: GraphEditor, bmm: RuntimeBmm, transposed: Collection[str]) -> None:
        self.editor, self.bmm, self.transposed = editor, bmm, transposed
        self._made: dict[Hashable, int] = {}

    def rewrite(self, uses: Sequence[_CacheUse]) -> None:
        by_operator = {id(operator): use for use in uses for operator in (use.write, *use.matmuls)}
        for operator in self.editor.take_operators():
            use = by_operator.get(id(operator))
            if use and operator is not use.write:
                self._multiply(use, operator)
            elif use and use.name in self.transposed:
                self._write_transposed(operator)
            else:
                self.editor.keep(operator)

    def _write_transposed(self, write: LiteOp) -> None:
        editor, (cache, new, start), [written] = self.editor, write.inputs, write.outputs
        for tensor in (editor.graph.tensors[cache], editor.graph.tensors[written]):
            tensor.shape, tensor.shapeSignature = swap_last_two(tensor.dims), None
        editor.op(Operator.DYNAMIC_UPDATE_SLICE, [cache, self._transpose(new), self._on_last_axis(start)], written)

    def _multiply(self, use: _CacheUse, matmul: LiteOp) -> None:
        editor, (_, new, start), [result] = self.editor, use.write.inputs, matmul.outputs
        if editor.shape(new)[_LENGTH_AXIS] > 1:
            editor.op(Operator.BATCH_MATMUL, matmul.inputs, result, record(schema.BatchMatMulOptionsT, adjY=True))
            return
        parameters = self._once(("parameters", start), lambda: self.bmm.parameters(editor, self._position(start)))
        self.bmm.multiply(editor, [*matmul.inputs, parameters], result, use.name in self.transposed)

    def _once(self, key: Hashable, make: Callable[[], int]) -> int:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _transpose(self, index: int) -> int:
        editor, shape = self.editor, swap_last_two(self.editor.shape(index))
        if shape[-1] == 1:
            return editor.reshape(index, shape)
        return editor.op(Operator.TRANSPOSE, [index, editor.constant([0, 1, 3, 2])], editor.tensor(shape))

    def _position(self, start: int) -> int:
        """int32[1]: where the new entries go, from the operand of an update."""
        return self._once(("position", start), lambda: self.editor.slice(start, [_LENGTH_AXIS], [1]))

    def _on_last_axis(self, start: int) -> int:
        """The operand of an update at that position, along the last axis."""
        editor, position = self.editor, self._position(start)
        return self._once(("last axis", start), lambda: editor.join(editor.constant([0] * (_RANK - 1)), position))
