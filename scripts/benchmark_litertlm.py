"""Prefill, decoding and memory of a bundle in LiteRT-LM, or of its source folder in onnxruntime-genai, on one thread.

    python scripts/benchmark_litertlm.py model.litertlm
    build/tools/builder/bin/python scripts/benchmark_litertlm.py build/models/smollm2-int4

Rates are tokens for each second of processor time, as medians of three texts. Decoding is greedy.
"""

from __future__ import annotations

import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

PROMPT = "One, two, three, four, five, six, seven, eight, nine, ten. " * 12 + "One, two, three, four, five, six,"
NEW_TOKENS, CACHE_LENGTH, RUNS = 64, 1024, 3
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


def main() -> None:
    path = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as cache_folder:  # by default the engine keeps its packed weights in a file
        run = (in_onnxruntime_genai if path.is_dir() else in_litert_lm)(path, cache_folder)
        prefill, decoding = map(statistics.median, zip(*(rates(run) for _ in range(RUNS)), strict=True))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"{path.name}: prefill {prefill:.0f}/s, decoding {decoding:.1f}/s, peak {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
