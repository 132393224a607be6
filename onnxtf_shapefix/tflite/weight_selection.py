"""Find the weights of a .tflite model that integer kernels can take, and quantise them as the plan says."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ..ir.packed import PackedWeight
from ..ir.weights import release_pages
from ..quantise.integers import IntegerWeight
from ..quantise.plan import IntegerPlan
from ..quantise.selection import FEWEST_ELEMENTS, KernelWeight, Quantiser
from .flatbuffer import LiteModel
from .graph import Operator, Subgraph, Tensor, Type
from .integer_weights import weight_operand
from .outliers import TransformedWeight


@dataclass
class _Uses:
    tensor: Tensor
    readers: set[int | None] = field(default_factory=set)  # kinds of operator; None for one that needs floats
    is_last: bool = False  # its product is an output


@dataclass
class QuantisedWeights:
    """Each mapping is by the float weight's buffer."""

    weights: dict[int, IntegerWeight] = field(default_factory=dict)
    transformed: dict[int, TransformedWeight] = field(default_factory=dict)
    widened: int = 0  # how many weights the plan keeps in floats
    with_outliers: int = 0  # how many weights lose too much even in 8 bits
    rounded_again: int = 0  # how many weights were integers already, and could not stay as they were
    rounded_scales: int = 0  # how many keep their integers, but have scales that float16 does not hold


def select_weights(lite: LiteModel, bits: int, was_quantised: bool, plan: IntegerPlan) -> QuantisedWeights:
    found, selection = _large_constants(lite), QuantisedWeights()
    quantiser = Quantiser(bits, was_quantised, sum(uses.tensor.size for uses in found.values()))
    for buffer, uses in found.items():
        kinds = (Operator.FULLY_CONNECTED, Operator.GATHER, Operator.CONV_2D)
        in_matmul, in_lookup, in_convolution = (kind in uses.readers for kind in kinds)
        values, rows = lite.contents(uses.tensor, np.float32), int(uses.tensor.shape[0])
        weight = KernelWeight(values, rows, in_matmul, in_lookup, in_convolution, uses.is_last)
        if None not in uses.readers and quantiser.takes(weight):
            _quantise(quantiser, weight, plan, buffer, selection)
        else:
            selection.rounded_again += isinstance(values, PackedWeight)  # to float16
        release_pages()
    return selection


def _quantise(
    quantiser: Quantiser, weight: KernelWeight, plan: IntegerPlan, buffer: int, selection: QuantisedWeights
) -> None:
    planned = plan.find(weight.values, weight.rows)
    if planned.widened_to:
        selection.widened += 1
        return
    integers, transform = quantiser.own_integers(weight), planned.transform if weight.in_matmul else None
    if transform and transform.changes_weight and (integers or weight.in_lookup):
        transform = None  # it was planned for another weight of the same values
    if integers:
        scales = np.abs(weight.values.scales) if integers.bits == 4 else np.zeros(0)
        selection.rounded_scales += bool((scales.astype(np.float16) != scales).any())
    else:
        integers = quantiser.round(weight, transform)
        selection.with_outliers += integers is None
        selection.rounded_again += quantiser.was_quantised
    if integers:
        selection.weights[buffer] = integers
    if integers and transform:
        selection.transformed[buffer] = TransformedWeight.of(weight, transform)


def _large_constants(lite: LiteModel) -> dict[int, _Uses]:
    """Find the large float constants, by buffer."""
    found: dict[int, _Uses] = {}
    for graph in lite.subgraphs:
        reads: list[tuple[int, int | None]] = [(index, None) for index in graph.outputs]
        for operator in graph.operators:
            place, kind = weight_operand(graph, operator), operator.kind
            reads += [(index, kind if at == place else None) for at, index in enumerate(operator.inputs) if index >= 0]
        for index, reader in reads:
            tensor = graph.tensors[index]
            if tensor.type == Type.FLOAT32 and lite.is_constant(tensor) and tensor.size >= FEWEST_ELEMENTS:
                uses = found.setdefault(tensor.buffer, _Uses(tensor))
                same_shape = list(tensor.shape) == list(uses.tensor.shape)  # equal bytes share a buffer
                uses.readers.add(reader if same_shape else None)
        for buffer in found.keys() & _last_weights(lite, graph):
            found[buffer].is_last = True
    return found


def _last_weights(lite: LiteModel, graph: Subgraph) -> set[int]:
    """Find the buffers of the matmuls that reach an output through nothing but a bias and a change of shape."""
    ends, buffers = set(graph.outputs), set()
    for operator in reversed(graph.operators):
        if ends.isdisjoint(operator.outputs):
            continue
        kind, operands = operator.kind, [graph.tensors[index] for index in operator.inputs[:2]]
        if kind == Operator.FULLY_CONNECTED:
            buffers.add(operands[1].buffer)
        elif kind in (Operator.RESHAPE, Operator.CAST):
            ends.add(operator.inputs[0])
        elif kind == Operator.ADD and any(map(lite.is_constant, operands)):
            ends.update(operator.inputs)
    return buffers
