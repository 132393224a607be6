#!/usr/bin/env python3
"""Convert real models' folders, use their text.mjs in Chromium, and compare the ids and the text with transformers.

Exits 0 if all are equal. Whisper transcribes a sentence that espeak-ng speaks.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from measuring import OURS
from model_sources import obtain, run_tool

from onnxtf_shapefix.system.javascript import find_chromium

HERE = Path(__file__).parent
LIMIT = {"maxTokens": 24}
QUESTION = {"role": "user", "content": "What is the capital of France?"}
SECOND_TURN = [
    QUESTION,
    {"role": "assistant", "content": "The capital of France is Paris."},
    {"role": "user", "content": "Say “thank you” in Chinese 🙂"},
]
SENTENCES = ["A cat sits on the mat.", "Où est la gare ? 駅はどこですか 🙂", "", "A long text. " * 200]
LEAST_COSINE = 0.99999
# Runs in the exporter's environment: the repository, the file of calls, and the file for them with their results.
IN_TRANSFORMERS = """import json, subprocess, sys, wave
import numpy as np, torch, transformers as hf
repository, calls, results = sys.argv[1], json.load(open(sys.argv[2])), []
tokenizer, config = hf.AutoTokenizer.from_pretrained(repository), hf.AutoConfig.from_pretrained(repository)
kind = "AutoModel" if calls[0][0] == "embed" else "AutoModelForSpeechSeq2Seq" if config.model_type == "whisper" else (
    "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM")
model = getattr(hf, kind).from_pretrained(repository, dtype=torch.float32)
for call in calls:
    method, argument, options = call
    if method == "embed":
        rows = [model(**tokenizer(text, truncation=True, return_tensors="pt"))[0][0].mean(0) for text in argument]
        results.append([(row / row.norm()).tolist() for row in rows])
        continue
    if config.model_type == "whisper":
        subprocess.run(["espeak-ng", "-s", "140", "-w", sys.argv[3], "--stdin"], input=argument, text=True, check=True)
        with wave.open(sys.argv[3]) as sound:
            samples, rate = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 32768, sound.getframerate()
        samples = np.interp(np.arange(0, len(samples), rate / 16000), np.arange(len(samples)), samples)
        inputs = hf.AutoFeatureExtractor.from_pretrained(repository)(samples, sampling_rate=16000, return_tensors="pt")
        call[1] = {name: {"data": x.flatten().tolist(), "shape": list(x.shape)} for name, x in inputs.items()}
    elif method == "chat":
        style = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
        inputs = tokenizer.apply_chat_template(argument, **style)
    else:
        inputs = tokenizer(argument, return_tensors="pt")
    limit = options["maxTokens"]
    output = model.generate(**inputs, do_sample=False, max_new_tokens=limit, return_dict_in_generate=True)
    ids = output["sequences"][0, 1 if config.is_encoder_decoder else inputs["input_ids"].shape[1] :].tolist()
    ids = ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids
    results.append({"ids": ids, "text": tokenizer.decode(ids, skip_special_tokens=True)})
json.dump({"calls": calls, "results": results}, open(sys.argv[3], "w"))"""


@dataclass(frozen=True)
class Case:
    repository: str
    calls: list[tuple[str, Any, dict[str, Any]]]
    format: str = "litertjs"


CASES = {
    "smollm2-fp32": Case(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [("chat", [QUESTION], LIMIT), ("chat", SECOND_TURN, LIMIT), ("complete", "Once upon a time", LIMIT)],
    ),
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", [("embed", SENTENCES, {})]),
    "t5": Case(
        "google-t5/t5-small",
        [("complete", f"translate English to {to}: The house isn't big, is it?", LIMIT) for to in ("German", "French")],
    ),
    "whisper": Case(
        "openai/whisper-tiny", [("complete", "The weather is very nice today, so we will walk to the station.", LIMIT)]
    ),
    "distilgpt2": Case(
        "distilbert/distilgpt2",
        [("complete", text, LIMIT) for text in ("The best way to learn a language is", "The best café in 東京")],
        "tfjs",
    ),
}


def in_transformers(name: str, scratch: Path) -> dict[str, Any]:
    """The calls, with speech turned into features, and their results. They are kept for the next run."""
    calls, stored = scratch / f"{name}.calls.json", scratch / f"{name}.expected.json"
    if not (stored.exists() and calls.exists() and calls.read_text() == json.dumps(CASES[name].calls)):
        calls.write_text(json.dumps(CASES[name].calls))
        run_tool("optimum", "-c", IN_TRANSFORMERS, CASES[name].repository, calls, stored)
    return json.loads(stored.read_text())


def is_equal(name: str, folder: Path, scratch: Path) -> bool:
    expected = in_transformers(name, scratch)
    command = ["node", HERE / "text_in_page.cjs", folder / CASES[name].format]
    environment = os.environ | {"CHROME_PATH": find_chromium()}
    results = json.loads(
        subprocess.check_output(command, input=json.dumps(expected["calls"]).encode(), env=environment)
    )
    verdicts = []
    for ours, theirs in zip(results, expected["results"], strict=True):
        if isinstance(ours, list):
            cosine = (np.array(ours) * theirs).sum(1).min()
            verdicts.append(cosine >= LEAST_COSINE)
            print(f"{name}: the least cosine is {cosine:.7f}")
        else:
            verdicts.append(ours == theirs)
            print(f"{name}: equal: {ours['text']!r}" if ours == theirs else f"{name}: DIFFERENT: {ours}, not {theirs}")
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), help=f"default: {', '.join(CASES)}")
    parser.add_argument("-o", dest="folder", type=Path, default=HERE.parent / "build/text")
    parser.add_argument("--reuse", action="store_true", help="take the conversions that are in that folder")
    given = parser.parse_args()
    os.environ.setdefault("NODE_PATH", str(HERE.parent / "node_modules"))
    given.folder.mkdir(parents=True, exist_ok=True)
    for name in () if given.reuse else given.names:
        flags = ["-i", obtain(name), "-o", given.folder / name, "--to", CASES[name].format, "--variant", "fp32"]
        flags += ["--weights", "float32"] if CASES[name].format == "litertjs" else []
        if code := subprocess.call([*OURS, *flags]):
            return code
    different = [name for name in given.names if not is_equal(name, given.folder / name, given.folder)]
    return int(bool(different))


if __name__ == "__main__":
    sys.exit(main())
