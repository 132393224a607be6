"""Decide whether the inputs of a model without a cache may be padded, and its rows run one by one.

A dim may be padded if both of these hold:

- At every reduction along it, the padding holds the reduction's neutral element, because of a mask or of the values
  that the inputs are padded with. The graph gives the reductions, and onnxruntime what reaches them, on extreme inputs.
- Padded and unpadded runs agree at the tolerance of the model's floats, on both sides of each threshold. This covers
  windows, shifts and sizes. A quantised model is run without its rounding, which would hide a difference.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.reductions import Neutral, Reduction, find_reductions
from ..analysis.roles import Role, special_ids
from ..analysis.shapes import expr as ex
from ..errors import WorkerError
from ..formats.tflite.precisions import INTEGER_BITS, static_precision
from ..formats.tflite_static.dispatch import fit
from ..ir.model import Model, all_nodes, describe
from ..ir.padding import Padding
from ..onnx_io.exporter import clone
from ..options import Options
from ..passes.activation_rounding import drop_activation_rounding
from ..passes.specialise.encoder import Encoder
from ..runtime.runner import Tensors
from ..validation.metrics import FLOAT16, FLOAT32, compare
from ..validation.probes.edge_values import EdgeValueInputs
from ..validation.probes.feeds import input_shapes
from ..validation.probes.plan import Probe, Scenario, scenarios
from ..validation.probes.sizes import Choice, Sizes
from ..validation.reference.expectations import computes_in_float16
from ..validation.reference.oracle import NoOracleError, Oracle, Subject
from ..validation.reference.padding import mark_undefined

Values = Mapping[str, float]  # what each input is padded with
_HIDING_BIAS = -1e9
_LOWEST_BIAS = float(np.finfo(np.float32).min)
_ALL = slice(None)
_NEGLIGIBLE = 1e-12
_NEGLIGIBLE_SCORE = -28  # its logarithm
_SHORT = 32  # the operands of all reductions are held at once, so they are taken at a short length
_ROWS = 3
_MODERATE = 50  # past this, the order of a sum may decide a near tie, so that two right runs differ


def decide_padding(fixed: Model, options: Options, scratch: Path) -> Padding:
    model = clone(fixed)
    keeps_rounding = static_precision(fixed, options, for_browser=False) not in INTEGER_BITS
    # A scale that is taken over the whole tensor is a reduction too, unless integer kernels replace it.
    if not (keeps_rounding and any(node.op == "DynamicQuantizeLinear" for node in all_nodes(model.graph))):
        drop_activation_rounding(model)
    encoder = Encoder(model, bool(options.static_lengths))
    if not (encoder.batch or encoder.lengths):
        return Padding()
    options.say("finding out whether inputs may be padded")
    with contextlib.closing(Oracle(Subject(None, model, model, {}), scratch, options)) as oracle:
        try:
            return _PaddingSearch(encoder, oracle, options).decide()
        except NoOracleError as error:
            return Padding(reasons=dict.fromkeys(encoder.analysis.dims.places, str(error)))


@dataclass(frozen=True)
class _Trial:
    """An input with its unpadded outputs, and the shapes that it is padded to."""

    probe: Probe
    shapes: Mapping[str, Sequence[int]]

    def padded(self, values: Values) -> Tensors:
        return {name: fit(given, self.shapes[name], values[name]) for name, given in self.probe.feed.items()}


class _PaddingSearch:
    def __init__(self, encoder: Encoder, oracle: Oracle, options: Options) -> None:
        self.encoder, self.oracle, self.options = encoder, oracle, options
        self.scenarios = scenarios(encoder.analysis, options)
        self.flow, self.roles = self.scenarios[0].flow, self.scenarios[0].roles
        self.signatures = list(encoder.choose_sizes(options.static_lengths).values())
        self.tolerance = FLOAT16 if computes_in_float16(encoder.analysis) else FLOAT32
        self.reductions = {dim: self._reductions(dim) for dim in filter(None, [encoder.batch, *encoder.lengths])}

    def decide(self) -> Padding:
        found = Padding()
        with contextlib.closing(self._observer):
            for values in self._candidate_values():
                # Other values are worth a full trial only if they allow a dim that the last ones did not.
                if found.values and all(self._why_not_padded(dim, values) for dim in found.reasons):
                    continue
                reasons = {dim: self._why_not_padded(dim, values) for dim in self.encoder.lengths}
                dims = tuple(dim for dim, reason in reasons.items() if not reason)
                if not found.values or len(dims) > len(found.dims):
                    found = Padding(None, dims, values, reasons={dim: why for dim, why in reasons.items() if why})
            found = self._with_conditions_on_others(self._with_conditions_on_masks(found))
        if (batch := self.encoder.batch) and (reason := self._why_rows_interact(batch)):
            return replace(found, reasons={**found.reasons, batch: reason})
        return replace(found, batch=batch)

    def _reductions(self, dim: str) -> list[Reduction]:
        found = (find_reductions(scenario.flow, scenario.roles, dim) for scenario in self.scenarios)
        return list({reduction.node.name: reduction for own in found for reduction in own}.values())

    def _candidate_values(self) -> Iterator[Values]:
        """Yield what the inputs might be padded with, the likeliest first."""
        ids = [tensor for tensor in self.flow.graph.inputs if self.roles[tensor.name].kind == "ids"]
        special = [{tensor.name: own} for tensor in ids for own in special_ids(self.encoder.analysis, tensor)]
        marks = [self.encoder.end_marks] if self.encoder.end_marks else []
        usual = {name: _hiding_value(role) for name, role in self.roles.items()}
        for fillers in [*marks, {}, *(own for own in special if own not in marks)]:
            yield usual | fillers
        if masks := self._shown_values:  # their polarity is only a guess
            yield usual | masks

    @cached_property
    def _shown_values(self) -> dict[str, int]:
        return {name: int(not role.inverted) for name, role in self.roles.items() if role.kind == "mask"}

    @cached_property
    def _planned(self) -> list[list[Choice]]:
        return [scenario.planner.automatic() for scenario in self.scenarios]

    @cached_property
    def _short(self) -> Sizes:
        """The first signature's sizes, or shorter ones if the model takes them."""
        first, encoder = self.signatures[0], self.encoder
        if not encoder.lengths:
            return first
        # Twice a model's least length leaves room for padding.
        wanted = max(_SHORT, 2 * encoder.nearest_length(1))
        return encoder.sizes_at(min(encoder.nearest_length(wanted), first[encoder.lengths[0]]))

    # Lengths.

    def _why_not_padded(self, dim: str, values: Values) -> str | None:
        for reduction in self.reductions[dim]:
            if reduction.neutral is Neutral.NOTHING or not reduction.candidates:
                return f"{describe(reduction.node)} would count the padding"
        if reached := self._first_reduction_reached(dim, self._observed_trials(dim, values), values):
            return f"padding would reach {describe(reached.node)}"
        return self._first_difference(self._confirmations(dim, values), values)

    @cached_property
    def _observer(self) -> Oracle:
        """The model with the operands of its reductions as further outputs."""
        found = [reduction for dim in self.encoder.lengths for reduction in self.reductions[dim]]
        dtypes = {t.name: self.encoder.analysis.info(t).dtype for r in found for t, _ in r.candidates}

        def expose(model: Model) -> None:
            tensors = model.graph.tensors()
            for name in dtypes.keys() - {tensor.name for tensor in model.graph.outputs}:
                if isinstance(tensor := tensors[name], gs.Variable):
                    tensor.dtype = dtypes[name]
                    model.graph.outputs.append(tensor)

        return self.oracle.variant(None, expose)

    def _first_reduction_reached(self, dim: str, trials: Iterable[_Trial], values: Values) -> Reduction | None:
        if not self.reductions[dim]:
            return None
        open_candidates = {r.node.name: list(r.candidates) for r in self.reductions[dim]}
        for trial in trials:
            try:
                real, padded = (
                    self._observer.run(feed, "original") for feed in (trial.probe.feed, trial.padded(values))
                )
            except WorkerError:
                continue  # the confirmation reports a failure that padding causes
            for reduction in self.reductions[dim]:
                left = open_candidates[reduction.node.name]
                left[:] = [(t, a) for t, a in left if _is_neutral(reduction.neutral, real[t.name], padded[t.name], a)]
                if not left:
                    return reduction
        return None

    def _observed_trials(self, dim: str, values: Values) -> Iterator[_Trial]:
        signature = self._short
        for scenario in self.scenarios:
            least = scenario.planner.smallest().get(dim, 1)
            for length in (least, least + 2, (least + signature[dim]) // 2):
                if base := self._probe(scenario, signature | {dim: length}, values):
                    yield from (self._trial(scenario, probe, signature) for probe in _with_edge_values(scenario, base))

    def _confirmations(self, dim: str, values: Values) -> Iterator[_Trial]:
        """Unmasked inputs: the planner's lengths, those with the most and the least padding, and edge values."""
        sizes = [signature[dim] for signature in self.signatures]
        for scenario, choices in zip(self.scenarios, self._planned, strict=True):
            planned = {choice.sizes.get(dim, 1) for choice in choices}
            lengths = sorted({*planned, *(size + 1 for size in sizes), sizes[0] - 1})
            for turn, length in enumerate(length for length in lengths if length < sizes[-1] and length not in sizes):
                signature = next(own for own in self.signatures if own[dim] > length)
                if base := self._probe(scenario, signature | {dim: length}, values):
                    probes = _with_edge_values(scenario, base, _MODERATE) if turn in (0, 2) else [base]
                    yield from (self._trial(scenario, probe, signature) for probe in probes)

    # Masks.

    def _with_conditions_on_masks(self, found: Padding) -> Padding:
        """Add what a row's own mask must be like. A token that sees no key averages over all, the padding too.

        In most models that takes a row with no token shown. In DeBERTa, or past ModernBERT's window, one hidden token
        is enough. Before the first shown token of a causal model, the original's outputs are undefined anyway.
        """
        shown = {name: 1 - int(found.values[name]) for name in self._shown_values if found.dims}
        if not shown:
            return found

        def reaches_a_reduction(part: slice) -> bool:
            trials = list(self._masked_trials(found, self._short, part))
            return any(self._first_reduction_reached(dim, trials, found.values) for dim in found.dims)

        first, parts = slice(1), (slice(-1, None), slice(0, None, 2))
        trials = itertools.chain(
            self._masked_trials(found, self._short, *parts), self._masked_trials(found, self.signatures[-1], first)
        )
        if reaches_a_reduction(first) or self._first_difference(trials, found.values):
            return replace(found, required=shown)
        hidden = self._masked_trials(found, self._short, slice(0))
        is_reached = reaches_a_reduction(slice(0)) or self._first_difference(hidden, found.values)
        return replace(found, hiding={name: (found.values[name],) * 2 for name in shown}) if is_reached else found

    def _with_conditions_on_others(self, found: Padding) -> Padding:
        """Likewise for the other inputs that can hide a whole row: additive masks, padding ids, and lengths."""
        hiding = dict(found.hiding)
        for name, role in self.roles.items() if found.dims else ():
            if role.kind in ("bias", "ids", "count"):
                value = _LOWEST_BIAS if role.kind == "bias" else max(found.values[name], 0)
                trials = [self._filled(trial, name, value) for trial in self._masked_trials(found, self._short, _ALL)]
                is_reached = any(self._first_reduction_reached(dim, trials, found.values) for dim in found.dims)
                if is_reached or self._first_difference(iter(trials), found.values):
                    hiding[name] = (_LOWEST_BIAS, _HIDING_BIAS / 2) if role.kind == "bias" else (value, value)
        return replace(found, hiding=hiding)

    def _filled(self, trial: _Trial, name: str, value: float) -> _Trial:
        feed = trial.probe.feed
        with np.errstate(over="ignore"):
            filled = np.full(feed[name].shape, value).astype(feed[name].dtype)
        return replace(trial, probe=trial.probe.variation("hidden", feed | {name: filled}))

    def _masked_trials(self, found: Padding, signature: Sizes, *shown_parts: slice) -> Iterator[_Trial]:
        """Inputs that fill three quarters of the signature, and whose masks show only these parts."""
        wanted = signature | {dim: max(signature[dim] * 3 // 4, 1) for dim in found.dims}
        for scenario in self.scenarios:
            sizes = scenario.planner.nearest({dim: wanted.get(dim, 1) for dim in scenario.planner.free}) or wanted
            base = self._probe(scenario, sizes, found.values)
            if base is None or any(sizes.get(dim, 0) > signature[dim] for dim in found.dims):
                continue
            probes = []
            for part in shown_parts:
                masks = {name: np.full_like(base.feed[name], found.values[name]) for name in self._shown_values}
                for name, mask in masks.items():
                    mask[..., part] = base.feed[name][..., part]
                probes.append(self._answered(base.variation("masked", base.feed | masks)))
            mark_undefined(scenario, probes, self.oracle)
            yield from (self._trial(scenario, probe, signature) for probe in probes)

    # Rows.

    def _why_rows_interact(self, batch: str) -> str | None:
        if self.reductions[batch]:
            return f"{describe(self.reductions[batch][0].node)} combines the rows"
        outputs, sizes = self.encoder.output_shapes, self._short | {batch: _ROWS}
        is_compared = False
        for scenario in self.scenarios:
            base = scenario.probe(Choice({dim: sizes.get(dim, 1) for dim in scenario.planner.free}, ""), "right")
            for probe in _with_edge_values(scenario, base, _MODERATE) if base.feed else ():
                if not (expected := self._answered(probe).expected):
                    continue
                is_compared = True
                for row in range(_ROWS):
                    feed = {n: _row(v, self.encoder.shapes[n], batch, row) for n, v in probe.feed.items()}
                    wanted = {n: _row(v, outputs[n] or (), batch, row) for n, v in expected.items()}
                    if name := self._differing_output(feed, replace(probe, expected=wanted), is_padded=False):
                        return f"a row alone gives another {name!r}"
        return None if is_compared else "no batch could be tried"

    # Running.

    def _probe(self, scenario: Scenario, sizes: Sizes, values: Values) -> Probe | None:
        """An input of these sizes whose masks hide nothing, if the model takes one."""
        free = {dim: sizes.get(dim, 1) for dim in scenario.planner.free}
        if min(free.values(), default=1) < 1 or not scenario.planner.allowed(free):
            return None
        probe = scenario.probe(Choice(free, ""))
        for name in self._shown_values.keys() & probe.feed.keys():
            probe.feed[name][...] = 1 - values[name]
        return probe if probe.feed else None

    def _trial(self, scenario: Scenario, probe: Probe, signature: Sizes) -> _Trial:
        free = {dim: signature.get(dim, 1) for dim in scenario.planner.free}
        return _Trial(probe, input_shapes(scenario.analysis, scenario.planner.complete(free)))

    def _answered(self, probe: Probe) -> Probe:
        with contextlib.suppress(WorkerError):
            probe.expected = probe.expected or self.oracle.run(probe.feed, "original")
        return probe

    def _first_difference(self, trials: Iterator[_Trial], values: Values) -> str | None:
        is_compared = False
        for trial in trials:
            if self._answered(trial.probe).expected:
                is_compared = True
                if name := self._differing_output(trial.padded(values), trial.probe, is_padded=True):
                    return f"padding changes {name!r}"
        return None if is_compared else "no shorter input could be tried"

    def _differing_output(self, feed: Tensors, probe: Probe, is_padded: bool) -> str | None:
        expected = probe.expected or {}
        try:
            outputs = self.oracle.run(feed, "original")
        except WorkerError:
            return next(iter(expected))
        for name, wanted in expected.items():
            actual, shape = outputs[name], self.encoder.output_shapes[name]
            if is_padded and shape is not None:  # a caller can cut back only the sizes that have a formula
                cut = [
                    w if ex.is_known(dim) else a for dim, w, a in zip(shape, wanted.shape, actual.shape, strict=True)
                ]
                actual = fit(actual, cut)
            if compare(name, actual, wanted, self.tolerance, undefined=probe.undefined.get(name)).problem:
                return name
        return None


def _hiding_value(role: Role) -> float:
    return _HIDING_BIAS if role.kind == "bias" else int(role.kind == "mask" and role.inverted)


def _with_edge_values(scenario: Scenario, base: Probe, largest: float = np.inf) -> list[Probe]:
    """The probe, and its variations with unusual values up to `largest`."""
    inputs = EdgeValueInputs(scenario, base, has_default_tolerance=True)
    variations = [*inputs.usual(), *(probe for probe in inputs.further(()) if not _sets_integers(probe))]
    return [base, *(p for p in variations if all(_magnitude(p.feed[name]) <= largest for name in p.edge_inputs))]


def _sets_integers(probe: Probe) -> bool:
    """Ids that are all 0 may all be padding, and a length of 0 hides everything."""
    return any(probe.feed[name].dtype.kind != "f" for name in probe.edge_inputs)


def _magnitude(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0)) if values.dtype.kind == "f" else 0


def _row(values: np.ndarray, shape: Sequence[ex.Dim], batch: str, row: int) -> np.ndarray:
    return values.take([row], shape.index(ex.symbol(batch))) if ex.symbol(batch) in shape else values


def _is_neutral(neutral: Neutral, real: np.ndarray, padded: np.ndarray, axes: tuple[int, ...]) -> bool:
    """Whether the entries that padding adds along these axes are neutral, beside the real entries of the others."""
    beside = tuple(slice(None) if axis in axes else slice(size) for axis, size in enumerate(real.shape))
    entries = padded[beside].astype(np.float64)
    is_added = np.ones(entries.shape, bool)
    is_added[tuple(map(slice, real.shape))] = False
    if not real.size or not np.isfinite(real).any():
        return True
    with np.errstate(invalid="ignore"):
        if neutral in (Neutral.ZERO, Neutral.ONE):
            holds = np.abs(entries - (neutral is Neutral.ONE)) <= _NEGLIGIBLE
        elif neutral is Neutral.HIGHEST:
            holds = entries >= real.max(axes, keepdims=True)
        elif neutral is Neutral.LOWEST:
            holds = entries <= real.min(axes, keepdims=True)
        else:
            holds = entries <= real.max(axes, keepdims=True) + _NEGLIGIBLE_SCORE
    return bool(holds[is_added].all())
