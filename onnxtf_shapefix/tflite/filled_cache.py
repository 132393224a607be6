"""Let a decoder's attention read only the filled part of its cache on a CPU.

    before   BATCH_MATMUL(x, DYNAMIC_UPDATE_SLICE(cache, new))
    after    runtime_bmm(x, DYNAMIC_UPDATE_SLICE(cache, new))

Where the caller writes the new entries in, the update would only copy the whole cache. So it is left out:

    keys     DYNAMIC_UPDATE_SLICE(runtime_bmm(x, cache), BATCH_MATMUL(x, new))
    values   runtime_bmm(x at the earlier places, cache) + BATCH_MATMUL(x at the new places, new)

runtime_bmm transposes its second operand, so a cache of values is stored transposed. A signature that is not worth
cutting gets the same forms with a plain matmul.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..ir.decoder import Cut
from .builder import GraphEditor
from .flatbuffer import LiteModel
from .graph import LiteOp, Operator, Type, record
from .runtime_bmm import ROUNDING, RuntimeBmm

_RANK, _LENGTH_AXIS = 4, 2  # a cache is [batch, heads, length, head size]
_SHORTEST_CACHE = 4 * ROUNDING  # a shorter one is read sooner than it is cut
_MOST_SCORE_BYTES = 48 << 20


@dataclass(frozen=True)
class _CacheUse:
    """What one signature does with one cache."""

    name: str
    write: LiteOp
    matmuls: list[LiteOp]
    is_returned: bool  # the written cache is an output


def attend_to_filled_part(
    lite: LiteModel, caches: Mapping[str, str], written_by_caller: Collection[str], cache_length: int
) -> tuple[list[str], list[Cut]]:
    """Rewrite the attention over these caches, which are given as each input's name with its output's.

    The output of a cache in `written_by_caller` holds only the new entries, and keeps its layout.
    Returns the caches whose last two axes are now swapped, and the cuts.
    """
    if cache_length < _SHORTEST_CACHE:
        return [], []
    graphs = [lite.subgraphs[signature.subgraphIndex] for signature in lite.model.signatureDefs]
    editors = [GraphEditor(lite, graph, "filled") for graph in graphs]
    returned = {name: None if name in written_by_caller else output for name, output in caches.items()}
    found = [_find_uses(editor, returned, cache_length) for editor in editors]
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
        _AttentionRewriter(editor, bmm, transposed, _is_worth_cutting(editor, chosen)).rewrite(chosen)
    return transposed, bmm.cuts


def _is_worth_cutting(editor: GraphEditor, uses: Sequence[_CacheUse]) -> bool:
    """A step always is. A chunk may cost too much memory, as results whose sizes vary never share theirs.

    Each layer keeps its scores. LiteRT-LM, which takes whole caches back, inlines decompositions and keeps more.
    """
    if all(editor.shape(use.write.inputs[1])[_LENGTH_AXIS] == 1 for use in uses):
        return True
    kept = sum(4 * editor.graph.tensors[matmul.outputs[0]].size for use in uses for matmul in use.matmuls)
    return kept <= _MOST_SCORE_BYTES and not any(use.is_returned for use in uses)


def _find_uses(
    editor: GraphEditor, returned: Mapping[str, str | None], cache_length: int
) -> dict[str, _CacheUse | None]:
    """Match each cache that a signature writes once, and then only multiplies by or returns. Others get None."""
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
        if not (is_usual and has_types) or editor.is_constant(new) or names.get(written) != returned[name]:
            return None
        is_read = all(is_attention(matmul, written) for matmul in consumers[written])
        return _CacheUse(name, write, consumers[written], written in graph.outputs) if is_read else None

    return {names[index]: use_of(index) for index in graph.inputs if names[index] in returned}


class _AttentionRewriter:
    def __init__(self, editor: GraphEditor, bmm: RuntimeBmm, transposed: Collection[str], is_cut: bool) -> None:
        self.editor, self.bmm, self.transposed, self.is_cut = editor, bmm, transposed, is_cut
        self._made: dict[Hashable, int] = {}

    def rewrite(self, uses: Sequence[_CacheUse]) -> None:
        by_operator = {id(operator): use for use in uses for operator in (use.write, *use.matmuls)}
        for operator in self.editor.take_operators():
            if (use := by_operator.get(id(operator))) is None:
                self.editor.keep(operator)
            elif operator is use.write:
                self._write(use)
            else:
                self._multiply(use, operator)

    def _write(self, use: _CacheUse) -> None:
        editor, (cache, new, start), [written] = self.editor, use.write.inputs, use.write.outputs
        if use.name in self.transposed:
            for tensor in (editor.graph.tensors[cache], editor.graph.tensors[written]):
                tensor.shape, tensor.shapeSignature = _swapped(tensor.dims), None
        if use.is_returned and use.name in self.transposed:
            editor.op(Operator.DYNAMIC_UPDATE_SLICE, [cache, self._transpose(new), self._on_last_axis(start)], written)
        elif use.is_returned:
            editor.keep(use.write)

    def _multiply(self, use: _CacheUse, matmul: LiteOp) -> None:
        editor, (cache, new, start) = self.editor, use.write.inputs
        (left, written), [result] = matmul.inputs, matmul.outputs
        tokens = editor.shape(new)[_LENGTH_AXIS]
        for_new_tokens = [*editor.shape(left)[:-1], tokens]
        if use.is_returned:
            self._with_cache(use, left, written, result)
        elif use.name in self.transposed:
            earlier = editor.elementwise(Operator.MUL, left, self._is_earlier(start, editor.shape(left)[-1]))
            old = self._with_cache(use, earlier, cache, editor.like(result))
            along = record(schema.GatherOptionsT, axis=_RANK - 1)
            own = editor.op(Operator.GATHER, [left, self._places(start, tokens)], editor.tensor(for_new_tokens), along)
            fresh = editor.op(Operator.BATCH_MATMUL, [own, new], editor.like(result), matmul.builtinOptions)
            editor.op(Operator.ADD, [old, fresh], result)
        else:
            old = self._with_cache(use, left, cache, editor.like(result))
            fresh = editor.op(Operator.BATCH_MATMUL, [left, new], editor.tensor(for_new_tokens), matmul.builtinOptions)
            editor.op(Operator.DYNAMIC_UPDATE_SLICE, [old, fresh, self._on_last_axis(start)], result)

    def _with_cache(self, use: _CacheUse, left: int, cache: int, result: int) -> int:
        """Append left @ transpose(cache)."""
        editor, (_, new, start) = self.editor, use.write.inputs
        if not self.is_cut:
            return editor.op(
                Operator.BATCH_MATMUL, [left, cache], result, record(schema.BatchMatMulOptionsT, adjY=True)
            )
        tokens, position = editor.shape(new)[_LENGTH_AXIS], self._position(start)
        parameters = self._once(("parameters", start, tokens), lambda: self.bmm.parameters(editor, position, tokens))
        return self.bmm.multiply(editor, [left, cache, parameters], result, use.name in self.transposed)

    def _once(self, key: Hashable, make: Callable[[], int]) -> int:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _transpose(self, index: int) -> int:
        editor, shape = self.editor, _swapped(self.editor.shape(index))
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

    def _places(self, start: int, count: int) -> int:
        """int32[count], which counts on from the position."""
        return self._once(
            ("places", start, count), lambda: self.editor.reshape(self._shifted(start, np.arange(count)), [count])
        )

    def _is_earlier(self, start: int, length: int) -> int:
        """float32[1, 1, 1, length]: 1 before the position, and 0 from there on."""

        def make() -> int:
            editor, distances = self.editor, self._shifted(start, -np.arange(length))
            flags = editor.op(Operator.GREATER, [distances, editor.constant(0)], editor.tensor([1, length], Type.BOOL))
            return editor.reshape(editor.op(Operator.CAST, [flags], editor.tensor([1, length])), [1, 1, 1, length])

        return self._once(("is earlier", start), make)

    def _shifted(self, start: int, offsets: np.ndarray) -> int:
        """int32[1, n]: the position plus each offset, in a form that the GPU accelerator reads rightly."""
        editor = self.editor
        operands = [editor.reshape(self._position(start), [1, 1]), editor.constant(offsets[None])]
        return editor.op(Operator.ADD, operands, editor.tensor([1, len(offsets)], Type.INT32))


def _swapped(dims: Sequence[int]) -> list[int]:
    return [*dims[:-2], dims[-1], dims[-2]]
