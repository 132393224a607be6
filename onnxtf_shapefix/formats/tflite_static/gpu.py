"""Make a static file fit for LiteRT's GPU accelerator, and decide whether it may run there in float16."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import ConversionError, brief
from ...ir.decoder import Purpose
from ...lowering.dispatch import node_number
from ...options import Options
from ...runtime.runner import Tensors
from ...tflite.flatbuffer import LiteModel, SharedQuantization
from ...tflite.gpu_lookups import scale_blocks_after_lookups
from ...tflite.gpu_masks import LARGEST_SCORE, find_masks, soften_masks
from ...tflite.gpu_norms import rescale_norms
from ...tflite.gpu_ranges import FLOAT16_MAX
from ...tflite.gpu_workarounds import equalise_ranks, replace_refused_forms
from ...tflite.graph import record
from .gpu_calibration import Problem, Ranges, first_problem, measure_ranges
from .gpu_report import gpu_notes
from .manifest import Manifest

_HEADROOM = 2  # for inputs other than the samples


def fit_for_gpu(
    path: Path,
    manifest: Manifest,
    options: Options,
    samples: Sequence[Tensors] = (),
    nodes: Mapping[str, Sequence[str]] = {},
) -> list[str]:
    """Rewrite the file at `path`, set `manifest.gpu`, and return notes for the report.

    `samples` have the manifest's names. `nodes` describes each signature's ONNX nodes, in the order of `all_nodes`.
    """
    if options.gpu == "off":
        return []
    lite = _read(path)
    notes, problem = [], None
    if options.gpu != "float32":
        try:
            signatures = measure_ranges(lite, manifest, samples, path.parent)
        except RuntimeError as error:
            problem = f"its ranges could not be measured, since {brief(error)}"
        else:
            if (scale := min(_keep_in_range(ranges, manifest) for ranges in signatures)) < 1:
                notes.append(f"its residual stream is divided by {1 / scale:.0f}, to stay within float16's range")
            problem = _describe(first_problem(signatures, FLOAT16_MAX / _HEADROOM), nodes)
    if problem and options.gpu == "float16":
        raise ConversionError(f"this model cannot run in float16 on a GPU: {problem}. Use --gpu float32.")
    if problem:
        notes.append(f"on a GPU it must run in float32, as the manifest says, and not in float16: {problem}")
    manifest.gpu = "float32" if problem else options.gpu or "float16"
    for rewrite in (replace_refused_forms, scale_blocks_after_lookups, equalise_ranks):
        rewrite(lite)
    lite.drop_unused_buffers()
    lite.write(rewritten := path.with_suffix(".gpu"))  # the weights are still read from `path`
    rewritten.replace(path)
    return [*notes, *gpu_notes(lite, options.check_gpu_delegate)]


def _describe(problem: Problem | None, nodes: Mapping[str, Sequence[str]]) -> str | None:
    """Name the ONNX node, where that is known."""
    if problem and problem.key in nodes and (number := node_number(problem.tensor)) is not None:
        return f"{nodes[problem.key][number]} {problem.reason}"
    return str(problem) if problem else None


def _read(path: Path) -> LiteModel:
    """Read a file so that writing it again stores the scales of a shared weight once, as before."""
    lite, shared = LiteModel.read(path), dict[tuple[int, bytes], SharedQuantization]()
    for tensor in (tensor for graph in lite.subgraphs for tensor in graph.tensors):
        if tensor.quantization is not None and tensor.quantization.scale is not None:
            own = record(SharedQuantization, **vars(tensor.quantization))
            tensor.quantization = shared.setdefault((tensor.buffer, own.scale.tobytes()), own)
    return lite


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
