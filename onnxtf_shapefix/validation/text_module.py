"""Check that text.mjs tokenises texts and chats as the Python libraries do.

Hugging Face's JavaScript tokenizer and template engine are separate implementations, and each lacks some features.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import BadInputError
from ..generation.settings import TOKENIZER_FILE, read_text_settings
from ..generation.text import TextTokenizer, render_chat
from ..system.javascript import SCRIPTS, TEXT, TEXT_MODULE_FILE, find_node, find_packages
from .comparison import Result
from .context import Context
from .verdict import failure

Encoded = list[tuple[Any, list[int]]]
_NAME = "text.mjs"
_REMEDY = "To convert without text.mjs, move tokenizer.json away from the model."
_TEXTS = (
    "Hello, world! It's 2024; don't stop at 1,000.50.",
    "Two lines,\n\n  an indent and\ta tab ",
    "Où est la gare ? Привет, 世界 🙂",
    "def f(x):\n    return x**2",
)
_QUESTION = {"role": "user", "content": "What is 2 + 2?"}
_CHATS = (
    [_QUESTION],
    [{"role": "system", "content": "Be brief."}, _QUESTION],
    [_QUESTION, {"role": "assistant", "content": "It is 4."}, {"role": "user", "content": "Why?"}],
)


def check_text_module(context: Context) -> list[Result]:
    return compare_text_module(context.artifact.path, context.options.timeout)


def compare_text_module(folder: Path, timeout: float) -> list[Result]:
    if not (folder / TEXT_MODULE_FILE).is_file():
        return []
    settings = read_text_settings(folder / TOKENIZER_FILE)
    try:
        modules, tokenizer = find_packages(runtime=TEXT), TextTokenizer(settings.tokenizer)
    except BadInputError as error:
        return [Result(_NAME, notes=[f"the tokenizer of text.mjs was not compared with Python's: {error}"])]
    texts = _encoded(_TEXTS, tokenizer.encode)
    chats = _encoded(
        _CHATS if settings.chat_template else (), lambda chat: tokenizer.encode(render_chat(settings, chat), False)
    )
    request = {"texts": [text for text, _ in texts], "chats": [chat for chat, _ in chats]}
    reply = _in_node(folder, modules, request, timeout)
    if problem := next(_differences(reply, tokenizer, texts, chats), None):
        return [Result(_NAME, [failure("decoding", f"text.mjs {problem}. {_REMEDY}")])]
    if refusal := next((own for own in reply["chats"] if isinstance(own, str)), None):
        return [Result(_NAME, notes=[f"chat raises in text.mjs, which cannot run this template: {refusal}"])]
    return [Result(_NAME, notes=[f"text.mjs tokenises {'texts and chats' if chats else 'texts'} as Python does"])]


def _encoded(samples: Iterable[Any], encode: Callable[[Any], list[int]]) -> Encoded:
    """Each sample that Python takes, with its ids. Many templates refuse a system message."""
    encoded = []
    for sample in samples:
        with contextlib.suppress(BadInputError):
            encoded.append((sample, encode(sample)))
    return encoded


def _in_node(folder: Path, modules: Path, request: Mapping[str, Any], timeout: float) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        command = [find_node(), str(SCRIPTS / TEXT.script), str(folder), scratch]
        environment = os.environ | {"NODE_PATH": str(modules)}
        output = subprocess.check_output(command, input=json.dumps(request).encode(), env=environment, timeout=timeout)
    return json.loads(output.splitlines()[-1])


def _differences(reply: Mapping[str, Any], tokenizer: TextTokenizer, texts: Encoded, chats: Encoded) -> Iterator[str]:
    if "error" in reply:
        yield f"cannot use this tokenizer: {reply['error']}"
        return
    for (text, expected), ids, decoded in zip(texts, reply["ids"], reply["decoded"], strict=True):
        if ids != expected:
            yield f"makes the ids {ids} of {text!r}, not {expected}"
        elif decoded != tokenizer.decode(ids):
            yield f"decodes {ids} as {decoded!r}, not as {tokenizer.decode(ids)!r}"
    for ids, (_, expected) in zip(reply["chats"], chats, strict=True):
        if not isinstance(ids, str) and ids != expected:
            yield f"writes a chat as {tokenizer.decode(ids)!r}, not as {tokenizer.decode(expected)!r}"
