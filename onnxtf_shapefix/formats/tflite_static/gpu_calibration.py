"""Run each signature of a static file on sample inputs, to learn how large its tensors get."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from ...ir.decoder import Purpose
from ...runtime.runner import Tensors
from ...system.resources import usable_cpus
from ...tflite.builder import GraphEditor
from ...tflite.flatbuffer import LiteModel
from ...tflite.gpu_ranges import FLOAT16_MAX, InstrumentedModel, Peaks, float16_problems
from ...tflite.graph import OPERATOR_NAMES
from .manifest import MODEL_FILE, Decoding, Manifest, Port, read_manifest

_STEPS = 16
_AMPLIFICATION = 1000


@dataclass(frozen=True)
class Ranges:
    """What was measured of one signature."""

    key: str
    editor: GraphEditor
    peaks: Peaks
    amplified: Peaks  # with float inputs 1000 times as large. It shows what no normalisation bounds


@dataclass(frozen=True)
class Problem:
    """An operator that float16 cannot run."""

    key: str
    kind: str
    tensor: str  # the name of its result
    reason: str

    def __str__(self) -> str:
        return f"a {self.kind} of the signature {self.key} {self.reason}"


def first_problem(signatures: Sequence[Ranges], limit: float) -> Problem | None:
    for ranges in signatures:
        for operator, reason in float16_problems(ranges.editor, ranges.peaks, limit):
            name = ranges.editor.graph.tensors[operator.outputs[0]].name or b""
            return Problem(ranges.key, OPERATOR_NAMES[operator.kind], name.decode(errors="replace"), reason)
    return None


def check_ranges(folder: Path, samples: Sequence[Tensors]) -> Problem | None:
    """Find an operator of a finished file that overflows in float16."""
    lite, scratch = LiteModel.read(folder / MODEL_FILE), Path(tempfile.gettempdir())
    return first_problem(measure_ranges(lite, read_manifest(folder), samples, scratch), FLOAT16_MAX)


def measure_ranges(lite: LiteModel, manifest: Manifest, samples: Sequence[Tensors], scratch: Path) -> list[Ranges]:
    """Run the samples, which have the manifest's names and any sizes, and one that is made up.

    Raises RuntimeError if a signature takes none of them.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        instrumented = InstrumentedModel(lite, path := Path(folder, "instrumented.tflite"))
        recorder = _Recorder(path, manifest)
        for sample in (*samples, {}):
            if manifest.decoder:
                recorder.decode(manifest.decoder, sample)
            else:
                recorder.encode(sample)
    ranges = []
    for signature in lite.model.signatureDefs:
        key, editor = signature.signatureKey.decode(), GraphEditor(lite, lite.subgraphs[signature.subgraphIndex])
        if not recorder.ordinary[key]:
            raise RuntimeError(f"its signature {key} took none of the sample inputs")
        peaks, amplified = (
            instrumented.peaks(key, editor, runs[key]) for runs in (recorder.ordinary, recorder.amplified)
        )
        ranges.append(Ranges(key, editor, peaks, amplified))
    return ranges


class _Recorder:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.manifest = manifest
        self.interpreter = Interpreter(model_path=str(path), num_threads=min(usable_cpus(), 8))
        self.runners = {
            key: self.interpreter.get_signature_runner(key) for key in self.interpreter.get_signature_list()
        }
        self.ordinary = defaultdict[str, list[np.ndarray]](list)
        self.amplified = defaultdict[str, list[np.ndarray]](list)

    def encode(self, given: Tensors) -> None:
        for key in self.runners:
            feed = self._feed(key, given)
            self._run(key, feed, self.ordinary)
            floats = {name: values * _AMPLIFICATION for name, values in feed.items() if values.dtype.kind == "f"}
            if floats and not self.amplified[key]:
                self._run(key, feed | floats, self.amplified)

    def decode(self, decoding: Decoding, given: Tensors) -> None:
        """Read the start of the given text, and let the model go on with it. Then read that in each chunk."""
        text = given[decoding.tokens].reshape(-1).tolist() if decoding.tokens in given else []
        text = text or [int(np.random.default_rng(0).integers(decoding.vocabulary))]
        states = decoding.caches | decoding.states
        held = {name: values for name, values in given.items() if name not in states}
        for step in range(min(_STEPS, decoding.cache_length)):
            held[decoding.positions] = np.array([step])
            if decoding.tokens:
                held[decoding.tokens] = np.array([[text[step]]])
            if not (outputs := self._run("decode", self._feed("decode", held), self.ordinary)):
                return
            held |= {name: outputs[output] for name, output in states.items()}
            text.append(int(outputs[decoding.logits].argmax()))
        held = {name: values for name, values in held.items() if name not in states}
        held[decoding.positions] = np.arange(decoding.cache_length)
        if decoding.tokens:
            held[decoding.tokens] = np.array([text])
        for key in self.runners.keys() - {"decode"}:
            self._run(key, self._feed(key, held), self.ordinary)

    def _run(self, key: str, feed: Tensors, runs: dict[str, list[np.ndarray]]) -> Tensors:
        try:
            outputs = dict(self.runners[key](**feed))
        except (RuntimeError, ValueError):  # such as an index out of range
            return {}
        runs[key].append(outputs[InstrumentedModel.OUTPUT])
        return outputs

    def _feed(self, key: str, given: Tensors) -> Tensors:
        """Cut or repeat the given values to the signature's shapes, and make up the others."""
        feed, random = {}, np.random.default_rng(0)
        for name, details in self.runners[key].get_input_details().items():
            shape, values = tuple(details["shape"]), given.get(name)
            if values is None or values.ndim != len(shape) or not values.size:
                values = _made_up(self.manifest.inputs.get(name), shape, random)
            elif values.shape != shape:
                values = values[np.ix_(*(np.arange(new) % old for old, new in zip(values.shape, shape, strict=True)))]
            feed[name] = np.asarray(values, details["dtype"])
        return feed


def _made_up(port: Port | None, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if port is None or port.purpose in (Purpose.CACHE, Purpose.STATE):
        return np.zeros(shape)
    if port.limit:
        return random.integers(port.limit, size=shape)
    if port.dtype == "float32" and port.usual is None:
        return random.standard_normal(shape, np.float32)
    return np.full(shape, 1 if port.usual is None else port.usual)
