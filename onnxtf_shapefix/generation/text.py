"""Turn text and chats into token ids, and a stream of ids back into text. js/text/ does the same."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..errors import BadInputError, brief
from .settings import TextSettings, read_tokenizer_json

if TYPE_CHECKING:
    import jinja2

_MISSING_EXTRA = "reading text needs the extra `text`. Run: pip install 'onnxtf-shapefix[text]'"
_INCOMPLETE_CHARACTER = "\ufffd"
# The end of a text that the next token may turn into something that `_clean_up_spaces` changes.
_UNSETTLED_SPACES = re.compile(r"( (n'?|'[vr]?)?)+\Z")
# transformers marks the assistant's part with these, for training. They print nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class TextTokenizer:
    """A tokenizer that never pads or truncates, on any version of the `tokenizers` library."""

    def __init__(self, path: Path) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise BadInputError(_MISSING_EXTRA) from None
        stored = json.dumps(read_tokenizer_json(path))
        try:
            tokenizer = Tokenizer.from_str(stored)
            self._tokenizer: Any = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since 1.0
        except Exception as error:  # the library raises plain Exceptions
            raise BadInputError(f"{path} cannot be read: {brief(error)}. Give the model's tokenizer.json.") from None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # the library raises plain Exceptions
            raise BadInputError(f"the tokenizer cannot encode this text: {brief(error)}. Is it UTF-8?") from None

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens and ids that have no token."""
        known = [token for token in ids if self._tokenizer.id_to_token(token) is not None]
        return str(self._tokenizer.decode(known, skip_special_tokens=True))

    def token_to_id(self, token: str) -> int | None:
        known: int | None = self._tokenizer.token_to_id(token)
        return known


def stream_text(
    tokenizer: TextTokenizer, tokens: Iterable[int], context: Sequence[int] = (), clean_up_spaces: bool = False
) -> Iterator[str]:
    """Yield the text of the tokens in pieces of whole characters. `context` comes before them, and is left out."""
    ids, start = list(context), len(tokenizer.decode(context))
    text, sent = "", 0
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)[start:]
        text = _clean_up_spaces(text) if clean_up_spaces else text
        settled = text.rstrip(_INCOMPLETE_CHARACTER)
        settled = _UNSETTLED_SPACES.sub("", settled) if clean_up_spaces else settled
        if len(settled) > sent:
            yield settled[sent:]
            sent = len(settled)
    if len(text) > sent:
        yield text[sent:]


def _clean_up_spaces(text: str) -> str:
    text = re.sub(r" ([.?!,])", r"\1", text).replace(" ' ", "'")
    return re.sub(r" (n't|'m|'s|'ve|'re)", r"\1", text)


def render_chat(settings: TextSettings, messages: Sequence[Mapping[str, Any]]) -> str:
    """Apply the chat template, up to where the assistant's answer begins. It runs in Jinja's sandbox."""
    assert settings.chat_template
    jinja = _environment()
    variables = {**settings.special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
    try:
        return jinja.from_string(parse_chat_template(settings.chat_template)).render(variables, messages=messages)
    except Exception as error:  # a template is a program, and may fail in any way
        raise BadInputError(
            f"the model's chat template failed: {brief(error)}. Give --raw, and write the prompt in its format."
        ) from None


def parse_chat_template(source: str) -> jinja2.nodes.Template:
    """The template's syntax tree. Raises Jinja's TemplateSyntaxError."""
    return _environment().parse(_GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source))


def _environment() -> jinja2.Environment:
    """Jinja as transformers sets it up."""
    try:
        from jinja2.sandbox import ImmutableSandboxedEnvironment
    except ImportError:
        raise BadInputError(_MISSING_EXTRA) from None
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False, **style})
    jinja.globals.update(raise_exception=_raise, strftime_now=lambda style: datetime.now().strftime(style))
    return jinja


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
