"""Check artifacts against one model. The oracle runs each probe once, for all of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ..analysis.dataflow import Flow
from ..analysis.shapes.analysis import Analysis
from ..formats.job import Artifact
from ..onnx_io.exporter import clone
from ..options import Options
from ..results import ArtifactCheck, Objection
from ..runtime.runner import Tensors
from ..runtime.worker import Worker
from ..system.disk_arrays import on_disk
from ..system.resources import return_freed_memory
from .context import Conversion, Trial
from .coverage.instrumented import TwinResult, check_twin
from .coverage.search import Explorer
from .coverage.summary import as_coverage, coverage_doubts, missing_cases
from .generation import Decoder
from .node_by_node import check_nodes
from .noise.fixed_noise import is_random, pin_noise
from .noise.statistics import check_statistics
from .probes.plan import Case, Probe, check_requests, plan_probes, scenarios
from .quantised.samples import text_samples
from .reference.expectations import Expectations, computes_in_halves, outline, with_evidence, with_probes
from .reference.oracle import NoOracleError, Oracle, Subject
from .reference.reference_outputs import Answerer
from .strategies import check_outputs
from .verdict import decide, doubt, has_fault

__all__ = ["Conversion", "Validator"]


class Validator:
    def __init__(
        self, subject: Subject, analysis: Analysis, options: Options, scratch: Path, samples: Sequence[Tensors] = ()
    ) -> None:
        check_requests(analysis, options)
        self.samples = samples
        self.subject, self.analysis, self.options, self.scratch = subject, analysis, options, scratch
        self.flow = Flow(analysis)
        self.cases = scenarios(analysis, options)
        self.decoder = Decoder(self.cases) if options.generate else None
        if options.text:
            text_samples(self.cases, options)  # a bad text or tokenizer is refused before the conversion
        self.twins: dict[tuple[str, frozenset[Case]], TwinResult] = {}  # the files of one format share a twin
        self._oracle = Oracle(subject, scratch, options)
        self._problem = ""

    @cached_property
    def probes(self) -> list[Probe]:
        """Those that were planned, and those that the original's answers to them led to. Each has its answers."""
        answerer, options = Answerer(self._oracle, self.flow), self.options
        planned = plan_probes(self.cases, options, self.subject.traced, self.samples)
        for probe in planned:  # a decoder's longest caches are hundreds of megabytes
            probe.feed = on_disk(probe.feed, self.scratch)
        return_freed_memory()
        is_plain = not computes_in_halves(self.analysis) and options.rtol is None and options.atol is None
        try:
            probes = answerer.answer_all(planned)
            for scenario in self.cases:
                probes += answerer.replacements(scenario, [p for p in probes if p.flags == scenario.flags])
            return Explorer(self.flow, self.cases, answerer).explore(probes, is_plain)
        except NoOracleError as error:
            self._problem = str(error)
            return planned

    @cached_property
    def expectations(self) -> Expectations:
        return self.expect(self.probes, self._oracle)

    def consult_oracle(self) -> None:
        """Work out the expectations now, while something else is being waited for."""
        _ = self.expectations

    def expect(self, probes: list[Probe], oracle: Oracle, only_these: bool = False) -> Expectations:
        """With `only_these`, no probe of other sizes is added."""
        known, answerer = outline(self.flow), Answerer(oracle, self.flow)
        explorer = Explorer(self.flow, self.cases, answerer)
        with contextlib.closing(self._oracle), contextlib.closing(oracle):
            if self._problem:
                return replace(known, problem=self._problem)
            try:
                answered = probes if oracle is self._oracle else answerer.answer_again(probes)
                if only_these:
                    explorer.watch(answered)
                known = with_probes(known, with_evidence(self.cases, answered, oracle, not only_these))
            except NoOracleError as error:
                return replace(known, problem=str(error))
        return replace(known, notes=list(oracle.notes), cases=explorer.cases)

    def check(self, artifact: Artifact, worker: Worker, conversion: Conversion | None = None) -> ArtifactCheck:
        if conversion and is_random(conversion.fixed):  # whatever is converted from it is compared value by value
            conversion = replace(conversion, fixed=clone(conversion.fixed))
            pin_noise(conversion.fixed)
        trial = Trial(self, artifact, worker, conversion, ArtifactCheck(artifact.format, str(artifact.path), "failed"))
        objections = _objections(trial)
        return decide(trial.check, objections)


def _objections(trial: Trial) -> list[Objection]:
    if problem := trial.expectations.problem:
        return [doubt("oracle", problem)]
    objections = check_outputs(trial)
    checks: list[Callable[[Trial], list[Objection]]] = [*trial.format.own_checks, _check_noise, _check_coverage]
    for check in checks:
        if not has_fault(objections):
            objections += check(trial)
    trial.worker.stop()
    return objections + check_nodes(trial, has_fault(objections))


def _check_noise(trial: Trial) -> list[Objection]:
    probes = [probe for probe, result in trial.compared() if probe.noisy and result.status == "match"]
    if not probes or trial.standard is None:
        return []
    trial.say("comparing its noise with the original's")
    trial.check.notes.append("it draws random numbers: what they reach was judged by its statistics over many runs")
    slack = trial.standard.tolerance.rms or 0.02
    return check_statistics(trial.candidate.open(trial.expectations), probes, trial.oracle(), slack)


def _check_coverage(trial: Trial) -> list[Objection]:
    assert trial.standard
    known, twin, twins = trial.standard.expectations, TwinResult(), trial.validator.twins
    missing = missing_cases(known, trial.check.probes)
    if trial.conversion:
        if (key := (trial.format.name, frozenset(missing))) not in twins:
            twins[key] = check_twin(trial, missing)
        twin = twins[key]
    trial.check.notes += twin.notes
    cases = [case for case in known.cases if case not in twin.impossible]
    trial.check.coverage = as_coverage(cases, missing, twin.reached)
    sizes_were_chosen = bool(trial.options.lengths or trial.options.dims)
    return twin.objections + coverage_doubts(trial.check.coverage, bool(trial.conversion), sizes_were_chosen)
