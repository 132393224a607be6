"""Judge an artifact in each way that its users run it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import WorkerError, brief
from ..formats.record import Format
from ..ir.signature import Signature
from ..options import Options
from ..results import ArtifactCheck, Objection
from ..runtime.runner import NotInstalledError, RemoteRunner
from ..runtime.worker import Worker
from ..system.deferred import Deferred
from .comparator import Standard, judge, probe_faults
from .io_mapping import AdaptedRunner, InterfaceError
from .probes.plan import Probe
from .reference.expectations import Expectations
from .verdict import fault, has_fault

# The usual runner has checked the arithmetic at every size. The others repeat the probes with answers up to this size,
_REPEATED_BYTES = 8 << 20
# and at least this many.
_LEAST_REPEATED = 6


@dataclass
class Candidate:
    """An artifact, and the means to load it."""

    format: Format
    path: Path
    signature: Signature | None  # None if it is someone else's, and has to be matched up
    worker: Worker
    options: Options
    _notes: list[str] = field(default_factory=list)  # from the last judgement

    def open(self, expectations: Expectations, runner: Deferred | None = None) -> AdaptedRunner:
        """Raises WorkerError if it cannot be loaded, and InterfaceError if it has the wrong inputs or outputs."""
        remote = RemoteRunner(self.worker, runner or self.format.runner, self.path, self.options)
        ports = expectations.inputs, expectations.outputs
        return AdaptedRunner(remote, *ports, self.signature, self.format.narrows_types)

    def judge(
        self,
        check: ArtifactCheck,
        standard: Standard,
        while_loaded: Callable[[AdaptedRunner], list[Objection]] = lambda runner: [],
    ) -> list[Objection]:
        """Fills in the probes and the quality of `check`. `while_loaded` checks more, if the outputs match."""
        check.notes, check.probes = [note for note in check.notes if note not in self._notes], []
        try:
            runner = self.open(standard.expectations)
        except (WorkerError, InterfaceError) as error:
            return [fault("loading", f"it cannot be used: {brief(error, 600)}")]
        judgement = judge(
            runner,
            standard,
            lambda message: self.options.say(f"{self.format.name}: {message}"),
            self.format.narrows_types,
        )
        check.probes, check.quality, objections = judgement.probes, judgement.quality, judgement.objections
        self._notes = [*standard.expectations.notes, *runner.notes, *judgement.notes]
        if not has_fault(objections):
            objections += while_loaded(runner)
        for name in list(self.format.runners)[1:]:
            if not has_fault(objections):
                objections += self._repeat(name, check, standard)
        check.notes += self._notes
        return objections

    def _repeat(self, name: str, check: ArtifactCheck, standard: Standard) -> list[Objection]:
        """Only the probes that fail here are added to the check."""
        expectations = replace(standard.expectations, probes=cheaper_probes(standard.expectations.probes))
        try:
            runner = self.open(expectations, self.format.runners[name])
        except NotInstalledError as error:
            self._notes.append(f"not run under {name}: {error}")
            return []
        except (WorkerError, InterfaceError) as error:
            return [fault("loading", f"it cannot be used under {name}: {brief(error, 600)}")]
        repeated = replace(standard, expectations=expectations, exact=None)
        results = judge(
            runner, repeated, lambda message: self.options.say(f"{name}: {message}"), self.format.narrows_types
        ).probes
        failed = [replace(result, runner=name) for result in results if result.status in ("mismatch", "crash")]
        if not failed:
            self._notes.append(f"{sum(result.status == 'match' for result in results)} probes matched under {name} too")
        check.probes += failed
        return probe_faults(failed, len(check.probes) - len(failed))


def cheaper_probes(probes: list[Probe]) -> list[Probe]:
    """In their order, since a runtime may keep something from one call to the next."""

    def answer_bytes(probe: Probe) -> int:
        return sum(values.nbytes for values in (probe.expected or {}).values())

    smallest = sorted(answer_bytes(probe) for probe in probes if probe.expected)[:_LEAST_REPEATED]
    return [probe for probe in probes if answer_bytes(probe) <= max([_REPEATED_BYTES, *smallest])]
