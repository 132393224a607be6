"""Compare how the engine reads text with the publisher's tokenizer and chat template.

A tokenizer can abort the engine, so the comparison runs in a child process. Before a model is converted, it runs on
a bundle whose model computes nothing.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from ...errors import BadInputError, ConversionError, WorkerDiedError, WorkerError, brief
from ...generation.settings import TextSettings
from ...generation.text import TextTokenizer, render_chat
from ...options import Options
from ...runtime.worker import Worker
from ...tflite.builder import editors
from ...tflite.flatbuffer import LiteModel
from ...tflite.graph import Operator, Type, record
from ..tflite_static.manifest import MODEL_FILE, Decoding, Manifest, ManifestPort
from .bundle import TextParts, pack
from .engine import CpuEngine

_SAMPLE = 'Say "hello".\n\n  It costs 12.50 €, naïvely: 你好 🙂'
_QUESTION = {"role": "user", "content": _SAMPLE}
_CHATS = (
    [_QUESTION],
    [{"role": "system", "content": "Be brief."}, _QUESTION],
    [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}, _QUESTION],
)
_STUB_CACHES = ("kv_cache_k_0", "kv_cache_v_0")
_STUB_LENGTH = 8


def text_difference(bundle: Path, settings: TextSettings) -> str | None:
    """Describe the first thing that the engine does otherwise than the settings say. Call it in a worker."""
    engine, tokenizer = CpuEngine(bundle, Options()), TextTokenizer(settings.tokenizer)
    for text in (_SAMPLE, tokenizer.decode(range(5, 60))):
        if engine.engine.tokenize(text) != tokenizer.encode(text, add_special_tokens=False):
            return f"its tokenizer gives other tokens for {text!r}"
    if engine.stop_tokens() != [[token] for token in settings.stop]:
        return f"its stop tokens are {engine.stop_tokens()}, not {list(settings.stop)}"
    for messages in _CHATS if settings.chat_template else ():
        try:
            expected = render_chat(settings, messages)
        except BadInputError:  # some templates take no system message
            continue
        try:
            text, tokens = engine.first_turn(messages)
        except RuntimeError as error:
            return f"its chat template fails ({brief(str(error).rpartition('template: ')[2] or error)})"
        if tokens != tokenizer.encode(expected, add_special_tokens=False) or not expected.endswith(text):
            return f"its chat template gives {brief(repr(text), 400)}, not {brief(repr(expected), 400)}"
    return None


def require_working_text(parts: TextParts, scratch: Path, options: Options) -> None:
    """Raise unless the engine reads text rightly with this tokenizer and template."""
    assert parts.settings
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder, worker = Path(name), Worker(Path(name), options.verbose)
        _write_stub(folder)
        pack(folder, parts, bundle := folder / "stub.litertlm")
        try:
            difference = worker.call(text_difference, bundle, parts.settings, timeout=options.timeout)
        except WorkerDiedError as error:
            difference = f"its tokenizer crashes the engine ({error})"
        except WorkerError as error:
            difference = f"its tokenizer cannot be loaded ({brief(error)})"
        finally:
            worker.stop()
    if difference:
        raise ConversionError(
            f"in LiteRT-LM, {difference}. Use the publisher's own files in {parts.settings.tokenizer.parent}, "
            "simplify them, or use --to tflite_static."
        )


def _write_stub(folder: Path) -> None:
    """Write a static folder with the engine's signatures, which copy their caches."""
    empty = record(schema.ModelT, version=3, buffers=[schema.BufferT()], operatorCodes=[])
    empty.subgraphs = [schema.SubGraphT(), schema.SubGraphT()]
    builder = flatbuffers.Builder()
    builder.Finish(empty.Pack(builder), file_identifier=b"TFL3")
    lite = LiteModel(builder.Output())
    for number, (editor, key) in enumerate(zip(editors(lite), ("decode", "prefill_1"), strict=True)):
        tokens, positions = editor.tensor([1, 1], Type.INT32), editor.tensor([1], Type.INT32)
        caches = [editor.tensor([1, 1, _STUB_LENGTH, 1]) for _ in _STUB_CACHES]
        logits = editor.op(Operator.CAST, [editor.reshape(tokens, [1, 1, 1])], editor.tensor([1, 1, 1]))
        editor.graph.inputs = [tokens, positions, *caches]
        editor.graph.outputs = [logits, *map(editor.copy, caches)]
        lite.set_signature(["tokens", "input_pos", *_STUB_CACHES], ["logits", *_STUB_CACHES], key, number)
    lite.write(folder / MODEL_FILE)
    decoding = Decoding(
        "tokens", "input_pos", "logits", 1, _STUB_LENGTH, {name: name for name in _STUB_CACHES}, {}, True
    )
    ports = dict.fromkeys(_STUB_CACHES, ManifestPort("float32", [1, 1, "past", 1]))
    Manifest(ports, {}, {}, None, decoder=decoding, gpu="float16").write(folder)
