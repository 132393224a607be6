"""A decoder over a cache of fixed size: signatures that read a chunk of the prompt, and one that takes a step.

    before   Concat(past [1, 2, past, 8], new) -> keys [1, 2, past + fresh, 8] -> scores + mask -> Softmax
    after    WriteSlice(past [1, 2, C, 8], new, at position) -> keys [1, 2, C, 8] -> + table + own mask -> Softmax

Every axis of `past` or `past + fresh` places gets C of them, of which the first are real. Our own mask gives the rest
a weight of 0 in each softmax. It is causal, so a chunk computes what single steps would, and may end in padding.
A chunk's positions count on from its first. Padding is given position 0, which is how the graph tells it from tokens.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.rules.fixed_cache import OWN_DOMAIN
from ...ir.builder import Builder, Value
from ...ir.decoder import DecoderSpec, Purpose
from ...ir.model import Model, describe, detach, producer, subgraphs, uncopied
from ...ir.operators import Trait, has
from ...ir.rewrite import redirect
from ...onnx_io.exporter import clone
from .convention import Convention
from .fixed_shapes import declare_inputs, drop_unread_inputs, freeze, refusal
from .last_real_token import apply_edit, plan_edits
from .step import FRESH, PAST, TOTAL, Step, operands
from .tables import SIZE_OPERANDS, Opener, Table, Tabulator, Varies

DEFAULT_CACHE_LENGTH = 1024
PADDING_POSITION = 0
_HIDDEN = -1e9


class FixedCacheDecoder:
    def __init__(
        self,
        model: Model,
        spec: DecoderSpec,
        chunks: Sequence[int],
        cache_length: int | None,
        open_model: Opener,
        convention: Convention,
    ) -> None:
        wanted = cache_length or DEFAULT_CACHE_LENGTH
        self.convention = convention
        self.step = step = Step(model, spec, wanted)
        tabulator = Tabulator(step, open_model)
        self.cache_length = tabulator.longest_sequence(wanted)
        self.tables = tabulator.tables(self.cache_length)
        self.positions = step.model.tensor_names.claim("input_pos")
        self.other_outputs = step.other_outputs if convention.other_outputs else {}
        # The input of embeddings that the signatures take.
        is_taken = spec.takes_embeddings or convention.own_embeddings
        self.embeddings = next(iter(spec.names(Purpose.EMBEDDINGS)), None) if is_taken else None
        self.edits = plan_edits(step) if step.takes_chunks else {}
        self.cache_axes = {} if convention.returns_whole_caches else self._plain_caches()
        self.notes: list[str] = []
        if cache_length and self.cache_length < cache_length:
            self.notes.append(f"the cache holds {self.cache_length} tokens, which is all that the model takes")
        self.chunks = {f"prefill_{size}": size for size in self._chunk_sizes(chunks)}

    @property
    def pads_chunks(self) -> bool:
        """Whether a chunk may end in padding."""
        return self.edits is not None

    def signatures(self) -> Iterator[tuple[str, Model]]:
        yield "decode", _Signature(self, 1).build([self.step.spec.logits, *self.other_outputs])
        for key, chunk in self.chunks.items():
            yield key, _Signature(self, chunk).build([])
        if self.step.start:
            yield "start", self.step.start

    def _plain_caches(self) -> dict[str, int]:
        """The growing axis of each cache whose next value is itself with the new entries appended, and no more."""
        step, axes = self.step, {}
        outputs = {tensor.name: tensor for tensor in step.model.graph.outputs}
        for name, output in step.caches.items():
            node = producer(uncopied(outputs[output]), "Concat")
            if node and node.inputs[0].name == name and len(growing := step.growing_axes(node.inputs[0])) == 1:
                axes[name] = growing[0]
        return axes

    def _chunk_sizes(self, asked: Sequence[int]) -> list[int]:
        step, convention = self.step, self.convention
        wanted = sorted({*(asked or convention.default_chunks), *convention.extra_chunks})
        usable = [size for size in wanted if size < self.cache_length and step.allows(0, size)]
        if not step.takes_chunks or (convention.pads_every_chunk and not self.pads_chunks):
            usable = []
            reason = "its state cannot skip padding" if step.takes_chunks else "it takes one token at a time"
            self.notes.append(f"the model reads a prompt by single steps, as {reason}")
        elif dropped := [size for size in asked if size > 1 and size not in usable]:
            self.notes.append(f"there is no prefill signature of {dropped[0]} tokens, as it would fill the cache")
        return (usable or [1]) if convention.pads_every_chunk else [size for size in usable if size > 1]


class _Signature:
    """Edits a clone of the step, whose tensors have the names that the step's analysis knows."""

    def __init__(self, decoder: FixedCacheDecoder, chunk: int) -> None:
        self.decoder, self.step, self.chunk, self.length = decoder, decoder.step, chunk, decoder.cache_length
        self.model = clone(self.step.model)
        self.builder = Builder(self.model, "fixed_cache")
        self.op = self.builder.op
        self.given = gs.Variable(self.model.tensor_names.claim(decoder.positions), np.dtype(np.int32), [chunk])
        self.first = self.given if chunk == 1 else self.op("Slice", self.given, [0], [1])
        self.positions = self.given if chunk == 1 else self.op("Add", self.first, np.arange(chunk, dtype=np.int32))
        self._made: dict[Any, gs.Tensor] = {}

    def build(self, outputs: Sequence[str]) -> Model:
        """Build the signature that gives these outputs and the next states."""
        step, graph = self.step, self.model.graph
        kept = {*outputs, *step.caches.values(), *step.states.values()}
        if positional := kept & step.positional:
            raise refusal(f"its output {min(positional)!r} holds positions or sizes. Leave it out with -onimc")
        graph.outputs = [tensor for tensor in graph.outputs if tensor.name in kept]
        graph.cleanup()
        for node in list(graph.nodes):
            result = node.outputs[0]
            if result.name in step.data:
                self._rewrite(node)
            elif result.name in step.positional:
                node.inputs.clear()
            elif len(node.outputs) == 1 and step.counts_new_tokens(result):
                detach(node)
                self.op("Identity", self._sizes(node, result), out=result)
            else:
                self.builder.keep(node)
        self._return_new_entries()
        graph.nodes = self.builder.nodes
        shapes = step.shapes_at({str(PAST): self.length, str(FRESH): self.chunk})
        declare_inputs(self.model, shapes)
        for name in set(step.spec.names(Purpose.EMBEDDINGS)) - {self.decoder.embeddings}:
            redirect(self.model, {name: self.model.constant(np.zeros([1] * len(shapes[name]), step.dtypes[name]))})
        graph.inputs = [*graph.inputs, self.given]
        graph.cleanup()
        freeze(self.model)
        # A driver takes the shapes of the states from "decode", even of one that the logits do not depend on.
        drop_unread_inputs(self.model, but=[self.given.name, *(step.caches | step.states if outputs else ())])
        return self.model

    def _rewrite(self, node: gs.Node) -> None:
        step, result = self.step, node.outputs[0]
        if subgraphs(node) and any(t.name in step.positional or step.growing_axes(t) for t in operands(node)):
            raise refusal(f"{describe(node)} branches or loops on the length of the sequence")
        growing = step.growing_axes(node.inputs[0]) if node.inputs else []
        if node.op == "Concat" and [node.attrs["axis"] % len(step.shape(result))] == growing:
            if step.shape(node.inputs[0])[growing[0]] == PAST:
                return self._write(node, growing[0])
        if growing and not step.growing_axes(result) and not has(node, Trait.CONTRACTS) and node.op != "ReduceMax":
            raise refusal(f"{describe(node)} reads the whole cache, and is no part of an attention")
        original = list(node.inputs)
        for index, tensor in enumerate(original):
            if tensor.name in step.positional:
                is_size = index in SIZE_OPERANDS.get(node.op, ())
                node.inputs[index] = self._sizes(node, tensor) if is_size else self._looked_up(node, tensor.name)
        if node.op == "Softmax" and growing:
            node.inputs[0] = self.op("Add", node.inputs[0], self._own_mask(node))
        edits = self.decoder.edits if self.chunk > 1 else None
        for edit in (edits or {}).get(node.name, ()):
            tensor = original[edit.operand]
            shape = [self._size(dim) for dim in step.shape(tensor)]
            apply_edit(self.builder, node, edit, shape, np.dtype(step.analysis.info(tensor).dtype), self._is_real)
        self.builder.keep(node)
        return None

    @cached_property
    def _is_real(self) -> Value:
        return self.builder.call("Equal", self.given, self.positions)

    def _size(self, dim: ex.Dim) -> int:
        past = self.length if dim == PAST else self.length - self.chunk
        size = ex.substitute(dim, {str(PAST): past, str(FRESH): self.chunk})
        assert isinstance(size, int)
        return size

    def _sizes(self, node: gs.Node, tensor: gs.Tensor) -> gs.Tensor:
        info, dims = self.step.analysis.info(tensor), self.step.elements(tensor)
        is_start = node.op == "Slice" and node.inputs and tensor is node.inputs[1]
        if not info.is_computable or (is_start and any(str(PAST) in ex.symbols(dim) for dim in dims)):
            raise refusal(f"{describe(node)} cuts at a place that moves with the sequence")
        return self.model.constant(np.reshape([self._size(dim) for dim in dims], info.shape), info.dtype)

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
            self._made[axis, rank] = self.op("Concat", *before, self.first, *after, axis=0)
        detach(node)
        block = parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)
        self._own("WriteSlice", cache, block, self._made[axis, rank], out=result)

    def _return_new_entries(self) -> None:
        """Make the outputs of these caches hold only what is written into them."""
        outputs, wanted = self.model.graph.outputs, {self.step.caches[name] for name in self.decoder.cache_axes}
        for position, whole in enumerate(outputs):
            if whole.name in wanted:
                entries = gs.Variable(whole.name, whole.dtype)
                whole.name = self.model.tensor_names.claim(whole.name)
                outputs[position] = self.op("Identity", uncopied(whole).inputs[0].inputs[1], out=entries)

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
        positions = self.positions
        if FRESH not in shape and self.chunk > 1:
            positions = self.op("Add", self.first, np.int32(self.chunk - 1)) if TOTAL in shape else self.first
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
