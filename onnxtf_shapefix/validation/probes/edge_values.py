"""Copies of an ordinary probe with values that random draws would not give. The graph says which are worth a run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import carries_values, is_data, keeps_values
from ...ir.operators import Trait, has, operator_of
from .plan import Probe, Scenario

Change = Callable[[gs.Variable, np.ndarray], np.ndarray]
_MOST_CONSTANTS = 8
_LIMITS = {"Clip", "Max", "Min", "Where"}
_INTEGER_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Mod", "Cast"}
_LARGE_INTEGER = 3000
_TIMESTAMP = 1_700_000_000_000


class EdgeValueInputs:
    def __init__(self, scenario: Scenario, base: Probe, has_default_tolerance: bool) -> None:
        """Very large and very small values need the default tolerance, which follows the noise that they bring."""
        self.scenario, self.base, self.flow = scenario, base, scenario.flow
        self.has_default_tolerance = has_default_tolerance
        self.random = np.random.default_rng([scenario.options.seed, 1])
        self.reals = [tensor for tensor in self._inputs("reals") if tensor.name not in self.flow.sets_sizes]

    def _inputs(self, *kinds: str) -> list[gs.Variable]:
        hints, roles = self.scenario.options.value_hints, self.scenario.roles
        held = {*self.base.flags, *(roles if "*" in hints else hints)}
        return [t for t in self.flow.graph.inputs if roles[t.name].kind in kinds and t.name not in held]

    def usual(self) -> Iterator[Probe]:
        reals, largest = self.reals, 8 if self.has_default_tolerance else 3
        yield from self._with("large values", reals, lambda _, values: largest * _with_extremes(values))
        if self.has_default_tolerance:
            yield from self._with("very large values", reals, lambda _, values: 100 * _with_extremes(values))
            yield from self._with("small values", reals, lambda _, values: 1e-3 * values)
        doubles = [t for t in reals if t.dtype == np.float64 and any(node.op != "Cast" for node in t.outputs)]
        yield from self._with("far from 0, as timestamps are", doubles, lambda _, values: _TIMESTAMP / 1000 + values)
        yield from self._with("at its thresholds", [t for t in reals if self._thresholds(t)], self._at_thresholds)
        jumping = [tensor for tensor in reals if tensor.name in self.flow.inputs_at_jumps]
        yield from self._with("exact ties", jumping, lambda _, values: np.rint(2 * values) / 2)
        yield from self._with("repeated ids", list(filter(self._is_more_than_an_index, self._inputs("ids"))), self._ids)
        yield from self._with("spread indices", self._indices_of_dynamic_axes(), self._spread)
        integers = [tensor for tensor in self._inputs("integers", "count") if tensor.name not in self.flow.sets_sizes]
        numbers = list(filter(self._is_plain_number, integers))
        compared = [tensor for tensor in integers if tensor not in numbers and self._thresholds(tensor)]
        yield from self._with("the integers that it looks for", compared, self._looked_for)
        yield from self._with("large integers", numbers, self._large_integers)
        wide = [tensor for tensor in numbers if tensor.dtype == np.int64 and self._needs_all_its_bits(tensor)]
        yield from self._with("integers past 32 bits", wide, self._timestamps)

    def further(self, constants: Sequence[float]) -> Iterator[Probe]:
        """To try while something is not reached. `constants` are those that the model's decisions compare with."""
        far = [math.copysign(2 * abs(c) + 4, c) for c in constants if abs(c) < 1e30][:_MOST_CONSTANTS]
        for centre in dict.fromkeys([4, -4, 0, *far, *(-value for value in far), 100, -100]):
            yield from self._with(f"values near {centre:g}", self.reals, _near(centre), keep_domain=False)
        for tensor in self.reals if len(self.reals) > 1 else ():
            for centre in (4, -4):
                yield from self._with(f"{tensor.name} near {centre:g}", [tensor], _near(centre), keep_domain=False)
        for constant in constants[:_MOST_CONSTANTS]:
            yield from self._with(f"values of {constant:g}", self.reals, _filled(constant), keep_domain=False)
        yield from self._with("zeros", self.reals, _filled(0), keep_domain=False)
        integers = [t for t in self._inputs("ids", "integers", "count") if t.name not in self.flow.sets_sizes]
        whole = [int(c) + step for c in constants[:_MOST_CONSTANTS] if 0 <= c < 1e9 for step in (0, 1)]
        for value in dict.fromkeys([0, *whole]):
            yield from self._with(f"integers of {value}", integers, _filled(value))

    def _with(self, label: str, tensors: list[gs.Variable], change: Change, keep_domain: bool = True) -> list[Probe]:
        base, feed = self.base, dict(self.base.feed)
        for tensor in tensors:
            values = change(tensor, feed[tensor.name])
            if keep_domain and (domain := self.scenario.domains.get(tensor.name)):
                values = domain(values)
            with np.errstate(over="ignore"):
                feed[tensor.name] = np.array(values, order="C").astype(tensor.dtype).reshape(feed[tensor.name].shape)
        edge_inputs = [tensor.name for tensor in tensors]
        return [replace(base.variation(label, feed), edge_inputs=edge_inputs, optional=True)] if tensors else []

    def _constants(self, uses: list[tuple[gs.Node, int]], wanted: Callable[[gs.Node], bool]) -> list[float]:
        """The other operands of those uses, where they are constant."""
        found: list[float] = []
        for node, index in (use for use in uses if wanted(use[0])):
            for tensor in (tensor for place, tensor in enumerate(node.inputs) if place != index and tensor.name):
                values = self.flow.analysis.info(tensor).constant
                if values is not None and values.dtype.kind in "fiu":
                    found += [value for value in values.reshape(-1)[:_MOST_CONSTANTS].tolist() if abs(value) < 1e30]
        return list(dict.fromkeys(found))[:_MOST_CONSTANTS]

    def _thresholds(self, tensor: gs.Variable) -> list[float]:
        uses = self.flow.uses(tensor)
        found = self._constants(uses, lambda node: has(node, Trait.COMPARES) or node.op in _LIMITS - {"Where"})
        found += self._constants(uses, lambda node: node.op == "NonMaxSuppression")[2:]
        found += [node.attrs.get("alpha", 1.0) for node, _ in uses if node.op == "ThresholdedRelu"]
        return found + [node.attrs.get("lambd", 0.5) for node, _ in uses if node.op == "Shrink"]

    def _at_thresholds(self, tensor: gs.Variable, values: np.ndarray) -> np.ndarray:
        """A third are at a threshold, and the others on both sides of one."""
        pool = np.array(self._thresholds(tensor))
        turns = np.arange(values.size).reshape(values.shape)
        centres = pool[turns // 3 % len(pool)]
        distances = np.abs(values) * np.maximum(np.abs(centres), 1) / 4
        return np.asarray(centres + distances * np.array([1, 0, -1])[turns % 3])

    def _is_more_than_an_index(self, tensor: gs.Variable) -> bool:
        def is_plain(node: gs.Node, index: int) -> bool:
            return keeps_values(node, index) or not carries_values(node, index) or node.op == "Gather"

        return not all(is_plain(*use) for use in self.flow.uses(tensor))

    def _ids(self, tensor: gs.Variable, values: np.ndarray) -> np.ndarray:
        """Also those that the model looks for. Each row keeps its first id, so that padding never hides all of it."""
        limit = self.scenario.roles[tensor.name].limit
        special = self._constants(self.flow.uses(tensor), lambda node: has(node, Trait.COMPARES))
        pool = [*values.flat[:2], *(int(c) + step for c in special for step in (0, 1) if 0 <= c + step < limit)]
        chosen = np.resize(np.repeat(pool, 2), values.shape)
        if values.ndim and values.shape[-1] > 1:
            chosen[..., 1:], chosen[..., 0] = chosen[..., :-1].copy(), values[..., 0]
        return chosen

    def _looked_for(self, tensor: gs.Variable, values: np.ndarray) -> np.ndarray:
        is_second = np.arange(1, values.size + 1).reshape(values.shape) % 2 == values.size % 2
        return np.where(is_second, np.resize(np.repeat(self._thresholds(tensor), 2), values.shape), values)

    def _indices_of_dynamic_axes(self) -> list[gs.Variable]:
        return [tensor for tensor in self._inputs("integers") if self.scenario.roles[tensor.name].limit == 1]

    def _spread(self, tensor: gs.Variable, values: np.ndarray) -> np.ndarray:
        return self.random.integers(0, max(min(self.base.sizes.values(), default=1), 1), values.shape)

    def _integer_uses(self, tensor: gs.Variable) -> list[tuple[gs.Node, int]]:
        return self.flow.uses(tensor, lambda node, index: keeps_values(node, index) or node.op in _INTEGER_ARITHMETIC)

    def _is_plain_number(self, tensor: gs.Variable) -> bool:
        """Not a size, an index, or a length that positions are compared with."""

        def is_positional(node: gs.Node, index: int) -> bool:
            if has(node, Trait.COMPARES):
                other = node.inputs[1 - index]
                return other.name not in self.flow.downstream(self.flow.graph.inputs) and bool(other.inputs)
            is_known = operator_of(node).rule is not None
            return not is_data(node, index) or not is_known

        uses = self._integer_uses(tensor)
        return not any(is_positional(*use) for use in uses)

    def _large_integers(self, tensor: gs.Variable, values: np.ndarray) -> np.ndarray:
        """With multiples of its divisors, and the constants that it is compared with."""
        uses, limits = self._integer_uses(tensor), np.iinfo(tensor.dtype)
        is_signed = self.scenario.roles[tensor.name].kind == "integers" and limits.min < 0
        chosen = self.random.integers(-_LARGE_INTEGER * is_signed, _LARGE_INTEGER, values.size)
        if divisors := self._constants(uses, lambda node: node.op in ("Div", "Mod")):
            multiples = np.resize(divisors, values.size) * self.random.integers(1, 50, values.size)
            chosen = np.where(np.arange(values.size) % 4 < 3, multiples, chosen)
        compared = self._constants(uses, lambda node: has(node, Trait.COMPARES) or node.op in _LIMITS - {"Where"})
        special = [constant + step for step in (0, 1, -1) for constant in compared][: values.size]
        chosen[: len(special)] = special
        return np.clip(chosen, limits.min, limits.max)

    def _needs_all_its_bits(self, tensor: gs.Variable) -> bool:
        """Whether it is worked on as an integer, and never comes to a function that such a value has no meaning in."""
        as_integer = self.flow.uses(tensor, lambda node, index: not self.flow.is_real(node.outputs[0]))
        return not any(self.flow.is_real(node.outputs[0]) for node, _ in as_integer)

    def _timestamps(self, tensor: gs.Variable, values: np.ndarray) -> np.ndarray:
        return _TIMESTAMP + self.random.integers(0, 1 << 34, values.shape)


def _with_extremes(values: np.ndarray) -> np.ndarray:
    """However few values there are, one is far up and one far down."""
    values = values.astype(np.float64)
    values.flat[:2] = (3, -3)
    return values


def _near(centre: float) -> Change:
    return lambda tensor, values: centre + values.astype(np.float64) * max(abs(centre), 1) / 16


def _filled(value: float) -> Change:
    return lambda tensor, values: np.full(values.shape, value)
