#!/usr/bin/env python3
"""Convert and validate pretrained models, and print a table. They are exported or downloaded on first use.

    pretrained.py --exporter ENV/bin/python [--models build/models] [PATTERN...]

ENV has the packages of export-requirements.txt.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from greedy import greedy, open_onnx
from measuring import OURS, measure

from onnxtf_shapefix.system.javascript import find_chromium

HERE = Path(__file__).parent
PROMPT, PROMPT_IDS = "The best way to learn a language is", [464, 1266, 835, 284, 2193, 257, 3303, 318]
DOWNLOAD = """import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=sys.argv[3:])"""


def saved_model(folder: Path) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
    from onnxtf_shapefix.formats import format_named
    from onnxtf_shapefix.options import Options

    return format_named("saved_model").runner(folder, Options()).run


def decodes_alike(model: Path, out: Path, exporter: str) -> str:
    original, inputs = open_onnx(model)
    assert greedy(saved_model(out), inputs, PROMPT_IDS, 20) == greedy(original, inputs, PROMPT_IDS, 20)
    return "the same 20 tokens from a real prompt"


def decodes_alike_in_chromium(model: Path, out: Path, exporter: str) -> str:
    subprocess.run(
        [exporter, "-c", DOWNLOAD, "distilbert/distilgpt2", out, "tokenizer.json"], check=True, capture_output=True
    )
    seen = json.loads(
        subprocess.check_output(["node", HERE / "drive_example.cjs", find_chromium(), out, "wasm", PROMPT, "20"])
    )
    assert seen["tokens"] == greedy(*open_onnx(model), PROMPT_IDS, 20), seen
    return "the same 20 tokens in Chromium"


def matches_pytorch(model: Path, out: Path, exporter: str) -> str:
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
    file: str  # under the models' folder
    source: str  # arguments for export_models.py, or "download REPOSITORY"
    flags: str = ""
    extra: Callable[[Path, Path, str], str] | None = None


FREE = "--to saved_model --dynamic input_ids:1=seq"
CASES = [
    Case("gpt2/decoder_model.onnx", "decoder openai-community/gpt2 --opset 13",
         "-b 1 -osd --to saved_model --lengths 1,2,7,64,768,1024", decodes_alike),
    Case("gpt2-cache/decoder_model.onnx", "decoder openai-community/gpt2 --cache", "--generate 8"),
    Case("smollm2-cache/decoder_model.onnx", "decoder HuggingFaceTB/SmolLM2-135M-Instruct --cache", "--generate 8"),
    Case("albert/model.onnx", "encoder albert/albert-base-v2"),
    *(Case(f"t5/{part}_model.onnx", "seq2seq google-t5/t5-small") for part in ("encoder", "decoder")),
    *(Case(f"whisper/{part}_model.onnx", "seq2seq openai/whisper-tiny") for part in ("encoder", "decoder")),
    *(Case(f"minilm/onnx/{name}.onnx", "download Xenova/all-MiniLM-L6-v2") for name in ("model", "model_quantized")),
    Case("distilgpt2-cache/decoder_model.onnx", "decoder distilbert/distilgpt2 --cache",
         "--to tfjs --last-token-logits", decodes_alike_in_chromium),
    Case("gpt2-static/decoder_model.onnx", "decoder openai-community/gpt2 --static 128", FREE, matches_pytorch),
    Case("bert-static/model.onnx", "encoder google-bert/bert-base-uncased --static 128", FREE, matches_pytorch),
    Case("deep12/decoder_model.onnx", "random --layers 12", "--to saved_model"),
    Case("deep120/decoder_model.onnx", "random --layers 120", "--to saved_model"),
    Case("big/decoder_model.onnx", "random --layers 15 --width 2048", "-b 1 --to saved_model"),
]  # fmt: skip


def obtain(case: Case, models: Path, exporter: str) -> Path:
    folder, _, inner = case.file.partition("/")
    if not (models / case.file).exists():
        kind, *words = case.source.split()
        fetch = ["-c", DOWNLOAD, words[0], models / folder, inner]
        subprocess.run(
            [
                exporter,
                *(fetch if kind == "download" else [HERE / "export_models.py", kind, *words, "-o", models / folder]),
            ],
            check=True,
        )
    return models / case.file


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--exporter", required=True)
    parser.add_argument("--models", type=Path, default=Path("build/models"))
    args, failures = parser.parse_args(), 0
    print("| model | flags | exit | probes matched | seconds | peak GB | also |\n" + "| --- " * 7 + "|")
    for case in (case for case in CASES if any(fnmatch.fnmatch(case.file, pattern) for pattern in args.patterns)):
        model, out = obtain(case, args.models, args.exporter), Path(tempfile.mkdtemp())
        run = measure(*OURS, "-i", model, "-o", out, *case.flags.split())
        report = out / "shapefix_report.json"
        artifacts = json.loads(report.read_text())["artifacts"] if report.exists() else []
        matched = " + ".join(
            str(sum(probe["status"] == "match" for probe in artifact["probes"])) for artifact in artifacts
        )
        notes = [artifact["reason"] for artifact in artifacts if artifact["reason"]]
        notes += [f"top-1 {a['quality']['top1_agreement']:.1%}" for a in artifacts if a["quality"]][-1:]
        notes += [case.extra(model, out, args.exporter)] if case.extra and run.exit_code == 0 else []
        cells = [
            case.file,
            f"`{case.flags}`" * bool(case.flags),
            run.exit_code,
            matched,
            f"{run.seconds:.0f}",
            f"{run.gigabytes:.1f}",
            "; ".join(notes),
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        failures += run.exit_code != 0
        shutil.rmtree(out)
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
