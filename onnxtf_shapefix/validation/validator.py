"""Check artifacts against one model. The oracle runs each probe once, for all of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..errors import ShapefixError, WorkerError, brief
from ..formats import format_named
from ..formats.job import Artifact
from ..formats.running import RemoteRunner, Tensors
from ..ir.model import Model
from ..ir.signature import Signature
from ..options import Options
from ..results import ArtifactCheck
from ..shapes.analysis import Analysis
from ..system.deferred import Deferred
from ..system.worker import Worker
from .adapting import AdaptedRunner, InterfaceError
from .compare import COARSE, Tolerance
from .generation import Decoder, compare_generation
from .judging import judge, tolerance_for
from .locate import Opener, locate
from .probes.planning import Probe, check_requests, plan_probes, scenarios
from .quantised.float_forms import write_unrounded
from .quantised.piecewise import check_pieces, quantised_activations
from .quantised.rounding import find_rounding, is_quantised_file
from .reference.expectations import Expectations, expect
from .reference.oracle import Oracle, Subject, start_session

_PIECEWISE_PROBES = 3


@dataclass(frozen=True)
class Conversion:
    """What is known only of artifacts that this run made."""

    fixed: Model
    signature: Signature
    converter: Callable[[str], Opener]  # converts other models to the same format
    failed_folder: Path


def open_artifact(
    check: ArtifactCheck,
    worker: Worker,
    artifact: Artifact,
    expectations: Expectations,
    signature: Signature | None,
    options: Options,
) -> AdaptedRunner | None:
    """None if it cannot be loaded or has the wrong interface; `check` then has the reason."""
    format = format_named(artifact.format)
    try:
        remote = RemoteRunner(worker, format.runner, artifact.path, options)
        runner = AdaptedRunner(remote, expectations.inputs, expectations.outputs, signature, format.narrows_types)
    except (WorkerError, InterfaceError) as error:
        check.reason = f"it cannot be used: {brief(error, 600)}"
        return None
    check.notes += runner.notes
    return runner


class Validator:
    def __init__(
        self, subject: Subject, analysis: Analysis, options: Options, scratch: Path, samples: Sequence[Tensors] = ()
    ) -> None:
        check_requests(analysis, options)
        self.samples = samples
        self.subject, self.analysis, self.options, self.scratch = subject, analysis, options, scratch
        self.cases = scenarios(analysis, options)
        self.decoder = Decoder(self.cases) if options.generate else None

    @cached_property
    def probes(self) -> list[Probe]:
        return plan_probes(self.cases, self.options, self.subject.traced, self.samples)

    @cached_property
    def expectations(self) -> Expectations:
        return self._expect(Oracle(self.subject, self.scratch, self.options))

    def consult_oracle(self) -> None:
        """Work out the expectations now, while something else is being waited for."""
        _ = self.expectations

    def _expect(self, oracle: Oracle) -> Expectations:
        try:
            return expect(self.analysis, self.cases, self.probes, oracle, self.options.say)
        finally:
            oracle.close()

    def check(self, artifact: Artifact, worker: Worker, conversion: Conversion | None = None) -> ArtifactCheck:
        check, options = ArtifactCheck(artifact.format, str(artifact.path), "failed"), self.options
        exact = expectations = self.expectations
        if exact.problem:
            return replace(check, verdict="unverified", reason=exact.problem)
        format = format_named(artifact.format)
        oracle = Oracle(self.subject, self.scratch, options, find_rounding(format, artifact.path))
        if oracle.rounding:
            expectations = self._expect(oracle)
            check.notes.append("compared with the original after rounding its weights the same way")
        own_signature = conversion.signature if conversion and format.capabilities is not None else None
        if not (runner := open_artifact(check, worker, artifact, expectations, own_signature, options)):
            return check
        pieces, quantised = quantised_activations(self.analysis), is_quantised_file(format, artifact.path)
        reference = exact if oracle.rounding or quantised or pieces else None
        tolerance = COARSE if quantised else tolerance_for(expectations, options)
        if own_floor := bool(quantised and artifact.unquantised and options.min_agreement is not None):
            tolerance = replace(COARSE, rms=math.inf)  # the user's floor takes the place of ours
        judge(check, runner, expectations, tolerance, options.say, reference, None if pieces else oracle)
        if check.verdict == "failed" and pieces and not quantised:
            quantised, tolerance = True, COARSE
            judge(check, runner, expectations, tolerance, options.say, reference)
        if self.decoder and check.verdict == "passed":
            self._generate(check, runner, oracle, tolerance)
        worker.stop()
        if quantised and check.verdict == "passed":
            self._check_pieces(check, artifact, pieces, conversion)
        elif artifact.unquantised and "overall" in check.reason:
            check.reason += ". To accept that much loss from quantising, set a floor of your own with --min-agreement."
        if own_floor and check.verdict == "passed" and check.quality is None:
            check.verdict, check.reason = "unverified", "no output has a top-1 to measure. Leave --min-agreement out."
        floor = options.min_agreement
        if check.verdict == "passed" and floor and check.quality and check.quality.top1_agreement < floor:
            check.verdict = "failed"
            check.reason = f"its top-1 agreement is {check.quality.top1_agreement:.1%}, under --min-agreement {floor:g}"
        elif conversion and not quantised and (check.verdict == "failed" or options.every_node):
            self._locate(check, expectations, conversion)
        return check

    def _generate(self, check: ArtifactCheck, runner: AdaptedRunner, oracle: Oracle, tolerance: Tolerance) -> None:
        assert self.decoder
        self.options.say(f"{check.format}: decoding {self.options.generate} tokens")
        try:
            check.generation = compare_generation(
                self.decoder, lambda feed, sizes: oracle.run(feed, oracle.source_for(sizes)),
                lambda feed, _: runner.run(feed), self.options.generate, tolerance,
            )  # fmt: skip
        finally:
            oracle.close()
        if check.generation.outcome == "fault":
            check.verdict, check.reason = "failed", check.generation.message

    def _in_onnxruntime(self, worker: Worker) -> Opener:
        def open_model(model: Model) -> Callable[[Tensors], Tensors]:
            session = start_session(worker, model, self.options)
            return lambda feed: session.run({name: feed[name] for name in session.interface.inputs})

        return open_model

    def _check_pieces(
        self, check: ArtifactCheck, artifact: Artifact, pieces: list[str], conversion: Conversion | None
    ) -> None:
        if conversion is None:
            if self.options.min_agreement is None:
                check.verdict = "unverified"
                check.reason = (
                    "its activations are quantised, so outputs agree only roughly. Convert it with this tool, "
                    "which checks it piece by piece, or accept it on its quality with --min-agreement."
                )
            return
        self.options.say(f"{check.format}: checking piece by piece")
        worker, tolerance = Worker(self.scratch), tolerance_for(self.expectations, self.options)
        try:
            if artifact.unquantised:
                problem = self._check_quantised_file(artifact, conversion.signature, worker)
            else:
                problem = check_pieces(
                    conversion.fixed, self.subject.model, pieces, self._small_probes(), tolerance,
                    self._in_onnxruntime(worker), conversion.converter(check.format),
                )  # fmt: skip
        except (WorkerError, ShapefixError) as error:
            problem = brief(error)
        finally:
            worker.stop()
        check.notes.append("its activations are quantised: checked roughly as a whole, and tightly piece by piece")
        if problem:
            check.verdict, check.reason = "failed", f"piece by piece, {problem}"

    def _small_probes(self) -> list[Probe]:
        """Every intermediate tensor of these is held at once."""
        probes = sorted((p for p in self.expectations.probes if p.expected and not p.partial), key=_volume)
        return [probes[len(probes) * step // (_PIECEWISE_PROBES + 1)] for step in range(_PIECEWISE_PROBES)]

    def _check_quantised_file(self, artifact: Artifact, signature: Signature, worker: Worker) -> str | None:
        """With its rounding undone it must match the original tightly, and each operator must only round."""
        expectations, options = self.expectations, self.options
        unrounded, check = self.scratch / "unrounded.tflite", ArtifactCheck(artifact.format, "", "failed")

        def opened(runner: Deferred, path: Path) -> AdaptedRunner:
            remote = RemoteRunner(worker, runner, path, options)
            return AdaptedRunner(remote, expectations.inputs, expectations.outputs, signature, False)

        worker.call(write_unrounded, artifact.path, artifact.unquantised, unrounded)
        tolerance, oracle = tolerance_for(expectations, options), Oracle(self.subject, self.scratch, options)
        judge(
            check,
            opened(format_named(artifact.format).runner, unrounded),
            expectations,
            tolerance,
            options.say,
            oracle=oracle,
        )
        if check.verdict != "passed":
            return f"with its rounding undone, {check.reason}"
        operators = opened(Deferred("validation.quantised.operator_runner:Runner"), artifact.path)
        for probe in self._small_probes():
            operators.run(probe.feed)
        return None

    def _locate(self, check: ArtifactCheck, expectations: Expectations, conversion: Conversion) -> None:
        wanted = ("mismatch", "crash") if check.verdict == "failed" else ("match",)
        pairs = zip(expectations.probes, check.probes, strict=True)
        probes = sorted(
            (p for p, result in pairs if p.expected and not p.partial and result.status in wanted), key=_volume
        )
        if check.verdict != "failed":  # every node of a model that passed: at sizes that hide no broadcast
            probes = [
                probe for probe in probes if min(probe.sizes.values(), default=2) > 1 and not probe.undefined
            ] or probes
        if not probes:
            return
        self.options.say(f"{check.format}: comparing node by node")
        worker = Worker(self.scratch)
        reference = conversion.fixed if self.subject.last_token else self.subject.model
        try:
            check.fault = locate(
                conversion.fixed, reference, probes[0], tolerance_for(expectations, self.options),
                self._in_onnxruntime(worker), conversion.converter(check.format),
                conversion.failed_folder / f"{check.format}_fault",
            )  # fmt: skip
        except (WorkerError, ShapefixError) as error:
            check.notes.append(f"could not compare node by node: {brief(error)}")
            check.verdict = "unverified" if check.verdict == "passed" else check.verdict
            return
        finally:
            worker.stop()
        if check.fault and check.verdict == "passed":
            check.verdict, check.reason = "failed", f"node {check.fault.node!r}: {check.fault.problem}"
        elif not check.fault:
            check.notes.append("node by node, every intermediate tensor matches")


def _volume(probe: Probe) -> int:
    return math.prod(size + 1 for size in probe.sizes.values())
