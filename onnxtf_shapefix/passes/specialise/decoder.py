"""A decoder over a cache of fixed size: signatures that read a chunk of the prompt, and one that takes a step.

    before   Concat(past [1, 2, past, 8], new) -> keys [1, 2, past + fresh, 8] -> scores + mask -> Softmax
    after    WriteSlice(past [1, 2, C, 8], new, at position) -> keys [1, 2, C, 8] -> + table + own mask -> Softmax

Every axis of `past` or `past + fresh` places gets C of them, of which the first are real. Our own mask gives the rest
a weight of 0 in each softmax. It is causal, so a chunk computes what single steps would, and may end in padding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.rules.fixed_cache import OWN_DOMAIN
from ...ir.decoder import DecoderSpec
from ...ir.model import Builder, Model, describe, detach, subgraphs
from ...ir.operators import Trait, has
from ...onnx_io.exporter import clone
from .fixed_shapes import declare_inputs, drop_unread_inputs, freeze, refusal
from .step import FRESH, PAST, TOTAL, Step, operands
from .tables import SIZE_OPERANDS, Opener, Table, Tabulator, Varies

# On a CPU, each signature keeps a packed copy of the weights, and a longer chunk is no faster for each token.
DEFAULT_CHUNKS = (32,)
DEFAULT_CACHE_LENGTH = 1024
_HIDDEN = -1e9


class Decoder:
    def __init__(
        self, model: Model, plan: DecoderSpec, chunks: Sequence[int], cache_length: int | None, open_model: Opener
    ) -> None:
        wanted = cache_length or DEFAULT_CACHE_LENGTH
        self.step = step = Step(model, plan, wanted)
        tabulator = Tabulator(step, open_model)
        self.cache_length = tabulator.longest_text(wanted)
        self.tables = tabulator.tables(self.cache_length)
        self.positions = step.model.tensor_names.claim("input_pos")
        usable = [n for n in sorted(set(chunks or DEFAULT_CHUNKS)) if n > 1 and step.takes_chunks]
        self.chunks = {f"prefill_{n}": n for n in usable if n < self.cache_length and step.allows(0, n)}
        self.notes = []
        if cache_length and self.cache_length < cache_length:
            self.notes.append(f"the cache holds {self.cache_length} tokens, which is all that the model takes")
        if not step.takes_chunks:
            self.notes.append("the model takes one token at a time, so it reads a prompt by single steps")
        elif dropped := [n for n in usable if chunks and n not in self.chunks.values()]:
            self.notes.append(f"there is no prefill signature of {dropped[0]} tokens, as it would fill the cache")

    def signatures(self) -> Iterator[tuple[str, Model]]:
        yield "decode", _Signature(self, 1).build(with_logits=True)
        for key, chunk in self.chunks.items():
            yield key, _Signature(self, chunk).build(with_logits=False)
        if self.step.start:
            yield "start", self.step.start


class _Signature:
    """Edits a clone of the step, whose tensors have the names that the step's analysis knows."""

    def __init__(self, decoder: Decoder, chunk: int) -> None:
        self.decoder, self.step, self.chunk, self.length = decoder, decoder.step, chunk, decoder.cache_length
        self.model = clone(self.step.model)
        self.builder = Builder(self.model, "fixed_cache")
        self.op = self.builder.op
        self.positions = gs.Variable(self.model.tensor_names.claim(decoder.positions), np.dtype(np.int32), [chunk])
        self._made: dict[Any, gs.Tensor] = {}

    def build(self, with_logits: bool) -> Model:
        step, graph = self.step, self.model.graph
        kept = [step.plan.logits] * with_logits + list(step.caches.values())
        graph.outputs = [tensor for tensor in graph.outputs if tensor.name in kept]
        graph.cleanup()
        for node in list(graph.nodes):
            if node.outputs[0].name in step.data:
                self._rewrite(node)
            elif node.outputs[0].name not in step.positional:
                self.builder.nodes.append(node)
            else:
                node.inputs.clear()
        graph.nodes = self.builder.nodes
        declare_inputs(self.model, step.shapes_at({str(PAST): self.length, str(FRESH): self.chunk}))
        graph.inputs = [*graph.inputs, self.positions]
        graph.cleanup()
        freeze(self.model)
        drop_unread_inputs(self.model)
        return self.model

    def _rewrite(self, node: gs.Node) -> None:
        step, result = self.step, node.outputs[0]
        if subgraphs(node) and any(t.name in step.positional or step.growing_axes(t) for t in operands(node)):
            raise refusal(f"{describe(node)} branches or loops on the length of the text")
        growing = step.growing_axes(node.inputs[0]) if node.inputs else []
        if node.op == "Concat" and [node.attrs["axis"] % len(step.shape(result))] == growing:
            if step.shape(node.inputs[0])[growing[0]] == PAST:
                return self._write(node, growing[0])
        if growing and not step.growing_axes(result) and not has(node, Trait.CONTRACTS) and node.op != "ReduceMax":
            raise refusal(f"{describe(node)} reads the whole cache, and is no part of an attention")
        for index, tensor in enumerate(node.inputs):
            if tensor.name in step.positional:
                is_size = index in SIZE_OPERANDS.get(node.op, ())
                node.inputs[index] = self._sizes(node, tensor) if is_size else self._looked_up(node, tensor.name)
        if node.op == "Softmax" and growing:
            node.inputs[0] = self.op("Add", node.inputs[0], self._own_mask(node))
        self.builder.nodes.append(node)
        return None

    def _size(self, dim: ex.Dim) -> int:
        past = self.length if dim == PAST else self.length - self.chunk
        size = ex.substitute(dim, {str(PAST): past, str(FRESH): self.chunk})
        assert isinstance(size, int)
        return size

    def _sizes(self, node: gs.Node, tensor: gs.Tensor) -> gs.Tensor:
        info = self.step.analysis.info(tensor)
        dims = [ex.substitute(dim, self.step.dependent) for dim in info.elements() or []]
        is_start = node.op == "Slice" and tensor is node.inputs[1]
        if not info.is_computable or (is_start and any(str(PAST) in ex.symbols(dim) for dim in dims)):
            raise refusal(f"{describe(node)} cuts at a place that moves with the text")
        return self.model.constant([self._size(dim) for dim in dims], info.dtype)

    def _own(self, op: str, *operands: Any, out: gs.Variable | None = None) -> gs.Variable:
        result = self.op(op, *operands, out=out)
        self.builder.nodes[-1].domain = OWN_DOMAIN
        return result

    def _write(self, node: gs.Node, axis: int) -> None:
        (cache, *parts), result = node.inputs, node.outputs[0]
        rank = len(self.step.shape(result))
        if self._size(self.step.shape(result)[axis]) != self.length:
            raise refusal(f"{describe(node)} appends more to the cache than the new tokens")
        if (axis, rank) not in self._made:
            before, after = ([np.zeros(count, np.int32)] * (count > 0) for count in (axis, rank - axis - 1))
            self._made[axis, rank] = self.op("Concat", *before, self._position(0), *after, axis=0)
        detach(node)
        block = parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)
        self._own("WriteSlice", cache, block, self._made[axis, rank], out=result)

    def _position(self, index: int) -> gs.Tensor:
        return self.positions if self.chunk == 1 else self.op("Slice", self.positions, [index], [index + 1])

    def _ahead(self, positions: gs.Tensor, keys: np.ndarray) -> gs.Tensor:
        """[positions, keys]: how far each key lies after each position."""
        return self.op("Sub", keys.astype(np.int32)[None], self.op("Reshape", positions, [-1, 1]))

    def _own_mask(self, node: gs.Node) -> gs.Tensor:
        shape, dtype = self.step.shape(node.inputs[0]), self.step.analysis.info(node.inputs[0]).dtype
        rank, sizes = len(shape), [self._size(dim) for dim in shape]
        rows = [axis for axis, dim in enumerate(shape[:-1]) if str(FRESH) in ex.symbols(dim)]
        is_usual = node.attrs.get("axis", -1) % rank == rank - 1 and self.step.growing_axes(node.inputs[0]) == [
            rank - 1
        ]
        if not is_usual or sizes[-1] < self.length or (self.chunk > 1 and len(rows) != 1):
            raise refusal(f"{describe(node)} is not taken over the keys, along the last axis, for each new token")
        wanted = [size if axis in rows or axis == rank - 1 else 1 for axis, size in enumerate(sizes)]
        if (key := ("mask", *wanted, dtype)) not in self._made:
            # Places past the cache's are sinks, which every token sees. Stacked heads repeat the chunk's rows.
            keys = np.where(np.arange(sizes[-1]) < self.length, np.arange(sizes[-1]), 0)
            repeats = sizes[rows[0]] // self.chunk if rows else 1
            positions = self.op("Tile", self.positions, [repeats]) if repeats > 1 else self.positions
            later = self.op("Reshape", self.op("Greater", self._ahead(positions, keys), np.int32(0)), wanted)
            hidden = np.array(max(_HIDDEN, float(np.finfo(dtype or np.float32).min)), dtype)
            self._made[key] = self.op("Where", later, hidden, np.zeros([], dtype))
        return self._made[key]

    def _looked_up(self, node: gs.Node, name: str) -> gs.Tensor:
        table = self.decoder.tables[name]
        shape = self._with_an_axis_of_tokens(node, table)
        if (key := (name, *shape)) not in self._made:
            self._made[key] = self._lookup(table, shape)
        return self._made[key]

    def _with_an_axis_of_tokens(self, node: gs.Node, table: Table) -> list[ex.Dim]:
        """A bias that the model shares among a chunk's tokens is given to each as a single step would have it."""
        shape, result = list(table.shape), self.step.shape(node.outputs[0])
        if FRESH not in shape and TOTAL in shape and FRESH in result and has(node, Trait.BROADCASTS):
            shape = [*[1] * (len(result) - len(shape)), *shape]
            if shape[result.index(FRESH)] == 1 and table.varies is not Varies.WITH_KEY:
                shape[result.index(FRESH)] = FRESH
        return shape

    def _lookup(self, table: Table, shape: list[ex.Dim]) -> gs.Tensor:
        sizes = [self._size(dim) for dim in shape]
        # The axes in the order in which a table holds them.
        order = sorted(range(len(shape)), key=lambda axis: (shape[axis] != FRESH, shape[axis] != TOTAL))
        stored, back = [sizes[axis] for axis in order], np.argsort(order).tolist()
        if table.varies in (Varies.NOT_AT_ALL, Varies.WITH_KEY):
            values = np.broadcast_to(table.last, (self.chunk if FRESH in shape else 1, *table.last.shape))
            return self.model.constant(values.reshape(stored).transpose(back).copy(), name="fixed_cache/same")
        positions = self.positions if FRESH in shape else self._position(self.chunk - 1 if TOTAL in shape else 0)
        if table.rows is None:
            behind = self.op("Min", self._ahead(positions, np.arange(self.length)), np.int32(0))
            source, indices = table.last, self.op("Reshape", self.op("Add", behind, np.int32(self.length - 1)), [-1])
        else:
            source, indices = table.rows.reshape(self.length, -1), positions
        # LiteRT's GPU delegate looks up floats only.
        is_boolean = source.dtype == np.bool_
        found = self._own("Lookup", source.astype(np.float32) if is_boolean else source, indices)
        moved = [axis for axis in order if sizes[axis] != 1]
        if moved == sorted(moved):
            found = self.op("Reshape", found, sizes)
        else:
            found = self.op("Transpose", self.op("Reshape", found, stored), perm=back)
        return self.op("Greater", found, np.float32(0)) if is_boolean else found
