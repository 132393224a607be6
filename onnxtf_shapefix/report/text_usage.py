"""Code to paste for a language model: it generates or embeds text, where usage.py would only feed it ones."""

from __future__ import annotations

import json
import math
import shlex
from pathlib import Path

from ..formats import format_named
from ..formats.text_files import find_text_files
from ..generation.settings import TextSettings, read_text_settings
from ..inference.artifacts import find_pair
from ..ir.decoder import Purpose
from ..results import ArtifactCheck, Inspection

_QUESTION, _OPENING = "What is the capital of France?", "Once upon a time"
_RUNTIMES = {"litertjs": ("litert", "@litertjs/core"), "tfjs": ("tf", "@tensorflow/tfjs")}


def text_usage_of(check: ArtifactCheck, inspection: Inspection, staged: Path) -> str | None:
    """None unless it is a decoder that runs by itself, an encoder with its decoder, or an encoder with a tokenizer."""
    format = format_named(check.format)
    if not format.has_modules and (format.usage is None or not format.holds_pairs):
        return None  # a format that only its own runtime can drive
    purposes, is_pair = {spec.purpose for spec in inspection.inputs}, find_pair(staged) is not None
    has_state = not purposes.isdisjoint({Purpose.CACHE, Purpose.STATE})
    needs_encoder = not purposes.isdisjoint({Purpose.ENCODER_STATES, Purpose.ENCODER_CACHE})
    generates = is_pair or (has_state and Purpose.TOKENS in purposes and not needs_encoder)
    tokenizer = find_text_files(staged)
    settings = read_text_settings(tokenizer) if tokenizer else None
    features = _encoder_features(check) if is_pair else {}
    if not generates:
        embeds = format.has_modules and settings and not has_state and "logits" not in inspection.outputs[0].name
        return (
            _javascript(check, "text", 'const vectors = await model.embed(["a text", "another"]);') if embeds else None
        )
    if settings is None:
        return None if is_pair else _generating_ids(check)
    if not format.has_modules:
        source = "--feed features.npz" if features else shlex.quote(_QUESTION if settings.chat_template else _OPENING)
        return f"onnxtf-shapefix generate -m {shlex.quote(check.path)} {source}\n"
    call = f"const pieces = {_text_call(settings, features, is_pair)};"
    loop = "for await (const piece of pieces) text += piece;"
    return _javascript(check, "text", call, 'let text = "";', loop, "console.log(text);")


def _encoder_features(check: ArtifactCheck) -> dict[str, list[int]]:
    """The shapes of a pair's inputs, if its encoder takes sound or images rather than tokens."""
    shapes = next((p.shapes for p in check.probes if p.status == "match" and p.label.startswith("encoder")), {})
    return shapes if any(len(shape) > 2 for shape in shapes.values()) else {}


def _text_call(settings: TextSettings, features: dict[str, list[int]], is_pair: bool) -> str:
    if features:
        arrays = (f"{quoted(n)}: {{ data: new Float32Array({math.prod(s)}), shape: {s} }}" for n, s in features.items())
        return f"model.complete({{ {', '.join(arrays)} }})"
    if settings.chat_template and not is_pair:
        return f'model.chat([{{ role: "user", content: {quoted(_QUESTION)} }}], {{ maxTokens: 32 }})'
    return f"model.complete({quoted(_OPENING)}, {{ maxTokens: 32 }})"


def _generating_ids(check: ArtifactCheck) -> str:
    advice = "With tokenizer.json beside the model, a conversion gives code that takes and returns text."
    if format_named(check.format).has_modules:
        loop = "for await (const id of model.generate([1, 2, 3], { maxTokens: 8 })) ids.push(id);"
        return _javascript(check, "model", "const ids = [];", loop, f"// {advice}")
    call = f"ids = list(Generator({quoted(check.path)}).generate([1, 2, 3], max_tokens=8))"
    return f"from onnxtf_shapefix import Generator\n\n{call}\n# {advice}\n"


def _javascript(check: ArtifactCheck, module: str, *lines: str) -> str:
    runtime, package = _RUNTIMES[check.format]
    loader = "loadText" if module == "text" else "load"
    path = Path(check.path, f"{module}.mjs").as_posix()
    specifier = path if path.startswith(("/", "../")) else f"./{path}"
    head = [f'import * as {runtime} from "{package}";', f"import {{ {loader} }} from {quoted(specifier)};", ""]
    return "\n".join([*head, f"const model = await {loader}({runtime});", *lines, ""])


def quoted(text: str) -> str:
    """A literal in Python and in JavaScript alike."""
    return json.dumps(text, ensure_ascii=False)
