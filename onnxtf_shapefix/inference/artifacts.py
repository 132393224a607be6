"""Find a converted model in an output folder and load it, with what its report says of its inputs."""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BadInputError, ShapefixError, brief
from ..formats import detect_format, format_named
from ..formats.record import Format
from ..formats.tflite_static.decoder import StaticDecoder
from ..formats.tflite_static.manifest import read_manifest
from ..generation.session import GrowingSession, Session
from ..ir.decoder import DecoderSpec, Purpose, decoder_spec
from ..options import Options
from ..results import REPORT_NAME
from ..runtime.runner import Port, Runner, Tensors
from ..system.deferred import Deferred

PARTS = ("encoder", "decoder")
# Which of several artifacts in a folder is taken. A folder for LiteRT.js looks like a static one, too.
_PREFERRED = ("saved_model", "litertjs", "tflite_static", "tflite", "onnx", "tfjs", "litertlm")
_FOLDERS = ("static", "litertjs", "", "tfjs")


@dataclass(frozen=True)
class OpenDecoder:
    spec: DecoderSpec
    begin: Callable[[Tensors], Session]  # from an encoder's states and mask, if it reads them


class StaticSession:
    """A sequence of its own, in a static file that is loaded already."""

    def __init__(self, decoder: StaticDecoder, given: Tensors) -> None:
        self.decoder = copy.copy(decoder)
        self.decoder.reset(given)

    def read(self, ids: Sequence[int], embeddings: np.ndarray | None = None) -> np.ndarray:
        return np.array(self.decoder.feed(ids, embeddings), np.float64)


def find_pair(path: Path) -> tuple[Path, Path] | None:
    """The encoder and the decoder, if this is the folder of a pair, or an output folder that holds one."""
    if (report := _report(path)) and not report.get("encoder"):
        return None  # any such folders are left from another model
    for name in _FOLDERS:
        encoder, decoder = (path / name / part for part in PARTS)
        if encoder.is_dir() and decoder.is_dir():
            return encoder, decoder
    return None


def find_artifact(path: Path) -> tuple[Format, Path]:
    """The artifact at this path. In an output folder, those that its report names as good come first."""
    good = [entry for entry in _report(path).get("artifacts", ()) if entry["verdict"] in ("passed", "not validated")]
    reported = [(name, path / Path(e["path"]).name) for name in _PREFERRED for e in good if e["format"] == name]
    files = [*sorted(path.glob("*_float32.tflite")), *sorted(path.glob("*.tflite")), *sorted(path.glob("*_fixed.onnx"))]
    unreported = [(name, place) for name in _PREFERRED for place in (path, *files)]
    for name, place in [*reported, *unreported]:
        format = format_named(name)
        if found := format.detect(place) or format.detect(path):
            return format, found
    return detect_format(path)


def find_bundle(path: Path) -> Path | None:
    """The bundle for LiteRT-LM, if that is the artifact at this path."""
    if find_pair(path):
        return None
    format, found = find_artifact(path)
    return found if format.name == "litertlm" else None


def open_runner(artifact: Path) -> Runner:
    format, path = find_artifact(artifact)
    if format.name == "litertlm":
        raise BadInputError(
            f"{path} is for an engine that takes text, not ids. Use the generate command, or litert_lm."
        )
    if format.has_fixed_shapes:  # a folder for LiteRT.js holds a static file, which needs no Node
        format = format_named("tflite_static")
    format.require_runtime(Options())
    runner: Runner = _loaded(format.runner, path, Options())
    return runner


def open_decoder(artifact: Path, known: DecoderSpec | None = None) -> OpenDecoder:
    format, path = find_artifact(artifact)
    manifest = read_manifest(path) if format.open_decoder else None
    if manifest and not manifest.decoder:  # without a cache, its signatures are an encoder's
        known = decoder_spec(list(manifest.outputs), {name: p.purpose for name, p in manifest.inputs.items()}, {})
    elif format.open_decoder:
        static: StaticDecoder = _loaded(format.open_decoder, path)
        assert static.manifest.decoder_spec
        return OpenDecoder(static.manifest.decoder_spec, lambda given: StaticSession(static, given))
    runner = open_runner(artifact)
    spec = known or _spec_of(path, runner)
    return OpenDecoder(spec, lambda given: GrowingSession(spec, runner.interface.inputs, runner.run, given))


def _loaded(load: Deferred, path: Path, *arguments: Any) -> Any:
    try:
        return load(path, *arguments)
    except ShapefixError:
        raise
    except Exception as error:  # the runtimes' errors share no narrower class
        raise BadInputError(f"{path} cannot be loaded: {brief(error)}. Convert the model again.") from None


def _report(folder: Path) -> dict[str, Any]:
    """The report in this folder. Empty if there is none."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / REPORT_NAME).read_bytes()))
    return {}


def _spec_of(artifact: Path, runner: Runner) -> DecoderSpec:
    inputs, outputs = runner.interface.inputs, runner.interface.outputs
    for folder in (artifact, *artifact.parents[:2]):
        with contextlib.suppress(LookupError, TypeError, ValueError):  # no report, or one without purposes
            stored = _reported_spec(_report(folder))
            if set(stored.purposes) == set(inputs) and stored.logits in outputs:
                return stored
    logits_first = sorted(outputs, key=lambda name: "logits" not in name)
    purposes = purposes_from_names(inputs)
    if "logits" not in logits_first[0]:
        purposes = dict.fromkeys(purposes, Purpose.OTHER)
    return decoder_spec(logits_first, purposes, {})


def _reported_spec(report: Mapping[str, Any]) -> DecoderSpec:
    """The decoder that a report describes, under the artifact's names."""
    inputs, outputs = report["inspection"]["inputs"], report["inspection"]["outputs"]
    purposes = {tensor["name"]: tensor["purpose"] for tensor in inputs}
    pairs = {tensor["continues"]: tensor["name"] for tensor in outputs if tensor.get("continues")}
    try:
        spec = decoder_spec([tensor["name"] for tensor in outputs], purposes, pairs)
    except BadInputError as error:
        raise ValueError("it is the report of another model") from error
    return spec.renamed(report["renamed"], report["renamed"])


def purposes_from_names(inputs: Mapping[str, Port]) -> dict[str, Purpose]:
    """Guess what each input is for from Hugging Face's conventions, where no report says it."""

    def purpose(name: str, port: Port) -> Purpose:
        of_encoder = "encoder" in name
        if "mask" in name:
            return Purpose.ENCODER_MASK if of_encoder else Purpose.MASK
        if port.dtype == "bool":
            return Purpose.USE_CACHE
        if "position" in name:
            return Purpose.POSITIONS
        if "logits" in name:
            return Purpose.LOGITS_TO_KEEP
        if any(word in name for word in ("conv", "ssm", "recurrent")):
            return Purpose.STATE
        if "past" in name or "cache" in name:
            return Purpose.ENCODER_CACHE if of_encoder else Purpose.CACHE
        if port.dtype.startswith("float"):
            return Purpose.EMBEDDINGS if "embed" in name else Purpose.ENCODER_STATES
        return Purpose.OTHER if "type" in name else Purpose.TOKENS

    return {name: purpose(name.lower(), port) for name, port in inputs.items()}
