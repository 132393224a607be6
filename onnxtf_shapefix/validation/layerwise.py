"""Check a model with quantised activations layer by layer.

One rounding that flips moves everything after it, so whole outputs cannot be compared tightly. Instead a copy of the
model is converted in which each quantiser's result is replaced by onnxruntime's. No layer then sees another's error.
"""

from __future__ import annotations

from ..errors import ShapefixError, WorkerError, brief
from ..onnx_io.exporter import clone
from ..runtime.worker import Worker
from .comparator import tolerance_for
from .comparison import Result
from .context import Context
from .io_mapping import InterfaceError
from .locate import Opener, exposing
from .metrics import compare
from .quantisers import are_quantised, quantised_activations, steps_apart, zero_points
from .substitution import Substitution
from .verdict import failure, inconclusive

_NAME = "layer by layer"
_NEEDS_OUR_CONVERSION = (
    "its activations are quantised, so outputs agree only roughly. Convert it with this tool, "
    "which checks it layer by layer, or accept it on its quality with --min-agreement."
)


def quantises_activations(context: Context) -> bool:
    return bool(quantised_activations(context.baseline.analysis))


def compare_layers(context: Context) -> list[Result]:
    context.worker.stop()
    if context.conversion is None:
        is_accepted = context.options.min_agreement is not None
        return [] if is_accepted else [Result(_NAME, [inconclusive("pieces", _NEEDS_OUR_CONVERSION)])]
    context.say("comparing layer by layer")
    worker = Worker(context.baseline.scratch)
    try:
        problem = _first_problem(context, context.in_onnxruntime(worker))
    except (WorkerError, ShapefixError, InterfaceError) as error:
        problem = brief(error)
    finally:
        worker.stop()
    note = "its activations are quantised, so it was compared roughly as a whole, and tightly layer by layer"
    return [Result(_NAME, [failure("pieces", f"{_NAME}, {problem}")] if problem else [], [note])]


def _first_problem(context: Context, in_onnxruntime: Opener) -> str | None:
    assert context.conversion
    analysis, model = context.baseline.analysis, clone(context.conversion.fixed)
    present = {tensor.name for node in model.graph.nodes for tensor in node.outputs}
    names = [name for name in quantised_activations(analysis) if name in present]
    zeros, tolerance = zero_points(model), tolerance_for(context.expectations, context.options)
    substitution = Substitution({name: analysis.infos[name].dtype for name in names})
    substitution.apply(model)
    run_original = in_onnxruntime(exposing(context.baseline.subject.model, names, keep_outputs=True))
    run_converted = context.conversion.converter(context.format.name)(model)
    for probe in context.small_probes():
        expected = run_original(probe.feed)
        outputs, own = substitution.split(run_converted(probe.feed | substitution.feed(expected)))
        quantised = [name for name in names if are_quantised(name, own, expected)]
        if problem := steps_apart(quantised, own, expected, zeros):
            return problem
        actual = outputs | own
        for name in sorted(actual.keys() - quantised):
            want = expected[name] if name in own or not probe.expected else probe.expected[name]
            if problem := compare(name, actual[name], want, tolerance, undefined=probe.undefined.get(name)).problem:
                return f"{name}: {problem}"
    return None
