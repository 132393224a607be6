"""LiteRT's flatbuffer, with built-in operators only and dynamic dims."""

from __future__ import annotations

from ...ir.capabilities import Can
from ...system.deferred import Deferred
from ..record import Format, Writer, file_ending

CAPABILITIES = (
    Can.INT64
    | Can.ANY_INTERFACE_TYPE
    | Can.LOWEST_FLOAT_MASKS
    | Can.GELU
    | Can.BROADCAST_MATMUL
    | Can.CHECKED_GATHER
    | Can.FAST_TRANSPOSED_MATMUL
    | Can.PACK_WEIGHTS
)

FORMAT = Format(
    name="tflite",
    position=20,
    description="a .tflite file",
    writers=[
        Writer(Deferred("formats.tflite.writer:write")),
        Writer(Deferred("formats.tflite.writer:write_dynamic_range"), "dynamic_range_quant", through_protobuf=True),
        Writer(Deferred("formats.tflite.writer:write_integer"), "integer_quant", through_protobuf=True),
    ],
    runners={"Interpreter": Deferred("formats.tflite.runner:Runner")},
    detect=file_ending(".tflite"),
    capabilities=CAPABILITIES,
    exact_writer=Deferred("formats.tflite.writer:write_float32"),
    rounds_weights=lambda options: "tflite" in options.to,
    rounded_weights=Deferred("formats.tflite.reading:halved_weights"),
    has_integer_kernels=Deferred("formats.tflite.reading:has_quantised_tensors"),
)
