"""Find the nodes that combine the entries along a dynamic dim, which is where padding can reach a real result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

import onnx_graphsurgeon as gs

from ..ir.operators import Trait, has
from .dataflow import Flow, carries_values
from .roles import Role
from .shapes import expr as ex
from .shapes.context import UnknownError
from .shapes.rules.reductions import reduced_axes


class Neutral(Enum):
    """What the padding has to hold for a reduction to ignore it."""

    ZERO = auto()
    ONE = auto()
    LOWEST = auto()  # no more than any real entry
    HIGHEST = auto()
    NEGLIGIBLE = auto()  # so far below the real entries that its exponential is 0
    NOTHING = auto()  # it counts the entries, as a mean does


class _Padding(IntEnum):
    """What the padded entries of a tensor depend on. Of several operands, the highest decides."""

    CONSTANT = auto()  # the values that the inputs are padded with
    REAL_ENTRIES = auto()  # so they may be neutral by chance
    MASK = auto()


@dataclass(frozen=True)
class Reduction:
    node: gs.Node
    neutral: Neutral
    # Each tensor whose padding would settle it by being neutral, with the reduced axes. A product needs only one.
    candidates: tuple[tuple[gs.Tensor, tuple[int, ...]], ...]


_NEUTRAL = {
    op: neutral
    for neutral, ops in {
        Neutral.ZERO: "Einsum Gemm LpNormalization MatMul MatMulInteger ReduceL1 ReduceL2 ReduceLogSum ReduceSum "
        "ReduceSumSquare Softmax",
        Neutral.ONE: "ReduceProd",
        Neutral.LOWEST: "ArgMax GlobalMaxPool Hardmax ReduceMax TopK",
        Neutral.HIGHEST: "ArgMin ReduceMin",
        Neutral.NEGLIGIBLE: "LogSoftmax ReduceLogSumExp",
        Neutral.NOTHING: "DynamicQuantizeLinear GlobalAveragePool GroupNormalization InstanceNormalization "
        "LayerNormalization ReduceMean",
    }.items()
    for op in ops.split()
}
_APPLY_A_MASK = ("Add", "Max", "Min", "Mul", "Sub", "Where")


def find_reductions(flow: Flow, roles: Mapping[str, Role], dim: str) -> list[Reduction]:
    """The reductions along `dim` that the inputs' values reach. Those of masks and sizes alone are left out."""
    analysis, dependent = flow.analysis, flow.analysis.dependent_dims()
    inputs = [tensor for tensor in flow.graph.inputs if roles[tensor.name].kind not in ("mask", "bias")]
    data = flow.downstream(inputs)
    tables = [n.outputs[0] for n in flow.nodes if n.op == "Gather" and n.inputs[0].name not in data]
    floats = flow.downstream(t for t in (*inputs, *tables) if t.name in data and flow.is_real(t))
    in_main_graph = {id(node) for node in flow.graph.nodes}

    def padded_axes(tensor: gs.Tensor) -> list[int]:
        shape = analysis.info(tensor).shape or ()
        return [i for i, d in enumerate(shape) if not ex.is_known(d) or dim in ex.symbols(ex.substitute(d, dependent))]

    found, padding = [], dict[str, _Padding]()
    for node in flow.nodes:
        operands = [tensor for index, tensor in enumerate(node.inputs) if tensor.name and carries_values(node, index)]
        state = max((padding.get(tensor.name, _Padding.CONSTANT) for tensor in operands), default=_Padding.CONSTANT)
        reduced = [(t, tuple(set(axes) & set(padded_axes(t)))) for t, axes in _reduced_axes(flow, node)]
        if any(axes for _, axes in reduced) and any(tensor.name in data for tensor in operands):
            candidates = tuple(
                (node.outputs[0] if node.op == "Softmax" else tensor, axes)
                for tensor, axes in reduced
                if axes and id(node) in in_main_graph and padding.get(tensor.name) is not _Padding.REAL_ENTRIES
            )
            is_reversed = node.op == "TopK" and not node.attrs.get("largest", 1)
            found.append(Reduction(node, Neutral.HIGHEST if is_reversed else _NEUTRAL[node.op], candidates))
            state = state if node.op == "Softmax" else _Padding.REAL_ENTRIES
        elif node.op == "Trilu" or (
            node.op in _APPLY_A_MASK and any(t.name not in floats and padded_axes(t) for t in operands)
        ):
            state = _Padding.MASK
        padding.update((tensor.name, state) for tensor in node.outputs)
    return found


def _reduced_axes(flow: Flow, node: gs.Node) -> Iterator[tuple[gs.Tensor, list[int]]]:
    """Each operand that the node reduces, with the axes."""
    if node.op not in _NEUTRAL:
        return
    ranks = [len(flow.analysis.info(tensor).shape or ()) for tensor in node.inputs]
    first, every = node.inputs[0], list(range(ranks[0]))
    if node.op == "Einsum":
        terms, _, result = node.attrs["equation"].replace(" ", "").partition("->")
        kept = result if "->" in node.attrs["equation"] else [c for c in terms if terms.count(c) == 1]
        for tensor, rank, term in zip(node.inputs, ranks, terms.split(","), strict=True):
            letters = term.replace("...", "." * (rank - len(term) + 3))
            yield tensor, [axis for axis, letter in enumerate(letters) if letter != "." and letter not in kept]
    elif node.op.startswith("MatMul"):
        yield from ((first, every[-1:]), (node.inputs[1], [max(ranks[1] - 2, 0)]))
    elif node.op == "Gemm":
        yield from ((first, [1 - node.attrs.get("transA", 0)]), (node.inputs[1], [node.attrs.get("transB", 0)]))
    elif has(node, Trait.REDUCES):
        try:
            yield first, reduced_axes(flow.analysis.context(node))
        except UnknownError:
            yield first, every
    elif node.op == "DynamicQuantizeLinear":
        yield first, every
    elif node.op.startswith(("Global", "Group", "Instance")):
        yield first, every[2:]
    else:
        later = every[node.attrs.get("axis", 0 if node.op.startswith("Arg") else -1) :]
        yield first, later if node.op == "LayerNormalization" else later[:1]
