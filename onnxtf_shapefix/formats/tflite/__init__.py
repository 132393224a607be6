"""LiteRT's flatbuffer, with built-in operators only and dynamic dims."""

from __future__ import annotations

from ...ir.capabilities import Can
from ...system.deferred import Deferred
from ..record import Format, Usage, Writer, file_ending

CAPABILITIES = (
    Can.INT64
    | Can.INT64_INSIDE
    | Can.RUN_TIME_SIZES
    | Can.SMALL_SINES
    | Can.INT32_DIVISION
    | Can.ANY_INTERFACE_TYPE
    | Can.LOWEST_FLOAT_MASKS
    | Can.GELU
    | Can.SEGMENT_REDUCTIONS
    | Can.BROADCAST_MATMUL
    | Can.CHECKED_GATHER
    | Can.ONE_COLUMN_CONVOLUTIONS
    | Can.FAST_TRANSPOSED_MATMUL
    | Can.PACK_WEIGHTS
)

_USAGE = """import numpy as np
from ai_edge_litert.interpreter import Interpreter

run = Interpreter($path).get_signature_runner()
inputs = {
$inputs
}
types = {name: details["dtype"] for name, details in run.get_input_details().items()}
outputs = run(**{name: values.astype(types[name]) for name, values in inputs.items()})
"""

FORMAT = Format(
    name="tflite",
    position=20,
    description="a .tflite file",
    writers=[
        Writer(Deferred("formats.tflite.writer:write")),
        Writer(Deferred("formats.tflite.writer:write_dynamic_range"), "dynamic_range_quant"),
        Writer(Deferred("formats.tflite.writer:write_integer"), "integer_quant", through_protobuf=True),
    ],
    runners={
        "Interpreter": Deferred("formats.tflite.runner:TfliteRunner"),
        "CompiledModel": Deferred("formats.tflite.compiled_runner:CompiledRunner"),
    },
    detect=file_ending(".tflite"),
    usage=Usage("python", _USAGE, '$name: np.ones($shape, "$dtype"),'),
    capabilities=CAPABILITIES,
    exact_writer=Deferred("formats.tflite.writer:write_float32"),
    rounds_weights=lambda options: "tflite" in options.to,
    rounded_weights=Deferred("formats.tflite.stored_weights:halved_weights"),
    has_integer_kernels=Deferred("formats.tflite.stored_weights:has_quantised_tensors"),
    onnx2tf_writes_it=True,
)
