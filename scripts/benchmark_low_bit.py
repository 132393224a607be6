"""Size, quality, memory and speed of int8 and int4 artifacts, beside onnxruntime.

    python scripts/benchmark_low_bit.py [PATTERN...]

The models are those of model_sources.py. The text is the Python Language Reference (PSF licence), from the standard
library's pydoc_data. Times are processor time on one thread, by turns.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from measuring import OURS, measure
from model_sources import obtain

from onnxtf_shapefix.ir.signature import artifact_names

TOPICS = ("objects", "execmodel", "exceptions", "naming", "numeric-types")
CACHED_TOKENS = 64
TURNS, CALLS = 7, 5
Feed = dict[str, np.ndarray]


def text_flags(model: Path, folder: Path) -> list[object]:
    tokenizer = next((path for parent in model.parents[:2] if (path := parent / "tokenizer.json").exists()), None)
    paragraphs = (" ".join(part.split()) for topic in TOPICS for part in topics[topic].split("\n\n"))
    (text := folder / "text.txt").write_text("\n".join(part for part in paragraphs if len(part) > 120), "utf-8")
    return ["--text", text, "--tokenizer", tokenizer] if tokenizer else []


def converted(model: Path, folder: Path, *flags: str) -> dict:
    """Converts and validates, and gives the artifact's entry in the report."""
    folder.mkdir(parents=True, exist_ok=True)
    run = measure(*OURS, "-i", model, "-o", folder, *text_flags(model, folder), *flags, log=folder / "log")
    [artifact] = json.loads((folder / "shapefix_report.json").read_text())["artifacts"]
    path, quality = Path(artifact["path"]), artifact["quality"] or {}
    size = megabytes(*path.iterdir()) if path.is_dir() else megabytes(path)
    print(f"{model} {' '.join(flags)}: {artifact['verdict']} {artifact['reason']}")
    print(f"  {size:.1f} MB from {megabytes(*model.parent.glob(model.name + '*')):.1f}")
    print(f"  {run.seconds:.0f} s and {run.gigabytes:.2f} GB at the peak, validation included")
    print("  " + ", ".join(f"{key} {value:.4g}" for key, value in quality.items() if isinstance(value, float)))
    return artifact


def megabytes(*files: Path) -> float:
    return sum(file.stat().st_size for file in files) / 1e6


class Rivals:
    """The ONNX file in onnxruntime, with all of its optimisations, and the .tflite file in LiteRT."""

    def __init__(self, model: Path, tflite: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(str(model), options)
        self.runner = Interpreter(tflite, num_threads=1).get_signature_runner()
        self.names = artifact_names([port.name for port in self.session.get_inputs()])

    def feed(self, length: int, cached: int = 0) -> Feed:
        random, feed, details = np.random.default_rng(0), {}, self.runner.get_input_details()
        for name, own in self.names.items():
            if len(shape := details[own]["shape_signature"]) == 4:
                feed[name] = random.standard_normal((1, shape[1], cached, shape[3]), np.float32)
            elif name == "attention_mask":
                feed[name] = np.ones((1, cached + length), np.int64)
            else:
                feed[name] = random.integers(1000, 2000, (1, length)) * (name == "input_ids")
        return feed

    def race(self, label: str, feeds: list[Feed]) -> None:
        runs: dict[str, Callable[[Feed], object]] = {
            "onnxruntime": lambda feed: self.session.run(None, feed),
            "LiteRT": lambda feed: self.runner(**{self.names[name]: values for name, values in feed.items()}),
        }
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(TURNS):
            for name, run in runs.items():
                run(feeds[0])  # brings its weights back into the processor's cache
                start = time.process_time()
                for feed in feeds[1:]:
                    run(feed)
                times[name].append((time.process_time() - start) / (len(feeds) - 1) * 1e3)
        theirs, ours = map(statistics.median, times.values())
        print(f"  {label}: {ours:.1f} ms against onnxruntime's {theirs:.1f} ({ours / theirs:.2f}x)")


def race_decoders(rivals: Rivals) -> None:
    """Each step has a longer cache than the last, as in real decoding, so LiteRT plans its memory again each time."""
    feeds = [rivals.feed(1, CACHED_TOKENS + step) for step in range(CALLS + 1)]
    rivals.race(f"a step after {CACHED_TOKENS} tokens", feeds)


def race_encoders(rivals: Rivals) -> None:
    for length in (12, 128):
        rivals.race(f"{length} tokens", [rivals.feed(length)] * (CALLS + 1))


CASES = [
    ("smollm2-int4/model.onnx", "--to tflite --weights int4", race_decoders),
    ("smollm2-fp32/model.onnx", "--to tflite --weights int8", race_decoders),
    ("smollm2-fp32/model.onnx", "--to tflite --weights int4", race_decoders),
    ("minilm/onnx/model_quantized.onnx", "--to tflite --weights int8", race_encoders),
    ("distilgpt2-cache/decoder_model.onnx", "--to tfjs --tfjs-weights uint8", None),
    ("distilgpt2-cache/decoder_model.onnx", "--to tflite --weights int8", None),
    ("distilgpt2-cache/decoder_model.onnx", "--to tflite --weights int4", None),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of a model and its flags, as in 'smollm2*int8'")
    parser.add_argument("--keep", type=Path, help="a folder for the artifacts")
    given = parser.parse_args()
    for number, (file, flags, time_both) in enumerate(CASES):
        if any(fnmatch.fnmatch(f"{file} {flags}", pattern) for pattern in given.patterns):
            with tempfile.TemporaryDirectory() as scratch:
                artifact = converted(obtain(file), (given.keep or Path(scratch)) / str(number), *flags.split())
                if time_both:
                    time_both(Rivals(obtain(file), artifact["path"]))


if __name__ == "__main__":
    main()
