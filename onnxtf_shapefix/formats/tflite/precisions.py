"""Which precisions a run writes, and the form of the model that each is made from."""

from __future__ import annotations

from dataclasses import replace

from ...errors import BadInputError
from ...ir.model import Model, all_constants, all_nodes
from ...onnx_io.exporter import clone, pack, unpack
from ...options import Options
from ...passes.activation_rounding import drop_activation_rounding
from ...passes.integer_weights import expose_integer_weights, own_width
from ..job import Job

INTEGER_BITS = {"int8": 8, "int4": 4}
_MOST_WIDENED_ELEMENTS = 1 << 25


def dynamic_files(model: Model, options: Options) -> dict[str, str]:
    """Return the precision of each file with dynamic dims, by the ending of its name."""
    precisions = options.weights or filter(None, ["float32", "float16", own_width(model)])
    files = {precision: precision for precision in precisions} if "tflite" in options.to else {}
    if options.dynamic_range_quant or options.integer_quant:
        files["dynamic_range_quant"] = "int8"  # onnx2tf's name, which its -oiqt writes too
    return files


def static_precision(model: Model, options: Options, for_browser: bool) -> str:
    """Return the precision of a static file.

    float32 is exact, so it is the default. But a large quantised model would swell to a size that nobody ships, and a
    dynamically quantised one would be several times slower than its source.
    """
    if len(asked := set(options.weights)) > 1 and "tflite" not in options.to:
        raise BadInputError(f"a static format takes one precision, and --weights gives {len(asked)}. Choose one.")
    if options.weights:
        return options.weights[0]
    is_large = sum(constant.values.size for constant in all_constants(model.graph)) > _MOST_WIDENED_ELEMENTS
    is_dynamically_quantised = any(node.op == "DynamicQuantizeLinear" for node in all_nodes(model.graph))
    if not ((is_large or is_dynamically_quantised) and (own := own_width(model))):
        return "float32"
    return "int8" if for_browser else own  # on wasm, the kernel for 4 bits takes several times as long


def is_our_choice(model: Model, options: Options) -> bool:
    """Whether integer weights are written without being asked for, which gives their loss a tighter limit."""
    return not options.weights and own_width(model) is not None


def model_at(model: Model, precision: str) -> Model:
    """Return the model to lower. It is the very same one, unless a quantised model goes to integer kernels."""
    if precision not in INTEGER_BITS:
        return model
    changed = clone(model)
    if not drop_activation_rounding(changed) and not own_width(changed):
        return model
    expose_integer_weights(changed)
    return changed


def job_for_width(job: Job, precision: str) -> Job:
    """Return the job to trace for that precision."""
    if precision not in INTEGER_BITS:
        return job
    model = unpack(job.model)
    changed = model_at(model, precision)
    return job if changed is model else replace(job, model=pack(changed))
