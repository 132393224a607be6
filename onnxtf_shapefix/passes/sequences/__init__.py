"""Replace every sequence by plain tensors, which is all that LiteRT and TF.js have.

SequenceConstruct -> SequenceInsert -> Concat    becomes   Concat
SplitToSequence -> SequenceAt(i)                 becomes   Slice
a Loop that only appends, from empty             becomes   a Loop with a scan output
any other sequence through a Loop or an If       becomes   two tensors: the elements, and a table of the items
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...analysis.shapes.info import Info
from ...analysis.shapes.rules.sequences import SequenceInfo, drops_axis
from ...errors import ConversionError
from ...ir.builder import INT64, Builder, Size, Value
from ...ir.model import describe, detach, operand, producer, subgraphs
from ...ir.rewrite import rewrite_nodes
from ...results import Change
from ..rules import RewriteContext
from .forms import Form, Items, Packed, Pieces, UnknownRankError


def eliminate_sequences(analysis: Analysis) -> list[Change]:
    return rewrite_nodes(analysis.model, _Elimination(analysis).rewrite)


class _Elimination:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.forms: dict[str, Form] = {}  # by the sequence's name
        # For a sequence that a subgraph returns: what builds the tensors that it returns instead.
        self.returns: dict[str, Callable[[Builder, Form], object]] = {}

    def rewrite(self, builder: Builder, node: gs.Node) -> Change | None:
        reads = any(tensor.name in self.forms for tensor in node.inputs if tensor.name)
        if not reads and not any(self._info(tensor) for tensor in node.outputs):
            return None
        ctx, outputs, subject = RewriteContext(self.analysis, node, builder), list(node.outputs), describe(node)
        try:
            if node.op in ("If", "Loop"):
                (self._branch if node.op == "If" else self._loop)(ctx)
                ctx.keep(node)
            else:
                self._replace(ctx, self._results(ctx))
            for output in outputs:
                if output.name in self.returns:
                    self.returns[output.name](ctx, self.forms[output.name])
        except UnknownRankError:
            raise ConversionError(
                f"{subject} works on a sequence whose items differ in rank, or whose rank is unknown. "
                "Export the model with items of one rank."
            ) from None
        return Change("sequences", node.name, "works on plain tensors")

    def _info(self, tensor: gs.Tensor) -> SequenceInfo | None:
        info = self.analysis.info(tensor)
        return info if isinstance(info, SequenceInfo) else None

    def _item(self, tensor: gs.Tensor) -> Info:
        info = self._info(tensor)
        return (info and info.item) or Info()

    def _replace(self, ctx: RewriteContext, results: list[Any]) -> None:
        for output, result in zip(list(ctx.node.outputs), results, strict=True):
            if isinstance(result, Form):
                self.forms[output.name] = result
            else:
                ctx.op("Identity", result, out=output)
        detach(ctx.node)

    def _results(self, ctx: RewriteContext) -> list[Any]:
        node = ctx.node
        item = self._item(node.outputs[0])
        if node.op in ("SequenceEmpty", "SequenceConstruct"):
            return [Items(item, tuple(node.inputs))]
        if node.op == "SplitToSequence":
            return [_split(ctx, item)]
        sequence = self.forms.get(node.inputs[0].name)
        match node.op if sequence else None:
            case "Identity":
                return [sequence]
            case "SequenceLength" if sequence:
                return [sequence.length(ctx)]
            case "SequenceAt" if sequence:
                return [sequence.at(ctx, _position(ctx, 1))]
            case "SequenceInsert" if sequence:
                return [sequence.insert(ctx, item, node.inputs[1], _position(ctx, 2) if ctx.has(2) else None)]
            case "SequenceErase" if sequence:
                return [sequence.erase(ctx, _position(ctx, 1))]
            case "ConcatFromSequence" if sequence:
                return [sequence.join(ctx, ctx.attr("axis"), bool(ctx.attr("new_axis")))]
            case "SequenceMap" if sequence:
                return self._map(ctx, sequence.length(ctx))
        raise ConversionError(f"{describe(node)} cannot be converted for a sequence. Export the model without it.")

    def _map(self, ctx: RewriteContext, count: Size) -> list[Any]:
        body, items = ctx.attr("body"), [self._item(tensor) for tensor in ctx.node.outputs]

        def packed(state: Any) -> list[Packed]:
            return [Packed(item, *(v.tensor for v in state[2 * i : 2 * i + 2])) for i, item in enumerate(items)]

        def step(counter: Value, *state: Value) -> list[gs.Tensor]:
            for formal, given in zip(body.inputs, ctx.node.inputs, strict=True):
                source = self.forms[given.name].at(ctx, counter) if given.name in self.forms else given
                ctx.op("Identity", source, out=formal)
            ctx.keep(*body.nodes)
            longer = (old.append(ctx, new) for old, new in zip(packed(state), body.outputs, strict=True))
            return [tensor for sequence in longer for tensor in sequence.tensors]

        return packed(ctx.loop(count, [t for item in items for t in Packed.empty(ctx, item).tensors], step))

    def _branch(self, ctx: RewriteContext) -> None:
        node = ctx.node
        for index, output in reversed(list(enumerate(node.outputs))):
            if info := self._info(output):
                node.outputs = _spliced(node.outputs, index, self._define(ctx, output, info.item))
                for graph in subgraphs(node):
                    graph.outputs[index : index + 1] = self._return(ctx, graph.outputs[index], info.item)

    def _loop(self, ctx: RewriteContext) -> None:
        node, body = ctx.node, ctx.attr("body")
        # Operands and the body's inputs start with the trip count and the condition; its outputs, with the condition.
        for index in reversed(range(2, len(node.inputs))):
            if (initial := self.forms.get(node.inputs[index].name)) is None:
                continue
            formal, returned, final = body.inputs[index], body.outputs[index - 1], node.outputs[index - 2]
            info = self._info(formal) or SequenceInfo(item=Info())
            starts_empty = isinstance(initial, Items) and not initial.tensors
            if info.item and info.is_uniform and starts_empty and _appends_once(formal, returned):
                del node.inputs[index], body.inputs[index], body.outputs[index - 1], node.outputs[index - 2]
                self._stack(ctx, info.item, formal, returned, final)
                continue
            given = initial.packed(ctx, info.item).tensors if info.item else []
            node.inputs = _spliced(node.inputs, index, given)
            body.inputs[index : index + 1] = self._define(ctx, formal, info.item)
            body.outputs[index - 1 : index] = self._return(ctx, returned, info.item)
            node.outputs = _spliced(node.outputs, index - 2, self._define(ctx, final, info.item))

    def _stack(self, ctx: RewriteContext, item: Info, formal: gs.Tensor, returned: gs.Tensor, final: gs.Tensor) -> None:
        """Make the item that each step appends a scan output."""
        row, rows = ctx.model.variable(f"{returned.name}/row"), ctx.model.variable(f"{final.name}/rows")
        row.dtype = item.dtype
        ctx.attr("body").outputs.append(row)
        ctx.node.outputs.append(rows)
        self.forms[formal.name] = Items(item, ())
        self.returns[returned.name] = lambda builder, one: builder.op("Identity", one.at(builder, 0), out=row)
        self.forms[final.name] = Pieces(item, rows, axis=0, drops_axis=True)

    def _define(self, ctx: RewriteContext, sequence: gs.Tensor, item: Info | None) -> list[gs.Variable]:
        """Make the tensors in which a sequence arrives. One that is always empty needs none."""
        tensors = _variables(ctx, sequence, item)
        self.forms[sequence.name] = Packed(item, *tensors) if item else Items(Info(), ())
        return tensors

    def _return(self, ctx: RewriteContext, sequence: gs.Tensor, item: Info | None) -> list[gs.Variable]:
        """Make the tensors in which a subgraph returns a sequence."""
        tensors = _variables(ctx, sequence, item)
        if item:
            self.returns[sequence.name] = partial(_pack_into, tensors, item)
        return tensors


def _spliced(tensors: Sequence[gs.Tensor], index: int, new: Sequence[gs.Tensor]) -> list[gs.Tensor]:
    """Replace one tensor by several. graphsurgeon cannot assign to a slice of a node's list."""
    return [*tensors[:index], *new, *tensors[index + 1 :]]


def _pack_into(outputs: list[gs.Variable], item: Info, builder: Builder, sequence: Form) -> None:
    for output, tensor in zip(outputs, sequence.packed(builder, item).tensors, strict=True):
        builder.op("Identity", tensor, out=output)


def _variables(ctx: RewriteContext, sequence: gs.Tensor, item: Info | None) -> list[gs.Variable]:
    if item is None:
        return []
    elements, table = (ctx.model.variable(f"{sequence.name}/{part}") for part in ("elements", "table"))
    elements.dtype, table.dtype = item.dtype, INT64
    return [elements, table]


def _position(ctx: RewriteContext, index: int) -> Size:
    """Return a position operand as a number or a scalar. One that is left out means the last item."""
    if not ctx.has(index):
        return -1
    constant = ctx.known.info(index).constant
    return ctx.cast(ctx.reshape(ctx.input(index), []), INT64) if constant is None else int(constant.item())


def _split(ctx: RewriteContext, item: Info) -> Pieces:
    pieces = partial(Pieces, item, ctx.node.inputs[0], ctx.attr("axis", 0))
    if drops_axis(ctx.known) or not ctx.has(1):
        return pieces(drops_axis=drops_axis(ctx.known))
    if (shape := ctx.known.info(1).shape) is None:
        raise UnknownRankError
    given = ctx.cast(ctx.input(1), INT64).tensor
    return pieces(sizes=given) if shape else pieces(size=given)


def _appends_once(formal: gs.Tensor, returned: gs.Tensor) -> bool:
    """Whether all that a body does with a sequence is to append one item and return it."""
    consumers = 0  # of the tensor at hand: the body's output has none, and each before it has one
    while (node := producer(returned, "Identity")) and len(returned.outputs) == consumers:
        returned, consumers = node.inputs[0], 1
    node = producer(returned, "SequenceInsert")
    if node is None or operand(node, 2) or len(returned.outputs) != consumers:
        return False
    return node.inputs[0] is formal and len(formal.outputs) == 1
