"""The probes of one model and the original's outputs for them. They are worked out once, for all its artifacts."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis.dataflow import Flow
from ..analysis.shapes.analysis import Analysis
from ..options import Options
from ..runtime.runner import Tensors
from ..system.disk_arrays import on_disk
from ..system.resources import return_freed_memory
from .coverage.search import CoverageSearch
from .probes.plan import Probe, check_requests, plan_probes, scenarios
from .reference.expectations import Expectations, outline, with_evidence, with_probes
from .reference.oracle import NoOracleError, Oracle, Rounding, Subject
from .reference.real_states import Encoded, encoder_states, use_real_states
from .reference.reference_outputs import ReferenceRunner


class Baseline:
    def __init__(
        self,
        subject: Subject,
        analysis: Analysis,
        options: Options,
        scratch: Path,
        samples: Sequence[Tensors] = (),
        encoded: Encoded | None = None,
    ) -> None:
        check_requests(analysis, options)
        self.subject = subject
        self.analysis = analysis
        self.options = options
        self.scratch = scratch
        self.samples = samples  # the calibration data
        self.encoded = encoded  # for the decoder of a pair
        self.flow = Flow(analysis)
        self.scenarios = scenarios(analysis, options)
        use_real_states(self.scenarios, self.oracle, encoded)
        self.shared: dict[Hashable, Any] = {}  # results of checks that hold for several artifacts
        self._oracle = self.oracle()
        self._problem = ""

    def oracle(self, rounding: Rounding | None = None) -> Oracle:
        """A new session of the original, with its weights rounded if asked. Close it after use."""
        return Oracle(self.subject, self.scratch, self.options, rounding)

    def encoder_states(self) -> np.ndarray | None:
        """What the model, which is an encoder, gives its decoder for one input."""
        return encoder_states(self.scenarios[0], self.oracle)

    @cached_property
    def probes(self) -> list[Probe]:
        """The planned probes and those that the coverage search added, each with the original's outputs."""
        reference, options = ReferenceRunner(self._oracle, self.flow), self.options
        planned = plan_probes(self.scenarios, options, self.subject.traced, self.samples)
        for probe in planned:  # a decoder's longest caches are hundreds of megabytes
            probe.feed = on_disk(probe.feed, self.scratch)
        return_freed_memory()
        has_default_tolerance = options.rtol is None and options.atol is None
        try:
            probes = reference.answer_all(planned)
            for scenario in self.scenarios:
                probes += reference.replacements(scenario, [p for p in probes if p.flags == scenario.flags])
            return CoverageSearch(self.flow, self.scenarios, reference).explore(probes, has_default_tolerance)
        except NoOracleError as error:
            self._problem = str(error)
            return planned

    @cached_property
    def expectations(self) -> Expectations:
        return self.expect(self.probes, self._oracle)

    def expect(self, probes: list[Probe], oracle: Oracle, only_these: bool = False) -> Expectations:
        """Run the probes in this oracle, and close it. With `only_these`, no probe of other sizes is added."""
        known, reference = outline(self.flow), ReferenceRunner(oracle, self.flow)
        search = CoverageSearch(self.flow, self.scenarios, reference)
        with contextlib.closing(self._oracle), contextlib.closing(oracle):
            if self._problem:
                return replace(known, problem=self._problem)
            try:
                answered = probes if oracle is self._oracle else reference.answer_again(probes)
                if only_these:
                    search.watch(answered)
                known = with_probes(known, with_evidence(self.scenarios, answered, oracle, not only_these))
                known.empty_probes = [] if only_these else reference.answer_empty(self.scenarios[0])
            except NoOracleError as error:
                return replace(known, problem=str(error))
        return replace(known, notes=list(oracle.notes), cases=search.cases)
