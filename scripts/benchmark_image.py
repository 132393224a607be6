#!/usr/bin/env python3
"""Time a static image model's float32 TFLite file, made with --channels-last, against stock onnx2tf's.

benchmark_image.py build/resnet/model.onnx
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from benchmark import latencies, row, stock_run

from onnxtf_shapefix import convert


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as scratch:
        stock_run(model, Path(scratch))
        convert(model, Path(scratch, "ours"), to="tflite", channels_last=True)
        paths = [Path(scratch, folder, f"{model.stem}_float32.tflite") for folder in ("ours", "saved_model")]
        interpreters = [Interpreter(str(path), num_threads=os.cpu_count()) for path in paths]
        for interpreter in interpreters:
            interpreter.allocate_tensors()
            [image] = interpreter.get_input_details()
            interpreter.set_tensor(image["index"], np.random.default_rng(0).random(image["shape"], np.float32))
        row("latency", *latencies([interpreter.invoke for interpreter in interpreters]), "ms")
        counts = [sum(op["op_name"] == "TRANSPOSE" for op in i._get_ops_details()) for i in interpreters]
        print(f"| transposes | {counts[0]} | {counts[1]} | |")


if __name__ == "__main__":
    main()
