"""Convert a hybrid decoder for LiteRT.js, and time its file natively beside onnxruntime.

    python scripts/benchmark_hybrid.py FOLDER [--model MODEL.onnx] [--onnxruntime PACKAGES]

The default model is LFM2-350M's architecture with random weights, in 4 bits by onnxruntime-genai's builder. A FOLDER
that holds a conversion already is only timed. Times are processor time on one thread, by turns. The pinned onnxruntime
cannot load the builder's file, so the rival is the one that scripts/test_newest_onnxruntime installs.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from measuring import OURS, measure
from model_sources import obtain

import onnxtf_shapefix

CACHED_TOKENS = 64
TURNS, CALLS = 7, 4


def in_onnxruntime(model: Path, new_tokens: int) -> Callable[[], object]:
    """Return one call of the original, with all of onnxruntime's optimisations."""
    import onnxruntime

    print("onnxruntime", onnxruntime.__version__)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, feed = onnxruntime.InferenceSession(str(model), options), {}
    for port in onnxtf_shapefix.inspect(model).inputs:
        length = CACHED_TOKENS * (port.name != "input_ids" and "position" not in port.name)
        length += new_tokens * ("past" not in port.name)
        shape = [dim if isinstance(dim, int) else 1 if "batch" in dim else length for dim in port.shape]
        feed[port.name] = np.full(shape, 0.1 if "past" in port.name else 1, port.dtype)
    return lambda: session.run(None, feed)


def in_litert(file: Path, signature: str) -> Callable[[], object]:
    """Return one call of a signature. Its states are copied in and out, which a driver need not do."""
    runner = Interpreter(str(file), num_threads=1).get_signature_runner(signature)
    feed = {name: np.ones(port["shape"], port["dtype"]) for name, port in runner.get_input_details().items()}
    return lambda: runner(**feed)


def race(label: str, theirs: Callable[[], object], ours: Callable[[], object]) -> None:
    times: list[list[float]] = [[], []]
    for _ in range(TURNS):
        for run, own in zip((theirs, ours), times, strict=True):
            run()
            start = time.process_time()
            for _ in range(CALLS):
                run()
            own.append((time.process_time() - start) / CALLS * 1e3)
    reference, measured = map(statistics.median, times)
    print(f"{label}: {measured:.1f} ms against onnxruntime's {reference:.1f} ({measured / reference:.2f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--onnxruntime", default=str(Path(__file__).parents[1] / "build" / "newest-onnxruntime"))
    given = parser.parse_args()
    sys.path.insert(0, given.onnxruntime)
    model, file = given.model or obtain("lfm2-random-int4/model.onnx"), given.folder / "litertjs" / "model.tflite"
    if not file.exists():
        run = measure(*OURS, "-i", model, "-o", given.folder, "--to", "litertjs", log=given.folder.with_suffix(".log"))
        print(f"exit {run.exit_code} after {run.seconds:.0f} s, with {run.gigabytes:.2f} GB at the peak")
    print(f"{file.stat().st_size / 1e6:.0f} MB")
    race(f"a step after {CACHED_TOKENS} tokens", in_onnxruntime(model, 1), in_litert(file, "decode"))


if __name__ == "__main__":
    main()
