"""A quantised .tflite file, run so that each operator is checked against itself in float32, on the same operands."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ...formats.tflite.runner import TfliteRunner
from ...options import Options
from ...runtime.runner import Tensors
from ...tflite.flatbuffer import OPERATOR_NAMES, Operator
from ..metrics import COARSE, FLOAT32, Tolerance, compare
from . import float_forms

# Integer kernels round twice, and some use tables.
_STEPS = 2.5
# Their 16-bit tables have 512 entries, and they rescale by a 16-bit factor. This is a quarter of an 8-bit step.
_STEPS_OF_16_BITS = 64


class OperatorRunner:
    """`run` raises at the first operator that is out by more than its own rounding."""

    def __init__(self, path: Path, options: Options) -> None:
        folder, self.lite = Path(tempfile.mkdtemp()), float_forms.read(path)
        float_forms.expose_all(float_forms.read(path)).write(folder / "exposed.tflite")
        float_forms.cut_apart(float_forms.in_floats(float_forms.read(path))).write(folder / "apart.tflite")
        self.exposed, self.apart = (TfliteRunner(folder / f"{name}.tflite", options) for name in ("exposed", "apart"))
        self.interface, self.main = TfliteRunner(path, options).interface, self.lite.model.subgraphs[0]

    def run(self, feed: Tensors) -> Tensors:
        actual = self.exposed.run(feed)
        expected = self.apart.run({name: actual[name.removeprefix("given_")] for name in self.apart.inputs})
        for number, operator in enumerate(self.main.operators):
            for index in operator.outputs:
                name, tensor = float_forms.result_name(index), self.main.tensors[index]
                if name not in expected:
                    continue
                if float_forms.is_quantised(tensor):
                    step, zero = float(tensor.quantization.scale[0]), int(tensor.quantization.zeroPoint[0])
                    # An integer has no NaN to match.
                    want = np.where(np.isnan(expected[name]), actual[name], expected[name])
                    limits = np.iinfo(float_forms.STORED_AS[tensor.type])
                    want = np.clip(want, (limits.min - zero) * step, (limits.max - zero) * step)
                    tolerance = Tolerance(rtol=0, atol=step * (_STEPS if limits.bits == 8 else _STEPS_OF_16_BITS))
                else:
                    want, tolerance = expected[name], self._float_tolerance(operator, actual)
                tolerance = COARSE if operator.kind in (Operator.IF, Operator.WHILE) else tolerance
                if problem := compare(name, actual[name], np.asarray(want, expected[name].dtype), tolerance).problem:
                    raise ValueError(f"operator {number} ({OPERATOR_NAMES[operator.kind]}): {problem}")
        return {}

    def _float_tolerance(self, operator: Any, values: Tensors) -> Tolerance:
        """A product with int8 weights rounds its float operand to 8 bits first, and sums those errors."""
        source = values.get(float_forms.result_name(operator.inputs[0]))
        weights = self.main.tensors[operator.inputs[1]] if len(operator.inputs) > 1 else None
        if source is None or source.dtype.kind != "f" or weights is None or not float_forms.is_quantised(weights):
            return FLOAT32
        if not self.lite.is_constant(weights):
            return FLOAT32
        channels = np.moveaxis(
            float_forms.constant_values(self.lite, weights)[0], weights.quantization.quantizedDimension, 0
        )
        norm = np.linalg.norm(channels.reshape(len(channels), -1), axis=1).max()
        return Tolerance(atol=float(2 * norm * np.abs(source).max(initial=0) / 127))  # seven standard deviations
