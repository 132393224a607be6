"""What is compared with what, and what came of it. Both are immutable, so no check can overwrite another's result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from ..formats.record import Format
from ..ir.signature import Signature
from ..options import Options
from ..results import Coverage, Fault, Generation, Objection, OutputCheck, ProbeCheck, Quality
from ..runtime.runner import RemoteRunner, Tensors
from ..runtime.worker import Worker
from ..system.deferred import Deferred
from .io_mapping import AdaptedRunner
from .metrics import Tolerance
from .probes.plan import Probe
from .reference.expectations import Expectations
from .reference.oracle import Oracle


class Runnable(Protocol):
    def run(self, feed: Tensors) -> Tensors: ...


class Candidate(Protocol):
    """What a comparison runs."""

    @property
    def narrows_types(self) -> bool:
        """Whether it has 32 bits for every integer."""

    def open(self, expectations: Expectations) -> Runnable: ...


@dataclass(frozen=True)
class StoredCandidate:
    """An artifact on disk, in one of the runtimes that its users load it with."""

    format: Format
    path: Path
    signature: Signature | None  # None for another tool's artifact, whose names have to be matched up
    worker: Worker
    options: Options
    runner: Deferred

    @property
    def narrows_types(self) -> bool:
        return self.format.narrows_types

    def open(self, expectations: Expectations) -> AdaptedRunner:
        """Load it. Raises WorkerError if that fails, and InterfaceError if it has the wrong inputs or outputs."""
        remote = RemoteRunner(self.worker, self.runner, self.path, self.options)
        return AdaptedRunner(remote, expectations.inputs, expectations.outputs, self.signature, self.narrows_types)


@dataclass(frozen=True)
class LoadedCandidate:
    """A model that is ready to run."""

    run: Callable[[Tensors], Tensors]
    narrows_types: bool = False

    def open(self, expectations: Expectations) -> Runnable:
        return self


@dataclass(frozen=True)
class Comparison:
    """Run a candidate on the probes, and compare its outputs with the expected ones."""

    name: str  # for the report, as in "against the original"
    candidate: Candidate
    expectations: Expectations  # the probes, and the reference's outputs for them
    tolerance: Tolerance
    # The reference itself. If given, it is run again after a miss, to measure the allowances of allowances.py.
    oracle: Oracle | None = None
    exact: Expectations | None = None  # the full-precision outputs, against which a loss of quality is measured
    # Replaces the tolerance. It takes a probe, an output's name and the candidate's values.
    metric: Callable[[Probe, str, np.ndarray], OutputCheck] | None = None


@dataclass(frozen=True)
class Result:
    """What one check found. The report keeps each."""

    name: str
    objections: Sequence[Objection] = ()  # the `probe` of each is an index into `probes`
    notes: Sequence[str] = ()
    comparison: Comparison | None = None
    probes: Sequence[ProbeCheck] = ()  # one for each of the comparison's, and then for its empty ones
    is_main: bool = False  # it ran every probe in the usual runtime. The last such result gives the artifact's probes
    quality: Quality | None = None
    generation: Generation | None = None
    coverage: Sequence[Coverage] = ()
    fault: Fault | None = None
    strategy: str = ""
    is_superseded: bool = False  # values differed, and another strategy took over; it does not count for the verdict

    def compared(self) -> list[tuple[Probe, ProbeCheck]]:
        """Each probe with its outcome."""
        return list(zip(self.comparison.expectations.probes if self.comparison else (), self.probes, strict=False))
