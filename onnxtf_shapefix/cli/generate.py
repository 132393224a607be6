"""The `generate` command: text in, text out."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import BadInputError

if TYPE_CHECKING:
    from ..generation.settings import TextSettings, TokenRules
    from ..generation.text import TextTokenizer

# A model's text must not drive the terminal. Tabs and newlines are text.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_DEFAULT_TOKENS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", default="", help="the user's message, the text to continue, or the text for the encoder")
    add("-m", dest="artifact", metavar="FOLDER", required=True, help="a conversion's output folder, or one artifact")
    add("--raw", action="store_true", help="continue the prompt as it is, without the model's chat template")
    add("--system", metavar="TEXT", help="a system message for the chat template")
    add("--tokenizer", metavar="FILE", help="the model's tokenizer.json (default: the one in the output folder)")
    add("--encoder", metavar="ARTIFACT", help="the encoder, if it was converted apart from its decoder")
    add(
        "--feed",
        metavar="FILE.npz",
        help="the encoder's inputs, such as audio features; a prompt then replaces the decoder's first tokens",
    )
    add("--language", metavar="CODE", help="for a model that would detect it, as Whisper does: en, de...")
    add("--max-tokens", type=int, default=_DEFAULT_TOKENS, metavar="N", help=f"default: {_DEFAULT_TOKENS}")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample among the likeliest tokens that add up to P")
    add("--seed", type=int, metavar="N", help="for sampling")
    add("--stop", action="append", metavar="TOKEN", help="end at this token (default: the model's own)")
    add("--start", metavar="TOKEN", help="the first token of a pair's decoder (default: the model's own)")


def generate(given: Mapping[str, Any]) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    times: list[float] = []
    is_empty = True
    try:
        for piece in _pieces(given, times):
            print(_CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], piece), end="", flush=True)
            is_empty = False
    finally:
        if not is_empty:
            print()
    if is_empty:
        print("the model wrote no text for this prompt", file=sys.stderr)
    elif len(times) > 1:
        print(f"{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.1f} per second", file=sys.stderr)
    return 0


def _pieces(given: Mapping[str, Any], times: list[float]) -> Iterator[str]:
    """The generated text. `times` gets the moment at which each token was ready."""
    from ..generation.text import TextTokenizer, render_chat, stream_text
    from ..inference.artifacts import find_bundle
    from ..inference.generator import Generator
    from ..onnx_io.feed_files import read_arrays

    if bundle := find_bundle(Path(given["artifact"])):
        return _timed(_from_bundle(bundle, given), times)
    with _without_native_logs():
        generator = Generator(given["artifact"], given.get("encoder"))
    settings = _settings(given)
    tokenizer, text = TextTokenizer(settings.tokenizer), given.get("prompt", "")
    rules, context = _rules(given, tokenizer, settings), list[int]()
    source: Any = None
    if "feed" in given:
        source = read_arrays(Path(given["feed"]))
        prompt = tokenizer.encode(text, add_special_tokens=False)
        rules = replace(rules, forced=()) if prompt else rules
        prompt = prompt or [_start_token(given, tokenizer, settings)]
    elif generator.has_encoder:
        source, prompt = tokenizer.encode(text), [_start_token(given, tokenizer, settings)]
    elif settings.chat_template and not given.get("raw"):
        messages = [{"role": "system", "content": given["system"]}] if "system" in given else []
        chat = render_chat(settings, [*messages, {"role": "user", "content": text}])
        prompt = tokenizer.encode(chat, add_special_tokens=False)
    elif "system" in given:
        raise BadInputError("--system needs a chat template, and none is applied. Put the text in the prompt.")
    else:
        prompt = context = tokenizer.encode(text) or _first_token(settings)
    tokens = generator.generate(
        prompt, given["max_tokens"] + len(rules.forced), source=source, temperature=given["temperature"],
        top_p=given["top_p"], seed=given.get("seed"), rules=rules,
    )  # fmt: skip
    return stream_text(tokenizer, _timed(tokens, times), context, settings.clean_up_spaces)


def _from_bundle(bundle: Path, given: Mapping[str, Any]) -> Iterator[str]:
    """LiteRT-LM's engine applies the bundle's own tokenizer, template and stop tokens."""
    from ..formats import format_named
    from ..options import Options

    for name in ("tokenizer", "stop", "feed", "encoder", "start", "language"):
        if name in given:
            raise BadInputError(f"--{name} does not apply to a bundle for LiteRT-LM. Leave it out.")
    format_named("litertlm").require_runtime(Options())
    from ..formats.litertlm.engine import stream_reply

    return stream_reply(
        bundle, given.get("prompt", ""), raw=bool(given.get("raw")), system=given.get("system"),
        max_tokens=given["max_tokens"], temperature=given["temperature"], top_p=given["top_p"], seed=given.get("seed"),
    )  # fmt: skip


@contextlib.contextmanager
def _without_native_logs() -> Iterator[None]:
    """As they load, LiteRT and TensorFlow write to the standard error stream, and have no setting against it."""
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _timed(items: Iterable[Any], times: list[float]) -> Iterator[Any]:
    for item in items:
        times.append(time.perf_counter())
        yield item


def _settings(given: Mapping[str, Any]) -> TextSettings:
    from ..formats.text_files import find_text_files
    from ..generation.settings import read_text_settings

    tokenizer = Path(given["tokenizer"]) if "tokenizer" in given else find_text_files(Path(given["artifact"]))
    if tokenizer is None:
        raise BadInputError(
            f"{given['artifact']} has no tokenizer. Give --tokenizer tokenizer.json, "
            "or convert again with that file beside the model."
        )
    return read_text_settings(tokenizer)


def _rules(given: Mapping[str, Any], tokenizer: TextTokenizer, settings: TextSettings) -> TokenRules:
    rules = settings.rules
    if "stop" in given:
        rules = replace(rules, stop=[_token_id(tokenizer, "--stop", token) for token in given["stop"]])
    if "language" in given:
        language = tokenizer.token_to_id(f"<|{given['language']}|>")
        if language is None or not any(language in choices for choices in rules.forced):
            raise BadInputError(f"this model cannot be set to the language {given['language']!r}. Give a code, as en.")
        rules = replace(rules, forced=[[language] if language in choices else choices for choices in rules.forced])
    return rules


def _token_id(tokenizer: TextTokenizer, flag: str, token: str) -> int:
    if (known := tokenizer.token_to_id(token)) is not None:
        return known
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1:
        raise BadInputError(f"{flag} takes one token, but {token!r} is {len(ids)}.")
    return ids[0]


def _first_token(settings: TextSettings) -> list[int]:
    if settings.bos is None:
        raise BadInputError("the prompt is empty. Give a text to continue.")
    return [settings.bos]


def _start_token(given: Mapping[str, Any], tokenizer: TextTokenizer, settings: TextSettings) -> int:
    if "start" in given:
        return _token_id(tokenizer, "--start", given["start"])
    if settings.start is None:
        raise BadInputError(
            "the decoder's first token is not known. Put the model's generation_config.json beside the tokenizer, "
            "or give --start, as in --start '<pad>' for T5."
        )
    return settings.start
