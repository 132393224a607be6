"""Record a golden file, or check against one: what `testing` and the `golden` command share."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import BadInputError, ValidationError, WorkerError, brief
from .formats import detect_format
from .options import Options, make_options
from .output_folder import clear_errors
from .pipeline import make_baseline
from .preparing import prepare
from .report.terminal import as_text, counted
from .results import REPORT_NAME, Stage
from .runtime.runner import Tensors
from .runtime.worker import Worker
from .system.atomic_output import write_file
from .validation.baseline import Baseline
from .validation.comparison import LoadedCandidate, StoredCandidate
from .validation.golden.check import check_golden
from .validation.golden.file import Golden, load_golden, require_replaceable, save_golden
from .validation.golden.guarded import Guarded, guarded_artifact
from .validation.golden.record import record_golden
from .validation.io_mapping import InterfaceError
from .validation.probes.feeds import sizes_of


@dataclass(frozen=True)
class GoldenResult:
    summary: str
    caveat: str = ""


def record_file(path: Path, guarded: Path, given: Mapping[str, Any]) -> GoldenResult:
    """Record an ONNX file or an artifact. An artifact's probes are planned from its ONNX file: the option `model`."""
    options = _options(given)
    require_replaceable(path)
    is_onnx = guarded.is_file() and guarded.suffix.lower() == ".onnx" and not given.get("model")
    options.say(Stage(f"Recording {guarded}"))
    with clear_errors(), tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        artifact = None if is_onnx else stack.enter_context(_opened(guarded, options, Path(scratch)))
        model = guarded if is_onnx else Path(given.get("model") or _model_of(guarded))
        try:
            golden = record_golden(_baseline(model, options, Path(scratch)), artifact)
        except (WorkerError, InterfaceError) as error:
            raise ValidationError(f"{guarded} cannot be run on the inputs of {model}: {brief(error, 600)}") from None
        write_file(path, lambda staged: save_golden(golden, staged))
    inputs = sum(bool(case.probe.expected) for case in golden.cases)
    return GoldenResult(f"Recorded {_contents(golden, inputs)} in {path} ({path.stat().st_size / 1e6:.2f} MB).")


def check_file(path: Path, guarded: Path, given: Mapping[str, Any]) -> GoldenResult:
    """Raises ValidationError, which says what changed, unless the ONNX file or artifact gives what was recorded."""
    options, golden = _options(given), load_golden(path)
    options.say(Stage(f"Checking {guarded}"))
    was_freed = any(case.probe.evidence == "repaired" for case in golden.cases)
    is_edited = was_freed or options.last_token_logits or options.cut_inputs or options.cut_outputs
    open_guarded = _prepared if is_edited and guarded.suffix.lower() == ".onnx" else _opened
    with (
        clear_errors(),
        tempfile.TemporaryDirectory() as scratch,
        open_guarded(guarded, options, Path(scratch)) as ready,
    ):
        outcome = check_golden(golden, ready, options)
    if outcome.changes:
        raise ValidationError(
            as_text([f"{guarded} does not match {path}:", *(f"- {line}" for line in outcome.changes)])
        )
    if not outcome.is_rough:
        return GoldenResult(f"{guarded} matches {path}: {_contents(golden, outcome.compared)}.")
    caveat = (
        f"{guarded} rounds its activations, and {path} was recorded in another runtime or on another kind of "
        "processor, so only a change of over 25% could show. Record it where it is checked."
    )
    return GoldenResult(f"{guarded} roughly matches {path}.", caveat)


def _options(given: Mapping[str, Any]) -> Options:
    return make_options({name: value for name, value in given.items() if name != "model"})


def _contents(golden: Golden, inputs: int) -> str:
    tokens = f" and {counted(len(golden.decoding.tokens), 'greedy token')}" if golden.decoding else ""
    return f"the outputs for {counted(inputs, 'input')}{tokens}"


def _baseline(model: Path, options: Options, scratch: Path) -> Baseline:
    prepared = prepare(model, options)
    prepared.repair.require_settled()
    return make_baseline(prepared, options, scratch)


@contextlib.contextmanager
def _opened(path: Path, options: Options, scratch: Path) -> Iterator[Guarded]:
    format, found = detect_format(path)
    format.require_runtime(options)
    worker = Worker(scratch, options.verbose)
    try:
        yield guarded_artifact(StoredCandidate(format, found, None, worker, options, format.runner))
    finally:
        worker.stop()


@contextlib.contextmanager
def _prepared(model: Path, options: Options, scratch: Path) -> Iterator[Guarded]:
    """An ONNX file that runs as it was recorded only once it is freed or cut."""
    baseline = _baseline(model, options, scratch)
    with contextlib.closing(baseline.oracle()) as oracle:

        def run(feed: Tensors) -> Tensors:
            return oracle.answer(feed, sizes_of(baseline.analysis, {name: v.shape for name, v in feed.items()}))

        yield Guarded(LoadedCandidate(run), gives_last_position=options.last_token_logits)


def _model_of(artifact: Path) -> Path:
    """The ONNX file that the report beside an artifact names."""
    for folder in (artifact, artifact.parent):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if (model := Path(json.loads((folder / REPORT_NAME).read_bytes())["inspection"]["model"])).is_file():
                return model
    raise BadInputError(
        f"recording {artifact} needs the ONNX file that it was made from, to choose the inputs. "
        'Give it as model="MODEL.onnx", or with -i on the command line.'
    )
