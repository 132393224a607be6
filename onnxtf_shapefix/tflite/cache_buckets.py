"""Make a decoder's attention read only the filled part of its cache on a CPU, rounded up to a bucket.

before   BATCH_MATMUL(queries, DYNAMIC_UPDATE_SLICE(cache, new, start))
after    odml.runtime_bmm(queries, DYNAMIC_UPDATE_SLICE(cache, new, start), where the new entries end)

`odml.runtime_bmm` is a composite operator. The GPU accelerator, which takes no branch, has a kernel for it. A CPU runs
its decomposition: a tree of IFs, with a matmul of fixed shapes for each bucket. The result is what a cache with zeros
past the bucket would give. The composite transposes its second operand, so a cache of values is stored transposed.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from .builder import GraphEditor
from .flatbuffer import LiteModel
from .graph import LiteOp, Operator, Subgraph, Type, record

_COMPOSITE = "odml.runtime_bmm"
_RANK, _LENGTH_AXIS = 4, 2  # a cache is [batch, heads, length, head size]
_PARAMETERS = [1, 1, 1, 7]  # the composite's third operand
_END, _GPU_BOUND = 1, 2  # places in it
_BUCKET_STEP, _BUCKET_GROWTH = 64, 1.125
# A bucket is copied out of the cache before it is multiplied. Past this fraction, the whole cache is faster.
_LARGEST_FRACTION = 0.65


@dataclass(frozen=True)
class Bucketed:
    buckets: list[int]  # the lengths short of the whole cache; none if no attention was rewritten
    transposed: list[str]  # the caches whose last two axes are now swapped


@dataclass(frozen=True)
class _Use:
    """What one signature does with one cache."""

    editor: GraphEditor
    write: LiteOp
    matmuls: list[LiteOp]


def bucket_lengths(cache_length: int) -> list[int]:
    lengths = [0]
    while lengths[-1] <= _LARGEST_FRACTION * cache_length:
        lengths.append((int(lengths[-1] * _BUCKET_GROWTH) // _BUCKET_STEP + 1) * _BUCKET_STEP)
    return lengths[1:-1]


def attend_in_buckets(
    lite: LiteModel, caches: Mapping[str, str], written_by_caller: Collection[str], cache_length: int
) -> Bucketed:
    """Rewrite the attention over these caches, which are given as each input's name with its output's.

    The output of a cache in `written_by_caller` holds only the new entries, and keeps its layout.
    """
    buckets, transposed = bucket_lengths(cache_length), []
    uses: dict[str, list[_Use | None]] = {name: [] for name in caches}
    for signature in lite.model.signatureDefs if buckets else ():
        editor = GraphEditor(lite, lite.subgraphs[signature.subgraphIndex], "buckets")
        consumers, tensors = editor.graph.consumers(), editor.graph.tensors
        outputs = {(tensors[index].name or b"").decode(): index for index in editor.graph.outputs}
        for index in editor.graph.inputs:
            if (name := (tensors[index].name or b"").decode()) in caches and consumers[index]:
                returned = None if name in written_by_caller else outputs[caches[name]]
                uses[name].append(_find_use(editor, consumers, index, returned))
    chosen: list[_Use] = []
    for name, found in uses.items():
        usable = [use for use in found if use and use.editor.shape(use.write.inputs[0])[_LENGTH_AXIS] == cache_length]
        are_keys = {bool(matmul.builtinOptions.adjY) for use in usable for matmul in use.matmuls}
        if len(usable) == len(found) and len(are_keys) == 1:
            chosen += usable
            transposed += [] if True in are_keys else [name]
    decompositions = _Decompositions(lite, [*buckets, cache_length])
    for editor in {id(use.editor): use.editor for use in chosen}.values():
        own = [use for use in chosen if use.editor is editor]
        swapped = [use for name in transposed for use in uses[name] if use and use.editor is editor]
        _Rewriter(editor, decompositions).rewrite(own, swapped)
    return Bucketed(buckets if chosen else [], transposed)


def _find_use(
    editor: GraphEditor, consumers: Mapping[int, list[LiteOp]], cache: int, returned: int | None
) -> _Use | None:
    """Match a cache that is written once, and then only multiplied by, and returned if `returned` is its output."""
    write, shape = consumers[cache][0], editor.shape(cache)
    if len(consumers[cache]) != 1 or write.kind != Operator.DYNAMIC_UPDATE_SLICE or write.inputs[0] != cache:
        return None
    [written] = write.outputs

    def is_attention(matmul: LiteOp) -> bool:
        if matmul.kind != Operator.BATCH_MATMUL or matmul.inputs.index(written) != 1 or matmul.builtinOptions.adjX:
            return False
        return editor.shape(matmul.inputs[0])[:-2] == shape[:-2] and not editor.is_constant(matmul.inputs[0])

    is_returned_rightly = written == returned if returned is not None else written not in editor.graph.outputs
    fits = len(shape) == _RANK and editor.type(cache) == Type.FLOAT32 and editor.type(write.inputs[2]) == Type.INT32
    if fits and is_returned_rightly and all(map(is_attention, consumers[written])):
        return _Use(editor, write, consumers[written])
    return None


class _Rewriter:
    def __init__(self, editor: GraphEditor, decompositions: _Decompositions) -> None:
        self.editor, self.decompositions = editor, decompositions
        self._parameters: dict[tuple[int, int], int] = {}
        self._swapped_starts: dict[int, int] = {}

    def rewrite(self, uses: Sequence[_Use], transposed: Sequence[_Use]) -> None:
        writes, swapped = {id(use.write): use for use in uses}, {id(use.write) for use in transposed}
        parameters: dict[int, int] = {}
        for operator in self.editor.take_operators():
            if use := writes.get(id(operator)):
                parameters |= {id(matmul): self._parameters_of(operator) for matmul in use.matmuls}
            if id(operator) in swapped:
                self._write_transposed(operator)
            if id(operator) in parameters:
                self._make_composite(operator, parameters[id(operator)])
            self.editor.keep(operator)

    def _position(self, start: int) -> int:
        editor = self.editor
        span = editor.constant([_LENGTH_AXIS]), editor.constant([1])
        return editor.op(Operator.SLICE, [start, *span], editor.tensor([1], Type.INT32))

    def _parameters_of(self, write: LiteOp) -> int:
        """A GPU is told to take the whole cache, since it would leave the scores past its bound unwritten."""
        editor, (cache, new, start) = self.editor, write.inputs
        if (key := (start, editor.shape(new)[_LENGTH_AXIS])) not in self._parameters:
            position, rest = self._position(start), [0] * (_PARAMETERS[-1] - _GPU_BOUND - 1)
            end = editor.elementwise(Operator.ADD, position, editor.constant(key[1]))
            joined = self._joined(position, end, editor.constant([editor.shape(cache)[_LENGTH_AXIS], *rest]))
            self._parameters[key] = editor.reshape(joined, _PARAMETERS)
        return self._parameters[key]

    def _joined(self, *vectors: int) -> int:
        result = self.editor.tensor([sum(self.editor.shape(index)[0] for index in vectors)], Type.INT32)
        return self.editor.op(Operator.CONCATENATION, vectors, result, schema.ConcatenationOptionsT())

    def _write_transposed(self, write: LiteOp) -> None:
        editor, (cache, new, start) = self.editor, write.inputs
        for index in (cache, *write.outputs):
            tensor = editor.graph.tensors[index]
            tensor.shape, tensor.shapeSignature = _swapped(tensor.dims), None
        shape = _swapped(editor.shape(new))
        if shape[-1] == 1:
            new = editor.reshape(new, shape)
        else:
            new = editor.op(Operator.TRANSPOSE, [new, editor.constant([0, 1, 3, 2])], editor.tensor(shape))
        if start not in self._swapped_starts:
            self._swapped_starts[start] = self._joined(editor.constant([0] * (_RANK - 1)), self._position(start))
        write.inputs = [cache, new, self._swapped_starts[start]]

    def _make_composite(self, matmul: LiteOp, parameters: int) -> None:
        left, right = (tuple(self.editor.shape(index)) for index in matmul.inputs)
        sums_over_cache = not matmul.builtinOptions.adjY
        self.editor.lite.set_kind(matmul, Operator.STABLEHLO_COMPOSITE)
        matmul.set_options(None)
        matmul.inputs.append(parameters)
        matmul.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
        matmul.builtinOptions2 = record(
            schema.StableHLOCompositeOptionsT,
            name=_COMPOSITE,
            decompositionSubgraphIndex=self.decompositions.index_of(_Product(left, right, sums_over_cache)),
            compositeAttributes=list(flexbuffers.Dumps({"is_global": True, "is_src": sums_over_cache})),
        )


@dataclass(frozen=True)
class _Product:
    """left @ transpose(right)."""

    left: tuple[int, ...]
    right: tuple[int, ...]
    sums_over_cache: bool  # it mixes values. If not, it scores keys

    @property
    def result(self) -> list[int]:
        return [*self.left[:-1], self.right[-2]]


class _Decompositions:
    """The subgraphs, which all layers with the same shapes share."""

    def __init__(self, lite: LiteModel, lengths: Sequence[int]) -> None:
        self.lite, self.lengths = lite, lengths
        self._made: dict[_Product, int] = {}

    def index_of(self, product: _Product) -> int:
        if product not in self._made:
            self._made[product] = self._subgraph(product, self.lengths)
        return self._made[product]

    def _subgraph(self, product: _Product, lengths: Sequence[int]) -> int:
        """Add a subgraph that multiplies at the shortest of these lengths that holds the filled part."""
        graph = record(Subgraph, tensors=[], operators=[], name=f"{_COMPOSITE} up to {lengths[-1]}".encode())
        index, editor = len(self.lite.model.subgraphs), GraphEditor(self.lite, graph, "buckets")
        self.lite.model.subgraphs.append(graph)
        graph.inputs = [*map(editor.tensor, (product.left, product.right)), editor.tensor(_PARAMETERS, Type.INT32)]
        graph.outputs = [editor.tensor(product.result)]
        if len(lengths) == 1:
            _multiply(editor, product, lengths[0])
            return index
        shorter, longer = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
        place = editor.constant([0, 0, 0, _END]), editor.constant([1] * _RANK)
        end = editor.op(Operator.SLICE, [graph.inputs[2], *place], editor.tensor([1] * _RANK, Type.INT32))
        fits = editor.op(
            Operator.LESS_EQUAL, [end, editor.constant(shorter[-1])], editor.tensor([1] * _RANK, Type.BOOL)
        )
        branches = record(
            schema.IfOptionsT,
            thenSubgraphIndex=self._subgraph(product, shorter),
            elseSubgraphIndex=self._subgraph(product, longer),
        )
        editor.op(Operator.IF, [fits, *graph.inputs], graph.outputs[0], branches)
        return index


def _multiply(editor: GraphEditor, product: _Product, length: int) -> None:
    (left, right, _), [result] = editor.graph.inputs, editor.graph.outputs
    options = record(schema.BatchMatMulOptionsT, adjY=True)

    def cut(index: int, axis: int) -> int:
        shape = editor.shape(index)
        if shape[axis] == length:
            return index
        shape[axis] = length
        span = editor.constant([0] * _RANK), editor.constant(shape)
        return editor.op(Operator.SLICE, [index, *span], editor.tensor(shape))

    if product.sums_over_cache:
        editor.op(Operator.BATCH_MATMUL, [cut(left, -1), cut(right, -1)], result, options)
    elif missing := product.result[-1] - length:
        scores = editor.tensor([*product.result[:-1], length])
        editor.op(Operator.BATCH_MATMUL, [left, cut(right, -2)], scores, options)
        editor.op(Operator.PAD, [scores, editor.constant([*[[0, 0]] * (_RANK - 1), [0, missing]])], result)
    else:
        editor.op(Operator.BATCH_MATMUL, [left, right], result, options)


def _swapped(dims: Sequence[int]) -> list[int]:
    return [*dims[:-2], dims[-1], dims[-2]]
