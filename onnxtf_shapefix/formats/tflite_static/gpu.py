"""Make a static file fit for LiteRT's GPU accelerator, and decide whether it may run there in float16."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import ConversionError, brief
from ...ir.decoder import Purpose
from ...ir.model import Model, all_nodes, describe
from ...lowering.dispatch import node_number
from ...onnx_io.feed_files import read_arrays
from ...options import Options
from ...quantise.calibration import for_artifact
from ...runtime.runner import Tensors
from ...tflite.flatbuffer import LiteModel
from ...tflite.gpu_lookups import scale_blocks_after_lookups, widen_after_gathers
from ...tflite.gpu_masks import LARGEST_SCORE, find_masks, soften_masks
from ...tflite.gpu_norms import rescale_norms
from ...tflite.gpu_ranges import FLOAT16_MAX
from ...tflite.gpu_ranks import drop_unit_axes, equalise_ranks
from ...tflite.gpu_workarounds import break_long_sums, replace_refused_forms
from ..job import Job
from .gpu_calibration import Calibration, Ranges
from .gpu_report import gpu_notes
from .manifest import Manifest

_REWRITES = (
    replace_refused_forms,
    scale_blocks_after_lookups,
    widen_after_gathers,
    break_long_sums,
    equalise_ranks,
    drop_unit_axes,
)
_MOST_CALIBRATION_SAMPLES = 4
_HEADROOM = 2  # for inputs other than the samples
# Of an output in the simulation. It is half of what validation allows, since a GPU rounds inside its sums too.
_LARGEST_ERROR = 0.015


def fit_for_gpu(
    lite: LiteModel,
    manifest: Manifest,
    options: Options,
    samples: Sequence[Tensors] = (),
    nodes: Mapping[str, Mapping[int, str]] = {},
) -> list[str]:
    """Rewrite the model, set `manifest.gpu`, and return notes for the report.

    `samples` have the manifest's names. `nodes` has `nodes_by_tensor` of each signature.
    """
    if options.gpu == "off":
        return []
    notes, problem = _fit_float16(lite, manifest, samples, nodes) if options.gpu != "float32" else ([], None)
    if problem and options.gpu == "float16":
        raise ConversionError(f"this model cannot run in float16 on a GPU: {problem}. Use --gpu float32.")
    if problem:
        notes.append(f"warning: on a GPU it must run in float32, as the manifest says, and not in float16: {problem}")
    manifest.gpu = "float32" if problem else options.gpu or "float16"
    for rewrite in _REWRITES:
        rewrite(lite)
    return [*notes, *gpu_notes(lite, options.check_gpu_delegate)]


def nodes_by_tensor(lite: LiteModel, model: Model) -> dict[int, str]:
    """Describe the ONNX node that each tensor was made for. `lite` must still have TensorFlow's names."""
    nodes = [describe(node) for node in all_nodes(model.graph)]
    numbers = (node_number((tensor.name or b"").decode(errors="replace")) for tensor in lite.main.tensors)
    made_for = {index: nodes[number] for index, number in enumerate(numbers) if number is not None}
    for index, output in zip(lite.main.outputs, model.graph.outputs, strict=False):  # these were renamed
        made_for.setdefault(index, describe(output.inputs[0]) if output.inputs else f"the output {output.name!r}")
    return made_for


def user_samples(job: Job) -> list[Tensors]:
    """The inputs that the user gave, with --feed or -cind, under the artifact's names."""
    feeds = [read_arrays(Path(path)) for path in job.options.feeds]
    inputs = [{name: values for name, values in feed.items() if name in job.signature.inputs} for feed in feeds]
    return [*(for_artifact(feed, job.signature) for feed in inputs), *job.calibration[:_MOST_CALIBRATION_SAMPLES]]


def _fit_float16(
    lite: LiteModel, manifest: Manifest, samples: Sequence[Tensors], nodes: Mapping[str, Mapping[int, str]]
) -> tuple[list[str], str | None]:
    """Keep the model within float16's range. Returns notes, and the reason if float16 will still not do."""
    try:
        calibration = Calibration(lite, manifest, samples, widen=manifest.weights.startswith("int"))
    except RuntimeError as error:
        return [], f"its ranges could not be measured, since {brief(error)}"
    scale = min(_keep_in_range(ranges, manifest) for ranges in calibration.signatures)
    notes = [f"its residual stream is divided by {1 / scale:.0f}, to stay within float16's range"] if scale < 1 else []
    if problem := calibration.first_problem(FLOAT16_MAX / _HEADROOM):
        node = nodes.get(problem.key, {}).get(problem.tensor)
        return notes, f"{node} {problem.reason}" if node else str(problem)
    for name, loss in calibration.simulated_errors().items():
        if loss > _LARGEST_ERROR:
            return notes, f"rounding puts its output {name!r} off by {min(loss, 1):.0%}{' or more' if loss > 1 else ''}"
    return notes, None


def _keep_in_range(ranges: Ranges, manifest: Manifest) -> float:
    """Rewrite one signature's masks and normalisations. Returns the scale of its residual stream."""
    editor = ranges.editor
    masks = find_masks(editor, ranges.peaks)
    scores = [peaks.get(index, 0) for peaks in (ranges.peaks, ranges.amplified) for index in masks.scores(editor)]
    if max(scores, default=0) <= LARGEST_SCORE:
        # A decoder's token always sees itself.
        attends_to_encoder = any(port.purpose == Purpose.ENCODER_MASK for port in manifest.inputs.values())
        soften_masks(editor, masks, may_hide_whole_rows=manifest.decoder is None or attends_to_encoder)
    return rescale_norms(editor, ranges.peaks)
