#!/usr/bin/env python3
"""How time grows with depth: each route on a model of 12 layers, and on one of 120.

    benchmark_scale.py [PATTERN...]

The weights are random and narrow, so the time is the graph's. It is processor time, of all processes together, less
that of starting the command.
"""

from __future__ import annotations

import argparse
import fnmatch
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import OURS
from model_sources import obtain

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from built_decoder import write_built_folder

FIX = "fix --no-validate -o fixed.onnx"
ROUTES = {
    "GPT-2: the rewrite": ("deep{}/decoder_model.onnx", FIX),
    "GPT-2: the rewrite for onnx2tf": ("deep{}/decoder_model.onnx", f"{FIX} --for onnx2tf:saved_model"),
    "GPT-2: to a SavedModel, validated": ("deep{}/decoder_model.onnx", "--to saved_model"),
    "static BERT: freeing its length": ("frozen{}/model.onnx", f"{FIX} --dynamic input_ids:1=seq --assume"),
    "a fused 4-bit decoder: the rewrite": (None, FIX),
    "a fused 4-bit decoder: to LiteRT.js in int8": (None, "--no-validate --to litertjs --weights int8"),
    "a fused 4-bit decoder: to a LiteRT-LM bundle": (None, "--no-validate --to litertlm"),
}


def seconds(folder: str, *arguments: object) -> float:
    before = os.times()
    subprocess.run([*OURS, *map(str, arguments)], cwd=folder, check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of a row's name, as in '*BERT*'")
    patterns = parser.parse_args().patterns
    print("| | 12 layers | 120 layers | ratio |\n| --- | --- | --- | --- |")
    for name, (file, flags) in ROUTES.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            times = []
            for layers in (12, 120):
                with tempfile.TemporaryDirectory() as scratch:
                    built = Path(scratch, "built")  # its cache is long enough for a bundle to read the filled part
                    model = obtain(file.format(layers)) if file else write_built_folder(built, layers, positions=256)
                    times.append(seconds(scratch, *flags.split(), "-i", model) - seconds(scratch, "--version"))
            print(f"| {name} | {times[0]:.1f} s | {times[1]:.1f} s | {times[1] / times[0]:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
