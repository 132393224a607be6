"""Compare intermediate tensors: to name the node behind a failure, or because -cotof asks for it."""

from __future__ import annotations

from ..errors import ShapefixError, WorkerError, brief
from ..results import Objection
from ..runtime.worker import Worker
from .comparator import tolerance_for
from .context import Trial
from .locate import locate
from .probes.plan import Probe
from .verdict import doubt, fault


def check_nodes(trial: Trial, has_failed: bool) -> list[Objection]:
    conversion, check, subject = trial.conversion, trial.check, trial.validator.subject
    if not (conversion and trial.standard and (has_failed or trial.options.every_node)):
        return []
    if trial.standard.tolerance.is_coarse or trial.is_followed or not (probe := _telling_probe(trial, has_failed)):
        return []
    trial.say("comparing node by node")
    worker = Worker(trial.validator.scratch)
    try:
        check.fault = locate(
            conversion.fixed, conversion.fixed if subject.last_token else subject.model, probe,
            tolerance_for(trial.expectations, trial.options), trial.in_onnxruntime(worker),
            conversion.converter(check.format), conversion.failed_folder / f"{check.format}_fault",
        )  # fmt: skip
    except (WorkerError, ShapefixError) as error:
        check.notes.append(problem := f"could not compare node by node: {brief(error)}")
        return [doubt("nodes", problem)]
    finally:
        worker.stop()
    if check.fault:
        return [fault("nodes", f"node {check.fault.node!r}: {check.fault.problem}")]
    check.notes.append("node by node, every intermediate tensor matches")
    return []


def _telling_probe(trial: Trial, has_failed: bool) -> Probe | None:
    """The smallest that failed; or the smallest at sizes that hide no broadcast."""
    wanted = ("mismatch", "crash") if has_failed else ("match",)
    probes = [probe for probe, result in trial.compared() if probe.expected and result.status in wanted]
    probes = [probe for probe in probes if probe.evidence in ("original", "repaired")]
    plain = [probe for probe in probes if min(probe.sizes.values(), default=2) > 1 and not probe.undefined]
    return min(
        probes if has_failed else plain or probes, key=lambda probe: (probe.optional, probe.volume), default=None
    )
