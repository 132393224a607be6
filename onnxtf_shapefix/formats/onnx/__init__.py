"""The rewritten model, as standard ONNX."""

from __future__ import annotations

from ...system.deferred import Deferred
from ..record import Format, Usage, Writer, file_ending

_USAGE = """import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession($path)
inputs = {
$inputs
}
outputs = dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs)))
"""

OPTIMISING_RUNNER = Deferred("runtime.onnxruntime.runner:OptimisingRunner")

FORMAT = Format(
    name="onnx",
    position=90,
    description="an .onnx file",
    writers=[Writer(Deferred("formats.onnx.writer:write"))],
    runners={"onnxruntime": Deferred("runtime.onnxruntime.runner:OnnxRunner")},
    detect=file_ending(".onnx"),
    usage=Usage("python", _USAGE, '$name: np.ones($shape, "$dtype"),'),
    capabilities=None,
)
