"""Validate artifacts against one model, by the table in strategies.py."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..formats import format_named
from ..formats.job import Artifact
from ..onnx_io.exporter import clone
from ..results import ArtifactCheck
from ..runtime.worker import Worker
from .baseline import Baseline
from .comparator import has_other_values
from .comparison import Result
from .context import Context, Conversion
from .generation import ProbedDecoder
from .node_by_node import check_nodes
from .noise.fixed_noise import fix_noise, is_random
from .quantised.samples import text_samples
from .strategies import FIXED_SHAPE_PROBES, FURTHER_CHECKS, STRATEGIES, Check, OnCopy, Strategy
from .summary import summarise
from .verdict import inconclusive

__all__ = ["Conversion", "Validator"]


class Validator:
    def __init__(self, baseline: Baseline) -> None:
        """Raises BadInputError for an option that does not suit the model, so that no conversion is wasted."""
        self.baseline = baseline
        if baseline.options.generate:
            ProbedDecoder(baseline.scenarios)
        if baseline.options.text:
            text_samples(baseline.scenarios, baseline.options)

    def check(self, artifact: Artifact, worker: Worker, conversion: Conversion | None = None) -> ArtifactCheck:
        return summarise(artifact, self.judge(artifact, worker, conversion).results)

    def judge(self, artifact: Artifact, worker: Worker, conversion: Conversion | None = None) -> Context:
        """Run the checks. Their results are in the context."""
        if conversion and is_random(conversion.fixed):  # whatever is converted from it is compared value by value
            conversion = replace(conversion, fixed=clone(conversion.fixed))
            fix_noise(conversion.fixed)
        own_probes = FIXED_SHAPE_PROBES if format_named(artifact.format).has_fixed_shapes else None
        context = Context(self.baseline, artifact, worker, conversion, own_probes)
        _judge(context, FURTHER_CHECKS)
        worker.stop()
        context.results.extend(check_nodes(context))  # after a failure too: it names the node
        if reason := self.baseline.subject.unverified:
            context.results.append(Result("evidence for the freed sizes", [inconclusive("freed sizes", reason)]))
        return context


def _judge(context: Context, further: Iterable[Check]) -> None:
    _apply(next(strategy for strategy in STRATEGIES if strategy.applies(context)), context)
    if context.has_run:
        _run(further, context)


def _apply(strategy: Strategy, context: Context) -> None:
    first = len(context.results)
    _run(strategy.checks, context, strategy.name)
    values_differ = any(has_other_values(probe) for result in context.results[first:] for probe in result.probes)
    if values_differ and strategy.fallback and strategy.fallback.applies(context):
        context.results[first:] = [replace(result, is_superseded=True) for result in context.results[first:]]
        _apply(strategy.fallback, context)


def _run(checks: Iterable[Check | OnCopy], context: Context, strategy: str = "") -> None:
    for check in checks:
        if context.has_failed:
            return
        results = _judge_copy(check, context) if isinstance(check, OnCopy) else check(context)
        context.results.extend(replace(result, strategy=result.strategy or strategy) for result in results)


def _judge_copy(check: OnCopy, context: Context) -> list[Result]:
    with check.make(context) as copy:
        _judge(copy, check.further_checks)
    return [
        replace(
            result,
            name=f"{check.name}, {result.name}",
            objections=[replace(found, reason=f"{check.name}, {found.reason}") for found in result.objections],
        )
        for result in copy.results
    ]
