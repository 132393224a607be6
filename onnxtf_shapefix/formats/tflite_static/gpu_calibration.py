"""Run each signature of a static file on sample inputs, to learn whether float16 can hold what it computes."""

from __future__ import annotations

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from ...ir.decoder import Purpose
from ...runtime.runner import Tensors, repeat_to
from ...system.resources import usable_cpus
from ...tflite.builder import GraphEditor
from ...tflite.dequantise import on_float_kernels
from ...tflite.flatbuffer import LiteModel
from ...tflite.gpu_ranges import FLOAT16_MAX, InstrumentedModel, Peaks, float16_problems, write_float16_simulation
from ...tflite.graph import OPERATOR_NAMES
from .manifest import MODEL_FILE, Decoding, Manifest, ManifestPort, read_manifest

_STEPS = 16
_LATE_STEPS = 4
_AMPLIFICATION = 1000
_KEPT_VALUES = 1 << 16  # of each output of each call
# By the output's name, and whether a decoder gave it at the end of its cache.
_Kept = dict[tuple[str, bool], list[np.ndarray]]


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
    tensor: int  # its result
    reason: str

    def __str__(self) -> str:
        return f"one {self.kind} of the signature {self.key} {self.reason}"


class Calibration:
    """Runs the samples, which have the manifest's names and any sizes, and one that is made up."""

    def __init__(self, lite: LiteModel, manifest: Manifest, samples: Sequence[Tensors], widen: bool = False) -> None:
        """Raises RuntimeError if a signature takes none of them.

        With `widen`, integer weights are multiplied as floats. `simulated_errors` needs that, since the CPU's integer
        kernels round activations afresh after any change, which by itself moves an output by several percent.
        """
        self.lite, self.manifest, self.samples, self.widen = lite, manifest, [*samples, {}], widen
        peaks, amplified = defaultdict[str, list[np.ndarray]](list), defaultdict[str, list[np.ndarray]](list)
        self.outputs: _Kept = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            instrumented = InstrumentedModel(self._to_run(), path := Path(folder, MODEL_FILE))
            caller = _Caller(path, manifest, widen)
            for key, feed, outputs in caller.calls(self.samples):
                peaks[key].append(outputs[instrumented.OUTPUT])
                self._keep(feed, outputs, self.outputs)
                large = {name: values * _AMPLIFICATION for name, values in feed.items() if self._is_data(name)}
                if large and not amplified[key] and (outputs := caller.call(key, feed | large)):
                    amplified[key].append(outputs[instrumented.OUTPUT])
        self.signatures: list[Ranges] = []
        for signature in lite.model.signatureDefs:
            key, editor = signature.signatureKey.decode(), GraphEditor(lite, lite.subgraphs[signature.subgraphIndex])
            if not peaks[key]:
                raise RuntimeError(f"its signature {key} took none of the sample inputs")
            measured = (instrumented.peaks(key, editor, runs[key]) for runs in (peaks, amplified))
            self.signatures.append(Ranges(key, editor, *measured))

    def first_problem(self, limit: float) -> Problem | None:
        """The first operator of the model, as it is now, that exceeds `limit` or float16's range."""
        for ranges in self.signatures:
            for operator, reason in float16_problems(ranges.editor, ranges.peaks, limit):
                return Problem(ranges.key, OPERATOR_NAMES[operator.kind], operator.outputs[0], reason)
        return None

    def simulated_errors(self) -> dict[str, float]:
        """The relative RMS error of each float output, when the model, as it is now, rounds as a GPU does."""
        rounded: _Kept = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            write_float16_simulation(self._to_run(), path := Path(folder, MODEL_FILE))
            for _, feed, outputs in _Caller(path, self.manifest, self.widen).calls(self.samples):
                self._keep(feed, outputs, rounded)
        errors = defaultdict[str, float](float)
        for (name, is_late), exact in self.outputs.items():
            errors[name] = max(errors[name], _relative_error(rounded[name, is_late], exact))
        return errors

    def _to_run(self) -> LiteModel:
        return on_float_kernels(self.lite) if self.widen else self.lite

    def _is_data(self, name: str) -> bool:
        """A decoder's float inputs are its own state, or come from an encoder's last normalisation."""
        port = self.manifest.inputs.get(name)
        return self.manifest.decoder is None and port is not None and port.dtype == "float32"

    def _keep(self, feed: Tensors, outputs: Tensors, kept: _Kept) -> None:
        decoding = self.manifest.decoder
        is_late = bool(decoding and decoding.positions in feed and feed[decoding.positions][0] >= _STEPS)
        for name in [decoding.logits] if decoding else self.manifest.outputs:
            if name in outputs and outputs[name].dtype.kind == "f":
                kept[name, is_late].append(outputs[name].reshape(-1)[-_KEPT_VALUES:].astype(np.float64))


def check_ranges(folder: Path, samples: Sequence[Tensors]) -> Problem | None:
    """Find an operator of a finished file that overflows in float16."""
    return Calibration(LiteModel.read(folder / MODEL_FILE), read_manifest(folder), samples).first_problem(FLOAT16_MAX)


def _relative_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    if len(actual) != len(expected):  # a call failed
        return np.inf
    have, want = np.concatenate(actual), np.concatenate(expected)
    finite = np.isfinite(want)
    error = np.linalg.norm(have[finite] - want[finite]) / (np.linalg.norm(want[finite]) or 1)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


class _Caller:
    def __init__(self, path: Path, manifest: Manifest, is_widened: bool) -> None:
        self.manifest = manifest
        # XNNPACK would hold the widened weights once more for each signature. LiteRT's own kernels read the file.
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if is_widened else OpResolverType.AUTO
        self.interpreter = Interpreter(
            model_path=str(path), num_threads=min(usable_cpus(), 8), experimental_op_resolver_type=kernels
        )
        self.runners = {key: self.interpreter.get_signature_runner(key) for key in manifest.signatures}

    def calls(self, samples: Sequence[Tensors]) -> Iterator[tuple[str, Tensors, Tensors]]:
        """Yield the signature, the feed and the outputs of each call that succeeds."""
        decoding = self.manifest.decoder
        for sample in samples:
            given = self._with_text(decoding, sample) if decoding else sample
            for key in self.runners:
                if decoding and key == "decode":
                    yield from self._steps(decoding, given)
                elif outputs := self.call(key, feed := self._feed(key, given)):
                    yield key, feed, outputs

    def call(self, key: str, feed: Tensors) -> Tensors:
        with contextlib.suppress(RuntimeError, ValueError):  # such as an index out of range
            return dict(self.runners[key](**feed))
        return {}

    def _with_text(self, decoding: Decoding, sample: Tensors) -> Tensors:
        """A sample that starts a text at position 0, with random tokens unless it has its own."""
        given = {name: values for name, values in sample.items() if name not in decoding.caches | decoding.states}
        given[decoding.positions] = np.arange(decoding.cache_length)
        if decoding.tokens:
            given.setdefault(decoding.tokens, np.random.default_rng(0).integers(decoding.vocabulary, size=(1, 256)))
        return given

    def _steps(self, decoding: Decoding, given: Tensors) -> Iterator[tuple[str, Tensors, Tensors]]:
        """Steps at both ends of the cache. At its end, a bias that grows with the position has lost most digits."""
        state: Tensors = {}
        early = range(min(_STEPS, decoding.cache_length))
        late = range(max(decoding.cache_length - _LATE_STEPS, _STEPS), decoding.cache_length)
        for step in (*early, *late):
            if step == late.start:
                state |= {name: self._filled(decoding, name, state[name]) for name in decoding.caches}
            now = {decoding.positions: np.array([step])}
            for name in given.keys() & {decoding.tokens or "", decoding.embeddings or ""}:
                now[name] = np.roll(given[name], -step, 1)
            if not (outputs := self.call("decode", feed := self._feed("decode", given | now | state, step))):
                return
            state = {name: outputs[output] for name, output in (decoding.caches | decoding.states).items()}
            for name, axis in decoding.cache_axes.items():  # the output holds only the new entry
                entry, state[name] = state[name], feed[name].copy()
                np.moveaxis(state[name], axis, 0)[step] = np.moveaxis(entry, axis, 0)[0]
            yield "decode", feed, outputs

    def _filled(self, decoding: Decoding, name: str, cache: np.ndarray) -> np.ndarray:
        """Repeat the early steps' entries to the cache's end, but for the first, which trained models dwell on."""
        places = np.r_[0, 1 + np.arange(decoding.cache_length - 1) % (_STEPS - 1)]
        shape = decoding.as_stored(name, self.manifest.inputs[name].shape or [])
        return cache.take(places, shape.index("past"))

    def _feed(self, key: str, given: Tensors, seed: int = 0) -> Tensors:
        """Cut or repeat the given values to the signature's shapes, and make up the others."""
        feed, random = {}, np.random.default_rng(seed)
        for name, details in self.runners[key].get_input_details().items():
            shape, values = tuple(details["shape"]), given.get(name)
            if values is None or values.ndim != len(shape) or not values.size:
                values = _made_up(self.manifest.inputs.get(name), shape, random)
            feed[name] = np.asarray(repeat_to(values, shape), details["dtype"])
        return feed


def _made_up(port: ManifestPort | None, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if port is None or port.purpose in (Purpose.CACHE, Purpose.STATE):
        return np.zeros(shape)
    if port.limit:
        return random.integers(port.limit, size=shape)
    if port.dtype == "float32" and port.usual is None:
        return random.standard_normal(shape, np.float32)
    return np.full(shape, 1 if port.usual is None else port.usual)
