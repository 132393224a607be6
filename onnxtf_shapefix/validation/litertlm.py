"""Judge a LiteRT-LM bundle: its file as any static decoder, and then the bundle in the engine itself.

The engine takes only text. So its numbers are read from a copy whose tokenizer has one character for each id.
"""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..errors import WorkerError, brief
from ..formats import format_named
from ..formats.tflite_static.manifest import MANIFEST_FILE, MODEL_FILE, Manifest, read_manifest
from ..generation.settings import TOKENIZER_FILE, read_text_settings
from ..runtime.runner import NotInstalledError, RemoteRunner
from ..system.deferred import Deferred
from .comparison import Result
from .context import Context
from .generation import ProbedDecoder
from .gpu import LIMITS, Precision
from .metrics import FLOAT32, typical_magnitude
from .quantised.rounding import read_precision
from .verdict import failure

_STATIC = "tflite_static"
_GREEDY_STEPS, _RANDOM_STEPS = 3, 3
_STEPS = _GREEDY_STEPS + _RANDOM_STEPS
_ERRORS_IN_A_SCORE = 4  # a score is a difference of logits, each of which may be off by the tolerance
_LOWEST_SCORE = -1e3  # stands for that of a token which the model rules out
_UNPACK = Deferred("formats.litertlm.by_ids:unpack_for_validation")
_TEXT_DIFFERENCE = Deferred("formats.litertlm.text_check:text_difference")
_READ_LOGITS = Deferred("formats.litertlm.by_ids:logits_in_interpreter")
_CPU_ENGINE, _GPU_ENGINE = Deferred("formats.litertlm.by_ids:IdEngine"), Deferred("formats.litertlm.by_ids:GpuIdEngine")


@dataclass(frozen=True)
class _Prompt:
    label: str
    parts: Sequence[list[int]]  # the engine reads each by itself, so each may end in a padded chunk

    @property
    def ids(self) -> list[int]:
        return [token for part in self.parts for token in part]


@dataclass(frozen=True)
class _Reply:
    """What the engine did after a prompt."""

    prompt: _Prompt
    tokens: list[int]  # its greedy ones, then random ones
    greedy: int  # how many are its own
    scores: np.ndarray  # the log-probability of each


def is_bundle(context: Context) -> bool:
    return context.artifact.format == "litertlm"


def _unpacked(context: Context) -> tuple[Path, Path]:
    """A static folder of the bundle's contents, and the copy of the bundle that takes ids."""
    scratch = Path(tempfile.mkdtemp(dir=context.baseline.scratch))
    folder, by_ids = scratch / "static", scratch / "by_ids.litertlm"
    context.worker.call(_UNPACK, context.artifact.path, folder, by_ids)
    return folder, by_ids


@contextlib.contextmanager
def as_static_folder(context: Context) -> Iterator[Context]:
    folder, _ = context.once(_unpacked)
    precision = context.artifact.precision if context.conversion else read_precision(format_named(_STATIC), folder)
    files = (folder / MODEL_FILE, folder / MANIFEST_FILE)
    yield replace(
        context, artifact=replace(context.artifact, format=_STATIC, path=folder, files=files, precision=precision)
    )


def check_text(context: Context) -> list[Result]:
    """The engine's tokenizer, stop tokens and first chat turn must be those of the model's own files."""
    name, (folder, _) = "text in the engine", context.once(_unpacked)
    context.say("comparing its tokenizer and chat template")
    settings = read_text_settings(folder / TOKENIZER_FILE)
    try:
        difference = context.worker.call(
            _TEXT_DIFFERENCE, context.artifact.path, settings, timeout=context.options.timeout
        )
    except WorkerError as error:
        difference = f"it cannot be loaded: {brief(error)}"
    if difference:
        return [Result(name, [failure("text", f"in LiteRT-LM, {difference}.")])]
    return [
        Result(
            name, notes=["the engine renders a first chat turn as the template does"] if settings.chat_template else []
        )
    ]


def check_engine(context: Context) -> list[Result]:
    """The engine's log-probabilities and greedy tokens, on the CPU and on a GPU if there is one."""
    folder, by_ids = context.once(_unpacked)
    manifest = read_manifest(folder)
    prompts = _prompts(manifest, np.random.default_rng(context.options.seed))
    results = [_check_backend(context, "LiteRT-LM", _CPU_ENGINE, prompts, 0)]
    precision: Precision = "float16" if manifest.gpu == "float16" else "float32"
    if not results[0].objections and context.options.gpu != "off" and manifest.gpu != "unchecked":
        name = f"LiteRT-LM's GPU backend in {precision}"
        cheapest = [prompt for prompt in prompts if len(prompt.parts) > 1][:1] or prompts[:1]
        try:
            results.append(_check_backend(context, name, _GPU_ENGINE, cheapest, LIMITS[precision]))
        except NotInstalledError as error:
            results = [replace(results[0], notes=[*results[0].notes, f"no GPU was run in LiteRT-LM: {error}"])]
    shutil.rmtree(by_ids.parent)
    return results


def _prompts(manifest: Manifest, random: np.random.Generator) -> list[_Prompt]:
    """A prompt's last token takes a step, so a chunk is full at one token more than its size."""
    assert manifest.decoder
    longest, chunks = manifest.decoder.cache_length - _STEPS + 1, manifest.chunks
    lengths: dict[tuple[int, ...], str] = {(1,): "one token", (2,): "two tokens"}
    lengths |= {(chunk + more,): f"around prefill_{chunk}" for chunk in chunks for more in (0, 1, 2)}
    lengths[3, max(chunks, default=1) + 6] = "a padded chunk in the middle"
    lengths[longest - 3, 3] = "the cache's end"
    return [
        _Prompt(label, [random.integers(manifest.decoder.vocabulary, size=size).tolist() for size in sizes])
        for sizes, label in lengths.items()
        if min(sizes) > 0 and (sum(sizes) <= longest or sizes == (1,))
    ]


def _check_backend(context: Context, name: str, engine: Deferred, prompts: list[_Prompt], rms_limit: float) -> Result:
    folder, by_ids = context.once(_unpacked)
    context.worker.stop()
    try:
        runner = RemoteRunner(context.worker, engine, by_ids, context.options)
        replies = [_ask(context, runner, read_manifest(folder), prompt) for prompt in prompts]
    except WorkerError as error:
        return Result(f"in {name}", [failure("engine", f"it fails in {name}: {brief(error, 600)}")])
    finally:
        context.worker.stop()
    in_file = context.worker.call(_READ_LOGITS, folder, [(reply.prompt.ids, reply.tokens) for reply in replies])
    context.worker.stop()  # the oracle needs its memory
    in_original = _logits_in_original(context, replies, reads_chunks=bool(read_manifest(folder).chunks))
    # Fewer bits move a score, and the file's validation has judged by how much. The engine may add no more than that.
    gaps = np.concatenate([_log_softmax(a) - _log_softmax(b) for a, b in zip(in_file, in_original, strict=True)])
    rounding = np.sqrt(np.square(gaps).mean(1)).max()
    worst = 0.0
    for reply, logits, original in zip(replies, in_file, in_original, strict=True):
        relative = max(FLOAT32.atol_fraction, rms_limit) * (typical_magnitude(logits) or 0)
        if problem := _difference(reply, logits, _ERRORS_IN_A_SCORE * (relative + rounding)):
            place = f"after {len(reply.prompt.ids)} tokens ({reply.prompt.label})"
            return Result(f"in {name}", [failure("engine", f"in {name}, {place}, {problem}.")])
        worst = max(worst, np.abs(reply.scores - _scores(original, reply.tokens)).max())
    found = f"its log-probabilities are within {worst:.1g} of the original's"
    return Result(f"in {name}", notes=[f"{len(replies)} prompts matched in {name}: {found}"])


def _ask(context: Context, runner: RemoteRunner, manifest: Manifest, prompt: _Prompt) -> _Reply:
    assert manifest.decoder
    context.say(f"in the engine, after {len(prompt.ids)} tokens")
    room = manifest.decoder.cache_length - len(prompt.ids)
    greedy = runner.call("generate", prompt.parts, min(_GREEDY_STEPS, room))
    if len(greedy) != min(_GREEDY_STEPS, room):
        raise WorkerError(f"after {len(prompt.ids)} tokens it stops after {len(greedy)} more")
    others = np.random.default_rng(room).integers(manifest.decoder.vocabulary, size=_RANDOM_STEPS).tolist()
    tokens = [*greedy, *others][: room + 1]
    return _Reply(prompt, tokens, len(greedy), np.array(runner.call("score", prompt.parts, tokens)))


def _logits_in_original(context: Context, replies: Sequence[_Reply], reads_chunks: bool) -> list[np.ndarray]:
    """For each reply, the logits before each of its tokens."""
    decoder, found = ProbedDecoder(context.baseline.scenarios), []
    with contextlib.closing(context.oracle()) as oracle:
        for reply in replies:
            read = decoder.reader(lambda feed, sizes: oracle.run(feed, oracle.source_for(sizes)), {})
            ids = reply.prompt.ids
            *_, first = map(read, [ids] if reads_chunks else [[token] for token in ids])
            found.append(np.stack([first, *(read([token]) for token in reply.tokens[:-1])]))
    return found


def _difference(reply: _Reply, logits: np.ndarray, limit: float) -> str | None:
    expected = _scores(logits, reply.tokens)
    if reply.scores.shape != expected.shape:
        return f"it scores {len(reply.scores)} tokens, not {len(expected)}"
    errors = np.abs(np.maximum(reply.scores, _LOWEST_SCORE / 2) - np.maximum(expected, _LOWEST_SCORE / 2))
    if not (errors <= limit).all():
        return f"a log-probability is off by {errors.max():.3g} (the limit is {limit:.2g})"
    for step, token in enumerate(reply.tokens[: reply.greedy]):
        if not logits[step].max() - logits[step, token] <= limit:
            return f"step {step} gives token {token}, not {logits[step].argmax()}"
    return None


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.maximum(logits.astype(np.float64) - logits.max(-1, keepdims=True), _LOWEST_SCORE)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _scores(logits: np.ndarray, tokens: list[int]) -> np.ndarray:
    return _log_softmax(logits)[np.arange(len(tokens)), tokens]
