"""Size, loss and speed of int8 and int4 files of real decoders, on prose and chats that no calibration has seen.

    python scripts/benchmark_low_bit.py FOLDER [PATTERN...] [--before FOLDER] [--answers]

Each case is converted into FOLDER, unless it is there already, with no text given. It then runs in LiteRT.js, beside
its source with exact products in onnxruntime. The models are those of model_sources.py. The prose is the Python
Language Reference (PSF licence), from the standard library. The chats are the source's own answers to QUESTIONS.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import statistics
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import psutil
from measuring import OURS, measure
from model_sources import obtain

from onnxtf_shapefix.formats.litertjs.runner import LitertJsRunner
from onnxtf_shapefix.generation.loop import generate_tokens
from onnxtf_shapefix.generation.session import GrowingSession
from onnxtf_shapefix.generation.settings import find_text_settings
from onnxtf_shapefix.generation.text import TextTokenizer, render_chat
from onnxtf_shapefix.ir.signature import artifact_names
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.preparing import prepare
from onnxtf_shapefix.runtime.onnxruntime.runner import OnnxRunner, OptimisingRunner
from onnxtf_shapefix.validation.generation import ProbedDecoder
from onnxtf_shapefix.validation.probes.plan import scenarios
from onnxtf_shapefix.validation.quantised.quality import OutputPair, measure_quality

HERE = Path(__file__).parent
CASES = {
    "smollm2-q4-default": ("smollm2-int4/model.onnx", []),
    "smollm2-q4-int4": ("smollm2-int4/model.onnx", ["--weights", "int4"]),
    "smollm2-float-int8": ("smollm2-fp32/model.onnx", ["--weights", "int8"]),
    "distilgpt2-float-int8": ("distilgpt2/model.onnx", ["--weights", "int8"]),
}
TOPICS = ("objects", "execmodel", "exceptions")
WINDOW, ANSWER_TOKENS, MEASURED_CHATS = 128, 32, slice(3, 7)
TURNS, STEPS = 6, 16
QUESTIONS = (
    "What is the capital of France?",
    "Who wrote Romeo and Juliet?",
    "What is the largest planet in the solar system?",
    "Why is the sky blue?",
    "Name three primary colors.",
    "What is 12 times 3?",
    "How do I boil an egg?",
    "Write a Python function that adds two numbers.",
)


class Source:
    """A decoder's ONNX file, with its texts."""

    def __init__(self, path: Path) -> None:
        self.decoder = ProbedDecoder(scenarios(prepare(path, Options()).analysis, Options()))
        self.exact = OnnxRunner(path, Options())
        settings = find_text_settings(path)
        self.tokenizer = TextTokenizer(settings.tokenizer)
        prose = [self.tokenizer.encode(" ".join(topics[topic].split()))[: WINDOW + 1] for topic in TOPICS]
        self.texts, self.answers = {"prose": prose}, []
        if settings.chat_template:
            as_users_run_it = OptimisingRunner(path, Options())
            self.texts["chats"] = []
            for question in QUESTIONS:
                prompt = self.tokenizer.encode(render_chat(settings, [{"role": "user", "content": question}]), False)
                read = self.session(as_users_run_it.run).read
                answer = list(generate_tokens(read, prompt, ANSWER_TOKENS, stop=settings.stop))
                self.texts["chats"].append(prompt + answer)
                self.answers.append(answer)

    def session(self, run=None) -> GrowingSession:
        return GrowingSession(self.decoder.plan, self.decoder.ports, run, {})

    def compare(self, runner: LitertJsRunner, ids: Sequence[int], counted: int) -> OutputPair:
        """Return both models' logits for the last `counted` tokens."""
        feed, logits = self.session().feed(ids[:-1]), self.decoder.plan.logits
        names, ports = artifact_names(list(feed)), runner.interface.inputs
        own = {names[name]: values.astype(ports[names[name]].dtype) for name, values in feed.items()}
        return OutputPair(runner.run(own)[logits], self.exact.run(feed)[logits], ids[-counted:])


source_of = cache(Source)


def convert(model: Path, folder: Path, flags: list[str]) -> None:
    run = measure(*OURS, "-i", model, "-o", folder, "--to", "litertjs", *flags, log=folder.with_suffix(".log"))
    print(f"  exit {run.exit_code} after {run.seconds:.0f} s, with {run.gigabytes:.2f} GB at the peak")


def report_loss(source: Source, folder: Path) -> None:
    runner = LitertJsRunner(folder, Options())
    runner.give_every_position()
    for kind, texts in source.texts.items():
        counts = [len(ids) - 1 for ids in texts]
        if kind == "chats":  # only their answers count
            texts, counts = texts[MEASURED_CHATS], list(map(len, source.answers[MEASURED_CHATS]))
        pairs = (source.compare(runner, ids, count) for ids, count in zip(texts, counts, strict=True))
        quality = measure_quality("logits", pairs, are_logits=True, most_rows=WINDOW)
        change = quality.perplexity / quality.reference_perplexity - 1
        print(
            f"  {kind}, {sum(counts)} tokens: KL {quality.loss:.4f}, top-1 {quality.top1_agreement:.1%}, "
            f"perplexity {change:+.2%} from {quality.reference_perplexity:.2f}",
            flush=True,
        )


def report_answers(source: Source, folder: Path) -> None:
    calls = [["chat", [{"role": "user", "content": text}], {"maxTokens": ANSWER_TOKENS}] for text in QUESTIONS]
    command = ["node", HERE / "text_in_page.cjs", folder]
    results = json.loads(
        subprocess.run(command, input=json.dumps(calls), stdout=subprocess.PIPE, text=True, check=True).stdout
    )
    for question, result, answer in zip(QUESTIONS, results, source.answers, strict=True):
        print(
            f"  {question}\n    page:        {result['text']!r}\n    onnxruntime: {source.tokenizer.decode(answer)!r}"
        )


def report_step(before: Path, now: Path) -> None:
    """Time both in Chromium on one thread, by turns. It is processor time, so other load hardly shows."""
    runners, times = [LitertJsRunner(folder, Options(browser="wasm")) for folder in (before, now)], [[], []]

    def spent() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))

    for _ in range(TURNS):
        for runner, own in zip(runners, times, strict=True):
            start = spent()
            steps = len(runner.generate([500], {}, STEPS, None))
            own.append((spent() - start) / steps * 1e3)
    old, new = (statistics.median(own[1:]) for own in times)  # the first turn warms up
    print(f"  a step: {new:.1f} ms against {old:.1f} ({new / old:.2f}x)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"of {', '.join(CASES)}")
    parser.add_argument("--before", type=Path, help="another version's FOLDER, to time a step against in Chromium")
    parser.add_argument("--answers", action="store_true", help="print a page's answers beside onnxruntime's")
    given = parser.parse_args()
    for name, (file, flags) in CASES.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in given.patterns):
            continue
        print(name, flush=True)
        model, folder = obtain(file), given.folder / name / "litertjs"
        if not folder.exists():
            convert(model, folder.parent, flags)
        own_bytes = sum(path.stat().st_size for path in model.parent.glob(f"{model.name}*"))
        print(f"  {(folder / 'model.tflite').stat().st_size / 1e6:.1f} MB, from {own_bytes / 1e6:.1f}")
        report_loss(source := source_of(model), folder)
        if given.answers and source.answers:
            report_answers(source, folder)
        if given.before:
            report_step(given.before / name / "litertjs", folder)


if __name__ == "__main__":
    main()
