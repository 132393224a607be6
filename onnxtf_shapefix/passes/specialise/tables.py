"""Precompute each positional tensor at every position, and store it in the smallest table that reproduces it.

    before   Shape -> Range -> Trilu -> ScatterND -> ... -> mask [1, 1, fresh, past + fresh]
    after    a constant, or Lookup(table, positions)

The model's own nodes compute the values, in a real runtime, so no way of building a mask or a bias has to be known.
Entries for keys after the token's own are never seen: `decoder.py` masks them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from ...analysis.shapes import expr as ex
from ...ir.model import Model, describe
from ...onnx_io.exporter import clone
from .fixed_shapes import drop_unread_inputs, refusal
from .step import FRESH, PAST, TOTAL, Step

Tensors = dict[str, np.ndarray]
# Gives a function that runs the model. That raises RuntimeError where the model fails.
Opener = Callable[[Model], Callable[[Tensors], Tensors]]
_MOST_ELEMENTS = 1 << 26
# The operands that hold sizes or places, not values.
SIZE_OPERANDS: Mapping[str, tuple[int, ...]] = {"Reshape": (1,), "Expand": (1,), "Split": (1,), "Slice": (1, 2, 3, 4)}


class Varies(Enum):
    """With what an entry varies, from the cheapest to keep."""

    NOT_AT_ALL = auto()  # a causal mask
    WITH_KEY = auto()  # Bloom's ALiBi
    WITH_DISTANCE = auto()  # a sliding window, T5's buckets
    WITH_POSITION = auto()  # rotary angles, and anything else


@dataclass
class Table:
    """One positional tensor. Its values are kept as [keys, the other axes flattened].

    A tensor without an axis of keys has one key.
    """

    shape: list[ex.Dim]
    last: np.ndarray  # the values at the last position
    possible: set[Varies] = field(default_factory=lambda: set(Varies))
    rows: np.ndarray | None = None  # [position, keys, the rest], where nothing less will do

    @property
    def varies(self) -> Varies:
        return min(self.possible, key=lambda kind: kind.value)

    def rule_out(self, values: np.ndarray) -> None:
        forms = {
            Varies.NOT_AT_ALL: np.broadcast_to(self.last[:1], values.shape),
            Varies.WITH_KEY: self.last[: len(values)],
            Varies.WITH_DISTANCE: self.last[-len(values) :],
        }
        self.possible -= {kind for kind in self.possible & set(forms) if not np.array_equal(values, forms[kind])}


class Tabulator:
    def __init__(self, step: Step, open_model: Opener) -> None:
        self.step, self.shapes = step, _frontier(step)
        model = clone(step.model)
        tensors = model.graph.tensors()
        model.graph.outputs = [tensors[name] for name in self.shapes]
        for tensor in model.graph.outputs:
            tensor.dtype = step.analysis.info(tensor).dtype
        model.graph.cleanup()
        drop_unread_inputs(model)
        self.inputs = [tensor.name for tensor in model.graph.inputs]
        self.run = open_model(model) if self.shapes else lambda feed: {}

    def longest_sequence(self, wanted: int) -> int:
        """Find how many positions the model has, up to `wanted`. Its table ends, whether or not the shapes show it."""
        low, high = 0, wanted + 1
        while high - low > 1:
            middle = wanted if high > wanted else (low + high) // 2
            low, high = (middle, high) if self._reaches(middle - 1) else (low, middle)
        if low < 2:
            raise refusal("its positions and masks cannot be computed for a sequence of two tokens")
        return low

    def tables(self, length: int) -> dict[str, Table]:
        tables = {name: Table(self.shapes[name], values) for name, values in self._at(length - 1)}
        for position in range(length):
            for name, values in self._at(position):
                tables[name].rule_out(values)
        dense = {name: table for name, table in tables.items() if table.varies is Varies.WITH_POSITION}
        for name, table in dense.items():
            if length * table.last.size > _MOST_ELEMENTS:
                raise refusal(
                    f"{name!r} needs a table of {length * table.last.size} values. Try a shorter --cache-length"
                )
            table.rows = np.zeros((length, *table.last.shape), table.last.dtype)
        for position in range(length if dense else 0):
            for name, values in self._at(position):
                if (rows := tables[name].rows) is not None:
                    rows[position, : len(values)] = values
        return tables

    def _reaches(self, position: int) -> bool:
        with contextlib.suppress(RuntimeError):
            results = self.run(self.step.feed(self.inputs, position))
            keys = {results[name].shape[shape.index(TOTAL)] for name, shape in self.shapes.items() if TOTAL in shape}
            return keys <= {position + 1} and self.step.allows(position, 1)
        return False

    def _at(self, position: int) -> Iterator[tuple[str, np.ndarray]]:
        try:
            results = self.run(self.step.feed(self.inputs, position))
        except RuntimeError as error:
            raise refusal(f"its positions and masks cannot be computed at position {position}: {error}") from None
        for name, values in results.items():
            shape = self.shapes[name]
            others = math.prod(dim for dim in shape if isinstance(dim, int))
            yield name, (np.moveaxis(values, shape.index(TOTAL), 0) if TOTAL in shape else values).reshape(-1, others)


def _counts_the_keys(step: Step, dim: ex.Dim) -> bool:
    """Whether a dim is the sequence's length. The end of a table has a long formula that only comes to that."""
    if isinstance(dim, int) or not ex.is_known(dim):
        return False
    samples = [{str(PAST): past, str(FRESH): fresh} for past in (1, 2, 5) for fresh in (1, 3)]
    return dim == step.total or all(ex.substitute(dim, sizes) == ex.substitute(step.total, sizes) for sizes in samples)


def _frontier(step: Step) -> dict[str, list[ex.Dim]]:
    """The positional tensors that are operands of nodes on data, with their shapes."""
    found = {}
    for node in step.model.graph.nodes:
        for index, tensor in enumerate(node.inputs if node.outputs[0].name in step.data else ()):
            if tensor.name not in step.positional or index in SIZE_OPERANDS.get(node.op, ()):
                continue
            shape = [TOTAL if _counts_the_keys(step, dim) else dim for dim in step.shape(tensor)]
            dynamic = [dim for dim in shape if not isinstance(dim, int)]
            is_plain = set(dynamic) <= {FRESH, TOTAL} and len(set(dynamic)) == len(dynamic)
            if step.analysis.info(tensor).shape is None or not is_plain:
                raise refusal(
                    f"{describe(node)} reads {tensor.name!r}, whose shape {shape} does not follow the sequence's"
                )
            found[tensor.name] = shape
    return found
