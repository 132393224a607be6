"""Write the solved sizes back into the graph, and rebuild the constants that carry them.

Reshape(x, [1, 13, 4, 8])   becomes   Reshape(x, Concat(1, Shape(input)[1], 4, 8))
Add(x, [0, 1, ..., 12])     becomes   Add(x, Range(0, seq))
Add(x, table[13, 32])       becomes   Add(x, table[:seq]), which raises past 13
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.model import Builder, all_graphs, onnx_type, set_operands
from ...results import FrozenNode
from ...shapes import expr as ex
from ...shapes.dims import input_dims
from ...shapes.expr import Dim
from ...shapes.facts import Facts
from ..arithmetic import DimArithmetic, settle_names
from .deciding import Choices
from .forms import Band, Ramp, as_band, as_ramp, is_uniform
from .lifting import Carrier, Operand, Tracer
from .scalars import Suspect

# A shorter slice of these operands would not be the same function of a shorter input.
_NOT_SLICEABLE = {
    "MatMul",
    "Gemm",
    "Einsum",
    "Reshape",
    "Flatten",
    "GatherND",
    "GatherElements",
    "ScatterND",
    "ScatterElements",
}


class UnrepairableError(Exception):
    """The message says which node, and why."""


class Rebuilder:
    def __init__(self, tracer: Tracer, choices: Choices) -> None:
        self.tracer, self.choices, self.equations, self.model = tracer, choices, tracer.equations, tracer.model
        self.arithmetic = DimArithmetic(self.model, input_dims(self.model.graph), Facts([]))
        self.repaired: list[FrozenNode] = []
        self._builders: dict[str, Builder] = {}

    def finish(self) -> None:
        for graph in all_graphs(self.model.graph):
            graph.nodes = [new for node in graph.nodes for new in (*self._before(node).nodes, node)]
        self.arithmetic.insert()
        settle_names(self.model)

    def _before(self, node: gs.Node) -> Builder:
        return self._builders.setdefault(node.name, Builder(self.model, f"{node.name}/freed"))

    def _resolved(self, dims: Sequence[Dim]) -> list[Dim]:
        for dim in dims:
            self.equations.keep(dim)
        return [self.equations.resolve(dim) for dim in dims]

    def operand(self, operand: Operand) -> None:
        node, written, solved = operand.context.node, self._resolved(operand.written), self._resolved(operand.lifted)
        if not all(map(ex.is_known, solved)) or all(a in (b, -1) for a, b in zip(written, solved, strict=True)):
            return
        if node.op == "Pad":
            self._forbid_cropping(operand, solved)
        info = self.tracer.analysis.info(node.inputs[operand.index])
        set_operands(node, operand.index, [self.arithmetic.tensor(solved, info.static_shape, info.dtype)])  # type: ignore[arg-type]
        node.attrs |= {"allowzero": 1} if node.op == "Reshape" else {}
        self.repaired.append(FrozenNode(node.name, node.op, str(written), [str(solved)]))

    def _forbid_cropping(self, operand: Operand, amounts: list[Dim]) -> None:
        """Padding up to a fixed length turns negative past it, and would cut the input silently."""
        context, shape = operand.context, self._resolved(operand.context.shape())
        axes = list(context.axes(3, len(shape)) or range(len(shape)))
        for axis, amount in zip(axes * 2, amounts, strict=True):
            if isinstance(amount, ex.Expr) and isinstance(limit := amount + shape[axis], int):
                builder = self._before(context.node)
                context.node.inputs[0] = self._exactly(
                    builder, builder.op("Slice", context.node.inputs[0], [0], [limit], [axis]), shape
                )

    def _exactly(self, builder: Builder, tensor: gs.Tensor, dims: Sequence[Dim]) -> gs.Tensor:
        """A Slice past the end is merely short; this Reshape then fails."""
        return builder.op("Reshape", tensor, self.arithmetic.vector(dims), allowzero=1)

    def suspect(self, suspect: Suspect) -> None:
        node = suspect.context.node
        if not (choice := self.choices.pick(node, f"the number {suspect.number:g}", suspect.readings())):
            return
        (dim, power), values = (
            suspect.meanings[choice - 1],
            self.tracer.analysis.info(node.inputs[suspect.index]).constant,
        )
        assert values is not None
        tensor = self.arithmetic.tensor([dim], values.shape, values.dtype)
        if power != 1:
            tensor = self._before(node).op("Pow", tensor, np.asarray(power, values.dtype))
        set_operands(node, suspect.index, [tensor])
        self.repaired.append(FrozenNode(node.name, node.op, f"{suspect.number:g}", [suspect.readings()[choice]]))

    def carrier(self, carrier: Carrier) -> None:
        node, values, dims = carrier.context.node, carrier.values, self._resolved(carrier.dims)
        moving = [axis for axis, dim in enumerate(dims) if isinstance(dim, ex.Expr)]
        if not moving or not all(map(ex.is_known, dims)):
            return
        builder, varying = self._before(node), [axis for axis in moving if not is_uniform(values, axis)]
        core = values[
            tuple(slice(1) if axis in moving and axis not in varying else slice(None) for axis in range(values.ndim))
        ]
        if not varying:
            tensor, form = self._fill(builder, carrier, core, dims, moving), "a fill"
        elif ramp := as_ramp(core, varying):
            tensor, form = self._ramp(builder, carrier, ramp, dims), "a range"
        elif band := as_band(core, varying):
            tensor, form = self._band(builder, band, values.shape, dims, varying), "a mask"
        else:
            tensor = self._table(builder, carrier, core, dims, varying)
            form = "a table, sliced, so " + " and ".join(f"{dims[axis]} <= {values.shape[axis]}" for axis in varying)
        if varying != moving or form == "a mask":
            tensor = builder.op("Expand", tensor, self.arithmetic.vector(dims))
        set_operands(node, carrier.index, [tensor])
        self.repaired.append(FrozenNode(node.name, node.op, f"a constant {list(values.shape)}", [f"{dims}: {form}"]))

    def _fill(
        self, builder: Builder, carrier: Carrier, core: np.ndarray, dims: list[Dim], moving: list[int]
    ) -> gs.Tensor:
        for axis in moving if core.dtype.kind in "if" and core.min() == core.max() else ():
            number, size = float(core.flat[0]), carrier.values.shape[axis]
            for power, text in ((1, f"{dims[axis]}"), (-1, f"1 / {dims[axis]}")):
                if size > 1 + (power > 0) and np.isclose(number, float(size) ** power, 1e-6, 0):
                    if self.choices.pick(carrier.context.node, f"a fill of {number:g}", [f"{number:g}", text]):
                        length = self.arithmetic.tensor([dims[axis]], [], core.dtype)
                        return length if power > 0 else builder.op("Reciprocal", length)
        return builder.tensor(np.array(core))

    def _positions(self, builder: Builder, dims: list[Dim], axis: int, dtype: np.dtype) -> gs.Tensor:
        steps = builder.op("Range", 0, self.arithmetic.tensor([dims[axis]], []), 1)
        spread = builder.op("Unsqueeze", steps, [a for a in range(len(dims)) if a != axis]) if len(dims) > 1 else steps
        return spread if dtype == np.int64 else builder.op("Cast", spread, to=onnx_type(dtype))

    def _ramp(self, builder: Builder, carrier: Carrier, ramp: Ramp, dims: list[Dim]) -> gs.Tensor:
        dtype, result = ramp.start.dtype, builder.tensor(np.array(ramp.start))
        for axis, step in ramp.steps.items():
            size, positions = carrier.values.shape[axis], self._positions(builder, dims, axis, dtype)
            length, last = self.arithmetic.tensor([dims[axis]], [], dtype), ramp.start + step * (size - 1)
            readings = {"it counts from a fixed start": positions}
            if ramp.start.any() and ((np.abs(last) <= np.abs(step)).all() or np.array_equal(ramp.start, step * size)):
                shift = builder.op("Sub", np.asarray(size, dtype), length)
                move = "Sub" if np.array_equal(ramp.start, step * size) else "Add"
                readings[f"its start moves with {dims[axis]}"] = builder.op(move, positions, shift)
            for less in (0, 1) if dtype.kind == "f" else ():
                if np.allclose(np.abs(step) * (size - less), 1) or np.allclose(last + step * (1 - less), -ramp.start):
                    scale = builder.op(
                        "Div", np.asarray(size - less, dtype), builder.op("Sub", length, np.asarray(less, dtype))
                    )
                    readings[f"its step is divided by {dims[axis] - less}"] = builder.op("Mul", positions, scale)
            choice = (
                self.choices.pick(
                    carrier.context.node, f"a range from {ramp.start.flat[0]:g} to {last.flat[0]:g}", list(readings)
                )
                if len(readings) > 1
                else 0
            )
            chosen = list(readings.values())[choice]
            scaled = chosen if step.size == 1 and step.item() == 1 else builder.op("Mul", chosen, np.array(step))
            result = (
                scaled
                if isinstance(result, gs.Constant) and ramp.start.size == 1 and not ramp.start.any()
                else builder.op("Add", result, scaled)
            )
        return result

    def _band(self, builder: Builder, band: Band, shape: Sequence[int], dims: list[Dim], axes: list[int]) -> gs.Tensor:
        rows, columns = (self._positions(builder, dims, axis, np.dtype(np.int64)) for axis in axes)
        offsets = builder.op("Sub", columns, rows)
        # With a cache the mask is wider than it is high, and its diagonal ends in the lower right corner.
        shift = dims[axes[1]] - dims[axes[0]] - (shape[axes[1]] - shape[axes[0]])
        shift = 0 if band.high in (0, -1) and shape[axes[0]] != shape[axes[1]] else shift
        inside = builder.op("LessOrEqual", offsets, self.arithmetic.tensor([shift + (band.high or 0)], []))
        if band.low is not None:
            inside = builder.op(
                "And", inside, builder.op("GreaterOrEqual", offsets, self.arithmetic.tensor([shift + band.low], []))
            )
        if band.inside.dtype == bool:
            return inside if band.inside else builder.op("Not", inside)
        return builder.op("Where", inside, band.inside, band.outside)

    def _table(
        self, builder: Builder, carrier: Carrier, core: np.ndarray, dims: list[Dim], axes: list[int]
    ) -> gs.Tensor:
        node = carrier.context.node
        plain = all(
            len(monomial) <= 1 and (c == 1 or not monomial)
            for axis in axes
            for monomial, c in ex.terms_of(dims[axis]).items()
        )
        indexes_data = (
            node.op == "Gather"
            and carrier.index == 1
            and self.equations.follows_frozen(carrier.context.shape()[carrier.context.axis()])
        )
        feeds = {reader.op for reader in node.outputs[0].outputs} if node.op == "Transpose" else {node.op}
        if not plain or indexes_data or feeds & _NOT_SLICEABLE:
            raise UnrepairableError(
                f"{node.op} node {node.name!r} has learnt values for exactly {[core.shape[axis] for axis in axes]} "
                f"positions along {[dims[axis] for axis in axes]}"
            )
        source = node.inputs[carrier.index] if core.shape == carrier.values.shape else np.array(core)
        sliced = builder.op(
            "Slice", source, [0] * len(axes), self.arithmetic.vector([dims[axis] for axis in axes]), axes
        )
        return self._exactly(
            builder, sliced, [dims[axis] if axis in axes else size for axis, size in enumerate(core.shape)]
        )
