"""The fixed ONNX file under onnxruntime's default optimisations, which is how its users run it.

Fusions change results, in the original too. So the file need not match there; it must be no worse than the original.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from types import SimpleNamespace

from ..errors import WorkerError, brief
from ..formats.onnx import OPTIMISING_RUNNER
from ..results import Objection, ProbeCheck
from .comparator import Standard, judge, probe_faults
from .context import Trial
from .ill_conditioned.comparison import has_other_values
from .probes.plan import Probe
from .reference.oracle import NoOracleError
from .runners import cheaper_probes
from .verdict import fault

_NAME = "onnxruntime's default optimisations"
# Two fusions of one computation round differently, so errors of one order count as equal.
_NO_WORSE = 4


def check_optimised(trial: Trial) -> list[Objection]:
    assert trial.standard
    matched = [probe for probe, result in trial.compared() if result.status == "match" and not probe.partial]
    standard = replace(
        trial.standard, expectations=replace(trial.standard.expectations, probes=cheaper_probes(matched))
    )
    probes = standard.expectations.probes
    if not probes:
        return []
    try:
        results = judge(
            trial.candidate.open(standard.expectations, OPTIMISING_RUNNER), replace(standard, exact=None)
        ).probes
    except WorkerError as error:
        if _in_the_original(trial, standard, probes[0]) is None:
            return []
        return [fault("optimised", f"it does not load under {_NAME}, as the original does: {brief(error, 600)}")]
    missed = [
        (probe, result) for probe, result in zip(probes, results, strict=True) if result.status in ("mismatch", "crash")
    ]
    if trial.is_followed:  # its answers are those of one runtime with one set of fusions
        missed = [(probe, result) for probe, result in missed if not has_other_values(result)]
        trial.check.notes.append(f"under {_NAME} its values are not compared, since the original's are unstable")
    originals = _in_the_original(trial, standard, *(probe for probe, _ in missed)) if missed else []
    worse = [
        replace(r, runner=_NAME)
        for (_, r), original in zip(missed, originals or (), strict=False)
        if _is_worse(r, original)
    ]
    if not (worse or trial.is_followed):
        trial.check.notes.append(f"under {_NAME} it {'is no worse than the original' if missed else 'matches too'}")
    trial.check.probes += worse
    return probe_faults(worse, len(trial.check.probes) - len(worse))


def _in_the_original(trial: Trial, standard: Standard, *probes: Probe) -> list[ProbeCheck] | None:
    """None if the original does not load with the optimisations."""
    results = []
    with contextlib.closing(trial.oracle()) as oracle:
        oracle.runner = OPTIMISING_RUNNER
        for probe in probes:
            runner = SimpleNamespace(run=lambda feed, sizes=probe.sizes: oracle.answer(feed, sizes))
            try:
                results += judge(
                    runner, Standard(replace(standard.expectations, probes=[probe]), standard.tolerance)
                ).probes
            except NoOracleError:
                return None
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
