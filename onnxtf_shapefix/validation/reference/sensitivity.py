"""Measure how far the original's own outputs move when its weights and inputs change by 1 ULP.

Deep models amplify rounding errors a thousandfold on some inputs. No runtime can be closer than that there.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow, carries_values
from ...errors import WorkerError
from ...ir.builder import Builder
from ...ir.model import Model, operand
from ...ir.operators import Trait, has, operator_of
from ...ir.rewrite import rewrite_nodes
from ...ir.weights import release_pages_after
from ...runtime.runner import Tensors
from ...system.resources import return_freed_memory
from ..magnitudes import SMALL_RATIO, typical_magnitude
from ..metrics import distance
from ..probes.plan import Probe
from .instruments import PREFIX, rewrite_results
from .oracle import NoOracleError, Oracle, Rounding

_TRIALS = 2
# Runtimes work these out as a difference from 1, so a result near 0 is off by a bit of 1, not by a bit of itself.
_SATURATING = {
    "Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "Elu", "Selu", "Celu", "Mish", "Swish", "HardSigmoid", "HardSwish",
    "LogSoftmax", "Sin", "Cos",
}  # fmt: skip
_LAST_BIT_OF_ONE = 2.0**-23


def saturating_outputs(flow: Flow) -> list[str]:
    """The outputs whose error may be large beside their values, as a probability map's is near 0."""

    def keeps_the_error(node: gs.Node, index: int) -> bool:
        return carries_values(node, index) and not has(node, Trait.CONTRACTS | Trait.CONVOLVES | Trait.ATTENDS)

    reached = flow.downstream([node.outputs[0] for node in flow.nodes if node.op in _SATURATING], keeps_the_error)
    return [tensor.name for tensor in flow.graph.outputs if tensor.name in reached and flow.is_real(tensor)]


def _perturbed(values: np.ndarray, seed: int, whole_too: bool = False) -> np.ndarray:
    """Flip the last bit of half of the values. Whole numbers stay: they may be masks, counts or indices."""
    if values.dtype != np.float32 or values.ndim == 0:
        return values
    flips = np.random.default_rng([seed, *values.flat[:4].view(np.uint32)]).integers(0, 2, values.shape, np.bool_)
    may_move = np.isfinite(values) & (values != 0) if whole_too else np.rint(values) != values
    return (values.view(np.int32) ^ (flips & may_move)).view(np.float32)


def perturbed_feed(probe: Probe, seed: int, flow: Flow) -> Tensors:
    """Perturb the inputs, but none that is itself compared or rounded: every runtime sees the same bits of it."""
    moving = probe.feed.keys() - flow.inputs_at_jumps
    return probe.feed | {name: _perturbed(probe.feed[name], seed, name in probe.edge_inputs) for name in moving}


def perturbed_weights(oracle: Oracle, seed: int) -> Rounding:
    return lambda constant: _perturbed(oracle.rounding(constant) if oracle.rounding else constant.values, seed)


def _perturb_graph(flow: Flow, shift: float, model: Model) -> None:
    _shift_saturating(flow, shift, model)
    rewrite_nodes(model, partial(_stretch_scale, 1 + 2 * shift), PREFIX)


def _stretch_scale(factor: float, builder: Builder, node: gs.Node) -> None:
    """A statically quantised model may have no weight in floats. Its ties hang on its quantisers' scales."""
    form = operator_of(node).float_form
    position = form.result_scale if form else 1 if node.op == "QuantizeLinear" else None
    if position is not None and isinstance(scale := operand(node, position), gs.Constant) and scale.dtype == np.float32:
        node.inputs[position] = builder.tensor(scale.values * np.float32(factor))


def _shift_saturating(flow: Flow, shift: float, model: Model) -> None:
    results = [node.outputs[0] for node in flow.nodes if node.op in _SATURATING]
    names = {t.name for t in results if flow.analysis.info(t).dtype == np.float32 and t.name in flow.measured}

    def shifted(builder: Builder, tensor: gs.Tensor, name: str) -> gs.Tensor:
        return builder.op("Add", tensor, np.float32(shift))

    rewrite_results(model, names, shifted)


def baseline(probe: Probe, oracle: Oracle) -> Tensors:
    """The oracle's own answers. Those of a partial probe may come from elsewhere, and differ by more than noise."""
    if probe.expected and not probe.partial:
        return probe.expected
    return probe.as_expected(oracle.answer(probe.feed, probe.sizes))


def measure_sensitivity(probes: Sequence[Probe], oracle: Oracle) -> None:
    """Fills in each probe's `sensitivity` and `quiet_sensitivity`, unless it has them."""
    pending = [probe for probe in probes if probe.expected and not probe.sensitivity]
    for trial in range(_TRIALS if pending else 0):
        shift = partial(_perturb_graph, oracle.subject.flow, _LAST_BIT_OF_ONE * (-1) ** trial)
        perturbed = oracle.variant(perturbed_weights(oracle, trial), shift)
        try:
            for probe in pending:
                try:
                    feed = perturbed_feed(probe, trial, oracle.subject.flow)
                    record_movement(
                        probe, baseline(probe, oracle), probe.as_expected(perturbed.answer(feed, probe.sizes))
                    )
                except WorkerError:
                    continue  # nothing more is allowed for
        except NoOracleError:
            return
        finally:
            perturbed.close()
            oracle.close()
    return_freed_memory()


def record_movement(probe: Probe, before: Tensors, after: Tensors) -> None:
    sensitivity, quiet_sensitivity = dict(probe.sensitivity), dict(probe.quiet_sensitivity)
    for name, values in before.items():
        moved = quiet = 0.0
        if values.dtype.kind == "f" and values.shape == after[name].shape:
            gaps = np.where(probe.undefined.get(name, False), 0, np.nan_to_num(distance(after[name], values)))
            is_small = np.abs(values) <= (typical_magnitude(values) or 0) / SMALL_RATIO
            moved, quiet = float(gaps.max(initial=0)), float(gaps.max(initial=0, where=is_small))
        sensitivity[name] = max(moved, sensitivity.get(name, 0))
        quiet_sensitivity[name] = max(quiet, quiet_sensitivity.get(name, 0))
        release_pages_after(values)
    probe.sensitivity, probe.quiet_sensitivity = sensitivity, quiet_sensitivity
