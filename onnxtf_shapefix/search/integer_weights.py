"""Plan a file with integer weights from the model's activations: which inputs to transform, and what to widen."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..analysis.shapes.analysis import analyse
from ..errors import WorkerError, brief
from ..formats.tflite.precisions import INTEGER_BITS, is_our_choice, model_at
from ..ir.model import Model, all_nodes
from ..ir.weights import release_pages
from ..onnx_io.exporter import clone
from ..passes.integer_weights import own_width
from ..passes.opsets import raise_opset
from ..passes.simplify.constant_folding import inline_decided_branches
from ..quantise.integers import from_floats
from ..quantise.model_weights import ModelWeight, find_weights
from ..quantise.outliers import InputTransform, WeightSample, choose_transform
from ..quantise.plan import IntegerPlan, WeightPlan, weight_key
from ..quantise.precision import Storage
from ..quantise.selection import Quantiser
from ..quantise.simulation import StoredWeight, fuse_transposes, simulate
from ..runtime.runner import Tensors
from ..validation.quantised.loss import DEFAULT_LIMIT, MOST_ROWS
from ..validation.quantised.quality import OutputPair, measure_quality
from ..validation.quantised.samples import calibration_feeds, gives_logits
from .widening import Sessions, widen

_BLOCKS_OPSET = 21  # from which DequantizeLinear takes blocks
_INPUT_ROWS, _WEIGHT_ROWS = 256, 96  # that each matmul is measured on
_MARGIN = 0.6  # of the limit, which must hold on other inputs too
_NEGLIGIBLE = 0.3  # of the limit: a model that loses less is left alone
_USUAL_ERROR = 1e-4  # the squared relative error of a lookup or a convolution, which are not measured alone


def plan_integers(fixed: Model, precision: str, sessions: Sessions) -> IntegerPlan:
    """Return the plan, which is empty if onnxruntime cannot run the model."""
    model = _runnable(model_at(fixed, precision), sessions.baseline.scenarios[0].values)
    weights = find_weights(model)
    total = sum(weight.matrix.values.size for weight in weights)
    quantiser = Quantiser(INTEGER_BITS[precision], own_width(fixed) is not None, total)
    if not (weights := [weight for weight in weights if quantiser.takes(weight.matrix)]):
        return IntegerPlan()
    sessions.baseline.options.say(f"planning its {precision} weights from their activations")
    try:
        return _Planner(model, weights, quantiser, sessions).plan(is_our_choice(fixed, sessions.baseline.options))
    except WorkerError as error:
        return IntegerPlan(problem=brief(error))


def _runnable(model: Model, flags: Tensors) -> Model:
    """Return the model in a form in which onnxruntime can give every matmul's input. It may be the same one."""
    needs_blocks = model.opset < _BLOCKS_OPSET and any("block_size" in node.attrs for node in all_nodes(model.graph))
    if needs_blocks or flags:
        model = clone(model)
    if needs_blocks:
        raise_opset(model, _BLOCKS_OPSET)
    if flags:  # only tensors of the main graph can be outputs
        inline_decided_branches(analyse(model, flags))
        model.graph.cleanup()
    return model


class _Planner:
    def __init__(self, model: Model, weights: list[ModelWeight], quantiser: Quantiser, sessions: Sessions) -> None:
        self.model, self.weights, self.quantiser, self.sessions = model, weights, quantiser, sessions
        self.are_logits = gives_logits(sessions.baseline)
        floats = (tensor.name for tensor in model.graph.outputs if np.dtype(tensor.dtype).kind == "f")
        self.output = next(floats, None)
        self.answered: list[tuple[Tensors, np.ndarray]] = []  # each feed with the exact values of that output
        self.transforms: dict[ModelWeight, InputTransform | None] = {}
        self.estimates = dict.fromkeys(weights, _USUAL_ERROR)
        self._stored: dict[tuple[ModelWeight, InputTransform | None], StoredWeight] = {}

    def plan(self, may_widen: bool) -> IntegerPlan:
        limit = self.sessions.baseline.options.max_loss
        limit = DEFAULT_LIMIT if limit is None else limit
        inputs = self._record_inputs(calibration_feeds(self.sessions.baseline))
        # A decoder's step waits for memory, so a transform costs it little. Other models are spared them if possible.
        if not self.are_logits and self._loss(self.weights) <= _NEGLIGIBLE * min(limit, DEFAULT_LIMIT):
            return IntegerPlan()
        with np.errstate(all="ignore"):  # a transform that overflows is never the best
            self._choose_transforms(inputs)
        widened, storage = self._widen(_MARGIN * limit) if may_widen else ([], None)
        entries = {}
        for weight in self.weights:
            key = weight_key(weight.matrix.values, weight.matrix.rows)
            entries[weight.name] = WeightPlan(key, self.transforms.get(weight), storage if weight in widened else None)
            release_pages()
        return IntegerPlan(entries, storage)

    def _record_inputs(self, feeds: Sequence[Tensors]) -> dict[str, np.ndarray]:
        """Run the exact model, and return some rows of each matmul's input."""
        model = clone(self.model)
        computed = {tensor.name: tensor for node in model.graph.nodes for tensor in node.outputs}
        dtypes = {name: weight.dtype for weight in self.weights for name in weight.matmul_inputs}
        outputs = {tensor.name: tensor for tensor in model.graph.outputs if tensor.name == self.output}
        for name in filter(computed.__contains__, dtypes):
            outputs[name] = computed[name]
            outputs[name].dtype = dtypes[name]
        model.graph.outputs = list(outputs.values())
        fuse_transposes(model, self.weights)
        run, random = self.sessions.open(model), np.random.default_rng(0)
        rows: dict[str, list[np.ndarray]] = {}
        for feed in feeds:
            with contextlib.suppress(WorkerError):  # the model may refuse a feed
                results = feed | run(feed)
                if self.output:
                    self.answered.append((feed, results[self.output]))
                for name in dtypes.keys() & results.keys():
                    rows.setdefault(name, []).append(results[name].reshape(-1, results[name].shape[-1]))
        return {name: _some_rows(np.concatenate(rows[name]), _INPUT_ROWS, random) for name in dtypes if name in rows}

    def _choose_transforms(self, inputs: Mapping[str, np.ndarray]) -> None:
        """Weights that multiply the same tensor share a transform, so that it is applied once."""
        groups: dict[tuple[str, ...], list[ModelWeight]] = {}
        for weight in self.weights:
            groups.setdefault(tuple(name for name in weight.matmul_inputs if name in inputs), []).append(weight)
        for names, weights in groups.items():
            if names and len(rows := np.concatenate([inputs[name] for name in names])):
                kept = [self.quantiser.keeps(weight.matrix) for weight in weights]
                may_change = not any(kept) and not any(weight.matrix.in_lookup for weight in weights)
                transform, error = choose_transform(rows, list(map(self._sample, weights, kept)), may_change)
                self.transforms |= dict.fromkeys(weights, transform)
                self.estimates |= dict.fromkeys(weights, error)
            release_pages()

    def _sample(self, weight: ModelWeight, is_kept: bool) -> WeightSample:
        bits = self.quantiser.bits_for(weight.matrix)
        rows = _some_rows(np.asarray(weight.matrix.values), _WEIGHT_ROWS, np.random.default_rng(0))
        return WeightSample(rows, lambda values: values if is_kept else from_floats(lambda: values, bits).dequantise())

    def _widen(self, target: float) -> tuple[list[ModelWeight], Storage | None]:
        """Return the weights that must be floats, and which floats."""
        widened = widen(self.estimates, self.quantiser.total, self._loss, target)
        if not widened:
            return [], None
        narrowed = [weight for weight in self.weights if weight not in widened]
        return widened, "float16" if self._loss(narrowed, in_float16=widened) <= target else "float32"

    def _loss(self, narrowed: Iterable[ModelWeight], in_float16: Iterable[ModelWeight] = ()) -> float:
        """Simulate the file in which these weights are integers, and return its loss."""
        if not self.output:
            return 0.0
        stored = {weight: self._store(weight) for weight in self.weights if weight in narrowed}
        model = clone(self.model)
        model.graph.outputs = [tensor for tensor in model.graph.outputs if tensor.name == self.output]
        run = self.sessions.open(model, simulate(model, stored | dict.fromkeys(in_float16, StoredWeight(None))))
        pairs = (OutputPair(run(feed)[self.output], exact) for feed, exact in self.answered)
        with np.errstate(all="ignore"):
            quality = measure_quality(self.output, pairs, self.are_logits, MOST_ROWS)
        loss = quality.loss if quality else 0.0
        return math.inf if math.isnan(loss) else loss

    def _store(self, weight: ModelWeight) -> StoredWeight:
        transform = self.transforms.get(weight)
        if (weight, transform) not in self._stored:
            integers = self.quantiser.own_integers(weight.matrix) or self.quantiser.round(weight.matrix, transform)
            self._stored[weight, transform] = StoredWeight(integers, transform if integers else None)
        return self._stored[weight, transform]


def _some_rows(matrix: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Return up to `count` of a matrix's finite rows, in float32."""
    chosen = np.sort(random.permutation(len(matrix))[:count])
    rows = np.ascontiguousarray(matrix[chosen], np.float32)
    return rows[np.isfinite(rows).all(1)]
