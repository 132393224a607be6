#!/usr/bin/env python3
"""Time a decoder's SavedModel under each of TensorFlow's settings, beside onnxruntime. Run it on an idle machine.

    benchmark_saved_model.py MODEL.onnx SAVED_MODEL_FOLDER

TensorFlow reads the settings once, so each gets a process of its own.
"""

from __future__ import annotations

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmark import LENGTHS, feed_of, latencies, open_model

ONEDNN, FROZEN = "TF_ENABLE_ONEDNN_OPTS", "TF_ONEDNN_ASSUME_FROZEN_WEIGHTS"
SETTINGS = {
    f"`{ONEDNN}=0`": {ONEDNN: "0"},
    f"`{ONEDNN}=1`": {ONEDNN: "1"},
    f"that and `{FROZEN}=1`": {ONEDNN: "1", FROZEN: "1"},
    "`jit_compile=True`": {},
}


def time_setting(model: Path, folder: Path, setting: str) -> None:
    import tensorflow as tf

    call = (loaded := tf.saved_model.load(str(folder))).signatures["serving_default"]
    call = tf.function(call, jit_compile=True) if "jit_compile" in setting else call
    runs = [lambda feed: call(**{name: tf.constant(value) for name, value in feed.items()}), open_model(model)]
    times = [latencies([partial(run, feed_of(length)) for run in runs]) for length in LENGTHS]
    print(f"| {setting} | " + " | ".join(f"{ours:.0f} ms, {ours / theirs:.2f}x" for ours, theirs in times) + " |")
    del loaded  # it owns the variables


def main(model: str, folder: str, setting: str = "") -> None:
    if setting:
        return time_setting(Path(model), Path(folder), setting)
    print("| | " + " | ".join(f"length {length}" for length in LENGTHS) + " |\n| --- | --- | --- | --- |", flush=True)
    for name, variables in SETTINGS.items():
        command, environment = [sys.executable, __file__, model, folder, name], os.environ | variables
        if subprocess.run(command, env=environment | {"TF_CPP_MIN_LOG_LEVEL": "3"}).returncode:
            print(f"| {name} | fails | | |", flush=True)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
