"""One artifact under check. Every kind of check is a function from a Trial to its objections."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..formats import format_named
from ..formats.job import Artifact
from ..formats.record import Format
from ..ir.model import Model
from ..ir.signature import Signature
from ..options import Options
from ..results import ArtifactCheck, Objection, ProbeCheck
from ..runtime.runner import Tensors
from ..runtime.worker import Worker
from .comparator import Standard
from .generation import compare_generation
from .io_mapping import AdaptedRunner
from .locate import Opener
from .probes.plan import Probe
from .reference.expectations import Expectations
from .reference.oracle import Oracle, Rounding, start_session
from .runners import Candidate
from .verdict import fault

if TYPE_CHECKING:
    from .validator import Validator

_SMALL_PROBES = 3


@dataclass(frozen=True)
class Conversion:
    """What is known only of artifacts that this run made."""

    fixed: Model
    signature: Signature
    converter: Callable[[str], Opener]  # converts other models to the same format
    failed_folder: Path


@dataclass
class Trial:
    validator: Validator
    artifact: Artifact
    worker: Worker
    conversion: Conversion | None
    check: ArtifactCheck  # checks add their notes and measurements to it; `decide` alone gives it a verdict
    standard: Standard | None = None  # the last that the artifact was held to
    is_followed: bool = False  # the original is unstable, and was made to follow the artifact's runtime

    @property
    def options(self) -> Options:
        return self.validator.options

    @property
    def format(self) -> Format:
        return format_named(self.artifact.format)

    @cached_property
    def candidate(self) -> Candidate:
        is_ours = self.conversion is not None and self.format.capabilities is not None
        signature = self.conversion.signature if self.conversion and is_ours else None
        return Candidate(self.format, self.artifact.path, signature, self.worker, self.options)

    @cached_property
    def probes(self) -> list[Probe]:
        return self.format.own_probes(self) if self.format.own_probes else self.validator.probes

    @cached_property
    def expectations(self) -> Expectations:
        """The original's answers, at full precision."""
        return self.expect(self.oracle()) if self.format.own_probes else self.validator.expectations

    def say(self, message: str) -> None:
        self.options.say(f"{self.artifact.format}: {message}")

    def oracle(self, rounding: Rounding | None = None) -> Oracle:
        return Oracle(self.validator.subject, self.validator.scratch, self.options, rounding)

    def expect(self, oracle: Oracle) -> Expectations:
        expectations = self.validator.expect(self.probes, oracle, only_these=bool(self.format.own_probes))
        if self.format.own_answers:
            self.format.own_answers(self, expectations)
        return expectations

    def hold_to(self, standard: Standard, decode_with: Oracle | None = None) -> list[Objection]:
        """Run the probes in each of the format's runners, and decode if asked to. Earlier results are replaced."""
        self.standard, self.check.generation = standard, None
        oracle = decode_with or standard.oracle or self.oracle()
        return self.candidate.judge(self.check, standard, lambda runner: self._decode(runner, oracle, standard))

    def _decode(self, runner: AdaptedRunner, oracle: Oracle, standard: Standard) -> list[Objection]:
        if not (decoder := self.validator.decoder):
            return []
        self.say(f"decoding {self.options.generate} tokens")
        try:
            self.check.generation = generation = compare_generation(
                decoder, lambda feed, sizes: oracle.run(feed, oracle.source_for(sizes)),
                lambda feed, _: runner.run(feed), self.options.generate, standard.tolerance,
            )  # fmt: skip
        finally:
            oracle.close()
        return [fault("decoding", generation.message)] if generation.outcome == "fault" else []

    def in_onnxruntime(self, worker: Worker) -> Opener:
        def open_model(model: Model) -> Callable[[Tensors], Tensors]:
            session = start_session(worker, model, self.options)
            return lambda feed: session.run({name: feed[name] for name in session.interface.inputs})

        return open_model

    def compared(self) -> list[tuple[Probe, ProbeCheck]]:
        """The probes of the last standard, each with its result."""
        return list(zip(self.standard.expectations.probes if self.standard else (), self.check.probes, strict=False))

    def small_probes(self) -> list[Probe]:
        return small_probes(self.expectations.probes)


def small_probes(probes: list[Probe]) -> list[Probe]:
    """A few, for checks that hold every intermediate tensor at once, or that run the original many times."""
    ordinary = sorted((p for p in probes if p.expected and not (p.partial or p.optional)), key=lambda p: p.volume)
    steps = range(_SMALL_PROBES if ordinary else 0)
    return [ordinary[len(ordinary) * step // (_SMALL_PROBES + 1)] for step in steps]
