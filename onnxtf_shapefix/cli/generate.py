"""The `generate` command: text in, text out."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import BadInputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", help="the text to continue; with --encoder, the text that the encoder reads")
    add("-m", dest="artifact", metavar="ARTIFACT", required=True, help="a converted decoder")
    add("--tokenizer", metavar="FILE", required=True, help="the model's tokenizer.json")
    add("--encoder", metavar="ARTIFACT", help="the converted encoder of a pair")
    add(
        "--feed",
        metavar="FILE.npz",
        help="the encoder's inputs, such as audio features; the prompt is then the decoder's",
    )
    add("--max-tokens", type=int, default=64, metavar="N", help="default: 64")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample among the likeliest tokens that add up to P")
    add("--seed", type=int, metavar="N", help="for sampling")
    add("--stop", action="append", metavar="TOKEN", help="end at this token (default: the model's own)")
    add("--start", metavar="TOKEN", help="the decoder's first token, with --encoder (default: the model's own)")


def generate(given: Mapping[str, Any]) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from ..generation.generator import Generator
    from ..generation.text import generation_settings, load_tokenizer
    from ..onnx_io.feed_files import read_arrays
    from ..report.text import printable

    tokenizer, settings = load_tokenizer(Path(given["tokenizer"])), generation_settings(Path(given["tokenizer"]))
    prompt = tokenizer.encode(given["prompt"], add_special_tokens="feed" not in given).ids
    source: Any = read_arrays(Path(given["feed"])) if "feed" in given else None
    if "encoder" in given and source is None:
        prompt, source = [_start_token(given, tokenizer, settings)], prompt
    tokens = Generator(given["artifact"], given.get("encoder")).generate(
        prompt, given["max_tokens"], source=source, temperature=given["temperature"], top_p=given["top_p"],
        stop=_stop_tokens(given, tokenizer, settings), seed=given.get("seed"),
    )  # fmt: skip
    stream, times = tokenizer.decode_stream(prompt, skip_special_tokens=True), []
    try:
        for token in tokens:
            times.append(time.perf_counter())
            print(printable(stream.step(token) or "", keep="\n\t"), end="", flush=True)
    finally:
        print()
    if len(times) > 1:
        print(f"{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.1f} per second", file=sys.stderr)
    return 0


def _token_id(tokenizer: Any, flag: str, token: str) -> int:
    if (known := tokenizer.token_to_id(token)) is not None:
        return int(known)
    ids = tokenizer.encode(token, add_special_tokens=False).ids
    if len(ids) != 1:
        raise BadInputError(f"{flag} takes one token, but {token!r} is {len(ids)}.")
    return int(ids[0])


def _start_token(given: Mapping[str, Any], tokenizer: Any, settings: Mapping[str, Any]) -> int:
    if "start" in given:
        return _token_id(tokenizer, "--start", given["start"])
    if not isinstance(start := settings.get("decoder_start_token_id"), int):
        raise BadInputError(
            "the decoder's first token is not known. Put the model's generation_config.json beside the tokenizer, "
            "or give --start, as in --start '<pad>' for T5."
        )
    return start


def _stop_tokens(given: Mapping[str, Any], tokenizer: Any, settings: Mapping[str, Any]) -> set[int]:
    if "stop" in given:
        return {_token_id(tokenizer, "--stop", token) for token in given["stop"]}
    if (ends := settings.get("eos_token_id")) is not None:
        return set(ends) if isinstance(ends, list) else {ends}
    return {number for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}
