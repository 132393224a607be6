"""Compare intermediate tensors: to name the node behind a failure, or because -cotof asks for it."""

from __future__ import annotations

from ..errors import ShapefixError, WorkerError, brief
from ..runtime.worker import Worker
from .comparator import tolerance_for
from .comparison import Result
from .context import Context
from .locate import locate
from .probes.plan import Probe
from .verdict import failure, inconclusive

_NAME = "node by node"


def check_nodes(context: Context) -> list[Result]:
    conversion, subject = context.conversion, context.baseline.subject
    if not (conversion and context.has_run and (context.has_failed or context.options.every_node)):
        return []
    probe = _telling_probe(context, context.has_failed)
    if not probe or probe.is_teacher_forced or context.comparison.tolerance.is_coarse:
        return []
    context.say(f"comparing {_NAME}")
    worker, format = Worker(context.baseline.scratch), context.format.name
    try:
        fault = locate(
            conversion.fixed, conversion.fixed if subject.last_token else subject.model, probe,
            tolerance_for(context.expectations, context.options), context.in_onnxruntime(worker),
            conversion.converter(format), conversion.failed_folder / f"{format}_fault",
        )  # fmt: skip
    except (WorkerError, ShapefixError) as error:
        problem = f"could not compare {_NAME}: {brief(error)}"
        return [Result(_NAME, [inconclusive("nodes", problem)], [problem])]
    finally:
        worker.stop()
    if fault:
        return [Result(_NAME, [failure("nodes", f"node {fault.node!r}: {fault.problem}")], fault=fault)]
    return [Result(_NAME, notes=[f"{_NAME}, every intermediate tensor matches"])]


def _telling_probe(context: Context, has_failed: bool) -> Probe | None:
    """The smallest that failed; or the smallest at sizes that hide no broadcast."""
    wanted = ("mismatch", "crash") if has_failed else ("match",)
    probes = [probe for probe, result in context.main.compared() if probe.expected and result.status in wanted]
    probes = [probe for probe in probes if probe.evidence in ("original", "repaired")]
    plain = [probe for probe in probes if min(probe.sizes.values(), default=2) > 1 and not probe.undefined]
    return min(
        probes if has_failed else plain or probes, key=lambda probe: (probe.optional, probe.volume), default=None
    )
