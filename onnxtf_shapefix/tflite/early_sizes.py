"""Let LiteRT work out shapes when the inputs are resized, and not only as it runs.

    before   Pack(batch, Add(past, seq), 64)
    after    Concatenation([batch], Shape(Range(-1 * past, seq)), [64])

A few kernels compute their result while tensors are allocated, if their operands are known by then. Pack, Add and the
like do not, and the first shape that waits puts off all that follow. CompiledModel then offers buffers of a stale size.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from ai_edge_litert import schema_py_generated as schema

from .builder import GraphEditor
from .flatbuffer import LiteModel
from .graph import LiteOp, Operator, Type, operators_named, record
from .size_arithmetic import Difference, SizeArithmetic

_PICK_FROM_THE_FIRST = operators_named("GATHER RESHAPE STRIDED_SLICE")
_COMPUTED_EARLY = _PICK_FROM_THE_FIRST | operators_named("CONCATENATION MUL")
_ARITHMETIC = operators_named("ADD SUB NEG MUL MAXIMUM MINIMUM FLOOR_DIV FLOOR_MOD")
_MULTIPLYING = operators_named("MUL FLOOR_DIV FLOOR_MOD")  # a difference is divided by way of a product
_SIZED_LATE = operators_named(
    "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE UNIQUE WHERE"
)
# Shape(Range(-a, b)) allocates a + b elements, so constant terms are capped.
_LARGEST_TERM = 1 << 16
_HIGHEST_SLICED_RANK = 5


def compute_sizes_early(lite: LiteModel) -> None:
    """Rewrite the main graph only: what a branch or a loop gives is sized late in any case."""
    _SizeRewriter(lite).run()


def has_late_sizes(lite: LiteModel) -> bool:
    """Whether some shape may still be worked out only as the file runs, after `compute_sizes_early`."""
    main = lite.main

    def is_late(operator: LiteOp) -> bool:
        if operator.kind == Operator.PACK:
            return main.tensors[operator.outputs[0]].type == Type.INT32
        return operator.kind in _SIZED_LATE and any(-1 in main.tensors[index].dims for index in operator.outputs)

    return len(lite.subgraphs) > 1 or any(map(is_late, main.operators))


class _SizeRewriter(GraphEditor):
    def __init__(self, lite: LiteModel) -> None:
        super().__init__(lite, lite.main, "size")
        self.sizes = SizeArithmetic(self)
        self.early = {index for index in range(len(self.graph.tensors)) if self.sizes.numbers(index) is not None}
        self.lengths = set(filter(self._is_small_length, self.early))  # early, and never negative
        self.differences: dict[int, Difference] = {}  # for an early scalar that may be negative
        self.packed: dict[int, list[int]] = {}  # for an early vector, its scalars
        self.deciding = self._deciding_shapes() - self._nonlinear_sizes()

    def run(self) -> None:
        for operator in self.take_operators():
            if operator.kind == Operator.SLICE and -1 in self.shape(operator.inputs[0]):
                self._slice(operator)
            elif len(operator.outputs) == 1 and self._holds_sizes(operator.outputs[0]):
                self._compute(operator)
            else:
                self.keep(operator)
        self._drop_unread_sizes()

    def _deciding_shapes(self) -> set[int]:
        """Find the sizes that a shape may depend on. Those that only feed a guard's Gather can stay late."""
        found: set[int] = set()
        for operator in reversed(self.graph.operators):
            makes_data = operator.kind != Operator.GATHER and not all(map(self._holds_sizes, operator.outputs))
            if makes_data or operator.kind == Operator.RANGE or found.intersection(operator.outputs):
                found.update(index for index in operator.inputs if index >= 0 and self._holds_sizes(index))
        return found

    def _nonlinear_sizes(self) -> set[int]:
        """Find the sizes that hold a dim times itself, such as `seq * (seq + 1)`.

        Early arithmetic allocates as many elements as a size counts, which for these would dwarf every real tensor.
        """
        shapes: dict[int, int] = {}  # for a result of Shape, its operand
        dims = defaultdict[int, set[Hashable]](set)  # those that each size depends on
        found: set[int] = set()
        for operator in self.graph.operators:
            if len(operator.outputs) != 1 or not self._holds_sizes(result := operator.outputs[0]):
                continue
            if operator.kind == Operator.SHAPE:
                shapes[result] = operator.inputs[0]
            elif operator.kind in _PICK_FROM_THE_FIRST and operator.inputs[0] in shapes:
                dims[result] = {(shapes[operator.inputs[0]], *(self.sizes.numbers(operator.inputs[1]) or ()))}
            else:
                each = [dims[index] for index in operator.inputs]
                dims[result] = set().union(*each)
                if found.intersection(operator.inputs) or (operator.kind in _MULTIPLYING and each[0] & each[1]):
                    found.add(result)
        return found

    def _compute(self, operator: LiteOp) -> None:
        kind, operands, [result] = operator.kind, operator.inputs, operator.outputs
        if kind == Operator.PACK and self.early.issuperset(operands):
            self.sizes.join(list(map(self.sizes.vector, operands)), result)
            self.packed[result] = operands
        elif (number := self._arithmetic(operator)) is not None:
            self.op(Operator.GATHER, [self.sizes.vector(self.sizes.value(number)), self.sizes.integer(0)], result)
            self.differences[result] = number
            self.early.add(result)
            if self.sizes.is_length(number):
                self.lengths.add(result)
            return
        else:
            self.keep(operator)
            if kind != Operator.SHAPE and not (kind in _COMPUTED_EARLY and self.early.issuperset(operands)):
                return
        self.early.add(result)
        sources = operands[:1] if kind in _PICK_FROM_THE_FIRST else operands
        if kind == Operator.SHAPE or self.lengths.issuperset(sources):
            self.lengths.add(result)

    def _arithmetic(self, operator: LiteOp) -> Difference | None:
        """Compute a scalar early, if its operator and its operands allow it."""
        kind, [result], sizes = operator.kind, operator.outputs, self.sizes
        if kind not in _ARITHMETIC or self.shape(result) or result not in self.deciding:
            return None
        terms = list(filter(None, map(self._difference, operator.inputs)))
        is_early_product = kind == Operator.MUL and self.lengths.issuperset(operator.inputs)
        activation = getattr(operator.builtinOptions, "fusedActivationFunction", 0)
        if len(terms) < len(operator.inputs) or is_early_product or activation:
            return None
        if kind == Operator.NEG:
            return terms[0].negated()
        a, b = terms
        if kind in (Operator.FLOOR_DIV, Operator.FLOOR_MOD):
            if not sizes.is_length(b):
                return None
            quotient = sizes.floor_divide(a, b.plus)
            return quotient if kind == Operator.FLOOR_DIV else sizes.subtract(a, sizes.multiply(quotient, b))
        functions = {
            Operator.ADD: sizes.add,
            Operator.SUB: sizes.subtract,
            Operator.MUL: sizes.multiply,
            Operator.MAXIMUM: sizes.maximum,
            Operator.MINIMUM: sizes.minimum,
        }
        return functions[kind](a, b)

    def _difference(self, scalar: int) -> Difference | None:
        if numbers := self.sizes.numbers(scalar):
            return self.sizes.number(numbers[0]) if abs(numbers[0]) <= _LARGEST_TERM else None
        return self.differences.get(scalar) or (self.sizes.length(scalar) if scalar in self.lengths else None)

    def _slice(self, operator: LiteOp) -> None:
        """Replace a Slice, which is sized late whenever its input has a dynamic dim, with a StridedSlice."""
        source, begin, size = operator.inputs
        starts, counts = self._scalars(begin), self._scalars(size)
        if not starts or not counts or len(starts) > _HIGHEST_SLICED_RANK:
            return self.keep(operator)
        stops, whole_axes = [], 0
        for axis, (start, count) in enumerate(zip(starts, counts, strict=True)):
            if self.sizes.numbers(count) == [-1]:
                whole_axes |= 1 << axis
                stops.append(count)
            elif self.sizes.numbers(start) == [0]:
                stops.append(count)
            elif (first := self._difference(start)) and (length := self._difference(count)):
                stops.append(self.sizes.value(self.sizes.add(first, length)))
            else:
                return self.keep(operator)
        # Even constant ends are joined here, which keeps the operator from XNNPACK and its faults with dynamic dims.
        end = self.sizes.join(list(map(self.sizes.vector, stops)), self.like(size))
        operands = [source, begin, end, self.sizes.integer([1] * len(stops))]
        options = record(schema.StridedSliceOptionsT, endMask=whole_axes)
        self.op(Operator.STRIDED_SLICE, operands, operator.outputs[0], options)
        return None

    def _scalars(self, vector: int) -> list[int] | None:
        numbers = self.sizes.numbers(vector)
        return self.packed.get(vector) if numbers is None else list(map(self.sizes.integer, numbers))

    def _drop_unread_sizes(self) -> None:
        read, kept = set(self.graph.outputs), []
        for operator in reversed(self.graph.operators):
            is_size = len(operator.outputs) == 1 and self._holds_sizes(operator.outputs[0])
            if not is_size or operator.outputs[0] in read:
                read.update(operator.inputs)
                kept.append(operator)
        self.graph.operators = kept[::-1]

    def _holds_sizes(self, index: int) -> bool:
        return self.type(index) == Type.INT32 and len(self.shape(index)) <= 1

    def _is_small_length(self, constant: int) -> bool:
        return all(0 <= number <= _LARGEST_TERM for number in self.sizes.numbers(constant) or [-1])
