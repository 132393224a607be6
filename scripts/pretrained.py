#!/usr/bin/env python3
"""Convert and validate real models, and print a table. They are fetched into build/models on first use.

    pretrained.py [--keep DIR] [PATTERN...]

A pattern is matched against a row's first two cells, as in 'smollm2*' or '*--generate*'.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from greedy import greedy, open_onnx
from measuring import OURS, measure
from model_sources import obtain

from onnxtf_shapefix import Generator
from onnxtf_shapefix.system.javascript import find_chromium

HERE = Path(__file__).parent
PROMPT, PROMPT_IDS = "The best way to learn a language is", [464, 1266, 835, 284, 2193, 257, 3303, 318]


def saved_model(folder: Path) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
    from onnxtf_shapefix.formats import format_named
    from onnxtf_shapefix.options import Options

    return format_named("saved_model").runner(folder, Options()).run


def decodes_alike(model: Path, out: Path) -> str:
    assert list(Generator(out).generate(PROMPT_IDS, 20)) == greedy(*open_onnx(model), PROMPT_IDS, 20)
    return "the same 20 tokens from a real prompt"


def decodes_alike_in_chromium(model: Path, out: Path) -> str:
    (out / "tokenizer.json").write_bytes(model.with_name("tokenizer.json").read_bytes())
    command = ["node", HERE / "drive_example.cjs", out, "--count", "20", PROMPT]
    seen = json.loads(subprocess.check_output(command, env=os.environ | {"CHROME_PATH": find_chromium()}))
    assert seen["turns"][0]["tokens"] == greedy(*open_onnx(model), PROMPT_IDS, 20), seen
    return "the same 20 tokens in Chromium"


def matches_pytorch(model: Path, out: Path) -> str:
    run, worst = saved_model(out), 0.0
    with np.load(model.with_name("pytorch.npz")) as reference:
        for length in (1, 17, 128, 300):
            for name, values in run(
                {name: reference[f"{length}/{name}"] for name in ("input_ids", "attention_mask")}
            ).items():
                np.testing.assert_allclose(values, reference[f"{length}/{name}"], 1e-3, 3e-4)
                worst = max(worst, float(np.abs(values - reference[f"{length}/{name}"]).max()))
    return f"within {worst:.0e} of PyTorch at 1, 17, 128 and 300"


@dataclass
class Case:
    file: str  # the name of a source in model_sources.py, and a path within it
    flags: str = ""
    extra: Callable[[Path, Path], str] | None = None


SAVED = "--to saved_model"
FREE = f"{SAVED} --dynamic input_ids:1=seq --assume"
CASES = [
    Case("silero/silero_vad.onnx"),
    Case("rapidocr/ch_PP-OCRv4_det_infer.onnx"),
    Case("rapidocr/ch_PP-OCRv4_rec_infer.onnx"),
    Case("rapidocr/ch_ppocr_mobile_v2.0_cls_infer.onnx"),
    Case("onnx-asr/nemo80.onnx"),
    Case("onnx-asr/whisper80.onnx"),
    Case("slanet/en_ppstructure_mobile_v2_SLANet.onnx"),
    Case("gtcrn/gtcrn_simple.onnx"),
    Case("gtcrn/gtcrn_simple.onnx", "--to litertjs"),
    Case("faster-rcnn/model.onnx"),
    Case("minilm/onnx/model_quantized.onnx"),
    Case("distilbert-o3/model.onnx"),
    Case("smollm2-int4/model.onnx"),
    Case("smollm2-fp32/model.onnx"),
    Case("smollm2-int4/model.onnx", "--generate 16"),
    Case("smollm2-fp32/model.onnx", "--generate 16"),
    Case("smollm2-q4f16/model.onnx", "--to tflite --weights int4"),
    Case("piper/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    Case("kokoro/onnx/model.onnx", SAVED),
    Case("kokoro/onnx/model_quantized.onnx", SAVED),
    Case("kokoro/onnx/model.onnx", "--to tflite --weights float32"),
    Case("gpt2/decoder_model.onnx", f"-b 1 -osd {SAVED} --lengths 1,2,7,64,768,1024", decodes_alike),
    Case("distilgpt2-cache/decoder_model.onnx", "--to tfjs --last-token-logits", decodes_alike_in_chromium),
    Case("t5/decoder_model_merged.onnx", SAVED),
    Case("gpt2-static/decoder_model.onnx", FREE, matches_pytorch),
    Case("bert-static/model.onnx", FREE, matches_pytorch),
    Case("big/decoder_model.onnx", f"-b 1 {SAVED}"),
]


def converts(case: Case, out: Path) -> bool:
    """Prints the case's row."""
    model, report = obtain(case.file), out / "shapefix_report.json"
    run = measure(*OURS, "-i", model, "-o", out, *case.flags.split(), log=out.with_suffix(".log"))
    artifacts = json.loads(report.read_text())["artifacts"] if report.exists() else []
    matched = ", ".join(str(sum(probe["status"] == "match" for probe in entry["probes"])) for entry in artifacts)
    notes = [artifact["reason"] for artifact in artifacts if artifact["reason"]]
    notes += [case.extra(model, out)] if case.extra and run.exit_code == 0 else []
    cells = [case.file, f"`{case.flags}`" * bool(case.flags), run.exit_code, matched]
    cells += [f"{run.seconds:.0f}", f"{run.gigabytes:.1f}", "; ".join(notes)]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if run.exit_code:
        print(out.with_suffix(".log").read_text()[-2000:], file=sys.stderr)
    return run.exit_code == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--keep", type=Path, help="a folder for the artifacts and logs")
    given, failures = parser.parse_args(), 0
    print("| model | flags | exit | probes matched | seconds | peak GB | also |\n" + "| --- " * 7 + "|")
    for number, case in enumerate(CASES):
        if any(fnmatch.fnmatch(f"{case.file} {case.flags}".strip(), pattern) for pattern in given.patterns):
            with tempfile.TemporaryDirectory() as scratch:
                failures += not converts(case, (given.keep or Path(scratch)) / str(number))
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
