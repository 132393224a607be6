"""One artifact under validation, with the results so far. Every check is a function from a Context to its Results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ..formats import format_named
from ..formats.job import Artifact
from ..formats.record import Format
from ..ir.model import Model
from ..ir.signature import Signature
from ..options import Options
from ..runtime.runner import Tensors
from ..runtime.worker import Worker
from .baseline import Baseline
from .comparison import Comparison, Result, StoredCandidate
from .locate import Opener
from .probes.plan import Probe
from .reference.expectations import Expectations
from .reference.oracle import Oracle, Rounding, start_session
from .verdict import has_failure

T = TypeVar("T")
_SMALL_PROBES = 3


@dataclass(frozen=True)
class Conversion:
    """What is known only of artifacts that this run made."""

    fixed: Model
    signature: Signature
    converter: Callable[[str], Opener]  # converts other models to the same format
    failed_folder: Path
    # Converts the model with more outputs as an artifact was converted, but for the rounding of its weights. The two
    # then round their floats alike.
    rebuild: Callable[[Artifact, Model], Callable[[Tensors], Tensors]]


@dataclass(frozen=True)
class OwnProbes:
    """For an artifact that takes only some sizes: its probes, and the outputs that it promises for them."""

    plan: Callable[[Context], list[Probe]]
    restrict: Callable[[Context, Expectations], None]


@dataclass(frozen=True)
class Context:
    baseline: Baseline
    artifact: Artifact
    worker: Worker
    conversion: Conversion | None
    own_probes: OwnProbes | None = None
    results: list[Result] = field(default_factory=list, init=False)  # only validator.py adds to it
    _computed: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False)

    @property
    def options(self) -> Options:
        return self.baseline.options

    @property
    def format(self) -> Format:
        return format_named(self.artifact.format)

    @property
    def candidate(self) -> StoredCandidate:
        """The artifact in its format's usual runtime."""
        is_renamed = self.format.capabilities is not None
        signature = self.conversion.signature if self.conversion and is_renamed else None
        return StoredCandidate(
            self.format, self.artifact.path, signature, self.worker, self.options, self.format.runner
        )

    @cached_property
    def probes(self) -> list[Probe]:
        return self.own_probes.plan(self) if self.own_probes else self.baseline.probes

    @cached_property
    def expectations(self) -> Expectations:
        """The original's outputs, at full precision."""
        return self.expect(self.oracle()) if self.own_probes else self.baseline.expectations

    @property
    def main(self) -> Result:
        """The last result that ran every probe, or an empty one."""
        return next((result for result in reversed(self.results) if result.is_main), Result(""))

    @property
    def comparison(self) -> Comparison:
        """That of the main result. Checks that follow a strategy may rely on there being one."""
        assert self.main.comparison
        return self.main.comparison

    @property
    def has_run(self) -> bool:
        """Whether the main result is that of the artifact itself, and not of a copy."""
        return self.main.comparison is not None and self.main.comparison.candidate == self.candidate

    @property
    def has_failed(self) -> bool:
        return any(has_failure(result.objections) for result in self.results if not result.is_superseded)

    def once(self, compute: Callable[[Context], T]) -> T:
        """`compute(self)`, which is run only the first time."""
        if compute not in self._computed:
            self._computed[compute] = compute(self)
        return self._computed[compute]

    def say(self, message: str) -> None:
        self.options.say(f"{self.artifact.format}: {message}")

    def oracle(self, rounding: Rounding | None = None) -> Oracle:
        return self.baseline.oracle(rounding)

    def expect(self, oracle: Oracle) -> Expectations:
        """That oracle's outputs for this artifact's probes."""
        expectations = self.baseline.expect(self.probes, oracle, only_these=bool(self.own_probes))
        if self.own_probes:
            self.own_probes.restrict(self, expectations)
        return expectations

    def in_onnxruntime(self, worker: Worker) -> Opener:
        def open_model(model: Model) -> Callable[[Tensors], Tensors]:
            session = start_session(worker, model, self.options)
            return lambda feed: session.run({name: feed[name] for name in session.interface.inputs})

        return open_model

    def small_probes(self) -> list[Probe]:
        return small_probes(self.expectations.probes)


def small_probes(probes: list[Probe]) -> list[Probe]:
    """A few small probes, for checks that hold every intermediate tensor at once, or run the original many times."""
    ordinary = sorted((p for p in probes if p.expected and not (p.partial or p.optional)), key=lambda p: p.volume)
    if not ordinary:
        return []
    return [ordinary[len(ordinary) * step // (_SMALL_PROBES + 1)] for step in range(_SMALL_PROBES)]
