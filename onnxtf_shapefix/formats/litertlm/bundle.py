"""Pack a static decoder's folder into a .litertlm file with Google's builder, and take it out again.

Beside the engine's own sections, a bundle holds manifest.json and text.json, which the engine passes over.
"""

from __future__ import annotations

import hashlib
import io
import json
import struct
import tempfile
import uuid
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from litert_lm_builder import litertlm_builder, litertlm_peek
from litert_lm_builder.litertlm_header_schema_py_generated import AnySectionDataType as Section
from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2

from ...errors import BadInputError, ConversionError, brief
from ...generation.settings import SETTINGS_FILE, TOKENIZER_FILE, TextSettings
from ...ir.weights import map_file
from ...tflite.flatbuffer import read_with_shared_scales
from ..tflite_static.manifest import MANIFEST_FILE, MODEL_FILE, Manifest, read_manifest

_DECODER = litertlm_builder.TfLiteModelType.PREFILL_DECODE
_NAME_KEY = "name"  # of a section that the engine does not read
_SIZE_BYTES = 8  # before a compressed tokenizer
_NO_TIME = "1970-01-01T00:00:00.000000+00:00"


@dataclass(frozen=True)
class TextParts:
    tokenizer: Mapping[str, Any]  # a tokenizer.json
    stop: Sequence[int]
    template: str = ""  # in the engine's dialect
    start: int | None = None
    suppress: Sequence[int] = ()
    settings: TextSettings | None = None  # the publisher's, which validation compares with


def rename_for_engine(folder: Path) -> None:
    """Give the signatures of a static folder's file the engine's names. Its tensors keep those of the manifest."""
    names = _engine_names(read_manifest(folder))

    def engine_name(own: str) -> str:
        if own not in names:
            raise ConversionError(
                f"LiteRT-LM gives a decoder only tokens, positions and its state, and this one needs {own!r} too. "
                "Use --to tflite_static."
            )
        return names[own]

    _rename(folder / MODEL_FILE, engine_name)


def restore_names(folder: Path) -> None:
    """Undo `rename_for_engine`."""
    _rename(folder / MODEL_FILE, lambda own: own)


def _rename(path: Path, new_name: Callable[[str], str]) -> None:
    lite = read_with_shared_scales(path)
    for signature in lite.model.signatureDefs:
        tensors = lite.subgraphs[signature.subgraphIndex].tensors
        for port in (*signature.inputs, *signature.outputs):
            port.name = new_name((tensors[port.tensorIndex].name or b"").decode())
    lite.replace_file(path)


def _engine_names(manifest: Manifest) -> dict[str, str]:
    """A state has one name, in and out. The engine treats keys and values alike, so caches are named by turns."""
    decoding = manifest.decoder
    assert decoding and decoding.tokens
    names = {decoding.tokens: "tokens", decoding.positions: "input_pos", decoding.logits: "logits"}
    for number, pair in enumerate(decoding.caches.items()):
        names |= dict.fromkeys(pair, f"kv_cache_{'kv'[number % 2]}_{number // 2}")
    for number, pair in enumerate(decoding.states.items()):
        names |= dict.fromkeys(pair, f"kv_cache_c_{number}")
    return names


def pack(folder: Path, text: TextParts, path: Path) -> None:
    """Write a bundle from a static folder whose file has the engine's names."""
    manifest, builder = read_manifest(folder), litertlm_builder.LitertLmFileBuilder()
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:

        def stored(name: str, contents: bytes) -> str:
            Path(scratch, name).write_bytes(contents)
            return str(Path(scratch, name))

        builder.add_llm_metadata(stored("llm.pb", _llm_metadata(manifest, text).SerializeToString()))
        builder.add_executor_metadata(stored("executor.pb", _executor_metadata(manifest).SerializeToString()))
        builder.add_hf_tokenizer(stored(TOKENIZER_FILE, json.dumps(text.tokenizer, ensure_ascii=False).encode()))
        builder.add_tflite_model(
            str(folder / MODEL_FILE),
            _DECODER,
            prefer_activation_type=None if manifest.gpu == "float16" else "fp32",
        )
        own = {MANIFEST_FILE: str(folder / MANIFEST_FILE)}
        if text.settings:
            own[SETTINGS_FILE] = stored(SETTINGS_FILE, text.settings.to_json().encode())
        for name, file in own.items():
            builder.add_generic_binary_data(
                file, [litertlm_builder.Metadata(_NAME_KEY, name, litertlm_builder.DType.STRING)]
            )
        with path.open("wb") as stream:
            builder.build(stream)
    _make_reproducible(path)


def _llm_metadata(manifest: Manifest, text: TextParts) -> Any:
    assert manifest.decoder
    metadata = llm_metadata_pb2.LlmMetadata(
        jinja_prompt_template=text.template,
        max_num_tokens=manifest.decoder.cache_length,
        supports_thinking=False,
        supports_function_calling=False,
    )
    metadata.llm_model_type.generic_model.SetInParent()  # or the engine guesses a family from the tokenizer
    for token in text.stop:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    if text.start is not None:
        metadata.start_token.token_ids.ids.append(text.start)
    if text.suppress:
        metadata.suppress_tokens.ids.extend(text.suppress)
    return metadata


def _executor_metadata(manifest: Manifest) -> Any:
    """Say which axis of each cache is its length, and which states have none."""
    assert manifest.decoder
    metadata, names = executor_metadata_pb2.ExecutorMetadata(), _engine_names(manifest)
    for own in manifest.decoder.caches | manifest.decoder.states:
        name = names[own]
        state = metadata.llm_executor_metadata.state_buffers.add(
            prefill_input_name=name, prefill_output_name=name, decode_input_name=name, decode_output_name=name
        )
        if own in manifest.decoder.states:
            state.type = state.TYPE_LINEAR_ATTENTION
        else:
            state.type = state.TYPE_GLOBAL_KEY_CACHE if "_k_" in name else state.TYPE_GLOBAL_VALUE_CACHE
            shape = manifest.decoder.as_stored(own, manifest.inputs[own].shape or [])
            state.sequence_axis = shape.index("past")
    return metadata


def _make_reproducible(path: Path) -> None:
    """The builder stamps a bundle with a random id and the time. Put a hash of its contents and 1970 in their place."""
    header = litertlm_peek.read_litertlm_header(str(path), io.StringIO())
    entries = header.SystemMetadata()
    stamps = _as_dict(map(entries.Entries, range(entries.EntriesLength())))
    with path.open("r+b") as file:
        head = file.read(header.SectionMetadata().Objects(0).BeginOffset())
        digest = hashlib.file_digest(file, "sha256").digest()
        for key, value in {
            "uuid": str(uuid.UUID(bytes=digest[:16], version=4)),
            "creation_timestamp": _NO_TIME,
        }.items():
            head = head.replace(stamps[key].encode(), value[: len(stamps[key])].encode())
        file.seek(0)
        file.write(head)


def _as_dict(pairs: Any) -> dict[str, Any]:
    return {entry["key"]: entry["value"] for entry in map(litertlm_peek.kvp_to_dict, pairs)}


def with_tokenizer(bundle: Path, tokenizer: Mapping[str, Any], stop: int, copy: Path) -> None:
    """Copy a bundle, with another tokenizer and no tokens that belong to the old one. All else stays as it is."""
    with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
        builder = litertlm_builder.LitertLmFileBuilder()
        for number, (kind, labels, data) in enumerate(_sections(bundle)):
            file = Path(scratch, f"{number}.json" if kind == Section.HF_Tokenizer_Zlib else f"{number}.pb")
            file.write_bytes(data)
            if kind == Section.HF_Tokenizer_Zlib:
                file.write_text(json.dumps(tokenizer, ensure_ascii=False), encoding="utf-8")
                builder.add_hf_tokenizer(str(file))
            elif kind == Section.LlmMetadataProto:
                metadata = llm_metadata_pb2.LlmMetadata.FromString(bytes(data))
                for field in ("start_token", "stop_tokens", "suppress_tokens"):
                    metadata.ClearField(field)
                metadata.stop_tokens.add().token_ids.ids.append(stop)
                file.write_bytes(metadata.SerializeToString())
                builder.add_llm_metadata(str(file))
            elif kind == Section.ExecutorMetadataProto:
                builder.add_executor_metadata(str(file))
            elif kind == Section.TFLiteModel:
                builder.add_tflite_model(
                    str(file), _DECODER, prefer_activation_type=labels.get("prefer_activation_type")
                )
        with copy.open("wb") as stream:
            builder.build(stream)


def _sections(path: Path) -> list[tuple[int, dict[str, Any], memoryview]]:
    """The kind, the labels and the contents of each section."""
    sections = litertlm_peek.read_litertlm_header(str(path), io.StringIO()).SectionMetadata()
    contents, found = memoryview(map_file(path)), []
    for section in map(sections.Objects, range(sections.ObjectsLength())):
        if section.EndOffset() > len(contents):
            raise ValueError("it ends too soon")
        labels = _as_dict(map(section.Items, range(section.ItemsLength())))
        found.append((section.DataType(), labels, contents[section.BeginOffset() : section.EndOffset()]))
    return found


def unpack(path: Path, folder: Path) -> None:
    """Write the bundle's file, under the engine's names, with its manifest, tokenizer and text settings."""
    try:
        for kind, labels, data in _sections(path):
            if kind == Section.TFLiteModel:
                (folder / MODEL_FILE).write_bytes(data)
            elif kind == Section.HF_Tokenizer_Zlib:
                (folder / TOKENIZER_FILE).write_bytes(zlib.decompress(data[_SIZE_BYTES:]))
            elif (name := labels.get(_NAME_KEY)) in (MANIFEST_FILE, SETTINGS_FILE):
                (folder / name).write_bytes(data)
    except (ValueError, TypeError, IndexError, AttributeError, struct.error, zlib.error) as error:
        raise BadInputError(
            f"{path} is not a whole LiteRT-LM bundle: {brief(error)}. Convert the model again."
        ) from None
    if not all((folder / name).exists() for name in (MODEL_FILE, TOKENIZER_FILE, MANIFEST_FILE, SETTINGS_FILE)):
        raise BadInputError(
            f"{path} has no manifest, so another tool wrote it. Only this tool's bundles can be validated."
        )
