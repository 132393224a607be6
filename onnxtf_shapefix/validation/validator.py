"""Check artifacts against one model. The oracle runs each probe once, for all of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ..formats.job import Artifact
from ..formats.running import Tensors
from ..options import Options
from ..results import ArtifactCheck, Objection
from ..shapes.analysis import Analysis
from ..system.worker import Worker
from .generation import Decoder
from .lower_precision import check_outputs
from .node_by_node import check_nodes
from .probes.planning import Probe, check_requests, plan_probes, scenarios
from .quantised.samples import text_samples
from .reference.expectations import Expectations, expect
from .reference.oracle import Oracle, Subject
from .trial import Conversion, Trial
from .verdict import decide, doubt, has_fault

__all__ = ["Conversion", "Validator"]


class Validator:
    def __init__(
        self, subject: Subject, analysis: Analysis, options: Options, scratch: Path, samples: Sequence[Tensors] = ()
    ) -> None:
        check_requests(analysis, options)
        self.samples = samples
        self.subject, self.analysis, self.options, self.scratch = subject, analysis, options, scratch
        self.cases = scenarios(analysis, options)
        self.decoder = Decoder(self.cases) if options.generate else None
        if options.text:
            text_samples(self.cases, options)  # a bad text or tokenizer is refused before the conversion

    @cached_property
    def probes(self) -> list[Probe]:
        return plan_probes(self.cases, self.options, self.subject.traced, self.samples)

    @cached_property
    def expectations(self) -> Expectations:
        return self.expect(self.probes, Oracle(self.subject, self.scratch, self.options))

    def consult_oracle(self) -> None:
        """Work out the expectations now, while something else is being waited for."""
        _ = self.expectations

    def expect(self, probes: list[Probe], oracle: Oracle, only_these: bool = False) -> Expectations:
        """With `only_these`, no probe of other sizes is added."""
        try:
            return expect(self.analysis, self.cases, probes, oracle, only_these)
        finally:
            oracle.close()

    def check(self, artifact: Artifact, worker: Worker, conversion: Conversion | None = None) -> ArtifactCheck:
        trial = Trial(self, artifact, worker, conversion, ArtifactCheck(artifact.format, str(artifact.path), "failed"))
        objections = _objections(trial)
        return decide(trial.check, objections)


def _objections(trial: Trial) -> list[Objection]:
    if problem := trial.expectations.problem:
        return [doubt("oracle", problem)]
    objections = check_outputs(trial)
    for own_check in trial.format.own_checks:
        if not has_fault(objections):
            objections += own_check(trial)
    trial.worker.stop()
    return objections + check_nodes(trial, has_fault(objections))
