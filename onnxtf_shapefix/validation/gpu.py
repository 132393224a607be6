"""Check what a static file's manifest says about GPUs: on LiteRT's accelerator where there is one, and by ranges."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from ..errors import WorkerDiedError, WorkerError, brief
from ..formats.tflite_static.decoder import choose_chunk
from ..formats.tflite_static.dispatch import choose_signature, read_sizes
from ..formats.tflite_static.manifest import Manifest, read_manifest
from ..quantise.calibration import for_artifact
from ..results import OutputCheck
from ..runtime.accelerator import Placement, missing_accelerator
from ..runtime.runner import NotInstalledError, RemoteRunner, Tensors
from ..system.deferred import Deferred
from .comparator import run_comparison
from .comparison import Comparison, LoadedCandidate, Result
from .context import Context
from .metrics import COARSE, compare, compare_kinds
from .probes.plan import Probe
from .static.names import in_onnx_terms, signature_in
from .verdict import failure

Precision = Literal["float16", "float32"]
# Limits on the relative RMS error of an output. Twice the file's own error on the CPU is added.
LIMITS: dict[Precision, float] = {"float32": 1e-3, "float16": 0.03}
_CPU_ERRORS = 2
_REMEDIES = {"float16": "Convert it with --gpu float32", "float32": "Convert it with --gpu off, for CPUs only"}
_RUNNER = Deferred("formats.tflite_static.gpu_runner:GpuRunner")
_CHECK_RANGES = Deferred("formats.tflite_static.gpu_calibration:check_ranges")


def check_gpu(context: Context) -> list[Result]:
    if not context.format.has_fixed_shapes:
        return []
    manifest = in_onnx_terms(context, read_manifest(context.artifact.path))
    claim = context.options.gpu or manifest.gpu
    if claim not in LIMITS:
        return []
    results = [_check_ranges(context)] if claim == "float16" else []
    if any(result.objections for result in results):
        return results
    if not (reason := missing_accelerator()):
        try:
            return results + _on_accelerator(context, manifest, list(LIMITS) if results else ["float32"])
        except NotInstalledError as error:
            reason = str(error)
    if results:
        return [replace(results[0], notes=[f"its tensors stay within float16's range, but no GPU was run: {reason}"])]
    return [Result("looking for a GPU", notes=[f"no GPU was run: {reason}"])]


def _check_ranges(context: Context) -> Result:
    context.say("measuring its ranges for float16")
    name, signature = "ranges in float16", signature_in(context)
    samples = [for_artifact(probe.feed, signature) for probe in context.probes if probe.is_given]
    try:
        problem = context.worker.call(_CHECK_RANGES, context.artifact.path, samples)
    except WorkerError as error:
        problem = brief(error)
    reason = f"it cannot run in float16 on a GPU: {problem}. {_REMEDIES['float16']}."
    return Result(name, [failure("gpu", reason)] if problem else [])


def _on_accelerator(context: Context, manifest: Manifest, precisions: list[Precision]) -> list[Result]:
    expectations = context.comparison.expectations
    probes = _one_for_each_signature(manifest, expectations.probes)
    on_cpu = context.candidate.open(expectations)
    errors = _Errors(expectations.scales, probes, [on_cpu.run(probe.feed) for probe in probes])
    results: list[Result] = []
    for precision in precisions:
        if not any(result.objections for result in results):
            results.append(_run(context, probes, errors, precision))
    return results


def _one_for_each_signature(manifest: Manifest, probes: list[Probe]) -> list[Probe]:
    """The cheapest probe that reaches each signature, the cache's last place, and the user's own. Largest first."""
    usable = [p for p in probes if p.expected and not (p.skipped or p.edge_inputs or p.noisy or p.is_teacher_forced)]
    chosen: dict[object, Probe] = {}
    for probe in sorted(usable, key=lambda probe: (not probe.is_padded, probe.volume)):
        key: object
        if manifest.decoder:
            sizes, length = read_sizes(manifest, probe.feed, {"past": 0, "fresh": 1}), manifest.decoder.cache_length
            chunk = choose_chunk(sizes["fresh"] - 1, length - sizes["past"], manifest.chunks)
            key = chunk, not chunk and sizes["past"] == length - 1
        else:
            key = choose_signature(manifest, probe.sizes | ({manifest.batch: 1} if manifest.batch else {}))
        chosen.setdefault(id(probe) if probe.is_given else key, probe)
    return sorted(chosen.values(), key=lambda probe: -probe.volume)


def _run(context: Context, probes: list[Probe], errors: _Errors, precision: Precision) -> Result:
    name, runner_name = f"on the GPU accelerator in {precision}", f"the GPU accelerator in {precision}"
    context.say(f"running it {name}")
    context.worker.stop()  # the accelerator keeps its device for the life of a process
    expectations = replace(context.comparison.expectations, probes=probes)
    candidate = replace(context.candidate, runner=_RUNNER, options=replace(context.options, gpu=precision))
    try:
        runner = candidate.open(expectations)
        assert isinstance(runner.runner, RemoteRunner)
        placement: Placement = runner.runner.call("placement")
    except WorkerError as error:
        if not (isinstance(error, WorkerDiedError) or context.options.gpu):  # an error at loading misleads nobody
            raise NotInstalledError(f"the accelerator refuses this file ({brief(error)})") from None
        return Result(name, [failure("gpu", f"{runner_name} cannot load it: {brief(error)}. {_REMEDIES[precision]}.")])
    comparison = Comparison(
        name,
        LoadedCandidate(runner.run, narrows_types=True),
        expectations,
        COARSE,
        metric=lambda probe, output, values: errors.compare(probe, output, values, LIMITS[precision]),
    )
    result = run_comparison(comparison, context.say, runner_name)
    faults = [found for found in result.objections if found.kind == "fault"]
    objections = [replace(found, topic="gpu", reason=f"{found.reason}. {_REMEDIES[precision]}.") for found in faults]
    notes = (
        []
        if faults
        else [f"{len(probes)} probes matched in {precision} on the GPU accelerator, on {placement.adapter}"]
    )
    if placement.left_on_cpu:
        notes.append(f"{placement.left_on_cpu} operators stay on the CPU: {'; '.join(placement.reasons)}")
    return replace(result, objections=objections, notes=notes)


class _Errors:
    """Judges each output as a whole. GPUs sum in other orders, and do not round activations for integer weights."""

    def __init__(self, scales: dict[str, float], probes: list[Probe], on_cpu: list[Tensors]) -> None:
        self.scales = scales
        self.on_cpu = {
            (id(probe.feed), name): self._relative(probe, name, outputs[name])
            for probe, outputs in zip(probes, on_cpu, strict=True)
            for name, expected in (probe.expected or {}).items()
            if expected.dtype.kind == "f"
        }

    def compare(self, probe: Probe, name: str, actual: np.ndarray, limit: float) -> OutputCheck:
        assert probe.expected
        expected = probe.expected[name]
        if expected.dtype.kind != "f":
            return compare(name, actual, expected, COARSE, undefined=probe.undefined.get(name))
        if (check := compare_kinds(name, actual, expected)).problem:
            return check
        if (np.isfinite(expected) & ~np.isfinite(actual)).any():
            return OutputCheck(name, "NaN or Inf where the original is finite", mismatch="not finite")
        error = self._relative(probe, name, actual)
        limit += _CPU_ERRORS * self.on_cpu[id(probe.feed), name]
        check.share = error / limit
        if error > limit:
            check.mismatch, check.problem = "overall", f"off by {error:.2%} overall (the limit is {limit:.2%})"
        return check

    def _relative(self, probe: Probe, name: str, actual: np.ndarray) -> float:
        """The RMS error over the output's RMS, or over its usual magnitude if these few values happen to be small."""
        assert probe.expected
        counted = np.isfinite(probe.expected[name]) & ~probe.undefined.get(name, np.False_)
        have, want = (values[counted].astype(np.float64) for values in (actual, probe.expected[name]))
        size = max(float(np.linalg.norm(want)), self.scales.get(name, 0) * want.size**0.5)
        return float(np.linalg.norm(have - want)) / (size or 1)
