"""Find the weights that a float16 file must keep in float32, to stay close to the exact original at every probe."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.dataflow import ORDERS, Flow
from ..analysis.shapes.analysis import analyse
from ..errors import BadInputError, WorkerError
from ..ir.model import Model, all_constants, all_nodes
from ..ir.operators import Trait, has
from ..ir.weights import release_pages
from ..onnx_io.exporter import clone
from ..quantise.precision import Fingerprint, fingerprint, is_reducible, underflows_float16
from ..runtime.runner import Tensors
from ..validation.baseline import Baseline
from ..validation.magnitudes import typical_magnitude
from ..validation.probes.plan import Probe, plan_probes
from ..validation.quantised.float16_file import FLOAT16_LIMIT, relative_errors
from ..validation.reference.routers import find_routers
from .widening import Sessions, widen

_TARGET = FLOAT16_LIMIT / 2  # leaves room for other inputs than these
# Up to this many weights, the probes are the validator's own, with its edge values. They run while TensorFlow loads.
_SMALL_MODEL = 1 << 22
# The cheapest probes always run, up to this many weights times positions. The others run only if an error comes
# near the target, or has grown with the size.
_CHEAP_WORK = 1 << 32
_FEWEST_PROBES = 3
_APPLIES_WEIGHT, _LINEAR = ("MatMul", "Gemm", "Einsum", "Gather", "Slice"), ("Mul", "Div", "Add", "Cast", "Concat")
_MOST_STEPS_TO_AN_ANGLE = 6
_NEAR_TARGET, _GROWTH = _TARGET / 2, 2.0


def find_harmed_weights(fixed: Model, sessions: Sessions) -> dict[str, Fingerprint]:
    """Return them by name. Where onnxruntime cannot run the model, they are only those that the graph shows."""
    harmed: dict[str, Fingerprint] = {}
    others: dict[str, Fingerprint] = {}
    elements = 0
    routing = _reaching_a_router(fixed)
    for constant in all_constants(fixed.graph):
        values = constant.values
        elements += values.size
        if values.dtype in (np.float32, np.float64) and not _scales_a_weight(constant) and is_reducible(values):
            is_harmed = constant.name in routing or underflows_float16(values) or _gives_angles(constant)
            (harmed if is_harmed else others)[constant.name] = _fingerprint(values)
            release_pages()
    if others:
        with contextlib.suppress(WorkerError, BadInputError):  # validation reports a model that cannot be run
            measure = _Float16Error(fixed, sessions, others, elements)
            sessions.baseline.options.say("checking its weights in float16")
            if _chooses_in_a_loop(fixed):
                return harmed | others if measure.largest_error(frozenset(others.values())) > _TARGET else harmed
            widened = widen(
                dict.fromkeys(others.values(), 1.0), elements, measure.largest_error, _TARGET, measure.error_on_failing
            )
            harmed |= {name: key for name, key in others.items() if key in widened}
    return harmed


def _scales_a_weight(constant: gs.Constant) -> bool:
    """Whether it holds the scales of a weight in blocks. Their product is narrowed only where that is exact."""
    readers = constant.outputs
    return bool(readers) and all(n.op == "DequantizeLinear" and isinstance(n.inputs[0], gs.Constant) for n in readers)


def _chooses_in_a_loop(model: Model) -> bool:
    """Whether a loop picks tokens. Any weight may tip a choice that changes all later steps, so none can be ranked."""
    bodies = (node.attrs["body"] for node in all_nodes(model.graph) if node.op in ("Loop", "Scan"))
    return any(node.op in ORDERS for body in bodies for node in all_nodes(body))


def _reaching_a_router(fixed: Model) -> set[str]:
    """Name the tensors that decide which experts run. Any rounding of them sends some token to another."""
    if not any(node.op == "TopK" for node in all_nodes(fixed.graph)):
        return set()
    flow = Flow(analyse(fixed))
    return set(flow.upstream(router.node.inputs[0] for router in find_routers(flow)))


def _gives_angles(weight: gs.Constant) -> bool:
    """Whether it holds frequencies. Their error grows with the positions or times that they multiply."""
    pending: list[tuple[gs.Tensor, int]] = [(weight, 0)]
    while pending:
        tensor, steps = pending.pop()
        for node in tensor.outputs:
            if node.op in ("Sin", "Cos"):
                return True
            is_linear = node.op in _LINEAR or has(node, Trait.REARRANGES) or (not steps and node.op in _APPLIES_WEIGHT)
            if is_linear and steps < _MOST_STEPS_TO_AN_ANGLE:
                pending.append((node.outputs[0], steps + 1))
    return False


def _fingerprint(values: np.ndarray) -> Fingerprint:
    return fingerprint(values.astype(np.float32, copy=False))


class _Float16Error:
    def __init__(self, fixed: Model, sessions: Sessions, weights: Mapping[str, Fingerprint], elements: int) -> None:
        self.fixed, self.sessions, self.weights = fixed, sessions, weights
        probes = sorted(_probes(sessions.baseline, elements), key=lambda probe: probe.volume)
        work = np.cumsum([probe.volume * elements for probe in probes])
        cheap = max(int((work <= _CHEAP_WORK).sum()), _FEWEST_PROBES)
        self.answered = self._answer(probes[:cheap])
        self.costly = probes[cheap:]
        self.failing: list[tuple[Probe, Tensors]] = []  # the smallest probes that float16 puts off
        self.scales = _usual_magnitudes([answer for probe, answer in self.answered if not probe.edge_inputs])

    def largest_error(self, narrowed: frozenset[Fingerprint]) -> float:
        errors = self._errors(narrowed, self.answered)
        if self.costly and (_NEAR_TARGET < max(errors, default=0) <= _TARGET or _grows(errors)):
            self.answered += self._answer(self.costly)
            self.costly = []
            errors = self._errors(narrowed, self.answered)
        if not self.failing:
            missed = [pair for pair, error in zip(self.answered, errors, strict=True) if error > _TARGET]
            self.failing = missed[:_FEWEST_PROBES]
        return max(errors, default=0.0)

    def error_on_failing(self, narrowed: frozenset[Fingerprint]) -> float:
        return max(self._errors(narrowed, self.failing), default=0.0)

    def _answer(self, probes: list[Probe]) -> list[tuple[Probe, Tensors]]:
        """Pair each probe with the exact outputs, unless the model refuses it."""
        answered = [(probe, probe.expected) for probe in probes if probe.expected]
        if unanswered := [probe for probe in probes if not probe.expected]:
            run = self.sessions.open(clone(self.fixed))
            for probe in unanswered:
                with contextlib.suppress(WorkerError):
                    answered.append((probe, run(probe.feed)))
        return answered

    def _errors(self, narrowed: frozenset[Fingerprint], answered: list[tuple[Probe, Tensors]]) -> list[float]:
        def rounded(constant: gs.Constant) -> np.ndarray:
            values = constant.values
            return (
                values.astype(np.float16).astype(values.dtype)
                if self.weights.get(constant.name) in narrowed
                else values
            )

        run, errors = self.sessions.open(clone(self.fixed), rounded), [0.0] * len(answered)
        for index, (probe, expected) in enumerate(answered):
            with contextlib.suppress(WorkerError):
                errors[index] = max(relative_errors(probe, run(probe.feed), expected, self.scales).values(), default=0)
        return errors


def _probes(baseline: Baseline, elements: int) -> list[Probe]:
    if elements > _SMALL_MODEL:
        planned = plan_probes(baseline.scenarios, baseline.options, baseline.subject.traced, baseline.samples)
        return [probe for probe in planned if probe.feed and not probe.past_bound]
    return [probe for probe in baseline.expectations.probes if probe.expected and not probe.partial]


def _usual_magnitudes(answers: list[Tensors]) -> dict[str, float]:
    found: dict[str, list[float]] = {}
    for outputs in answers:
        for name, values in outputs.items():
            if values.dtype.kind == "f" and (magnitude := typical_magnitude(values)):
                found.setdefault(name, []).append(magnitude)
    return {name: float(np.median(magnitudes)) for name, magnitudes in found.items()}


def _grows(errors: list[float]) -> bool:
    """Whether the larger probes have clearly larger errors than the smaller ones."""
    half = len(errors) // 2
    return half > 0 and max(errors[half:]) > _GROWTH * max(errors[:half])
