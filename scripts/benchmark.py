#!/usr/bin/env python3
"""This tool and stock onnx2tf side by side on one decoder, with `-b 1 -osd`. Run it on an idle machine.

    benchmark.py build/gpt2/decoder_model.onnx [--work DIR]

With --work, both results are kept there, and onnx2tf's slow run is used again.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measuring import OURS, Measurement, measure

LENGTHS = (1, 16, 128)
ROUNDS = 30


def open_model(path: Path) -> Callable[[dict[str, np.ndarray]], Any]:
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(str(path))
        return lambda feed: session.run(None, feed)
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(str(path), num_threads=os.cpu_count()).get_signature_runner()
        return lambda feed: runner(
            **{name: feed[name].astype(d["dtype"]) for name, d in runner.get_input_details().items()}
        )
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    return lambda feed: loaded.signatures["serving_default"](
        **{name: tf.constant(value) for name, value in feed.items()}
    )


def feed_of(length: int) -> dict[str, np.ndarray]:
    return {"input_ids": np.arange(length)[None], "attention_mask": np.ones((1, length), np.int64)}


def seconds_to_load(folder: Path) -> float:
    import tensorflow  # noqa: F401  (importing it is not loading the model)

    start = time.perf_counter()
    open_model(folder)(feed_of(1))
    return time.perf_counter() - start


def latencies(runs: list[Callable[[], Any]]) -> list[float]:
    """Median milliseconds of each. They run by turns, so that all meet the same noise."""
    times = np.zeros([ROUNDS, len(runs)])
    for turn, side in np.ndindex(times.shape):
        runs[side]()  # untimed: it warms the caches, while the other's threads stop spinning
        start = time.perf_counter()
        runs[side]()
        times[turn, side] = time.perf_counter() - start
    return list(1000 * np.median(times, 0))


def stock_run(model: Path, folder: Path) -> Measurement:
    if not (record := folder / "measurement.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(model, folder / model.name)  # it overwrites its input
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        record.write_text(json.dumps(asdict(measure("onnx2tf", "-i", model.name, "-b", "1", "-osd", cwd=folder))))
    return Measurement(**json.loads(record.read_text()))


def row(name: str, ours: float | None, theirs: float | None, unit: str) -> None:
    def shown(value: float | None) -> str:
        return "fails" if value is None else f"{value:.3g} {unit}" if value < 1000 else f"{value:.0f} {unit}"

    ratio = f"{ours / theirs:.2f}x" if ours and theirs else ""
    print(f"| {name} | {shown(ours)} | {'' if theirs == 0 else shown(theirs)} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--work", type=Path)
    args = parser.parse_args()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with tempfile.TemporaryDirectory() as scratch:
        work, model = args.work or Path(scratch), args.model
        out = work / "ours"
        stock = stock_run(model, work / "onnx2tf")
        print("| | ours | reference | ratio |\n| --- | --- | --- | --- |")
        runs = {
            "`--to saved_model --no-validate`": ["--to", "saved_model", "--no-validate"],
            "`--to saved_model`": ["--to", "saved_model"],
            "the default run": [],
        }
        for name, flags in runs.items():
            shutil.rmtree(out, ignore_errors=True)
            ours = measure(*OURS, "-i", model, "-b", "1", "-osd", "-o", out, *flags)
            row(f"{name}, against onnx2tf", ours.seconds if ours.exit_code == 0 else None, stock.seconds, "s")
        row("its peak memory, against onnx2tf", ours.gigabytes, stock.gigabytes, "GB")
        row("`inspect`", measure(*OURS, "inspect", "-i", model).seconds, 0, "s")
        row("`--help`", measure(*OURS, "--help").seconds, 0, "s")
        from onnxtf_shapefix import fix

        fixed, lite = fix(model, out / "fixed.onnx", validate=False), f"{model.stem}_float32.tflite"
        row("the fixed ONNX, against the original", fixed.nodes, fixed.report.inspection.nodes, "nodes")
        for name, files in {
            "SavedModel": [out / "saved_model.pb", *out.glob("variables/*")],
            "float32 TFLite": [out / lite],
        }.items():
            row(
                f"{name} size, against the original",
                sum(f.stat().st_size for f in files) / 1e6,
                model.stat().st_size / 1e6,
                "MB",
            )
        row("SavedModel load and first call", seconds_to_load(out), 0, "s")
        pairs = {
            "SavedModel at length {}, against onnxruntime": [out, model],
            "TFLite at length {}, against onnx2tf's": [out / lite, work / "onnx2tf/saved_model" / lite],
        }
        for name, paths in pairs.items():
            runs = list(map(open_model, paths))
            for length in LENGTHS:
                row(name.format(length), *latencies([partial(run, feed_of(length)) for run in runs]), "ms")


if __name__ == "__main__":
    main()
