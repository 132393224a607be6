"""Whether the probes made each output say something: finite values, and values that no constant would pass for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow, carries_values
from ...ir.model import producer
from ...ir.operators import Trait, has
from ...results import OutputCheck
from ..probes.plan import CoverageGoal, Probe

FINITE, VARIED = "finite values", "varied values"
# A saturated output may be allowed more than its own size, so it has to vary by a clear multiple of that.
_SATURATED_MARGIN = 10
_MOST_SOURCES = 4


def output_goals(flow: Flow) -> list[CoverageGoal]:
    cases = []
    for tensor in flow.graph.outputs:
        info = flow.analysis.info(tensor)
        if 0 not in (info.shape or ()):
            cases.append(CoverageGoal("output", tensor.name, FINITE))
            cases += [CoverageGoal("output", tensor.name, VARIED)] if sources_of(flow, tensor) else []
    return cases


def sources_of(flow: Flow, output: gs.Tensor) -> list[gs.Tensor]:
    """What to compare in place of an output that barely varies: the last products before it, or else its operands."""

    def sums_products(node: gs.Node | None) -> bool:
        return node is not None and has(node, Trait.CONTRACTS | Trait.CONVOLVES)

    if output.name not in flow.measured or sums_products(producer(output)):
        return []
    behind = flow.upstream([output], lambda node, index: carries_values(node, index) and not sums_products(node))
    in_main_graph = {tensor.name for node in flow.graph.nodes for tensor in node.outputs} - {output.name}
    usable = [t for t in behind.values() if t.name in in_main_graph and t.name in flow.measured and flow.is_real(t)]
    return ([tensor for tensor in usable if sums_products(producer(tensor))] or usable)[:_MOST_SOURCES]


def says_something(values: np.ndarray) -> bool:
    return bool(values.size) and (
        values.dtype.kind != "f" or bool(np.isfinite(values.flat[-1]) or np.isfinite(values).any())
    )


def reached_outputs(
    cases: Iterable[CoverageGoal],
    compared: Sequence[tuple[Probe, Mapping[str, OutputCheck]]],
    saturating: Sequence[str],
) -> set[CoverageGoal]:
    """`compared` has each probe that matched, with the tolerance of each of its outputs."""
    reached = set()
    for goal in (goal for goal in cases if goal.kind == "output"):
        name = goal.name
        answers = (
            (probe.expected[name], checks[name])
            for probe, checks in compared
            if probe.expected and name in checks and name not in probe.noisy and says_something(probe.expected[name])
        )
        margin = _SATURATED_MARGIN if name in saturating else 1
        if next(answers, None) if goal.outcome == FINITE else _varies(answers, margin):
            reached.add(goal)
    return reached


def _varies(answers: Iterable[tuple[np.ndarray, OutputCheck]], margin: float) -> bool:
    """Whether no one number is within the tolerance of them all."""
    least, most = np.inf, -np.inf
    for values, check in answers:
        finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        low, high = float(finite.min()), float(finite.max())
        least = min(least, low + check.rtol * abs(low) + margin * check.atol)
        most = max(most, high - check.rtol * abs(high) - margin * check.atol)
        if most > least:
            return True
    return False
