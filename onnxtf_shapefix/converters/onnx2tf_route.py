"""How onnx2tf is to be called on a rewritten model, and what it cannot be asked. It is not imported here."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import BadInputError, ConversionError
from ..formats.record import Format, Writer
from ..ir.model import Model, is_float
from ..options import DECLARATIONS, Options

# keyword of onnx2tf.convert: its flag
_SWITCHES = {
    "not_use_onnxsim": "-nuo",  # it would undo the rewrite
    "not_use_opname_auto_generate": "-nuonag",  # it would declare the shapes again
    "disable_strict_mode": "-dsm",  # it would search for layouts
    "disable_group_convolution": "-dgc",  # a grouped Keras layer runs only under XLA
    "output_nms_with_dynamic_tensor": "-onwdt",
    "output_signaturedefs": "-osd",
}
# The keys of `handler_options` that the default converter has a use for.
_OF_BOTH_CONVERTERS = ("replace_to_pseudo_operators", "replacement_parameters", "switch_nms_version", "tflite_backend")
FILE_KEYWORDS = ("output_h5", "output_keras_v3", "output_weights")
PASSED_KEYWORDS = (
    *FILE_KEYWORDS,
    "enable_batchmatmul_unfold",
    "enable_rnn_unroll",
    "disable_suppression_flextranspose",
    "disable_suppression_flexstridedslice",
    "number_of_dimensions_after_flextranspose_compression",
    "number_of_dimensions_after_flexstridedslice_compression",
)
_FORMATS = ("saved_model", "tflite", "onnx")
TOO_OLD = (
    "onnx2tf 1, which Python 3.11 gets, transposes every tensor whose shape is not declared, and the rewrite declares "
    "none. Use onnx2tf 2, on Python 3.12 or later"
)


def is_too_old() -> bool:
    return importlib.metadata.version("onnx2tf").startswith("1.")


def keywords(model: Model) -> dict[str, Any]:
    given = {"tflite_backend": "tf_converter", "keep_shape_absolutely_input_names": _input_names(model)}
    return dict.fromkeys(_SWITCHES, True) | given


def arguments(model: Model) -> list[str]:
    """The same for its command line, without -i and -o."""
    kept = ["-kat", *_input_names(model)] if model.graph.inputs else []
    return [*kept, "-tb", "tf_converter", *_SWITCHES.values()]


def _input_names(model: Model) -> list[str]:
    """As onnx2tf respells them before it looks them up."""
    names = [tensor.name.replace(":", "__") for tensor in model.graph.inputs]
    return [f"wa{name}" if name.startswith("/") else name for name in names]


def require_no_keywords(options: Options) -> None:
    if passed := [keyword for keyword in PASSED_KEYWORDS if options.handler_options.get(keyword)]:
        raise BadInputError(f"--{passed[0]} is a matter of onnx2tf's own conversion. Add --converter onnx2tf.")


def require_possible(options: Options, requested: Sequence[tuple[Format, Writer]]) -> None:
    given = options.handler_options
    for format, writer in requested:
        if format.name not in _FORMATS or writer.option not in (None, "dynamic_range_quant"):
            asked = DECLARATIONS[writer.option].flags[0] if writer.option else f"--to {format.name}"
            raise BadInputError(f"{asked} needs the default converter. Leave --converter onnx2tf out.")
    if given.get("replacement_parameters"):
        raise BadInputError("-prf corrects onnx2tf's layouts, and the rewrite leaves it none to guess. Leave -prf out.")
    if unknown := sorted(set(given) - {*PASSED_KEYWORDS, *_OF_BOTH_CONVERTERS}):
        raise BadInputError(f"{unknown[0]} cannot be passed to onnx2tf. These can: {', '.join(PASSED_KEYWORDS)}.")
    if given.get("output_weights") and "tflite" not in options.to:
        raise BadInputError("-ow reads the weights out of a .tflite file. Add tflite to --to.")
    if all(format.capabilities is None for format, _ in requested) and not options.for_converter:
        raise BadInputError("onnx2tf writes saved_model and tflite. For the ONNX that it is given, use fix --for.")
    if is_too_old() and not options.for_converter:
        raise BadInputError(f"{TOO_OLD}, or leave --converter onnx2tf out.")


def require_interface(model: Model) -> None:
    for tensor in (*model.graph.inputs, *model.graph.outputs):
        if is_float(tensor.dtype) and tensor.dtype != np.float32:
            raise ConversionError(f"onnx2tf computes in float32, but {tensor.name!r} is {np.dtype(tensor.dtype).name}.")
