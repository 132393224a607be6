"""The rewritten model, as standard ONNX."""

from __future__ import annotations

from ...system.deferred import Deferred
from ..record import Format, Writer, file_ending

FORMAT = Format(
    name="onnx",
    position=90,
    description="an .onnx file",
    writers=[Writer(Deferred("formats.onnx.writer:write"))],
    runners={"onnxruntime": Deferred("formats.onnx.runner:Runner")},
    detect=file_ending(".onnx"),
    capabilities=None,
)
