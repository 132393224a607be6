"""Convert an encoder and its decoder as one model: validate each, then both together, and publish both or neither."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from .errors import BadInputError, ShapefixError
from .formats import requested_writers
from .formats.javascript_module import PARTS, write_pair_module
from .formats.job import Artifact
from .formats.record import Format
from .model_folder.selection import ChosenGraphs
from .model_folder.sizes import ENCODER_STATES
from .options import DECLARATIONS, Options
from .output_folder import clear_errors, require_free_paths
from .passes.specialise.encoder import DEFAULT_LENGTHS
from .pipeline import Pipeline
from .results import ArtifactCheck, Report, Stage
from .system.atomic_output import staging_in
from .validation.pair import check_pair
from .validation.summary import combine

_NAME_ONE_GRAPH = (
    "dynamic", "readings", "traced", "input_shapes", "cut_inputs", "cut_outputs", "keep_layout", "calibration", "dims",
    "feeds", "shape_hints", "value_hints",
)  # fmt: skip


def convert_pair(selection: ChosenGraphs, options: Options, folder: Path) -> Report:
    _require_options_for_both(selection, options)
    parts = encoder, decoder = _pipelines(selection, replace(options, variant=None))
    with clear_errors(), staging_in(folder) as staging, contextlib.ExitStack() as stack:
        checks: dict[str, list[ArtifactCheck]] = {}
        for name, part in zip(PARTS, parts, strict=True):
            options.say(Stage(f"Converting the {name}"))
            with _naming(name):
                part.write(staging, stack, name)
                part.artifacts = [_gathered(artifact, staging.files, name) for artifact in part.artifacts]
                require_free_paths(staging, part.artifacts)
                checks[name] = part.check()
        artifacts = [_joined(format, parts, staging.files) for format in decoder.formats]
        combined, start = [], decoder.text.start if decoder.text else None
        for artifact in artifacts:
            own = {name: [check for check in checks[name] if check.format == artifact.format] for name in PARTS}
            are_right = all(check.verdict == "passed" for part in own.values() for check in part)
            contexts = [part.contexts[artifact.format] for part in parts] if are_right else []
            together = check_pair(contexts[0], contexts[1], artifact.path, start) if contexts else []
            combined.append(combine(artifact, own, together))
        report = decoder.report(combined)
        report.encoder, report.changes = encoder.prepared.inspection, [*encoder.changes, *decoder.changes]
        report.seconds = {f"{n}: {k}": v for n, part in zip(PARTS, parts, strict=True) for k, v in part.seconds.items()}
        decoder.publish(staging, artifacts, report, encoder.prepared.sources)
    return decoder.require_passed(report)


def _require_options_for_both(selection: ChosenGraphs, options: Options) -> None:
    graphs = f"Give -i {selection.encoder} or {selection.main}"
    if given := [name for name in _NAME_ONE_GRAPH if getattr(options, name)]:
        flag = DECLARATIONS[given[0]].flags[0]
        raise BadInputError(f"{flag} is about one graph, and this folder has an encoder and a decoder. {graphs}.")
    for format, _ in requested_writers(options):
        if not format.holds_pairs:
            raise BadInputError(f"{format.name} cannot hold an encoder and a decoder. Choose another --to.")


def _pipelines(selection: ChosenGraphs, options: Options) -> tuple[Pipeline, Pipeline]:
    assert selection.encoder
    for_encoder = replace(options, generate=0, last_token_logits=False, cache_length=None, text=None)
    with _naming("encoder"):
        encoder = Pipeline(selection.encoder, for_encoder)
    states = encoder.prepared.analysis.info(encoder.prepared.model.graph.outputs[0]).static_shape or ()
    if None in states[1:]:  # a static decoder holds as many states as tokens, and a step takes longer for each
        options = replace(options, cache_length=options.cache_length or max(*options.static_lengths, *DEFAULT_LENGTHS))
    with _naming("decoder"):
        decoder = Pipeline(selection.main, replace(options, static_lengths=()), {ENCODER_STATES: states[1:]})
    decoder.encoded = cache(lambda: encoder.baseline().encoder_states())
    decoder.prepared.inspection.notes[:0] = selection.notes
    return encoder, decoder


@contextlib.contextmanager
def _naming(part: str) -> Iterator[None]:
    try:
        yield
    except ShapefixError as error:
        error.args = (f"in the {part}, {error.args[0]}", *error.args[1:])
        raise


def _gathered(artifact: Artifact, root: Path, part: str) -> Artifact:
    """Move a format's own folder from encoder/litertjs to litertjs/encoder, so that one folder holds the pair."""
    if not artifact.path.is_dir() or artifact.path == root / part:
        return artifact
    home = root / artifact.path.name / part
    home.parent.mkdir(exist_ok=True)
    artifact.path.rename(home)
    return replace(artifact, path=home, files=tuple(home / file.relative_to(artifact.path) for file in artifact.files))


def _joined(format: Format, parts: Sequence[Pipeline], root: Path) -> Artifact:
    """Both parts' files of one format as one artifact, with the modules that drive them."""
    own = [artifact for part in parts for artifact in part.artifacts if artifact.format == format.name]
    folder = own[0].path.parent if own[0].path.is_dir() else root
    files = [file for artifact in own for file in artifact.files]
    if format.has_modules:
        files += write_pair_module(format.name, folder, parts[-1].text)
    return Artifact(format.name, folder, tuple(files))
