"""Prefill, decoding and memory of bundles in LiteRT-LM, beside a folder in onnxruntime-genai, on one thread.

    python scripts/benchmark_litertlm.py build/models/smollm2-int4 model.litertlm

Each contender has a process, and they take turns. Rates are tokens for each second of processor time, as medians over
the turns, and a ratio is the median of each turn's ratio to the first contender. Decoding is greedy.
"""

from __future__ import annotations

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from model_sources import tool_python

PROMPT = "One, two, three, four, five, six, seven, eight, nine, ten. " * 12 + "One, two, three, four, five, six,"
NEW_TOKENS, CACHE_LENGTH, TURNS = 64, 1024, 15
# A run yields the number of tokens that it has read, and then the number that it has written.
Run = Callable[[], Iterator[int]]


def in_litert_lm(path: Path, cache_folder: str) -> Run:
    import litert_lm

    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    engine = litert_lm.Engine(str(path), backend=litert_lm.Backend.CPU(thread_count=1), cache_dir=cache_folder)
    greedy = litert_lm.SamplerConfig(top_k=1)

    def run() -> Iterator[int]:
        with engine.create_session(
            apply_prompt_template=False, sampler_config=greedy, max_output_tokens=NEW_TOKENS
        ) as text:
            text.run_prefill([PROMPT])
            yield len(engine.tokenize(PROMPT))
            yield len(engine.tokenize(text.run_decode().texts[0]))

    return run


def in_onnxruntime_genai(folder: Path, cache_folder: str) -> Run:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
    model = genai.Model(config)
    ids, settings = genai.Tokenizer(model).encode(PROMPT), genai.GeneratorParams(model)
    settings.set_search_options(max_length=CACHE_LENGTH, do_sample=False)

    def run() -> Iterator[int]:
        generator = genai.Generator(model, settings)
        generator.append_tokens(ids)
        generator.generate_next_token()
        yield len(ids)
        for _ in range(NEW_TOKENS):
            generator.generate_next_token()
        yield NEW_TOKENS

    return run


def rates(run: Run) -> list[float]:
    found, start = [], time.process_time()
    for count in run():
        found.append(count / (time.process_time() - start))
        start = time.process_time()
    return found


def serve(path: Path) -> None:
    """For each line that is read, run a text and print its two rates and the peak of memory so far."""
    with tempfile.TemporaryDirectory() as cache_folder:  # by default the engine keeps its packed weights in a file
        run = (in_onnxruntime_genai if path.is_dir() else in_litert_lm)(path, cache_folder)
        for _ in sys.stdin:
            print(*rates(run), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000, flush=True)


def take_turn(process: subprocess.Popen[str]) -> list[float]:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    return [float(word) for word in process.stdout.readline().split()]


def compare(paths: list[Path]) -> None:
    pythons = [tool_python("genai") if path.is_dir() else sys.executable for path in paths]
    processes = [
        subprocess.Popen([python, __file__, "--serve", path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for python, path in zip(pythons, paths, strict=True)
    ]
    turns = [[take_turn(process) for process in processes] for _ in range(1 + TURNS)][1:]  # the first warms up
    print("| | prefill | decoding | peak MB |")
    for place, (path, process) in enumerate(zip(paths, processes, strict=True)):
        process.communicate()
        cells = [
            f"{statistics.median(turn[place][rate] for turn in turns):.0f} "
            f"({statistics.median(turn[place][rate] / turn[0][rate] for turn in turns):.2f}x)"
            for rate in (0, 1)
        ]
        print(f"| {path} | {' | '.join(cells)} | {turns[-1][place][2]:.0f} |")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(Path(sys.argv[2]))
    else:
        compare([Path(name) for name in sys.argv[1:]])
