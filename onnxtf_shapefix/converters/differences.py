"""What a user of onnx2tf would expect otherwise, and is told in the run."""

from __future__ import annotations

from ..analysis.shapes.analysis import Analysis
from ..ir.model import all_nodes
from ..options import Options
from ..passes.channels_last import convolved_inputs

_ALWAYS_SPELLED_OUT = {"PRelu": "Max, Min and Mul", "GatherND": "a Gather"}


def differences(analysis: Analysis, options: Options) -> list[str]:
    notes, present = [], {node.op for node in all_nodes(analysis.model.graph)}
    if options.keep_layout and not options.channels_last:
        notes.append("-k, -kt and -kat change nothing without --channels-last: every input keeps its ONNX axis order")
    images = [] if options.channels_last else [n for n in convolved_inputs(analysis) if n not in options.keep_layout]
    if images:
        notes.append(f"{images[0]} keeps ONNX's channels-first order; --channels-last gives onnx2tf's NHWC")
    if "NonMaxSuppression" in present:
        notes.append(
            "NonMaxSuppression gives a row for each selected box, as ONNX does; "
            "onnx2tf's -tb tf_converter pads them to a fixed number unless it has -onwdt"
        )
    asked = options.handler_options.get("replace_to_pseudo_operators", ())
    notes += [
        f"-rtpo {op} changes nothing: it is always written as {form}"
        for op, form in _ALWAYS_SPELLED_OUT.items()
        if op.lower() in asked and op in present
    ]
    return notes
