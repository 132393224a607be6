"""Write a decoder as a static file for the engine's calling convention, and pack it with its text settings."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from ...errors import BadInputError, ConversionError
from ...generation.settings import TOKENIZER_FILE, TextSettings, read_tokenizer_json
from ...generation.text import TextTokenizer
from ...ir.decoder import Purpose
from ...passes.specialise.convention import Convention
from ..job import Artifact, Job
from ..tflite_static.writer import write_folder
from . import SUFFIX
from .bundle import TextParts, pack, rename_for_engine
from .template import translate
from .text_check import require_working_text

# The engine reads a whole prompt in chunks, and a chunk must fit the cache whole: hence the short one.
_CONVENTION = Convention(
    extra_chunks=(4,),
    pads_every_chunk=True,
    other_outputs=False,
    own_embeddings=False,
    updates_in_place=True,
    attends_to_filled_part=True,
)
_TOKENIZER_VERSION = "1.0"
_ADVICE = "Use --to tflite_static or --to litertjs"


def write(job: Job) -> list[Artifact]:
    _require_text_decoder(job)
    parts, notes = _text_parts(job.text)
    require_working_text(parts, job.folder, job.options)
    path = job.folder / f"{job.stem}{SUFFIX}"
    with tempfile.TemporaryDirectory(dir=job.folder) as name:
        static = write_folder(job, "litertlm", Path(name), _CONVENTION)
        rename_for_engine(static.path)
        pack(static.path, parts, path)
    return [replace(static, path=path, files=(path,), notes=(*static.notes, *notes))]


def _require_text_decoder(job: Job) -> None:
    decoder = job.decoder
    if not (decoder and decoder.has_state):
        raise ConversionError(
            f"LiteRT-LM runs decoders with a cache, and this model is not one. Export it with its cache. Or: {_ADVICE}."
        )
    if decoder.names(Purpose.ENCODER_STATES, Purpose.ENCODER_CACHE):
        raise ConversionError(f"LiteRT-LM runs no decoder that reads an encoder's states. {_ADVICE}.")
    if decoder.takes_embeddings:
        raise ConversionError(
            "LiteRT-LM gives token ids, and this decoder takes embeddings. Convert its folder, which has embed_tokens."
        )


def _text_parts(settings: TextSettings | None) -> tuple[TextParts, list[str]]:
    """The tokenizer, stop tokens and template as the engine takes them, and notes for the user."""
    if settings is None:
        raise BadInputError(
            f"a LiteRT-LM bundle holds the model's tokenizer, and there is no {TOKENIZER_FILE} beside the model. "
            "Put the publisher's there, or give --tokenizer."
        )
    tokenizer = read_tokenizer_json(settings.tokenizer)
    if (version := tokenizer.get("version", _TOKENIZER_VERSION)) != _TOKENIZER_VERSION:
        raise BadInputError(
            f"{settings.tokenizer} has version {version}, on which LiteRT-LM aborts: it reads {_TOKENIZER_VERSION}. "
            "Use the publisher's file, and not one that tokenizers 1.x saved."
        )
    if not settings.stop:
        raise BadInputError(
            "LiteRT-LM needs a stop token, and the model's files name none. "
            f"Give eos_token_id in a generation_config.json beside {settings.tokenizer}."
        )
    start = _start_token(TextTokenizer(settings.tokenizer), tokenizer)
    template, takes_start = translate(settings, start[1] if start else None)
    notes = [] if settings.chat_template else ["it has no chat template, so a conversation continues the text as it is"]
    if start and not takes_start:
        notes.append(f"its chat template does not begin with {start[1]}, so the engine adds that to no text")
    start_id = start[0] if start and takes_start else None
    return TextParts(tokenizer, settings.stop, template, start_id, settings.rules.suppress, settings), notes


def _start_token(tokenizer: TextTokenizer, stored: dict[str, object]) -> tuple[int, str] | None:
    """The token that the tokenizer puts before each text, as an id and as text. The engine's tokenizer adds none."""
    added = stored["added_tokens"]
    assert isinstance(added, list)
    whole, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    if not whole or whole[:1] == bare[:1]:
        return None
    return next(((token["id"], token["content"]) for token in added if token["id"] == whole[0]), None)
