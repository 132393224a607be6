"""Check the fixed ONNX file under onnxruntime's default optimisations, which is how its users run it.

Fusions change results, in the original too. So the file need not match there; it must be no worse than the original.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ..formats.onnx import FORMAT, OPTIMISING_RUNNER
from ..results import ProbeCheck
from .comparator import has_other_values, run_comparison, with_cheaper_probes
from .comparison import Comparison, LoadedCandidate, Result
from .context import Context
from .probes.plan import Probe
from .reference.oracle import NoOracleError

_NAME = "onnxruntime's default optimisations"
# Two fusions of one computation round differently, so errors of one order count as equal.
_NO_WORSE = 4


def check_optimised(context: Context) -> list[Result]:
    matched = [probe for probe, result in context.main.compared() if result.status == "match" and not probe.partial]
    if context.format is not FORMAT or not matched:
        return []
    comparison = replace(
        with_cheaper_probes(context.comparison, matched),
        name=f"under {_NAME}",
        candidate=replace(context.candidate, runner=OPTIMISING_RUNNER),
    )
    probes = comparison.expectations.probes
    result = run_comparison(comparison, runner_name=_NAME)
    if not result.probes:  # it did not load, which is a fault only if the original does
        return [result] if _in_the_original(context, comparison, probes[:1]) else []
    misses = {found.probe: found for found in result.objections if found.kind == "fault" and found.probe is not None}
    note = f"under {_NAME} it {'is no worse than the original' if misses else 'matches too'}"
    if any(probe.is_teacher_forced for probe in probes):  # those expected outputs hold for one set of fusions only
        misses = {index: found for index, found in misses.items() if not has_other_values(result.probes[index])}
        note = f"under {_NAME} its values are not compared, since the model is ill-conditioned"
    originals = _in_the_original(context, comparison, [probes[index] for index in misses])
    pairs = zip(misses, originals, strict=False)
    worse = [misses[index] for index, original in pairs if _is_worse(result.probes[index], original)]
    return [replace(result, objections=worse, notes=[] if worse else [note])]


def _in_the_original(context: Context, comparison: Comparison, probes: list[Probe]) -> list[ProbeCheck]:
    """Run the probes in the optimised original. Gives nothing if it does not load."""
    results: list[ProbeCheck] = []
    with contextlib.closing(context.oracle()) as oracle, contextlib.suppress(NoOracleError):
        oracle.runner = OPTIMISING_RUNNER
        for probe in probes:
            original = LoadedCandidate(lambda feed, sizes=probe.sizes: oracle.answer(feed, sizes))  # type: ignore[misc]
            expectations = replace(comparison.expectations, probes=[probe])
            results += run_comparison(Comparison("", original, expectations, comparison.tolerance)).probes
    return results


def _is_worse(result: ProbeCheck, original: ProbeCheck) -> bool:
    if "crash" in (result.status, original.status):
        return original.status != "crash"
    theirs = {output.name: output for output in original.outputs}
    return any(
        output.error > _NO_WORSE * theirs[output.name].error
        if output.mismatch in ("values", "overall") and theirs[output.name].mismatch in ("values", "overall", None)
        else not theirs[output.name].problem
        for output in result.outputs
        if output.problem
    )
