#!/usr/bin/env python3
"""Have espeak-ng say a sentence, and Whisper tiny transcribe it: in LiteRT.js in Chromium, and in onnxruntime.

Exits 0 if the two give the same tokens. Flags that it does not know, such as --weights int8, go to the conversion.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from greedy import open_onnx
from measuring import OURS
from model_sources import obtain
from tokenizers import Tokenizer

from onnxtf_shapefix.system.javascript import find_chromium

HERE = Path(__file__).parent
PROMPT, END = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"], "<|endoftext|>"
PARTS = {
    "encoder": ["encoder_model.onnx"],
    "decoder": ["decoder_model_merged.onnx", "-ois", "encoder_hidden_states:1,1500,384"],
}
WINDOW_SAMPLES, MOST_TOKENS = 30 * 16000, 60


def spoken(sentence: str, recording: Path) -> np.ndarray:
    """Whisper's input features. espeak-ng writes 22,050 samples a second."""
    subprocess.run(["espeak-ng", "-s", "140", "-w", recording, "--stdin"], input=sentence, text=True, check=True)
    with wave.open(str(recording)) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / np.float32(1 << 15)

    def through(model: str, signal: np.ndarray) -> np.ndarray:
        run, _ = open_onnx(obtain(f"onnx-asr/{model}.onnx"))
        return next(iter(run({"waveforms": signal[None], "waveforms_lens": np.array([signal.size])}).values()))

    resampled = through("resample_22_16", samples)[0, :WINDOW_SAMPLES]
    return through("whisper80", np.pad(resampled, (0, WINDOW_SAMPLES - resampled.size)))


def in_onnxruntime(features: np.ndarray, prompt: list[int], end: int) -> list[int]:
    (encode, _), (decode, _) = (open_onnx(obtain(f"whisper/{part}_model.onnx")) for part in ("encoder", "decoder"))
    heard, ids = encode({"input_features": features})["last_hidden_state"], list(prompt)
    for _ in range(MOST_TOKENS):
        token = int(decode({"input_ids": np.array([ids]), "encoder_hidden_states": heard})["logits"][0, -1].argmax())
        if token == end:
            break
        ids.append(token)
    return ids[len(prompt) :]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--say", default="The weather is very nice today, so we will walk to the station.")
    parser.add_argument("-o", dest="folder", type=Path, default=HERE.parent / "build/whisper")
    given, flags = parser.parse_known_args()
    os.environ.setdefault("NODE_PATH", str(HERE.parent / "node_modules"))
    for part, (file, *own) in PARTS.items():
        conversion = ["-i", obtain(f"whisper/{file}"), "-o", given.folder / part, "--to", "litertjs", *own, *flags]
        if code := subprocess.call([*OURS, *conversion]):
            return code
    tokenizer = Tokenizer.from_file(str(obtain("whisper/tokenizer.json"))).compile()
    prompt, end = [tokenizer.token_to_id(token) for token in PROMPT], tokenizer.token_to_id(END)
    features = spoken(given.say, given.folder / "speech.wav")
    features.tofile(given.folder / "features.bin")
    task = json.dumps({"shape": features.shape, "prompt": prompt, "stopTokens": [end], "maxTokens": MOST_TOKENS})
    command = ["node", HERE / "transcribe_in_page.cjs", given.folder, task]
    ours = json.loads(subprocess.check_output(command, env=os.environ | {"CHROME_PATH": find_chromium()}))
    theirs = in_onnxruntime(features, prompt, end)
    print(f"LiteRT.js:  {tokenizer.decode(ours)}\nonnxruntime:{tokenizer.decode(theirs)}")
    return int(ours != theirs)


if __name__ == "__main__":
    sys.exit(main())
